"""Schedules of a job with islands. The leader, the round coordinator and each island's Replica are real.

Weights are the list of what has gone into them, so two islands hold the same ones only by the same history.
"""

from contextlib import suppress
from copy import deepcopy
from functools import partial

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import blame
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from wiretrain_node.control.verdicts import IDLE_PHASES
from wiretrain_node.patches.islands.replica import STATE, Replica

from . import faults
from .checks import Checks, require
from .schedule import FAULTS_WITHIN_SECONDS, Schedule
from .workers import StandInWorkers

TICK_SECONDS = (0.1, 0.4)
STEPS = 300  # The fastest island outlasts the faults.


class StandInOuterState:
    def __init__(self, name, checks):
        self._checks = checks
        self.state, self.replaces, self.has_just_joined = (f"initialised by {name}",), False, False

    def take(self, state):
        self.state, self.replaces, self.has_just_joined = state, True, True

    def step(self, deltas, weights, own):
        used = {host: deltas[host] for host in weights}
        self._checks.applies(self.state, used)
        self.state = (*self.state, tuple((host, delta["round"]) for host, delta in used.items()))


class StandInIsland:
    """A worker with its threads and its tensor store. A download takes some ticks."""

    def __init__(self, host, incarnation):
        self._host, self._fleet, self._checks = host, host.fleet, host.fleet.checks
        self.outer, self.store = StandInOuterState(f"{host.name}.{incarnation}", self._checks), {}
        settings = {
            "host": host.name,
            "incarnation": incarnation,
            "timeout": host.fleet.launch["peer_timeout"],
        }
        self.replica = Replica(
            settings, self.outer, publish=self._publish, say=host.note, tell=lambda **_: None
        )
        self.steps = self._credit = 0
        self.told, self.is_outlier, self.joined_in, self.alive = {}, False, None, True
        self._download, self._speed = iter(()), host.fleet.speeds[host.name]
        self._tick()

    def _publish(self, kind, round_id, tensor):
        self.store[kind] = round_id, tensor

    def _tick(self):
        if self.alive and self.steps < STEPS:
            if self._host.runs:
                self._call()
                before = self.replica.local["model_version"]
                if not next(self._download, False) and (download := self.replica.act()):
                    self._download = self._fetch(download)
                    next(self._download, None)
                if (version := self.replica.local["model_version"]) != before:
                    self._checks.holds(self, self._host.name, version)
                self._train()
            self._fleet.timeline.after(self._fleet.random.uniform(*TICK_SECONDS), self._tick)

    def _call(self):
        host, network = self._host, self._fleet.network
        leader = self._fleet.hosts[host.job.leaders_address]
        if leader.runs and network.carries(host, leader):
            training = {"model": "m", "first_model": "m", "batches": None, "progress": self.steps}
            training |= {"has_resumed": False, "is_ending": False}
            with suppress(Refused):
                response = leader.job.sync(
                    self.replica.request(training | {"step_seconds": 0.25 / self._speed})
                )
                if network.carries(leader, host):
                    self.replica.hear(deepcopy(response), asked_at=host.now())

    def _train(self):
        replica, outer = self.replica, self.outer
        self._credit = min(1, self._credit + self._speed)
        if self._credit < 1 or replica.must_wait(self._host.now()):
            return
        self._credit, self.steps, replica.stepless_rounds = 0, self.steps + 1, 0
        self._checks.progress()
        steps = replica.add_steps(1)
        self.is_outlier, outer.replaces = self.is_outlier and not outer.replaces, False
        if steps:
            delta = {"from": outer.state, "is_outlier": self.is_outlier, "round": replica.local["round_id"]}
            offer = {"steps": steps, "size": 1e6 if self.is_outlier else 1.0, "lr": 1.0, "seconds": 0}
            replica.offer(delta, offer | {"progress": self.steps, "trained": 1})
        self.told = {
            "in_step": replica.is_in_step(self._host.now()),
            "term": replica.local["model_version"]["term"],
        }

    def _fetch(self, download):
        fetched = {}
        for key, address in download.addresses.items():
            yield from [True] * self._fleet.random.randrange(12 if download.kind == STATE else 3)
            peer = self._fleet.hosts[address]
            island = self._fleet.network.joins(self._host, peer) and peer.workers.island
            round_id, tensor = island.store.get(download.kind, (None, None)) if island else (None, None)
            if round_id == download.round_id and self.replica.wants(download, key):
                fetched[key] = tensor
        self.replica.complete(download, fetched)


