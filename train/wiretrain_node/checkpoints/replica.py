"""What one node does on the snapshot coordinator's word. It keeps the fleet's last two snapshots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Changes,
    Keep,
    Look,
    Plan,
    Restore,
    Stage,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    File,
    Snapshot,
    Stamps,
    State,
    describe_checkpoint,
    digests_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Event

from . import rules
from .layouts import checkpoint_files

KEPT_SNAPSHOTS = 2


class Disk(Protocol):
    """Any method may raise OSError."""

    def load(self) -> State | None: ...

    def save(self, state: State) -> None: ...

    def look(self) -> Stamps: ...

    def has_folder(self, folder: str) -> bool: ...

    def capture(self, name: str, stamp: list[int], *, writer: str) -> File | None:
        """Copy a file of the folder to a blob. Return None if it is half-written."""

    def place(self, name: str, entry: File) -> None:
        """Copy a blob to the folder."""

    def is_intact(self, digest: str) -> bool: ...

    def remove(self, name: str) -> None: ...

    def set_aside(self, name: str, epoch: list[int]) -> None: ...

    def set_aside_empty_step_folders(self, epoch: list[int]) -> None:
        """Take away each step folder in which no file was finished, as a script would resume from it."""

    def prune_aside(self, *, before: int) -> None:
        """Delete old sets of files that were set aside before this modification time."""

    def digests(self) -> set[str]: ...

    def drop_blob(self, digest: str) -> None: ...


class Replica:
    def __init__(
        self,
        plan: Plan,
        disk: Disk,
        *,
        fetch: Callable[[str, list[str]], None],
        say: Callable[[str], None],
        tell: Callable[[Event], None],
    ) -> None:
        """`fetch` copies a host's blobs to this disk. `say` is for the log, and `tell` for the supervisor."""
        self._plan, self._disk, self._fetch, self._say, self._tell = plan, disk, fetch, say, tell
        self._state = state_for(plan["folder"], disk.load())
        self.trains = True  # Until this node's workers have ended.

    def state(self, _: Empty) -> State:
        return {**self._state, "trains": self.trains}

    def look(self, _: Empty) -> Look:
        return Look(stamps=self._disk.look())

    def stage(self, request: Stage) -> Changes:
        """Copy what is new, so that the job may overwrite it while peers are still reading."""
        self._drop_unused_blobs()
        stamps, seen, skip = self._disk.look(), self._state["seen"], set(request["skip"])
        deleted = sorted(seen.keys() - stamps.keys())
        folders = {folder for name in deleted for folder in rules.parents(name)}
        removed = sorted(folder for folder in folders if not self._disk.has_folder(folder))
        changes = Changes(stamps=stamps, written={}, deleted=deleted, removed=removed, broken=[])
        for name, stamp in stamps.items():
            if seen.get(name) == stamp or name in skip:
                continue
            # An empty file may be meant so, unless it takes the place of one that held data.
            truncated = stamp[0] == 0 < seen.get(name, [0])[0]
            if entry := None if truncated else self._disk.capture(name, stamp, writer=self._plan["host"]):
                changes["written"][name] = entry
            else:
                changes["broken"].append(name)
        return changes

    def keep(self, request: Keep) -> Empty:
        """A snapshot counts as kept only when this node holds every file of it."""
        snapshot = request["snapshot"]
        self._complete(snapshot)
        older = [
            old
            for old in self._state["snapshots"]
            if old["id"] < snapshot["id"] and old["files"] != snapshot["files"]
        ]
        seen = request["seen"].get(self._plan["host"], self._state["seen"])
        self._save({**self._state, "snapshots": [snapshot, *older][:KEPT_SNAPSHOTS], "seen": seen})
        self._drop_unused_blobs()
        return {}

    def restore(self, request: Restore) -> Empty:
        """Make the folder equal to the newest snapshot. A file that is in no snapshot is set aside."""
        plan, disk = self._plan, self._disk
        snapshot, stamps = self._state["snapshots"][0], disk.look()
        files = snapshot["files"]
        self._save({**self._state, "restoring": True})
        stale = {name for name in stamps if name not in files or files[name]["stamp"] != stamps[name]}
        # While a node was away, the others may have gone on from an older checkpoint than it has.
        was_away = plan["host"] not in request["current"]
        unsaved = {name for name in stale if was_away or self._state["seen"].get(name) != stamps[name]}
        lacking = sorted(files.keys() - (stamps.keys() - stale))
        for digest in digests_of({**snapshot, "files": {name: files[name] for name in lacking}}):
            if not disk.is_intact(digest):
                disk.drop_blob(digest)
        self._complete(snapshot)
        for name in sorted(unsaved):
            disk.set_aside(name, plan["epoch"])
        for name in sorted(stale - unsaved):
            disk.remove(name)
        for name in lacking:
            disk.place(name, files[name])
        if self._state["epoch"]:
            disk.set_aside_empty_step_folders(plan["epoch"])
        # Every node holds this snapshot by now, so what is older than its checkpoint is no longer needed.
        disk.prune_aside(before=max((files[n]["stamp"][1] for n in checkpoint_files(snapshot)), default=0))
        members, seen = list(plan["addresses"]), disk.look()
        self._state.pop("seed", None)
        self._save(
            {**self._state, "epoch": plan["epoch"], "members": members, "restoring": False, "seen": seen}
        )
        if unsaved:
            names = listed(sorted(unsaved))
            self._say(f"moved to {plan['store']}/set-aside, as the newest snapshot lacks them: {names}")
        newest = describe_checkpoint(snapshot)
        self._tell(Event(restored=True, newest=newest) if newest else Event(restored=False))
        return {}

    def _complete(self, snapshot: Snapshot) -> None:
        """Fetch the files that this node lacks, from their writers if those are here."""
        trainers = self._plan["addresses"]
        for host in dict.fromkeys((*sorted(rules.writers(snapshot)), *trainers)):
            lacking = digests_of(snapshot) - self._disk.digests()
            if lacking and host in trainers and host != self._plan["host"]:
                self._fetch(host, sorted(lacking))
        lacking = digests_of(snapshot) - self._disk.digests()
        if names := [name for name, entry in snapshot["files"].items() if entry["digest"] in lacking]:
            raise WiretrainError(f"no node has an intact copy of {listed(names)}")

    def _drop_unused_blobs(self) -> None:
        state = self._state
        used = digests_of(*state["snapshots"], *([state["seed"]] if "seed" in state else []))
        for digest in self._disk.digests() - used:
            self._disk.drop_blob(digest)

    def _save(self, state: State) -> None:
        self._disk.save(state)
        self._state = state


def state_for(folder: str, stored: State | None) -> State:
    """Snapshots belong to one folder, so another starts with none."""
    if stored and stored["folder"] == folder:
        return stored
    return State(folder=folder, epoch=[], members=[], restoring=False, seen={}, snapshots=[])
