"""A trainer's side of a push: rsync's daemon in the node, and its copy from another node."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import time
from pathlib import Path

from ..commands import run
from ..contract import datasets
from ..contract.dataset_store import DatasetStore
from ..contract.datasets import Dataset, Inventory, Push, Transfer
from ..contract.errors import WiretrainError
from ..contract.files import remove_tree, sync_disk, walk, write_atomically
from ..contract.state import NODE_CODE, NODE_DATA, NODE_STATE, DataDir, StateDir
from ..contract.transfers import encode_name
from . import inside, launches
from .image import SLOW_SECONDS

POLL_SECONDS = 3
CONFIG = """\
address = 127.0.0.1
uid = {uid}
gid = {gid}
path = {path}
use chroot = yes
munge symlinks = no
reverse lookup = no
log file = /dev/null
[{readable}]
[{writable}]
read only = no
hosts allow = 127.0.0.1
"""
DAEMON = ("rsync", "--daemon", f"--config={NODE_STATE.control}/rsyncd.conf")


def inventory(data: DataDir, dataset: Dataset) -> Inventory:
    store = DatasetStore(data, dataset["name"])
    folders = [store.view, *map(store.version, filter(None, [store.stored()["current"]]))]
    return Inventory(
        files={encode_name(name): datasets.stamp_of(info) for each in folders for name, info in walk(each)},
        staged_bytes=sum(i.st_size for _, i in walk(store.staged(dataset["version"])) if i.st_nlink == 1),
        free_bytes=shutil.disk_usage(data.root).free,
    )


def stage(state: StateDir, dataset: Dataset) -> list[str]:
    """Make the folder that the new version arrives in. Return those in which its files may lie already."""
    data, user = launches.data_dir(state), state.node.require()["user"]
    store, (uid, gid) = DatasetStore(data, dataset["name"]), map(int, user.split(":"))
    with store.locked():
        store.open()
        stored = store.stored()
        versions = sorted(stored["versions"], key=lambda version: -stored["versions"][version]["number"])
        bases = [*versions, *(path.name for path in store.unfinished())]
        store.staged(dataset["version"]).mkdir(exist_ok=True)
        for folder in (
            data.datasets,
            store.staged(dataset["version"]),
            *(store.root / base for base in bases),
        ):
            if (folder.stat().st_uid, folder.stat().st_gid) != (uid, gid):
                run("chown", "--recursive", "--no-dereference", user, str(folder), timeout=SLOW_SECONDS)
    return bases


def serve(state: StateDir) -> None:
    """Have rsync's daemon run in the node."""
    uid, gid = state.node.require()["user"].split(":")
    if not inside.has(state, "rsync"):
        inside.install(state, ["rsync"], ["rsync"], is_pod=state.entry.exists())
    modules = {"readable": datasets.READABLE, "writable": datasets.WRITABLE}
    config = CONFIG.format(uid=uid, gid=gid, path=NODE_DATA.dataset_versions, **modules)
    write_atomically(state.control / "rsyncd.conf", config.encode())
    if not inside.is_answered(state, datasets.PORT):
        run(*inside.enter(state), *inside.ROOTS_PATH, *DAEMON)


def seal(state: StateDir, dataset: Dataset) -> None:
    """Make what has arrived a whole version, which peers may copy. Jobs do not see it yet."""
    store = DatasetStore(launches.data_dir(state), dataset["name"])
    with store.locked():
        staged = store.staged(dataset["version"])
        sizes = [datasets.stamp_of(info)[0] for _, info in walk(staged)]
        if (len(sizes), sum(sizes)) != (dataset["files"], dataset["size"]):
            raise WiretrainError(
                f"what has arrived of {store.name} is not what the folder held when the push began. "
                "Push again, once nothing else changes or pushes it."
            )
        _check_owner(store, dataset)
        sync_disk(staged)
        store.seal(dataset["version"], Push(source=dataset["source"], number=dataset["number"]))


def publish(state: StateDir, dataset: Dataset) -> None:
    """Later launches get this version. A job that is running or queued keeps the one that it has."""
    store, version = DatasetStore(launches.data_dir(state), dataset["name"]), dataset["version"]
    with store.locked():
        if version not in store.stored()["versions"]:
            raise WiretrainError(f"another push has meanwhile replaced {store.name}.")
        _check_owner(store, dataset)
        store.publish(version)
        active = launches.active(state)
        if not active or not (store.view.exists() or store.name in active.get("datasets", {})):
            store.show(version)
        store.prune(launches.pinned(state, store.name))
        for path in store.unfinished():
            remove_tree(path)


def start_copy(state: StateDir, dataset: Dataset, *, source: str) -> None:
    """Start rsync in the background. Its lock makes it wait for one that an interrupted run has left."""
    name, version = dataset["name"], dataset["version"]
    log, status = _files(state, dataset)
    dial = shlex.join(["python3", "-I", "-S", str(NODE_CODE), "datasets", source])
    rsync = ["env", f"RSYNC_CONNECT_PROG={dial}", "rsync", *datasets.options(dataset, stage(state, dataset))]
    rsync += [f"rsync://{source}/{datasets.READABLE}/{name}/{version}/"]
    rsync += [f"{DatasetStore(NODE_DATA, name).staged(version)}/"]
    worker = [*inside.enter(state), *inside.as_worker(state, state.node.require()["user"])]
    command = ["flock", str(state.control / f"push-{name}.lock"), *worker, *rsync]
    for path in (log, status):  # An earlier rsync may still be writing to these.
        path.unlink(missing_ok=True)
    with log.open("wb") as output, status.open("wb") as ending:
        noting = ["sh", "-c", '"$@" >&2; echo $?', "sh", *command]
        subprocess.Popen(
            noting, stdin=subprocess.DEVNULL, stdout=ending, stderr=output, start_new_session=True
        )


def follow_copy(state: StateDir, dataset: Dataset) -> Transfer:
    log, status = _files(state, dataset)
    deadline = time.monotonic() + POLL_SECONDS
    while not (has_ended := status.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - datasets.OUTPUT_BYTES))
        output = stream.read().decode(errors="replace")
    if not has_ended:
        return {**datasets.transfer_in(output), "sent_files": None}
    if int(status.read_text()):
        raise WiretrainError(datasets.failure_in(output))
    seal(state, dataset)
    for path in (log, status):
        path.unlink()
    return datasets.transfer_in(output)


def _check_owner(store: DatasetStore, dataset: Dataset) -> None:
    """The controller has checked this too, but two pushes may have begun at once."""
    if not dataset["replaces"] and (origin := datasets.foreign_source(store.stored(), dataset["source"])):
        raise WiretrainError(f"a dataset named {store.name} has meanwhile come from {origin}.")


def _files(state: StateDir, dataset: Dataset) -> tuple[Path, Path]:
    stem = f"push-{dataset['name']}-{dataset['version'][:16]}"
    return state.control / f"{stem}.log", state.control / f"{stem}.status"
