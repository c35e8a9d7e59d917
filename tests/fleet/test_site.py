"""A fleet's whole life, from bare hosts to a trained model and back. One host has the oldest Python."""

import base64
import json
import re
import subprocess

import pytest

from ..pythons import OLDEST_ON_HOSTS, python
from .checks import SHORT_GPT, assert_gpt_trained
from .harness import STATE

HOSTS = ["node1", "node2", "node3"]
PLACE = "/opt/oldest-python"
# Without pipelining, each call of node1's Python names its module.
NAMED = '--extra-vars={"ansible_pipelining": "{{ inventory_hostname != \'node1\' }}"}'


@pytest.fixture
def bare(fleet):
    for host in fleet.lab.hosts:
        host.reinstall()
        assert host.run("command -v wg", check=False).returncode
    host, program = fleet.lab.host("node1"), python(OLDEST_ON_HOSTS)
    parts = [f"bin/{program.name}", f"lib/python{OLDEST_ON_HOSTS}"]
    parts += [f"lib/{path.name}" for path in program.parents[1].glob("lib/libpython*.so*")]
    left_out = [f"--exclude={name}" for name in ("test", "site-packages", "__pycache__", "config-*")]
    packed = subprocess.check_output(["tar", "-cz", *left_out, "-C", program.parents[1], *parts])
    host.run(f"mkdir -p {PLACE} && base64 -d | tar -xz -C {PLACE}", input=base64.b64encode(packed).decode())
    # The wrapper notes each call, which shows that no other Python has stood in.
    wrapper = f'#!/bin/sh\nexport LD_LIBRARY_PATH={PLACE}/lib\necho "$*" >>{PLACE}/calls\n'
    host.put(f"{PLACE}/python", f'{wrapper}exec {PLACE}/bin/{program.name} "$@"\n')
    host.run(f"chmod +x {PLACE}/python; install -m 666 /dev/null {PLACE}/calls")
    assert host.run(f"{PLACE}/python -V").stdout.startswith(f"Python {OLDEST_ON_HOSTS}.")
    fleet.use(f"node1 ansible_python_interpreter={PLACE}/python", "node2", "node3")
    yield fleet
    host.run(f"rm -rf {PLACE}")


def private_keys(fleet):
    for host in fleet.lab.hosts:
        assert host.run(f"stat -c %a:%U {STATE}/mesh/private.key").stdout == "600:root\n"
    return {host.run(f"cat {STATE}/mesh/private.key").stdout.strip() for host in fleet.lab.hosts}


@pytest.mark.journey
def test_site_trains_with_one_fork_and_rests_and_no_verb_leaks_a_key(bare):
    fleet = bare
    fleet.env["ANSIBLE_LOG_PATH"] = str(fleet.folder / "ansible.log")
    fleet.env["ANSIBLE_CACHE_PLUGIN"] = "jsonfile"
    fleet.env["ANSIBLE_CACHE_PLUGIN_CONNECTION"] = str(fleet.folder / "facts")

    first = fleet.play("site", NAMED, "--forks=1", "-vvv", "--diff", job_args=SHORT_GPT)
    assert_gpt_trained(fleet, HOSTS)
    assert "3 link(s) carry bulk TCP" in first.stdout
    assert "wireguard-go on node1" in first.stdout or "kernel WireGuard on node1" in first.stdout
    assert "[node1 rank0] step 12/12" in first.stdout
    assert "succeeded after" in first.stdout
    assert fleet.result("node1", "metrics.png").read_bytes().startswith(b"\x89PNG")
    assert [member["address"] for member in fleet.members("node1").values()] == [
        f"10.100.10.{n}" for n in (1, 2, 3)
    ]
    assert "mtu 1420" in fleet.node("node1", "ip link show wg0").stdout

    launch = fleet.job()["launch"]
    second = fleet.play("site", "-vvv", "--diff", job_args=SHORT_GPT)
    assert second.changed == dict.fromkeys(HOSTS, 0)
    assert "has already succeeded" in second.stdout
    assert fleet.job()["launch"] == launch
    assert second.stdout.count("Using module file") <= 4 * len(HOSTS)

    assert all(member["public_key"] in first.text for member in fleet.members("node1").values())

    old_keys = private_keys(fleet)
    rotation = fleet.cli("rotate-keys", NAMED)
    keys = old_keys | private_keys(fleet)
    assert len(keys) == 2 * len(HOSTS)

    doctor = fleet.cli("doctor", NAMED, doctor_seconds=1)
    report = json.loads((fleet.folder / "results/doctor.json").read_text())
    assert (len(report["links"]), report["all_reduce"]["ok"]) == (6, True)
    assert report["recommendation"]["reason"] in doctor.stdout

    assert "Freeing" in fleet.cli("clean", NAMED).stdout
    assert [host.run(f"find {STATE} -name model.pt").stdout for host in fleet.lab.hosts] == [""] * 3

    fleet.cli("down", NAMED, "--yes")
    for host in fleet.lab.hosts:
        assert host.run(f"docker ps -aq; find {STATE} -name '*.key'").stdout == ""

    written = [path.read_bytes() for path in fleet.folder.rglob("*") if path.is_file()]
    for key in keys:
        assert key not in first.text + second.text + rotation.text + doctor.text
        assert not any(key.encode() in content for content in written)
    calls = fleet.lab.host("node1").run(f"cat {PLACE}/calls").stdout
    called = set(re.findall(r"AnsiballZ_(?:wiretrain\.fleet\.)?(\w+)", calls))
    assert called >= {"facts", "mesh", "node", "probe", "job", "job_info", "clean"}
