"""Which links to test, and what the results mean."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from ...module_utils.contract.errors import listed
from ...module_utils.contract.jobs import is_active
from ...module_utils.contract.mesh import Table
from ...module_utils.contract.survey import Survey
from . import pods, wording
from .fleet import Fleet
from .members import keys_of, tables_of
from .nodes import wants_ipv6
from .pairs import Ends, check_keys
from .problems import Problems, grouped, outliers

ALL_PAIRS_UP_TO = 16
CLOCK_TOLERANCE_SECONDS = 5


def pairs(names: Sequence[str], leader: str) -> list[tuple[str, str]]:
    """All pairs in a small fleet. In a large one: the ring, chords across it, and each link to the leader."""
    if len(names) <= ALL_PAIRS_UP_TO:
        return list(combinations(names, 2))
    ring = [
        (name, names[(i + step) % len(names)])
        for step in (1, len(names) // 3)
        for i, name in enumerate(names)
    ]
    star = [(name, leader) for name in names if name != leader and leader in names]
    return list({frozenset(pair): pair for pair in ring + star}.values())


def is_configured(tables: Mapping[str, Table], a: str, b: str) -> bool:
    """Whether each end's table has the other end as it sees itself."""
    return a in tables and b in tables and _knows(tables, a, b) and _knows(tables, b, a)


def _knows(tables: Mapping[str, Table], host: str, peer: str) -> bool:
    seen, own = tables[host]["members"].get(peer), tables[peer]["members"].get(peer)
    return bool(seen and own and seen["address"] == own["address"] and keys_of([seen]) & keys_of([own]))


def pending(names: Sequence[str], tables: Mapping[str, Table]) -> Iterator[str]:
    if len(tables) < len(names) or any(table != tables[names[0]] for table in tables.values()):
        yield from (f"{a} <-> {b}" for a, b in combinations(names, 2) if not is_configured(tables, a, b))


def check_set_up(surveys: Mapping[str, Survey], problems: Problems) -> None:
    tables = tables_of(surveys)
    if link := next(pending(list(tables), tables), None):
        problems.add((), f"the link {link} is not set up. Run {wording.verb('provision')} without --limit.")


def probes(
    fleet: Fleet, tables: Mapping[str, Table], *, up: Sequence[str], probers: Sequence[str]
) -> dict[str, dict[str, str]]:
    """For each prober, the addresses of the peers to test. One end of a link tests both directions."""
    targets: dict[str, dict[str, str]] = {name: {} for name in probers}
    for a, b in pairs(up, fleet.leader.name):
        prober, peer = (a, b) if a in targets else (b, a)
        if prober in targets and is_configured(tables, a, b):
            targets[prober][peer] = tables[prober]["members"][peer]["address"]
    return targets


def first_probes(fleet: Fleet) -> dict[str, list[str]]:
    """The peers that `probes` will give each host, if all turn out to be up."""
    peers: dict[str, list[str]] = {name: [] for name in fleet.hosts}
    for a, b in pairs(list(fleet.hosts), fleet.leader.name):
        peers[a].append(b)
    return peers


def has_passed(survey: Survey, peers: Collection[str]) -> bool:
    """Whether this survey has tested the links to just these peers, and found them working."""
    tested = survey["supervisor"].get("links") if survey["supervisor"] else None
    return tested is not None and set(tested) == set(peers) and not any(r["failed"] for r in tested.values())


