"""Which files make up the next snapshot. Pure.

Each save is taken whole or not at all, and on its own merits, so doubt about one never costs another. A file
that the script has deleted stays for as long as nothing whole has taken its place.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import Changes
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File, Snapshot, Stamps

from .doubts import Doubt, Judge, Save
from .layouts import Unit, by_unit, checkpoint_files, holds_weights, unit_of


class Merged(NamedTuple):
    files: dict[str, File]
    taken: set[str]  # The written and deleted names that `files` accounts for.
    held: dict[Unit, Doubt]  # The saves that it leaves out.


def merge(
    old: Snapshot,
    changes: Mapping[str, Changes],
    *,
    hosts: list[str],
    busy: Collection[str],
    trusts: Callable[[Unit], bool],
) -> Merged:
    """`hosts` have trained, in rank order. Those that are not in `changes` are lost.

    `busy` files are still changing. `trusts` tells whether a save that is only unusual is to be taken.
    """
    present = {host: changes[host] for host in hosts if host in changes}
    deleted = _deleted(old, present, first=hosts[0]) - set(busy)
    files = {name: entry for name, entry in old["files"].items() if name not in deleted}
    saves = _saves(old, present, busy)
    judge = Judge(old["files"], hosts=hosts, gone=set(hosts) - present.keys())
    held: dict[Unit, Doubt] = {}
    taken: set[str] = set()
    for unit, save in saves.items():
        if (doubt := judge.doubt(save, deleted)) and (doubt.certain or not trusts(unit)):
            held[unit] = doubt
    unfinished = {*held, *map(unit_of, busy), *(unit for unit, save in saves.items() if save.broken)}
    unwritten = {*held, *map(unit_of, busy)}
    for unit, save in saves.items():
        if unit not in unwritten and not _may_point_into(unwritten, save, saves, files):
            files.update(save.whole)
            taken.update(save.whole)
        if unit not in unwritten and save.broken and not save.whole:
            name, host = next(iter(save.broken.items()))
            held[unit] = Doubt(f"{name} on {host} is half-written", certain=True)
    spared = _spared(old, files, deleted - taken, unfinished)
    files.update({name: old["files"][name] for name in spared})
    known = {
        name
        for each in present.values()
        for name, entry in each["written"].items()
        if _is_in(old, name, entry)
    }
    return Merged(files, taken | known | (deleted - spared), held)


def adopt(old: Snapshot, changes: Mapping[str, Changes]) -> Merged:
    """For nodes on which no attempt has run, so whatever is in their folders is as its owner wants it."""
    files = {
        name: entry for each in reversed(list(changes.values())) for name, entry in each["written"].items()
    }
    return Merged(files | old["files"], set(files.keys() - old["files"].keys()), {})


def without(changes: Changes, names: Collection[str]) -> Changes:
    return {
        **changes,
        "written": {name: entry for name, entry in changes["written"].items() if name not in names},
        "deleted": [name for name in changes["deleted"] if name not in names],
        "broken": [name for name in changes["broken"] if name not in names],
    }


def seen_after(merged: Merged, changes: Changes, seen: Stamps) -> Stamps:
    """What a host need not offer again. It goes on offering the changes that were left out."""
    gone = merged.taken.intersection(changes["deleted"])
    written = {name: entry["stamp"] for name, entry in changes["written"].items() if name in merged.taken}
    return {name: stamp for name, stamp in seen.items() if name not in gone} | written


def unless_wiped(changes: Mapping[str, Changes]) -> dict[str, Changes]:
    """Leave out each host whose folder was emptied, unless the script deleted the same files elsewhere."""
    meant = {name for each in changes.values() if each["stamps"] for name in each["deleted"]}
    return {
        host: each for host, each in changes.items() if each["stamps"] or meant.issuperset(each["deleted"])
    }


def writers(snapshot: Snapshot) -> set[str]:
    return {entry["writer"] for entry in snapshot["files"].values()}


def parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _deleted(old: Snapshot, changes: Mapping[str, Changes], *, first: str) -> set[str]:
    """A folder that rank 0 removes goes with all that other hosts have put in it, as on a shared disk."""
    deleted = {name for each in changes.values() for name in each["deleted"]}
    if removed := set(changes[first]["removed"] if first in changes else ()):
        deleted.update(name for name in old["files"] if not removed.isdisjoint(parents(name)))
    return deleted


def _saves(old: Snapshot, changes: Mapping[str, Changes], busy: Collection[str]) -> dict[Unit, Save]:
    """Where two hosts wrote one name, the lower rank's file wins."""
    whole = {
        name: entry
        for each in reversed(list(changes.values()))
        for name, entry in each["written"].items()
        if not _is_in(old, name, entry)
    }
    broken = {name: host for host, each in changes.items() for name in each["broken"] if name not in whole}
    return {
        unit: Save(
            unit, {n: whole[n] for n in names if n in whole}, {n: broken[n] for n in names if n in broken}
        )
        for unit, names in by_unit(name for name in (*whole, *broken) if name not in busy).items()
    }


def _is_in(old: Snapshot, name: str, entry: File) -> bool:
    """A host offers a file again if it has missed the snapshot that took it."""
    return old["files"].get(name) == entry


def _may_point_into(
    unwritten: Collection[Unit], save: Save, saves: Mapping[Unit, Save], files: Mapping[str, File]
) -> bool:
    """Whether this is a link, or a note like DeepSpeed's `latest`, that may name a save that is left out."""
    if not unwritten or save.unit.kind != "file" or not (entry := save.whole.get(save.unit.path)):
        return False
    folder, name = posixpath.split(save.unit.path)
    if entry["link"] is None and (holds_weights(name) or not name.startswith(("last", "latest"))):
        return False
    siblings = {*unwritten, *saves, *map(unit_of, files)}
    steps = [
        unit for unit in siblings if unit.kind == "step folder" and posixpath.dirname(unit.path) == folder
    ]
    return bool(steps) and max(steps, key=lambda unit: unit.numbers) in unwritten


def _spared(old: Snapshot, files: dict[str, File], deleted: set[str], unfinished: set[Unit]) -> set[str]:
    """The deleted files that stay, as they are all that is left of a checkpoint."""
    deleted = deleted & old["files"].keys()
    before, after = checkpoint_files(old), checkpoint_files({**old, "files": files})
    if (before and not after) or (any(map(holds_weights, before)) and not any(map(holds_weights, after))):
        return deleted
    waiting = {unit.family for unit in unfinished}
    newest: dict[str, tuple[list[int], int]] = {}
    for name in after:
        family = unit_of(name).family
        newest[family] = max(newest.get(family, ([], 0)), _age(name, files))
    return {
        name
        for name in deleted
        if (family := unit_of(name).family) in waiting
        and _age(name, old["files"]) >= newest.get(family, ([], 0))
    }


def _age(name: str, files: Mapping[str, File]) -> tuple[list[int], int]:
    """Orders the saves of one family: step folders by their numbers, and other files by their times."""
    unit = unit_of(name)
    return (unit.numbers, 0) if unit.kind == "step folder" else ([], files[name]["stamp"][1])
