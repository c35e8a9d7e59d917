"""Collects mistakes, so that a run reports all of them at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from ...module_utils.contract.errors import WiretrainError, listed

K = TypeVar("K", bound=Hashable)


class Problems:
    """One line for each message, with all the hosts that it is about."""

    def __init__(self) -> None:
        self._hosts: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, hosts: str | Iterable[str], message: str) -> None:
        self._hosts[message].extend([hosts] if isinstance(hosts, str) else hosts)

    def items(self) -> list[tuple[list[str], str]]:
        return [(list(dict.fromkeys(hosts)), text) for text, hosts in self._hosts.items()]

    def lines(self) -> list[str]:
        return [f"{listed(hosts)}: {text}" if hosts else text for hosts, text in self.items()]

    def raise_any(self) -> None:
        if self._hosts:
            raise WiretrainError("\n".join(self.lines()))


def grouped(values: Mapping[str, K | None]) -> dict[K, list[str]]:
    """The hosts that have each value, the largest group first."""
    groups: defaultdict[K, list[str]] = defaultdict(list)
    for host, value in values.items():
        if value is not None:
            groups[value].append(host)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def outliers(values: Mapping[str, K | None]) -> Iterator[tuple[list[str], list[str]]]:
    """Each group of hosts whose value is not the most common one, with the hosts that have that."""
    groups = list(grouped(values).values())
    return ((odd, groups[0]) for odd in groups[1:])


def shared(values: Mapping[str, K | None]) -> dict[K, list[str]]:
    """The values that more than one host has."""
    return {value: hosts for value, hosts in grouped(values).items() if len(hosts) > 1}
