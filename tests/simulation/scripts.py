"""Stand-ins for training scripts. Each saves and resumes in the way of one that people use.

`save` yields what one rank does, in order. `resume` returns the step at which the script would start with
these files, or raises Unusable where it would crash or load a mix of two steps.
"""

import re
from typing import NamedTuple

BARRIER = "barrier"


class Write(NamedTuple):
    name: str


class Remove(NamedTuple):
    prefix: str


class Rename(NamedTuple):
    source: str
    target: str


class Unusable(Exception):
    pass


def load(files, *names):
    if bad := [name for name in names if name not in files or not files[name].is_whole]:
        raise Unusable(f"{bad[0]} is missing or half-written")
    if len(steps := {files[name].step for name in names}) > 1:
        raise Unusable(f"{names} are of the steps {steps}")
    return steps.pop()


def numbers(files, pattern):
    return sorted({int(found[1]) for name in files if (found := re.match(pattern, name))})


class Script:
    resumes_on_other_hosts = True
    needs_steps = False  # Its files alone do not show whether a save is whole.
    # Without steps, such a save is told from a mix of two only by the snapshot before it.
    overwrites_several_files = False

    def __repr__(self):
        return f"{type(self).__name__}{vars(self) or ''}"


class NanoGpt(Script):
    """Rank 0 writes over its only checkpoint."""

    def save(self, step, rank, files):
        if rank == 0:
            yield Write("ckpt.pt")

    def resume(self, files):
        return load(files, "ckpt.pt") if "ckpt.pt" in files else 0


class ModelAndOptimizer(Script):
    overwrites_several_files = True

    def save(self, step, rank, files):
        if rank == 0:
            yield from (Write("model.pt"), Write("optimizer.pt"))

    def resume(self, files):
        return load(files, "model.pt", "optimizer.pt") if "optimizer.pt" in files else 0


class FileForEachRank(Script):
    resumes_on_other_hosts, overwrites_several_files = False, True

    def save(self, step, rank, files):
        yield Write(f"shard-{rank}.pt")

    def resume(self, files):
        present = [name for name in files if name.startswith("shard-")]
        return load(files, *present) if present and len(present) == files[present[0]].ranks else 0


class Trainer(Script):
    """transformers' Trainer with save_total_limit. It counts folders, whatever they hold."""

    needs_steps = True
    BEFORE = ("config.json", "model.safetensors", "training_args.bin", "optimizer.pt")

    def __init__(self, limit):
        self.limit = limit

    def save(self, step, rank, files):
        names = (*self.BEFORE, "rng_state_0.pth", "trainer_state.json")
        for name in names if rank == 0 else [f"rng_state_{rank}.pth"]:
            yield Write(f"checkpoint-{step}/{name}")
        if rank == 0:
            for old in numbers(files, r"checkpoint-(\d+)/")[: -self.limit]:
                yield Remove(f"checkpoint-{old}/")

    def resume(self, files):
        if not (steps := numbers(files, r"checkpoint-(\d+)/")):
            return 0
        for step in steps:
            if all("rng_state" in name for name in files if name.startswith(f"checkpoint-{step}/")):
                raise Unusable(f"checkpoint-{step} has come back, and counts towards the limit")
        return load(files, *(f"checkpoint-{steps[-1]}/{n}" for n in (*self.BEFORE, "trainer_state.json")))


class Lightning(Script):
    """ModelCheckpoint with save_last: a file for each save, which replaces the one before, and a copy."""

    FOLDER = "lightning_logs/version_0/checkpoints"

    def save(self, step, rank, files):
        if rank == 0:
            yield Write(f"{self.FOLDER}/epoch=0-step={step}.ckpt")
            for old in numbers(files, r".*step=(\d+)")[:-1]:
                yield Remove(f"{self.FOLDER}/epoch=0-step={old}.ckpt")
            yield Write(f"{self.FOLDER}/last.ckpt")

    def resume(self, files):
        return max((load(files, name) for name in files if name.endswith(".ckpt")), default=0)


class Distributed(Script):
    """torch.distributed.checkpoint, into one folder, or into one for each step of which two are kept."""

    def __init__(self, numbered):
        self.numbered, self.overwrites_several_files = numbered, not numbered

    def save(self, step, rank, files):
        folder = f"step-{step}" if self.numbered else "state"
        yield from (Write(f"{folder}/__{rank}_0.distcp"), BARRIER)
        if rank == 0:
            yield Write(f"{folder}/.metadata")
            for old in numbers(files, r"step-(\d+)/")[:-2]:
                yield Remove(f"step-{old}/")

    def resume(self, files):
        steps = numbers(files, r"step-(\d+)/\.metadata")
        folder = f"step-{steps[-1]}" if steps else "state"
        if (metadata := files.get(f"{folder}/.metadata")) is None:
            return 0
        shards = (f"{folder}/__{rank}_0.distcp" for rank in range(metadata.ranks))
        return load(files, f"{folder}/.metadata", *shards)


class Pickles(Script):
    """Two models in a format that shows nothing, the second of them only in every other save."""

    needs_steps = True

    def save(self, step, rank, files):
        if rank == 0:
            yield from map(Write, ("generator", "critic")[: 1 + step % 2])

    def resume(self, files):
        step = load(files, "generator") if files.keys() & {"generator", "critic"} else 0
        return load(files, "generator", "critic") if step % 2 else step


class RenamedShards(Script):
    """All ranks write into a folder, which rank 0 alone then puts in the place of the last."""

    needs_steps = True

    def save(self, step, rank, files):
        yield from (Write(f"tmp/part{rank}"), BARRIER)
        if rank == 0:
            yield from (Remove("latest/"), Rename("tmp", "latest"))

    def resume(self, files):
        if not (present := [name for name in files if name.startswith(("latest/", "tmp/"))]):
            return 0
        return load(files, *present, *(f"latest/part{rank}" for rank in range(files[present[0]].ranks)))


SCRIPTS = (
    *(NanoGpt(), ModelAndOptimizer(), FileForEachRank(), Lightning()),
    *(Trainer(limit=1), Trainer(limit=2), Distributed(numbered=True), Distributed(numbered=False)),
    *(Pickles(), RenamedShards()),
)
