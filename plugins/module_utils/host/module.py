"""What the modules have in common."""

from __future__ import annotations

import base64
import fcntl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ansible.module_utils.basic import AnsibleModule

from ..contract.errors import WiretrainError
from ..contract.schema import parse
from ..contract.state import StateDir

LOCK_SECONDS = 1800  # Another controller may be pulling an image.

Result = Mapping[str, object]


def run_module(options: Mapping[str, object], work: Callable[[AnsibleModule, StateDir], Result]) -> None:
    module = AnsibleModule({"name": {"type": "str", "required": True}, **options}, supports_check_mode=True)
    try:
        result = work(module, StateDir.of(module.params["name"]))
    except (WiretrainError, OSError) as error:
        module.fail_json(msg=str(error))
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
