"""The memory that a command takes with all its children."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from .rig import environment

SAMPLE_SECONDS = 0.05


def peak_megabytes(command: Sequence[str], folder: Path) -> float:
    """By proportional set size, since Ansible's forks share most of their pages.

    Sampling slows the command.
    """
    quiet, peak = subprocess.DEVNULL, 0
    with subprocess.Popen(
        command, cwd=folder, env=environment(), stdin=quiet, stdout=quiet, stderr=quiet
    ) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, sum(map(_share, [root, *root.children(recursive=True)])))
            with suppress(subprocess.TimeoutExpired):
                child.wait(SAMPLE_SECONDS)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return peak / 1e6


def _share(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.Error:  # It has ended.
        return 0
