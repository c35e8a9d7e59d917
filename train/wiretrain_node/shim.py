"""What torchrun starts for each worker. It runs the user's command, which torchrun never gets to rewrite."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

from .formats import COMPRESSION_STARTUP

# torchrun signals the whole process group, so the script gets these itself.
RELAYED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class Brief(TypedDict):
    command: list[str]
    folder: str
    first_rank: int | None  # None where the rendezvous gives the ranks.
    world_size: int


class Channels:
    """The files through which the shims and their supervisor talk."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.brief = root / "brief.json"
        self.events = root / "events"

    def output(self, source: str) -> Path:
        return self.root / source

    def worker(self, local_rank: int) -> str:
        return f"worker{local_rank}"

    def tell(self, event: dict[str, object]) -> None:
        with self.events.open("a") as stream:
            stream.write(json.dumps(event) + "\n")


def script_environment() -> dict[str, str]:
    if not os.environ.keys() & {"WIRETRAIN_COMPRESSION", "WIRETRAIN_GLOO_PIECES"}:
        return dict(os.environ)
    startup = (Path(__file__).parents[1] / COMPRESSION_STARTUP).parent
    paths = filter(None, [str(startup), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def main() -> None:
    channels = Channels(Path(sys.argv[2]))
    brief: Brief = json.loads(channels.brief.read_bytes())
    local_rank = int(os.environ["LOCAL_RANK"])
    rank = int(os.environ["RANK"]) if brief["first_rank"] is None else brief["first_rank"] + local_rank
    who: dict[str, object] = {"local_rank": local_rank, "rank": rank}
    planned = f"rank {rank} of {brief['world_size']}"
    given = f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}"
    signals: list[int] = []
    for number in RELAYED_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))

    channels.tell(who)
    with channels.output(channels.worker(local_rank)).open("a") as output:
        if given == planned:
            command = [sys.executable, "-u", *brief["command"]]
            status = subprocess.call(
                command, cwd=brief["folder"], env=script_environment(), stdout=output, stderr=output
            )
        else:
            print(f"torchrun made this worker {given}, not {planned}. Check the hosts' clocks.", file=output)
            status = 1
    channels.tell({**who, "status": status, "signalled": signal.SIGTERM in signals})
    sys.exit(status if status >= 0 else 128 - status)
