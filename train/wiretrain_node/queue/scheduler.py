"""Starts the queued launches that this node keeps. It does no I/O of its own.

It claims their hosts, and writes down its choice before it acts on it. The choice is undone only if the
chosen leader declines, so a launch never starts twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import runs, world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.allocation import allocate
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.holdings import Holding
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Launch
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import (
    HOLDING,
    Empty,
    JobName,
    Standing,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.queue_entries import (
    BEGIN,
    CLAIM,
    Begin,
    Claim,
    Claims,
    Kept,
    Offers,
    QueueEntry,
    Tenant,
    id_of,
)

from .holder import PATIENCE_SECONDS, Surroundings

PREDECESSOR = "waiting for an earlier launch that it may continue"


class Scheduler:
    def __init__(self, node: Surroundings) -> None:
        self.standings: dict[str, Standing] = {}
        self._node = node
        self._seen_at: dict[str, float] = {}
        self._possible_at: dict[str, float] = {}  # When enough of its hosts last answered.
        self._owed: dict[str, list[str]] = {}  # Once its leader has begun: the hosts that have not.

    def kept(self, _: Empty) -> Kept:
        return Kept(launches={id_of(t): self._owed.get(id_of(t), t["wish"]["hosts"]) for t in self._own()})

    def step(self) -> None:
        own, now = self._own(), self._node.now()
        claims, addresses, standings = {}, {}, {}
        for entry in own:
            launch = id_of(entry)
            self._seen_at.setdefault(launch, now)
            if entry["chosen"] is None:
                blocks = now - self._possible_at.setdefault(launch, now) < PATIENCE_SECONDS
                claims[launch] = Claim(round=entry["round"], blocks=blocks)
                addresses.update(_addresses(entry["order"]["launch"], entry["wish"]["hosts"]))
        offers = self._node.ask(addresses, CLAIM, Claims(claims=claims))
        ahead: list[Launch] = []
        for entry in own:
            launch = id_of(entry)
            detail = "starting" if entry["chosen"] else self._choose(entry, offers, ahead)
            if entry["chosen"]:
                detail = self._start(entry, entry["chosen"])
            ahead += [entry["order"]["launch"]] if entry["chosen"] or claims[launch]["blocks"] else []
            standings[launch] = Standing(detail=detail, blocks=launch in claims and claims[launch]["blocks"])
        self.standings = standings

    def _own(self) -> list[QueueEntry]:
        return [each for each in self._node.entries() if each["order"]["launch"]["leader"] == self._node.host]

    def _choose(self, entry: QueueEntry, offers: Mapping[str, Offers], ahead: list[Launch]) -> str:
        """Return what it waits for. `ahead` are this scheduler's earlier launches."""
        launch, resources, now = entry["order"]["launch"], entry["wish"], self._node.now()
        present = [
            host for host in resources["hosts"] if host in offers and launch["id"] in offers[host]["holds"]
        ]
        missing = [host for host in resources["hosts"] if host not in present]
        is_new = now - self._seen_at[launch["id"]] < PATIENCE_SECONDS  # The controller may be handing it out.
        trainers = sum(bool(launch["nodes"][host]["procs"]) for host in present)
        if (
            not resources["count"]
            and not is_new
            and trainers >= (launch["min_nodes"] or len(resources["hosts"]))
        ):
            resources = {**resources, "hosts": present}
        if len(present) < (resources["count"] or len(resources["hosts"])):
            return f"waiting for {listed(missing)}, which does not answer or has lost the launch"
        self._possible_at[launch["id"]] = now
        if _may_continue(launch, [*ahead, *_tenants(offers)]):
            return PREDECESSOR
        free = {host for host in present if offers[host]["promised"] == launch["id"]}
        if (hosts := allocate(resources, free)) is None or (missing and is_new):
            return f"waiting for {listed(host for host in resources['hosts'] if host not in free)}"
        members = self._node.members()
        tenants = _tenants(self._node.ask(members, CLAIM, Claims(claims={})))
        held = self._node.ask(members, HOLDING, JobName(job=launch["name"]))
        if silent := [host for host in present if host not in held]:  # It may hold the run to continue.
            return f"waiting for {listed(silent)}"
        holdings = {host: each["runs"] for host, each in held.items()}
        if count := resources["count"]:
            homes = runs.homes(launch, runs.continued(launch, runs.merged(holdings)), present, count)
            if (hosts := allocate(resources, free.intersection(homes))) is None:
                return f"waiting for {listed(homes)}, which has the files of its run"
        chosen = settle(launch, hosts, holdings, members)
        if _may_continue(launch, tenants) or any(each["run"] == chosen["run"] for each in tenants):
            return PREDECESSOR
        if self._node.update({**entry, "chosen": chosen}):
            entry["chosen"] = chosen
        return "starting"

    def _start(self, entry: QueueEntry, launch: Launch) -> str:
        leader, request = launch["leader"], Begin(launch=launch, round=entry["round"])
        answer = self._node.ask(_addresses(launch, [leader]), BEGIN, request).get(leader)
        if answer is None:
            return f"waiting for {leader}, which may have started it"
        if not answer["began"]:
            self._node.update({**entry, "chosen": None, "round": entry["round"] + 1})
            return f"waiting for {leader}"
        owed = [] if answer["ended"] else [host for host in launch["nodes"] if host != leader]
        answers = self._node.ask(_addresses(launch, owed), BEGIN, request)
        self._owed[launch["id"]] = owed = [h for h in owed if h not in answers or not answers[h]["began"]]
        if not owed:
            self._node.delete(launch["id"])
        return "starting"


def settle(
    queued: Launch, hosts: list[str], holdings: Mapping[str, Sequence[Holding]], members: Mapping[str, str]
) -> Launch:
    """The launch on these hosts, and in its run. Others of its name may have run since it was queued."""
    run = runs.continued(queued, runs.merged(holdings))
    launch = runs.placed_in(queued, run)
    launch["nodes"] = world.seat(queued["nodes"], hosts)
    launch["leader"] = queued["leader"] if queued["leader"] in hosts else hosts[0]
    source = launch.pop("checkpoint_from", None)
    if holder := runs.best_holder(launch, run):
        source = runs.source_on(holder, launch, members)
    elif source and source["address"]:  # Only job_resume_from still holds.
        source = None
    if source:
        launch["checkpoint_from"] = source
    return launch


def _tenants(offers: Mapping[str, Offers]) -> list[Tenant]:
    return [offer["tenant"] for offer in offers.values() if offer["tenant"]]


def _may_continue(launch: Launch, others: Iterable[Launch | Tenant]) -> bool:
    """The launches of one run take turns. All others may run side by side, as those of a sweep do."""
    resume = launch.get("resume", "always")
    return resume != "never" and any(
        other["name"] == launch["name"] and (resume == "always" or other["identity"] == launch["identity"])
        for other in others
    )


def _addresses(launch: Launch, hosts: Collection[str]) -> dict[str, str]:
    return {host: launch["nodes"][host]["address"] for host in hosts}
