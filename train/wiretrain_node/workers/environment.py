"""What a launch's programs find when they start: wiretrain's own code, and job_setup's packages."""

from __future__ import annotations

import compileall
import os
import shutil
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    Launch,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import (
    STARTUP_FILE,
)

CODE = Path("/run/wiretrain-code")
OWN_PROGRAM = [sys.executable, "-I", "-S", str(CODE)]


def unpack() -> None:
    """A run may replace the archive under a job, whose later attempts must still get this code."""
    shutil.rmtree(CODE, ignore_errors=True)
    with zipfile.ZipFile(NODE_STATE.supervisor) as archive:
        archive.extractall(CODE)
    compileall.compile_dir(CODE, quiet=2)  # Workers cannot write the bytecode.


def for_attempt(given: Mapping[str, str], launch: Launch, attempt: int | None) -> dict[str, str]:
    # The helpers come last, so that the user's own copy of wiretrain_torch wins.
    paths = [given.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(CODE / "helpers")]
    return {
        **given,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "WIRETRAIN_LAUNCH": launch["id"],
        "WIRETRAIN_ATTEMPT": str(attempt or 0),
    }


def with_packages(given: Mapping[str, str], launch: Launch) -> dict[str, str]:
    """Let any Python of the image find what job_setup installs, ahead of the image's own packages."""
    folder = NODE_DATA.packages(launch["name"])
    site = folder / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    if not launch["setup"]:
        return dict(given)

    def joined(*parts: object) -> str:
        return os.pathsep.join(map(str, filter(None, parts)))

    current = {**os.environ, **given}
    return {
        **given,
        "PATH": joined(folder / "bin", current.get("PATH")),
        "PYTHONPATH": joined((CODE / STARTUP_FILE).parent, current.get("PYTHONPATH")),
        "VIRTUAL_ENV": str(folder),
        "WIRETRAIN_PACKAGES": str(site),
    }


def in_users_python(program: str, *arguments: str) -> list[str]:
    """Not as a script, whose folder would come first on sys.path and hide modules of the same names."""
    run_file = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    return [sys.executable, "-c", run_file, str(CODE / f"wiretrain_node/patches/{program}.py"), *arguments]
