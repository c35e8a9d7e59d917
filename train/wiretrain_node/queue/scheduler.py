"""Starts the queued launches that this node keeps. It does no I/O of its own.

It claims their hosts, and writes down its choice before it acts on it. The choice is undone only if the
chosen leader declines, so a launch never starts twice.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.allocation import allocate
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.holdings import Holding
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import CheckpointSource, Launch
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
    id_of,
)

from .holder import PATIENCE_SECONDS, Surroundings

NAMESAKE = "waiting for an earlier launch of its name"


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
        names: set[str] = set()  # Launches of one name share a checkpoint, so they take turns.
        for entry in own:
            launch, name = id_of(entry), entry["order"]["launch"]["name"]
            detail = "starting" if entry["chosen"] else self._choose(entry, offers, is_behind=name in names)
            if entry["chosen"]:
                detail = self._start(entry, entry["chosen"])
                names.add(name)
            standings[launch] = Standing(detail=detail, blocks=launch in claims and claims[launch]["blocks"])
        self.standings = standings

    def _own(self) -> list[QueueEntry]:
        return [each for each in self._node.entries() if each["order"]["launch"]["leader"] == self._node.host]

    def _choose(self, entry: QueueEntry, offers: Mapping[str, Offers], *, is_behind: bool) -> str:
        """Return what it waits for."""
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
        if is_behind or _runs(launch, offers):
            return NAMESAKE
        free = {host for host in present if offers[host]["promised"] == launch["id"]}
        if (hosts := allocate(resources, free)) is None or (missing and is_new):
            return f"waiting for {listed(host for host in resources['hosts'] if host not in free)}"
        if _runs(launch, self._node.ask(self._node.members(), CLAIM, Claims(claims={}))):
            return NAMESAKE
        holdings = self._node.ask(self._node.members(), HOLDING, JobName(job=launch["name"]))
        chosen = settle(launch, hosts, holdings, self._node.members())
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
    queued: Launch, hosts: list[str], holdings: Mapping[str, Holding], members: Mapping[str, str]
) -> Launch:
    """The launch on these hosts. Others of its name may have run since it was queued."""
    launch = queued.copy()
    launch["nodes"] = world.seat(queued["nodes"], hosts)
    launch["leader"] = queued["leader"] if queued["leader"] in hosts else hosts[0]
    saved = {host: each["checkpoint"] for host, each in holdings.items() if each["checkpoint"]}
    numbers = [each["launch"]["number"] for each in holdings.values() if each["launch"]]
    last = max([*numbers, *(checkpoint["id"][0] for checkpoint in saved.values())], default=0)
    launch["number"] = max(queued["number"], last + 1)  # Snapshots are ordered by it.
    launch["follows_success"] = False  # Not known, so what is unfinished is doubted.
    trainers = world.trainers(launch["nodes"])
    usable = [host for host in saved if saved[host]["folder"] == launch["checkpoint_dir"]]
    if best := max(usable, key=lambda host: (saved[host]["id"], host in trainers), default=None):
        launch.pop("checkpoint_from", None)
        if best not in trainers:
            launch["checkpoint_from"] = CheckpointSource(host=best, address=members[best])
    return launch


def _runs(launch: Launch, offers: Mapping[str, Offers]) -> bool:
    return any(offer["runs"] == launch["name"] for offer in offers.values())


def _addresses(launch: Launch, hosts: Collection[str]) -> dict[str, str]:
    return {host: launch["nodes"][host]["address"] for host in hosts}
