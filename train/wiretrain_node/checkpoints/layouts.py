"""What the names in a checkpoint folder tell: which files make up one save, and which are none. Pure."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import Snapshot

SHARD, SHARDS_INDEX = ".distcp", ".metadata"  # Of torch.distributed.checkpoint.
TRAINER_STATE = "trainer_state.json"
WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", SHARD, ".npz", ".pkl", ".msgpack", ".h5", ".tar")
STEP_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|iteration|epoch|snapshot)[-_=]?\d", re.I)
ONLY_A_STEP = re.compile(r"(global_)?(step|iter|iteration|epoch|snapshot)[-_=]?\d+", re.I)
ONLY_A_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[-_=]?\d+", re.I)
# model.pt needs the optimizer.pt beside it. ckpt.pt and epoch=3.ckpt stand alone.
PART = re.compile(r"model|weights|optim|sched|scaler|state|shard|rank", re.I)
VARIANT = re.compile(r"best|last|latest|final|init", re.I)
NO_CHECKPOINT = re.compile(
    r"\..*|(readme|placeholder|config|hparams|args|training_args)(\..*)?|.*\.(ya?ml|toml|md|lock|pid)", re.I
)
SAVED = re.compile(r"ckpt|checkpoint|snapshot|model|state", re.I)
LARGEST_NOTE_BYTES = 1 << 20
NUMBER = re.compile(r"\d+")


class Unit(NamedTuple):
    """Files that are worth something only together."""

    kind: Literal["step folder", "shards", "parts", "file"]
    path: str

    @property
    def family(self) -> str:
        """What this unit shares with the script's earlier and later saves."""
        return masked(self.path)

    @property
    def numbers(self) -> list[int]:
        return [int(number) for number in NUMBER.findall(self.path)]


@lru_cache(maxsize=1 << 16)
def unit_of(name: str) -> Unit:
    *folders, file = name.split("/")
    if depth := _step_depth(folders):
        return Unit("step folder", "/".join(folders[:depth]))
    if file.endswith(SHARD) or file == SHARDS_INDEX:
        return Unit("shards", posixpath.join(*folders, f"*{SHARD}"))
    if PART.search(file) and not STEP_FOLDER.search(file) and holds_weights(file):
        return Unit("parts", posixpath.join(*folders, f"{''.join(VARIANT.findall(file))}*"))
    # Hosts that each write a file of one pattern save together, whatever its format.
    return Unit("parts", masked(name)) if re.search("shard|rank", file, re.I) else Unit("file", name)


def _step_depth(folders: list[str]) -> int:
    """Which folder is the step's, in a path like bert-epoch3/checkpoint-200/global_step200. 0 if none is."""
    levels = list(enumerate(folders, 1))
    candidates = (
        *(depth for depth, name in levels if ONLY_A_CHECKPOINT.fullmatch(name)),
        *(depth for depth, name in levels[::-1] if ONLY_A_STEP.fullmatch(name)),
        *(depth for depth, name in levels[-1:] if name.isdecimal()),
        *(depth for depth, name in levels[::-1] if STEP_FOLDER.search(name)),
    )
    return next(iter(candidates), 0)


def by_unit(names: Iterable[str]) -> dict[Unit, list[str]]:
    units: dict[Unit, list[str]] = {}
    for name in names:
        units.setdefault(unit_of(name), []).append(name)
    return units


@lru_cache(maxsize=1 << 16)
def masked(name: str) -> str:
    return NUMBER.sub("#", name)


def holds_weights(name: str) -> bool:
    return name.lower().endswith(WEIGHTS)


def may_be_a_note(name: str, size: int) -> bool:
    """Whether nothing suggests that a file is a checkpoint, which may take many seconds to write."""
    return size <= LARGEST_NOTE_BYTES and not (holds_weights(name) or SAVED.search(posixpath.basename(name)))


def checkpoint_files(snapshot: Snapshot) -> list[str]:
    """The files from which a script could resume: no placeholder, setting, link or empty file."""
    restless = set(snapshot.get("restless", ()))
    return [
        name
        for name, entry in snapshot["files"].items()
        if entry["digest"]
        and entry["stamp"][0]
        and name not in restless
        and not NO_CHECKPOINT.fullmatch(posixpath.basename(name))
    ]


def choose_newest(snapshot: Snapshot) -> str | None:
    """The file that best names the snapshot's checkpoint, if it holds one."""
    files = snapshot["files"]
    return max(
        checkpoint_files(snapshot), key=lambda n: (holds_weights(n), files[n]["stamp"][1]), default=None
    )
