"""The way that a dataset takes to all trainers."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract.datasets import Dataset, Room
from .launch import LEAST_FREE_BYTES
from .problems import Problems

BYTES_A_FILE = 4096  # A file takes whole blocks.


def check_room(dataset: Dataset, rooms: Mapping[str, Room], problems: Problems) -> None:
    for name, room in rooms.items():
        missing = dataset["size"] - room["held_bytes"]
        needed = (
            missing + dataset["files"] * BYTES_A_FILE * missing // max(1, dataset["size"]) + LEAST_FREE_BYTES
        )
        if missing > 0 and needed > room["free_bytes"]:
            problems.add(
                name,
                f"{dataset['name']} needs {needed / 1e9:,.1f} GB more, and "
                f"{room['free_bytes'] / 1e9:,.1f} GB are free. Make room, or set node_data_dir.",
            )


def order(rooms: Mapping[str, Room]) -> list[str]:
    """The controller sends to the first, which is the one that lacks the least."""
    return sorted(rooms, key=lambda name: -rooms[name]["held_bytes"])


def rounds(hosts: list[str]) -> list[dict[str, str]]:
    """For each round, whom each host copies from. Every host that has the dataset serves one other."""
    found, holders = [], 1
    while holders < len(hosts):
        found.append(dict(zip(hosts[holders : 2 * holders], hosts, strict=False)))
        holders *= 2
    return found
