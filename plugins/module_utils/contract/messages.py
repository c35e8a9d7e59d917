"""The calls that a supervisor answers: from its peers, from its host, and from its job's programs.

Each call is one line of JSON each way. To change a message, add an optional key, so that both releases
understand it. A change that cannot be made that way needs a new PROTOCOL, which each side refuses by name.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Generic, Literal, Optional, TypedDict, TypeVar

from .activity import Activity
from .errors import WiretrainError
from .holdings import Holding
from .jobs import JobRecord
from .mesh import Sighting, TunnelStatus
from .nodes import Software
from .reports import Heartbeat, Lease, Poll, PollAnswer
from .schema import Invalid, parse, validate

PROTOCOL = 1
OTHER_RELEASE = "its supervisor is from another release."
MAX_MESSAGE_BYTES = 256 << 20  # A snapshot of a million files.

# Who answers a call: a supervisor, its store of one job's snapshots, the leader's round coordinator, a node's
# checkpoint mirror, or an island. `datasets` is rsync's daemon, which speaks its own protocol.
Service = Literal["supervisor", "store", "rounds", "mirror", "tensors", "share", "datasets"]

Q = TypeVar("Q", bound=Mapping[str, object])
A = TypeVar("A", bound=Mapping[str, object])


class Refused(WiretrainError):
    """The other side has answered, but not with what was asked for."""


class Envelope(TypedDict):
    version: int
    op: str


class Refusal(TypedDict):
    refused: str


@dataclass(frozen=True)
class Call(Generic[Q, A]):
    op: str
    request: type[Q]
    answer: type[A]
    service: Service = "supervisor"

    def encode(self, request: Q) -> bytes:
        return line_of({**Envelope(version=PROTOCOL, op=self.op), **request})

    def read_answer(self, reader: IO[bytes]) -> A:
        line = reader.readline(MAX_MESSAGE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionError("the reply was cut short")
        try:
            answer = parse(dict, line)
            if "refused" in answer:
                raise Refused(validate(Refusal, answer)["refused"])
            return validate(self.answer, answer)
        except Invalid as error:
            raise Refused(f"its supervisor's answer to `{self.op}` is not valid: {error}.") from error


def line_of(message: Mapping[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Empty(TypedDict):
    pass


class Echo(TypedDict, total=False):
    payload: Optional[str]


class Echoed(Echo):
    clock: float  # The time of day on the node that answers.


class Key(TypedDict):
    key: str


class Accepts(TypedDict):
    accepts: bool


class LostPeers(TypedDict):
    of: list[str]


class Sightings(TypedDict):
    sightings: dict[str, Sighting]


class Duration(TypedDict):
    seconds: float


class JobName(TypedDict):
    job: str


class Held(TypedDict):
    runs: list[Holding]


class Hosts(TypedDict):
    hosts: list[str]


# Between supervisors.
ECHO = Call("echo", Echo, Echoed)
ACCEPTS = Call("accepts", Key, Accepts)
SIGHTINGS = Call("sightings", LostPeers, Sightings)
HEARTBEAT = Call("heartbeat", Heartbeat, Lease)
POLL = Call("poll", Poll, PollAnswer)
HOLDING = Call("runs", JobName, Held)
# These are followed by a stream of bytes in place of an answer.
DRAIN = Call("drain", Duration, Empty)
FLOOD = Call("flood", Duration, Empty)


class Destination(TypedDict):
    peer: Optional[str]  # A mesh address. None: the leader's.
    service: Service
    timeout: Optional[float]  # For connecting.


class Visit(TypedDict):
    run: str
    launch: str
    service: Service


class Blobs(TypedDict):
    digests: list[str]


# A job's program sends its supervisor DIAL, which sends the peer ENTER. The call to the service follows.
DIAL = Call("dial", Destination, Empty)
ENTER = Call("enter", Visit, Empty)
DATASETS = Call("datasets", Empty, Empty)  # In place of ENTER, as a dataset belongs to no job.
BLOBS = Call("blobs", Blobs, Empty, "store")  # The answer is followed by a bundle.


class StatusRequest(TypedDict, total=False):
    reconcile: bool  # Apply the host's files to the tunnel first.


class _LinkFigures(TypedDict, total=False):
    error: str
    clock_ahead_s: float
    rtt_ms: float


class LinkResult(_LinkFigures):
    failed: Optional[Literal["connect", "bulk"]]  # The step that did not work.


class Standing(TypedDict):
    """Of a queued launch, as its scheduler sees it."""

    detail: str
    blocks: bool


class _Probed(TypedDict, total=False):
    links: dict[str, LinkResult]
    shm_bytes: int
    activity: Activity  # While a launch is active.
    queue: dict[str, Standing]  # By launch.
    software: Software  # Added by the probe module.


class Status(_Probed):
    version: str  # Digest of the supervisor's archive.
    tunnel: TunnelStatus
    job: Optional[JobRecord]


class _ProbeOptions(Duration, total=False):
    bulk: bool
    measure: bool  # Measure each path's MTU again.


class ProbeRequest(_ProbeOptions):
    addresses: dict[str, str]


class BandwidthRequest(Duration):
    address: str


# Megabits a second in each direction, or None where the transfer stalled.
Rates = TypedDict("Rates", {"out": Optional[float], "in": Optional[float]})


class CollectiveRequest(Duration):
    user: str
    workers: list[dict[str, str]]  # The environment of each.


class _WorkerDetails(TypedDict, total=False):
    seconds: float
    output: str


class WorkerResult(_WorkerDetails):
    state: Literal["ok", "failed", "hung"]


class Reduced(TypedDict):
    workers: list[WorkerResult]


class Inquiry(JobName):
    addresses: dict[str, str]


class Holdings(TypedDict):
    holdings: dict[str, Optional[list[Holding]]]  # None for a member that does not answer.


# From the host's modules.
INQUIRE = Call("inquire_runs", Inquiry, Holdings)
READMIT = Call("readmit", Hosts, Empty)
STATUS = Call("status", StatusRequest, Status)
PROBE = Call("probe", ProbeRequest, Status)
BANDWIDTH = Call("bandwidth", BandwidthRequest, Rates)
START_COLLECTIVE = Call("start_collective", CollectiveRequest, Empty)
FINISH_COLLECTIVE = Call("finish_collective", Duration, Reduced)
