"""What the modules have in common."""

from __future__ import annotations

import base64
import fcntl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ansible.module_utils.basic import AnsibleModule

from ..contract.errors import WiretrainError, task_failure
from ..contract.schema import parse
from ..contract.state import StateDir
from ..contract.transfers import pack_json, unpack_json

LOCK_SECONDS = 1800  # Another controller may be pulling an image.
COMMON_OPTIONS = {"name": {"type": "str", "required": True}, "packed": {"type": "str", "no_log": True}}

Result = Mapping[str, object]


def run_module(options: Mapping[str, object], work: Callable[[AnsibleModule, StateDir], Result]) -> None:
    """`options` repeats the module's DOCUMENTATION, which a host has no YAML library to read."""
    module = AnsibleModule({**COMMON_OPTIONS, **options}, supports_check_mode=True)
    packed = module.params["packed"]
    try:
        module.params = {**module.params, **(unpack_json(packed) if packed else {})}
        result = work(module, StateDir.of(module.params["name"]))
    except Exception as error:
        module.params = {}  # Ansible would echo them.
        module.fail_json(**task_failure(error))
    if packed:
        module.params, result = {}, {"changed": result.get("changed", False), "packed": pack_json(result)}
    module.exit_json(**result)


def unseal(sealed: str | None) -> dict[str, str]:
    """Secrets travel as one opaque argument: Ansible masks a no_log value even inside unrelated results."""
    return parse(dict[str, str], base64.b64decode(sealed)) if sealed else {}


@contextmanager
def locked(state: StateDir, *, check_mode: bool) -> Iterator[None]:
    """Let one controller at a time change this mesh on this host."""
    if check_mode:
        yield
        return
    state.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    deadline = time.monotonic() + LOCK_SECONDS
    with state.lock.open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise WiretrainError(f"another run has held {state.lock} for {LOCK_SECONDS} s.") from None
                time.sleep(0.2)
        yield
