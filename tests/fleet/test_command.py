"""The wiretrain command, beside a running job."""

import json
import os
import re
import subprocess
from pathlib import Path

import pexpect
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ..waiting import wait_for
from .checks import assert_job_advances, release, steady, steps
from .harness import environment


@pytest.mark.journey
class TestBesideAJob:
    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, shared_mesh):
        shared_mesh.cli("train", **steady("watched"), job_wait=False)
        assert_job_advances(shared_mesh)
        yield shared_mesh
        release(shared_mesh, "node1", "node2", "node3")

    def test_status_as_a_table_json_and_metrics(self, running):
        table = running.cli("status").stdout
        assert re.search(
            r"node2 +1 +10\.100\.10\.2 +(wireguard-go|kernel) +- +2/2 +2 direct +[\d.]+ [kMG]B", table
        )
        assert "Job 'watched': running" in table

        status = json.loads(running.cli("status", "--json").stdout)
        assert (
            status["job"].items()
            >= {
                "name": "watched",
                "state": "running",
                "attempt": 1,
                "launch": running.job()["launch"],
            }.items()
        )
        members = running.members("node1")
        assert [
            (n["host"], n["reachable"], n["address"], n["node_rank"], n["public_key"])
            for n in status["nodes"]
        ] == [
            (name, True, member["address"], rank, member["public_key"])
            for rank, (name, member) in enumerate(members.items())
        ]

        running.cli("status", "--prometheus", "-o", "wiretrain.prom")
        families = text_string_to_metric_families((running.folder / "wiretrain.prom").read_text())
        samples = [sample for family in families for sample in family.samples]
        assert [s.labels["state"] for s in samples if s.name == "wiretrain_job_state" and s.value] == [
            "running"
        ]
        assert sum(s.value > 0 for s in samples if s.name == "wiretrain_sent_bytes_total") == 6

    def test_logs_are_merged_and_filtered(self, running):
        merged = re.findall(r"^\[(node\d rank\d)\] step (\d+)", running.cli("logs").stdout, re.M)
        assert {source for source, _ in merged[:9]} == {"node1 rank0", "node2 rank1", "node3 rank2"}
        for flags in (["--rank", "1"], ["--host", "node2"]):
            assert set(re.findall(r"^\[(\w+ rank\d)\]", running.cli("logs", *flags).stdout, re.M)) == {
                "node2 rank1"
            }

    def test_logs_follow_the_job(self, running):
        with running.background(running.cli_command("logs", "-f")) as (_, log):
            wait_for(lambda: "rank2" in log.read_text(), "the first lines")
            future = steps(running) + 5
            wait_for(lambda: log.read_text().count(f"step {future} on") == 3, "lines that were written since")

    def test_stacks_show_where_each_worker_is(self, running):
        groups = json.loads(running.cli("stacks", "--json").stdout)["groups"]
        assert sorted(worker["rank"] for group in groups for worker in group["workers"]) == [0, 1, 2]
        assert all(any("steady.py:" in frame for frame in group["stack"]) for group in groups)

    def test_a_host_that_trains_cannot_be_readmitted(self, running):
        assert "No running job has left out node2" in running.cli("readmit", "node2", ok=False).stderr

    def test_exec_passes_text_input_and_status(self, running):
        command = running.cli_command(
            "exec", "node2", "--", "sh", "-c", 'cat; echo "$1 $WIRETRAIN_HOST"; exit 7', "-", "a  $b"
        )
        outcome = running.run(command, stdin="piped ", ok=False)
        assert (outcome.status, outcome.stdout) == (7, "piped a  $b node2\n")

    def test_a_terminal_gets_a_shell_and_live_progress(self, running):
        def on_terminal(command):
            environment = running.env | {"TERM": "xterm"}
            return pexpect.spawn(
                "env", command, cwd=running.folder, env=environment, encoding="utf-8", timeout=90
            )

        with on_terminal(running.cli_command("exec", "node3")) as shell:
            shell.expect("@wiretrain-node3:/job/src")
            shell.sendline("tty; exit")
            shell.expect("/dev/pts/")
        with on_terminal(running.cli_command("train", **steady("watched"))) as screen:
            screen.expect("attaching")
            screen.expect("node3.{0,20}Follow the job")
            screen.expect(r"\[node2 rank1\].{0,10} step \d+")
            screen.sendintr()
            screen.expect("keeps running")
        assert_job_advances(running)


@pytest.mark.journey
def test_the_command_and_the_collection_come_from_the_wheel(venv, tmp_path):
    def output(*command):
        return subprocess.check_output(
            command, cwd=tmp_path, env=environment(venv), stdin=subprocess.DEVNULL, text=True
        )

    listed = json.loads(output("ansible-galaxy", "collection", "list", "--format=json", "wiretrain.fleet"))
    (place,) = listed
    assert Path(place).is_relative_to(venv)
    assert listed[place]["wiretrain.fleet"]["version"] == output("wiretrain", "--version").split()[-1]
    assert output("python", "-c", "import wiretrain; print(wiretrain.__file__)").startswith(str(venv))


def test_host_keys_are_checked_and_no_secret_is_left(mesh):
    scratch = mesh.folder / "scratch"
    scratch.mkdir()
    mesh.env |= {"TMPDIR": str(scratch), "CLOUD_TOKEN": "from-the-environment"}
    (mesh.folder / "password").write_text("open sesame")
    (mesh.folder / "vault.yml").write_text("job_secrets: {TOKEN: from-the-vault}")
    mesh.run(["ansible-vault", "encrypt", "--vault-password-file=password", "vault.yml"])
    mesh.use("node1")
    script = "import os, time; print(os.environ['TOKEN'][::-1], 'is here'); time.sleep(900)"
    command = mesh.cli_command(
        "train",
        "-e",
        "@vault.yml",
        "--ask-vault-pass",
        job_name="vaulted",
        job_src=mesh.code(show=script),
        job_script="show.py",
    )

    with pexpect.spawn("env", command, cwd=mesh.folder, env=mesh.env, encoding="utf-8", timeout=90) as screen:
        screen.expect("Vault password:")
        screen.sendline("open sesame")
        screen.expect("from-the-vault"[::-1])
        for path in (path for path in scratch.rglob("*") if path.is_file()):
            assert not re.search(b"from-the-|sesame", path.read_bytes()), path
        mesh.cli("stop")
        screen.expect(pexpect.EOF)
    assert list(scratch.iterdir()) == []

    mesh.env["ANSIBLE_HOST_KEY_CHECKING"] = "0"
    unknown = mesh.cli(
        "up", ansible_ssh_common_args=f"-o UserKnownHostsFile={os.devnull} -o ControlPath=none", ok=False
    )
    assert "Host key verification failed" in unknown.stderr
