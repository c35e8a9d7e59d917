"""Hosts that are containers and offer only SSH, alone and beside an ordinary host."""

import json
import re
import shlex
import shutil

import pytest

from wiretrain_lab import Lab, Link, Site

from ..system.pair import PROGRAMS
from ..waiting import holds_for, wait_for
from .harness import STATE, Fleet, lab_in, wipe
from .standins import images
from .test_islands import await_round
from .test_newcomer import fetched, free_port

ISLAND = {"job_src": "src", "job_script": "island.py", "job_checkpoint_dir": "/job/src/out"}
# What may differ on a pod after `down --purge`: logs, caches, and a lock in an otherwise empty folder.
FILES = (
    "find / -xdev ( -path /root -o -path /tmp -o -path /var/log -o -path /var/cache -o -path /var/lib/apt "
    "-o -path /var/lib/dpkg -o -path /var/lib/wiretrain -o -name __pycache__ -o -name motd.dynamic ) "
    "-prune -o -print"
)
LISTENERS = "ss --no-header --listening --tcp --udp --numeric"


class Rented(Lab):
    def host(self, name):
        return next((pod for pod in self.pods if pod.name == name), None) or super().host(name)


class PodFleet(Fleet):
    def use(self, *hosts, net=None):
        self.lab.write_inventory()
        head, _, shared = self.lab.inventory.read_text().partition("[all:vars]")
        lines = {line.split()[0]: line for line in head.splitlines() if line}
        lines |= {"node1": f"node1 {net.ssh_variables('node1')}"} if net else {}
        chosen = (f"{lines[name]} {more}" for name, _, more in (host.partition(" ") for host in hosts))
        self.inventory = self.folder / "inventory"
        self.inventory.write_text("\n".join(["[gpus]", *chosen, "[all:vars]" + shared]))

    def paths(self, host):
        return {peer: way["path"] for peer, way in self.ask(host)["tunnel"]["peers"].items()}

    def pids(self, pod, pattern):
        listing = self.lab.host(pod).run("grep -a '' /proc/[0-9]*/cmdline", check=False).stdout
        return re.findall(rf"^/proc/(\d+)/cmdline:.*{pattern}", listing.replace("\0", " "), re.M)

    def with_island(self):
        self.code(nothing="")
        shutil.copy(PROGRAMS / "island.py", self.folder / "src")


@pytest.fixture(scope="module")
def rented(venv, tmp_path_factory):
    with lab_in(tmp_path_factory.mktemp("pods"), venv, "--hosts=1", "--pods=2") as folder:
        yield Rented(folder)


@pytest.fixture
def fleet(rented, venv, tmp_path):
    wipe(rented)
    for pod in rented.pods:
        if pod.run("test -e /var/lib/wiretrain", check=False).returncode == 0:
            pod.run("rm -rf /workspace/*")
            pod.reset()
    rented.write_inventory()
    return PodFleet(rented, tmp_path, venv)


def state_of(pod):
    files = pod.run(shlex.join(FILES.split())).stdout.splitlines()
    return {*files, *pod.run("cat /etc/passwd /etc/group /root/.ssh/*; dpkg-query --show").stdout.split("\n")}


def as_peer(fleet, pod, options, command="", *, key="/wiretrain/mesh/ssh.key"):
    """Log in from pod2 with its member's key."""
    target = fleet.lab.host(pod)
    fleet.lab.host("pod2").put("/root/lab_hosts", fleet.lab.credentials.known_hosts.read_bytes())
    ssh = f"ssh -F/dev/null -oBatchMode=yes -oUserKnownHostsFile=/root/lab_hosts -i{key}"
    return f"{ssh} -p{target.ssh_port} {options} {target.address} {command}"


