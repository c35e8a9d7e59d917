"""Runs commands in a host's node: its container, or on a pod the node's environment."""

from __future__ import annotations

import json
import os
import shlex

from ..commands import CommandError, run, succeeds
from ..contract.errors import WiretrainError
from ..contract.nodes import Software, entry_to
from ..contract.schema import parse
from ..contract.state import NODE_STATE, StateDir
from . import proxies

SUPERVISOR = ("-I", "-S", str(NODE_STATE.supervisor))
SOFTWARE = """
import importlib.metadata, json, platform, torch, torch.distributed as dist
print(json.dumps({
    "python": platform.python_version(),
    "torch": torch.__version__,
    "packages": " ".join(sorted({
        f"{each.metadata['Name']}=={each.version}" for each in importlib.metadata.distributions()
    })),
    "cuda": torch.version.cuda,
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None,
    "architectures": torch.cuda.get_arch_list(),
    "has_cuda": torch.cuda.is_available(),
    "visible_gpus": torch.cuda.device_count(),
}))
"""
# `docker exec --user` gives no other groups, and refuses the large ids that some clouds hand out.
AS_WORKER = """
import json, os, sys
uid, gid, groups = json.loads(sys.argv[1])
os.setgroups(groups); os.setgid(gid); os.setuid(uid)
os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, "HOME": "/"})
"""
CANNOT_IMPORT = (
    "Name the Python that has torch in node_python. If only the image's own user can read it, set node_user "
    "to that user."
)
# The image's PATH may have folders in which a job can write, so root does not use it.
ROOTS_PATH = ("/usr/bin/env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin")
INSTALL = """
if command -v apt-get; then
    apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends {debs}
else
    dnf install -y -q {rpms}
fi
"""
INSTALLED = "dpkg-query --show --showformat='${Package}\\n' || rpm --query --all --queryformat='%{NAME}\\n'"
# Neither removes a package that another has since come to need.
UNINSTALL = 'if command -v dpkg; then dpkg --purge "$@"; else rpm --erase "$@"; fi'


def enter(state: StateDir) -> list[str]:
    """The words that run the command after them in the node, as root."""
    return entry_to(state.root.name, state.entry if state.entry.exists() else None)


def start(state: StateDir, *command: str, log: str = os.devnull) -> None:
    """In the background, where it outlives this login."""
    run(*enter(state), "/bin/sh", "-c", '/usr/bin/setsid --fork "$@" </dev/null >"$0" 2>&1', log, *command)


def is_answered(state: StateDir, port: int) -> bool:
    """Whether anything listens on this TCP port."""
    listening = f":{port:04X} [0-9A-F]+:0000 0A"
    return succeeds(*enter(state), *ROOTS_PATH, "grep", "-qsE", listening, "/proc/net/tcp", "/proc/net/tcp6")


def has(state: StateDir, program: str) -> bool:
    return succeeds(*enter(state), *ROOTS_PATH, "sh", "-c", 'command -v "$0"', program)


def install(state: StateDir, debs: list[str], rpms: list[str], *, is_pod: bool) -> None:
    """Into the running node, as a new image layer would mean replacing it. A pod notes what is new."""
    proxy = proxies.for_downloads()
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in proxy.items())
    script += f"{{ {INSTALL.format(debs=shlex.join(debs), rpms=shlex.join(rpms))} }} </dev/null"
    before = _installed() if is_pod else set()
    try:
        run(*([] if is_pod else enter(state)), *ROOTS_PATH, "sh", stdin=script, timeout=3600)
    except CommandError as error:
        advice = "Install it there by hand." if is_pod else "Add it to node_packages."
        said = proxies.masked(str(error))
        raise WiretrainError(f"cannot install {' '.join(debs)} in its node: {said}\n{advice}") from error
    finally:
        if is_pod:
            with state.added.open("a") as added:
                added.writelines(f"{name}\n" for name in _installed() - before)


def uninstall(state: StateDir) -> None:
    """What `install` has added to a pod."""
    if state.added.exists():
        succeeds(*ROOTS_PATH, "sh", "-c", UNINSTALL, "sh", *state.added.read_text().split())
        state.added.unlink()


def _installed() -> set[str]:
    return set(run("sh", "-c", INSTALLED).split())


def as_worker(state: StateDir, user: str) -> list[str]:
    """The words that run the command after them, in the node, with the workers' ids."""
    login = state.login.salvage()
    ids = [*map(int, user.split(":")), login["groups"] if login else []]
    return ["python3", "-I", "-S", "-c", AS_WORKER, json.dumps(ids)]


def software(state: StateDir, user: str) -> Software:
    """Import torch as a worker would, which also shows that a worker can."""
    command = (*enter(state), *as_worker(state, user), "python3", "-c", SOFTWARE)
    try:
        return software_in(run(*command, timeout=600))
    except CommandError as error:
        raise WiretrainError(
            f"user {user} cannot import torch in the node: {error}\n{CANNOT_IMPORT}"
        ) from error


def software_in(output: str) -> Software:
    """torch may print warnings before it, and others as it exits."""
    return parse(Software, next((line for line in output.splitlines() if line.startswith('{"')), ""))
