"""The error that users see, and how its messages list names."""

import os
import traceback
from collections.abc import Iterable
from typing import Literal, Optional, TypedDict

LISTED_NAMES = 10

# A host cannot know whether its user runs playbooks or the command, so it names neither. It raises
# WiretrainError(cause, reason=...), and the controller's planner/wording.py adds the remedy for that code.
HostReason = Literal["not_provisioned", "other_release"]


class WiretrainError(Exception):
    """A failure whose message names the cause, and the remedy unless `reason` stands for that."""

    def __init__(self, message: str, *, reason: Optional[HostReason] = None) -> None:
        super().__init__(message)
        self.reason = reason


class TaskFailure(TypedDict):
    msg: str
    reason: Optional[HostReason]


def task_failure(error: Exception) -> TaskFailure:
    """The result of a module or an action that has raised `error`, whether or not that was foreseen."""
    if isinstance(error, WiretrainError):
        return {"msg": str(error), "reason": error.reason}
    if isinstance(error, OSError) and str(error):
        return {"msg": str(error), "reason": None}
    cause = ": ".join(filter(None, [type(error).__name__, str(error)]))
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    # The innermost frame may be a library's, so wiretrain's own innermost one is named as well.
    own = [frame for frame in frames if "/wiretrain/fleet/" in frame.filename]
    places = (
        f"{os.path.basename(each.filename)}:{each.lineno} in {each.name}" for each in frames[:1] + own[:1]
    )
    return {"msg": f"unexpected {cause} (at {', from '.join(dict.fromkeys(places))})", "reason": None}


def listed(names: Iterable[str]) -> str:
    """Names for a message, which must stay readable in a fleet of any size."""
    names = list(names)
    more = f" and {len(names) - LISTED_NAMES} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + more
