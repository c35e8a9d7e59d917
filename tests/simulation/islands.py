"""Schedules of a job with islands. The leader, the convener and each island's choice of duty are real.

Weights are the list of what has gone into them, so two islands hold the same ones only by the same history.
"""

import math
from contextlib import suppress
from copy import deepcopy

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import blame
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.tenants import best_record
from wiretrain_node.control.verdicts import IDLE_PHASES
from wiretrain_node.patches.islands import duties

from . import faults
from .checks import Checks, require
from .schedule import FAULTS_WITHIN_SECONDS, Schedule
from .workers import StandInWorkers

TICK_SECONDS = (0.1, 0.4)
STEPS = 300  # The fastest island outlasts the faults.


class StandInIsland:
    """A worker, with its envoy and its shelf. A transfer takes some ticks."""

    def __init__(self, host, life):
        self._host, self._fleet, self._life = host, host.fleet, life
        self.stock, self.guidance, self.heard_at = duties.empty(), None, 0
        self.weights, self.shelf, self._updates = None, {}, {}
        self.steps = self._unshared = self._credit = 0
        self.told, self.is_wild, self.joined_in, self.alive = {}, False, None, True
        self._transfer = iter(())
        self._tick()

    def _tick(self):
        if self.alive and self.steps < STEPS:
            if self._host.runs:
                self._call()
                if self.guidance and not next(self._transfer, False):
                    self._transfer = self._do(duties.next_duty(self.stock, self.guidance), self.guidance)
                    next(self._transfer, None)
                self._train()
            self._fleet.timeline.after(self._fleet.random.uniform(*TICK_SECONDS), self._tick)

    def _call(self):
        host, network = self._host, self._fleet.network
        leader = self._fleet.hosts[host.job.leaders_address]
        if leader.runs and network.carries(host, leader):
            who = {
                "launch": "simulated",
                "host": host.name,
                "life": self._life,
                "rests": False,
                "has_resumed": False,
            }
            facts = {
                "model": "m",
                "batches": None,
                "progress": self.steps,
                "step_seconds": 0.25 / self._speed,
            }
            with suppress(Refused):
                guidance = deepcopy(leader.job.convene({**self.stock, **who, **facts}))
                if network.carries(leader, host):
                    self.guidance, self.heard_at = guidance, self._fleet.timeline.now

    @property
    def _speed(self):
        return self._fleet.speeds[self._host.name]

    def _train(self):
        guidance, stock = self.guidance, self.stock
        in_touch = guidance and self._fleet.timeline.now - self.heard_at < self._fleet.launch["peer_timeout"]
        self._credit = min(1, self._credit + self._speed)
        if self._credit < 1 or stock["head"] is None or (in_touch and duties.is_behind(stock, guidance)):
            return
        self._credit, self.steps, self._unshared = 0, self.steps + 1, self._unshared + 1
        self._fleet.checks.progress()
        if duties.owes_offer(stock, guidance):
            offer = {"steps": self._unshared, "size": 1e6 if self.is_wild else 1.0, "lr": 1.0, "seconds": 0}
            offer |= {"progress": self.steps, "trained": 1}
            update = {"from": self.weights, "is_wild": self.is_wild}
            self.shelf["update"], self._updates = (stock["ballot"], update), {self._host.name: update}
            self.stock = {**stock, "offer": offer}
        self.told = {
            "in_step": bool(in_touch and duties.is_in_step(stock, guidance)),
            "term": stock["head"]["term"],
        }

    def _do(self, duty, guidance):
        head, name = guidance["head"], self._host.name
        if duty == "found":
            self._hold(head, (f"founded by {name}.{self._life}",), duties.empty())
        elif duty == "apply":
            used = {host: self._updates[host] for host in guidance["commit"]["weights"]}
            self._fleet.checks.applies(self, name, used, head)
            if name in (*used, *guidance["commit"]["wild"]):
                self._unshared, self.is_wild = 0, False
            self._hold(head, (*self.weights, (head["ballot"], *used)), self.stock)
        elif duty == "borrow":
            if weights := (yield from self._get(guidance["lender"], "state", head["ballot"])):
                self._unshared, self.is_wild, self.joined_in = 0, False, head["round"]
                self._hold(head, weights, duties.empty())
            else:
                self.stock = {**self.stock, "missed": head}
        elif duty in ("lend", "unlend"):
            self.shelf["state"] = (head["ballot"], self.weights) if duty == "lend" else None
            self.stock = {**self.stock, "lends": head if duty == "lend" else None}
        elif duty == "enter":
            self._updates = {}
            self.stock = {**self.stock, "ballot": guidance["ballot"], "offer": None, "fetched": None}
        elif duty == "fetch":
            for host in (host for host in guidance["contributors"] if host != name):
                if update := (yield from self._get(host, "update", guidance["ballot"])):
                    self._updates[host] = update
            self.stock = {**self.stock, "fetched": list(self._updates)}

    def _get(self, name, place, ballot):
        yield from [True] * self._fleet.random.randrange(3)
        peer = self._fleet.hosts[name]
        island = self._fleet.network.joins(self._host, peer) and peer.workers.island
        held = island and island.shelf.get(place)
        return held[1] if held and held[0] == ballot else None

    def _hold(self, head, weights, stock):
        self._host.note(f"holds {head}")
        self._fleet.checks.holds(head, weights)
        self.weights, self.stock = weights, {**stock, "head": head}


