"""The reasons for the planner's rendezvous arguments, shown on torch's own code."""

import json
import re
import sys
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.ranks import STORE_PORTS
from wiretrain_node.mesh import names

from ..fleet.harness import wait_for
from .namespaces import Node
from .plans import Plan
from .rig import rig_for

MEET = Path(__file__).parent / "programs" / "meet.py"
ADD_UP = Path(__file__).parent / "programs" / "add_up.py"
# Not in alphabetical order, which must play no part.
HOSTS = ["kiwi", "fig", "lime", "apple", "pear", "date", "plum", "cherry", "yuzu", "grape", "melon", "berry"]
SHUFFLED = [7, 200, 12, 3, 101, 9, 30, 1, 25, 110, 2, 11]
PATIENT, IMPATIENT = 120, 2  # Seconds. The short one is only for waits that cannot succeed.


def twelve_nodes(pins=None):
    inventory = {name: {"mesh_endpoint": f"{name}.example", "node_gpus": 0} for name in HOSTS}
    for name, last in zip(HOSTS, pins or [], strict=False):
        inventory[name]["mesh_address"] = f"10.100.10.{last}"
    return Plan(inventory)


def addresses_of(plan):
    return [plan.table["members"][name]["address"] for name in HOSTS]


def without(flag, arguments):
    kept = [argument for argument in arguments if not argument.startswith(f"{flag}=")]
    assert len(kept) == len(arguments) - 1
    return kept


def meet(plan, arguments, folder):
    """What each host learns at the rendezvous, in inventory order."""
    given, learnt = folder / "arguments.json", folder / "worlds.json"
    given.write_text(json.dumps(arguments))
    with Node(plan.hostnames[0]) as node:
        for address in addresses_of(plan):
            node.run("ip", "address", "add", address, "dev", "lo")
        names.publish(plan.table, plan.launch["nodes"], Path(node.hosts_file))
        node.run(sys.executable, MEET, given, learnt)
    worlds = json.loads(learnt.read_text())
    return [worlds[name] for name in HOSTS]


@pytest.mark.parametrize("pins", [None, SHUFFLED], ids=["allocated", "pinned"])
def test_node_ranks_equal_inventory_order(pins, tmp_path):
    plan = twelve_nodes(pins)
    assert addresses_of(plan) == [f"10.100.10.{last}" for last in pins or range(1, 13)]

    worlds = meet(plan, {name: plan.torchrun_arguments(name) for name in HOSTS}, tmp_path)

    assert worlds == [{"rank": rank, "size": 12, "master": addresses_of(plan)[0]} for rank in range(12)]


def test_plain_addresses_are_ranked_as_text_whatever_node_rank_says(tmp_path):
    plan = twelve_nodes()
    arguments = {
        name: [
            *without("--local_addr", plan.torchrun_arguments(name)),
            f"--local_addr={address}",
            f"--node_rank={rank}",
        ]
        for rank, (name, address) in enumerate(zip(HOSTS, addresses_of(plan), strict=True))
    }

    worlds = meet(plan, arguments, tmp_path)

    assert [world["rank"] for world in worlds] == [0, 4, 5, 6, 7, 8, 9, 10, 11, 1, 2, 3]


@pytest.fixture
def rig(tmp_path):
    """No names are published, so each node's host name leads to its eth0, and its peer does not know it."""
    with rig_for(Plan.of_linked_nodes(node_gpus=0), tmp_path) as rig:
        yield rig


def test_the_planned_arguments_do_not_depend_on_host_names(rig):
    processes = [rig.torchrun(name, [ADD_UP, PATIENT]) for name in rig.nodes]

    for rank, process in enumerate(processes):
        assert process.wait() == 0, process.output
        assert f"rank {rank} counted 2 workers" in process.output


def test_without_is_host_nobody_hosts_the_store(rig):
    def arguments(name):
        planned = "\n".join(rig.plan.torchrun_arguments(name))
        changed, count = re.subn(r"is_host=\d,read_timeout=\d+", f"read_timeout={IMPATIENT}", planned)
        assert count == 1
        return changed.splitlines()

    processes = [rig.torchrun(name, [ADD_UP, PATIENT], arguments=arguments(name)) for name in rig.nodes]

    # Even the leader, whose own address this is, waits for someone else to listen on it.
    for process in processes:
        assert process.wait() != 0
        assert "RendezvousConnectionError" in process.output
        assert re.search(
            rf"timed out .* connect to \(10\.100\.10\.1, {STORE_PORTS['c10d']}\)", process.output
        )


def test_without_local_addr_workers_are_sent_to_a_name_that_they_cannot_resolve(rig):
    def start(name, seconds):
        arguments = without("--local_addr", rig.plan.torchrun_arguments(name))
        return rig.torchrun(name, [ADD_UP, seconds], arguments=arguments)

    start("a", PATIENT)  # It outlasts its peer, whose failure thus cannot come from a store that has gone.
    peer = start("b", IMPATIENT)

    assert peer.wait() != 0
    leader = rig.nodes["a"].hostname
    assert re.search(rf"addresses of \({leader}, \d+\) cannot be retrieved", peer.output)
    assert re.search(rf"DistNetworkError: .* connect to \({leader}, \d+\)", peer.output)


def test_the_file_store_on_a_shared_folder(tmp_path):
    shared = {
        "job_rdzv_conf": {"store_type": "file", "last_call_timeout": 5},
        "job_rdzv_endpoint": f"{tmp_path}/store",
    }
    with rig_for(Plan.of_linked_nodes(node_gpus=0, **shared), tmp_path) as rig:
        processes = [rig.torchrun(name, [ADD_UP, PATIENT]) for name in rig.nodes]
        wait_for(lambda: list(tmp_path.glob("store.*")), "the store's file")
        for rank, process in enumerate(processes):
            assert process.wait() == 0, process.output
            assert f"rank {rank} counted 2 workers" in process.output
