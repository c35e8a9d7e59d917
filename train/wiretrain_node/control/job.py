"""One launch on one node: applies the leader's and the follower's decisions, in a safe order.

It does no I/O of its own. Whatever it needs of the node comes through `Surroundings` and `Workers`.
"""

from __future__ import annotations

import threading
from typing import Literal, Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.activity import Activity, Pace
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import digest_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    JobRecord,
    Order,
    Participant,
    StopRequest,
    term_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import (
    Heartbeat,
    Lease,
    Phase,
    PollAnswer,
    Support,
    Suspect,
    Verdict,
    Voter,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import SyncRequest, SyncResponse

from .election import Election
from .follower import Follower, Halt
from .heartbeats import Heartbeats
from .leader import Leader
from .restart_island import RestartIsland
from .restart_world import RestartWorld
from .verdicts import IDLE_PHASES, first_record, updated, version_of

POLL_AHEAD_SECONDS = 2  # A node starts to poll so long before its lease ends, to be ready for an election.
PAUSE_SECONDS = 2  # Steps that are further apart show that this node has stood still.
SAVE_AGAIN_SECONDS = 2


class Workers(Protocol):
    """The node's processes of this launch."""

    phase: Phase

    @property
    def warning(self) -> str | None: ...

    @property
    def notes(self) -> list[str] | None:
        """None if these workers have never had any, so that an earlier supervisor's stay."""

    @property
    def start(self) -> str | None: ...

    def prepare(self) -> None: ...

    def begin(self, verdict: Verdict) -> None: ...

    def halt(self, halt: Halt) -> None: ...

    def advance(self) -> None:
        """Do what is due, perhaps after a short wait."""

    def suspect(self) -> Suspect | None: ...

    def at_store(self) -> bool: ...

    def activity(self) -> Activity: ...

    def pace(self) -> Pace | None: ...

    def close(self) -> None:
        """Leave no process behind."""


class Surroundings(Protocol):
    def now(self) -> float: ...

    def time_of_day(self) -> float: ...

    def out_of_reach(self, seconds: float) -> list[str]:
        """The peers to which no path has led for this long."""

    def save(self, record: JobRecord) -> None:
        """Write it durably, or raise OSError."""


class Job:
    """`step` is for one thread. Other threads may call the methods that exchange messages."""

    def __init__(self, order: Order, stored: JobRecord | None, node: Surroundings, workers: Workers) -> None:
        """`stored` is this launch's record, if an earlier supervisor has begun it."""
        self.launch, self._host, self._issued = order["launch"], order["host"], order["issued"]
        self.record = stored or first_record(order, time_of_day=node.time_of_day())
        self._node, self._workers, self._stored = node, workers, stored
        self._lock = threading.Lock()
        self._follower = Follower(self.launch, self._host, self.record, node.now())
        self._election = Election(self._host, self.record.get("vote"))
        self._leader: Leader | None = None
        self._last_heartbeats: Heartbeats | None = None  # Of the last term that this node has led.
        self._announced: tuple[Verdict, str] | None = None  # By this node as the leader, with its digest.
        self._held_digest: str | None = None
        self._born = self._stepped_at = self._tried_at = node.now()
        self._began_at = node.now() - (node.time_of_day() - self.record["started_at"])
        self._disk_trouble = ""
        self._stage: Literal["new", "working", "done"] = "new"
        if self._follower.leader["leader"] == self._host and self._election.voted_in <= term_of(self.record):
            leader = self._lead(self.record)
            if self.ended:
                self._announce(leader.verdict)
            elif stored:
                leader.note_restart(node.now())

    @property
    def leads(self) -> bool:
        return self._leader is not None

    @property
    def has_majority(self) -> bool:
        with self._lock:
            return self._leader is not None and self._leader.quorum.holds(self._node.now())

    @property
    def leaders_address(self) -> str:
        return self._follower.leader["address"]

    @property
    def ended(self) -> bool:
        """The launch is over, and none of its processes is left here."""
        return self.record["state"] in FINAL_STATES

    @property
    def is_working(self) -> bool:
        return self._stage == "working"

    @property
    def activity(self) -> Activity | None:
        return self._follower.activity if self.is_working else None

    @property
    def live_record(self) -> JobRecord:
        """With what changes too often to be stored."""
        with self._lock:
            islands = self._leader.policy.islands() if self._leader and not self.ended else None
        return {**self.record, "islands": islands} if islands else self.record

    def sync(self, request: SyncRequest) -> SyncResponse:
        with self._lock:
            return self._acting_leader().policy.sync(request, self._node.now())

    def readmit(self, hosts: list[str]) -> None:
        with self._lock:
            self._acting_leader().policy.readmit(hosts)

    def amend(self, order: Order) -> None:
        """Take in the hosts that a later run has added."""
        with self._lock:
            self.launch["nodes"] = {**self.launch["nodes"], **order["launch"]["nodes"]}
            self._issued = order["issued"]

    def stop(self, request: StopRequest) -> None:
        with self._lock:
            self._follower.ask_to_stop(request)

    def to_poll(self) -> dict[str, str]:
        """The addresses of the nodes that do not report to this leader, or of all if its own is missing."""
        with self._lock:
            now, leader = self._node.now(), self._leader
            is_missing = self._follower.lease_left(now) < POLL_AHEAD_SECONDS < now - self._born
            return {
                host: node["address"]
                for host, node in self._known_nodes().items()
                if host != self._host
                and (is_missing or (leader and not leader.heartbeats.is_fresh(host, now)))
            }

    def answer_poll(self) -> PollAnswer:
        with self._lock:
            return {"ended": self.record} if self.ended else {"voter": self._voter(self._node.now())}

    def hear_poll(self, host: str, answer: PollAnswer) -> None:
        with self._lock:
            follower, launch = self._follower, self.launch["id"]
            if voter := answer.get("voter"):
                self._election.hear(host, voter, self._node.now())
                follower.follow(voter["term"], self._node.now())
            elif "successor" in answer and self.record["attempt"]:
                detail = f"replaced by launch {answer['successor']}"
                follower.ask_to_stop(StopRequest(launch=launch, reason=detail, code="replaced"))
            elif (ended := answer.get("ended")) and ended["state"] == "stopped":
                code = ended.get("reason", "requested")
                follower.ask_to_stop(StopRequest(launch=launch, reason=ended["detail"], code=code))
            elif ended and _is_decided(ended, host, follower.heard):
                follower.hear_of_end(ended)
                self._leader = None
            elif self._leader and ended and ended["failure"]:
                self._leader.heartbeats.gave_up[host] = ended["failure"]
            elif self._leader and "taken_by" in answer:
                self._leader.note_taken(host, answer["taken_by"])

    def heartbeat(self) -> Heartbeat:
        unreached, cut = (self._node.out_of_reach(seconds) for seconds in (0, self.launch["peer_timeout"]))
        with self._lock:
            report = self._follower.report(self._node.now(), unreached=unreached, cut=cut)
            return Heartbeat(report=report, support=self._support(), has=self._held_digest)

    def answer(self, heartbeat: Heartbeat) -> Lease:
        """The leader's side. The verdict stays available after the end, until the next launch."""
        with self._lock:
            if self._leader is None or heartbeat["report"]["launch"] != self.launch["id"]:
                raise Refused("it does not lead this launch")
            if not self.ended and self._node.now() - self._stepped_at > self.launch["peer_timeout"]:
                raise Refused("it is stuck, as on a disk that hangs")  # So that the others replace it.
            verdict, digest = self._announced or (None, "")
            is_held = heartbeat["has"] == digest
            self._take_heartbeat(self._leader, heartbeat, holding=verdict if is_held else None)
            if verdict is None:
                raise Refused("it has not stored the launch yet")
            return self._grant(self._leader, heartbeat, None if is_held else verdict, digest)

    def renew(self, heartbeat: Heartbeat, lease: Lease) -> None:
        """A lease renews nothing if it is from an earlier leader, or was asked for before this node voted."""
        with self._lock:
            verdict, follower = lease["verdict"], self._follower
            is_current = (
                term_of(verdict) >= term_of(follower.heard)
                if verdict
                else lease["digest"] == self._held_digest
            )
            if is_current and heartbeat["support"]["vote"] == self._election.voted_in and not self._leader:
                follower.hear(lease, asked_at=heartbeat["report"]["clock"], now=self._node.now())
                self._held_digest = lease["digest"]

    def refused(self, reason: str) -> None:
        with self._lock:
            self._follower.hear_refusal(reason)

    def step(self) -> None:
        verdict = self._consult()
        if self._stage != "done":
            try:
                self._work(verdict)
            except (OSError, WiretrainError) as error:
                self._follower.give_up(f"cannot run the job: {error}", self._node.now())
                self._finish()
        if self._stage == "done":
            self._store(verdict)

    def save_again(self) -> None:
        """Write the record if a full disk has kept that from working, also after the launch has ended."""
        if self.record != self._stored and self._node.now() - self._tried_at > SAVE_AGAIN_SECONDS:
            self._save(self.record)

    def _consult(self) -> Verdict:
        heartbeat = self.heartbeat() if self._leader else None
        with self._lock:
            now = self._node.now()
            self._notice_pause(now)
            self._enforce_timeout(now)
            self._elect(now)
            if heartbeat and (leader := self._leader):
                self._take_heartbeat(leader, heartbeat, holding=leader.verdict)
                self._follower.hear(
                    self._grant(leader, heartbeat, leader.decide(now), ""), asked_at=now, now=now
                )
            return self._follower.verdict(now)

    def _notice_pause(self, now: float) -> None:
        pause, self._stepped_at = now - self._stepped_at, now
        if pause > PAUSE_SECONDS:
            self._follower.note_pause(now)
            if self._leader:
                self._leader.note_pause(pause, now)

    def _enforce_timeout(self, now: float) -> None:
        """Every node does, as a leader that has joined late does not know when the launch began."""
        if (timeout := self.launch["timeout"]) and now - self._began_at > timeout:
            reason = f"job_timeout of {timeout} s reached"
            self._follower.ask_to_stop(StopRequest(launch=self.launch["id"], reason=reason, code="timeout"))

    def _elect(self, now: float) -> None:
        follower, election = self._follower, self._election
        heard, nodes = follower.heard, self._known_nodes()
        voters = heard.get("voters", [list(nodes)])
        won = election.advance(self._voter(now), version_of(heard), voters, nodes, now)
        if (leader := self._leader) and (
            leader.resigns or max(election.voted_in, follower.leader["term"]) > term_of(leader.verdict)
        ):
            self._leader, self._last_heartbeats = None, leader.heartbeats
        if won and not self._leader:
            self.launch["nodes"], self._held_digest = nodes, None
            leader = self._lead(updated(self.record, {**heard, "office": won}))
            if self._last_heartbeats and follower.term["leader"] == self._host:
                leader.heartbeats.inherit(self._last_heartbeats)
            leader.note_election(follower.term["leader"], now)
            follower.follow(won, now)

    def _known_nodes(self) -> dict[str, Participant]:
        """A host that was added later may be known here only from a verdict."""
        return {**self._follower.heard["nodes"], **self.launch["nodes"]}

    def _lead(self, record: JobRecord) -> Leader:
        policy = RestartIsland if "islands" in self.launch else RestartWorld
        self._leader = Leader(self.launch, record, policy, self._node.now(), clock=self._node.time_of_day())
        self._announced = None
        return self._leader

    def _acting_leader(self) -> Leader:
        if self._leader is None or self.ended:
            raise Refused("it leads no running job. Run the same command again.")
        return self._leader

    def _take_heartbeat(self, leader: Leader, heartbeat: Heartbeat, *, holding: Verdict | None) -> None:
        leader.hear(heartbeat["report"], self._node.now(), holding=holding)
        leader.quorum.hear(heartbeat["report"]["host"], heartbeat["support"], self._node.now())

    def _grant(self, leader: Leader, heartbeat: Heartbeat, verdict: Verdict | None, digest: str) -> Lease:
        stamp, age = leader.quorum.grant(heartbeat["report"]["host"], heartbeat["support"], self._node.now())
        return Lease(verdict=verdict, digest=digest, is_committed=leader.is_committed, stamp=stamp, age=age)

    def _support(self) -> Support:
        # Only what is on the disk counts, with one exception: a proposed success counts even if a full disk
        # has kept it in memory. At worst, a later leader that lacks it repeats the end of the training.
        kept = self.record if "outcome" in self.record else self._stored
        term = term_of(self._follower.heard)
        revision = version_of(kept)[1] if term_of(kept) == term else 0
        return Support(term=term, stamp=self._follower.stamp, revision=revision, vote=self._election.voted_in)

    def _voter(self, now: float) -> Voter:
        follower, stored = self._follower, self._stored
        if self._leader:
            is_free = self._leader.quorum.has_lapsed(now)
        else:
            has_voted = self._election.voted_in > term_of(follower.heard)
            is_free = follower.silence(now) > self.launch["peer_timeout"] or (
                has_voted and follower.lease_left(now) < 0
            )
        is_running = follower.heard["attempt"] and follower.heard["state"] not in FINAL_STATES
        return Voter(
            term=stored["office"] if stored and "office" in stored else follower.first_term,
            revision=version_of(stored)[1],
            vote=stored.get("vote") if stored else None,
            is_leaderless=bool(is_free and is_running),
            is_fit=follower.phase != "unfit" and self.record == stored,
        )

    def _work(self, verdict: Verdict) -> None:
        follower, workers = self._follower, self._workers
        is_halted = workers.phase == "unfit" and workers.suspect() is None  # In the middle of preparing.
        if (self._stage == "new" or is_halted) and not follower.is_ending(verdict):
            self._stage = "working"
            workers.prepare()
        # Halt before writing: a slow disk must not keep workers alive beyond the lease.
        if halt := follower.halt(verdict, self._node.now()):
            workers.halt(halt)
        # Write before beginning: after a crash, the record must show every attempt that has run.
        if verdict["state"] not in FINAL_STATES:
            self._store(verdict)
        if self._claim(verdict):
            workers.begin(verdict)
        workers.advance()
        at_store = workers.phase == "joining" and workers.at_store()
        with self._lock:
            follower.observe(workers.phase, at_store=at_store, suspect=workers.suspect())
            follower.activity = workers.activity()
        # Stay ready until the state is final, as a leader that restarts forgets an ending and goes on.
        if follower.phase in IDLE_PHASES and verdict["state"] in FINAL_STATES:
            self._finish()

    def _claim(self, verdict: Verdict) -> bool:
        """Whether to start the workers now. The follower then counts the attempt as begun."""
        with self._lock:
            follower, now = self._follower, self._node.now()
            if follower.is_due(verdict, now) and not self._has_saved(verdict):
                follower.begin(verdict["attempt"])
                raise WiretrainError(self._disk_trouble)
            if may_begin := follower.may_begin(verdict, now):
                follower.begin(verdict["attempt"])
            return may_begin

    def _finish(self) -> None:
        self._stage = "done"
        self._workers.close()

    def _store(self, verdict: Verdict) -> None:
        record = updated(self.record, verdict)
        record["issued"], record["warning"] = self._issued, self._workers.warning or record["warning"]
        if (notes := self._workers.notes) is not None:
            record["notes"] = notes
        if start := self._workers.start:
            record["start"] = start
        record["leader"] = self._follower.term["leader"]
        if self._election.vote:
            record["vote"] = self._election.vote
        record["hosts"] = list(world.seat(self.launch["nodes"], self.launch["nodes"]))
        if record["state"] in FINAL_STATES:
            record["ended_at"] = self._node.time_of_day()
            if pace := self._workers.pace():
                record["pace"] = pace
        if record == self.record and (self._stored or self._disk_trouble):
            self.save_again()
        else:
            self._save(record)
        # After a crash, the leader would give the number of an unsaved attempt to another.
        if self._leader and (self._has_saved(verdict) or verdict["grace"] is not None):
            self._announce(verdict)

    def _announce(self, verdict: Verdict) -> None:
        if self._announced is None or verdict != self._announced[0]:
            self._announced = verdict, digest_of(verdict)

    def _save(self, record: JobRecord) -> None:
        """Others see it only afterwards. One that cannot be written is served from memory, and says why."""
        self._tried_at = self._node.now()
        try:
            self._node.save(record)
        except OSError as error:
            self._disk_trouble = f"cannot write the job's record: {error}. Make room on its disk."
            self.record = {**record, "warning": self._disk_trouble}
        else:
            self.record = self._stored = record

    def _has_saved(self, verdict: Verdict) -> bool:
        return not verdict["attempt"] or version_of(verdict) <= version_of(self._stored)


def _is_decided(ended: JobRecord, host: str, heard: Verdict) -> bool:
    """Whether a node's record ends the launch for all. That of a follower which has given up does not."""
    return ended["state"] == "succeeded" or (host == ended["leader"] and term_of(ended) >= term_of(heard))
