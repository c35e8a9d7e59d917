"""What the two ends of a pair say of each other, and why they have no path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from ...module_utils.contract.errors import listed
from ...module_utils.contract.mesh import Member, PeerStatus, is_pod
from ...module_utils.contract.messages import LinkResult
from ...module_utils.contract.survey import Survey
from . import pods, wording
from .problems import Problems

RECENT_SECONDS = 12  # A node dials a lost peer more often than this, so a longer silence means no packets.


@dataclass(frozen=True)
class Ends:
    surveys: Mapping[str, Survey]

    def view(self, host: str, peer: str) -> PeerStatus | None:
        status = self.surveys[host]["supervisor"] if host in self.surveys else None
        return status["tunnel"]["peers"].get(peer) if status else None

    def member(self, host: str, *, seen_by: str) -> Member:
        membership = self.surveys[seen_by]["membership"]
        assert membership is not None
        return membership["table"]["members"][host]

    def hears(self, host: str, peer: str) -> bool:
        view = self.view(host, peer)
        return bool(view and view["heard_age_s"] is not None and view["heard_age_s"] < RECENT_SECONDS)

    def port(self, host: str, *, seen_by: str) -> str:
        member = self.member(host, seen_by=seen_by)
        return member["endpoint"].rpartition(":")[2] if member["endpoint"] else str(member["port"])

    def one_way(self, a: str, b: str) -> tuple[str, str] | None:
        """The sender and the receiver of the only direction that is blocked."""
        if self.hears(a, b) == self.hears(b, a) or not (self.view(a, b) and self.view(b, a)):
            return None
        return (a, b) if self.hears(a, b) else (b, a)

    def remedy(self, name: str, peer: str) -> str:
        """For a pair that has no direct path."""
        if blocked := self.one_way(name, peer):
            sender, receiver = blocked
            return (
                f"Packets from {receiver} reach {sender}, but not the other way. Allow inbound UDP "
                f"{self.port(receiver, seen_by=name)} on {receiver}, and outbound UDP on {sender}."
            )
        endpoints = {host: self.member(host, seen_by=name)["endpoint"] for host in (peer, name)}
        dialled = next((host for host, endpoint in endpoints.items() if endpoint), None)
        if dialled is None:
            return f"Forward UDP {self.port(peer, seen_by=name)} to {peer}, and set its mesh_endpoint."
        if str(endpoints[dialled]).startswith("[") and (lacking := list(self._without_ipv6(name, peer))):
            return (
                f"That takes IPv6, and the node of {listed(lacking)} has none. "
                f"Give {dialled} an IPv4 mesh_endpoint."
            )
        return f"Allow inbound UDP {self.port(dialled, seen_by=name)} on {dialled}, or set mesh_endpoint."

    def explain(self, name: str, peer: str, result: LinkResult, *, waited: int) -> str:
        """Why the probe from `name` to `peer` failed."""
        view = self.view(name, peer)
        if any(is_pod(self.member(host, seen_by=name)) for host in (name, peer)):
            views = {peer: view, name: self.view(peer, name)}
            errors = {pod: each["error"] for pod, each in views.items() if each and "error" in each}
            return pods.explain(name, peer, errors, waited=waited)
        if result["failed"] == "bulk":
            fits = view and view["path_mtu"]
            return (
                f"small packets reach {peer}, but a bulk transfer does not, "
                "so the path is an MTU black hole. "
                + (f"It carries {fits} bytes. " if fits else "")
                + "Lower mesh_mtu, or set it to auto."
            )
        if view and view["path"] != "none":
            return f"{peer} does not answer ({result['error']}), though a {view['path']} path leads there."
        theirs, ours = (self.member(host, seen_by=name)["endpoint"] for host in (peer, name))
        where = (
            f" at {theirs}"
            if theirs
            else f", which {f'dials {ours}' if ours else 'cannot be dialled either'},"
        )
        return (
            f"no WireGuard handshake with {peer}{where} after {waited} s, and no relay reaches both. "
            f"{self.remedy(name, peer)}"
        )

    def _without_ipv6(self, *hosts: str) -> Iterator[str]:
        for host in hosts:
            status = self.surveys[host]["supervisor"] if host in self.surveys else None
            if status and not status["tunnel"]["ipv6"]:
                yield host


def check_keys(surveys: Mapping[str, Survey], problems: Problems) -> None:
    """Name a host whose key is not the one that its peers expect."""
    for survey in surveys.values():
        for host, member in survey["membership"]["table"]["members"].items() if survey["membership"] else ():
            key = surveys[host]["public_key"] if host in surveys else None
            if key and member["public_key"] and key not in (member["public_key"], member["next_public_key"]):
                problems.add(
                    host,
                    f"its key is not the one that its peers have. Run {wording.verb('provision')}.",
                )


def rounds(needs: Mapping[tuple[str, str], set[str]]) -> list[list[tuple[str, str]]]:
    """Group the pairs so that no two in a round need the same host or uplink."""
    taken: set[tuple[int, str]] = set()
    grouped: dict[int, list[tuple[str, str]]] = {}
    for pair, things in needs.items():
        number = next(n for n in count() if all((n, thing) not in taken for thing in things))
        taken |= {(number, thing) for thing in things}
        grouped.setdefault(number, []).append(pair)
    return list(grouped.values())