class StandInIslandWorkers(StandInWorkers):
    island = last = None

    def begin(self, verdict):
        self._fleet.checks.begins(self._host, verdict)
        self.phase, self._suspect = "running", None
        self.island = self.last = StandInIsland(self._host, verdict["attempt"])

    def fail(self, message, **_):
        if self.phase == "running":
            failure = blame(self._host.name, message)
            self._stop("ready", {"failure": failure, "doubt": 0, "at": self._host.now(), "is_workers": True})
            self.close()

    def activity(self):
        return super().activity() | (self.last.told if self.last else {})

    def close(self):
        if self.island:
            self.island.alive, self.island = False, None

    def _run(self):
        if self.phase not in IDLE_PHASES and self.island.steps >= STEPS:
            self._fleet.checks.finishes(self._host.name, self.island)
            self._stop("finished", None)


class IslandChecks(Checks):
    def __init__(self, fleet):
        super().__init__(fleet)
        self._weights, self._struck, self._started, self._lags = {}, set(), set(), {}
        self._moved_at = {}  # When the shared weights first went on from each state.
        self.lost_at = None

    def strikes(self, name):
        self._struck.add(name)

    def begins(self, host, verdict):
        is_again = host.name in self._started
        require(host.name in self._struck or not is_again, "a healthy island is restarted", host.name)
        self._started.add(host.name)
        self.seen["restart"] += is_again

    def holds(self, head, weights):
        known = self._weights.setdefault(head["ballot"], weights)
        require(known == weights, "islands differ in their shared weights", head)
        self._moved_at.setdefault(weights[:-1], self._fleet.timeline.now)

    def applies(self, island, name, used, head):
        for host, update in used.items():
            require(update["from"] == island.weights, "foreign weights are averaged in", host)
            require(not update["is_wild"] or len(island.weights) < 2, "a wild update is averaged in", host)
        if island.joined_in is not None and self.faults.keys() <= {"kill_worker"}:
            is_in_time = name in used or head["round"] < island.joined_in + 2
            require(is_in_time, "a returning island does not contribute", name)
            island.joined_in = None if name in used else island.joined_in
        self.seen["round"] += 1

    def finishes(self, name, island):
        now = self._fleet.timeline.now
        self._lags[name] = now - self._moved_at.get(island.weights, now)

    def records(self, host, record):
        self.progress()

    def ends(self):
        """By the record that a controller would believe."""
        hosts, limit = self._fleet.hosts, self._fleet.launch["peer_timeout"]
        record = best_record({name: host.stored for name, host in hosts.items() if host.runs})
        if record is None:
            return
        self.seen[record["state"]] += 1
        self.seen["new leader"] += "office" in record
        if record["state"] == "succeeded":
            lag, rule = self._lags[record["result"]], "a diverged model is the result"
            require(lag < 2 * limit, rule, f"{lag:.0f} s behind")
        if self.faults.keys() <= {"kill_worker", "go_wild"}:
            require("office" not in record, "a healthy leader is replaced", record["leader"])
        if self.lost_at:
            rounds = [at for at in self._moved_at.values() if 5 < at - self.lost_at < limit + 20]
            require(
                rounds and record["state"] == "succeeded", "a lost leader stops the others", record["detail"]
            )
            require(
                record["result"] != self._fleet.leader.name, "a diverged model is the result", "the leader's"
            )
        kills = self.faults["kill_worker"]
        if self.faults.keys() <= {"kill_worker", "go_wild"} and kills <= self._fleet.launch["max_restarts"]:
            require(record["state"] == "succeeded", "a job that could go on fails", record["detail"])
            shares = [island["share"] for island in record["islands"].values()]
            require(min(shares) > 0, "an island's work is never used", shares)


