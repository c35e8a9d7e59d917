"""What the modules have in common."""

from __future__ import annotations

import base64
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from .state import StateDir, WiretrainError

LOCK_SECONDS = 1800  # Another controller may be pulling an image.


def run_module(options: dict[str, Any], work: Callable[[AnsibleModule, StateDir], dict[str, Any]]) -> None:
    module = AnsibleModule({"name": {"type": "str", "required": True}, **options}, supports_check_mode=True)
    try:
        result = work(module, StateDir.of(module.params["name"]))
    except (WiretrainError, OSError) as error:
        module.fail_json(msg=str(error))
    module.exit_json(**result)


def unseal(sealed: str | None) -> Any:
    """Secrets travel as one opaque argument: Ansible masks a no_log value even inside unrelated results."""
    return json.loads(base64.b64decode(sealed)) if sealed else {}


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
