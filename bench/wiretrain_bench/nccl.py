"""The rate and the CPU use of NCCL's socket transport over the tunnel, beside plain TCP streams."""

from __future__ import annotations

import json
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from wiretrain_lab import Host, Lab, Link
from wiretrain_lab.cache import cached

from .results import Row, Target
from .rig import JOBS, Rig

WHEEL = "nvidia-nccl-cu13==2.29.7"  # That of torch 2.13. It keeps its symbols.
SYMBOLS = ("ncclGetUniqueId", "ncclNetSocket", "cudaGetDevice")
SCRIPT = JOBS / "nccl_ring.py"
VOLUMES = ["/srv/nccl:/nccl:ro"]
TCP = ("tcp2", "tcp8")
SETTINGS = ("default", "1x1", "1x4", "2x2", "4x4")  # By default, NCCL starts no helper thread on wg0.
LINKS = {
    "a fast link": (Link(), 8),
    "100 Mbit/s": (Link(mbit=100), 2),
    "100 Mbit/s with a 50 ms round trip": (Link(mbit=100, delay_ms=25), 2),
}


def install(hosts: Iterable[Host]) -> list[str]:
    """Put NCCL where VOLUMES finds it, and return the script's first arguments."""
    library = cached(f"{WHEEL.replace('==', '-')}.so", _download)
    for host in hosts:
        host.put("/srv/nccl/libnccl.so.2", library.read_bytes())
    rows = (line.split() for line in subprocess.check_output(["nm", library], text=True).splitlines())
    return [
        "/nccl/libnccl.so.2",
        json.dumps({row[-1]: int(row[0], 16) for row in rows if row[-1] in SYMBOLS}),
    ]


def _download(library: Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={library.parent}"]
    subprocess.run([*pip, WHEEL], check=True)
    with zipfile.ZipFile(next(library.parent.glob("*.whl"))) as wheel:
        library.write_bytes(wheel.read("nvidia/nccl/lib/libnccl.so.2"))


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig, methods = Rig(lab, 2), (*TCP, *SETTINGS)
    arguments = install(rig.hosts)
    with rig.provisioned(node_volumes=VOLUMES):
        for words, (link, steps) in LINKS.items():
            with rig.hosts[0].shaped(link):
                lines: list[Any] = rig.train(SCRIPT, *arguments, *methods * repeats, f"--steps={steps}")
            if not all(line["intact"] for line in lines):
                raise RuntimeError(f"Bytes were damaged on {words}: {lines}")
            rates, cores = (
                {method: [line[key] for line in lines if line["method"] == method] for method in methods}
                for key in ("mbit_s", "cores")
            )
            share = 100 * median(rates["default"]) / max(median(rates[method]) for method in TCP)
            yield Row(f"Each way on {words}, Mbit/s", rates, Target(share, "% of TCP", at_least=90))
            yield Row("Its cores on one host, without the tunnel's", cores)
