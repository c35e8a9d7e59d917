"""Drives the lab as a user would: through ansible-playbook, the wiretrain command and the hosts' shells."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import textwrap
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..waiting import wait_for

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
JOBS = Path(__file__).parent / "jobs"
STATE = "/var/lib/wiretrain/wiretrain"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def changed(self):
        return {host: int(n) for host, n in re.findall(r"^(\S+) +: ok=\d+ +changed=(\d+)", self.stdout, re.M)}

    @property
    def changed_tasks(self):
        tasks = re.findall(r"^TASK \[(.*?)\] \*+\n(.*?)(?=^TASK|^PLAY)", self.stdout, re.M | re.S)
        return {
            (task, host) for task, body in tasks for host in re.findall(r"^changed: \[(\S+?)\]", body, re.M)
        }


def install(wheel, venv):
    """Make a venv with the wheel, in a second or two, as it borrows the dependencies from the tests' own."""
    uv = [BIN / "uv", "--quiet", "--no-cache", "--offline"]
    python = venv / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "--no-deps", "--compile", wheel], check=True)
    # Python reads no .pth files in a folder that is added like this, so the checkout stays off the path.
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for script in BIN.glob("ansible*"):
        copy = venv / "bin" / script.name
        copy.write_text(f"#!{python}\n{script.read_text()}")
        copy.chmod(0o755)
    return venv


def environment(venv):
    """Of a user who has activated the venv, with no setting that could lead to the checkout."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("ANSIBLE_", "PYTHONPATH"))
    }
    return inherited | {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}


@contextmanager
def lab_in(folder, venv, *options):
    def wiretrain(*words):
        subprocess.run(["wiretrain", *words], cwd=folder, env=environment(venv), check=True)

    try:
        wiretrain("lab", "up", *options)
        yield folder
    finally:
        wiretrain("lab", "down")


class Fleet:
    """A lab, seen from one working folder by a user who has installed wiretrain in `venv`."""

    def __init__(self, lab, folder, venv):
        self.lab, self.folder, self.venv = lab, folder, venv
        self.inventory = lab.inventory
        self.env = {
            **environment(venv),
            **lab.engine.env,
            "ANSIBLE_HOME": str(folder / ".ansible"),
            # A socket's path is short, and tmp_path is not.
            "ANSIBLE_SSH_CONTROL_PATH_DIR": f"/tmp/wiretrain-ssh-{os.getpid()}",
        }
        self.ssh_user = re.search("ansible_user=(.*)", lab.inventory.read_text())[1]
        self._files = 0

    def use(self, *hosts, extra="", net=None):
        """Write an inventory of some hosts. Each is a lab host's name, which variables may follow."""
        lines = []
        for host in hosts:
            name, _, variables = host.partition(" ")
            ssh = net.ssh_variables(name) if net else f"ansible_host={self.lab.host(name).address}"
            lines.append(f"{name} {ssh} {variables}")
        shared = self.lab.inventory.read_text().partition("[all:vars]")[2]
        self.inventory = self.folder / "inventory"
        self.inventory.write_text("\n".join(["[gpus]", *lines, extra, "[all:vars]" + shared]))

    def code(self, **files):
        """Write job_src. A name without a dot is a script."""
        for name, text in files.items():
            path = self.folder / "src" / (name if "." in name else f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        return str(self.folder / "src")

    def playbook_command(self, name, *flags, **variables):
        return ["ansible-playbook", f"wiretrain.fleet.{name}", *self._options(variables), *flags]

    def cli_command(self, verb, *flags, **variables):
        return ["wiretrain", verb, *self._options(variables), *flags]

    def play(self, name, *flags, ok=True, **variables):
        return self.run(self.playbook_command(name, *flags, **variables), ok=ok)

    def cli(self, verb, *flags, ok=True, **variables):
        return self.run(self.cli_command(verb, *flags, **variables), ok=ok)

    def run(self, command, *, ok=True, stdin="", timeout=600):
        """`ok` says whether the command must succeed or fail; None allows either."""
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        outcome = Outcome(done.returncode, done.stdout, done.stderr)
        assert ok is None or (done.returncode == 0) == ok, f"exit {done.returncode}:\n{outcome.text[-6000:]}"
        return outcome

    @contextmanager
    def background(self, command):
        """Yield the process, in a group of its own, and the file that gets its output."""
        self._files += 1
        log = self.folder / f"background-{self._files}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )
        try:
            yield process, log
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def node(self, host, command, *, user="0", mesh="wiretrain", check=True):
        """Run a shell command in a host's container."""
        return self.lab.host(host).run(
            f"docker exec -u {user} {mesh} sh -c {shlex.quote(command)}", check=check
        )

    def ask(self, host, op="status", **request):
        """What a node's supervisor answers, or None."""
        client = (
            "import socket, sys; s = socket.socket(socket.AF_UNIX);"
            f"s.connect('{STATE}/control/supervisor.sock'); s.sendall(sys.stdin.buffer.read());"
            "print(s.makefile().readline())"
        )
        line = json.dumps({"version": 1, "op": op, **request}) + "\n"
        answer = self.lab.host(host).run(f'python3 -S -c "{client}"', input=line, check=False).stdout
        return json.loads(answer.strip() or "null")

    def log(self, host, job="default"):
        """The latest launch's log, as it lies on the host."""
        return (
            self.lab.host(host)
            .run(f'cat "$(ls -d {STATE}/data/jobs/{job}/logs/* | tail -1)"/output-*.log', check=False)
            .stdout
        )

    def inspect(self, host, mesh="wiretrain"):
        return json.loads(self.lab.host(host).run(f"docker container inspect {mesh}").stdout)[0]

    def stored(self, host, path):
        """A document in the host's state folder, or None."""
        return json.loads(self.lab.host(host).run(f"cat {STATE}/{path}", check=False).stdout or "null")

    def members(self, host):
        return self.stored(host, "mesh/members.json")["table"]["members"]

    def job(self, host="node1"):
        return self.stored(host, "control/job.json")

    def await_job(self, state, host="node1", seconds=90):
        return wait_for(
            lambda: (job := self.job(host)) and job["state"] == state and job, f"a {state} job", seconds
        )

    def result(self, host, path, job="default"):
        return self.folder / "results" / job / host / path

    def _options(self, variables):
        if not variables:
            return ["-i", str(self.inventory)]
        self._files += 1
        path = self.folder / f"vars-{self._files}.json"
        path.write_text(json.dumps(variables))
        return ["-i", str(self.inventory), "-e", f"@{path}"]


def wipe(lab):
    """Take every mesh off the hosts, much faster than a reinstall. Packages and image layers stay."""
    for host in lab.hosts:
        host.run("docker ps -aq | xargs -r docker rm -f; docker network prune -f; rm -rf /var/lib/wiretrain")
