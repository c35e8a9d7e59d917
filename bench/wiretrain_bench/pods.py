"""Pods: an exchange beside plain ssh on the same link, and islands beside those of ordinary hosts."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from wiretrain_lab import Host, Lab, Link, Pod, Site

from .islands import EQUAL, Run, Trial
from .results import Row, Target, alternate, ratio
from .rig import EXAMPLES, JOBS, Rig

MBIT, BYTES, STEPS = 100, 100_000_000, 500
# From the request to the last byte, on a login that stands.
PLAIN_SSH = """
import subprocess, sys, time
command = f"echo ready; read go; head -c {sys.argv[1]} /dev/zero"
ssh = subprocess.Popen([*sys.argv[2:], command], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
while ssh.stdout.readline() not in (b"ready\\n", b""):
    pass
began = time.monotonic()
count = len(ssh.communicate(b"go\\n")[0])
print(count * 8 / 1e6 / (time.monotonic() - began))
"""


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    lab.up(hosts=3, pods=2)
    yield from _exchange(lab, repeats)
    source = lab.folder / "src"
    source.mkdir(exist_ok=True)
    for path in (EXAMPLES / "gpt.py", JOBS / "paced_gpt.py"):
        shutil.copy(path, source)
    with lab.wired(home=Site("node3", nat="random")) as net:
        behind_nat = f"node3 {net.ssh_variables('node3')}"
        runs = {"pods": _train(lab, [*lab.pods, lab.host("node3")], repeats, behind_nat)}
    runs["ordinary hosts"] = _train(lab, lab.hosts[:3], repeats)
    speeds = {name: [run.speed(3) for run in each] for name, each in runs.items()}
    target = Target(100 * ratio(speeds, "pods", "ordinary hosts"), "%", at_least=95)
    yield Row(f"Three islands at {MBIT} Mbit/s, steps a second", speeds, target)
    yield Row("Their last loss", {name: [run.loss for run in each] for name, each in runs.items()})


@contextmanager
def _provisioned(lab: Lab, hosts: Sequence[Host | Pod], *lines: str) -> Iterator[Rig]:
    """`lines` take the place of the lab's own for those hosts."""
    rig = Rig(lab, 3, start=False)
    head, mark, shared = lab.inventory.read_text().partition("[all:vars]")
    known = {line.split()[0]: line for line in (*head.splitlines(), *lines) if line}
    rig.inventory.write_text("\n".join(["[gpus]", *(known[host.name] for host in hosts), mark + shared]))
    rig.hosts = list(hosts)  # type: ignore[arg-type]
    rig.play("provision")
    yield rig
    rig.play("teardown", mesh_teardown=True, mesh_purge=True)


def _train(lab: Lab, hosts: Sequence[Host | Pod], repeats: int, *lines: str) -> list[Run]:
    with _provisioned(lab, hosts, *lines) as rig, ExitStack() as links:
        for host in hosts:
            links.enter_context(host.shaped(Link(mbit=MBIT)))
        return [Trial(rig, "").run("islands", seed, STEPS, EQUAL) for seed in range(repeats)]


def _exchange(lab: Lab, repeats: int) -> Iterator[Row]:
    sender, receiver = lab.pods[:2]
    receiver.put("/root/key", lab.credentials.private_key.read_bytes(), 0o600)
    receiver.put("/root/known_hosts", lab.credentials.known_hosts.read_bytes())
    ssh = f"ssh -i/root/key -oUserKnownHostsFile=/root/known_hosts -p{sender.ssh_port} {sender.address}"

    def plain() -> float:
        return float(receiver.run(f"python3 - {BYTES} {ssh}", input=PLAIN_SSH).stdout)

    def exchange(rig: Rig) -> float:
        receiver.run("rm -f /job/output/rate; touch /job/output/go")
        return float(rig.wait_for(lambda: receiver.run("cat /job/output/rate", check=False).stdout))

    with _provisioned(lab, [sender, receiver]) as rig:
        command = f"python3 fetch_blob.py 10.100.10.1 {BYTES}"
        rig.play("train", job_src=str(JOBS), job_command=command, job_islands=True, job_wait=False)
        rig.wait_for(lambda: not any(p.run("ls /job/output/ready", check=False).returncode for p in lab.pods))
        for mbit, round_trip in ((MBIT, 0), (MBIT, 50), (None, 50)):
            with sender.shaped(Link(mbit=mbit, delay_ms=round_trip / 2)):
                runs = alternate(
                    {"plain ssh": partial(plain), "wiretrain": partial(exchange, rig)}, repeats=repeats
                )
            target = Target(100 * ratio(runs, "wiretrain", "plain ssh"), "%", at_least=90)
            yield Row(
                f"An exchange at {mbit or 'unlimited'} Mbit/s, {round_trip} ms round trip, Mbit/s",
                runs,
                target,
            )
        rig.play("stop")
