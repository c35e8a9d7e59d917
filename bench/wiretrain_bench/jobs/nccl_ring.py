"""Passes bytes round the ring of ranks, through NCCL's socket transport or plain TCP, and checks each one.

Each METHOD is `default` (the worker's own environment), THREADSxSOCKETS, `tcpSTREAMS`, or `unguided`, which
only asks which interface NCCL would choose without NCCL_SOCKET_IFNAME. Each adds a line to metrics.jsonl.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import multiprocessing
import os
import random
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from nccl_net import Net, address_in  # type: ignore[import-not-found]  # isort: skip

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FIRST_PORT = 29600
METHOD_SECONDS = 300
# As in a ring all-reduce of NCCL's between two machines: two channels, each with four slices in flight.
CHANNELS, IN_FLIGHT, SLICE_BYTES = 2, 4, 1 << 20
# NCCL's proxy thread spins. Two that did would leave the tunnel none of the lab's two cores.
IDLE_SECONDS = 0.0002

Step = Callable[[bytearray, bytearray], None]


def from_next(store: TCPStore, key: str, own: bytes) -> bytes:
    store.set(f"{key}-{RANK}", own.hex())
    return bytes.fromhex(store.get(f"{key}-{(RANK + 1) % SIZE}").decode())


def barrier(store: TCPStore, key: str) -> None:
    store.set(f"{key}-{RANK}", "")
    store.wait([f"{key}-{rank}" for rank in range(SIZE)])


def over_nccl(net: Net, store: TCPStore, report: dict[str, Any]) -> Step:
    channels = []
    for channel in range(CHANNELS):
        handle, listener = net.listen()
        report["listens_on"] = address_in(handle)
        channels.append(net.join(from_next(store, f"handle{channel}", handle), listener))

    def step(outgoing: bytearray, incoming: bytearray) -> None:
        lanes = []
        for channel, ends in enumerate(channels):
            for post, end, data in zip((net.send, net.receive), ends, (outgoing, incoming)):
                start = ctypes.addressof(ctypes.c_char.from_buffer(data))
                slices = range(start + channel * SLICE_BYTES, start + len(data), CHANNELS * SLICE_BYTES)
                lanes.append((post, end, deque(slices), deque[Any]()))
        while any(waiting or posted for _, _, waiting, posted in lanes):
            is_idle = True
            for post, end, waiting, posted in lanes:
                while waiting and len(posted) < IN_FLIGHT:
                    posted.append(post(end, waiting.popleft(), SLICE_BYTES))
                while posted and net.is_done(posted[0]):
                    posted.popleft()
                    is_idle = False
            if is_idle:
                time.sleep(IDLE_SECONDS)

    return step


def over_tcp(streams: int, store: TCPStore) -> Step:
    server = socket.create_server(("", 0))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # It sends nothing, and learns the mesh address.
        probe.connect((os.environ["MASTER_ADDR"], FIRST_PORT))
        own = json.dumps([probe.getsockname()[0], server.getsockname()[1]])
    peer = tuple(json.loads(from_next(store, "address", own.encode())))
    ends = [(socket.create_connection(peer), server.accept()[0]) for _ in range(streams)]
    pool = ThreadPoolExecutor(2 * streams)

    def step(outgoing: bytearray, incoming: bytearray) -> None:
        share, tasks = len(outgoing) // streams, list[Any]()
        for index, (sender, receiver) in enumerate(ends):
            part = slice(index * share, (index + 1) * share)
            tasks.append(pool.submit(sender.sendall, memoryview(outgoing)[part]))
            tasks.append(pool.submit(receiver.recv_into, memoryview(incoming)[part], 0, socket.MSG_WAITALL))
        for task in tasks:
            task.result()

    return step


def measure(step: Step, store: TCPStore, *, size: int, steps: int) -> dict[str, Any]:
    """The first step, in which TCP finds its pace, is checked and not timed."""
    outgoing = bytearray(random.Random(RANK).randbytes(size))
    expected = random.Random((RANK - 1) % SIZE).randbytes(size)
    seconds = busy = helping = 0.0
    is_intact = True
    for number in range(steps + 1):
        incoming = bytearray(size)
        barrier(store, f"before{number}")
        began = time.monotonic(), time.process_time(), time.thread_time()
        step(outgoing, incoming)
        barrier(store, f"after{number}")
        if number:
            seconds += time.monotonic() - began[0]
            busy += (used := time.process_time() - began[1])
            helping += used - (time.thread_time() - began[2])
        is_intact &= incoming == expected
    return {
        "intact": is_intact,
        "mbit_s": size * steps * 8 / 1e6 / seconds,
        "cores": busy / seconds,
        "helper_cores": helping / seconds,
    }


def run(method: str, port: int, options: argparse.Namespace) -> None:
    signal.alarm(METHOD_SECONDS)
    store = TCPStore(os.environ["MASTER_ADDR"], port, SIZE, is_master=RANK == 0)
    report: dict[str, Any] = {"method": method}
    if method == "unguided":
        del os.environ["NCCL_SOCKET_IFNAME"]
    elif method[0].isdigit():
        os.environ["NCCL_SOCKET_NTHREADS"], os.environ["NCCL_NSOCKS_PERTHREAD"] = method.split("x")
    step: Step | None
    if method.startswith("tcp"):
        step = over_tcp(int(method[3:]), store)
    else:
        net = Net(options.library, json.loads(options.offsets))
        report |= {"interfaces": net.interfaces(), "bootstrap": net.bootstrap_address()}
        step = None if method == "unguided" else over_nccl(net, store, report)
    if step:
        report |= measure(step, store, size=options.mebibytes << 20, steps=options.steps)
    with Path(os.environ["WIRETRAIN_OUTPUT_DIR"], "metrics.jsonl").open("a") as metrics:
        print(json.dumps(report), file=metrics)
    store.set(f"done{RANK}", "")
    if RANK == 0:  # The store goes with it.
        store.wait([f"done{rank}" for rank in range(SIZE)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("offsets", help="JSON")
    parser.add_argument("methods", nargs="+", metavar="METHOD")
    parser.add_argument("--mebibytes", type=int, default=24, help="in a step; about one of DDP's buckets")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    for port, method in enumerate(options.methods, FIRST_PORT):
        # NCCL reads its settings once in a process.
        process = multiprocessing.get_context("fork").Process(target=run, args=(method, port, options))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{method} ended with {process.exitcode}")


if __name__ == "__main__":
    main()