@pytest.mark.journey
def test_two_pods_and_a_host_behind_nat_train_as_islands_and_leave_nothing_behind(fleet):
    lab, (pod1, pod2) = fleet.lab, fleet.lab.pods
    before, listeners = state_of(pod2), pod2.provider.run(LISTENERS).stdout
    fleet.with_island()
    (fleet.folder / "text").mkdir()
    (fleet.folder / "text/input.txt").write_text("To be")
    with lab.wired(home=Site("node1", nat="random")) as net:
        fleet.use("pod1", "pod2", "node1", net=net)
        refused = fleet.cli("run", **ISLAND, ok=False).text
        assert re.search(r"pod1, pod2: a pod cannot be in one torchrun world.* --islands`", refused)

        began = fleet.cli("run", "--islands", **ISLAND, job_wait=False).text
        assert "3 link(s) carry bulk TCP (3 ssh)" in began
        assert re.search("pod1, pod2: a pod .* ignores node_image", began)
        for host in ("pod2", "node1"):
            await_round(fleet, "pod1", host)
        opened = set(pod2.provider.run(LISTENERS).stdout.splitlines()) - set(listeners.splitlines())
        assert opened
        assert [line for line in opened if not re.search(r" 127\.0\.0\.1:\d", line)] == []

        fleet.cli("push", "text")
        seen = fleet.cli(
            "exec", "gpus", "--", "sh", "-c", "cat /job/data/text/input.txt; echo; pwd -P; env"
        ).stdout
        assert {
            f"[{host}] {line}" for host in ("pod1", "pod2", "node1") for line in ("To be", "/job/src")
        } < set(seen.splitlines())
        assert "[pod2] LAB_POD=pod2" in seen
        assert "JUPYTER_PASSWORD" not in seen

        pod2.run(f"kill -KILL {fleet.pids('pod2', 'supervise')[0]}")
        wait_for(lambda: fleet.log("pod2").count("begins as") == 2, "pod2's return", 180)
        assert len(fleet.pids("pod2", "-u .*island.py")) <= 2  # Its worker, and a warm one.
        await_round(fleet, "pod1", "pod2", after=await_round(fleet, "pod1", "pod1"))
        status = json.loads(fleet.cli("status", "--json").stdout)
        assert {way["path"] for node in status["nodes"] for way in node["peers"].values()} == {"ssh"}

        wait_for(lambda: "is sure of both halves" in fleet.log("pod1"), "what only pod2 has seen", 180)
        pod1.run("touch /job/src/end")
        fleet.await_job("succeeded", "pod1")
        assert "The job's result is that of pod1" in fleet.cli("run", "--islands", **ISLAND).text
        assert (fleet.folder / "results/default/checkpoint/island").read_text() == "0"
        fleet.cli("down", "--yes", "--purge")

    assert state_of(pod2) ^ before == set()
    assert fleet.pids("pod2", "(wiretrain|rsync)") == []
    assert pod2.provider.run(LISTENERS).stdout == listeners


def test_a_members_key_opens_only_the_supervisor_and_is_rotated_and_revoked(fleet):
    pod1, pod2 = fleet.lab.pods
    fleet.with_island()
    fleet.play("site", **ISLAND, job_islands=True, job_wait=False)
    assert not any(fleet.play("provision").changed.values())
    peer = "-lwiretrain-peers"
    pod2.run("mkfifo /root/silence")  # A login ends with its input, perhaps before it has said anything.

    def tries(options, command="", **more):
        login = as_peer(fleet, "pod1", options, command, **more)
        return pod2.run(f"timeout 60 {login} <>/root/silence 2>&1", check=False).stdout

    assert "uid=" not in (said := tries(peer, "id"))
    assert "wiretrain is listening" in said
    assert "Permission denied" in tries("-lroot", "id")
    assert "administratively prohibited" in tries(f"{peer} -W127.0.0.1:22")
    assert "forwarding failed" in tries(f"{peer} -oExitOnForwardFailure=yes -R8000:127.0.0.1:22")
    assert "forwarding failed" in tries(f"{peer} -oExitOnForwardFailure=yes -RNOWHERE:1:127.0.0.1:22")
    reach = "import socket; socket.socket(socket.AF_UNIX).connect('/run/wiretrain-ssh/supervisor')"
    assert "PermissionError" in fleet.cli("exec", "pod1", "--", "python3", "-c", reach, ok=False).text

    pod2.run("cp -p /wiretrain/mesh/ssh.key /root/old.key")
    old = fleet.members("pod1")
    fleet.play("rotate_keys")
    new = fleet.members("pod1")
    assert all(len(new[n]["ssh_keys"]) == 1 and new[n]["ssh_keys"] != old[n]["ssh_keys"] for n in old)
    assert "Permission denied" in tries(peer, key="/root/old.key")
    for host in ("pod1", "pod2"):
        await_round(fleet, "node1", host, after=await_round(fleet, "node1", "node1"))
    fleet.play("stop")
    assert fleet.job("node1")["restarts"] == []

    fleet.use("node1", "pod1")
    fleet.play("provision", mesh_remove=["pod2"])
    wait_for(lambda: fleet.paths("pod2") == {"node1": "none", "pod1": "none"}, "the end of its links")
    assert "Permission denied" in tries(peer)
    wait_for(lambda: fleet.paths("pod1") == {"node1": "ssh"}, "the others' link")

    pod1.run("cd /etc/ssh; mkdir old; mv ssh_host* old; ssh-keygen -A; kill -HUP $(cat /run/sshd.pid)")
    pod1.run(f"kill {' '.join(fleet.pids('pod1', 'sshd: wiretrain-peers'))}")
    wait_for(
        lambda: (
            "Host key verification failed" in fleet.ask("node1")["tunnel"]["peers"]["pod1"].get("error", "")
        ),
        "the refusal of another host key",
    )


