"""Installing the programs that the lab needs on this machine."""

import logging
import os
import shutil

from .cache import locked
from .commands import SCRIPTS, as_root, run
from .errors import LabError

log = logging.getLogger(__name__)


def find_program(name: str) -> str | None:
    # Debian leaves the sbin folders out of an ordinary user's PATH.
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def require_program(name: str, *packages: str) -> str:
    """Return the program's path, after installing the packages that provide it if it is missing."""
    with locked("apt"):
        if path := find_program(name):
            return path
        if not find_program("apt-get"):
            raise LabError(f"The lab needs {name}, and can install it only on Debian and Ubuntu.")
        root = as_root(f"install {packages[0]}")
        log.info("Installing %s", ", ".join(packages))
        run([*root, "sh", SCRIPTS / "install-packages.sh", *packages])
        if path := find_program(name):
            return path
        raise LabError(f"{name} is still missing after installing {', '.join(packages)}.")
