"""The choice of TCP's settings, and the download of wireguard-go."""

import hashlib
import subprocess
from dataclasses import replace

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import userspace
from ansible_collections.wiretrain.fleet.plugins.module_utils.host.container import Container
from ansible_collections.wiretrain.fleet.plugins.module_utils.host.tuning import Tuner
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from wiretrain_node.mesh import congestion
from wiretrain_node.mesh.paths import Paths

from .factories import fleet, provisioned
from .test_planner_nodes import spec

PLAIN = Container("image", "a", [], [], [], [], None, 1 << 30)


def download(*paths):
    return {
        "urls": [path.as_uri() for path in paths],
        "sha256": hashlib.sha256(paths[-1].read_bytes()).hexdigest(),
    }


def package(folder, program):
    for name, text in {
        "DEBIAN/control": "Package: p\nVersion: 1\nArchitecture: all\n",
        program: "fast",
    }.items():
        (folder / "root" / name).parent.mkdir(parents=True)
        (folder / "root" / name).write_text(text)
    subprocess.run(["dpkg-deb", "-Zxz", "--build", folder / "root", folder / "p.deb"], check=True)
    return folder / "p.deb"


def test_the_program_comes_from_the_first_copy_that_has_the_digest(tmp_path):
    (tmp_path / "forged").write_text("evil")
    copies = download(tmp_path / "gone", tmp_path / "forged", package(tmp_path, "usr/bin/wireguard-go"))

    assert userspace.fetch(copies) == b"fast"
    assert userspace.fetch(download(tmp_path / "forged")) == b"evil"
    with pytest.raises(WiretrainError, match=r"gone: .*No such file.*forged has the SHA-256 b5c1"):
        userspace.fetch(copies | {"urls": copies["urls"][:2]})


def test_another_package_and_a_huge_file_are_named(tmp_path):
    with pytest.raises(WiretrainError, match="cannot take /usr/bin/wireguard-go out of"):
        userspace.fetch(download(package(tmp_path, "usr/bin/other")))
    with pytest.raises(WiretrainError, match="larger than 32 MiB"):
        userspace.fetch({"urls": ["file:///dev/zero"], "sha256": ""})


def test_only_a_download_that_the_user_has_named_must_succeed(tmp_path, monkeypatch):
    gone, warnings = {"urls": [(tmp_path / "gone").as_uri()], "sha256": "0"}, []
    monkeypatch.setattr(userspace, "chosen", lambda setting: gone)

    def tuned(setting):
        return Tuner(StateDir(tmp_path), {"wireguard_go": setting}, warnings).tuned(PLAIN, None, is_busy=bool)

    assert tuned("auto") == PLAIN
    assert "cannot get wireguard-go" in warnings[0]
    with pytest.raises(WiretrainError, match="cannot get wireguard-go"):
        tuned(gone)


def test_a_node_with_ipv6_gives_up_the_fetched_program_unless_the_user_vouches_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(userspace, "chosen", lambda setting: setting)
    fast, warnings = download(package(tmp_path, "usr/bin/wireguard-go")), []
    fetched = replace(PLAIN, wireguard_go=fast["sha256"])

    def tuned(present, *, busy=False, **variables):
        wanted = {"wireguard_go": fast, "wireguard_go_ipv6": spec(variables)["wireguard_go_ipv6"]}
        tuner = Tuner(StateDir(tmp_path), wanted, warnings)
        return tuner.tuned(PLAIN, present, is_busy=lambda: busy, ipv6=True)

    assert tuned(None, node_wireguard_go_ipv6=True) == fetched
    assert not warnings
    assert tuned(None) == tuned(fetched) == PLAIN
    assert "its node has IPv6" in warnings[0]
    assert tuned(fetched, busy=True) == fetched
    assert "Provision again after the job" in warnings[-1]


def test_a_spec_from_before_tuning_gives_the_container_that_it_gave(tmp_path):
    assert Tuner(StateDir(tmp_path), {}, []).tuned(PLAIN, PLAIN, is_busy=bool) == PLAIN


def test_users_override_sysctls_and_nccls_sockets():
    own = {"net.ipv4.tcp_rmem": None, "net.ipv4.tcp_wmem": "1\t2  3", "net.ipv4.tcp_ecn": 1}

    assert spec({"node_sysctls": own})["sysctls"] == {
        "net.ipv4.tcp_wmem": "1 2 3",
        "net.ipv4.tcp_slow_start_after_idle": "0",
        "net.ipv4.tcp_ecn": "1",
    }
    environment = ranks.environment(fleet(job_env={"NCCL_SOCKET_NTHREADS": 2}).leader)
    assert environment["NCCL_SOCKET_NTHREADS"] == "2"
    assert "NCCL_SOCKET_NTHREADS" not in ranks.environment(fleet().leader)


def test_a_near_peer_gets_cubic_even_under_load_and_any_other_bbr():
    paths = Paths(provisioned(fleet())["a"]["membership"], 0, ipv6=False)

    def after(*rtts, setting="auto"):
        for rtt in rtts:
            paths.answered("b", 0, rtt=rtt)
        return congestion.choose(setting, rtt=paths.least_rtt("b", 0))

    assert [after(), after(0.001), after(0.1, 0.1), after(*[0.03] * 8)] == ["bbr", "cubic", "cubic", "bbr"]
    assert [after(setting="host"), after(setting="reno")] == [None, "reno"]
