"""Whether a save is whole where the workers' steps do not prove it. Pure.

That is so for a save in the background, and for a script that steps no torch optimizer. Such a save is held
against the ones before it: it should have the same kinds of files, from as many hosts.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File, Habit, Snapshot

from .layouts import (
    BY_RANK,
    NUMBER,
    SECOND_COPY,
    SHARD,
    SHARDS_INDEX,
    UNFINISHED,
    holds_weights,
    is_of_a_save,
    masked,
)

Written = Mapping[str, Mapping[str, File]]  # Since the last snapshot, by name and host.
Procs = Mapping[str, int]  # Each host's number of workers.


class Doubt(NamedTuple):
    reason: str
    certain: bool = False  # Otherwise the script may just have changed its habit, which time will tell.


def of_shards(written: Written, files: Collection[str]) -> Iterator[Doubt]:
    """torch.distributed.checkpoint writes one index last, or else one for each rank."""
    for name in written:
        if name.endswith(SHARD):
            folder, file = posixpath.split(name)
            own = re.sub(r"_\d+$", "", file.removesuffix(SHARD)) + SHARDS_INDEX
            indexes = [posixpath.join(folder, each) for each in (SHARDS_INDEX, own)]
            if not any(_is_after(written.get(index, {}), written[name]) for index in indexes):
                yield Doubt(
                    f"{indexes[0]} has not been written", certain=not any(i in files for i in indexes)
                )


def of_files(written: Written, old: Snapshot) -> Iterator[Doubt]:
    expected = set(map(masked, old["files"]))
    for name, versions in written.items():
        before = old["files"][name]["stamp"][0] if name in old["files"] else 0
        for host, entry in versions.items():
            size = entry["stamp"][0]
            if entry.get("is_log") or entry.get("is_restless"):
                continue
            if entry.get("is_broken") or (before and not size and holds_weights(name)):
                yield Doubt(f"{name} on {host} is half-written", certain=masked(name) in expected)
            elif name.endswith(UNFINISHED) or ("is_broken" not in entry and 0 < size < before * 0.9):
                yield Doubt(f"{name} on {host} may be half-written")


def of_habit(written: Written, habit: Habit | None, hosts: Collection[str]) -> Iterator[Doubt]:
    times = _times(written)
    if not habit or times.keys().isdisjoint(habit["patterns"]):
        return
    if missing := [pattern for pattern in habit["patterns"] if pattern not in times]:
        yield Doubt(f"it lacks {posixpath.basename(missing[0])}, which the save before had")
    elif any(times[pattern] > times[habit["patterns"][-1]] for pattern in habit["patterns"]):
        yield Doubt(f"{posixpath.basename(habit['patterns'][-1])} is older than the rest")
    if habit["is_shared"] and (late := [host for host in hosts if host not in _writers(written)]):
        yield Doubt(f"{late[0]} has not written its part")


def of_workers(written: Written, habit: Habit | None, procs: Procs) -> Iterator[Doubt]:
    expected = habit.get("by_worker", ()) if habit else ()
    for pattern, by_host in _by_pattern(written).items():
        for host, names in by_host.items():
            if pattern in expected and len(names) % max(procs.get(host, 1), 1):
                yield Doubt(
                    f"a worker on {host} has not written its file like {posixpath.basename(names[0])}"
                )


def of_lost_hosts(
    written: Written, habit: Habit | None, hosts: list[str], lost: list[str]
) -> Iterator[Doubt]:
    """They have had no part in a save that, like those before, the first host has written alone."""
    writers, is_sharded = _writers(written), any(n.endswith(SHARD) or BY_RANK.search(n) for n in written)
    is_known = not habit["is_shared"] if habit else len(hosts) - len(lost) > 1
    if lost and writers and (is_sharded or writers != {hosts[0]} or not is_known):
        yield Doubt(f"what {lost[0]} wrote is lost", certain=True)


def habit_after(written: Written, habit: Habit | None, procs: Procs) -> Habit | None:
    """It leaves out what only some saves have, such as a best model."""
    times, is_shared = _times(written), len(_writers(written)) > 1
    patterns = sorted((each for each in times if not SECOND_COPY.search(each)), key=lambda p: (times[p], p))
    if habit and set(patterns).isdisjoint(habit["patterns"]):
        if not any(map(holds_weights, patterns)):
            return habit
        patterns = [*habit["patterns"], *patterns]  # It may be the rest of a save that had paused.
    by_worker = _by_worker(written, habit, procs)
    return Habit(patterns=patterns, is_shared=is_shared, by_worker=by_worker) if times else habit


def _by_pattern(written: Written) -> dict[str, dict[str, list[str]]]:
    """The names of each pattern, by host."""
    found: dict[str, dict[str, list[str]]] = {}
    for name, versions in written.items():
        for host in (host for host, entry in versions.items() if is_of_a_save(name, entry)):
            found.setdefault(masked(name), {}).setdefault(host, []).append(name)
    return found


def _by_worker(written: Written, habit: Habit | None, procs: Procs) -> list[str]:
    """Ranks count from 0. torch.distributed.checkpoint's shards are left to their index."""
    found = set(habit.get("by_worker", ())) if habit else set()
    for pattern, by_host in _by_pattern(written).items():
        columns = zip(*(map(int, NUMBER.findall(name)) for names in by_host.values() for name in names))
        is_by_rank = any(0 == min(column) < max(column) for column in columns) and not pattern.endswith(SHARD)
        counts = [(len(by_host.get(host, ())), count) for host, count in procs.items() if count > 1]
        is_by_worker = is_by_rank and counts and all(files and not files % count for files, count in counts)
        (found.add if is_by_worker else found.discard)(pattern)
    return sorted(found)


def _is_after(index: Mapping[str, File], shard: Mapping[str, File]) -> bool:
    """Only the times of one host can be compared."""
    return any(
        entry["stamp"][0] and (host not in shard or entry["stamp"][1] >= shard[host]["stamp"][1])
        for host, entry in index.items()
    )


def _times(written: Written) -> dict[str, int]:
    """When each pattern was last written. Only the lowest rank's clock counts, and the others' come first."""
    times: dict[str, int] = {}
    saved = [(n, h, e) for n, versions in written.items() for h, e in versions.items() if is_of_a_save(n, e)]
    for name, host, entry in saved:
        time = entry["stamp"][1] if host == saved[0][1] else 0
        times[masked(name)] = max(times.get(masked(name), 0), time)
    return times


def _writers(written: Written) -> set[str]:
    """A rank with nothing to save leaves an empty shard."""
    return {
        host
        for name, versions in written.items()
        for host, entry in versions.items()
        if is_of_a_save(name, entry) or name.endswith(SHARD)
    }
