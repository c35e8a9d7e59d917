"""The wheels that go into the node image."""

import platform
import sys
from pathlib import Path

from .cache import cached, digest
from .commands import run

# By its local version, because a plain torch is a CUDA build of several gigabytes.
TORCH = "torch==2.13.0+cpu"
REQUIREMENTS = (TORCH, "numpy")
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"

# Debian 12's, whatever this machine has.
PYTHON_VERSION = "3.11"
GLIBC_MINOR = 36


def node_wheels() -> Path:
    """A cached folder with the wheels of REQUIREMENTS and of all that they depend on."""
    return cached(f"wheels-{digest(REQUIREMENTS, PYTHON_VERSION)}", _download)


def _download(folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    pip += [f"--python-version={PYTHON_VERSION}", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    if run([*pip, *REQUIREMENTS], check=False).returncode:
        # Few indexes but PyTorch's own have the CPU build. It is asked for nothing else.
        run([*pip, f"--index-url={TORCH_CPU_INDEX}", "--no-deps", TORCH])
        run([*pip, f"--find-links={folder}", *REQUIREMENTS])
