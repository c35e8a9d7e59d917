"""One seed's fleet, settings and faults, played to the end of the launch."""

from random import Random

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world

from .checks import Checks, require
from .faults import FAULTS
from .host import StandInHost
from .network import Network
from .rank import STEPS
from .scripts import SCRIPTS
from .timeline import Timeline
from .workers import StandInWorkers

FAULTS_WITHIN_SECONDS = 35
DEADLINE_SECONDS = 400  # Enough to spend every deadline in each attempt, so only a loop takes longer.


class Schedule:
    workers_for, checks_for = StandInWorkers, Checks
    steps, sizes, procs = STEPS, (2, 2, 3, 3, 3, 4, 5), 1
    is_calm = False  # No further fault strikes.

    def __init__(self, seed, *, trace=None):
        self.random = random = Random(seed)
        self.timeline = Timeline(trace)
        self.network, self.checks = Network(self.timeline, random), self.checks_for(self)
        self.trainers = "abcde"[: random.choice(self.sizes)]
        self.script = random.choice((None, None, *SCRIPTS))
        self.has_optimizer = self.script and (self.script.needs_steps or seed % 5 < 3)
        self.untidy = self.script and random.random() < 0.3
        self.launch = self._plan_launch()
        self.hosts = {name: StandInHost(name, self) for name in self.launch["nodes"]}
        self.leader, self.ranks = self.hosts[self.launch["leader"]], {}
        needed = self.launch["min_nodes"] or len(self.trainers)
        self.may_lose_a_disk = 2 * needed - len(self.trainers) >= 2

    def play(self):
        """Return what the schedule has exercised, or raise a Violation."""
        timeline, hosts = self.timeline, list(self.hosts.values())
        timeline.note(
            "launch",
            f"{self.script}, steps: {bool(self.has_optimizer)}, untidy: {bool(self.untidy)}, {self.launch}",
        )
        for host in sorted(hosts, key=lambda host: host is not self.leader):
            host.boot()
        self._plan_faults(hosts)
        self._over = False
        self._await_end()
        while not self._over:
            timeline.advance()
        self.checks.ends()
        return self.checks.seen

    def ailment(self, rank, step):
        """What a rank does before this step, as a generator."""
        yield from ()

    def _plan_faults(self, hosts, faults=FAULTS):
        for _ in range(self.random.choice((0, 1, 1, 1, 2, 2, 3, 4, 6))):
            at = self.random.uniform(0, FAULTS_WITHIN_SECONDS)
            self.timeline.after(at, self._strike, self.random.choice(faults), self.random.choice(hosts))

    def _strike(self, fault, host):
        if self.is_calm:
            return
        host.note(f"FAULT {fault.__name__}")
        self.checks.faults[fault.__name__] += 1
        fault(self, host)

    def _await_end(self):
        busy = [name for name, host in self.hosts.items() if host.runs and not host.job.ended]
        stuck = self.checks.is_stuck() or self.timeline.now > DEADLINE_SECONDS
        require(not (busy and stuck), "a launch neither ends nor progresses", busy)
        self._over = stuck or (not busy and all(host.runs for host in self.hosts.values()))
        self.timeline.after(2, self._await_end)

    def _plan_launch(self):
        random, names = self.random, list(self.trainers)
        nodes = {
            name: {"address": name, "alias": name, "node_rank": rank, "first_rank": rank, "procs": self.procs}
            for rank, name in enumerate(names)
        }
        if coordinated := random.random() < 0.3:
            nodes["z"] = {"address": "z", "alias": "z", "node_rank": None, "first_rank": 0, "procs": 0}
        # With a checkpoint, more than half must take part, or else those present may all have been away.
        fewest = len(names) // 2 + 1 if self.script else 1
        elastic = random.random() < 0.5 and (not self.script or self.script.resumes_on_other_hosts)
        return {
            **dict.fromkeys(("id", "name", "identity", "terms", "started_by"), "simulated"),
            **dict.fromkeys(("commit", "rdzv_endpoint")),
            "number": 1,
            "nodes": world.seat(nodes, nodes),
            "leader": "z" if coordinated else "a",
            "rendezvous": "c10d",
            "min_nodes": random.randint(fewest, len(names)) if elastic else None,
            "max_restarts": random.choice((0, 1, 3, 3)),
            "timeout": None,
            "join_timeout": 25,
            "peer_timeout": random.choice((6, 10)),
            "recovery_timeout": 15,
            "stop_grace": random.choice((2, 8)),
        }
