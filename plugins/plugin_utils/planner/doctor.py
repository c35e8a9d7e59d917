"""What the doctor measures, and what it makes of the results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from ...module_utils.contract.errors import listed
from ...module_utils.contract.mesh import WIREGUARD_OVERHEAD
from ...module_utils.contract.messages import BandwidthRequest, CollectiveRequest, LinkResult, WorkerResult
from ...module_utils.contract.nodes import NodeRecord
from ...module_utils.contract.published import (
    AllReduce,
    Controller,
    Diagnosis,
    Estimate,
    Finding,
    LinkReport,
    NodeReport,
    Recommendation,
)
from ...module_utils.contract.survey import Survey
from ...module_utils.contract.world import LOOPBACK
from . import launch, links, pairs, placement, pods, ranks, recommendation
from .fleet import Fleet, Host
from .hosts import warn_of_lost_rules
from .pairs import Ends
from .problems import Problems

COLLECTIVE_PORT = 29402
SLOW_SHARE = 0.25  # A link is slow below this share of the upper quartile's rate.
LEAST_SHM_BYTES = 256 << 20
BYTES_A_PARAMETER = 4
MTU_SLACK = 16

Pair = tuple[str, str]


class Measurement(BandwidthRequest):
    peer: str


@dataclass(frozen=True)
class Doctor:
    fleet: Fleet
    surveys: Mapping[str, Survey]  # Of the hosts that answer, as examined.

    @property
    def probed(self) -> dict[Pair, LinkResult]:
        return {
            (name, peer): result
            for name, survey in self.surveys.items()
            if survey["supervisor"]
            for peer, result in survey["supervisor"].get("links", {}).items()
        }

    def rounds(self) -> list[dict[str, Measurement]]:
        """For each round, what each host that has a part in it measures."""
        ends, seconds = Ends(self.surveys), self.fleet.settings.doctor_seconds
        needs = {pair: self._needs(pair) for pair, result in self.probed.items() if not result["failed"]}
        return [
            {
                a: {"peer": b, "address": ends.member(b, seen_by=a)["address"], "seconds": seconds}
                for a, b in group
            }
            for group in pairs.rounds(needs)
        ]

    def collective(self) -> dict[str, CollectiveRequest]:
        """Each trainer's part in the all-reduce. There is none if a link is already known to be broken."""
        nodes = {name: survey["node"] for name, survey in self.surveys.items() if survey["supervisor"]}
        trainers = [(host, node) for host in self.fleet.trainers if (node := nodes.get(host.name))]
        if any(result["failed"] for result in self.probed.values()):
            return {}
        alone = pods.among(self.surveys)
        worlds = [[each for each in trainers if each[0].name not in alone]]
        worlds += [[each] for each in trainers if each[0].name in alone]
        return {name: part for each in worlds if each for name, part in self._all_reduce(each).items()}

    def _all_reduce(self, trainers: list[tuple[Host, NodeRecord]]) -> dict[str, CollectiveRequest]:
        first = trainers[0][0].name
        is_pod = bool(self.surveys[first]["pod"])
        seats = [(host, local) for host, node in trainers for local in range(node["gpus"] or 1)]
        world = {
            "MASTER_ADDR": LOOPBACK if is_pod else Ends(self.surveys).member(first, seen_by=first)["address"],
            "MASTER_PORT": str(COLLECTIVE_PORT),
            "WORLD_SIZE": str(len(seats)),
        }
        seconds = self.fleet.settings.doctor_timeout
        requests: dict[str, CollectiveRequest] = {
            host.name: {"user": node["user"], "seconds": seconds, "workers": []} for host, node in trainers
        }
        for rank, (host, local) in enumerate(seats):
            env = {
                **ranks.environment(host, is_pod=is_pod),
                **world,
                "RANK": str(rank),
                "LOCAL_RANK": str(local),
            }
            device = f"cuda:{local}" if host.uses_gpus else "cpu"
            requests[host.name]["workers"].append({**env, "WIRETRAIN_DEVICE": device})
        return requests

    def diagnose(
        self,
        *,
        rates: Mapping[Pair, float | None],
        reduced: Mapping[str, list[WorkerResult]],
        errors: Problems,
        controller: Controller,
    ) -> Diagnosis:
        warnings, reports = Problems(), list(self._links(rates))
        links.check(self.fleet, self.surveys, errors)
        launch.check_nodes(self.fleet, self.surveys, errors, code_bytes=0)
        warn_of_lost_rules(self.surveys, warnings)
        links.warn_of_ipv6(self.fleet, self.surveys, warnings)
        self._check_relayed(reports, warnings)
        self._check_mtus(warnings)
        _check_rates(rates, errors, warnings)
        _check_collective(reduced, self.fleet.settings.doctor_timeout, errors)
        nodes = [self._node(name, survey, warnings) for name, survey in self.surveys.items()]
        problems: list[Finding] = [
            {"severity": severity, "hosts": hosts, "message": f"{listed(hosts)}: {text}" if hosts else text}
            for severity, found in (("error", errors), ("warning", warnings))
            for hosts, text in found.items()
        ]
        workers = [worker for each in reduced.values() for worker in each]
        took = [worker["seconds"] for worker in workers if worker["state"] == "ok"]
        summary: AllReduce = {
            "ok": len(took) == len(workers),
            "workers": len(workers),
            "seconds": max(took, default=None),
        }
        return {
            "ok": not errors.lines(),
            "controller": controller,
            "links": reports,
            "nodes": nodes,
            "all_reduce": summary if workers else None,
            "estimate": (estimate := self._estimate(reports)),
            "recommendation": self._recommend(estimate),
            "problems": problems,
        }

    def _needs(self, pair: Pair) -> set[str]:
        """The hosts and uplinks that a test of this pair loads. Hosts behind one address share one."""
        ends = Ends(self.surveys)
        view = ends.view(*pair)
        relay = view and view["relay"]
        legs = [(relay, end) for end in pair] if relay else [pair]
        seen = (ends.view(*way) for leg in legs for way in (leg, leg[::-1]))
        uplinks = {
            str(view["endpoint"]).rpartition(":")[0] for view in seen if view and view["path"] != "lan"
        }
        return {*pair, *filter(None, [relay]), *uplinks}

    def _links(self, rates: Mapping[Pair, float | None]) -> Iterator[LinkReport]:
        for pair, result in self.probed.items():
            for a, b in (pair, pair[::-1]):
                view = Ends(self.surveys).view(a, b)
                yield {
                    "from": a,
                    "to": b,
                    "ok": not result["failed"] and bool(rates.get((a, b), True)),
                    "path": view["path"] if view else "none",
                    "relay": view["relay"] if view else None,
                    "rtt_ms": result.get("rtt_ms"),
                    "mbit_s": rates.get((a, b)),
                    "mtu": view["mtu"] if view and view["path"] not in ("none", "ssh") else None,
                }

    def _check_relayed(self, reports: list[LinkReport], warnings: Problems) -> None:
        ends = Ends(self.surveys)
        relayed = {(link["from"], link["to"]): link["relay"] for link in reports if link["relay"]}
        cuts = Counter(host for host, _ in relayed)
        for a, b in (pair for pair in self.probed if pair in relayed):
            # The host with more relayed pairs is the likelier cause, so the remedy is for that one.
            name, peer = (b, a) if cuts[a] > cuts[b] else (a, b)
            warnings.add(
                (a, b),
                f"no direct path, so {relayed[a, b]} relays their traffic and can read it. "
                f"{ends.remedy(name, peer)}",
            )

    def _check_mtus(self, warnings: Problems) -> None:
        ends, narrow = Ends(self.surveys), {}
        for pair in self.probed:
            uplinks = [ends.member(host, seen_by=pair[0])["uplink_mtu"] or 0 for host in pair]
            # A path counts as narrow only below 1500 bytes, as jumbo frames rarely cross networks.
            expected = (
                min(min(*uplinks, 1500) - WIREGUARD_OVERHEAD, self.fleet.settings.mesh_mtu or 1500)
                - MTU_SLACK
            )
            for view in filter(None, (ends.view(*pair), ends.view(*pair[::-1]))):
                if not view["relay"] and view["path_mtu"] and view["path_mtu"] < expected:
                    narrow[pair] = view["path_mtu"]
        for hosts, group in _by_common_host(list(narrow), list(self.probed)):
            warnings.add(
                hosts,
                f"an MTU black hole or a narrow link lies on {_paths(hosts)}: only "
                f"{min(narrow[pair] for pair in group)} bytes fit in the tunnel. "
                "mesh_mtu=auto keeps to that. "
                "To use more, raise the MTU of the routers and VPNs on the way.",
            )

    def _node(self, name: str, survey: Survey, warnings: Problems) -> NodeReport:
        status, node, engine = survey["supervisor"], survey["node"], survey["engine"]
        shm_bytes = status.get("shm_bytes") if status else None
        if shm_bytes is not None and shm_bytes < LEAST_SHM_BYTES and self.fleet.hosts[name].trains:
            remedy = "Rent a pod with more." if survey["pod"] else "Raise node_shm_size."
            warnings.add(name, f"only {shm_bytes >> 20} MiB of shared memory is free. {remedy}")
        ahead = [
            result["clock_ahead_s"] * (1 if pair[1] == name else -1)
            for pair, result in self.probed.items()
            if name in pair and not result["failed"]
        ]
        return {
            "host": name,
            "wireguard": status["tunnel"]["implementation"] if status else None,
            "torch": node["torch"] if node else None,
            "nccl": node["nccl"] if node else None,
            "gpus": node["visible_gpus"] if node else None,
            "shm_free_bytes": shm_bytes,
            "disk_free_bytes": survey["data_dir"]["free_bytes"],
            "clock_ahead_s": round(median(ahead), 3) if ahead else None,
            "system": survey["system"],
            "engine": {"kind": engine["kind"], "version": engine["version"], "settings": engine["settings"]},
            "gpu_models": [
                {"name": gpu["name"], "driver": gpu["driver"], "capability": gpu["capability"]}
                for gpu in survey["gpus"]
            ],
            "image": node["image"] if node else None,
            "python": node.get("python") if node else None,
            "cuda": node.get("cuda") if node else None,
            "architectures": node.get("architectures", []) if node else [],
            "supervisor": status["version"] if status else None,
        }

    def _recommend(self, estimate: Estimate | None) -> Recommendation | None:
        if pods.among(self.surveys) and len(self.fleet.trainers) > 1:
            return recommendation.for_pods()
        return estimate and recommendation.for_links(estimate, self._has_equal_gpus())

    def _has_equal_gpus(self) -> bool:
        trainers = (host for host in self.fleet.trainers if host.name in self.surveys)
        return len({placement.kind(host, self.surveys[host.name]) for host in trainers}) <= 1

    def _estimate(self, reports: list[LinkReport]) -> Estimate | None:
        """A ring all-reduce sends an nth of the gradients 2(n-1) times, at the slowest link's pace."""
        names, by_pair = (
            [host.name for host in self.fleet.trainers],
            {(r["from"], r["to"]): r for r in reports},
        )
        ring = [by_pair.get(pair) for pair in zip(names, names[1:] + names[:1], strict=True)]
        paces = [(link["mbit_s"], link["rtt_ms"] or 0, link) for link in ring if link and link["mbit_s"]]
        if len(paces) < len(names):
            return None
        parameters = self.fleet.settings.doctor_parameters
        megabits = parameters * BYTES_A_PARAMETER * 8 / 1e6 / len(names)
        step, slowest = max(
            ((megabits / rate + rtt / 2000, link) for rate, rtt, link in paces), key=lambda s: s[0]
        )
        return {
            "parameters": parameters,
            "seconds": round(2 * (len(names) - 1) * step, 3),
            "slowest": [slowest["from"], slowest["to"]],
        }


