"""What each island tells the round coordinator, in the leader's supervisor, and what it hears back.

Only these messages pass through the leader. The islands fetch weights and updates from each other.
"""

from typing import Optional, TypedDict

from .messages import Call


class IslandSettings(TypedDict):
    """What an island's workers find in WIRETRAIN_ROUNDS."""

    host: str
    incarnation: int  # The attempt in which this island was started.
    timeout: int
    bits: int
    is_even: bool  # All islands have equally many workers.


class Credit(TypedDict):
    """What an island has put into the shared weights."""

    work: int  # Steps times workers.
    round: int  # Its last.
    progress: int  # Its script's steps by then.


class ModelVersion(TypedDict):
    """Names one state of the weights that the islands share."""

    term: int  # Of the last leader that has added to them.
    round: int
    round_id: str  # Of the round that has brought it about. No two are the same.
    credits: dict[str, Credit]


class Offer(TypedDict):
    """Describes an island's update: how far it has moved from the shared weights."""

    steps: int
    size: float
    lr: float
    progress: int
    trained: int  # How many of the numbers are not frozen.
    seconds: float  # For which making it has kept the island from training.


class LocalState(TypedDict):
    model_version: Optional[ModelVersion]
    round_id: Optional[str]  # To which the next two belong.
    offer: Optional[Offer]
    fetched: Optional[list[str]]  # The islands whose updates it has, once it has tried them all.
    serves: Optional[ModelVersion]  # The state that others can fetch from it.
    missed: Optional[ModelVersion]  # The state that it has failed to fetch.


class Training(TypedDict):
    """What only the thread that trains knows."""

    model: str  # Names one of the models that it trains, by its shapes.
    first_model: str
    batches: Optional[str]  # Digest of its first batches.
    has_resumed: bool
    is_ending: bool  # It has made its last step, and waits for one more round.
    progress: int  # Its script's steps, with those before its checkpoint.
    step_seconds: float  # 0 until it is known.


class SyncRequest(LocalState, Training):
    host: str
    incarnation: int
    rests: bool  # It makes no steps, so no round is to wait for it.


class Commit(TypedDict):
    """The outer step from one model version to the next."""

    parent: ModelVersion
    weights: dict[str, float]  # Of each update.
    outliers: list[str]  # These islands drop their work and return to the shared weights.


class SyncResponse(TypedDict):
    model_version: Optional[ModelVersion]
    commit: Optional[Commit]  # That has led to it.
    is_behind: bool  # The island lacks that version, and cannot work it out.
    is_quorate: bool
    initialises: bool  # Its own weights are to be the first version.
    serves_state: bool
    state_source: Optional[str]  # The address at which that version is to be had.
    round_id: Optional[str]  # Asks for an offer.
    contributors: Optional[dict[str, str]]  # Once the offers are in: the addresses to fetch them from.
    pause: float  # Seconds until it should call again, unless it has news.


SYNC = Call("sync", SyncRequest, SyncResponse, "rounds")
