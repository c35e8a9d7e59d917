"""The doctor on a healthy fleet, and against planted faults."""

import json

from wiretrain_lab import Link

from ..waiting import wait_for
from .checks import assert_path, dropping, link, release, steady, unbatched
from .harness import STATE

QUICK = {"doctor_seconds": 1, "mesh_link_timeout": 4}


def examine(fleet, *, ok):
    document = json.loads(fleet.cli("doctor", "--json", ok=ok, **QUICK).stdout)
    assert document["ok"] == ok
    return document


def said(document, severity, hosts, words):
    found = [p for p in document["problems"] if p["severity"] == severity and words in p["message"]]
    assert [sorted(problem["hosts"]) for problem in found] == hosts, document["problems"]
    return found[0]["message"]


def assert_healed(fleet):
    for pair in (("node1", "node2"), ("node1", "node3"), ("node2", "node3")):
        assert_path(fleet, *pair, "direct")


def test_a_healthy_fleet_is_measured_but_not_under_a_job(mesh):
    shown = mesh.cli("doctor", "--parameters=1.3B", **QUICK).stdout
    assert "from \\ to" in shown
    assert "One exchange of 1,300,000,000 fp32 gradients" in shown
    document = json.loads((mesh.folder / "results/doctor.json").read_text())
    assert (mesh.folder / "results/doctor.png").read_bytes().startswith(b"\x89PNG")
    assert len(document["links"]) == 6
    for each in document["links"]:
        assert (each["ok"], each["path"], each["mtu"]) == (True, "direct", 1420)
        assert min(each["mbit_s"], each["rtt_ms"]) > 0
    assert (document["all_reduce"]["ok"], document["all_reduce"]["workers"]) == (True, 3)
    assert all(node["torch"] and node["wireguard"] and node["shm_free_bytes"] for node in document["nodes"])

    mesh.play("train", **steady("busy"), job_wait=False)
    busy = examine(mesh, ok=True)
    assert busy["all_reduce"] is None
    assert {each["mbit_s"] for each in busy["links"]} == {None}
    release(mesh, "node1", "node2", "node3")


def test_a_slow_link_a_black_hole_and_another_torch_are_named(mesh):
    node1, node2, node3 = mesh.lab.hosts
    version = "/opt/venv/lib/python3.11/site-packages/torch/version.py"
    mesh.node("node1", f"echo '__version__ = \"2.12.1\"' >>{version}")  # A stand-in for another build.
    try:
        with (
            node3.shaped(Link(mbit=4)),
            unbatched(node1),
            unbatched(node3),
            dropping(node2, "-m length --length 1301:65535"),
        ):
            document = examine(mesh, ok=False)
    finally:
        mesh.node("node1", f"sed -i '$d' {version}")
    said(document, "warning", [["node3"]], "slow on all its paths")
    assert "only 1232 bytes" in said(document, "warning", [["node2"]], "MTU black hole")
    said(document, "error", [["node1"]], "has torch 2.12.1")
    assert "node3" in document["estimate"]["slowest"]
    assert document["all_reduce"]["ok"]


def test_blocked_udp_a_block_in_one_direction_and_a_wrong_key_are_named(mesh):
    node1, node2, node3 = mesh.lab.hosts
    with dropping(node2, f"-s {node1.address}"):
        assert_path(mesh, "node1", "node2", "relayed", "node3")
        wait_for(lambda: link(mesh, "node2", "node1")["heard_age_s"] > 12, "node2 to miss node1")
        one_way = said(examine(mesh, ok=True), "warning", [["node1", "node2"]], "node3 relays")
    assert (
        "Packets from node2 reach node1, but not the other way. Allow inbound UDP 51820 on node2" in one_way
    )

    with dropping(node3):
        wait_for(lambda: link(mesh, "node3", "node1")["heard_age_s"] > 12, "node3 to miss node1")
        blocked = examine(mesh, ok=False)
    said(blocked, "error", [["node1"], ["node2"]], "Allow inbound UDP 51820 on node3")
    assert [each["ok"] for each in blocked["links"] if "node3" in each.values()] == [False] * 4

    key = f"{STATE}/mesh/private.key"
    with node2.changed(f"cp {key} /root/key && wg genkey >{key}", f"mv /root/key {key}"):
        wait_for(lambda: link(mesh, "node1", "node2")["path"] == "none", "node1 to lose node2")
        said(examine(mesh, ok=False), "error", [["node2"]], "key is not the one that its peers have")
    assert_healed(mesh)
