"""A pod's environment and its Python, and what wiretrain adds to them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..commands import CommandError, run, succeeds
from ..contract.errors import WiretrainError
from ..contract.files import remove_tree
from ..contract.nodes import NodeSpec
from ..contract.state import StateDir
from ..contract.workers import PTH_NAME
from . import image, inside, proxies

ENVIRONMENTS = Path("/opt/wiretrain-python")
FIRST_PROCESS = Path("/proc/1/environ")
# A provider's keys would let a job rent machines, or become root through Jupyter. The caches are root's,
# and the rest are a shell's.
WITHHELD = re.compile(
    r"(RUNPOD|VAST|CONTAINER)_API_KEY|JUPYTER_(PASSWORD|TOKEN)|OPEN_BUTTON_TOKEN|WEB_PASSWORD"
    r"|HF_HOME|TORCH_HOME|XDG_\w+_HOME|\w+_CACHE(_DIR)?|VIRTUALENV_OVERRIDE_APP_DATA"
    r"|SSH_\w+|SUDO_\w+|PWD|OLDPWD|SHLVL|TERM|_"
)
MAKE_VENV = "wiretrain_node/patches/packages.py"
HAS_TORCH = """
import importlib.metadata, sys
release = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
sys.exit(sys.version_info < (3, 9) or release < (2, 1))
"""
SITES = "import site; print(*site.getsitepackages(), sep='\\n')"


def environment() -> dict[str, str]:
    """What the image and the provider have set. sshd does not pass that on, so the first process is asked."""
    found = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    with suppress(OSError):
        entries = (each.partition("=") for each in FIRST_PROCESS.read_text(errors="replace").split("\0"))
        found |= {
            name: value for name, mark, value in entries if mark and re.fullmatch(r"[A-Za-z_]\w*", name)
        }
    return {name: value for name, value in found.items() if not WITHHELD.fullmatch(name)}


def python(spec: NodeSpec, env: Mapping[str, str]) -> str:
    """The one that has torch."""
    on_path = (name for name in ("python3", "python") if succeeds(name, "-c", HAS_TORCH, env=_homeless(env)))
    found = spec["python"] or next(on_path, None)
    if found is None:
        listing = run("/bin/sh", "-c", image.FIND_TORCH, env=_homeless(env), timeout=600).splitlines()
        # Root runs this Python, so it must be none that a job has made.
        own = [line for line in listing if os.lstat(line).st_uid == 0 and str(ENVIRONMENTS) not in line]
        site = image.site_with_torch("\n".join(own), "the pod")
        found = str(site.parents[2] / "bin/python3") if site else "python3"
    if (path := shutil.which(found, path=env["PATH"])) is None:
        raise WiretrainError(f"the pod has no {found}. Name the Python that has torch in node_python.")
    return path


def build(state: StateDir, folder: Path, spec: NodeSpec, program: str, env: Mapping[str, str]) -> None:
    """A venv that also sees the pod's own packages, as job_setup's does."""
    if spec["packages"]:
        inside.install(state, spec["packages"], spec["packages"], is_pod=True)
    remove_tree(folder)
    folder.mkdir(parents=True)
    with zipfile.ZipFile(state.supervisor) as archive:
        run(program, "-c", archive.read(MAKE_VENV).decode(), "", str(folder), ".made", env=env)
    if spec["requirements"] is not None:
        (folder / "requirements.txt").write_text(spec["requirements"], encoding="utf-8")
        (folder / "constraints.txt").write_text(spec["constraints"] or "", encoding="utf-8")
        files = (f"--requirement={folder}/requirements.txt", f"--constraint={folder}/constraints.txt")
        try:
            pip = (f"{folder}/bin/pip", "install", "--no-cache-dir", *files)
            run(*pip, env={**proxies.of_logins(), **env}, timeout=image.SLOW_SECONDS)
        except CommandError as error:
            raise WiretrainError(f"cannot install node_requirements: {proxies.masked(str(error))}") from error
    if not succeeds(f"{folder}/bin/python", "-c", HAS_TORCH, env=_homeless(env)):
        raise WiretrainError(
            f"{program} has no torch 2.1 or later, or is older than 3.9. Name another Python in "
            "node_python, or put torch in node_requirements."
        )
    run("chmod", "--recursive", "a+rX", str(ENVIRONMENTS))


def entry_script(folder: Path, spec: NodeSpec, program: str, env: Mapping[str, str]) -> str:
    own = {
        "PATH": f"{folder}/bin:{Path(program).parent}:{env['PATH']}",
        "WIRETRAIN_PYTHON": program,
    }
    if spec["requirements"] is not None:
        own["WIRETRAIN_REQUIREMENTS"] = "".join(map(str, folder.glob("lib/*/site-packages")))
    if spec["gpus"] != "all":
        own["CUDA_VISIBLE_DEVICES"] = ",".join(gpu["uuid"] for gpu in spec["chosen_gpus"])
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in sorted({**env, **own}.items()))
    return f'{"".join(exports)}umask 022\ncd /\nexec "$@"\n'


def remove(state: StateDir, *, keep: Path | None = None) -> None:
    """The venvs, and the file that the supervisor has put among the packages of the pod's Python."""
    with suppress(CommandError):  # That Python is gone.
        ask = (*inside.enter(state), "sh", "-c", '"$WIRETRAIN_PYTHON" -c "$0"', SITES)
        for site in run(*ask).splitlines() if state.entry.exists() else ():
            Path(site, PTH_NAME).unlink(missing_ok=True)
    for folder in ENVIRONMENTS.glob("*") if keep else [ENVIRONMENTS]:
        if folder != keep:
            remove_tree(folder)


def _homeless(env: Mapping[str, str]) -> dict[str, str]:
    """The workers will not have root's home, nor the packages in it."""
    return {**env, "HOME": "/"}
