"""What the planner and a host's modules decide about pods."""

import base64
import fcntl
import os
import shlex
import socket
import subprocess

import pytest
import torch.distributed as dist

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import mesh
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir, StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import (
    keys,
    machine,
    peer_logins,
    pod_folders,
    pod_software,
    runtimes,
    wgconf,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import hosts, links, nodes, pods
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import job, push
from wiretrain import sshlines
from wiretrain_node.patches import stores
from wiretrain_node.workers import sockets, usage

from . import factories
from .test_run_steps import run_on  # noqa: F401

POD = {"host_keys": ["ssh-ed25519 HOST"], "is_taken": False, "volume": None, "ssh_port": 40022}


def surveys_of(fleet, rented):
    surveys = factories.provisioned(fleet)
    for name, survey in surveys.items():
        survey.update(ssh_keys=[f"ssh-ed25519 {name}"], pod=POD if name in rented else None)
        if name in rented:
            survey["node"].update(image=f"a pod's own {name}", recipe="of a pod", torch=f"2.{ord(name)}")
    table = factories.table(fleet, surveys)
    for survey in surveys.values():
        survey["membership"]["table"] = table
    return surveys


def test_ssh_carries_the_pairs_with_a_pod_and_wireguard_the_rest():
    surveys = surveys_of(factories.fleet("abcd"), "cd")
    host, pod = (surveys[name]["membership"] for name in "ac")

    assert (list(mesh.ssh_peers_of(host)), list(mesh.ssh_peers_of(pod))) == (["c", "d"], ["a", "b", "d"])
    assert (wgconf.render(host).count("[Peer]"), wgconf.render(pod).count("[Peer]")) == (1, 0)
    assert [line.split()[-1] for line in peer_logins.authorized_keys(pod).splitlines()] == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("given", "expected"), [("a.example", "a.example:40022"), ("[fd00::1]:2200", "[fd00::1]:2200")]
)
def test_a_pod_is_dialled_at_its_ssh_port_unless_another_is_given(given, expected):
    fleet = factories.fleet("ab", host_vars={"a": {"mesh_endpoint": given}})

    assert surveys_of(fleet, "a")["b"]["membership"]["table"]["members"]["a"]["endpoint"] == expected


@pytest.mark.parametrize(
    ("variables", "pod", "complaint"),
    [
        ({"mesh_endpoint": "none"}, POD, "reached only through its sshd"),
        ({}, POD | {"host_keys": []}, "need OpenSSH's sshd"),
        ({}, POD | {"is_taken": True}, "can be in one mesh"),
        ({"node_runtime": "docker"}, POD, "made with the other"),
        ({"node_runtime": "direct"}, None, "made with the other"),
    ],
)
def test_a_pod_that_cannot_join_is_named(variables, pod, complaint):
    fleet, problems = factories.fleet("ab", host_vars={"a": variables}), Problems()

    hosts.check(fleet, {"a": factories.survey("a", pod=pod)}, changing="a", problems=problems)

    (line,) = problems.lines()
    assert complaint in line


def test_nothing_is_installed_on_a_pod_and_no_port_or_route_of_it_matters():
    fleet, problems = factories.fleet("a", node_gpus=1), Problems()
    lacks = {
        "has_wg": False,
        "has_gpu_hook": False,
        "engine": factories.engine(error="none", installed=False),
    }
    survey = factories.survey(
        "a", pod=POD, gpus=factories.gpus(1), port_is_bound=True, routes={"10.100.0.0/16": "eth0"}, **lacks
    )

    hosts.check(fleet, {"a": survey}, changing="a", problems=problems)

    assert (hosts.prepare(fleet.hosts["a"], survey)["steps"], problems.lines()) == ([], [])


