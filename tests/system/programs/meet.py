"""Holds a real rendezvous among many nodes, with a thread in place of each torchrun.

The arguments are a JSON file that maps each host to its torchrun arguments, and the file to write to.
"""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry


def handler_for(arguments):
    """The steps that torchrun takes from its command line to its handler."""
    config, _, _ = run.config_from_args(run.parse_args([*arguments, "never-run.py"]))
    parameters = RendezvousParameters(
        backend=config.rdzv_backend,
        endpoint=config.rdzv_endpoint,
        run_id=config.run_id,
        min_nodes=config.min_nodes,
        max_nodes=config.max_nodes,
        local_addr=config.local_addr,
        **config.rdzv_configs,
    )
    return registry.get_rendezvous_handler(parameters)


def join(handler):
    world = handler.next_rendezvous()
    master = socket.gethostbyname(world.bootstrap_store_info.master_addr)
    return {"rank": world.rank, "size": world.world_size, "master": master}


def main():
    hosts = json.loads(Path(sys.argv[1]).read_text())
    handlers = {name: handler_for(arguments) for name, arguments in hosts.items()}
    arrivals = list(reversed(handlers))  # So that the order of arrival cannot explain the ranks.
    with ThreadPoolExecutor(len(hosts)) as pool:
        worlds = dict(zip(arrivals, pool.map(join, map(handlers.get, arrivals)), strict=True))
    Path(sys.argv[2]).write_text(json.dumps(worlds))


if __name__ == "__main__":
    main()
