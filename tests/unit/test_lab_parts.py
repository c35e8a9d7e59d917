"""The parts of the lab that need no Docker engine."""

import os
import shlex
import subprocess
import sys
from ipaddress import IPv4Network

import pytest
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from click.testing import CliRunner

from wiretrain_lab import LabError, Link, Site, cache, cli, commands, network
from wiretrain_lab.credentials import Credentials
from wiretrain_lab.inventory import render_inventory


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ([], "10.213.0.0/24"),
        (["10.213.0.0/24", "10.213.1.7/32"], "10.213.2.0/24"),
        (["10.0.0.0/8"], "198.18.0.0/24"),
        (["0.0.0.0/1", "128.0.0.0/1"], "10.213.0.0/24"),
    ],
)
def test_a_subnet_avoids_this_machines_routes(routes, expected):
    assert network.free_subnet(map(IPv4Network, routes)) == IPv4Network(expected)


def test_no_free_subnet_is_an_error():
    with pytest.raises(LabError, match="no subnet"):
        network.free_subnet(network.POOLS)


@pytest.mark.parametrize("reserved", ["10.100.0.0/16", "172.16.0.0/12", "192.168.0.0/16"])
def test_the_pools_avoid_meshes_and_nested_engines(reserved):
    assert not any(pool.overlaps(IPv4Network(reserved)) for pool in network.POOLS)


def test_ansible_and_ssh_read_an_inventory_in_an_awkward_folder(tmp_path):
    credentials = Credentials(tmp_path / "Ann's lab #1")
    inventory = tmp_path / "inventory"
    inventory.write_text(render_inventory({"node1": "10.213.0.101"}, credentials, "image:1"))

    groups = InventoryManager(DataLoader(), [str(inventory)]).groups
    assert [host.vars["ansible_host"] for host in groups["gpus"].hosts] == ["10.213.0.101"]
    variables = groups["all"].vars
    assert variables["ansible_ssh_private_key_file"] == str(credentials.private_key)
    assert (variables["node_gpus"], variables["node_image"]) == (0, "image:1")

    # -G prints the settings and connects to nothing.
    ssh = ["ssh", "-G", "-F", "none", *shlex.split(variables["ansible_ssh_common_args"]), "node1"]
    settings = subprocess.check_output(ssh, text=True).splitlines()
    assert "stricthostkeychecking true" in settings
    assert f"userknownhostsfile {credentials.known_hosts}" in settings


def test_a_new_host_key_replaces_only_that_hosts(tmp_path):
    credentials = Credentials(tmp_path)
    credentials.trust(["node1"], "ssh-ed25519 OLD root@node1")
    credentials.trust(["node10"], "ssh-ed25519 OTHER root@node10")
    credentials.trust(["node1"], "ssh-ed25519 NEW root@node1")
    assert credentials.known_hosts.read_text() == "node1 ssh-ed25519 NEW\nnode10 ssh-ed25519 OTHER\n"


def test_a_product_is_built_once():
    cache.cached("product", lambda path: path.write_text("first"))
    assert cache.cached("product", lambda path: path.write_text("second")).read_text() == "first"


def test_a_failed_build_is_not_cached():
    def fail_halfway(path):
        path.write_text("half")
        raise LabError("disk full")

    with pytest.raises(LabError):
        cache.cached("product", fail_halfway)
    assert cache.cached("product", lambda path: path.write_text("whole")).read_text() == "whole"


def test_a_failed_command_quotes_its_output():
    with pytest.raises(LabError, match="status 3:\nthe reason"):
        commands.run(["sh", "-c", "echo the reason >&2; exit 3"])


def test_a_slow_command_meets_its_deadline():
    with pytest.raises(LabError, match=r"did not finish within 0\.05 s"):
        commands.run(["sleep", "10"], timeout=0.05)


def test_without_root_or_sudo_the_error_says_what_for(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LabError, match="needs root to build its images"):
        commands.as_root("build its images")


def test_the_command_refuses_other_systems(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    result = CliRunner().invoke(cli.lab, ["up"])
    assert result.exit_code == 1
    assert "The lab needs Linux" in result.output


@pytest.mark.parametrize(
    ("describe", "complaint"),
    [
        (lambda: Link(mtu=9001), "from 576 to 9000"),
        (lambda: Link(mbit=0), "rate above zero"),
        (lambda: Link(delay_ms=-1), "delay of zero or more"),
        (lambda: Site("node1", nat="cone"), "preserving or random"),
        (lambda: Site("node1", ssh="direct"), "jump or forwarded"),
        (lambda: Site("node1", subnet="192.168.1.1/24"), "needs an IPv4 subnet"),
        (lambda: Site("node1", subnet="192.168.1.0/29"), "too small"),
        (lambda: Site("node1", forward={51999: ("node2", 51820)}), "not one of its hosts"),
    ],
)
def test_an_impossible_network_is_refused(describe, complaint):
    with pytest.raises(LabError, match=complaint):
        describe()
