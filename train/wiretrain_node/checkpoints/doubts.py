"""Whether the new files of one save are all of it. Pure.

A save is held against the one before it: it should have the same kinds of files, from as many hosts.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File

from .layouts import SHARD, SHARDS_INDEX, TRAINER_STATE, Unit, by_unit, masked

ONE_SAVE_NANOSECONDS = 60 * 10**9  # Parts that were written further apart belong to different saves.
# transformers' Trainer writes its state last, and resumes without a rank's random state.
TRAINER_FOLDER = re.compile(r"(.*/)?checkpoint-\d+")
RANDOM_STATE = re.compile(r"(.*/)?rng_state(_\d+)?\.pth")
MODEL_SETTINGS = {"config.json", "adapter_config.json"}


class Doubt(NamedTuple):
    reason: str
    certain: bool = False  # Otherwise the script may just have changed its habit, which time will tell.


class Save(NamedTuple):
    """What the hosts have written of one unit since the last snapshot."""

    unit: Unit
    whole: dict[str, File]
    broken: dict[str, str]  # A half-written file's name -> its host.


class Habit(NamedTuple):
    """What earlier saves have had in common."""

    patterns: set[str]
    is_shared: bool  # Whether several hosts wrote them.


class Judge:
    def __init__(self, kept: Mapping[str, File], *, hosts: Collection[str], gone: Collection[str]) -> None:
        """`hosts` are those that have trained, and `gone` those of them whose files are out of reach."""
        self._kept, self._hosts, self._gone = kept, hosts, sorted(gone)
        self._units = by_unit(kept)
        self._habits: dict[str, Habit] = {}
        for unit, names in self._units.items():
            if unit.kind == "step folder":
                habit = self._habit_of(names)
                other = self._habits.get(unit.family, habit)
                shared = habit.is_shared and other.is_shared
                self._habits[unit.family] = Habit(habit.patterns & other.patterns, shared)

    def doubt(self, save: Save, deleted: Container[str]) -> Doubt | None:
        unit, names = save.unit, [*save.whole, *save.broken]
        kept = self._units.get(unit, [])
        if unit.kind == "file":
            return None
        if unit.kind == "step folder" and all(name in deleted for name in kept):
            habit = self._habits.get(unit.family)
            return (
                self._unfinished_shards(save) or _unfinished_trainer(save, habit) or self._short(save, habit)
            )
        if unit.kind == "step folder" and not any(name in self._kept for name in names):
            return None  # Something was added to a finished save.
        habit = self._habit_of(self._last_save(kept))
        if habit.patterns.isdisjoint(map(masked, names)):
            return self._unfinished_shards(save)
        return self._unfinished_shards(save) or self._short(save, habit)

    def _unfinished_shards(self, save: Save) -> Doubt | None:
        """Every rank writes a shard, and then rank 0 writes the index."""
        names = [*save.whole, *save.broken]
        parts = [name for name in names if name.endswith((SHARD, f"/{SHARDS_INDEX}"))]
        if not (folders := {posixpath.dirname(name) for name in names if name.endswith(SHARD)}):
            return None
        if broken := [name for name in parts if name in save.broken]:
            return _half_written(save, broken[0], certain=True)
        if self._gone:
            return Doubt(f"what {self._gone[0]} wrote is lost", certain=True)
        indexes = (posixpath.join(folder, SHARDS_INDEX) for folder in sorted(folders))
        missing = (name for name in indexes if name not in save.whole or not save.whole[name]["stamp"][0])
        return next((Doubt(f"{name} has not been written", certain=True) for name in missing), None)

    def _short(self, save: Save, habit: Habit | None) -> Doubt | None:
        broken = [name for name in save.broken if not RANDOM_STATE.fullmatch(name)]
        if habit is None:
            return _half_written(save, broken[0], certain=False) if broken else None
        if needed := [name for name in broken if masked(name) in habit.patterns]:
            return _half_written(save, needed[0], certain=True)
        written = self._habit_of(save.whole, save.whole)
        if missing := sorted(habit.patterns - written.patterns):
            return Doubt(f"it lacks {posixpath.basename(missing[0])}, which the save before had")
        writers = {entry["writer"] for entry in save.whole.values() if entry["stamp"][0]}
        has_shards = any(name.endswith(SHARD) for name in save.whole)  # Then the index vouches for all.
        if habit.is_shared and not has_shards and (late := [h for h in self._hosts if h not in writers]):
            lost = late[0] in self._gone
            return Doubt(f"what {late[0]} wrote is lost" if lost else f"{late[0]} has not written its part")
        return None

    def _last_save(self, names: list[str]) -> list[str]:
        times = {name: self._kept[name]["stamp"][1] for name in names}
        newest = max(times.values(), default=0)
        return [name for name in names if newest - times[name] < ONE_SAVE_NANOSECONDS]

    def _habit_of(self, names: Collection[str], files: Mapping[str, File] | None = None) -> Habit:
        files = files or self._kept
        filled = [name for name in names if files[name]["stamp"][0] and not RANDOM_STATE.fullmatch(name)]
        return Habit(set(map(masked, filled)), len({files[name]["writer"] for name in filled}) > 1)


def _unfinished_trainer(save: Save, habit: Habit | None) -> Doubt | None:
    state = save.whole.get(f"{save.unit.path}/{TRAINER_STATE}")
    if not TRAINER_FOLDER.fullmatch(save.unit.path) or (state and state["stamp"][0]):
        return None
    names = {posixpath.basename(name) for name in (*save.whole, *save.broken)}
    certain = "training_args.bin" in names or all(map(RANDOM_STATE.fullmatch, names))
    # Other scripts use this folder's name too, and save a model in it with no Trainer.
    if certain or (habit is None and names & MODEL_SETTINGS):
        return Doubt(f"it lacks {TRAINER_STATE}", certain)
    return None


def _half_written(save: Save, name: str, *, certain: bool) -> Doubt:
    return Doubt(f"{name} on {save.broken[name]} is half-written", certain)
