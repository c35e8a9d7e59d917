"""Hands code and launches to a node's supervisor, and stops them."""

from __future__ import annotations

import gzip
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

from ..contract import bundles, holdings, queue_entries
from ..contract.errors import WiretrainError
from ..contract.files import file_digest
from ..contract.jobs import JobRecord, Launch, Order, is_active
from ..contract.messages import READMIT, Hosts, Status
from ..contract.queue_entries import QueueEntry
from ..contract.reasons import Reason
from ..contract.state import DataDir, LaunchDir, StateDir
from ..contract.transfers import Manifest
from . import supervisor_client

ACCEPT_SECONDS = 30
RECENT_SECONDS = 3600
STOP_MARGIN_SECONDS = 30


def missing_blobs(data: DataDir, digests: Iterable[str]) -> list[str]:
    """A blob that a power cut has damaged counts as missing."""
    blobs = (data.blobs / digest for digest in digests)
    return [blob.name for blob in blobs if not blob.exists() or file_digest(blob) != blob.name]


def holds_code(data: DataDir, code: str) -> bool:
    return not missing_blobs(data, [code]) and not missing_blobs(data, _blobs_of(data, code))


def store_code(data: DataDir, pack: IO[bytes]) -> None:
    data.blobs.mkdir(exist_ok=True)
    data.blobs.chmod(0o755)
    with gzip.open(pack) as bundle:
        if bundles.unpack(bundle, data.blobs):
            raise WiretrainError("a file in job_src changed while it was being sent. Run again.")


def store_seed(data: DataDir, launch_id: str, pack: IO[bytes], *, offset: int) -> None:
    """Add to the archive of job_resume_from. The node checks its digests when it unpacks it."""
    data.seeds.mkdir(parents=True, exist_ok=True)
    with (data.seeds / launch_id).open("ab") as archive:
        archive.truncate(offset)
        shutil.copyfileobj(pack, archive)


def start(state: StateDir, order: Order, secrets: dict[str, str], *, check_mode: bool) -> bool:
    launch = order["launch"]
    previous = state.order.salvage()
    if previous and previous["issued"] == order["issued"]:
        return False
    if check_mode:
        return True
    status = supervisor_client.wait_for(
        state, lambda status: _has_taken(status, previous), seconds=ACCEPT_SECONDS
    )
    if status is None:
        raise WiretrainError("its node is not running.", reason="not_provisioned")
    job = status["job"]
    if previous and previous["launch"]["id"] == launch["id"]:
        if is_active(job):  # Hosts are joining a running launch. Nothing else about it may change.
            previous["launch"]["nodes"].update(launch["nodes"])
            state.order.write({**previous, "issued": order["issued"]})
            return True
        if order["host"] == launch["leader"]:
            raise WiretrainError(f"the job '{launch['name']}' has meanwhile ended. Run again.")
    elif job and is_active(job):
        raise WiretrainError(
            f"{job['started_by']} has meanwhile launched the job '{job['name']}'. Run again to attach to it."
        )
    with queue_entries.locked(state):
        if (latest := state.order.salvage()) and latest != previous:
            raise WiretrainError(
                f"the queued job '{latest['launch']['name']}' has meanwhile begun. Run again."
            )
        _keep_only(state, launch["code"])
        _note_folder(state, launch)
        state.stop.delete()
        state.secrets.write({"secrets": secrets})
        state.order.write(order)
    if not supervisor_client.wait_for(
        state,
        lambda status: status["job"] and status["job"]["issued"] == order["issued"],
        seconds=ACCEPT_SECONDS,
    ):
        state.secrets.delete()
        raise WiretrainError(
            f"its supervisor did not take the launch in {ACCEPT_SECONDS} s. "
            f"See `docker logs {state.root.name}`."
        )
    return True


def enqueue(state: StateDir, entry: QueueEntry, *, check_mode: bool) -> bool:
    place = queue_entries.place(state, queue_entries.id_of(entry))
    if check_mode or place.path.exists():
        return check_mode
    with queue_entries.locked(state):
        _keep_only(state, entry["order"]["launch"]["code"], is_queued=True)
        _note_folder(state, entry["order"]["launch"])
        state.queue.mkdir(mode=0o700, exist_ok=True)
        place.write(entry)
    return True