def test_one_pod_alone_has_requirements_restarts_a_queue_and_a_forward(fleet):
    pod = fleet.lab.pods[0]
    wheels = images.publish_wheel(fleet.lab, fleet.folder)
    index = f"--no-index\n--trusted-host {fleet.lab.services.fqdn}\n-f {wheels}"
    (fleet.folder / "requirements.txt").write_text(f"{index}\ngreeting\n")
    script = """
        import os, sys, greeting, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight])
        first = torch.load("out/step.pt") if os.path.exists("out/step.pt") else 0
        os.makedirs("out", exist_ok=True)
        dist.barrier()
        for step in range(first, 6):
            optimizer.step()
            if step == 4 and not first:
                sys.exit("crash")
            if dist.get_rank() == 0:
                torch.save(step + 1, "out/step.pt")
            dist.barrier()
        print("from", first, "in", dist.get_world_size(), "as", os.getuid(), "with", greeting.__file__)
        dist.destroy_process_group()
    """
    fleet.use("pod1 node_requirements=requirements.txt node_packages=jq")
    job = {
        "job_src": fleet.code(train=script),
        "job_checkpoint_dir": "out",
        "job_max_restarts": 1,
        "job_procs": 2,
    }

    said = fleet.cli("run", **job, job_script="train.py").text
    assert re.search(r"from 4 in 2 as 61001 with /opt/wiretrain-python/", said)
    assert pod.run("/opt/venv/bin/python -c 'import greeting'", check=False).returncode

    serve = (
        "echo hello >page; torchrun train.py || torchrun train.py; python3 -m http.server -b 127.0.0.1 8000"
    )
    job |= {"job_wait": False}
    fleet.cli("run", **job, job_name="server", job_command=serve)
    fleet.cli("run", "--queue", **job, job_name="next", job_script="train.py")
    port = free_port()
    with fleet.background(fleet.cli_command("forward", "pod1", f"{port}:8000")):
        assert wait_for(lambda: fetched(f"http://127.0.0.1:{port}/page"), "the page", 180) == "hello\n"
    assert "with /opt/wiretrain-python/" in fleet.log("pod1", "server")
    assert "needs a new node" in fleet.cli("up", node_packages=[], ok=False).text
    fleet.cli("stop", job_name="server")
    wait_for(
        lambda: (j := fleet.job("pod1"))["name"] == "next" and j["state"] == "succeeded", "the queued job"
    )

    assert "has no torch" in fleet.cli("up", node_python="/usr/bin/python3", ok=False).text
    assert fleet.ask("pod1")
    fleet.cli("down", "--yes")
    assert pod.run(f"! command -v jq && test ! -e /job && ls {STATE}/data/jobs").stdout.count("@") == 3


