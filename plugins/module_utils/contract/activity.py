"""What the workers are doing: as each tells its supervisor, and as the supervisor passes it on."""

from typing import Literal, Optional, TypedDict

# In its own code, in a collective of torch's, or waiting for DiLoCo's exchange.
Where = Literal["own", "collective", "exchange"]


class Vitals(TypedDict):
    pid: int
    rank: int
    steps: int
    collectives: int  # Begun in the default group.
    all_collectives: int
    where: Where
    on_gpu: bool
    seconds: float  # Since its first step. The next two are parts of that.
    waited: float  # For gradients, or for DiLoCo's exchange.
    in_collectives: float  # The script's own.
    stack: list[str]  # `file:line function`, the outermost first.


class Pace(TypedDict):
    """Over some span of a worker's training. The last two are shares of its time."""

    seconds: float
    steps_per_second: float
    waited: float
    in_collectives: float


class Work(TypedDict):
    rank: Optional[int]  # None for a job_command that runs no Python worker at the moment.
    steps: int
    collectives: int
    where: Where
    on_gpu: bool
    still: float  # Seconds since its last step or collective.
    idle: float  # Seconds since it or its children last computed, read, wrote or printed.
    recent: Optional[Pace]
    stack: list[str]


class Activity(TypedDict):
    """Of one node."""

    workers: list[Work]
    quiet: float  # Seconds since the job last moved data over the network here.
    idle: float  # Seconds since the node's preparation or copy last made progress.
    awaits: list[str]  # The hosts that the copy of the checkpoint is waiting for.
