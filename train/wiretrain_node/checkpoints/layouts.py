"""What the names in a checkpoint folder tell: which are no checkpoint, and where the newest is. Pure."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    SINGLE_FILE,
    File,
    Snapshot,
)

SHARD, SHARDS_INDEX = ".distcp", ".metadata"  # Of torch.distributed.checkpoint.
WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", SHARD, ".npz", ".pkl", ".msgpack", ".h5", ".tar")
TABLES = (".csv", ".tsv", ".jsonl", ".txt")
UNFINISHED = (".tmp", ".partial")
LOG = re.compile(r".*(\.(log|out|wandb)|tfevents[^/]*)", re.S)
NO_CHECKPOINT = re.compile(
    r"\..*|(readme|placeholder|config|hparams|args|training_args|vocab|merges|spiece|sentencepiece)(\..*)?|tokenizer.*"
    r"|.*(_config|_args|_tokens|_map|samples?|predictions|metrics|log|progress|status|heartbeat)[\d_-]*\.(json|txt)"
    r"|.*\.(ya?ml|toml|md|jinja|lock|pid|tmp|partial|[ct]sv|jsonl|parquet|html|png|jpe?g|gif|svg|pdf|wav|mp4)",
    re.I,
)
SAVED = re.compile(r"ckpt|checkpoint|snapshot|model|state", re.I)
# For a script with a torch optimizer these are results, unless their names say otherwise.
NUMBERS = (".json", ".txt", ".npy")
RESUMABLE = re.compile(rf"{SAVED.pattern}|step|weight|param|optim", re.I)
LATEST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.I)
BY_RANK = re.compile(r"shard|rank", re.I)
SECOND_COPY = re.compile(r"best|last|latest|final", re.I)
STEP_FOLDERS = (  # The likeliest first, for a path like bert-epoch3/checkpoint-200/global_step200.
    re.compile(r"(.*?/)??(checkpoint|ckpt)[-_=]?\d+(?=/)", re.I),
    re.compile(r"(.*/)?(global_)?(step|iter|iteration|epoch|snapshot)[-_=]?\d+(?=/)", re.I),
    re.compile(r"(.*/)?\d+(?=/[^/]*$)"),
    re.compile(r".*(checkpoint|ckpt|step|iter|iteration|epoch|snapshot)[-_=]?\d[^/]*(?=/)", re.I),
)
LARGEST_NOTE_BYTES = 1 << 20
NUMBER = re.compile(r"\d+")


@lru_cache(maxsize=1 << 16)
def masked(name: str) -> str:
    """What a name has in common with its like in the script's other saves."""
    return NUMBER.sub("#", name)


def parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def holds_weights(name: str) -> bool:
    return name.lower().endswith(WEIGHTS)


@lru_cache(maxsize=1 << 16)
def is_no_checkpoint(name: str) -> bool:
    return bool(LOG.fullmatch(name) or NO_CHECKPOINT.fullmatch(posixpath.basename(name)))


def may_be_a_note(name: str, size: int) -> bool:
    """Whether nothing suggests that a file is a checkpoint, which may take many seconds to write."""
    return size <= LARGEST_NOTE_BYTES and not (holds_weights(name) or SAVED.search(posixpath.basename(name)))


def is_of_a_save(name: str, entry: File) -> bool:
    is_aside = entry.get("is_log") or entry.get("is_restless") or entry["link"] is not None
    return bool(entry["stamp"][0]) and not (is_aside or is_no_checkpoint(name))


def checkpoint_files(snapshot: Snapshot) -> list[str]:
    """The files from which a script could resume."""
    restless, has_stepped = set(snapshot.get("restless", ())), snapshot.get("has_stepped")
    return [
        name
        for name, entry in snapshot["files"].items()
        if is_of_a_save(name, entry) and name not in restless
        if not (has_stepped and (entry.get("is_early") or _is_a_result(name, entry)))
    ]


def choose_newest(snapshot: Snapshot) -> str | None:
    """A file of the newest save. One called `last` must be about as large as the save that it follows."""
    files, names = snapshot["files"], checkpoint_files(snapshot)
    if (newest := _newest_numbered(files, names)) is None or LATEST.search(newest):
        return newest
    size, time = files[newest]["stamp"]
    later = (n for n in names if LATEST.search(n) and files[n]["stamp"][1] > time and holds_weights(n))
    return max(
        (n for n in later if files[n]["stamp"][0] > 0.9 * size),
        key=lambda n: files[n]["stamp"][1],
        default=newest,
    )


def _is_a_result(name: str, entry: File) -> bool:
    is_small = name.endswith(NUMBERS) and entry["stamp"][0] <= LARGEST_NOTE_BYTES
    return is_small and not (name.startswith(SINGLE_FILE) or RESUMABLE.search(name) or _step_folder(name))


def _newest_numbered(files: Mapping[str, File], names: list[str]) -> str | None:
    """A best or final model comes second, as it seldom has the optimizer."""

    def worth(name: str) -> tuple[bool, bool, bool, int]:
        is_first_copy = not SECOND_COPY.search(name)
        return holds_weights(name), is_first_copy, bool(_step_folder(name)), files[name]["stamp"][1]

    if (newest := max(names, key=worth, default=None)) and (folder := _step_folder(newest)):
        # The times can be from different hosts' clocks, or from a copy.
        family = {
            name: each for name in names if (each := _step_folder(name)) and masked(each) == masked(folder)
        }
        return max(
            family, key=lambda name: ([*map(int, NUMBER.findall(family[name]))], files[name]["stamp"][0])
        )
    return newest


def path_of_save(snapshot: Snapshot, newest: str) -> str:
    """Within job_checkpoint_dir: the folder of the save with this file, or the file if it is all of it."""
    if newest.startswith(SINGLE_FILE):
        return ""
    if folder := _step_folder(newest):
        return folder
    folder, saved = posixpath.dirname(newest), set(checkpoint_files(snapshot))
    files = {name: e for name, e in snapshot["files"].items() if name in saved or not holds_weights(name)}
    return folder if LATEST.search(posixpath.basename(folder)) or _has_mates(newest, files) else newest


def _step_folder(name: str) -> str | None:
    return next((found[0] for pattern in STEP_FOLDERS if (found := pattern.match(name))), None)


def _has_mates(newest: str, files: Mapping[str, File]) -> bool:
    folder, own = posixpath.split(newest)
    beside = {name: entry for name, entry in files.items() if posixpath.dirname(name) == folder}
    writers = {(e["writer"], str(e.get("epoch"))) for name, e in beside.items() if is_of_a_save(name, e)}
    if own.endswith(SHARD) or BY_RANK.search(own) or len(writers) > len({epoch for _, epoch in writers}):
        return True
    others = list(map(posixpath.basename, beside))
    mates = (name for name in others if holds_weights(name) and not SECOND_COPY.search(name))
    if LATEST.search(own):
        mates = (name for name in others if holds_weights(name) and LATEST.search(name))
    is_hugging_faces = own.endswith(".safetensors") and any(name.endswith("config.json") for name in others)
    return is_hugging_faces or (not own.endswith(".ckpt") and any(masked(n) != masked(own) for n in mates))
