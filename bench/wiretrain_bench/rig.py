"""wiretrain on the first hosts of a lab, driven as a user would."""

from __future__ import annotations

import json
import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JOB_RECORD, JobRecord
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import LaunchDir
from wiretrain_lab import Lab, Link

ROOT = Path(__file__).resolve().parents[2]
JOBS = Path(__file__).parent / "jobs"
EXAMPLES = ROOT / "train" / "examples"
STATE = "/var/lib/wiretrain/wiretrain"
LONGEST_SECONDS = 1800
DEFAULT_LINK = Link()

T = TypeVar("T")
Metrics = list[dict[str, float]]


def parse_metrics(text: str) -> Metrics:
    return [json.loads(line) for line in text.splitlines()]


def environment() -> dict[str, str]:
    return {**os.environ, "ANSIBLE_CONFIG": str(ROOT / "ansible.cfg")}


def timed(command: Sequence[str], folder: Path) -> float:
    began = time.monotonic()
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=LONGEST_SECONDS,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr}")
    return time.monotonic() - began


class Results(NamedTuple):
    """What was fetched from one host."""

    folder: Path

    def metrics(self) -> Metrics:
        return parse_metrics((self.folder / "output" / "metrics.jsonl").read_text())

    def record(self) -> JobRecord:
        (launch,) = self.folder.glob("logs/*")
        return LaunchDir(launch).result.require()


class Rig:
    def __init__(self, lab: Lab, size: int, *, start: bool = True) -> None:
        if start:  # Which a lab cannot do while a host is in a site.
            lab.up(hosts=size)
        self.lab, self.hosts = lab, lab.hosts[:size]
        self.inventory = lab.folder / f"inventory-{size}"
        others = {host.name for host in (*lab.hosts[size:], *lab.pods)}
        lines = lab.inventory.read_text().splitlines()
        self.inventory.write_text("".join(f"{line}\n" for line in lines if line.split(" ")[0] not in others))

    def playbook(self, name: str, **variables: Any) -> list[str]:
        path = ROOT / "playbooks" / f"{name}.yml"
        return ["ansible-playbook", str(path), "-i", str(self.inventory), "-e", json.dumps(variables)]

    def play(self, name: str, **variables: Any) -> float:
        return timed(self.playbook(name, **variables), self.lab.folder)

    def wait_for(self, condition: Callable[[], T | Literal[False] | None]) -> T:
        deadline = time.monotonic() + LONGEST_SECONDS / 3
        while not (found := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError("A benchmark's job has not come as far as it should.")
            time.sleep(2)
        return found

    def record(self) -> JobRecord:
        """The first host's."""
        return JOB_RECORD.decode(
            self.hosts[0].run(f"cat {STATE}/control/job.json").stdout.encode(), name="job"
        )

    def ping(self, *arguments: str) -> float:
        return timed(["ansible", "all", "-i", str(self.inventory), "-m", "ping", *arguments], self.lab.folder)

    def pings(self) -> dict[str, Callable[[], float]]:
        """As Ansible comes, and with pipelining, which the playbooks turn on for themselves."""
        return {"ping": self.ping, "pipelined ping": partial(self.ping, "-e", "ansible_pipelining=true")}

    def job(self, script: Path, *arguments: str, **variables: Any) -> Results:
        name = uuid.uuid4().hex[:8]  # So that nothing resumes.
        self.play(
            "train",
            job_name=name,
            job_src=str(script.parent),
            job_script=script.name,
            job_args=arguments,
            job_fetch=["metrics.jsonl"],
            **variables,
        )
        return Results(self.lab.folder / "results" / name / self.hosts[0].name)

    def train(self, script: Path, *arguments: str, **variables: Any) -> Metrics:
        return self.job(script, *arguments, **variables).metrics()

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """Leave the hosts without a container, whatever happens in the block."""
        try:
            yield
        finally:
            for host in self.hosts:
                host.run(
                    "docker ps -aq | xargs -r docker rm -f; docker network prune -f; "
                    "rm -rf /var/lib/wiretrain"
                )

    @contextmanager
    def provisioned(self, *, mtu: int = DEFAULT_LINK.mtu, **variables: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for host in self.hosts:
                stack.enter_context(host.shaped(Link(mtu=mtu)))
            stack.enter_context(self.cleared())
            self.play("provision", **variables)
            yield
