"""Which files in the nodes' folders are changing, from one look to the next. Pure."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import Stamps

from .layouts import may_be_a_note, unit_of

# A small file that changes in so many looks in a row is taken for a heartbeat, and holds up no other.
RESTLESS_LOOKS = 3
# Weights take long to write, so they are only named, and only after so many.
ENDLESS_LOOKS = 120

Look = Mapping[str, Stamps]  # For each host.


class Motion:
    def __init__(self, look: Look) -> None:
        self.looks, self._look = 0, look
        self._streaks: dict[str, int] = {}  # In how many looks in a row each file has changed.
        self._has_ended = False

    @property
    def has_files(self) -> bool:
        return any(self._look.values())

    def note(self, look: Look) -> None:
        self._streaks = {name: self._streaks.get(name, 0) + 1 for name in _differences(self._look, look)}
        self.looks, self._look = self.looks + 1, look

    def note_again(self, look: Look) -> bool:
        """After a copy, tell whether a file that seemed to rest has changed meanwhile."""
        surprises = _differences(self._look, look) - self._streaks.keys()
        self._streaks.update(dict.fromkeys(surprises, 1))
        return bool(surprises)

    def settle(self, look: Look) -> None:
        """The workers have ended, so every file rests."""
        self._streaks, self._look, self._has_ended = {}, look, True

    def restless(self, known: Collection[str] = ()) -> list[str]:
        """Those of the `known` ones that have not rested since, and any new ones."""
        busy = (name for name, streak in self._streaks.items() if streak >= RESTLESS_LOOKS)
        found = {name for name in busy if may_be_a_note(name, self._size(name))}
        known = [name for name in known if may_be_a_note(name, self._size(name))]
        return sorted(found.union(name for name in known if name in self._streaks or self._has_ended))

    def newly_endless(self) -> list[str]:
        return sorted(name for name, streak in self._streaks.items() if streak == ENDLESS_LOOKS)

    def unfinished(self) -> set[str]:
        """The files that are changing, and those that are saved together with them."""
        restless = set(self.restless())
        moving = self._streaks.keys() - restless
        units = set(map(unit_of, moving))
        mates = {name for stamps in self._look.values() for name in stamps if unit_of(name) in units}
        return (moving | mates) - restless

    def offer(self, seen: Look) -> dict[tuple[str, str], list[int] | None]:
        """The finished changes that no snapshot accounts for, by host and name."""
        waiting = self.unfinished() | self._streaks.keys() if self._streaks else ()
        return {
            (host, name): stamps.get(name)
            for host, stamps in self._look.items()
            if stamps != seen[host]
            for name in stamps.keys() | seen[host].keys()
            if stamps.get(name) != seen[host].get(name) and name not in waiting
        }

    def _size(self, name: str) -> int:
        return max((stamps[name][0] for stamps in self._look.values() if name in stamps), default=0)


def _differences(before: Look, after: Look) -> set[str]:
    return {
        name
        for host, stamps in after.items()
        if stamps != before[host]
        for name in stamps.keys() | before[host].keys()
        if stamps.get(name) != before[host].get(name)
    }
