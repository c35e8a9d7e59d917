"""Whether a host's node runs in Docker or on the host itself."""

from __future__ import annotations

from ..contract.errors import WiretrainError
from ..contract.files import digest_of
from ..contract.state import StateDir
from ..contract.survey import Engine
from . import machine
from .direct_node import DirectNode
from .docker_node import DockerNode
from .node import Node


def is_direct(state: StateDir, setting: str, engine: Engine) -> bool:
    """A node keeps its runtime until it is torn down."""
    if state.entry.exists() or state.node.path.exists():
        return state.entry.exists()
    if setting == "auto":
        return engine["error"] is not None and not machine.can_run_containers()
    return setting == "direct"


def node(state: StateDir, *, direct: bool, check_mode: bool) -> Node:
    return (DirectNode if direct else DockerNode)(state, check_mode=check_mode)


def spec_that_holds(state: StateDir) -> str | None:
    """The digest of the node's last spec, if converging to it again would change nothing."""
    spec, record = state.spec.salvage(), state.node.salvage()
    if spec is None or record is None or record["visible_gpus"] < record["gpus"]:
        return None
    trial = node(state, direct=state.entry.exists(), check_mode=True)
    try:
        trial.converge(spec, supervisor=state.supervisor.read_bytes(), login={}, archive=None)
    except (WiretrainError, OSError):  # Provisioning then runs, and reports the error.
        return None
    return None if trial.after or trial.warnings else digest_of(spec)