def _check_rates(rates: Mapping[Pair, float | None], errors: Problems, warnings: Problems) -> None:
    for (a, b), rate in rates.items():
        if not rate:
            errors.add(a, f"a transfer to {b} stalled. Run the doctor again, and look for packet loss.")
    working = {pair: rate for pair, rate in rates.items() if rate}
    # The median would hide a slow uplink, which among three hosts is part of most links.
    usual = sorted(working.values())[len(working) * 3 // 4] if working else 0
    slow = {pair: rate for pair, rate in working.items() if rate < SLOW_SHARE * usual}
    for hosts, group in _by_common_host(list(slow), list(working)):
        warnings.add(
            hosts,
            f"slow on {_paths(hosts)}, with {min(slow[pair] for pair in group):g} Mbit/s where others "
            f"have {usual:g}. DDP keeps the slowest link's pace: look for a rate limit or other traffic.",
        )


def _check_collective(reduced: Mapping[str, list[WorkerResult]], deadline: int, errors: Problems) -> None:
    """A failed worker makes the others time out, so timeouts are reported only if no worker has failed."""
    bad = [
        (name, worker) for name, workers in reduced.items() for worker in workers if worker["state"] != "ok"
    ]
    for name, worker in [(name, worker) for name, worker in bad if worker["state"] == "failed"] or bad:
        what = "failed" if worker["state"] == "failed" else f"did not finish in {deadline} s"
        errors.add(name, f"the all-reduce {what}. Its last words:\n{worker['output']}")


def _by_common_host(affected: list[Pair], tested: list[Pair]) -> Iterator[tuple[list[str], list[Pair]]]:
    """Put a fault down to a host if it shows with each of its several peers, and else to the pair."""

    def peers(host: str, among: list[Pair]) -> set[str]:
        return {end for pair in among if host in pair for end in pair} - {host}

    left = affected
    for host, _ in Counter(end for pair in affected for end in pair).most_common():
        if len(peers(host, left)) > 1 and peers(host, affected) == peers(host, tested):
            yield [host], [pair for pair in left if host in pair]
            left = [pair for pair in left if host not in pair]
    for ends in dict.fromkeys(map(frozenset, left)):
        group = [pair for pair in left if set(pair) == ends]
        yield list(group[0]), group


def _paths(hosts: list[str]) -> str:
    return "the path between them" if len(hosts) > 1 else "all its paths"
