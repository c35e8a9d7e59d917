"""What a launch's programs find when they start: wiretrain's own code, and job_setup's packages."""

from __future__ import annotations

import compileall
import os
import shutil
import site
import sys
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import write_atomically
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Launch, run_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import (
    NODE_CODE,
    NODE_DATA,
    NODE_STATE,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import PTH_NAME, STARTUP_FILE

OWN_PROGRAM = [sys.executable, "-I", "-S", str(NODE_CODE)]
SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
# PYTHONPATH leads any Python to our sitecustomize, but a command may replace that variable. This file puts
# the folder back for the image's Python and job_setup's. It does nothing outside a job.
PTH_LINE = (
    b"import os, sys; "
    b"sys.path[:0] = [] if 'sitecustomize' in sys.modules else os.getenv('WIRETRAIN_STARTUP', '').split()\n"
)


def unpack() -> None:
    """A run may replace the archive under a job, whose later attempts must still get this code."""
    shutil.rmtree(NODE_CODE, ignore_errors=True)
    with zipfile.ZipFile(NODE_STATE.supervisor) as archive:
        archive.extractall(NODE_CODE)
    compileall.compile_dir(NODE_CODE, quiet=2)  # Workers cannot write the bytecode.
    add_pth_file(_site_folders())


def add_pth_file(folders: Iterable[Path]) -> bool:
    """To the first folder that takes it. Return whether one has it, as all may be read-only mounts."""
    for folder in folders:
        with suppress(OSError):
            path = folder / PTH_NAME
            if not path.exists() or path.read_bytes() != PTH_LINE:
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(path, PTH_LINE, mode=0o644)
            return True
    return False


def survives_pythonpath() -> bool:
    """As the workers' user, whose own site-packages will do if the image's is read-only and no venv."""
    has_own = not _venv() and not os.environ.get("PYTHONNOUSERSITE")
    return add_pth_file([*_site_folders(), *[Path(site.getusersitepackages())] * has_own])


def _venv() -> Path | None:
    """The supervisor runs with -S, so sys.prefix does not tell."""
    prefix = Path(sys.executable).parents[1]
    return prefix if (prefix / "pyvenv.cfg").exists() else None


def _site_folders() -> list[Path]:
    folders = [venv / SITE_PACKAGES] if (venv := _venv()) else map(Path, site.getsitepackages())
    return [folder for folder in folders if folder.is_dir()]


def with_startup(given: Mapping[str, str], code: Path = NODE_CODE) -> dict[str, str]:
    """Have each Python run patches/startup.py."""
    startup = str((code / STARTUP_FILE).parent)
    paths = [startup, *{**os.environ, **given}.get("PYTHONPATH", "").split(os.pathsep)]
    joined = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    return {**given, "PYTHONPATH": joined, "WIRETRAIN_STARTUP": startup}


def for_attempt(given: Mapping[str, str], launch: Launch, attempt: int | None) -> dict[str, str]:
    return {**with_startup(given), "WIRETRAIN_LAUNCH": launch["id"], "WIRETRAIN_ATTEMPT": str(attempt or 0)}


def with_packages(given: Mapping[str, str], launch: Launch) -> dict[str, str]:
    """Let any Python of the image find what job_setup installs, ahead of the image's own packages."""
    if not launch["setup"]:
        return dict(given)
    folder = NODE_DATA.packages(run_of(launch))
    paths = [str(folder / "bin"), {**os.environ, **given}.get("PATH")]
    return {
        **with_startup(given),
        "PATH": os.pathsep.join(filter(None, paths)),
        "VIRTUAL_ENV": str(folder),
        "WIRETRAIN_PACKAGES": str(folder / SITE_PACKAGES),
    }


def in_users_python(program: str, *arguments: str) -> list[str]:
    """Not as a script, whose folder would come first on sys.path and hide modules of the same names."""
    run_file = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    return [
        sys.executable,
        "-c",
        run_file,
        str(NODE_CODE / f"wiretrain_node/patches/{program}.py"),
        *arguments,
    ]