def withdraw(state: StateDir, launches: Collection[str], *, check_mode: bool) -> bool:
    places = [place for each in launches if (place := queue_entries.place(state, each)).path.exists()]
    for place in () if check_mode else places:
        with queue_entries.locked(state):
            place.delete()
            (data_dir(state).seeds / place.path.stem).unlink(missing_ok=True)
    return bool(places)


def readmit(state: StateDir, hosts: list[str]) -> None:
    if supervisor_client.ask(state, READMIT, Hosts(hosts=hosts)) is None:
        raise WiretrainError("its node is not running.", reason="not_provisioned")


def stop(
    state: StateDir,
    reason: str,
    *,
    check_mode: bool,
    code: Reason = "requested",
    only: Collection[str] | None = None,
) -> bool:
    """With `only`, a launch that is not among those is left alone."""
    order = state.order.salvage()
    status = supervisor_client.status(state)
    if order is None or (status is not None and _has_ended(status, order)):
        return False
    launch = order["launch"]
    if only is not None and launch["id"] not in only:
        return False
    if check_mode:
        return status is not None
    state.stop.write({"launch": launch["id"], "reason": reason, "code": code})
    if status is None:  # The node is down, so no process of the job is left, but its secrets may be.
        state.secrets.delete()
        return False

    def is_over(status: Status) -> bool:
        latest = state.order.salvage()  # The queue may have begun the next launch already.
        return _has_ended(status, order) or latest is None or latest["launch"]["id"] != launch["id"]

    seconds = launch["stop_grace"] + STOP_MARGIN_SECONDS
    if not supervisor_client.wait_for(state, is_over, seconds=seconds):
        raise WiretrainError(
            f"the job has not ended {seconds} s after SIGTERM. Look for a stuck GPU or disk."
        )
    return True


def history(data: DataDir) -> list[JobRecord]:
    records = (LaunchDir(folder).result.salvage() for folder in data.jobs.glob("*/logs/*"))
    return [holdings.in_brief(record) for record in records if record]


def active(state: StateDir) -> Launch | None:
    """The launch that has been handed to the node and has not ended, also if the node is down."""
    order, job = state.order.salvage(), state.job.salvage()
    has_ended = order and job and job["launch"] == order["launch"]["id"] and not is_active(job)
    return order["launch"] if order and not has_ended else None


def pinned(state: StateDir, dataset: str) -> set[str]:
    """The versions of a dataset that the active launch and the queued ones have."""
    launches = [active(state), *(entry["order"]["launch"] for entry in queue_entries.held(state))]
    return {each["datasets"][dataset] for each in launches if each and dataset in each.get("datasets", {})}


def data_dir(state: StateDir) -> DataDir:
    node = state.node.salvage()
    if node is None:
        raise WiretrainError("it has no node yet.", reason="not_provisioned")
    return DataDir(Path(node["data_dir"]))


def _note_folder(state: StateDir, launch: Launch) -> None:
    if "folder" in launch:
        names = data_dir(state).launched_from(launch["folder"])
        names.mkdir(parents=True, exist_ok=True)
        (names / launch["name"]).touch()


def _has_taken(status: Status, order: Order | None) -> bool:
    job = status["job"]
    return order is None or (job is not None and job["launch"] == order["launch"]["id"])


def _has_ended(status: Status, order: Order) -> bool:
    return _has_taken(status, order) and not is_active(status["job"])


def _blobs_of(data: DataDir, code: str) -> set[str]:
    manifest = data.manifest(code).salvage() or Manifest(files={})
    return {code, *(entry["digest"] for entry in manifest["files"].values() if entry["digest"])}


def _keep_only(state: StateDir, code: str, *, is_queued: bool = False) -> None:
    """Delete the blobs that neither `code` nor a queued launch needs.

    If `code` is only being queued, the running job's blobs stay as well. So do recent ones, which another
    controller may have sent for a launch that it is about to queue.
    """
    data, orders = data_dir(state), [entry["order"] for entry in queue_entries.held(state)]
    orders += filter(None, [state.order.salvage()] if is_queued else [])
    held, needed = {path.name for path in data.blobs.iterdir()}, _blobs_of(data, code)
    if needed - held:
        raise WiretrainError("another launch has meanwhile replaced the code that was sent. Run again.")
    for name in held.difference(needed, *(_blobs_of(data, order["launch"]["code"]) for order in orders)):
        if not is_queued or time.time() - (data.blobs / name).stat().st_mtime >= RECENT_SECONDS:
            (data.blobs / name).unlink()
