"""A job trains on each rendezvous backend. c10d's file store is in tests/system, where nodes share a disk."""

import subprocess
import sys

from wiretrain_lab import Link, debian_repository
from wiretrain_lab.cache import cached
from wiretrain_lab.recipes import NODE_SUITE
from wiretrain_node.workers import remarks

from .checks import reaches
from .standins import images, repositories

RANKS = """
    import os, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    print(f"{os.environ['WIRETRAIN_HOST']} trained as rank {dist.get_rank()} of {dist.get_world_size()}")
    dist.destroy_process_group()
"""


def test_static_ranks_follow_the_inventory(mesh):
    mesh.use("node3", "node1", "node2")
    shown = mesh.play(
        "train", job_src=mesh.code(ranks=RANKS), job_script="ranks.py", job_rendezvous="static"
    ).stdout
    for rank, host in enumerate(("node3", "node1", "node2")):
        assert f"[{host} rank{rank}] {host} trained as rank {rank} of 3" in shown


def client_wheels(folder):
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", f"--wheel-dir={folder}", "python-etcd"]
    subprocess.run(pip, check=True, timeout=300)


def test_etcd_on_the_coordinator_and_the_users_own(lab, fleet):
    packages = lab.services.publish(debian_repository(NODE_SUITE, ("etcd-server",)), "etcd-packages")
    wheels = lab.services.publish(cached("python-etcd-wheels", client_wheels), "etcd-wheels")
    # An image whose apt and pip know of the lab's stand-ins for Debian and PyPI.
    pip = f"ENV PIP_NO_INDEX=1 PIP_FIND_LINKS={wheels}/ PIP_TRUSTED_HOST={lab.services.fqdn}"
    for host in lab.hosts:
        images.derive(lab, host, f"with-etcd:{host.name}", repositories.apt_script(packages), pip)
    hub = lab.host("node3")
    fleet.use(
        "node1 node_image=with-etcd:node1",
        "node2 node_image=with-etcd:node2",
        extra=f"[coordinator]\nnode3 ansible_host={hub.address} node_image=with-etcd:node3",
    )
    job = {"job_src": fleet.code(ranks=RANKS), "job_script": "ranks.py", "job_rendezvous": "etcd"}

    def assert_trained(shown):
        for rank in (0, 1):
            assert f"trained as rank {rank} of 2" in shown

    waiting = {**job, "job_src": fleet.code(wait="import time; time.sleep(600)"), "job_script": "wait.py"}
    fleet.play("site", **waiting, job_wait=False)
    container = fleet.inspect("node3")["NetworkSettings"]["Networks"]["wiretrain"]["IPAddress"]
    assert reaches(fleet, "node1", "10.100.10.3", port=2379)
    assert hub.run(f"timeout 2 bash -c '</dev/tcp/{container}/2379'", check=False).returncode
    assert_trained(fleet.play("train", **job, job_replace=True).stdout)

    for port, v2 in ((2479, "true"), (2579, "false")):
        url = f"http://{hub.address}:{port}"
        hub.run(
            f"docker run -d --network=host {fleet.inspect('node3')['Config']['Image']} timeout 300 etcd "
            f"--enable-v2={v2} --listen-client-urls={url} --advertise-client-urls={url} "
            f"--listen-peer-urls=http://localhost:{port + 1}"
        )
    assert_trained(fleet.play("train", **job, job_rerun=True, job_rdzv_endpoint=f"{hub.address}:2479").stdout)
    refused = fleet.play("train", **job, job_rerun=True, job_rdzv_endpoint=f"{hub.address}:2579", ok=False)
    assert f"etcd at {hub.address}:2579 does not serve the v2 API" in refused.stdout


def test_a_job_on_a_long_link_ends_without_a_stack_trace(mesh):
    with mesh.lab.host("node2").shaped(Link(delay_ms=100)):
        mesh.play("train", job_name="far", job_src=mesh.code(bye="print('bye')"), job_script="bye.py")

    lines = [line.partition(" ")[2] for line in mesh.log("node2", "far").splitlines()]
    assert lines == ["rank1 bye", f"wiretrain {remarks.ALONE}"]
