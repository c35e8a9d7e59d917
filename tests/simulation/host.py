"""A stand-in for a node and its Driver, around the real Job."""

import math
from contextlib import suppress
from copy import deepcopy

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import FINAL_STATES
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from wiretrain_node.control.election import POLL_SECONDS
from wiretrain_node.control.job import Job

from .disk import PowerCut, StandInDisk

TICK_SECONDS = (0.6, 0.95)  # A real tick is shorter. The rules allow for up to a second.
CALL_SECONDS = 3


class Power:
    """Crashes the host if its power fails inside the block."""

    def __init__(self, host):
        self._host = host

    def __enter__(self):
        pass

    def __exit__(self, kind, error, _):
        if kind is PowerCut and error.args[0] is self._host.disk:
            self._host.crash(self._host.fleet.random.uniform(1, 10))
            return True
        return False


class StandInHost:
    def __init__(self, name, fleet):
        self.name, self.fleet, self._timeline = name, fleet, fleet.timeline
        self.disk, self.power = StandInDisk(fleet.timeline), Power(self)
        self.job = self.workers = self.stored = self.stop_request = None
        self.has_secrets, self.frozen, self.thawed_at = True, 0, -math.inf
        self._queued, self.knew_of_success = [], False

    @property
    def runs(self):
        return self.job is not None and not self.frozen

    def note(self, what):
        self._timeline.note(self.name, what)

    def boot(self):
        self.booted_at, self._clock_ahead = self._timeline.now, self.fleet.random.uniform(0, 1000)
        self._peers = [host for host in self.fleet.hosts.values() if host is not self]
        order = {"launch": deepcopy(self.fleet.launch), "host": self.name, "issued": "once"}
        self.fleet.checks.progress()
        self.workers = self.fleet.workers_for(self)
        self.job = Job(order, self.stored, self, self.workers)
        self._tick(self.job)
        if self.job:
            self._poll(self.job)
            self._report(self.job)

    def crash(self, seconds):
        if self.job:
            self.note(f"is down for {seconds:.1f} s")
            self.fleet.checks.excuse(self.name)
            self.workers.close()
            self.job = self.workers = self.disk.writes_left = None
            self._queued.clear()
            self._timeline.after(seconds, self.boot)

    def thaw(self):
        self.frozen -= 1
        self.fleet.checks.progress()
        if not self.frozen:
            self.thawed_at, queued, self._queued = self._timeline.now, self._queued, []
            for action, arguments in queued:
                self._timeline.after(self.fleet.random.uniform(0, 0.1), action, *arguments)

    # What a Job needs of its surroundings.

    def now(self):
        return self._timeline.now + self._clock_ahead

    def time_of_day(self):
        return self._timeline.now

    def out_of_reach(self, seconds):
        return self.fleet.network.out_of_reach(self, self._peers, seconds)

    def save(self, record):
        self.has_secrets &= record["state"] not in FINAL_STATES
        self.knew_of_success |= "outcome" in record
        self.disk.touch()
        self.stored = record

    def _is_awake(self, job, action, *arguments):
        """False if the job's supervisor has died, or is frozen and will do this when it thaws."""
        if job is self.job and self.frozen:
            self._queued.append((action, (job, *arguments)))
        return job is self.job and not self.frozen

    def _tick(self, job):
        if not self._is_awake(job, self._tick):
            return
        self.fleet.network.pulse(self, self._peers)
        if self.stop_request:
            job.stop(self.stop_request)
        before = job.record
        with self.power:
            job.save_again() if job.ended else job.step()
        if job.record != before:
            self.note("{state} in attempt {attempt}: {detail}".format(**job.record))
            self.fleet.checks.records(self, job.record)
        self._timeline.after(self.fleet.random.uniform(*TICK_SECONDS), self._tick, job)

    def _report(self, job):
        """One call at a time, as in the Driver. A request may still arrive after its caller has given up."""
        if not self._is_awake(job, self._report) or job.ended:
            return
        network, leader = self.fleet.network, self.fleet.hosts[job.leaders_address]
        call = {"heartbeat": job.heartbeat(), "open": True}
        if not job.leads and leader.job and network.carries(self, leader):
            self._timeline.after(network.delay(self, leader), leader._answer, leader.job, self, job, call)
        self._timeline.after(CALL_SECONDS, self._hang_up, job, call, None)

    def _poll(self, job):
        if not self._is_awake(job, self._poll) or job.ended:
            return
        network = self.fleet.network
        for peer in (self.fleet.hosts[name] for name in job.to_poll()):
            if network.joins(self, peer) and (delay := network.delay(peer, self)) < CALL_SECONDS:
                self._timeline.after(delay, self._hear_poll, job, peer.name, peer.job.answer_poll())
        self._timeline.after(POLL_SECONDS, self._poll, job)

    def _hear_poll(self, job, name, answer):
        if self._is_awake(job, self._hear_poll, name, answer):
            job.hear_poll(name, answer)

    def _answer(self, job, caller, callers_job, call):
        if self._is_awake(job, self._answer, caller, callers_job, call):
            with suppress(Refused):
                lease, network = job.answer(call["heartbeat"]), self.fleet.network
                if network.carries(self, caller):
                    delay = network.delay(self, caller)
                    self._timeline.after(delay, caller._hang_up, callers_job, call, lease)

    def _hang_up(self, job, call, lease):
        if call["open"] and self._is_awake(job, self._hang_up, call, lease):
            call["open"] = False
            if lease:
                job.renew(call["heartbeat"], lease)
            self._timeline.after(self.fleet.random.uniform(0.25, 1), self._report, job)
