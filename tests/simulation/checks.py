"""What must hold in every schedule."""

from collections import Counter

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import term_of
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.tenants import best_record
from wiretrain_node.control.verdicts import SHORT_GRACE_SECONDS

from .disk import Content
from .scripts import Unusable

SLACK_SECONDS = 10


class Violation(BaseException):
    """Not an Exception, so that nothing on the way up can take it for a fault of the schedule."""


def require(condition, rule, detail):
    if not condition:
        raise Violation(f"{rule}: {detail}")


class Checks:
    def __init__(self, fleet):
        self._fleet = fleet
        self._excused, self._worlds, self._begun, self._starts = set(), {}, set(), {}
        self._safe_step = self._saved_step = self._progressed_at = 0
        self._saves, self._succeeded = {}, False
        self._arrivals, self._followed_step = Counter(), 0
        self._leaders, self._lost = {}, None
        self.faults = Counter()
        self.seen = Counter()  # What the schedule has exercised.

    def excuse(self, *names):
        self._excused.update(names)

    def loses(self, host, *, for_good):
        self._lost, self._lost_at, self._lost_for_good = host, self._fleet.timeline.now, for_good

    def begins(self, host, verdict):
        fleet, attempt, rule = self._fleet, verdict["attempt"], "two groups train as one job"
        require((attempt, host.name) not in self._begun, rule, f"{host.name} begins attempt {attempt} again")
        self._begun.add((attempt, host.name))
        require(self._worlds.setdefault(attempt, verdict["nodes"]) == verdict["nodes"], rule, "two worlds")
        for other in fleet.hosts.values():
            # A frozen host can stop its workers only once it thaws, and they have no peers by then.
            awake = other.runs and fleet.timeline.now - other.thawed_at > SHORT_GRACE_SECONDS + 1
            if awake and host.thawed_at < fleet.timeline.now - 1 and (ranks := other.workers.ranks):
                running = ranks[0].attempt
                require(running == attempt, rule, f"{other.name} runs {running} beside {attempt}")
        needed = fleet.launch["min_nodes"] or len(fleet.trainers)
        require(len(world.trainers(verdict["nodes"])) >= needed, "a world is too small", verdict["nodes"])
        require(not self._succeeded, "a finished job trains again", f"attempt {attempt}")
        self.seen["restart"] += attempt > 1

    def may_save(self, attempt, step):
        """All ranks get one answer. Without steps, several files are overwritten only after their copy."""
        if (attempt, step) not in self._saves:
            is_delicate = self._fleet.script.overwrites_several_files and not self._fleet.has_optimizer
            waits = is_delicate and self._safe_step < self._saved_step
            self._saves[attempt, step] = not waits
            self._saved_step = self._saved_step if waits else step
            self._followed_step = 0  # That save may now be overwritten before its copy.
        return self._saves[attempt, step]

    def steps(self, attempt, step, size):
        self._arrivals[attempt, step] += 1
        if self._arrivals[attempt, step] == size and self._saves.get((attempt, step - 1)):
            self._followed_step = step - 1

    def progress(self):
        self._progressed_at = self._fleet.timeline.now

    def is_stuck(self):
        """Whether nothing has happened for longer than any of the launch's waits may take."""
        launch = self._fleet.launch
        waits = launch["peer_timeout"] + launch["recovery_timeout"], launch["join_timeout"]
        return self._fleet.timeline.now - self._progressed_at > max(waits) + SLACK_SECONDS

    def all_hold(self, snapshot):
        files = {name: Content.of(entry["digest"]) for name, entry in snapshot["files"].items()}
        self._safe_step = self._usable_step(files, f"snapshot {snapshot['id']}")

    def resumes(self, host, attempt):
        step = self._usable_step(host.disk.files, f"the folder of {host.name}") if self._fleet.script else 0
        require(
            self._starts.setdefault(attempt, step) == step, "ranks resume from different steps", host.name
        )
        if self.faults.keys() <= {"kill_worker"}:
            require(
                step >= self._followed_step, "a save that a step has followed is lost", self._followed_step
            )
        self.seen["resume"] += step > 0
        self._saved_step = min(self._saved_step, step)
        return step

    def records(self, host, record):
        self.progress()
        leader = self._leaders.setdefault(term_of(record), record["leader"])
        require(
            leader == record["leader"], "a term has two leaders", record["office"] if term_of(record) else 0
        )
        if record["state"] == "succeeded":
            self._has_majority(record)
        self._judge(record)

    def _has_majority(self, record):
        """Counted on the hosts themselves: half of the voters have heard of this success."""
        hosts = self._fleet.hosts
        for voters in record["voters"]:
            told = [name for name in voters if hosts[name].knew_of_success]
            require(2 * len(told) >= len(voters), "a minority records a success", f"{told} of {voters}")

    def _judge(self, record):
        causes = [restart["cause"] for restart in record["restarts"][-1:] if ": " in restart["cause"]]
        if record["state"] == "failed":
            causes += [record["detail"], f"{record['failure']['host']}: is named as the failure"]
        for cause in causes:
            named = cause.partition(": ")[0].split(", ")
            require(self._excused.issuperset(named), "a healthy host is blamed", cause)
        if record["state"] == "succeeded":
            self._succeeded = True
            ranks = [
                self._fleet.ranks.get((record["attempt"], n)) for n in range(world.size(record["nodes"]))
            ]
            require(all(rank and rank.finished for rank in ranks), "a false success", record["attempt"])

    def ends(self):
        """By the record that a controller would believe."""
        records = {name: host.job.record for name, host in self._fleet.hosts.items() if host.runs}
        if (record := best_record(records)) is None:
            return
        self.seen[record["state"]] += 1
        self.seen["new leader"] += term_of(record) > 0
        if self.faults.keys() <= {"kill_worker", "make_outlier"}:
            require(not term_of(record), "a healthy leader is replaced", record["leader"])
        if self._lost and self._can_do_without(self._lost):
            require(record["state"] == "succeeded", "a lost host stops the others", record["detail"])
            self.seen["outlived"] += 1
            if not self._lost_for_good:
                back = self._lost.job.record
                require(back["state"] == "succeeded", "a host is not taken back", back["detail"])
                is_needless = not self._fleet.launch["nodes"][self._lost.name]["procs"]
                is_in = self._lost.name in record["nodes"] or is_needless or not record["restarts"]
                require(is_in, "a host is not taken back", record["nodes"])
                self.seen["taken back"] += term_of(record) > 0
        self._judge_end(record)

    def _can_do_without(self, host):
        fleet = self._fleet
        needed = fleet.launch["min_nodes"] or len(fleet.trainers)
        return fleet.launch["max_restarts"] and len(set(fleet.trainers) - {host.name}) >= needed

    def _judge_end(self, record):
        if set(self.faults) <= {"kill_worker"} and self.faults.total() <= self._fleet.launch["max_restarts"]:
            require(record["state"] == "succeeded", "a job that could recover fails", record["detail"])
            require(self._safe_step == self._saved_step, "the last save is not copied", self._safe_step)

    def _usable_step(self, files, where):
        try:
            step = self._fleet.script.resume(files)
        except Unusable as error:
            raise Violation(f"a checkpoint is unusable: in {where}, {error}") from error
        require(
            step >= self._safe_step, "a checkpoint is lost", f"{where} has step {step}, not {self._safe_step}"
        )
        return step
