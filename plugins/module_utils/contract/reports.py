"""What a follower tells its leader about once a second, and what it hears back."""

from typing import Literal, Optional, TypedDict

from .activity import Activity
from .jobs import Failure, Islands, JobState, Office, Participant, Restart, Sickness

# A node prepares once, and is then ready or unfit. In each attempt it restores the checkpoint, joins the
# rendezvous, runs and stops, after which it is ready again or has finished.
Phase = Literal["preparing", "ready", "unfit", "restoring", "joining", "running", "stopping", "finished"]


class _SuspectExtras(TypedDict, total=False):
    is_workers: bool  # A process of the job has failed, and not the node or its link.


class Suspect(_SuspectExtras):
    """A failure that may have caused the others. The lowest `doubt` is blamed, and then the earliest."""

    failure: Failure
    doubt: int
    at: float


class _ReportExtras(TypedDict, total=False):
    activity: Activity


class Report(_ReportExtras):
    host: str
    launch: str
    attempt: int  # The last one that this node has begun.
    phase: Phase
    at_store: bool  # Whether it has reached the rendezvous store.
    stop: Optional[str]  # Why a user has told this node to stop.
    suspect: Optional[Suspect]
    unreached: list[str]  # Peers to which no path leads.
    cut: list[str]  # Those to which none has led for job_peer_timeout.
    clock: float  # The node's own monotonic clock, which `suspect` also uses.


class Verdict(Sickness, Islands):
    state: JobState
    attempt: int  # 0 until the nodes are ready.
    nodes: dict[str, Participant]  # The members of that attempt.
    grace: Optional[int]  # Once this is set, nodes stop their workers, and kill them after so many seconds.
    ending: bool  # No attempt follows.
    detail: str
    failure: Optional[Failure]
    restarts: list[Restart]
    restarts_left: int


class Heartbeat(TypedDict):
    report: Report
    has: Optional[str]  # Digest of the verdict that the follower holds.


class Lease(TypedDict):
    verdict: Optional[Verdict]  # None if the follower already holds it.
    digest: str


class Canvass(TypedDict):
    launch: str


class Stance(TypedDict):
    """What a node of a job with islands tells another that misses it or its leader."""

    office: Optional[Office]
    leads: bool
    last_heard: Optional[Verdict]  # Only if it has lost its leader, and would have another.
    stop: Optional[str]
