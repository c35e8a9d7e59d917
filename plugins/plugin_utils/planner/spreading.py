"""The way that a dataset takes to all trainers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from ...module_utils.contract.datasets import Inventory
from ...module_utils.contract.snapshots import Stamps
from ...module_utils.contract.transfers import decode_name
from . import wording
from .launch import LEAST_FREE_BYTES
from .problems import Problems

BYTES_A_FILE = 4096  # A file takes whole blocks.
SHOWN_DELETIONS = 100


class Room(TypedDict):
    """How a push would change a trainer's copy."""

    missing_bytes: int
    free_bytes: int
    deleted: list[str]  # The first of them.
    deleted_count: int


def compare(files: Stamps, held: Inventory) -> Room:
    """A file that differs needs room of its own, as the last version stays until the new one is whole."""
    present = {decode_name(name): stamp for name, stamp in held["files"].items()}
    missing = sum(stamp[0] + BYTES_A_FILE for name, stamp in files.items() if present.get(name) != stamp)
    deleted = sorted(present.keys() - files.keys())
    return Room(
        missing_bytes=max(0, missing - held["staged_bytes"]),
        free_bytes=held["free_bytes"],
        deleted=deleted[:SHOWN_DELETIONS],
        deleted_count=len(deleted),
    )


def check_room(dataset: str, rooms: Mapping[str, Room], problems: Problems) -> None:
    for name, room in rooms.items():
        if (
            room["missing_bytes"]
            and (needed := room["missing_bytes"] + LEAST_FREE_BYTES) > room["free_bytes"]
        ):
            problems.add(
                name,
                f"{dataset} needs {needed / 1e9:,.1f} GB more, and {room['free_bytes'] / 1e9:,.1f} GB are "
                f"free. Make room with {wording.verb('clean')}, or set node_data_dir.",
            )


def order(rooms: Mapping[str, Room]) -> list[str]:
    """The controller sends to the first, which is the one that lacks the least."""
    return sorted(rooms, key=lambda name: rooms[name]["missing_bytes"])


def rounds(hosts: list[str]) -> list[dict[str, str]]:
    """For each round, whom each host copies from. Every host that has the dataset serves one other."""
    found, holders = [], 1
    while holders < len(hosts):
        found.append(dict(zip(hosts[holders : 2 * holders], hosts, strict=False)))
        holders *= 2
    return found
