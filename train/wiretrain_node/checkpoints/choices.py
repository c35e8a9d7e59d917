"""The snapshots that the nodes' offers allow, and what speaks against each. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mirrors import Offer
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import File, Snapshot

from . import doubts, rules
from .doubts import Doubt
from .journal import is_stored
from .layouts import checkpoint_files, choose_newest, holds_weights

Offers = Mapping[str, Offer]  # By host, in rank order.


class Choice(NamedTuple):
    cuts: dict[str, int]  # Each host's last.
    is_proven: bool  # They are of one step, or all workers have come to their end.


class Candidate(NamedTuple):
    snapshot: Snapshot
    merged: rules.Merged
    doubts: list[Doubt]

    def objection(self, *, trusts: bool) -> Doubt | None:
        """One who `trusts` takes a save that is only unusual."""
        return next((doubt for doubt in self.doubts if doubt.certain or not trusts), None)


def any_steps(offers: Offers) -> bool:
    return any(offer["has_stepped"] for offer in offers.values())


def of_offers(old: Snapshot, offers: Offers, *, takes_last: bool) -> Iterator[Choice]:
    """Those that go beyond the old snapshot, the newest first. With `takes_last`, steps need not match."""
    since, has_ended = old.get("cuts", {}), all(o["cuts"][-1]["evidence"] == "end" for o in offers.values())
    found = [Choice(rules.last_cuts(offers), has_ended)] * (takes_last or has_ended)
    for choice in (*found, *(Choice(cuts, is_proven=True) for cuts in rules.at_common_steps(offers))):
        gains = [number - since.get(host, 0) for host, number in choice.cuts.items()]
        if any(gains) and min(gains) >= 0:
            yield choice


def weigh(old: Snapshot, offers: Offers, choice: Choice, members: list[str]) -> Candidate:
    """`members` have trained. Those that have no offer are lost."""
    cuts = rules.between(offers, old.get("cuts", {}), choice.cuts)
    merged = rules.merge(old, cuts, first=members[0])
    written, habit = merged.written, old.get("habit")
    procs = {host: offer["procs"] for host, offer in offers.items()}
    snapshot = with_files({**old, "has_stepped": old.get("has_stepped") or any_steps(offers)}, old["files"])
    before = checkpoint_files(snapshot)
    snapshot = with_files({**snapshot, "own": merged.own, "cuts": choice.cuts}, merged.files)
    if grown := doubts.habit_after(written, habit, procs):
        snapshot["habit"] = grown
    evidence = {each[-1]["evidence"] for each in cuts.values() if each}
    evidence.update(
        cut["evidence"] for each in cuts.values() for cut in each if cut["evidence"] == "background"
    )
    found = [
        *_of_store(written),
        *_of_loss(before, checkpoint_files(snapshot)),
        *doubts.of_lost_hosts(written, habit, members, [host for host in members if host not in offers]),
    ]
    if not (choice.is_proven and all(each[-1]["evidence"] == "end" for each in cuts.values() if each)):
        found += doubts.of_shards(written, merged.files)
        if not choice.is_proven or not evidence <= {"steps", "end"}:
            found += [*doubts.of_files(written, old), *doubts.of_habit(written, habit, members)]
            found += doubts.of_workers(written, habit, procs)
    return Candidate(snapshot, merged, found)


def with_files(snapshot: Snapshot, files: dict[str, File]) -> Snapshot:
    restless = [
        name for name in snapshot.get("restless", ()) if files.get(name) == snapshot["files"].get(name)
    ]
    snapshot = {**snapshot, "files": files, "restless": restless}
    return {**snapshot, "newest": choose_newest(snapshot)}


def _of_store(written: doubts.Written) -> Iterator[Doubt]:
    for name, versions in written.items():
        for host in (host for host, entry in versions.items() if not is_stored(entry)):
            yield Doubt(f"{name} on {host} has changed before it could be copied", certain=True)


def _of_loss(before: list[str], after: list[str]) -> Iterator[Doubt]:
    """What the script deletes stays for as long as nothing has taken its place."""
    if (before and not after) or (any(map(holds_weights, before)) and not any(map(holds_weights, after))):
        yield Doubt(f"nothing has taken the place of {before[0]}", certain=not after)
