"""A stand-in for torchrun that starts in milliseconds. It starts the workers, and forms no world."""

import os
import sys

from .elastic.multiprocessing.subprocess_handler.subprocess_handler import SubprocessHandler
from .launcher import api


def main():
    api.LocalElasticAgent()
    split = sys.argv.index("--no-python")
    options = dict(word.split("=", 1) for word in sys.argv[1:split])
    ranks = {"LOCAL_RANK": "0", "RANK": options["--node_rank"], "WORLD_SIZE": options["--nnodes"]}
    sys.exit(SubprocessHandler(sys.argv[split + 1 :], {**os.environ, **ranks}).proc.wait())
