"""Which files make up the next snapshot. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.snapshots import Changes, Snapshot

SHARD = ".distcp"


def merge(old: Snapshot, changes: Mapping[str, Changes], *, id: list[int]) -> Snapshot:
    """`changes` is in rank order. Where two hosts wrote one name, the lower rank's file wins."""
    deleted = {name for each in changes.values() for name in each["deleted"]}
    files = {name: entry for name, entry in old["files"].items() if name not in deleted}
    for each in reversed(list(changes.values())):
        files.update(each["written"])
    return Snapshot(id=id, files=files)


def writers(snapshot: Snapshot) -> set[str]:
    return {entry["writer"] for entry in snapshot["files"].values()}


def unless_wiped(changes: Mapping[str, Changes]) -> dict[str, Changes]:
    """Leave out each host whose folder was emptied, unless the script deleted the same files elsewhere."""
    meant = {name for each in changes.values() if each["stamps"] for name in each["deleted"]}
    return {
        host: each for host, each in changes.items() if each["stamps"] or meant.issuperset(each["deleted"])
    }


def doubt(old: Snapshot, changes: Mapping[str, Changes], *, gone: set[str], cut_short: bool) -> str | None:
    """Why the changes since a snapshot might not make up a whole checkpoint."""
    wrote, known = {host for host, each in changes.items() if each["written"]}, writers(old)
    sharded = len(wrote) > 1 or any(
        name.endswith(SHARD) for each in changes.values() for name in each["written"]
    )
    if broken := [f"{name} on {host}" for host, each in changes.items() for name in each["broken"]]:
        return f"{broken[0]} is half-written"
    if lost := sorted(gone if sharded else gone & known):
        return f"what {lost[0]} wrote since is lost"
    if cut_short and wrote & known and (late := sorted((known - wrote) & changes.keys())):
        return f"{late[0]} had not yet written its part"
    return None


def digests(snapshots: list[Snapshot]) -> set[str]:
    return {
        entry["digest"] for snapshot in snapshots for entry in snapshot["files"].values() if entry["digest"]
    }
