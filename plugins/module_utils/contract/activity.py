"""What the workers are doing: as each tells its supervisor, and as the supervisor passes it on."""

from typing import Literal, Optional, TypedDict

# In its own code, in a collective of torch's, or waiting for DiLoCo's exchange.
Where = Literal["own", "collective", "exchange"]


class Vitals(TypedDict):
    pid: int
    rank: int
    steps: int
    collectives: int  # Begun in the default group.
    groups: dict[str, int]  # The collectives begun in each group, by a name that all of its ranks use.
    moves: int  # It changes while the worker's Python runs, and not while that waits inside one call.
    where: Where
    diloco: bool
    seconds: float  # Since its first step. The next two are parts of that.
    waited: float  # For gradients, or for DiLoCo's exchange.
    in_collectives: float  # The script's own.
    stack: list[str]  # `file:line function`, the outermost first.
    own_line: str  # The innermost of those that is in the job's own code, if any is.


class Pace(TypedDict):
    """Over some span of a worker's training."""

    seconds: float
    steps_per_second: float
    waited: float  # This and the next are shares of that time.
    in_collectives: float
    diloco: bool


class Work(TypedDict):
    rank: int
    steps: int
    collectives: int
    groups: dict[str, int]
    where: Where
    silent: bool  # It is stopped, or C code holds its interpreter. The other values may be out of date.
    still: float  # Seconds since its last step or collective.
    idle: float  # Seconds since it or its children last showed any sign of work.
    pace: Optional[Pace]  # Of the last minute.
    stack: list[str]
    own_line: str


class _ActivityExtras(TypedDict, total=False):
    in_step: bool  # Whether an island's weights followed the others' at its last step.
    term: int  # Of the shared weights that it had then.


class Activity(_ActivityExtras):
    """Of one node."""

    workers: list[Work]
    idle: float  # Seconds since the launch last moved data over the network, or its other processes worked.
    awaits: list[str]  # The hosts that the copy of the checkpoint is waiting for.
    has_trained: bool  # The workers have succeeded, and only the copy of their last save is left.


def waiting_share(pace: Pace) -> float:
    return min(1, pace["waited"] + pace["in_collectives"])
