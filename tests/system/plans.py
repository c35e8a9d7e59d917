"""What the real planner makes of an inventory. Only the hosts' surveys are stand-ins."""

from dataclasses import dataclass
from subprocess import check_output

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter.variables import settings_from
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import fleet, launch, members, ranks
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems

from .namespaces import UPLINK_ADDRESSES, UPLINK_MTU


@dataclass(frozen=True)
class Key:
    private: str
    public: str

    @classmethod
    def generate(cls):
        private = check_output(["wg", "genkey"], text=True)
        return cls(private, check_output(["wg", "pubkey"], input=private, text=True).strip())


class Plan:
    def __init__(self, inventory):
        """`inventory` maps each trainer, in order, to its variables."""
        hosts = {
            name: fleet.Host(name, trains=True, settings=settings_from(variables, pytest.fail))
            for name, variables in inventory.items()
        }
        self.fleet = fleet.Fleet(hosts)
        self.keys = {name: Key.generate() for name in hosts}
        self.table = None
        self.table = self.next_table()
        origin = launch.Origin(
            code="stand-in", started_by="pytest", folder="here:/", commit=None, token="test"
        )
        self.launch = launch.plan_launch(self.fleet, self._stand_in_surveys({}), [], origin)

    @classmethod
    def of_linked_nodes(cls, hosts="ab", **variables):
        """For the nodes of namespaces.linked_nodes()."""
        ends = zip(hosts, UPLINK_ADDRESSES[: len(hosts)], strict=True)
        return cls({name: {"mesh_endpoint": address, **variables} for name, address in ends})

    @property
    def hostnames(self):
        return [self.table["members"][name]["hostname"] for name in self.fleet.hosts]

    def next_table(self, next_keys=None):
        problems = Problems()
        fleet.check(self.fleet, problems)
        surveys = self._stand_in_surveys(next_keys or {})
        table = members.plan_table(self.fleet, surveys, changing=self.fleet.hosts, problems=problems)
        problems.raise_any()
        return table

    def torchrun_arguments(self, name):
        return world.torchrun_arguments(self.launch, self.launch["nodes"], name, attempt=1)

    def environment(self, name):
        return ranks.environment(self.fleet.hosts[name])

    def _stand_in_surveys(self, next_keys):
        return {
            name: {
                "public_key": self.keys[name].public,
                "next_public_key": next_keys[name].public if name in next_keys else None,
                "uplink_mtu": UPLINK_MTU,
                "local_addresses": [],
                "pod": None,
                "ssh_keys": [],
                "membership": self.table and {"host": name, "table": self.table},
                "node": {"gpus": int(host.uses_gpus), "recipe": "stand-in", "image": "stand-in"},
                "job": None,
                "queue": [],
                "runs": [],
                "own_names": [],
                "elsewhere": None,
            }
            for name, host in self.fleet.hosts.items()
        }