def test_a_pod_that_is_reset_rejoins_its_job_and_has_its_volume(fleet):
    pod1, pod2 = fleet.lab.pods
    hosts = "node1", "pod1", "pod2 node_data_dir=/workspace"
    job = {**ISLAND, "job_islands": True, "job_peer_timeout": 10, "job_wait": False}
    fleet.with_island()
    fleet.use(*hosts)
    began = fleet.cli("run", **job).text
    assert re.search(r"pod1: a reset wipes .* node_data_dir=/workspace", began)
    await_round(fleet, "node1", "pod2")
    fleet.cli("exec", "pod2", "--", "sh", "-c", "echo kept >/job/home/note")

    pod2.reset()
    await_round(fleet, "node1", "pod1", after=await_round(fleet, "node1", "pod2") + 2)
    assert "gets another port when it is reset" in fleet.cli("up", ok=False).text
    lost_in = await_round(fleet, "node1", "pod2")
    fleet.use(*hosts)
    assert "pod2 will join it" in fleet.cli("run", **job).text
    await_round(fleet, "node1", "pod2", after=lost_in)
    assert pod2.run("cat /job/home/note").stdout == "kept\n"

    pod1.reboot()  # Which keeps its disk, and starts nothing of ours.
    assert "down" in fleet.cli("status").stdout
    lost_in = await_round(fleet, "node1", "node1")
    fleet.cli("up")
    await_round(fleet, "node1", "pod1", after=lost_in + 1)
    fleet.cli("stop")

    diagnosis = json.loads(fleet.cli("doctor", "--json").stdout)
    assert (diagnosis["all_reduce"]["ok"], diagnosis["recommendation"]["method"]) == (True, "islands")
    assert all(link["path"] == "ssh" and link["mbit_s"] for link in diagnosis["links"])
    pod1.run("mkdir -p /workspace/wiretrain/data; printf wiretrain-pod9 >/workspace/wiretrain/data/pod")
    assert "holds the data of wiretrain-pod9" in fleet.cli("up", node_data_dir="/workspace", ok=False).text
    assert "can be in one mesh" in fleet.cli("up", "--limit=pod1", mesh_name="second", ok=False).text
    fleet.cli("down", "--yes", "--purge", "--limit=pod1", mesh_name="second")
    assert fleet.cli("exec", "pod1", "--", "python3", "-c", "import torch").status == 0
    for _ in range(2):  # The second time, no record says where its data is.
        said = fleet.cli("down", "--yes", "--purge", node_data_dir="/workspace").text
    assert "is kept, as it holds the data of wiretrain-pod9" in said
    assert [pod.run("ls /workspace/wiretrain").stdout for pod in (pod1, pod2)] == ["data\n", ""]


def test_heartbeats_get_through_a_login_that_is_full_and_a_silent_peer_is_hung_up_on(fleet):
    pod1 = fleet.lab.pods[0]
    fleet.use("node1", "pod1")
    fleet.play("provision")
    address = fleet.members("pod1")["node1"]["address"]
    flood = json.dumps({"version": 1, "op": "bandwidth", "address": address, "seconds": 8})
    client = f"import socket; s = socket.socket(1); s.connect('{STATE}/control/supervisor.sock')"
    client += f"; s.sendall(b'{flood}\\n'); s.recv(99)"

    with pod1.shaped(Link(mbit=20, delay_ms=25)):
        floods = [pod1.popen(f"timeout 60 python3 -c {shlex.quote(client)}") for _ in range(4)]
        holds_for(
            lambda: fleet.paths("pod1")["node1"] == fleet.paths("node1")["pod1"] == "ssh", "the link", 16
        )
        for each in floods:
            each.wait(90)
    with pod1.provider.changed(
        "nft insert rule inet provider input iifname eth0 drop", f"lab-map-port {pod1.ssh_port}"
    ):
        wait_for(lambda: fleet.paths("pod1")["node1"] == fleet.paths("node1")["pod1"] == "none", "the loss")
        wait_for(lambda: not fleet.pids("pod1", "sshd: wiretrain-peers"), "the end of the login")
    wait_for(lambda: fleet.paths("pod1")["node1"] == fleet.paths("node1")["pod1"] == "ssh", "the return")


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ("AllowTcpForwarding no", "set AllowTcpForwarding to yes"),
        ("Match User wiretrain-peers\nForceCommand sleep 100", "has not answered"),
        ("AllowUsers root", "look at AllowUsers"),
        ('ForceCommand echo "Error: Your SSH client doesn\'t support PTY"', "SSH over exposed TCP"),
        ("ForceCommand echo open terminal failed: not a terminal >&2; exit 1", "touch ~/.no_auto_tmux"),
    ],
)
def test_a_pods_sshd_that_stands_in_the_way_is_named_with_its_remedy(fleet, change, remedy):
    """The last two stand in for RunPod's proxy and for tmux, with what those are reported to print."""
    pod = fleet.lab.pods[0]
    pod.put("/etc/ssh/sshd_config.d/provider.conf", f"{change}\n")
    pod.run("mkdir /var/lib/wiretrain; kill -HUP $(cat /run/sshd.pid)")
    fleet.use("node1", "pod1")

    patience = 30 if "sleep" in change else 10  # A login is given up after 20 s.
    assert remedy in fleet.cli("up", mesh_link_timeout=patience, ok=False).text
