"""A project of nanoGPT's shape, from its own folder: a preparation script, ignored data and its own flags."""

import json
import os
import re
import socket
import sys
import textwrap
from urllib.request import urlopen

import pexpect
import pytest

from wiretrain_lab import Link

from ..waiting import wait_for
from .harness import STATE

TRAIN = """
    import os, sys, time
    print("arguments", sys.argv[1:], os.environ["MODE"], os.environ["KEPT"], os.environ["TOKEN"][::-1])
    print("read", open("/job/data/text/input.txt").read(), open("train.bin").read())
    for step in range(0, 101, 5):
        print(f"\\r{step:3}%|bar|", end="", file=sys.stderr)
        time.sleep(float(os.environ.get("PACE", 0)))
    open("/job/output/model.pt", "w").close()
"""
PROJECT = """
    inventory: {inventory}
    job_setup: python prepare.py
    job_env: {{KEPT: kept, MODE: file}}
"""


@pytest.fixture
def project(mesh):
    files = {"train": TRAIN, "prepare": "open('train.bin', 'w').write('tokens')", ".gitignore": "text/\n"}
    mesh.code(
        **files, **{"wiretrain.yml": PROJECT.format(inventory=mesh.inventory), "text/input.txt": "To be"}
    )
    mesh.folder /= "src"
    mesh.env["TOKEN"] = "sesame"
    return mesh


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetched(url):
    try:
        with urlopen(url, timeout=10) as response:
            return response.read().decode()
    except OSError:
        return None


@pytest.mark.journey
def test_init_push_run_look_back_and_forward(project, tmp_path):
    def wiretrain(*words, ok=True):
        return project.run(["wiretrain", *words], ok=ok)

    assert "_wiretrain_completion" in wiretrain("completion", "bash").stdout
    config, inventory = tmp_path / "ssh_config", tmp_path / "inventory"
    key, known_hosts = project.lab.credentials.private_key, tmp_path / "known_hosts"
    aliases = "".join(f"Host {host.name}\nHostName {host.address}\n" for host in project.lab.hosts)
    config.write_text(
        f"User {project.ssh_user}\nIdentityFile {key}\nUserKnownHostsFile {known_hosts}\n{aliases}"
    )
    wiretrain("init", "--yes", "-F", config, "-o", inventory, "node1", "node2", "node3")
    with inventory.open("a") as stream:
        stream.writelines(re.findall(r"^(?:node_|ansible_python).*\n", project.inventory.read_text(), re.M))
    (project.folder / "wiretrain.yml").write_text(textwrap.dedent(PROJECT).format(inventory=inventory))
    project.env["ANSIBLE_SSH_CONTROL_PATH_DIR"] += "-init"  # So that ssh logs in with what init has written.
    assert re.search(r"node3 .*10\.100\.10\.3", wiretrain("plan").stdout)

    assert "/job/data/text is whole on node1, node2, node3" in wiretrain("push", "text").stdout

    own = ["--lr", "3e-4", "--name", "{{ a }} $b", ""]
    options = ["--name", "gpt", "--env", "MODE=typed", "--secret", "TOKEN", "-e", "@private.yml"]
    (project.folder / "private.yml").write_text("job_secrets: {OTHER: hidden}")
    said = wiretrain("run", *options, "train.py", *own).text
    print(said)
    assert said.count(f"arguments {own} typed kept emases") == said.count("read To be tokens") == 3
    assert re.findall(r"(\d+)%\|bar", said) == ["100"] * 3
    ours = [line for line in said.splitlines() if not re.match(r"\[node\d rank", line)]
    assert len(ours) <= 24
    assert "Results are in results/gpt" in said
    assert "Left out of job_src: private.yml, text/, wiretrain.yml." in said
    assert "`wiretrain stop`" in said
    assert (project.folder / "results/gpt/node3/output/model.pt").exists()

    server = "python -m http.server --bind 127.0.0.1 --directory /job/data/text 8000"
    wiretrain("train", "--name", "serve", "--detach", "--command", server)
    *_, trained, serving = json.loads(wiretrain("jobs", "--json").stdout)["jobs"]
    assert (trained["name"], trained["state"], serving["state"], serving["ended"]) == (
        "gpt",
        "succeeded",
        "running",
        None,
    )
    assert wiretrain("logs", "--launch", trained["launch"][:4], "--rank=2").stdout.count("To be") == 1
    assert re.search("'serve' .* was left alone", wiretrain("stop", "--name", "gpt", ok=False).stderr)

    host, port = project.lab.host("node2"), free_port()
    listeners = host.run("ss --listening --tcp --udp --numeric").stdout
    with project.background(project.cli_command("forward", "node2", f"{port}:8000")) as (_, log):
        wait_for(lambda: f"http://127.0.0.1:{port}" in log.read_text(), "the forward")
        assert wait_for(lambda: fetched(f"http://127.0.0.1:{port}/input.txt"), "the file") == "To be"
        assert host.run("ss --listening --tcp --udp --numeric").stdout == listeners
    wiretrain("stop")


