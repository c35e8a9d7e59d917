"""What a follower tells its leader about once a second, what it hears back, and what an election asks."""

from typing import Literal, Optional, TypedDict

from .activity import Activity
from .jobs import Failure, JobRecord, Progress, StopRequest, Term

# A node prepares once, and is then ready or unfit. In each attempt it restores the checkpoint, joins the
# rendezvous, runs and stops, after which it is ready again or has finished.
Phase = Literal["preparing", "ready", "unfit", "restoring", "joining", "running", "stopping", "finished"]


class Suspect(TypedDict):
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
    stop: Optional[StopRequest]
    suspect: Optional[Suspect]
    unreached: list[str]  # Peers to which no path leads.
    cut: list[str]  # Those to which none has led for job_peer_timeout.
    clock: float  # The node's own monotonic clock, which `suspect` also uses.


class Verdict(Progress):
    grace: Optional[int]  # Once this is set, nodes stop their workers, and kill them after so many seconds.
    ending: bool  # No attempt follows.


class Support(TypedDict):
    """What a follower adds to its leader's majority."""

    term: int  # Of the verdict that it holds.
    stamp: float  # From the last lease that it has received.
    revision: int  # The last of that term that it has stored.
    vote: int  # The highest term that it has voted in. A leader of a lower term cannot count on it.


class Heartbeat(TypedDict):
    report: Report
    support: Support
    has: Optional[str]  # Digest of the verdict that the follower holds.


class Lease(TypedDict):
    verdict: Optional[Verdict]  # None if the follower already holds it.
    digest: str
    is_committed: bool  # A majority has stored the verdict's attempt and outcome.
    stamp: float  # The leader's clock.
    age: float  # Seconds since the leader was last sure of its majority. The lease is so much shorter.


class Poll(TypedDict):
    """For a node that the asker has lost touch with, or for all if it has lost its leader."""

    run: str
    launch: str
    number: int


class Voter(TypedDict):
    """What a node has stored, and whether it would vote."""

    term: Term
    revision: int
    vote: Optional[Term]
    is_leaderless: bool
    is_fit: bool


class PollAnswer(TypedDict, total=False):
    voter: Voter  # While it takes part in the launch.
    ended: JobRecord  # Once its part has ended.
    taken_by: str  # Describes another launch that holds it.
    successor: str  # The id of a later launch of the same run.
