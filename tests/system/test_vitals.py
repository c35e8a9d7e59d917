"""What the thread in a worker sees of real threads and of real process groups."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ..pythons import NEWEST_ON_CONTROLLER, OLDEST_ON_HOSTS, python

ENV = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[2] / "train"),
    "GLOO_SOCKET_IFNAME": "lo",
    "WIRETRAIN_EVENTS_PIPE": "/nowhere/events",
}
# It ends once the thread has told of four seconds, whatever the script is doing by then.
WATCHED = """
import ctypes, os, sys, threading, time
from wiretrain_node.patches import vitals

def spin():
    # A stand-in for a wait for the GPU.
    lock = ctypes.c_int()
    ctypes.CDLL(None).pthread_spin_init(ctypes.byref(lock), 0)
    while True:
        ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(lock))

def beside(work):
    threading.Thread(target=work, daemon=True).start()

def tell(vitals, told=[]):
    told.append(vitals)
    if len(told) == 6:
        print(__import__("json").dumps(told[2:]), flush=True)
        os._exit(0)

vitals.tell = tell
"""
SCRIPTS = {
    "a spin in C": ("spin()", False),
    "an empty loop": ("while True: pass", False),
    "a spin beside a thread that polls": (
        "beside(lambda: [time.sleep(0.3) for _ in range(999)]); spin()",
        False,
    ),
    "batches that are always seen in the same wait": ("while True: time.sleep(0.4)", True),
    "a loop that calls nothing": ("n = 0\nwhile True: n = n % 7 + 1", True),
    "batches in a thread that the main one waits for": (
        "beside(lambda: [time.sleep(0.4) for _ in range(999)]); threading.Event().wait()",
        True,
    ),
    "a compiler in another thread": (
        "import ast, pathlib; text = pathlib.Path(ast.__file__).read_text()\n"
        "beside(lambda: [ast.unparse(ast.parse(text)) for _ in range(9999)]); spin()",
        True,
    ),
}


def told_by(program, script, *, first=""):
    text = f"{WATCHED}\n{textwrap.dedent(first)}\nvitals.start()\n{script}"
    return json.loads(subprocess.check_output([program, "-c", text], env=ENV, timeout=120))


@pytest.mark.parametrize("version", [OLDEST_ON_HOSTS, NEWEST_ON_CONTROLLER])
@pytest.mark.parametrize("name", SCRIPTS)
def test_python_that_runs_is_told_from_python_that_waits(name, version):
    script, runs = SCRIPTS[name]

    first, *_, last = told_by(python(version), script)

    assert (last["moves"] > first["moves"]) == runs


def test_each_group_is_counted_for_itself_also_beside_a_fake_one():
    groups = """
        import torch, torch.distributed as dist, torch.testing._internal.distributed.fake_pg
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.new_group(backend="fake")
        copy = dist.new_group()
        for group in (None, copy, copy, copy):
            dist.all_reduce(torch.ones(1), group=group)
    """

    last = told_by(sys.executable, "time.sleep(600)", first=groups)[-1]

    assert last["collectives"] == 1
    assert [count for count in last["groups"].values() if count] == [1, 3]


def test_a_script_cannot_end_before_the_thread_has_started():
    script = "import _thread; import wiretrain_node.patches.vitals as v; v.start(); print(_thread._count())"

    assert subprocess.check_output([python(OLDEST_ON_HOSTS), "-c", script], env=ENV) == b"1\n"
