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
    REPLACED,
    JobRecord,
    Order,
    authority,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused, Tenancy
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import (
    Canvass,
    Heartbeat,
    Lease,
    Phase,
    Stance,
    Suspect,
    Verdict,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import Guidance, Presence

from .election import OUTLIVED, IslandFollower
from .follower import Follower, Halt
from .leader import Leader
from .restart_island import IslandLeader
from .verdicts import first_record, updated, verdict_of

PAUSE_SECONDS = 2  # Steps that are further apart show that this node has stood still.
SAVE_AGAIN_SECONDS = 2


class Workers(Protocol):
    """The node's processes of this launch."""

    phase: Phase

    @property
    def warning(self) -> str | None: ...

    @property
    def notes(self) -> list[str]: ...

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
    """`step` is for one thread. Other threads may call the methods that exchange heartbeats."""

    def __init__(self, order: Order, stored: JobRecord | None, node: Surroundings, workers: Workers) -> None:
        """`stored` is this launch's record, if an earlier supervisor has begun it."""
        self.launch, self._issued = order["launch"], order["issued"]
        self.record = stored or first_record(order, time_of_day=node.time_of_day())
        self._node, self._workers, self._stored = node, workers, stored
        self._lock = threading.Lock()
        follower, leader = (IslandFollower, IslandLeader) if "islands" in self.launch else (Follower, Leader)
        self._follower = follower(self.launch, order["host"], self.record, node.now())
        self._host, self._leader = order["host"], None
        self._stances: dict[str, Stance] | None = None  # Of a canvass that has not been weighed yet.
        if self._follower.leader == self._host:
            self._leader = leader(self.launch, self.record, node.now(), clock=node.time_of_day())
            if stored:
                self._leader.note_restart(node.now())
        self._announced = Lease(verdict=verdict_of(self.record), digest=digest_of(verdict_of(self.record)))
        self._held_digest: str | None = None
        self._stepped_at = self._tried_at = node.now()
        self._disk_trouble = ""
        self._stage: Literal["new", "working", "done"] = "new"

    @property
    def leads(self) -> bool:
        return self._leader is not None

    @property
    def leaders_address(self) -> str:
        with self._lock:
            return self._follower.leaders_address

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
            if isinstance(self._leader, IslandLeader) and not self.ended:
                return {**self.record, "islands": self._leader.standings()}
        return self.record

    def convene(self, presence: Presence) -> Guidance:
        with self._lock:
            if not isinstance(self._leader, IslandLeader) or self.ended:
                raise Refused("it leads no islands")
            return self._leader.convene(presence, self._node.now())

    def to_canvass(self) -> dict[str, str]:
        """The addresses of the nodes to ask for their stances."""
        with self._lock:
            side = self._leader or self._follower
            return (
                side.to_canvass(self._node.now()) if isinstance(side, (IslandLeader, IslandFollower)) else {}
            )

    def stance(self, canvass: Canvass) -> Stance:
        if canvass["launch"] != self.launch["id"] or not isinstance(self._follower, IslandFollower):
            raise Refused("it has no part in that launch")
        with self._lock:
            return self._follower.stance(self._node.now())

    def hear_stances(self, stances: dict[str, Stance]) -> None:
        with self._lock:
            self._stances = stances

    def amend(self, order: Order) -> None:
        """Take in the hosts that a later run has added."""
        with self._lock:
            self.launch["nodes"], self._issued = order["launch"]["nodes"], order["issued"]

    def stop(self, reason: str) -> None:
        with self._lock:
            self._follower.ask_to_stop(reason)

    def readmit(self, hosts: list[str]) -> None:
        with self._lock:
            if self._leader is None or self.ended:
                raise Refused("it leads no running job. Run the same command again.")
            self._leader.readmit(hosts)

    def unheard(self) -> dict[str, str]:
        """The addresses of the nodes that should report to this one, and do not."""
        with self._lock:
            hosts = self._leader.unheard(self._node.now()) if self._leader else []
            return {h: self.launch["nodes"][h]["address"] for h in hosts if h != self._host}

    def hear_of(self, host: str, tenancy: Tenancy) -> None:
        """What such a node is doing instead."""
        if tenancy["last_number"] > self.launch["number"] and self.record["attempt"]:
            self.stop(f"{REPLACED} {tenancy['last']}")
        elif (
            tenancy["last"] == self.launch["id"]
            and tenancy.get("ended_in_term", 0) > authority(self.record)[0]
        ):
            self.stop(OUTLIVED)
        elif (leader := self._leader) and tenancy["job"] and tenancy["launch"] != self.launch["id"]:
            with self._lock:
                leader.note_taken(host, tenancy["job"])

    def heartbeat(self) -> Heartbeat:
        unreached, cut = (self._node.out_of_reach(seconds) for seconds in (0, self.launch["peer_timeout"]))
        with self._lock:
            report = self._follower.report(self._node.now(), unreached=unreached, cut=cut)
            return Heartbeat(report=report, has=self._held_digest)

    def answer(self, heartbeat: Heartbeat) -> Lease:
        """The leader's side. The verdict stays available after the end, until the next launch."""
        with self._lock:
            if self._leader is None or heartbeat["report"]["launch"] != self.launch["id"]:
                raise Refused("it does not lead this launch")
            lease = self._announced
            holding = lease["verdict"] if heartbeat["has"] == lease["digest"] else None
            self._leader.hear(heartbeat["report"], self._node.now(), holding=holding)
        return Lease(verdict=None, digest=lease["digest"]) if holding else lease

    def renew(self, heartbeat: Heartbeat, lease: Lease) -> None:
        """A lease that comes late, from an earlier leader, renews nothing."""
        with self._lock:
            is_held = lease["verdict"] is None and lease["digest"] == self._held_digest
            if is_held or (lease["verdict"] and self._follower.heeds(lease["verdict"])):
                self._follower.hear(lease["verdict"], asked_at=heartbeat["report"]["clock"])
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
        self._notice_pause()
        with self._lock:
            self._weigh_stances()
        if self._leader:
            report = self.heartbeat()["report"]
            with self._lock:
                self._leader.hear(report, report["clock"], holding=self._leader.verdict)
                self._follower.hear(self._leader.decide(report["clock"]), asked_at=report["clock"])
        with self._lock:
            return self._follower.verdict(self._node.now())

    def _weigh_stances(self) -> None:
        follower, stances, self._stances = self._follower, self._stances, None
        if stances is None or not isinstance(follower, IslandFollower):
            return
        now, leader = self._node.now(), follower.leader
        if verdict := follower.weigh(stances, now):
            record = updated(self.record, verdict)
            self._leader = IslandLeader(self.launch, record, now, clock=self._node.time_of_day())
        if follower.leader != leader:
            self._held_digest = None
            self._leader = self._leader if verdict else None

    def _notice_pause(self) -> None:
        now = self._node.now()
        pause, self._stepped_at = now - self._stepped_at, now
        if pause > PAUSE_SECONDS:
            with self._lock:
                self._follower.note_pause(now)
                if self._leader:
                    self._leader.note_pause(pause, now)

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
        if follower.may_begin(verdict, self._node.now()):
            self._begin(verdict)
        workers.advance()
        at_store = workers.phase == "joining" and workers.at_store()
        with self._lock:
            follower.observe(workers.phase, at_store=at_store, suspect=workers.suspect())
            follower.activity = workers.activity()
        # Not sooner: a leader that restarts forgets an ending that is not yet final, and goes on.
        if follower.is_idle and verdict["state"] in FINAL_STATES:
            self._finish()

    def _begin(self, verdict: Verdict) -> None:
        with self._lock:
            self._follower.begin(verdict["attempt"])
        if not self._has_saved(verdict):
            raise WiretrainError(self._disk_trouble)
        self._workers.begin(verdict)

    def _finish(self) -> None:
        self._stage = "done"
        self._workers.close()

    def _store(self, verdict: Verdict) -> None:
        record = updated(self.record, verdict)
        record["issued"], record["warning"] = self._issued, self._workers.warning or record["warning"]
        if notes := self._workers.notes:
            record["notes"] = notes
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
        if verdict != self._announced["verdict"] and (
            self._has_saved(verdict) or verdict["grace"] is not None
        ):
            self._announced = Lease(verdict=verdict, digest=digest_of(verdict))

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
        return verdict["attempt"] <= (self._stored["attempt"] if self._stored else 0)
