"""Random histories of a fleet: edits, outages and interrupted runs, with the planner deciding each table."""

from dataclasses import dataclass
from functools import cache
from itertools import count
from random import Random

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import peers_of
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import links
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.fleet import Fleet

from . import factories

HISTORIES = 100
EVENTS = 40


@dataclass(eq=False)
class Machine:
    key: str | None = None
    next_key: str | None = None
    membership: dict | None = None

    @property
    def table(self):
        return self.membership and self.membership["table"]

    @property
    def address(self):
        return self.table and self.table["members"][self.membership["host"]]["address"]


def keys_in(table):
    return [key for m in table["members"].values() for key in (m["public_key"], m["next_public_key"]) if key]


@cache
def host(name, removed):
    return factories.fleet([name], mesh_remove=list(removed)).hosts[name]


class World:
    """With `outages`, runs may miss hosts, die or overlap, so that the hosts' tables can fork."""

    def __init__(self, seed, *, outages):
        self.random, self.outages, self.serial = Random(seed), outages, count()
        self.inventory = {f"h{next(self.serial)}": Machine() for _ in range(3)}
        self.to_remove = ()
        self.all_names, self.free_names = set(), []
        self.delayed = []  # Writes that a second controller has planned and not yet made.
        self.run(self.inventory, self.inventory, self.inventory)

    def some(self, names, share=0.6):
        return [name for name in names if self.random.random() < share]

    def one(self):
        return self.random.choice(list(self.inventory))

    def new_key(self):
        return factories.key(next(self.serial))

    def fleet(self):
        return Fleet({name: host(name, self.to_remove) for name in self.inventory})

    def surveys(self, reachable):
        return {
            name: factories.survey(
                name, public_key=m.key, next_public_key=m.next_key, membership=m.membership
            )
            for name, m in self.inventory.items()
            if name in reachable
        }

    def plan(self, reachable, limit):
        self.all_names |= self.inventory.keys()
        for name in limit:
            self.inventory[name].key = self.inventory[name].key or self.new_key()
        try:
            table = factories.table(self.fleet(), self.surveys(reachable), changing=limit)
        except WiretrainError as refusal:
            # A run that reached no member has founded a second mesh, and names that have left the inventory
            # make it look like someone else's. The operator follows the advice.
            if not self.outages or "name them in mesh_remove" not in str(refusal):
                raise
            self.to_remove = tuple(sorted(self.all_names - self.inventory.keys()))
            self.run(self.inventory, self.inventory, self.inventory)
            self.forget_mesh_remove()
            return self.plan(reachable, limit)
        self.check(table, {name: self.inventory[name] for name in reachable})
        return table

    def check(self, table, read):
        members = table["members"]
        for field in ("address", "hostname"):
            assert len({member[field] for member in members.values()}) == len(members)
        assert len(set(keys_in(table))) == len(keys_in(table))
        assert not table["revoked"].keys() & set(keys_in(table))
        strangers = set(keys_in(table)) - set(keys_in({"members": {n: members[n] for n in self.inventory}}))
        in_use = [machine.address for machine in read.values()]
        for name, machine in read.items():
            if machine.key:
                assert members[name]["public_key"] == machine.key
            if machine.table:
                assert machine.table["revoked"].keys() <= table["revoked"].keys()
                assert machine.table == table or machine.table["revision"] < table["revision"]
                # Runs that could not see each other may have given out one address twice.
                if in_use.count(machine.address) == 1:
                    assert members[name]["address"] == machine.address
                for removed in machine.table["members"].keys() & set(self.to_remove):
                    assert machine.table["members"][removed]["public_key"] not in strangers
                if not self.outages:
                    self.check_nobody_moves(machine.table, table)

    def check_nobody_moves(self, old, new):
        addresses = {member["public_key"]: member["address"] for member in new["members"].values()}
        for member in old["members"].values():
            if member["public_key"]:
                assert addresses.get(member["public_key"], member["address"]) == member["address"]

    def writes(self, table, names):
        machines = {name: self.inventory[name] for name in names}
        return [
            (m, m.table and m.table["revision"], {"host": n, "table": table}) for n, m in machines.items()
        ]

    def write(self, writes):
        """As the mesh module does, only over the revision that was read."""
        for machine, revision, membership in writes:
            if machine.table is None or machine.table["revision"] == revision:
                machine.membership = membership

    def run(self, reachable, limit, written):
        table = self.plan(reachable, limit)
        self.write(self.writes(table, written))
        return table

    def provision(self):
        reachable = self.some(self.inventory) if self.outages else list(self.inventory)
        limit = self.some(reachable, 0.8)
        writes = self.writes(self.plan(reachable, limit), limit)
        fate = self.random.choice(["ends", "is killed", "overlaps"]) if self.outages else "ends"
        made = writes if fate == "ends" else self.some(writes)
        self.write(made)
        if fate == "overlaps":
            self.delayed = [write for write in writes if write not in made]

    def second_controller(self):
        self.write(self.delayed)
        self.delayed = []

    def add(self):
        name = self.free_names.pop() if self.free_names else f"h{next(self.serial)}"
        self.to_remove = tuple(other for other in self.to_remove if other != name)
        entries = list(self.inventory.items())
        entries.insert(self.random.randint(0, len(entries)), (name, Machine()))
        self.inventory = dict(entries)

    def reinstall(self):
        name = self.one()
        if sum(bool(machine.table) for machine in self.inventory.values()) > 1:
            self.inventory[name] = Machine()

    def rename(self):
        old, new = self.one(), f"h{next(self.serial)}"
        self.inventory = {new if name == old else name: machine for name, machine in self.inventory.items()}
        if self.random.random() < 0.5 and not self.delayed:
            self.run(self.inventory, self.inventory, self.inventory)
            self.free_names.append(old)

    def leave(self):
        if len(self.inventory) > 2:
            name = self.one()
            del self.inventory[name]
            if self.random.random() < 0.7:
                self.to_remove = (name,)

    def forget_mesh_remove(self):
        self.to_remove = ()

    def stage_keys(self):
        if all(machine.table for machine in self.inventory.values()):
            for machine in self.inventory.values():
                machine.next_key = machine.next_key or self.new_key()
            self.run(self.inventory, (), self.some(self.inventory, 0.9))

    def switch_keys(self):
        """As a supervisor does, once every peer knows its next key."""
        for name in self.some(self.inventory):
            machine = self.inventory[name]
            if all(
                peer.table and machine.next_key in keys_in(peer.table) for peer in self.inventory.values()
            ):
                machine.key, machine.next_key = machine.next_key, None

    def live(self):
        events = [self.provision] * 6 + [self.add, self.second_controller, self.switch_keys] * 2
        events += [self.reinstall, self.rename, self.leave, self.forget_mesh_remove, self.stage_keys]
        for _ in range(EVENTS):
            self.random.choice(events)()


@pytest.mark.parametrize("seed", range(HISTORIES))
@pytest.mark.parametrize("outages", [False, True], ids=["limits", "outages"])
def test_any_history_is_safe_and_one_full_run_ends_it(outages, seed):
    world = World(seed, outages=outages)
    world.live()
    names = list(world.inventory)

    table = world.run(names, names, names)

    assert not list(links.pending(names, {name: world.inventory[name].table for name in names}))
    keys = {machine.key for machine in world.inventory.values()}
    for name, machine in world.inventory.items():
        peers = {peer["public_key"] for peer in peers_of({"host": name, "table": machine.table}).values()}
        assert keys - peers == {machine.key}
    assert world.run(names, names, names) == table
    assert world.run(names[:1], names[:1], names[:1]) == table
