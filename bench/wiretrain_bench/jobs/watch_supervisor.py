"""In a node: prints what the supervisor, with the commands that it runs, takes over some seconds."""

import json
import os
import sys
import time
from pathlib import Path

SECONDS = float(sys.argv[1])
SUPERVISOR = next(
    process
    for process in Path("/proc").glob("[0-9]*")
    if process.name != "1" and (process / "cmdline").read_bytes().endswith(b"supervise\0")
)


def usage() -> tuple[float, int]:
    """Seconds of CPU, and resident bytes."""
    fields = (SUPERVISOR / "stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf(
        "SC_PAGE_SIZE"
    )


before, _ = usage()
time.sleep(SECONDS)
after, resident = usage()
print(json.dumps({"percent": 100 * (after - before) / SECONDS, "megabytes": resident / 1e6}))
