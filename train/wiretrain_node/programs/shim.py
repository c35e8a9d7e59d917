"""What torchrun starts for each worker. It runs the user's command, which torchrun never gets to rewrite."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    STARTUP_FILE,
    Channels,
    Event,
)

# torchrun signals the whole process group, so the script gets these itself.
RELAYED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def script_environment() -> dict[str, str]:
    if not os.environ.keys() & {"WIRETRAIN_COMPRESSION", "WIRETRAIN_GLOO_PIECES"}:
        return dict(os.environ)
    startup = (Path(__file__).parents[2] / STARTUP_FILE).parent
    paths = filter(None, [str(startup), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def main() -> None:
    channels = Channels(Path(sys.argv[2]))
    brief = channels.brief.require()
    local_rank = int(os.environ["LOCAL_RANK"])
    rank = int(os.environ["RANK"]) if brief["first_rank"] is None else brief["first_rank"] + local_rank
    who = Event(local_rank=local_rank, rank=rank)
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
