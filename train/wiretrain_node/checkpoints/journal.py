"""A node's cuts, and the copies of their files in its store. Any thread may call it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import (
    Cut,
    Evidence,
    Move,
    Moved,
    Record,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File, Stamps, State

from .disk import Disk, Look
from .layouts import LARGEST_NOTE_BYTES, parents
from .rules import renamed

# The step of a cut that nothing follows. A later program of the same job_command counts on from above it.
END = (1 << 40) - 1
MOST_CUTS = 200
BYTES_AT_ONCE = (
    4 << 20
)  # So much of small files is stored while a worker waits, before it can overwrite them.
FEWEST_SPARE_BYTES = 64 << 20


class Journal:
    def __init__(self, host: str, disk: Disk, state: State) -> None:
        """Until `begin`, it is that of the last attempt."""
        self.lock, self._storing, self._saving = threading.RLock(), threading.Lock(), threading.Lock()
        self._host, self._disk = host, disk
        stored = disk.load_record()
        self.record = stored if stored and stored["epoch"] == state["epoch"] else _blank(state)
        self.is_lost = self.record is not stored
        self.placed: Stamps = {}  # The files that the mirror has put into the folder.
        self._arriving: Stamps = {}
        self._moves: list[Moved] = []
        self._stored: dict[str, File] = {}  # The last copy of each name.
        self._lost: set[int] = set()  # The ids of entries whose files changed before they were stored.

    def begin(self, state: State, placed: Stamps, procs: int) -> None:
        with self.lock:
            logs = [name for name in self.record["logs"] if name in state["seen"]]
            self.record, self.placed = {**_blank(state), "logs": logs, "procs": procs}, placed
            self._stored.clear()

    @property
    def last(self) -> Cut:
        return self.record["cuts"][-1]

    @property
    def revision(self) -> tuple[int, bool]:
        """Changes with what must be saved at once. The steps that a cut lasts for can wait until the end."""
        return self.last["number"], self.record["has_stepped"]

    @property
    def has_moves(self) -> bool:
        return bool(self._moves)

    def look(self) -> Look:
        """Call it with the lock."""
        look = self._disk.look()
        for name in [name for name, stamp in self._arriving.items() if look.stamps.get(name) == stamp]:
            self.record["known"][name] = self._arriving.pop(name)
        return look

    def expect(self, name: str, stamp: list[int]) -> None:
        """The mirror is about to put this file there, so it is none of the script's doing."""
        with self.lock:
            self._arriving[name] = self.placed[name] = stamp

    def take_away(self, name: str) -> None:
        """Nor is this."""
        with self.lock:
            self._disk.remove(name)
            for stamps in (self.record["known"], self.placed, self._arriving):
                stamps.pop(name, None)

    def note_removal(self, name: str, stamp: list[int]) -> None:
        """Of a file that never was on this node."""
        with self.lock:
            self.record["known"][name] = stamp

    def note_move(self, move: Moved) -> None:
        with self.lock:
            self._moves.append(move)
            known = self.record["known"]
            for name in [name for name in self.placed if name.startswith(f"{move['source']}/")]:
                if (new := renamed(name, move)) and known.get(name) == self.placed[name]:
                    known[new] = self.placed[new] = known.pop(name)

    def changes(self, look: Look, evidence: Evidence, *, without: Collection[str] = ()) -> Cut:
        """A cut of the folder as it is, for after all steps."""
        record, known = self.record, self.record["known"]
        after = self.last["steps"][1] if self.last["steps"] else self.last["after"]
        # Another program, such as rm, does not say what it removes.
        told = {move["source"] for move in self._moves}
        gone = set(record["folders"]) - look.folders - told - {""}
        unseen = [each for each in sorted(gone) if (gone | told).isdisjoint(parents(each))]
        moves = [*(Moved(source=each, target=None, step=after) for each in unseen), *self._moves]
        entries = (
            (name, self._disk.describe(name, stamp, writer=self._host))
            for name, stamp in look.stamps.items()
            if known.get(name) != stamp and name not in without
        )
        return Cut(
            number=self.last["number"] + 1,
            evidence=evidence,
            after=after,
            steps=[after | END] * 2,
            written={name: {**entry, "epoch": record["epoch"]} for name, entry in entries},
            deleted={name: stamp for name, stamp in known.items() if name not in look.stamps},
            moves=[Move(**move, is_back=move["source"] in look.folders) for move in moves],
        )

    def add(self, cut: Cut, look: Look) -> None:
        record, room = self.record, BYTES_AT_ONCE
        for name, entry in cut["written"].items():
            record["known"][name], size = entry["stamp"], entry["stamp"][0]
            if size <= min(room, LARGEST_NOTE_BYTES):
                room -= max(size, 1 << 14)
                with suppress(OSError):  # `store` tries again, and names the cause.
                    cut["written"][name] = self._copy(entry) or entry
        for name in cut["deleted"]:
            del record["known"][name]
        record["folders"], self._moves = sorted(look.folders), []
        record["cuts"].append(cut)
        if len(record["cuts"]) > MOST_CUTS:
            self._join_oldest()

    def cuts(self) -> list[Cut]:
        with self.lock:
            return [{**cut, "written": dict(cut["written"])} for cut in self.record["cuts"]]

    def store(self, *, distrusts: bool = False) -> None:
        """Copy the cuts' files. One that `distrusts` the folder, as after a power cut, checks them first."""
        with self._storing:
            for cut in self.cuts()[::-1]:
                for name, entry in cut["written"].items():
                    if is_stored(entry) or id(entry) in self._lost:
                        continue
                    copy = self._copy(entry)
                    is_damaged = distrusts and cut["evidence"] == "steps" and copy and copy.get("is_broken")
                    self._replace(name, entry, None if is_damaged else copy)

    def store_one(self, entry: File) -> File | None:
        """For a reader on another host. None if the file has changed since."""
        with self._storing:
            return self._copy(entry)

    def trim(self, number: int) -> None:
        """Every node holds a snapshot with the cuts up to this one."""
        with self.lock:
            cuts = [cut for cut in self.record["cuts"] if cut["number"] >= number]
            if cuts[0]["number"] == number:
                cuts[0] = {**cuts[0], "written": {}, "deleted": {}, "moves": []}
            self.record["cuts"] = cuts
            self._lost &= {id(entry) for cut in cuts for entry in cut["written"].values()}

    def drop_blobs(self, *, but: Callable[[], set[str]]) -> None:
        """No file is being stored meanwhile, so each blob that is needed has been noted."""
        with self._storing, self.lock:
            for digest in self._disk.digests() - self._needed_blobs() - but():
                self._disk.drop_blob(digest)
        self._disk.free()

    def _needed_blobs(self) -> set[str]:
        """Those of the files as they are now, and of as many bytes of replaced ones, for hosts that lag."""
        with self.lock:
            known = self.record["known"]
            entries = [item for cut in self.record["cuts"][::-1] for item in cut["written"].items()]
            room = max(
                FEWEST_SPARE_BYTES, sum(e["stamp"][0] for n, e in entries if known.get(n) == e["stamp"])
            )
            self._stored = {
                name: copy
                for name, copy in self._stored.items()
                if copy["stamp"] == known.get(name) or copy["stamp"] == self._disk.stamp(name)
            }
            needed = list(self._stored.values())
            for name, entry in entries:
                if is_replaced := known.get(name) != entry["stamp"]:
                    room -= entry["stamp"][0]
                needed += [entry] * (not is_replaced or room + entry["stamp"][0] > 0)
            return _digests(needed)

    def save(self) -> None:
        with self._saving:
            with self.lock:
                record: Record = {**self.record, "cuts": self.cuts(), "known": dict(self.record["known"])}
            self._disk.save_record(record)

    def _copy(self, entry: File) -> File | None:
        if is_stored(entry):
            return entry
        name = entry["origin"]
        if (copy := self._stored.get(name)) is None or copy["stamp"] != entry["stamp"]:
            copy = self._disk.capture(entry)
        if copy is None:
            return None
        with self.lock:
            self._stored[name] = copy
        stored: File = {**copy, **entry, "digest": copy["digest"]}
        del stored["origin"]
        return stored

    def _replace(self, name: str, entry: File, copy: File | None) -> None:
        with self.lock:
            for written in (
                cut["written"] for cut in self.record["cuts"] if cut["written"].get(name) is entry
            ):
                if copy:
                    written[name] = copy
                elif entry.get("is_log"):  # It holds up no save.
                    del written[name]
                else:
                    self._lost.add(id(entry))

    def _join_oldest(self) -> None:
        """So that a file which changes at each step costs no more memory while no snapshot is taken."""
        cuts = self.record["cuts"]
        for index, (older, newer) in enumerate(zip(cuts[1:], cuts[2:]), 1):
            if not (
                older["moves"] or newer["moves"] or newer["deleted"] or older["evidence"] == "background"
            ):
                written, deleted = older["written"] | newer["written"], older["deleted"]
                cuts[index : index + 2] = [
                    {**newer, "after": older["after"], "written": written, "deleted": deleted}
                ]
                return


def is_stored(entry: File) -> bool:
    return entry["digest"] is not None or entry["link"] is not None


def _digests(entries: Iterable[File]) -> set[str]:
    return {entry["digest"] for entry in entries if entry["digest"]}


def _blank(state: State) -> Record:
    first = Cut(number=0, evidence="steps", after=0, steps=[0, 0], written={}, deleted={}, moves=[])
    return Record(
        epoch=state["epoch"],
        procs=0,
        cuts=[first],
        has_stepped=False,
        known=dict(state["seen"]),
        folders=state.get("folders", []),
        logs=[],
        restless=[],
    )
