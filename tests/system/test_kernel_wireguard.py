"""The real supervisor on kernel WireGuard: this machine's if it has one, else a QEMU guest's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import write_atomically
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import (
    ROOT,
    supervisor_archive,
)
from wiretrain_node.mesh.probe import BULK_BYTES

from . import guest
from .namespaces import kernel_has_wireguard
from .plans import Key, Plan

SCENARIO = "tests.system.supervised_pair"
BOTH_ENDS = pytest.mark.parametrize(("host", "peer"), [("a", "b"), ("b", "a")])


@pytest.fixture(scope="module")
def plan():
    return Plan.of_linked_nodes(node_gpus=0)


@pytest.fixture(scope="module")
def next_keys(plan):
    return {name: Key.generate() for name in plan.keys}


@pytest.fixture(scope="module")
def seen(plan, next_keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    rotating = plan.next_table(next_keys)
    for name in plan.fleet.hosts:
        state, staged = StateDir(folder / "state" / name), StateDir(folder / "staged" / name)
        write_mesh(state, plan.table, name)
        write_atomically(state.key, plan.keys[name].private.encode())
        state.control.mkdir()
        state.runtime.mkdir()
        state.supervisor.write_bytes(supervisor_archive())
        write_mesh(staged, rotating, name)
        write_atomically(staged.key_files["wireguard"].next, next_keys[name].private.encode())
    if kernel_has_wireguard():
        return json.loads(run_here(folder))
    return json.loads(run_under_qemu(folder, tmp_path_factory.mktemp("guest")))


def write_mesh(state, table, name):
    state.mesh.mkdir(parents=True)
    state.members.write({"host": name, "table": table})


def run_here(folder):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "collections")}
    command = [sys.executable, "-m", SCENARIO, folder]
    return subprocess.check_output(command, cwd=ROOT, env=env, timeout=guest.SECONDS)


def run_under_qemu(folder, scratch):
    files = {
        "hosts": folder,
        "tests/system": Path(__file__).parent,
        "ansible_collections/wiretrain/fleet/plugins/module_utils": ROOT / "plugins" / "module_utils",
    }
    return guest.run_in_guest(["python3", "-m", SCENARIO, "hosts"], files, scratch)


def assert_carried_bulk(status, peer):
    assert status["tunnel"]["error"] is None
    assert status["links"][peer]["failed"] is None, status["links"]
    counters = status["tunnel"]["peers"][peer]
    assert min(counters["sent_bytes"], counters["received_bytes"]) > BULK_BYTES


@BOTH_ENDS
def test_the_supervisor_brings_up_kernel_wireguard_as_planned(seen, plan, host, peer):
    node = seen["started"][host]

    assert node["status"]["tunnel"]["implementation"] == "kernel"
    assert (node["kind"], node["mtu"]) == ("wireguard", plan.table["mtu"])
    assert node["public_key"] == plan.keys[host].public
    assert node["peer_keys"] == {f"{plan.table['members'][peer]['address']}/32": plan.keys[peer].public}


@BOTH_ENDS
def test_the_probe_carries_its_bulk_transfer(seen, host, peer):
    assert_carried_bulk(seen["started"][host]["status"], peer)


@BOTH_ENDS
def test_the_supervisors_switch_to_staged_keys_and_the_link_still_works(seen, plan, next_keys, host, peer):
    node = seen["rotated"][host]

    assert node["public_key"] == next_keys[host].public
    assert node["peer_keys"] == {f"{plan.table['members'][peer]['address']}/32": next_keys[peer].public}
    assert_carried_bulk(node["status"], peer)
