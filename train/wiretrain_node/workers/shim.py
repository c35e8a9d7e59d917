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


def script_environment(channels: Channels) -> dict[str, str]:
    startup = (Path(__file__).parents[2] / STARTUP_FILE).parent
    paths = filter(None, [str(startup), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "WIRETRAIN_EVENTS_PIPE": str(channels.events),
        "WIRETRAIN_RESUMES": str(int(channels.brief.require()["resumes"])),
    }


def command() -> None:
    """Become job_command."""
    channels = Channels(Path(sys.argv[2]))
    brief = channels.brief.require()
    os.chdir(brief["folder"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a pipeline would inherit that.
    os.execve(
        brief["command"][0], brief["command"], {"PYTHONUNBUFFERED": "1", **script_environment(channels)}
    )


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
            words = [sys.executable, "-u", *brief["command"]]
            env = {**script_environment(channels), "WIRETRAIN_WORKER_OF": str(brief["world_size"])}
            status = subprocess.call(words, cwd=brief["folder"], env=env, stdout=output, stderr=output)
        else:
            print(f"torchrun made this worker {given}, not {planned}. Check the hosts' clocks.", file=output)
            status = 1
    channels.tell({**who, "status": status, "signalled": signal.SIGTERM in signals})
    sys.exit(status if status >= 0 else 128 - status)
