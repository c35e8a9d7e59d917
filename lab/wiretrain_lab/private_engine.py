"""The engine that the lab starts for itself on a machine where none runs."""

import logging
import os
from pathlib import Path

from .cache import locked
from .commands import SCRIPTS, as_root, run
from .engine import LABEL, Engine
from .errors import LabError
from .tools import require_program
from .waiting import became_true

log = logging.getLogger(__name__)

DATA = Path("/var/lib/wiretrain-lab")
RUNTIME = Path("/run/wiretrain-lab")
ENGINE = Engine(f"unix://{RUNTIME}/docker.sock")
SYSTEM_PID_FILE = Path("/run/docker.pid")
START_TIMEOUT = 60


def running_engine() -> Engine | None:
    """The engine that holds this machine's labs, if it runs: the private one, or else the user's own."""
    return next((engine for engine in (ENGINE, Engine()) if engine.answers()), None)


def ensure_engine() -> Engine:
    """Return the running engine, or install and start the private one."""
    with locked("engine"):
        return running_engine() or _start()


def purge() -> None:
    """Stop the private engine and delete all that it stored."""
    if DATA.exists():
        _control("purge")


def _start() -> Engine:
    # An engine with --bridge=none deletes docker0, so it must never start beside the system's.
    if SYSTEM_PID_FILE.exists() and Path("/proc", SYSTEM_PID_FILE.read_text().strip(), "comm").exists():
        raise LabError(
            "A Docker engine runs here, but `docker version` cannot reach it. "
            "Join the docker group, or correct DOCKER_HOST."
        )
    require_program("dockerd", "docker.io")
    require_program("docker", "docker-cli")  # A package of its own since Debian 13.
    log.info("Starting a private Docker engine")
    _control("start", str(os.getgid()))
    if not became_true(ENGINE.answers, within=START_TIMEOUT):
        raise LabError(
            f"The private Docker engine did not answer within {START_TIMEOUT} s. See {DATA}/dockerd.log."
        )
    ENGINE.remove(LABEL)  # What is there died with the engine's last run.
    return ENGINE


def _control(verb: str, *args: str) -> None:
    root = as_root(f"{verb} its private Docker engine")
    run([*root, "sh", SCRIPTS / "private-engine.sh", verb, DATA, RUNTIME, *args])
