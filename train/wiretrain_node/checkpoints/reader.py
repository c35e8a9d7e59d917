"""Brings a script what it looks for in the checkpoint folder, as the other hosts have it at that moment."""

from __future__ import annotations

import posixpath
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Absent,
    Asked,
    Need,
    Offer,
    Plan,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import (
    SINGLE_FILE,
    File,
    Snapshot,
    Stamps,
    files_for,
)

from . import rules
from .coordinator import ReplicaFailed
from .disk import RealDisk
from .journal import is_stored
from .layouts import parents
from .replica import Replica

MOST_LINKS = 40
RETRY_SECONDS, TRIES = 0.2, 50
PRESENT = Asked(stored=False, present=True)


class View(NamedTuple):
    """The shared disk, for this host."""

    files: dict[str, File]
    folders: set[str]
    local: Stamps  # What this node's folder held of it.
    gone: set[str]  # Those of these that are no longer on the shared disk.


class Reader:
    def __init__(
        self,
        plan: Plan,
        disk: RealDisk,
        replica: Replica,
        *,
        offers: Callable[[], dict[str, Offer]],
        store: Callable[[str, File], File],
    ) -> None:
        """`offers` gets the other hosts' present ones, and `store` has a file's writer store it."""
        self._plan, self._disk, self._replica, self._journal = plan, disk, replica, replica.journal
        self._ask_for_offers, self._store = offers, store
        self._lock = threading.Lock()
        self._offers: dict[str, Offer] | None = None
        self._view: View | None = None
        self._has_given_up = False

    def need(self, request: Need) -> Absent:
        """A silent host is asked until the attempt ends, as the script must not miss its files."""
        with self._lock:
            failures = 0
            if request["is_synchronised"]:
                self._offers = None
            while not self._has_given_up:
                try:
                    return self._bring(request["name"], request["purpose"])
                except (ReplicaFailed, ConnectionError):
                    pass
                except WiretrainError:  # The file has changed meanwhile.
                    if (failures := failures + 1) == TRIES:
                        raise
                self._offers, self._has_given_up = None, self._replica.watcher.is_stopping
                time.sleep(RETRY_SECONDS)
        return Absent(names=[], stale=[])

    def forget(self) -> None:
        """The script has moved a folder."""
        self._view = None

    def _bring(self, name: str, purpose: str) -> Absent:
        if purpose != "list" and self._is_own(name) and not any(map(self._disk.link, (name, *parents(name)))):
            return Absent(names=[], stale=[])
        for _ in range(MOST_LINKS):
            if (further := self._walk(name, follows=purpose != "remove")) is None:
                break
            name = further
        if purpose == "remove" and name in self._current().files and not self._is_own(name):
            if self._disk.stamp(name):
                self._journal.take_away(name)
                self._disk.make_folder(posixpath.dirname(name))  # The script has removed only the file.
            self._journal.note_removal(name, self._current().files[name]["stamp"])
            self._view = None
            return Absent(names=[name], stale=[])
        if purpose == "list":
            return Absent(names=self._list(name), stale=self._stale(name))
        return Absent(names=[], stale=[])

    def _walk(self, name: str, *, follows: bool) -> str | None:
        """Bring each part of the path, and return where a link on it leads."""
        single = SINGLE_FILE + posixpath.basename(self._plan["folder"])
        if not name and single in self._current().files:
            self._settle(single)
        for part in dict.fromkeys(["", *reversed(list(parents(name))), name]):
            if part and (follows or part != name):
                self._settle(part)
                if (link := self._disk.link(part)) is not None:
                    folder = self._plan["folder"]
                    path = posixpath.join(folder, posixpath.dirname(part), link) + name[len(part) :]
                    within = posixpath.relpath(path, folder)
                    return None if within.split("/")[0] == ".." else within.removesuffix(".")
            if part in self._current().folders and not self._disk.stamp(part):
                self._disk.make_folder(part)
        return None

    def _list(self, folder: str) -> list[str]:
        """Folders and links are made. A file is only named, as a script that prunes saves reads none."""
        self._view = None
        view, absent = self._current(), []
        for name in sorted(each for each in view.folders if each and posixpath.dirname(each) == folder):
            with suppress(FileExistsError):
                self._disk.make_folder(name)
        for name in sorted(view.files.keys() | view.local.keys()):
            if posixpath.dirname(name) == folder:
                entry = view.files.get(name)
                self._settle(name, fetches=bool(entry and entry["link"] is not None))
                absent += [posixpath.basename(name)] * bool(entry and not self._disk.stamp(name))
        return absent

    def _stale(self, folder: str) -> list[str]:
        """This node's own files stay on its disk until every node holds a snapshot without them."""
        view, prefix = self._current(), f"{folder}/" if folder else ""

        def children(names: Iterable[str]) -> set[str]:
            return {name[len(prefix) :].partition("/")[0] for name in names if name.startswith(prefix)}

        return sorted(
            children(view.gone) - children([*view.files, *view.folders, *view.local.keys() - view.gone])
        )

    def _settle(self, name: str, *, fetches: bool = True) -> None:
        """Make this node's file that of the view, unless the script has written it here."""
        stamp = self._disk.stamp(name)
        if stamp != self._current().local.get(name):
            self._view = None
        view = self._current()
        entry = view.files.get(name)
        if self._is_own(name) or (entry and entry["stamp"] == stamp) or (stamp and self._disk.is_open(name)):
            return
        if entry and fetches:
            entry = entry if is_stored(entry) else self._store(entry["writer"], entry)
            if not is_stored(entry):
                raise WiretrainError(f"{name} on {entry['writer']} keeps changing")
            with self._replica.holding(Snapshot(id=[], files={name: entry}), self._plan["addresses"]):
                if not self._is_own(name):
                    self._journal.expect(name, entry["stamp"])
                    self._disk.place(name, entry)
                    view.local[name] = entry["stamp"]
        elif stamp:
            self._journal.take_away(name)
            del view.local[name]

    def _is_own(self, name: str) -> bool:
        name = name or SINGLE_FILE + posixpath.basename(self._plan["folder"])
        return (stamp := self._disk.stamp(name)) is not None and stamp != self._journal.placed.get(name)

    def _current(self) -> View:
        if self._offers is None:
            self._offers, self._view = self._ask_for_offers(), None
        if (view := self._view) is None:
            host, hosts = self._plan["host"], list(self._plan["addresses"])
            with self._journal.lock:
                offers = {**self._offers, host: self._replica.offer(PRESENT)}
                snapshot, local = self._replica.snapshot, dict(self._replica.watcher.look.stamps)
            offers = {each: offers[each] for each in hosts if offers[each]["cuts"]}
            cuts = rules.between(offers, snapshot.get("cuts", {}), rules.last_cuts(offers))
            merged = rules.merge(snapshot, cuts, first=hosts[0])
            files = files_for(host, Snapshot(id=[], files=merged.files, own=merged.own))
            folders = {
                folder
                for name in files
                if not name.startswith(SINGLE_FILE)
                for folder in ("", *parents(name))
            }
            folders.update(offers[hosts[0]]["folders"] if hosts[0] in offers else ())
            gone = {name for name, stamps in merged.gone.items() if local.get(name) in stamps}
            view = self._view = View(files, folders, local, gone)
        return view
