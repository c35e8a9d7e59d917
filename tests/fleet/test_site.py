"""site.yml from bare hosts to a trained model."""

import pytest

from .checks import SHORT_GPT, assert_gpt_trained
from .harness import STATE

HOSTS = ["node1", "node2", "node3"]


@pytest.mark.journey
def test_site_trains_with_one_fork_leaks_no_key_and_then_rests(fleet):
    for host in fleet.lab.hosts:
        host.reinstall()
        assert host.run("command -v wg", check=False).returncode
    fleet.env["ANSIBLE_LOG_PATH"] = str(fleet.folder / "ansible.log")
    fleet.env["ANSIBLE_CACHE_PLUGIN"] = "jsonfile"
    fleet.env["ANSIBLE_CACHE_PLUGIN_CONNECTION"] = str(fleet.folder / "facts")

    first = fleet.play("site", "--forks=1", "-vvv", "--diff", job_args=SHORT_GPT)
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

    written = [path.read_bytes() for path in fleet.folder.rglob("*") if path.is_file()]
    for host in fleet.lab.hosts:
        assert host.run(f"stat -c %a:%U {STATE}/mesh/private.key").stdout == "600:root\n"
        key = host.run(f"cat {STATE}/mesh/private.key").stdout.strip()
        assert fleet.members("node1")[host.name]["public_key"] in first.text
        assert key not in first.text + second.text
        assert not any(key.encode() in content for content in written)
