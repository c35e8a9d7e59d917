"""A stand-in for the mirror's program: carries the real snapshot coordinator's calls to real replicas."""

from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import KEEP, PING
from wiretrain_node.checkpoints.coordinator import (
    SILENT_SECONDS,
    Ending,
    Pause,
    ReplicaFailed,
    SnapshotCoordinator,
)
from wiretrain_node.checkpoints.replica import Replica

WAIT = "wait"


class StandInMirror:
    def __init__(self, host, verdict):
        self._host, self._fleet, self._attempt = host, host.fleet, verdict["attempt"]
        self._trainers = [self._fleet.hosts[name] for name in world.trainers(verdict["nodes"])]
        plan = {
            "host": host.name,
            "addresses": {trainer.name: trainer.name for trainer in self._trainers},
            "epoch": [1, self._attempt],
            "cut_short": True,
            "islands": None,
            "procs": self._fleet.procs,
            "folder": "out",
            "store": "store",
        }
        self.restored, self.ended = None, False
        self._ending, self._saved = None, 0
        self.replica = Replica(
            plan,
            host.disk,
            fetch=self._fetch,
            now=host.now,
            is_alive=lambda _: True,
            say=host.note,
            tell=self._hear,
        )
        coordinator = SnapshotCoordinator(plan, now=host.now, say=host.note, tell=lambda _: None)
        steps = coordinator.run(lambda: self._ending)
        self._life = self._carry_out(steps) if host is self._trainers[0] else self._serve()

    def advance(self):
        """Raise ReplicaFailed if the checkpoint cannot be restored."""
        self.replica.watcher.tick()
        if self.replica.journal.revision != self._saved:
            self._saved = self.replica.journal.revision
            self.save_journal()
        self.ended = next(self._life, None) is None

    def finish(self):
        self._ending = Ending(cut_short=False)
        self.replica.watcher.end(is_well=True)

    def save_journal(self):
        if self.replica.watcher.has_begun:
            with suppress(OSError):
                self.replica.journal.save()

    def _serve(self):
        first = self._trainers[0]
        while not self._ending:
            yield WAIT
        heard_at = self._fleet.timeline.now
        while self._fleet.timeline.now - heard_at < SILENT_SECONDS:
            if self._fleet.network.joins(self._host, first):
                if not self._at(first):
                    return
                heard_at = self._fleet.timeline.now
            yield WAIT

    def _carry_out(self, steps):
        answers = failure = None
        while True:
            try:
                due = steps.throw(failure) if failure else steps.send(answers)
            except StopIteration as end:
                return end.value
            if isinstance(due, Pause):
                answers, failure, until = None, None, self._fleet.timeline.now + due.seconds
                while self._fleet.timeline.now < until:
                    yield WAIT
                continue
            answers, failure = {}, None
            for name in self._fleet.random.sample(due.hosts, len(due.hosts)):
                peer = self._fleet.hosts[name]
                while not self._fleet.network.joins(self._host, peer) or self._fleet.random.random() < 0.03:
                    yield WAIT
                try:
                    answers[name] = self._post(peer, due)
                except (OSError, WiretrainError) as error:
                    failure = ReplicaFailed(name, error)
            if not failure:
                answers = {name: answers[name] for name in due.hosts}
                if due.call is KEEP:
                    self._fleet.checks.all_hold(due.request["snapshot"])

    def _post(self, peer, due):
        if not (mirror := self._at(peer)):
            raise ConnectionRefusedError("Connection refused")
        with peer.power:
            return {} if due.call is PING else getattr(mirror.replica, due.call.op)(due.request)
        raise ConnectionResetError("Connection reset by peer")

    def _fetch(self, name, digests):
        peer = self._fleet.hosts[name]
        if not (self._fleet.network.joins(self._host, peer) and self._at(peer)):
            raise ConnectionRefusedError("Connection refused")
        for digest in sorted(peer.disk.blobs.intersection(digests)):
            self._host.disk.add_blob(digest)

    def _at(self, peer):
        """This attempt's mirror on a host, while it runs."""
        mirror = peer.workers and peer.workers.mirror
        return mirror if mirror and mirror._attempt == self._attempt and not mirror.ended else None

    def _hear(self, event):
        self.restored = event["restored"]