def kill_worker(fleet, host):
    fleet.checks.strikes(host.name)
    faults.kill_worker(fleet, host)


def crash(fleet, host):
    fleet.checks.strikes(host.name)
    faults.crash(fleet, host)


def go_wild(fleet, host):
    """Only where a sane peer has shown the convener what is usual."""
    if host.runs and host.workers.island and fleet.checks.faults.total() == 1 and fleet.timeline.now > 15:
        host.workers.island.is_wild = True
        fleet.is_calm = True


def lose_leader(fleet, _):
    """For good, as the only fault, where enough others are left to go on."""
    others = [host for host in fleet.hosts.values() if host is not fleet.leader]
    is_alone = fleet.checks.faults.total() == 1 and fleet.timeline.now > 8
    if is_alone and len(others) >= 2:
        fleet.is_calm, fleet.checks.lost_at = True, fleet.timeline.now
        if fleet.random.random() < 0.5:
            fleet.leader.crash(math.inf)
        else:
            links = [(fleet.leader.name, host.name) for host in others]
            fleet.network.cuts.update([*links, *(link[::-1] for link in links)])


def split(fleet, host):
    """The network falls into two sides."""
    side = {host, fleet.random.choice(list(fleet.hosts.values()))}
    faults.spoil(
        fleet,
        fleet.network.cuts,
        [(a, b) for a in fleet.hosts.values() for b in fleet.hosts.values() if a in side and b not in side],
    )


FAULTS = (
    kill_worker,
    crash,
    faults.freeze,
    faults.isolate,
    faults.cut_link,
    faults.deafen,
    go_wild,
    *(lose_leader,) * 3,
    split,
)


class IslandSchedule(Schedule):
    workers_for, checks_for = StandInIslandWorkers, IslandChecks
    is_calm = False

    def _plan_launch(self):
        self.script = None
        self.speeds = {name: self.random.choice((1, 0.5, 0.25)) for name in self.trainers}
        self.speeds[self.random.choice(self.trainers)] = 1
        assert STEPS * sum(TICK_SECONDS) / 2 > FAULTS_WITHIN_SECONDS
        terms = {
            "islands": {"every": None, "bits": 8, "lead": None},
            "min_nodes": self.random.choice((1, 1, 2)),
        }
        return super()._plan_launch() | terms

    def _plan_faults(self, hosts):
        super()._plan_faults(hosts, FAULTS)

    def _strike(self, fault, host):
        if not self.is_calm:
            super()._strike(fault, host)
