"""What one node does on the snapshot coordinator's word. It keeps the fleet's last two snapshots."""

from __future__ import annotations

import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError, listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Empty
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Asked,
    Copy,
    Keep,
    Offer,
    Plan,
    Restore,
    Tidy,
    Wanted,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    File,
    Snapshot,
    Stamps,
    State,
    describe_checkpoint,
    digests_of,
    files_for,
    newest_file,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Event

from .disk import Disk
from .journal import END, Journal
from .layouts import LOG, checkpoint_files, parents, path_of_save
from .watcher import Watcher

KEPT_SNAPSHOTS = 2
HELPERS_NAME = re.compile(r"(.*/)?step-\d+\.pt")


class Replica:
    def __init__(
        self,
        plan: Plan,
        disk: Disk,
        *,
        fetch: Callable[[str, list[str]], None],
        now: Callable[[], float],
        is_alive: Callable[[int], bool],
        say: Callable[[str], None],
        tell: Callable[[Event], None],
    ) -> None:
        """`fetch` copies blobs from an address. `say` is for the log, and `tell` for the supervisor."""
        self._plan, self._disk, self._fetch, self._say, self._tell = plan, disk, fetch, say, tell
        self._state = state_for(plan["folder"], disk.load())
        self.journal = Journal(plan["host"], disk, self._state)
        self.watcher = Watcher(plan, self.journal, disk, now=now, is_alive=is_alive)
        self._changing, self._fetching = threading.Lock(), threading.Lock()
        self._in_use: list[set[str]] = []  # Blobs that no snapshot on this disk has yet.
        self._offered: set[str] = set()

    @property
    def snapshot(self) -> Snapshot:
        return self._state["snapshots"][0]

    def state(self, _: Empty) -> State:
        return self._state

    def offer(self, request: Asked) -> Offer:
        journal, watcher = self.journal, self.watcher
        if not watcher.has_begun:
            return self._last_attempt() if request["stored"] else _NOTHING
        if request["stored"]:
            journal.store()
        with journal.lock:
            offer = self._offer()
            if request["present"]:
                cuts = [*offer["cuts"], watcher.present()]
                return {**offer, "cuts": cuts, "folders": sorted(watcher.look.folders)}
            return self._with_blobs(offer) if request["stored"] else offer

    def store(self, request: Wanted) -> Wanted:
        return {**request, "file": self.journal.store_one(request["file"]) or request["file"]}

    def keep(self, request: Keep) -> Empty:
        """A snapshot counts as kept only when this node holds every file of it."""
        snapshot = request["snapshot"]
        with self.holding(snapshot, self._plan["addresses"]):
            if self.watcher.has_begun:
                self.journal.save()  # It must not be behind a snapshot.
            with self._changing:
                kept = (old for old in self._state["snapshots"] if old["id"] < snapshot["id"])
                older = [old for old in kept if checkpoint_of(old) != checkpoint_of(snapshot)]
                self._save({**self._state, "snapshots": [snapshot, *older][:KEPT_SNAPSHOTS]})
        return {}

    def keep_copy(self, request: Copy) -> None:
        """Of another island's snapshot."""
        with self.holding(request["snapshot"], {request["host"]: request["address"]}), self._changing:
            copies = {**self._state.get("copies", {}), request["host"]: request["snapshot"]}
            self._save({**self._state, "copies": copies})
        self.drop_unused_blobs()

    def tidy(self, request: Tidy) -> Empty:
        """Every node holds the snapshot, so what the script has deleted on any may go on this one too."""
        for name, stamps in request["gone"].items():
            with self.journal.lock:
                stamp = self.journal.record["known"].get(name)
                if stamp in stamps and self._disk.stamp(name) == stamp and not self._disk.is_open(name):
                    self.journal.take_away(name)
        in_use = {folder for name in self.snapshot["files"] for folder in parents(name)}
        self._disk.remove_empty({folder for name in request["gone"] for folder in parents(name)} - in_use)
        self.journal.trim(self.snapshot["cuts"][self._plan["host"]])
        self._offered = set()
        self.drop_unused_blobs()
        return {}

    def restore(self, request: Restore) -> Empty:
        """Make the folder equal to the newest snapshot. A file that is in no snapshot is set aside."""
        plan, disk, snapshot = self._plan, self._disk, self.snapshot
        files, look = files_for(plan["host"], snapshot), disk.look()
        self._change(lambda state: {**state, "restoring": True})
        logs = self._own_logs(look.stamps, files)
        stale = {
            n for n in look.stamps.keys() - logs if n not in files or files[n]["stamp"] != look.stamps[n]
        }
        # While a node was away, the others may have gone on from an older checkpoint than it has.
        saved = self._saved(look.stamps, request) if plan["host"] in request["current"] else set()
        lacking = {name: files[name] for name in sorted(files.keys() - (look.stamps.keys() - stale))}
        for digest in digests_of(Snapshot(id=[], files=lacking)):
            if not disk.is_intact(digest):
                disk.drop_blob(digest)
        with self.holding(snapshot, plan["addresses"]):
            for name in sorted(stale):
                disk.remove(name) if name in saved else disk.set_aside(name, plan["epoch"])
            for name, entry in lacking.items():
                disk.place(name, entry)
        if self._state["epoch"]:
            disk.remove_empty(look.folders - set(self._state.get("folders", ())))
        # Every node holds this snapshot by now, so what is older than its checkpoint is no longer needed.
        times = (snapshot["files"][name]["stamp"][1] for name in checkpoint_files(snapshot))
        disk.prune_aside(before=max(times, default=0))
        if unsaved := sorted(stale - saved):
            self._say(f"moved to {plan['store']}/set-aside, as they are of no whole save: {listed(unsaved)}")
        self._begin(logs)
        return {}

    @contextmanager
    def holding(self, snapshot: Snapshot, sources: dict[str, str]) -> Iterator[None]:
        """Fetch the files that this node lacks, first from their writers, and keep them for the block."""
        self._in_use.append(needed := digests_of(snapshot))
        try:
            versions = (snapshot["files"], *snapshot.get("own", {}).values())
            entries = [item for files in versions for item in files.items()]
            writers = sorted({entry["writer"] for _, entry in entries} & sources.keys())
            for host in (host for host in dict.fromkeys((*writers, *sources)) if host != self._plan["host"]):
                if needed - self._disk.digests():
                    with self._fetching:
                        self._fetch(sources[host], sorted(needed - self._disk.digests()))
            lacking = needed - self._disk.digests()
            if names := [name for name, entry in entries if entry["digest"] in lacking]:
                raise WiretrainError(f"no node has an intact copy of {listed(names)}")
            yield
        finally:
            self._in_use.remove(needed)

    def drop_unused_blobs(self) -> None:
        def used() -> set[str]:
            in_use, state = list(self._in_use), self._state
            kept = (
                *state["snapshots"],
                *state.get("copies", {}).values(),
                *filter(None, [state.get("seed")]),
            )
            return digests_of(*kept).union(self._offered, *in_use)

        self.journal.drop_blobs(but=used)

    def _offer(self) -> Offer:
        return Offer(
            procs=self.journal.record["procs"],
            cuts=self.journal.cuts(),
            has_stepped=self.journal.record["has_stepped"],
            is_at_cut=self.watcher.is_at_cut,
            trains=self.watcher.trains,
            folders=[],
        )

    def _with_blobs(self, offer: Offer) -> Offer:
        """Those that it still has stay until the next such offer."""
        stored, self._offered = self._disk.digests(), set()
        for written in (cut["written"] for cut in offer["cuts"]):
            for name, entry in written.items():
                if (digest := entry["digest"]) in stored:
                    self._offered.add(str(digest))
                else:
                    written[name] = {**entry, "digest": None}
        return offer

    def _last_attempt(self) -> Offer:
        """Its cuts, and then one with what was written after them, if that may be of use."""
        journal = self.journal
        rest, look = self.watcher.present(), self.watcher.look
        is_at_cut, rest["steps"], rest["after"] = self.watcher.is_at_cut, None, rest["after"] | END
        is_cut_short = journal.record["has_stepped"] and journal.last["evidence"] != "end"
        # A full disk takes neither the journal, which would tell of the steps, nor the bytes of a save.
        is_cut_short |= journal.is_lost and not any(entry["stamp"][0] for entry in rest["written"].values())
        if is_cut_short or not look.stamps:  # An empty folder has been wiped.
            written = {name: entry for name, entry in rest["written"].items() if HELPERS_NAME.fullmatch(name)}
            rest = {**rest, "written": written, "deleted": {}, "moves": []}
        journal.add(rest, look)
        journal.store(distrusts=True)
        return {**self._with_blobs(self._offer()), "is_at_cut": is_at_cut}

    def _own_logs(self, stamps: Stamps, files: dict[str, File]) -> set[str]:
        """They are not set back, unless they are earlier copies of another host's."""
        logs = (name for name in stamps if name in self.journal.record["logs"] or LOG.fullmatch(name))
        foreign = {name for name, entry in files.items() if entry["writer"] != self._plan["host"]}
        return {name for name in logs if name not in foreign or self._state["seen"].get(name) != stamps[name]}

    def _saved(self, stamps: Stamps, request: Restore) -> set[str]:
        """The files of earlier whole saves."""
        kept = [files_for(self._plan["host"], snapshot) for snapshot in self._state["snapshots"]]
        return {
            name
            for name, stamp in stamps.items()
            if stamp in request["gone"].get(name, ())
            or stamp == self._state["seen"].get(name)
            or any(name in files and files[name]["stamp"] == stamp for files in kept)
        }

    def _begin(self, logs: set[str]) -> None:
        plan, look, snapshot = self._plan, self._disk.look(), self.snapshot

        def begun(state: State) -> State:
            state = {**state, "epoch": plan["epoch"], "members": list(plan["addresses"]), "restoring": False}
            state.pop("seed", None)
            return {**state, "seen": look.stamps, "folders": sorted(look.folders)}

        self._change(begun)
        placed = {name: look.stamps[name] for name in look.stamps.keys() - logs}
        self.journal.begin(self._state, placed, self._plan["procs"])
        self.watcher.begin(resumes=bool(newest := newest_file(snapshot)))
        self._offered = set()
        self.drop_unused_blobs()
        if newest:
            save = posixpath.normpath(posixpath.join(plan["folder"], path_of_save(snapshot, newest)))
            self._tell(Event(restored=True, newest=str(describe_checkpoint(snapshot)), save=save))
        else:
            self._tell(Event(restored=False))

    def _change(self, change: Callable[[State], State]) -> None:
        with self._changing:
            self._save(change(self._state))

    def _save(self, state: State) -> None:
        self._disk.save(state)
        self._state = state


_NOTHING = Offer(procs=0, cuts=[], has_stepped=False, is_at_cut=True, trains=True, folders=[])


def checkpoint_of(snapshot: Snapshot) -> dict[str, str | None]:
    return {name: snapshot["files"][name]["digest"] for name in checkpoint_files(snapshot)}


def state_for(folder: str, stored: State | None) -> State:
    """Snapshots belong to one folder, so another starts with none."""
    if stored and stored["folder"] == folder:
        return stored
    return State(folder=folder, epoch=[], members=[], restoring=False, seen={}, snapshots=[])
