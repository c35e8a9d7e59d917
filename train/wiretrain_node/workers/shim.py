"""What torchrun starts for each worker. It runs the user's command, which torchrun never gets to rewrite."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels, Event

from .warm import WANTED, WarmWorker

# torchrun signals the whole process group, so the script gets these itself.
RELAYED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
REPLACES_PYTHONPATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")
NEEDS_PYTHONPATH = (
    "the image's site-packages is read-only, so wiretrain reaches its Python only through PYTHONPATH. "
    "job_command must keep what that holds, as in PYTHONPATH=.:$PYTHONPATH."
)


def script_environment(channels: Channels) -> dict[str, str]:
    brief = channels.brief.require()
    return {
        **os.environ,
        **({"WIRETRAIN_CHECKPOINT_DIR": folder} if (folder := brief["checkpoint_dir"]) else {}),
        "WIRETRAIN_EVENTS_PIPE": str(channels.events),
        "WIRETRAIN_RESUMES": str(int(brief["resumes"])),
    }


def command() -> None:
    """Become job_command."""
    channels = Channels(Path(sys.argv[2]))
    brief = channels.brief.require()
    _check_pythonpath(channels, " ".join(brief["command"]))
    os.chdir(brief["folder"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a pipeline would inherit that.
    os.execve(
        brief["command"][0], brief["command"], {"PYTHONUNBUFFERED": "1", **script_environment(channels)}
    )


def _check_pythonpath(channels: Channels, text: str) -> None:
    from .environment import survives_pythonpath  # Not at the top, as it would delay each worker.

    if survives_pythonpath():
        return
    needs_patches = "WIRETRAIN_COMPRESSION" in os.environ or "WIRETRAIN_ROUNDS" in os.environ
    replaces = REPLACES_PYTHONPATH.search(text)
    if needs_patches and replaces:
        channels.tell(Event(problem=NEEDS_PYTHONPATH, reason="refused"))
        sys.exit(1)
    if needs_patches or replaces:  # A script that the command calls may replace it out of sight.
        channels.tell(Event(warning=NEEDS_PYTHONPATH))


def _stand_by(wanted: str) -> WarmWorker:
    """Until torchrun would have started this shim."""
    for number in RELAYED_SIGNALS:  # A cold worker inherits none of them as ignored.
        signal.signal(number, signal.SIG_DFL)
    worker = WarmWorker(wanted)
    if not (text := sys.stdin.read()):
        worker.dismiss()
        sys.exit()
    orders = json.loads(text)
    os.environ.update(orders["env"])
    with open(orders["output"], "ab") as output:
        os.dup2(output.fileno(), 2)
    return worker


def main() -> None:
    warm = _stand_by(wanted) if (wanted := os.environ.pop(WANTED, None)) else None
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
    path = channels.output(channels.worker(local_rank))
    with path.open("a") as output:
        if given == planned:
            words = [sys.executable, "-u", *brief["command"]]
            env = {**script_environment(channels), "WIRETRAIN_WORKER_OF": str(brief["world_size"])}
            status = warm.run(brief, env, path) if warm else None
            if status is None and signals:
                status = -signals[0]
            elif status is None:
                status = subprocess.call(words, cwd=brief["folder"], env=env, stdout=output, stderr=output)
        else:
            print(f"torchrun made this worker {given}, not {planned}. Check the hosts' clocks.", file=output)
            status = 1
    channels.tell({**who, "status": status, "signalled": signal.SIGTERM in signals})
    sys.exit(status if status >= 0 else 128 - status)
