"""The error that users see, and how its messages list names."""

from collections.abc import Iterable

LISTED_NAMES = 10


class WiretrainError(Exception):
    """A failure whose message names the cause and the remedy."""


def listed(names: Iterable[str]) -> str:
    """Names for a message, which must stay readable in a fleet of any size."""
    names = list(names)
    more = f" and {len(names) - LISTED_NAMES} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + more
