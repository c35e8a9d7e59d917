"""NCCL's real socket transport, in real workers. Its collectives need a GPU, and are not run."""

import json
import platform

import pytest

from wiretrain_bench import nccl
from wiretrain_lab import Site

from .checks import assert_path, link

HOSTS = ("node1", "node2", "node3")
MEBIBYTES = 8


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="It replaces one of NCCL's functions with x86 code."
)
def test_nccl_chooses_the_tunnel_and_moves_data_intact_over_direct_and_relayed_paths(lab, fleet):
    arguments = nccl.install(lab.hosts)
    with lab.wired(home=Site("node2", nat="random"), cafe=Site("node3", nat="random")) as net:
        fleet.use(*HOSTS, net=net)
        fleet.play("provision", node_volumes=nccl.VOLUMES)
        assert_path(fleet, "node1", "node2", "direct")
        assert_path(fleet, "node2", "node3", "relayed", "node1")

        fleet.play(
            "train",
            job_src=str(nccl.SCRIPT.parent),
            job_script=nccl.SCRIPT.name,
            job_args=[*arguments, "default", "2x2", "unguided", f"--mebibytes={MEBIBYTES}", "--steps=1"],
        )

        # In the ring, node3 receives from node2, and so through the relay.
        assert link(fleet, "node3", "node1")["received_bytes"] > 4 * MEBIBYTES << 20
        addresses = {host: member["address"] for host, member in fleet.members("node1").items()}
    for host in HOSTS:
        *runs, unguided = map(json.loads, fleet.result(host, "output/metrics.jsonl").read_text().splitlines())
        seen = [(run["interfaces"], run["bootstrap"], run["listens_on"], run["intact"]) for run in runs]
        assert seen == [(["wg0"], addresses[host], addresses[host], True)] * 2
        assert runs[0]["helper_cores"] < 0.01
        assert "eth0" in unguided["interfaces"]
