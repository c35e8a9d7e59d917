"""Which of the nodes' cuts belong together, and what one shared disk would hold after them. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import Cut, Move, Moved, Offer
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File, Snapshot

Cuts = Mapping[str, list[Cut]]  # By host, in rank order.
Versions = dict[str, dict[str, File]]  # By name and host. The first of a name is for hosts without their own.


class Merged(NamedTuple):
    files: dict[str, File]
    own: dict[str, dict[str, File]]
    written: Versions  # What the cuts have brought of it.
    gone: dict[str, list[list[int]]]


def last_cuts(offers: Mapping[str, Offer]) -> dict[str, int]:
    return {host: offer["cuts"][-1]["number"] for host, offer in offers.items()}


def at_common_steps(offers: Mapping[str, Offer]) -> Iterator[dict[str, int]]:
    """Each host's cut at each step at which all have one, the newest first."""
    stepping = {host: offer["cuts"] for host, offer in offers.items() if offer["has_stepped"]}
    if not all(offer["is_at_cut"] for host, offer in offers.items() if host not in stepping):
        return
    spans = {host: [(c["steps"], c["number"]) for c in cuts if c["steps"]] for host, cuts in stepping.items()}
    for step in sorted({steps[0] for each in spans.values() for steps, _ in each}, reverse=True):
        for each in spans.values():
            while each and each[-1][0][0] > step:
                each.pop()
        if all(each and each[-1][0][1] >= step for each in spans.values()):
            yield last_cuts(offers) | {host: each[-1][1] for host, each in spans.items()}


def between(offers: Mapping[str, Offer], since: Mapping[str, int], until: Mapping[str, int]) -> Cuts:
    return {
        host: [cut for cut in offer["cuts"] if since.get(host, 0) < cut["number"] <= until[host]]
        for host, offer in offers.items()
    }


def merge(old: Snapshot, cuts: Cuts, *, first: str) -> Merged:
    """Play the cuts in the order of their steps. The `first` host's deletions and renames count for all."""
    disk = SharedDisk(old, list(cuts))
    moves = [move for cut in cuts.get(first, ()) for move in cut["moves"]]
    for host, cut in sorted(((h, cut) for h in cuts for cut in cuts[h]), key=lambda each: _step_of(each[1])):
        while moves and moves[0]["step"] < _step_of(cut):
            disk.move(moves.pop(0))
        disk.play(host, cut, is_first=host == first)
    return disk.result()


class SharedDisk:
    def __init__(self, old: Snapshot, hosts: list[str]) -> None:
        self._ranks = {host: rank for rank, host in enumerate(hosts)}
        self._versions: Versions = {name: {entry["writer"]: entry} for name, entry in old["files"].items()}
        for host, files in old.get("own", {}).items():
            for name, entry in files.items():
                self._versions[name][host] = entry
        self._seen = [(name, entry) for name, each in self._versions.items() for entry in each.values()]
        self._new: set[int] = set()  # The ids of the entries that cuts have brought.
        self._moves: list[Move] = []
        self._deleters: dict[tuple[str, int, int], str] = {}  # By name and stamp.

    def move(self, move: Move) -> None:
        self._moves.append(move)
        moved = {name: new for name in self._versions if (new := renamed(name, move)) != name}
        taken = {new: self._versions.pop(name) for name, new in moved.items() if new}
        for name in [n for n in self._versions if n in moved or n.startswith(f"{move['target']}/")]:
            del self._versions[name]
        self._versions.update(taken)
        # A reader may have been given them under these names.
        self._seen += [(name, entry) for name, versions in taken.items() for entry in versions.values()]

    def play(self, host: str, cut: Cut, *, is_first: bool) -> None:
        for name, stamp in cut["deleted"].items():
            self._deleters[name, stamp[0], stamp[1]] = host
            versions = self._versions.get(name, {})
            left = {writer: entry for writer, entry in versions.items() if entry["stamp"] != stamp}
            self._versions[name] = {} if is_first and left != versions else left
        # Another host's file goes with a folder that was moved at about its time, unless it is in a new one.
        moves = [m for m in self._moves if m["step"] >= cut["after"] and not (is_first or m["is_back"])]
        for name, entry in cut["written"].items():
            self._seen.append((name, entry))
            place: str | None = name
            for move in moves:
                if place := place and renamed(place, move):
                    self._seen.append((place, entry))
            # Another host may have read and deleted it within the same step.
            if place and self._deleters.get((place, entry["stamp"][0], entry["stamp"][1]), host) == host:
                self._write(place, host, entry)

    def result(self) -> Merged:
        merged = Merged({}, {}, {}, {})
        for name, versions in self._versions.items():
            for host, entry in versions.items():
                if merged.files.setdefault(name, entry) is not entry:
                    merged.own.setdefault(host, {})[name] = entry
                if id(entry) in self._new:
                    merged.written.setdefault(name, {})[host] = entry
        for name, entry in self._seen:
            if all(each["stamp"] != entry["stamp"] for each in self._versions.get(name, {}).values()):
                merged.gone.setdefault(name, []).append(entry["stamp"])
        by_rank = sorted(merged.written.items(), key=lambda item: self._ranks[next(iter(item[1]))])
        return merged._replace(written=dict(by_rank))

    def _write(self, name: str, host: str, entry: File) -> None:
        """Hosts that write one name in the same attempt each keep their own."""
        others = {
            h: e for h, e in self._versions.get(name, {}).items() if e.get("epoch") == entry.get("epoch")
        }
        versions = (others | {host: entry}).items()
        self._versions[name] = dict(sorted(versions, key=lambda item: self._ranks.get(item[0], math.inf)))
        self._new.add(id(entry))


def _step_of(cut: Cut) -> float:
    return cut["steps"][0] if cut["steps"] else cut["after"] + 0.5


def renamed(name: str, move: Moved) -> str | None:
    if not name.startswith(f"{move['source']}/"):
        return name
    return move["target"] and move["target"] + name[len(move["source"]) :]
