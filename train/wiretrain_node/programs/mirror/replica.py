"""What one node does on the conductor's word. It keeps the fleet's last two snapshots."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    SINGLE_FILE,
    Changes,
    File,
    Keep,
    Nothing,
    Plan,
    Restore,
    Stage,
    Stamps,
    State,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Event

from . import rules
from .layouts import checkpoint_files, newest_file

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

    def remove(self, name: str) -> None: ...

    def set_aside(self, name: str, epoch: list[int]) -> None: ...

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
        fetch: Callable[[str, str], bool],
        say: Callable[[str], None],
        tell: Callable[[Event], None],
    ) -> None:
        """`fetch` copies a host's blob to this disk. `say` is for the log, and `tell` for the supervisor."""
        self._plan, self._disk, self._fetch, self._say, self._tell = plan, disk, fetch, say, tell
        blank = State(folder=plan["folder"], epoch=[], members=[], restoring=False, seen={}, snapshots=[])
        stored = disk.load()
        self._state = stored if stored and stored["folder"] == plan["folder"] else blank

    def state(self, _: Nothing) -> State:
        return self._state

    def look(self, _: Nothing) -> Stamps:
        return self._disk.look()

    def stage(self, request: Stage) -> Changes:
        """Copy what is new, so that the job may overwrite it while peers are still reading."""
        self._drop_unused_blobs()
        stamps, seen, skip = self._disk.look(), self._state["seen"], set(request.get("skip", ()))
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

    def keep(self, request: Keep) -> None:
        """A snapshot counts as kept only when this node holds every file of it."""
        snapshot, trainers = request["snapshot"], self._plan["addresses"]
        sources = [host for host in (*sorted(rules.writers(snapshot)), *trainers) if host in trainers]
        for digest in sorted(rules.digests([snapshot]) - self._disk.digests()):
            if not any(self._fetch(host, digest) for host in sources):
                raise WiretrainError(f"no node has an intact copy of the file with the digest {digest}")
        older = [
            old
            for old in self._state["snapshots"]
            if old["id"] < snapshot["id"] and old["files"] != snapshot["files"]
        ]
        seen = request["seen"].get(self._plan["host"], self._state["seen"])
        self._save({**self._state, "snapshots": [snapshot, *older][:KEPT_SNAPSHOTS], "seen": seen})
        self._drop_unused_blobs()

    def restore(self, request: Restore) -> None:
        """Make the folder equal to the newest snapshot. A file that is in no snapshot is set aside."""
        plan, disk = self._plan, self._disk
        snapshot, stamps = self._state["snapshots"][0], disk.look()
        files = snapshot["files"]
        self._save({**self._state, "restoring": True})
        stale = {name for name in stamps if name not in files or files[name]["stamp"] != stamps[name]}
        # While a node was away, the others may have gone on from an older checkpoint than it has.
        was_away = plan["host"] not in request["current"]
        unsaved = {name for name in stale if was_away or self._state["seen"].get(name) != stamps[name]}
        for name in sorted(unsaved):
            disk.set_aside(name, plan["epoch"])
        for name in sorted(stale - unsaved):
            disk.remove(name)
        for name in sorted(files.keys() - (stamps.keys() - stale)):
            disk.place(name, files[name])
        # Every node holds this snapshot by now, so what is older than its checkpoint is no longer needed.
        disk.prune_aside(before=max((files[n]["stamp"][1] for n in checkpoint_files(snapshot)), default=0))
        members, seen = list(plan["addresses"]), disk.look()
        self._save(
            {**self._state, "epoch": plan["epoch"], "members": members, "restoring": False, "seen": seen}
        )
        if unsaved:
            names = listed(sorted(unsaved))
            self._say(f"moved to {plan['store']}/set-aside, as the newest snapshot lacks them: {names}")
        newest = newest_file(snapshot)
        self._tell(
            Event(restored=True, newest=_describe(newest, files[newest])) if newest else Event(restored=False)
        )

    def _drop_unused_blobs(self) -> None:
        for digest in self._disk.digests() - rules.digests(self._state["snapshots"]):
            self._disk.drop_blob(digest)

    def _save(self, state: State) -> None:
        self._disk.save(state)
        self._state = state


def _describe(name: str, entry: File) -> str:
    written = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(entry["stamp"][1] // 10**9))
    return f"{name.removeprefix(SINGLE_FILE)}, written by {entry['writer']} at {written}"
