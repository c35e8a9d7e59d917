"""What the modules make of a host's programs and files. The programs are stand-ins with real ones' words."""

import os
from ipaddress import IPv4Network

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import (
    bridge,
    engine,
    image,
    machine,
    nvidia,
    proxies,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import logins

ROW = "0, GPU-5f2c, Tesla V100-SXM2-16GB, 535.104.05"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script on an otherwise empty PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return install


@pytest.mark.parametrize(
    ("script", "capability"),
    [
        (f"echo '{ROW}, 7.0'", "7.0"),
        (f"echo 'WARNING: infoROM is corrupted at gpu 0000:00:04.0'; echo '{ROW}, [N/A]'", None),
        (
            f"case $1 in *compute_cap*) echo 'Not a valid field to query.'; exit 2;; esac; echo '{ROW}'",
            None,
        ),
    ],
)
def test_gpus_are_read_from_new_and_old_drivers(stand_in, script, capability):
    stand_in("nvidia-smi", script)

    (gpu,), reason = nvidia.gpus()

    assert (gpu["name"], gpu["driver"], gpu["capability"]) == (
        "Tesla V100-SXM2-16GB",
        "535.104.05",
        capability,
    )
    assert reason is None


@pytest.mark.parametrize(("mode", "has_mig"), [("Enabled", True), ("Disabled", False), ("[N/A]", False)])
def test_mig_is_seen(stand_in, mode, has_mig):
    stand_in("nvidia-smi", f"echo '{ROW}, 9.0, {mode}'")

    (gpu,), _ = nvidia.gpus()

    assert (gpu["capability"], gpu["has_mig"]) == ("9.0", has_mig)


def test_a_lost_gpu_is_not_passed_over(stand_in):
    lost = "Unable to determine the device handle for GPU1: 0000:04:00.0: Unknown Error"
    stand_in("nvidia-smi", f"echo '{lost}'; echo '{ROW}, 7.0'")

    assert nvidia.gpus() == ([], lost)


def test_podman_and_the_snap_are_told_from_docker(stand_in):
    stand_in("podman", "echo podman version 5.8.1")
    docker = stand_in("docker", "exec podman")
    assert engine.survey("wiretrain", 1)["kind"] == "podman"

    docker.unlink()
    docker.symlink_to(stand_in("snap", "exit 1"))
    assert engine.survey("wiretrain", 1)["kind"] == "snap"


def test_a_client_without_an_engine_is_no_docker(stand_in):
    stand_in("docker", "echo Cannot connect to the Docker daemon; exit 1")

    assert not engine.survey("wiretrain", 1)["installed"]


@pytest.mark.parametrize(
    "said",
    [
        'could not select device driver "" with capabilities: [[gpu]]',
        "failed to discover GPU vendor from CDI: no known GPU vendor found",
        "AMD CDI spec not found",
    ],
)
def test_each_dockers_words_for_a_missing_toolkit_get_the_remedy(said):
    assert str(engine.explained(WiretrainError(said))).endswith("Toolkit was installed. Restart Docker.")


@pytest.mark.parametrize(
    ("routes", "subnet"),
    [
        ("172.16.0.0/12 192.168.0.0/16 10.0.0.0/8", "198.19.255.240/28"),
        ("198.18.0.0/15 10.255.255.250/32", "10.255.255.224/28"),
        ("198.18.0.0/15 10.0.0.0/8", "100.127.255.240/28"),
    ],
)
def test_a_free_subnet_is_found(routes, subnet):
    assert str(bridge.free_subnet(map(IPv4Network, routes.split()))) == subnet


def test_routes_that_leave_no_subnet_are_named():
    with pytest.raises(WiretrainError, match="cover all private ranges"):
        bridge.free_subnet(map(IPv4Network, bridge.SPARE_POOLS))


def test_an_account_that_only_sudo_knows_keeps_its_ids(monkeypatch):
    for name, value in {"USER": "ada_example_com", "UID": "3141592653", "GID": "3141592653"}.items():
        monkeypatch.setenv(f"SUDO_{name}", value)

    assert machine.login() == ("3141592653:3141592653", [])


@pytest.fixture
def proxy_files(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(proxies, "ENVIRONMENT", tmp_path / "environment")
    monkeypatch.setattr(proxies, "ENGINE_SETTINGS", tmp_path / "daemon.json")
    monkeypatch.setattr(engine, "ENGINE_PID", tmp_path / "docker.pid")


@pytest.mark.usefixtures("proxy_files")
def test_workers_get_the_proxy_of_logins_and_not_that_of_docker():
    proxies.ENGINE_SETTINGS.write_text('{"proxies": {"https-proxy": "http://pulls.example:3128"}}')
    assert proxies.for_downloads()["HTTPS_PROXY"] == "http://pulls.example:3128"
    assert proxies.for_workers("10.100.10.0/24") == {}

    proxies.ENVIRONMENT.write_text('export HTTP_PROXY="http://a:b@p.example:80"\nno_proxy=.corp.example\n')
    found = proxies.for_workers("10.100.10.0/24")
    assert found["http_proxy"] == proxies.for_downloads()["http_proxy"] == "http://a:b@p.example:80"
    assert found["NO_PROXY"] == ".corp.example,localhost,127.0.0.1,10.100.10.0/24"

    proxies.ENVIRONMENT.write_text("https_proxy=http://127.0.0.1:7890\n")
    assert proxies.for_workers("10.100.10.0/24") == {}


def test_a_node_of_release_0_3_0_keeps_its_recipe_and_so_its_container_and_job():
    base = {"RootFS": {"Layers": ["sha256:0"]}, "Config": {}}

    assert image.Layer("base", ["jq"], "tqdm\n", "", None).recipe(base).startswith("69669f4072a37d8e")


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("sudo: sorry, you must have a tty to run sudo", "!requiretty"),
        ("Timeout (12s) waiting for privilege escalation prompt:", "ansible_become_exe=sudo.ws"),
        ("sudo: interactive authentication is required", "Pass -K"),
        ('Please login as the user "ubuntu" rather than the user "root".', "Set ansible_user"),
        ("ada@a.example: Permission denied (publickey).", "Set ansible_user"),
        ("Ansible requires Python 3.8 or newer on the target. Current version: 3.6.8", "older than 3.9"),
        ("TypeError: 'type' object is not subscriptable", "older than 3.9"),
        ("/bin/sh: 1: /usr/bin/python3: not found", "no Python there"),
    ],
)
def test_ansibles_errors_get_a_remedy(said, words):
    assert words in logins.remedy(said)
