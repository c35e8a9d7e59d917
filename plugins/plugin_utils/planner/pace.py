"""Where a job's time goes, and what would help."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import mean, median

from ...module_utils.contract.activity import Pace, waiting_share
from ...module_utils.contract.published import JobPace

FEWEST_SECONDS = 5
NOTABLE_SHARE = 0.25
# A host is a straggler if its share of computing time exceeds the others' by this ratio and this margin.
STRAGGLER_RATIO, STRAGGLER_MARGIN = 1.3, 0.15


def explain(name: str, hosts: Mapping[str, Pace]) -> JobPace | None:
    """Split the time into computing and waiting. `hosts` has the pace of each host's slowest worker.

    The slowest host waits only for the network. Any longer wait on another host is time lost to that host.
    """
    if not hosts or min(pace["seconds"] for pace in hosts.values()) < FEWEST_SECONDS:
        return None
    waits = {host: waiting_share(pace) for host, pace in hosts.items()}
    slowest = min(waits, key=waits.__getitem__)
    link, waiting = waits[slowest], mean(waits.values())
    usual = 1 - median([wait for host, wait in waits.items() if host != slowest] or [link])
    straggles = 1 - link >= max(STRAGGLER_RATIO * usual, usual + STRAGGLER_MARGIN)
    advice = _for_link(hosts[slowest]) if link >= NOTABLE_SHARE and len(hosts) > 1 else None
    if straggles and (advice is None or waiting - link > link):
        advice = "Leave it out with job_hosts, or let each host keep its own pace with job_islands=true."
    speed = median(pace["steps_per_second"] for pace in hosts.values())
    description = (
        f"{speed:.3g} steps a second. Of the time, {1 - waiting:.0%} is computing, {link:.0%} waiting for "
        f"the link and {waiting - link:.0%} waiting for a peer."
    )
    return JobPace(
        name=name,
        steps_per_second=speed,
        computing=1 - waiting,
        link=link,
        peer=waiting - link,
        straggler=slowest if straggles else None,
        advice=advice,
        description=" ".join(
            filter(None, [description, f"{slowest} holds the others back." * straggles, advice])
        ),
    )


def _for_link(pace: Pace) -> str:
    if pace["in_collectives"] > pace["waited"]:
        return "Most of the wait is in the script's own collectives. Log or evaluate less often."
    if pace["diloco"]:
        return "A higher job_diloco_every or a lower job_diloco_bits would send less."
    return "job_compression=diloco would send far less."