def test_a_progress_bar_is_redrawn_on_a_terminal(project):
    project.run(["wiretrain", "push", "--replace", "text"])
    command = ["train", "--name=bar", "--secret=TOKEN", "--env=PACE=1", "train.py"]
    environment = project.env | {"TERM": "xterm"}
    with pexpect.spawn(
        "env", ["wiretrain", *command], cwd=project.folder, env=environment, encoding="utf-8", timeout=120
    ) as screen:
        screen.expect(pexpect.EOF)

    assert len(set(re.findall(r"(\d+)%\|bar", screen.before))) > 3
    assert project.log("node1", "bar").count("|bar|") <= 2


def test_a_push_resumes_mends_deletes_and_checks_for_room(mesh):
    folder, place = mesh.folder / "my set", f"{STATE}/data/data/set"
    (folder / "deep").mkdir(parents=True)
    (folder / "deep/odd\nname *é").write_text("small")
    (folder / "large").write_bytes(os.urandom(60 << 20))
    (folder / "link").symlink_to("large")
    versions = f"{STATE}/data/versions/set"
    first, _, last = mesh.lab.hosts
    listing = "find . -printf '%p %y %l\\n' | LC_ALL=C sort; find . -type f -exec md5sum {} + | LC_ALL=C sort"

    def received():
        return int(first.run("cat /sys/class/net/eth0/statistics/rx_bytes").stdout)

    def assert_equal():
        ours = mesh.run(["sh", "-c", f"cd 'my set'; {listing}"]).stdout
        assert [host.run(f"cd {place}; {listing}").stdout for host in mesh.lab.hosts] == [ours] * 3

    with first.shaped(Link(mbit=40)), mesh.background(mesh.cli_command("push", "my set", "set")) as (push, _):
        wait_for(lambda: first.run(f"find {versions} -size +30M", check=False).stdout, "half of the upload")
        push.terminate()
        push.wait(60)
    wait_for(
        lambda: first.run(f"ls {versions}/*/.wiretrain-partial", check=False).stdout, "the upload to end"
    )
    warned = mesh.cli("train", "--check").stderr
    assert "No push of set has finished" in warned
    before = received()
    mesh.cli("push", "my set", "set")
    assert received() - before < 40 << 20
    assert_equal()

    last.run(
        f"cd {place}; touch -r large stale; echo damage | dd of=large conv=notrunc; touch -r stale large"
    )
    assert "Would delete 1 file(s):\n  stale" in mesh.cli("push", "--check", "my set", "set").stdout
    assert "1 file(s) were sent and 1 deleted" in mesh.cli("push", "my set", "set").stdout
    assert_equal()
    assert set(mesh.play("push", push_src="my set", push_name="set").changed.values()) == {0}

    with (folder / "huge").open("wb") as sparse:
        sparse.truncate(8 << 40)
    assert "GB are free" in mesh.cli("push", "my set", "set", ok=False).stderr
    assert last.run(f"ls {place}").stdout.split() == ["deep", "large", "link"]


def test_a_real_tensorboard_is_reached(lab, fleet, tmp_path):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--python-version=3.11"]
    fleet.run([*pip, "--dest=wheels", "tensorboard"])
    wheels = lab.services.publish(tmp_path / "wheels", "board")
    index = f"--no-index --trusted-host {lab.services.fqdn} -f {wheels}/"
    script = """
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("/job/output/runs") as writer:
            writer.add_scalar("loss", 2.5, 7)
    """
    fleet.use("node1")
    board = "python train.py && tensorboard --logdir /job/output --port 6006"
    fleet.cli(
        "run",
        "--detach",
        "--command",
        board,
        job_src=fleet.code(train=script),
        job_setup=f"pip install {index} tensorboard",
    )

    port = free_port()
    with fleet.background(fleet.cli_command("forward", "node1", f"{port}:6006")):
        scalars = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=runs&tag=loss"
        assert json.loads(wait_for(lambda: fetched(scalars), "the scalars", 180))[0][1:] == [7, 2.5]
        assert "TensorBoard" in fetched(f"http://127.0.0.1:{port}/")
    fleet.cli("stop")


def test_a_run_passes_over_provisioning_only_while_nothing_has_drifted(fleet):
    def provisions(**variables):
        return (
            "Run the container"
            in fleet.play("site", job_src=fleet.code(a=""), job_script="a.py", **variables).text
        )

    fleet.use("node1", "node2")
    assert [provisions(), provisions()] == [True, False]
    fleet.lab.host("node2").run("docker update --restart=no wiretrain")
    assert [provisions(), provisions(node_shm_size="1g"), provisions(node_shm_size="1g")] == [
        True,
        True,
        False,
    ]
