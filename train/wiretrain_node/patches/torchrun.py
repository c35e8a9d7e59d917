"""torchrun, which loads torch first and only then reads its arguments and environment from standard input.

So it can be started before its launch is known.
"""

from __future__ import annotations

import json
import os
import sys

from torch.distributed import run

from wiretrain_node.patches import table


def main() -> None:
    if not (text := sys.stdin.read()):  # It is no longer wanted.
        return
    orders = json.loads(text)
    with open(orders["output"], "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(orders["env"], WIRETRAIN_EVENTS_PIPE=orders["events"])
    sys.argv = ["torchrun", *orders["arguments"]]
    table.apply({table.EXIT_BARRIER})  # Only now is there a launch to tell of a loss.
    run.main()


if __name__ == "__main__":
    main()