@pytest.mark.parametrize(
    "variables", [{}, {"job_hosts": "a,c"}, {"job_hosts": 3}, {"job_compression": "diloco"}]
)
def test_one_world_across_a_pod_is_refused_with_what_works(run_on, variables):  # noqa: F811
    fleet = factories.fleet(**variables)

    with pytest.raises(WiretrainError, match=r"^c: a pod cannot .*-e job_islands=true`.*-e job_hosts=c`"):
        job.plan(run_on(fleet, surveys_of(fleet, "c")))


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"job_hosts": 2}, "bc"),
        ({"job_hosts": 2, "job_queue": True}, "bc"),
        ({"job_hosts": "a"}, "a"),
        ({"job_islands": True}, "abc"),
    ],
)
def test_a_job_gets_a_pod_only_where_it_can_use_one(run_on, variables, chosen):  # noqa: F811
    fleet = factories.fleet(**variables)

    orders = job.plan(run_on(fleet, surveys_of(fleet, "a")))["orders"]

    interfaces = {name: order["env"]["GLOO_SOCKET_IFNAME"] for name, order in orders.items()}
    assert interfaces == {name: "lo" if name == "a" else "wg0" for name in chosen}


def test_a_pod_with_another_torch_joins_the_same_job_with_a_remark(run_on):  # noqa: F811
    launches = []
    for names in ("ab", "abc"):
        fleet = factories.fleet(names, job_islands=True)
        launches.append(job.plan(run_on(fleet, surveys_of(fleet, "c")))["launch"])

    assert launches[0]["identity"] == launches[1]["identity"]
    assert "c: a pod's own" in launches[1]["remarks"][0]


def test_a_link_that_fails_is_explained_by_the_end_that_logs_in():
    fleet, problems = factories.fleet("ab"), Problems()
    surveys = surveys_of(fleet, "a")
    surveys["a"]["supervisor"]["links"] = {"b": {"failed": "connect", "error": "no connection"}}
    surveys["b"]["supervisor"]["tunnel"]["peers"] = {"a": {"error": "Permission denied (publickey)."}}

    links.check(fleet, surveys, problems)

    (line,) = problems.lines()
    assert "b cannot log in to a: Permission denied (publickey). Its sshd must let" in line


def test_only_settings_that_were_given_are_named_as_ignored():
    fleet = factories.fleet("ab")

    (line,) = pods.notes(fleet, surveys_of(fleet, "b"), lambda _, name: name in ("node_volumes", "node_gpus"))

    assert line.startswith("b: ")
    assert line.endswith("ignores node_volumes.")


@pytest.mark.parametrize(
    ("setting", "error", "is_capable", "expected"),
    [
        ("auto", "no docker", False, True),
        ("auto", "no docker", True, False),
        ("auto", None, False, False),
        ("direct", None, True, True),
        ("docker", "no docker", False, False),
    ],
)
def test_auto_is_direct_only_where_docker_cannot_run(
    tmp_path, monkeypatch, setting, error, is_capable, expected
):
    monkeypatch.setattr(machine, "can_run_containers", lambda: is_capable)

    assert runtimes.is_direct(StateDir(tmp_path), setting, factories.engine(error=error)) is expected


def test_a_pods_key_looks_like_wireguards_and_both_of_a_rotation_may_log_in(tmp_path):
    state = StateDir(tmp_path)
    first, _ = keys.ensure(state, ["ssh"], rotate=False, check_mode=False)
    staged, _ = keys.ensure(state, [], rotate=True, check_mode=False)

    assert sorted(path.name for path in state.mesh.iterdir()) == ["next-ssh.key", "ssh.key"]
    assert [len(base64.b64decode(staged[name])) for name in ("public_key", "next_public_key")] == [32, 32]
    assert (staged["ssh_keys"][:1], len(set(staged["ssh_keys"]))) == (first["ssh_keys"], 2)


def test_the_first_process_lends_its_environment_as_it_is_but_for_the_providers_keys(tmp_path, monkeypatch):
    value = "a 'b' $c `d`\n=é"
    entries = [
        "PATH=/opt/conda/bin:/bin:/usr/bin",
        f"ODD={value}",
        "RUNPOD_API_KEY=k",
        "HF_HOME=/workspace/.cache",
        "a-b=c",
        "sshd: title",
    ]
    (tmp_path / "environ").write_text("\0".join(entries))
    monkeypatch.setattr(pod_software, "FIRST_PROCESS", tmp_path / "environ")
    spec = {"requirements": None, "gpus": "1", "chosen_gpus": factories.gpus(1)}
    script = pod_software.entry_script(tmp_path, spec, "/opt/conda/bin/python3", pod_software.environment())

    said = subprocess.run(
        ["/bin/sh", "-c", script, "sh", "env", "-0"], env={}, capture_output=True, text=True, check=True
    )

    found = dict(entry.split("=", 1) for entry in said.stdout.split("\0")[:-1])
    assert (found["ODD"], found["CUDA_VISIBLE_DEVICES"]) == (value, "GPU-0000")
    assert found.keys().isdisjoint({"RUNPOD_API_KEY", "HF_HOME"})


