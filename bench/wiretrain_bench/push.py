"""How much longer a push to three hosts takes than a push to one, where the controller's link is slow."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from wiretrain_lab import Lab
from wiretrain_lab.commands import as_root

from .results import Row, Target, alternate, ratio
from .rig import STATE, Rig, timed

FILES, FILE_BYTES = 8, 50_000_000
MBIT = 100


@contextmanager
def slow_controller(lab: Lab) -> Iterator[None]:
    """Only what this machine sends passes the bridge's own queue, and not what hosts send each other."""
    bridge = f"br-{str(lab.engine.inspect('network', lab.name))[:12]}"
    tc = [*as_root("slow the lab's bridge"), "tc", "qdisc"]
    limit = ["tbf", "rate", f"{MBIT}mbit", "burst", "128k", "latency", "100ms"]
    subprocess.run([*tc, "add", "dev", bridge, "root", *limit], check=True)
    try:
        yield
    finally:
        subprocess.run([*tc, "del", "dev", bridge, "root"], check=True)


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig, folder = Rig(lab, 3), lab.folder / "dataset"
    folder.mkdir()
    for number in range(FILES):
        (folder / f"shard-{number}").write_bytes(os.urandom(FILE_BYTES))

    def push(*options: str) -> float:
        for host in rig.hosts:
            host.run(f"rm -rf {STATE}/data/*/{folder.name}")
        return timed(["wiretrain", "push", "-i", str(rig.inventory), *options, str(folder)], lab.folder)

    with rig.provisioned():
        push()  # The first installs rsync.
        with slow_controller(lab):
            runs = alternate(
                {"one host": partial(push, "--limit=node1"), "three": partial(push)}, repeats=repeats
            )
    target = Target(ratio(runs, "three", "one host"), "x", at_most=1.4)
    yield Row(f"Pushing {FILES * FILE_BYTES // 10**6} MB at {MBIT} Mbit/s, s", runs, target)
