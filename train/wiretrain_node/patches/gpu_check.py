"""Runs a real operation on each of a node's GPUs. Scripts fall back to the CPU in silence when CUDA is dead.

Its arguments are the pipe for events, and a name for each GPU.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import sys
import time
from itertools import takewhile
from multiprocessing.connection import Connection

import torch

from wiretrain_node.patches.events import tell

SECONDS = 180  # The driver may first have to compile torch's kernels.
SIDE = 64
NOT_READY, READY_SECONDS = "Error 802", 120  # After a reboot, a node may start before Fabric Manager has.
REMEDIES = {
    "not compiled with CUDA": "The image's torch is a CPU build. Install a CUDA build, or set node_gpus=0.",
    "no kernel image|ARCH_MISMATCH|unsupported toolchain": (
        "The image's torch was not built for this GPU. Choose another node_image."
    ),
    "driver.* too old|insufficient for CUDA|Error 804": (
        "Upgrade NVIDIA's driver, or choose a node_image with an older CUDA."
    ),
    NOT_READY: "Install and start nvidia-fabricmanager on the host, in the driver's version.",
    "Error 803|version mismatch": "The driver has been upgraded since it was loaded. Reboot the host.",
    "out of memory|ALLOC_FAILED|busy or unavailable": (
        "Another program holds it; nvidia-smi on the host names it. End that, or leave the GPU out with "
        "node_gpu_devices."
    ),
    "No CUDA GPUs|no NVIDIA driver|invalid device ordinal|initialization failed": (
        "If nvidia-smi on the host shows it, and with MIG off, restart the node's container."
    ),
    "unknown error": "Reload the module nvidia_uvm on the host, or reboot it.",
}
USUAL_REMEDY = (
    "Look for Xid in the host's dmesg. Reboot the host, or leave the GPU out with node_gpu_devices."
)


def multiply(index: int, answer: Connection) -> None:
    try:
        ones = torch.ones(SIDE, SIDE, device=f"cuda:{index}")
        answer.send(None if (ones @ ones).sum().item() == SIDE**3 else "it got a wrong result")
    except Exception as error:
        answer.send(str(error).strip().partition("\n")[0] or repr(error))


def failures(count: int) -> dict[int, str]:
    """Each GPU gets a process, as CUDA can hang or crash, and one error spoils all later calls."""
    context, answers = multiprocessing.get_context("fork"), []
    for index in range(count):
        answer, childs_end = context.Pipe(duplex=False)
        context.Process(target=multiply, args=(index, childs_end), daemon=True).start()
        childs_end.close()
        answers.append(answer)
    deadline, found = time.monotonic() + SECONDS, {}
    for index, answer in enumerate(answers):
        try:
            is_on_time = answer.poll(max(0, deadline - time.monotonic()))
            found[index] = answer.recv() if is_on_time else f"it did not answer in {SECONDS} s"
        except EOFError:
            found[index] = "the process crashed"
    return {index: error for index, error in found.items() if error}


def lasting_failures(count: int) -> dict[int, str]:
    deadline = time.monotonic() + READY_SECONDS
    while NOT_READY in " ".join((found := failures(count)).values()) and time.monotonic() < deadline:
        os.write(1, b"Waiting for NVIDIA's Fabric Manager.\n")
        time.sleep(3)
    return found


def describe(names: list[str], error: str) -> str:
    remedy = next((text for words, text in REMEDIES.items() if re.search(words, error)), USUAL_REMEDY)
    return f"CUDA does not work on {', '.join(names)}: {error.rstrip('.')}. {remedy}"


def main(events: str, names: list[str]) -> None:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As nvidia-smi numbers them.
    else:
        # CUDA stops reading at the first entry that names no GPU, such as -1.
        valid = tuple(map(str, range(len(names))))
        entries = takewhile(
            lambda e: e in valid or e[:4] in ("GPU-", "MIG-"), re.split(r" *, *", chosen.strip())
        )
        names = [f"GPU {entry} of CUDA_VISIBLE_DEVICES" for entry in entries]
    by_error: dict[str, list[str]] = {}
    for index, error in lasting_failures(len(names)).items():
        by_error.setdefault(error, []).append(names[index])
    os.environ["WIRETRAIN_EVENTS_PIPE"] = events
    if not names:
        tell(warning="CUDA_VISIBLE_DEVICES hides all of its GPUs, so the job runs on the CPU.")
    if by_error:
        tell(problem=" ".join(describe(gpus, error) for error, gpus in by_error.items()), is_unfit=True)
    os._exit(bool(by_error))  # An ordinary exit would wait for a child that is stuck in the driver.


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[3:])