def check(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> None:
    """Judge the surveys that were taken with a probe."""
    offsets: dict[tuple[str, str], float] = {}
    check_keys(surveys, problems)
    for name, survey in surveys.items():
        status, membership = survey["supervisor"], survey["membership"]
        if status is None or membership is None:
            problems.add(name, wording.node_is_down())
        elif status["tunnel"]["error"]:
            problems.add(name, f"the tunnel is down: {status['tunnel']['error']}")
        else:
            for peer, result in status.get("links", {}).items():
                if result["failed"]:
                    waited = fleet.hosts[name].settings.mesh_link_timeout
                    problems.add(name, Ends(surveys).explain(name, peer, result, waited=waited))
                elif not pods.among(surveys, (name, peer)):  # A pod shares no rendezvous.
                    offsets[name, peer] = result["clock_ahead_s"]
    _check_clocks(offsets, problems)
    check_software(fleet, surveys, problems)


def check_software(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> None:
    nodes = {name: node for name, survey in surveys.items() if (node := survey["node"])}
    images = grouped({name: (node["image"], node["architecture"]) for name, node in nodes.items()})
    for (image, _), users in images.items():
        for odd, usual in outliers({name: nodes[name]["image_digest"] for name in users}):
            remedy = "Pull it again on each host, or pin node_image by digest."
            problems.add(odd, f"{image} is a different image here than on {listed(usual)}. {remedy}")
    versions = {
        name: f"torch {node['torch']}" + (f" with NCCL {node['nccl']}" if node["nccl"] else "")
        for name, node in nodes.items()
        if fleet.hosts[name].trains and not surveys[name]["pod"]  # That shares no collective with the others.
    }
    for odd, usual in outliers(versions):
        problems.add(
            odd, f"has {versions[odd[0]]}, but {listed(usual)} has {versions[usual[0]]}. Use one node_image."
        )


def other_releases(surveys: Mapping[str, Survey], version: str) -> Problems:
    """The nodes that do not run this controller's supervisor. A node changes release only while idle."""
    found, provision = Problems(), wording.verb("provision")
    for name, survey in surveys.items():
        if (status := survey["supervisor"]) and status["version"] != version:
            remedy = f"Run {provision} to replace it."
            if is_active(survey["job"]) or survey["queue"]:
                remedy = f"Wait for its job or stop it, and then run {provision}."
            found.add(name, f"its supervisor is from another release, so it takes no new work. {remedy}")
    return found


def warn_of_ipv6(fleet: Fleet, surveys: Mapping[str, Survey], warnings: Problems) -> None:
    for name, survey in surveys.items():
        status, membership = survey["supervisor"], survey["membership"]
        wanted = membership and wants_ipv6(fleet.hosts[name], survey, membership["table"])
        if wanted and status and not status["tunnel"]["ipv6"]:
            warnings.add(
                name,
                "its Docker engine gives containers no IPv6, so its node cannot dial IPv6 endpoints. "
                "Upgrade to Docker 27, or set `experimental` and `ip6tables` in daemon.json, and "
                "provision again.",
            )


def _check_clocks(offsets: Mapping[tuple[str, str], float], problems: Problems) -> None:
    """Blame the host that disagrees with most of its peers; failing that, both ends of a link."""
    ahead: dict[str, list[float]] = {}
    for (name, peer), offset in offsets.items():
        ahead.setdefault(peer, []).append(offset)
        ahead.setdefault(name, []).append(-offset)
    typical = {name: sorted(skews, key=abs)[(len(skews) - 1) // 2] for name, skews in ahead.items()}
    odd = {name: skew for name, skew in typical.items() if abs(skew) > CLOCK_TOLERANCE_SECONDS}
    remedy = "which can split torchrun's rendezvous. Turn on NTP: timedatectl set-ntp true."
    for name, skew in odd.items():
        problems.add(
            name,
            f"its clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} its peers', {remedy}",
        )
    for pair, offset in offsets.items():
        if abs(offset) > CLOCK_TOLERANCE_SECONDS and not odd:
            problems.add(pair, f"their clocks are {abs(offset):.0f} s apart, {remedy}")


def among(surveys: Mapping[str, Survey], hosts: Collection[str]) -> dict[str, Survey]:
    """The surveys of these hosts, without their tests of links to others."""
    found = {name: survey.copy() for name, survey in surveys.items() if name in hosts}
    for survey in found.values():
        if status := survey["supervisor"]:
            tested = {peer: link for peer, link in status.get("links", {}).items() if peer in found}
            survey["supervisor"] = {**status, "links": tested}
    return found
