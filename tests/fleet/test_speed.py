"""What makes training faster is in place and can be overridden. How much faster is for the benchmarks."""

import json
import os
import re
from pathlib import Path

import pytest

from wiretrain_lab import Link

from ..waiting import wait_for
from . import faults
from .checks import assert_job_advances, link, release, steady
from .harness import STATE

TWO = ("node1", "node2")


def tunnel_program(fleet):
    return fleet.node(
        "node1", r'cat /proc/[0-9]*/cmdline | tr "\0" "\n" | grep "^/.*wireguard"'
    ).stdout.strip()


def is_batch(fleet):
    policies = fleet.node("node1", "grep -h '(wireguard-go)' /proc/[0-9]*/stat | cut -d' ' -f41").stdout
    return policies.split() == [str(os.SCHED_BATCH)]


def sysctl(fleet, name):
    return fleet.node("node1", f"cat /proc/sys/net/ipv4/{name}").stdout.split()


def await_congestion_control(fleet, name):
    wait_for(lambda: f"congctl {name}" in fleet.node("node1", "ip route get 10.100.10.2").stdout, name)


@pytest.mark.skipif(Path("/sys/module/wireguard").exists(), reason="This kernel needs no wireguard-go.")
def test_an_untuned_node_is_tuned_once_its_job_has_ended(fleet):
    """The lab is sealed, so `auto` finds no Debian. That leaves a node as release 0.1 made it."""
    fleet.use(*TWO)
    kernels_own = dict.fromkeys(f"net.ipv4.tcp_{name}" for name in ("rmem", "wmem", "slow_start_after_idle"))
    untuned = {"node_wireguard_go": "auto", "node_sysctls": kernels_own, "node_congestion_control": "nosuch"}
    untuned["node_wireguard_go_batch"] = False
    warned = fleet.play("site", **untuned, **steady("long"), job_wait=False).stderr
    assert "node1, node2: cannot get wireguard-go" in warned
    assert "no congestion control named nosuch" in warned
    assert tunnel_program(fleet) == "/usr/bin/wireguard-go"
    assert not is_batch(fleet)
    assert not fleet.inspect("node1")["HostConfig"]["Sysctls"].keys() & kernels_own.keys()

    assert "Provision again after the job" in fleet.play("provision", node_recreate=True).stderr
    await_congestion_control(fleet, "cubic")
    assert_job_advances(fleet)
    release(fleet, *TWO)

    forged = fleet.play("provision", node_wireguard_go_sha256="0" * 64, ok=False)
    assert "has the SHA-256" in forged.stdout
    mistyped = fleet.play("provision", node_sysctls={"net.ipv4.tcp_nosuch": 1}, ok=False)
    assert "no container starts with these node_sysctls" in mistyped.stdout
    assert tunnel_program(fleet) == "/usr/bin/wireguard-go"

    fleet.play("provision")
    assert tunnel_program(fleet) == "/wiretrain/runtime/wireguard-go"
    assert is_batch(fleet)
    assert (sysctl(fleet, "tcp_slow_start_after_idle"), sysctl(fleet, "tcp_wmem")[2]) == (
        ["0"],
        str(32 << 20),
    )
    with fleet.lab.host("node2").shaped(Link(delay_ms=10)):
        await_congestion_control(fleet, "bbr")

    # A stand-in for a program that the image's libc is too old for.
    fleet.lab.host("node1").put("/tmp/unfit", "#!/no/such/loader\n")
    digest = fleet.lab.host("node1").run("sha256sum /tmp/unfit").stdout.split()[0]
    unfit = {"node_wireguard_go": "file:///tmp/unfit", "node_wireguard_go_sha256": digest}
    assert "does not run in node_image" in fleet.play("provision", "--limit=node1", **unfit).stderr
    assert tunnel_program(fleet) == "/usr/bin/wireguard-go"


def sent_by_node1(fleet):
    return fleet.ask("node1", reconcile=True)["tunnel"]["peers"]["node2"]["sent_bytes"]


def test_powersgd_shrinks_the_traffic_of_an_unchanged_script(fleet):
    fleet.use(*TWO)
    steps = 60

    output = fleet.play(
        "site", job_compression="powersgd", job_powersgd_start=2, job_args=f"--steps {steps}"
    ).stdout

    assert "job_compression sends gradients as powersgd" in output
    parameters = int(re.search(r"training ([\d,]+) parameters", output)[1].replace(",", ""))
    assert sent_by_node1(fleet) < steps * 4 * parameters / 4
    losses = [float(loss) for loss in re.findall(r"val_loss (\S+)", output)]
    assert losses[-1] < losses[0] - 2
    assert len(set(re.findall(r"weights sha256 (\w+)", output))) == 1


def test_an_elastic_diloco_job_outlives_a_host(mesh):
    arguments = "--steps 1500 --width 32 --layers 1 --every 20 --eval-interval 100 --log-interval 100"
    job = {"job_name": "diloco", "job_script": "gpt_diloco.py", "job_args": arguments, "job_min_nodes": 2}
    mesh.play("train", **job, job_peer_timeout=10, job_wait=False)
    wait_for(lambda: "saved checkpoint" in mesh.log("node1", "diloco"), "a checkpoint")

    with faults.killed_container(mesh, "node3"):
        ended = mesh.await_job("succeeded", seconds=300)
    wait_for(lambda: (job := mesh.job("node3")) and job["ended_at"], "node3 to hear of the end")
    wait_for(lambda: link(mesh, "node1", "node3").get("path") == "direct", "node3's tunnel")

    assert list(ended["nodes"]) == list(TWO)
    logs = mesh.log("node1", "diloco") + mesh.log("node2", "diloco")
    assert int(re.search(r"resumed from step (\d+)", logs)[1]) >= 25
    first_digest, second_digest = re.findall(r"weights sha256 (\w+)", logs)
    assert first_digest == second_digest
    metrics = mesh.lab.host("node1").run(f"cat {STATE}/data/output/metrics.jsonl").stdout
    first, *_, last = map(json.loads, metrics.splitlines())
    assert last["val_loss"] < first["val_loss"] - 0.5