class StandInIslandWorkers(StandInWorkers):
    island = last = None

    def begin(self, verdict):
        self._fleet.checks.begins(self._host, verdict)
        self.phase, self._suspect = "running", None
        self.island = self.last = StandInIsland(self._host, verdict["attempt"])

    def halt(self, halt):
        job = self._fleet.hosts[self._host.job.leaders_address].job
        # A side without a majority gives up, and may yet be taken back.
        if halt.for_good and job and job.leads and not job.has_majority:
            self._fleet.checks.strikes(self._host.name)
        super().halt(halt)

    def fail(self, message, **_):
        if self.phase == "running":
            failure = blame(self._host.name, "worker_failed", message)
            self._stop("ready", {"failure": failure, "doubt": 0, "at": self._host.now()})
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

    def strikes(self, name):
        self._struck.add(name)

    def loses(self, host, *, for_good):
        super().loses(host, for_good=for_good)
        self.strikes(host.name)

    def begins(self, host, verdict):
        is_again = host.name in self._started
        require(host.name in self._struck or not is_again, "a healthy island is restarted", host.name)
        self._started.add(host.name)
        self.seen["restart"] += is_again

    def holds(self, island, name, version):
        weights = island.outer.state
        known = self._weights.setdefault(version["round_id"], weights)
        require(known == weights, "islands differ in their shared weights", version)
        self._moved_at.setdefault(weights[:-1], self._fleet.timeline.now)
        if island.outer.has_just_joined:
            island.outer.has_just_joined, island.joined_in = False, version["round"]
        elif island.joined_in is not None and self.faults.keys() <= {"kill_worker"}:
            is_used = version["credits"].get(name, {}).get("round") == version["round"]
            require(
                is_used or version["round"] < island.joined_in + 2,
                "a returning island does not contribute",
                name,
            )
            island.joined_in = None if is_used else island.joined_in

    def applies(self, weights, used):
        for host, delta in used.items():
            require(delta["from"] == weights, "foreign weights are averaged in", host)
            require(not delta["is_outlier"] or len(weights) < 2, "an outlier is averaged in", host)
        self.seen["round"] += 1

    def finishes(self, name, island):
        now = self._fleet.timeline.now
        self._lags[name] = now - self._moved_at.get(island.outer.state, now)

    def _judge(self, record):
        if record["state"] == "succeeded":
            lag, limit = self._lags[record["result"]], self._fleet.launch["peer_timeout"]
            require(lag < limit + 3, "a diverged model is the result", f"{lag:.0f} s behind")
            others = [each["share"] for name, each in record["islands"].items() if name != record["result"]]
            require(any(others) or not others, "one host's model is the result", record["result"])

    def _can_do_without(self, host):
        return len(set(self._fleet.trainers) - {host.name}) >= self._fleet.launch["min_nodes"]

    def _judge_end(self, record):
        launch = self._fleet.launch
        if self._lost and self._can_do_without(self._lost):
            rounds = [
                at for at in self._moved_at.values() if 5 < at - self._lost_at < launch["peer_timeout"] + 20
            ]
            is_early = self._lost_at <= 8  # Without shared weights yet, the others wait for it a while.
            require(rounds or is_early, "a lost host stops the others", "no round follows")
            require(
                not self._lost_for_good or record["result"] != self._lost.name,
                "a diverged model is the result",
                "the lost one's",
            )
        kills = self.faults["kill_worker"]
        if self.faults.keys() <= {"kill_worker", "make_outlier"} and kills <= launch["max_restarts"]:
            require(record["state"] == "succeeded", "a job that could go on fails", record["detail"])
            shares = [island["share"] for island in record["islands"].values()]
            require(min(shares) > 0, "an island's work is never used", shares)


def kill_worker(fleet, host):
    fleet.checks.strikes(host.name)
    faults.kill_worker(fleet, host)


def crash(fleet, host):
    fleet.checks.strikes(host.name)
    faults.crash(fleet, host)


def make_outlier(fleet, host):
    """Only where a sane peer has shown the coordinator what is usual."""
    if host.runs and host.workers.island and fleet.checks.faults.total() == 1 and fleet.timeline.now > 15:
        host.workers.island.is_outlier = True
        fleet.is_calm = True


def return_for_the_last_steps(fleet, host):
    """A fast island trains alone for long, and would finish before it has fetched the shared weights."""
    host = fleet.hosts[max(reversed(fleet.speeds), key=fleet.speeds.get)]
    island, away = host.runs and host.workers.island, 2 * fleet.launch["peer_timeout"] + 3
    if island:
        left = (STEPS - island.steps) * sum(TICK_SECONDS) / 2
        links = [(host, other) for other in fleet.hosts.values() if other is not host]
        cut = partial(faults.spoil, fleet, fleet.network.cuts, links, seconds=away)
        if fleet.checks.faults.total() == 1 and left > away + 1:
            fleet.is_calm = True
            fleet.timeline.after(left - away - 1, cut)


FAULTS = (
    *(kill_worker, crash, faults.isolate) * 3,
    faults.freeze,
    faults.cut_link,
    faults.deafen,
    *(make_outlier,) * 3,
    *(faults.lose_one_host,) * 3,
    faults.split,
    *(return_for_the_last_steps,) * 4,
)


class IslandSchedule(Schedule):
    workers_for, checks_for = StandInIslandWorkers, IslandChecks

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