@pytest.mark.parametrize("by_name", [False, True])
def test_a_store_on_a_pod_listens_only_on_the_loopback(by_name):
    store, given = dist.TCPStore.__new__(dist.TCPStore), ("127.0.0.1", 0, 1, True)
    args, kwargs = ((), dict(zip(stores.PARAMETERS, given, strict=True))) if by_name else (given, {})

    stores.listen_on_loopback(dist.TCPStore.__init__, store, *args, **kwargs)

    assert store.add("n", 2) == 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", store.port))


@pytest.mark.parametrize(
    "line",
    [
        "ssh root@a.example -p 40022",
        "ssh -p 40022 root@a.example -L 8080:localhost:8080",
        "  ssh -tt -lroot -p40022 a.example\n",
    ],
)
def test_a_providers_line_is_read_with_or_without_quotes(line):
    typed = ["--force", *shlex.split(line), "--yes"]

    for text in (line, sshlines.joined(typed)[1]):
        assert str(sshlines.parse(text)) == "root@a.example:40022"
    assert sshlines.joined([*typed[1:-1], *typed[1:]])[2:] == ["--yes"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ssh abc-64410f@ssh.runpod.io", "SSH over exposed TCP"),
        ("ssh a.example -i /no/such/key", "there is no key"),
        ("ssh a.example -o User=x", "SSH config"),
        ("ssh a.example -p 0", "between 1 and 65535"),
        ("ssh a.example -p 70000", "between 1 and 65535"),
        ("ssh a.example nvidia-smi", "no command"),
        ("ssh -l '{{ x }}' a.example", "is not an SSH alias"),
    ],
)
def test_a_line_that_cannot_work_is_refused_with_its_cause(line, cause):
    with pytest.raises(ValueError, match=cause):
        sshlines.parse(line)


def test_the_bytes_of_a_users_connections_are_counted_without_any_program(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as served,
    ):
        client.sendall(bytes(5000))
        served.recv(5000, socket.MSG_WAITALL)
        inode, port = str(os.fstat(served.fileno()).st_ino), server.getsockname()[1]

        assert sockets.carried(os.getuid(), but=[])[inode] == 5000
        assert inode not in {
            *sockets.carried(os.getuid(), but=[port]),
            *sockets.carried(os.getuid() + 1, but=[]),
        }


@pytest.mark.parametrize(("limit", "is_bound"), [("5000000", True), ("max", False)])
def test_warm_workers_get_only_the_memory_that_a_pod_may_use(tmp_path, monkeypatch, limit, is_bound):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 3000000\nanon_thp 7\n")
    monkeypatch.setattr(usage, "MEMORY_LIMITS", [str(tmp_path / "memory.max")])

    assert (usage.available_bytes() == 4000000) is is_bound


def test_a_volume_that_another_pod_uses_is_known_by_its_name_or_its_lock(tmp_path):
    data = DataDir(tmp_path)
    assert pod_folders.other_holder(data, "gpu1") is None
    data.holder.write_text("gpu1")

    assert [pod_folders.other_holder(data, name) for name in ("gpu1", "gpu2")] == [None, "gpu1"]
    with data.holder.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert pod_folders.other_holder(data, "gpu1") == "a running pod named gpu1"


def test_a_pods_workers_are_not_its_ssh_user():
    fleet = factories.fleet("a")
    survey = surveys_of(fleet, "a")["a"] | {"login_user": "1000:1000", "login_groups": [27]}

    spec = nodes.node_spec(
        fleet, "a", survey, survey["membership"]["table"], image="", pip=None, keep_clear=[]
    )

    assert (spec["user"], spec["groups"]) == ("61001:61001", [])


def test_a_push_that_an_earlier_release_could_not_pass_on_is_refused_before_the_upload(run_on):  # noqa: F811
    fleet = factories.fleet("ab", push_src="data")
    surveys = factories.provisioned(fleet)
    surveys["b"]["supervisor"]["version"] = "earlier"

    with pytest.raises(WiretrainError, match=r"^b: its supervisor is from another release"):
        push.dataset(run_on(fleet, surveys))
