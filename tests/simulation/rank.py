"""A stand-in for one worker: a training loop whose steps need all its peers."""

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world

from .disk import WHOLE_BYTES, Content
from .scripts import BARRIER, Remove, Write

STEPS, SAVE_EVERY = 9, 3
# A real barrier times out. Only that ends the wait for a rank that has finished behind a broken link.
BARRIER_SECONDS = 20
PATIENCE_TICKS = 3


class PeerGone(Exception):
    pass


class Crash(Exception):
    pass


class StandInRank:
    def __init__(self, host, verdict, local_rank):
        self._host, self._fleet, self.attempt = host, host.fleet, verdict["attempt"]
        self._size, self._local_rank = world.size(verdict["nodes"]), local_rank
        self._rank, self._barriers = verdict["nodes"][host.name]["first_rank"] + local_rank, 0
        self.alive, self.joined, self.finished = True, False, False
        self.host, self._waits, self._steps = host.name, False, 0
        self._moved_at = self.worked_at = self._fleet.timeline.now
        self._fleet.ranks[self.attempt, self._rank] = self
        self._life = self._train()

    def advance(self):
        """Run for a tick. Raise PeerGone or OSError where a real worker would crash."""
        self.finished = not next(self._life, False)

    def work(self):
        now = self._fleet.timeline.now
        return {
            "rank": self._rank,
            "steps": 0,
            "collectives": self._barriers,
            "pace": None,
            "where": "collective" if self._waits else "own",
            "groups": {"world": self._barriers},
            "own_line": "",
            "silent": False,
            "still": now - self._moved_at,
            "idle": now - max(self.worked_at, self._moved_at),
            "stack": ["barrier" if self._waits else "train"],
        }

    def _train(self):
        fleet, disk = self._fleet, self._host.disk
        yield from self._barrier()
        self.joined = True
        step = fleet.checks.resumes(self._host, self.attempt)
        if fleet.untidy and self._rank == 0:
            for name in (".gitkeep", "val.bin", "empty.pt"):
                disk.write(name, Content(0, 0, size=0))
        while step < fleet.steps:
            yield True
            yield from fleet.ailment(self, step)
            yield from self._barrier()
            step += 1
            self._steps += 1
            if fleet.has_optimizer:
                yield from self._look()
                fleet.checks.steps(self.attempt, step, self._size)
            if fleet.untidy and self._rank == 0:
                disk.write("progress.txt", Content(0, 0))
            fleet.checks.progress()
            if fleet.script and step % SAVE_EVERY == 0 and fleet.checks.may_save(self.attempt, step):
                yield from self._save(step)
        yield from self._barrier()  # torchrun's own, as it exits.

    def _look(self):
        request = {"worker": self._local_rank, "step": self._steps, "next": self._steps + 1}
        request |= {"is_writing": False, "is_last": False}
        for _ in range(PATIENCE_TICKS):
            if not ((looked := self._tell_mirror("at_step", request)) and looked["is_early"]):
                break
            yield True

    def _save(self, step):
        disk = self._host.disk
        for action in self._fleet.script.save(step, self._rank, disk.files):
            if action is BARRIER:
                yield from self._barrier()
            elif isinstance(action, Write):
                for size in (0, WHOLE_BYTES // 2, WHOLE_BYTES):
                    disk.write(action.name, Content(step, self._size, size))
                    (disk.open.add if size < WHOLE_BYTES else disk.open.discard)(action.name)
                    yield from self._linger()
            elif isinstance(action, Remove):
                for name in (names := [name for name in disk.files if name.startswith(action.prefix)]):
                    disk.remove(name)
                if names and action.prefix.endswith("/"):
                    self._tell_mirror(
                        "moved", {"source": action.prefix[:-1], "target": None, "step": self._steps}
                    )
            else:
                for name in [name for name in disk.files if name.startswith(f"{action.source}/")]:
                    new = name.replace(action.source, action.target)
                    disk.files[new], disk.stamps[new] = disk.files.pop(name), disk.stamps.pop(name)
                self._tell_mirror("moved", {**action._asdict(), "step": self._steps})
        self._host.note(f"has saved step {step}")

    def _tell_mirror(self, call, request):
        mirror = self._host.workers.mirror
        return mirror and getattr(mirror.replica.watcher, call)(request)

    def _linger(self):
        if self._fleet.random.random() < 0.08:
            yield from [True] * self._fleet.random.randint(1, 3)

    def _barrier(self):
        self._barriers += 1
        self._moved_at, self._waits = self._fleet.timeline.now, True
        for rank in range(self._size):
            while True:
                peer = self._fleet.ranks.get((self.attempt, rank))
                if peer and self._fleet.network.joins(self._host, peer._host):
                    if peer._barriers >= self._barriers:
                        break
                    if not peer.alive:
                        raise PeerGone
                elif peer and peer.finished and self._fleet.timeline.now - self._moved_at > BARRIER_SECONDS:
                    raise PeerGone
                yield True
        self._waits = False
