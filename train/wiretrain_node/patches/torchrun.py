"""torchrun, which loads torch first and only then reads its arguments and environment from standard input.

So it can be started before its launch is known. It imports nothing of wiretrain's, as it runs in the user's
Python.
"""

from __future__ import annotations

import functools
import json
import os
import sys

from torch.distributed import run
from torch.distributed.launcher import api

# torchrun waits only 300 s for the other nodes' workers, and has no option for that. If it then takes the
# store with it, they are killed. 20 days still fit the 32 bits in which torch counts milliseconds.
EXIT_BARRIER_SECONDS = 20 * 86400


def main() -> None:
    if not (text := sys.stdin.read()):  # It is no longer wanted.
        return
    orders = json.loads(text)
    with open(orders["output"], "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(orders["env"])
    sys.argv = ["torchrun", *orders["arguments"]]
    agent = functools.partial(vars(api)["LocalElasticAgent"], exit_barrier_timeout=EXIT_BARRIER_SECONDS)
    vars(api)["LocalElasticAgent"] = agent
    run.main()


if __name__ == "__main__":
    main()
