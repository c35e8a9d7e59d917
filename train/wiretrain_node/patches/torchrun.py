"""torchrun, which loads torch first and only then reads its arguments and environment from standard input.

So it can be started before its attempt is known.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys

from wiretrain_node.patches import shims, table


def take_orders() -> list[str]:
    """Return the GPUs that are to be checked first."""
    if not (text := sys.stdin.read()):  # It is no longer wanted.
        sys.exit()
    orders = json.loads(text)
    with open(orders["output"], "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(orders["env"], WIRETRAIN_EVENTS_PIPE=orders["events"])
    sys.argv = ["torchrun", *orders["arguments"]]
    return list(orders["gpus"])


def main() -> None:
    if wanted := os.environ.get("WIRETRAIN_WARM"):
        shims.start(*json.loads(wanted)["shims"])
        del os.environ["WIRETRAIN_WARM"]
    try:
        from torch.distributed import run

        from wiretrain_node.patches import gpu_check
    finally:  # Until then, an error has nowhere to go.
        gpus = take_orders()
    if gpus:
        arguments = os.environ["WIRETRAIN_EVENTS_PIPE"], gpus
        check = multiprocessing.get_context("fork").Process(target=gpu_check.main, args=arguments)
        check.start()
        check.join()
        if check.exitcode:
            sys.exit(1)
    # Only now is there a launch to tell of a loss.
    table.apply({table.EXIT_BARRIER, table.PAUSES, table.WARM, *table.of_the_node(os.environ)})
    run.main()


if __name__ == "__main__":
    main()
