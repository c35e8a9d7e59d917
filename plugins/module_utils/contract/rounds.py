"""What each island tells the convener of the rounds, in the leader's supervisor, and what it hears back.

Its own supervisor passes that on, so an island need not know who leads. Only these messages pass through the
convener. The islands fetch weights and updates from each other.
"""

from typing import Optional, TypedDict

from .messages import Call, Envelope


class Terms(TypedDict):
    """What an island's workers find in WIRETRAIN_ROUNDS."""

    port: int  # Of its supervisor, on the loopback address.
    address: str  # Its own.
    patience: int
    bits: int
    is_even: bool  # All islands have equally many workers.
    envelope: Envelope
    launch: str
    host: str
    life: int


class Credit(TypedDict):
    """What an island has put into the shared weights."""

    work: int  # Steps times workers.
    round: int  # Its last.
    progress: int  # Its script's steps by then.


class Head(TypedDict):
    """Names one state of the weights that the islands share."""

    term: int  # Of the last leader that has added to them.
    round: int
    ballot: str  # That has brought it about. No two are the same.
    credits: dict[str, Credit]


class Offer(TypedDict):
    """An island's update: how far it has moved from the shared weights."""

    steps: int
    size: float
    lr: float
    progress: int
    trained: int  # How many of the numbers are not frozen.
    seconds: float  # For which making it has kept the island from training.


class Stock(TypedDict):
    head: Optional[Head]
    ballot: Optional[str]  # To which the next two belong.
    offer: Optional[Offer]
    fetched: Optional[list[str]]  # The islands whose updates it has, once it has tried them all.
    lends: Optional[Head]  # The state that others can fetch from it.
    missed: Optional[Head]  # The state that it has failed to fetch.


class Presence(Stock):
    launch: str
    host: str
    life: int  # The attempt in which this island was started.
    model: str  # Digest of the shapes of what it trains.
    batches: Optional[str]  # Digest of its first batches.
    has_resumed: bool
    progress: int  # Its script's steps, with those before its checkpoint.
    step_seconds: float  # 0 until it is known.
    rests: bool  # It makes no steps, so no round is to wait for it.


class Commit(TypedDict):
    """The outer step from one head to the next."""

    parent: Head
    weights: dict[str, float]  # Of each update.
    wild: list[str]  # These islands drop their work and return to the shared weights.
    progress: int  # Of the island that is furthest.


class Guidance(TypedDict):
    head: Optional[Head]
    commit: Optional[Commit]  # That has led to it.
    is_behind: bool  # The island lacks the head, and cannot work it out.
    is_quorate: bool
    founds: bool  # Its own weights are to be the head.
    lends: bool
    lender: Optional[str]  # The address at which the head is to be had.
    ballot: Optional[str]  # Asks for an offer.
    contributors: Optional[dict[str, str]]  # Once the offers are in: the addresses to fetch them from.
    pause: float  # Seconds until it should call again, unless it has news.


CONVENE = Call("convene", Presence, Guidance)
