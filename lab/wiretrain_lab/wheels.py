"""The wheels that go into the node image."""

import platform
import sys
import tempfile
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


def packages(*requirements: str) -> Path:
    """A cached folder for a node's PYTHONPATH, with what these need beyond the node image."""

    def install(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            wanted = [f"--find-links={node_wheels()}", *REQUIREMENTS, *requirements]
            run([*_pip("download"), f"--dest={downloads}", *wanted])
            added = [path for path in Path(downloads).iterdir() if not (node_wheels() / path.name).exists()]
            run([*_pip("install"), "--no-deps", f"--target={folder}", *added])

    return cached(f"packages-{digest(REQUIREMENTS, requirements, PYTHON_VERSION)}", install)


def torch(*, cuda: bool) -> Path:
    """A cached folder for a node's PYTHONPATH, with a whole torch in place of the image's."""
    wanted = [TORCH.removesuffix("+cpu")] if cuda else [f"--find-links={node_wheels()}", TORCH]

    def install(folder: Path) -> None:
        run([*_pip("install"), f"--target={folder}", *wanted])
        run(["chmod", "-R", "a+rX", folder])

    return cached(f"torch-{digest(wanted, PYTHON_VERSION)}", install)


def _download(folder: Path) -> None:
    pip = [*_pip("download"), f"--dest={folder}"]
    if run([*pip, *REQUIREMENTS], check=False).returncode:
        # Few indexes but PyTorch's own have the CPU build. It is asked for nothing else.
        run([*pip, f"--index-url={TORCH_CPU_INDEX}", "--no-deps", TORCH])
        run([*pip, f"--find-links={folder}", *REQUIREMENTS])


def _pip(verb: str) -> list[str]:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    pip = [sys.executable, "-m", "pip", verb, "--quiet", "--only-binary=:all:"]
    pip += [f"--python-version={PYTHON_VERSION}", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    return pip
