"""Hosts as their owners have set them up: accounts, SSH, sudo, proxies, routes and Docker's settings."""

import json
import re

import pytest

from wiretrain_lab import Link

from .checks import assert_path, unbatched
from .standins import hosts, images

CLOUD_ID = 3141592653  # As Google's OS Login hands out. Docker's own options stop at 2147483647.
REPORT = """
    import json, os, resource
    found = {
        "uid": os.getuid(),
        "data": open("/data/set").read(),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "proxy": os.environ.get("http_proxy"),
    }
    json.dump(found, open("/job/output/report.json", "w"))
"""


@pytest.fixture
def host(disposable):
    """A host with no packages or layers from earlier tests."""
    host = disposable("node1")
    host.reinstall()
    return host


def test_a_cloud_account_with_its_own_ssh_habits_trains_behind_a_proxy(lab, fleet, host):
    user, secret = "ada_example_com", "proxy-password"
    host.run(
        f"groupadd -g 2000 datasets && groupadd -g {CLOUD_ID} {user}"
        f" && useradd -l -m -u {CLOUD_ID} -g {user} -G datasets {user}"
        f" && cp -r ~lab/.ssh ~{user} && chown -R {user} ~{user}"
        f" && echo '{user} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/cloud"
        " && install -d -m 750 -g datasets /srv/data && install -d -m 700 /srv/private"
        " && printf 7 >/srv/data/set"
    )
    proxy = hosts.behind_proxy(lab, host, password=secret)
    hosts.configure_engine(
        host, {"default-ulimits": {"nofile": {"Name": "nofile", "Soft": 1024, "Hard": 1024}}}
    )
    (fleet.folder / "config").write_text(
        "RemoteCommand tmux new -A\nRequestTTY force\nPermitLocalCommand yes\nLocalCommand echo hello\n"
        f"LocalForward {fleet.folder}/missing/socket localhost:8888\nExitOnForwardFailure yes\n"
    )
    fleet.use(f"node1 ansible_user={user} ansible_ssh_extra_args='-F {fleet.folder}/config'")
    volumes = ["/srv/data:/data:ro", "/srv/private:/private:ro"]

    said = fleet.play(
        "site", "--diff", "-v", job_src=fleet.code(train=REPORT), job_script="train.py", node_volumes=volumes
    )

    report = json.loads(fleet.result("node1", "output/report.json").read_text())
    assert report.pop("files") > 1024
    assert report == {"uid": CLOUD_ID, "data": "7", "proxy": proxy}
    assert re.findall(r"the workers cannot read (\S+)", said.text) == ["/private."]
    assert fleet.cli("exec", "node1", "--", "cat", "/data/set").stdout == "7"

    printed = fleet.cli("doctor", "--json", job_secrets={"TOKEN": secret}, job_env={"KEY": secret}).stdout
    document = json.loads(printed)
    (node,) = document["nodes"]
    assert node["system"]["name"].startswith("Debian")
    assert (node["engine"]["version"][:2], node["image"], node["python"][:4]) == (
        "26",
        lab.node_image,
        "3.11",
    )
    assert node["supervisor"] == document["controller"]["supervisor"]
    inspected = host.run(
        "docker inspect wiretrain; docker history --no-trunc $(docker images -q wiretrain-node/*)"
    )
    assert secret not in said.text + printed + inspected.stdout


def test_what_sudo_demands_is_named_with_a_remedy_that_works(fleet, disposable):
    host = disposable("node1")
    fleet.use("node1")
    host.put("/etc/sudoers.d/tty", "Defaults requiretty\n", 0o440)
    assert "-e ansible_pipelining=false" in fleet.play("provision", ok=False).text
    assert "1 node(s) up" in fleet.play("provision", ansible_pipelining=False).text

    host.run("rm /etc/sudoers.d/tty && sed -i s/NOPASSWD:// /etc/sudoers.d/lab")
    assert "Its sudo wants a password. Pass -K" in fleet.play("provision", ok=False).text


def test_a_working_node_outlives_a_flushed_firewall(lab, fleet, disposable):
    host = disposable("node1")
    fleet.use("node1")
    fleet.play("provision")
    container = fleet.inspect("node1")["Id"]
    host.run("nft flush ruleset")

    refused = fleet.play("provision", ok=False, node_shm_size="1g")

    assert "node1: Docker's rules are missing from its firewall" in refused.stderr
    assert "its node is kept" in refused.stdout
    assert "Restart Docker." in refused.stdout
    assert host.run("docker ps --all --quiet --no-trunc").stdout.split() == [container]
    host.restart_engine()
    assert "Docker's rules" not in fleet.play("provision", node_shm_size="1g").text
    assert fleet.inspect("node1")["Id"] != container


def test_routes_over_all_of_dockers_pools_and_a_narrow_uplink(lab, fleet, host):
    host.run("ip route add 172.16.0.0/12 dev eth0 && ip route add 192.168.0.0/16 dev eth0")
    # The uplink then drops each packet that is too large for it, and says nothing.
    with host.shaped(Link(mtu=1460)), unbatched(lab.services, "eth0"):
        fleet.use("node1", "node2")
        fleet.play("provision")

        assert fleet.inspect("node1")["NetworkSettings"]["Networks"]["wiretrain"]["Gateway"].startswith(
            "198.19."
        )
        assert_path(fleet, "node1", "node2", "direct")


def test_an_engine_that_remaps_users_runs_a_node_with_real_ids(lab, fleet, host):
    hosts.configure_engine(host, {"userns-remap": "lab"})
    fleet.use("node1")
    variables = {"node_image": images.import_small(lab, host)}

    assert "1 node(s) up" in fleet.play("provision", **variables).text
    assert fleet.cli("exec", "node1", "--", "touch", "/job/home/mine").status == 0
    assert host.run("stat --format=%U /var/lib/wiretrain/wiretrain/data/home/mine").stdout == "lab\n"
    assert fleet.play("provision", **variables).changed == {"node1": 0}
