"""Seconds from the end of a job to the start of the workers of the one that was queued behind it."""

from __future__ import annotations

from collections.abc import Iterator

from wiretrain_lab import Lab

from .results import Row, Target
from .rig import STATE, Rig

SCRIPT = """
import pathlib, sys, time
home, name = pathlib.Path.home(), sys.argv[1]
(home / f"began-{name}").write_text(str(time.time()))
while not (home / "go").exists():
    time.sleep(0.05)
time.sleep(1)
(home / f"ended-{name}").write_text(str(time.time()))
"""


def part(lab: Lab, repeats: int) -> Iterator[Row]:
    rig, source = Rig(lab, 3), lab.folder / "queued"
    source.mkdir(exist_ok=True)
    (source / "job.py").write_text(SCRIPT)

    def last(event: str, number: int) -> float | None:
        times = [h.run(f"cat {STATE}/data/home/{event}-{number}", check=False).stdout for h in rig.hosts]
        return max(map(float, times)) if all(times) else None

    with rig.provisioned():
        for number in range(repeats + 1):
            job = {"job_name": f"job{number}", "job_src": str(source), "job_args": [str(number)]}
            rig.play("train", **job, job_script="job.py", job_queue=True, job_wait=False)
        for host in rig.hosts:
            host.run(f"touch {STATE}/data/home/go")
        rig.wait_for(lambda: last("ended", repeats))
        gaps = [(last("began", number + 1) or 0) - (last("ended", number) or 0) for number in range(repeats)]
    yield Row(
        "From one job's end to the next one's workers, s",
        {"wiretrain": gaps},
        Target(max(gaps), " s", at_most=10),
    )
