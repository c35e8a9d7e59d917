"""Settings that only make a node faster. They never end a running job, and by default never fail a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..commands import succeeds
from ..contract.errors import WiretrainError
from ..contract.files import write_atomically
from ..contract.mesh import Tuning
from ..contract.nodes import TuningSpec
from ..contract.state import NODE_STATE, StateDir
from . import userspace
from .container import Container

CONGESTION_CONTROLS = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")
ADVICE = (
    "The image's own can be several times slower. Load the kernel's wireguard module, or set "
    "node_wireguard_go to another URL or to `image`."
)
# After a packet over IPv4, the fast wireguard-go writes only the first four bytes of an IPv6 address.
# See https://github.com/WireGuard/wireguard-go/pull/135.
NOT_WITH_IPV6 = (
    "its node has IPv6, where the fast wireguard-go sends packets to wrong addresses, so it is not fetched. "
    "The image's own is several times slower or, if as new as Debian 13's, has the same fault. "
    "Load the kernel's wireguard module, or set node_wireguard_go to `image` to end this warning."
)


class Tuner:
    def __init__(self, state: StateDir, spec: TuningSpec, warnings: list[str]) -> None:
        self._algorithm, self._batch = spec.get("congestion_control", "host"), spec.get("batch", False)
        self.document = Tuning(congestion_control=self._algorithm, batch=self._batch)
        self._state, self._spec, self._warnings = state, spec, warnings
        self._program = b""

    def verified(self, present: Container) -> Container:
        return present if self._state.wireguard_go.exists() else replace(present, wireguard_go="")

    def tuned(
        self, plain: Container, present: Container | None, *, is_busy: Callable[[], bool], ipv6: bool = False
    ) -> Container:
        """The container with as much of its tuning as it can have now."""
        setting = self._spec.get("wireguard_go", "image")
        download = userspace.chosen(setting)
        if download and ipv6 and not self._spec.get("wireguard_go_ipv6"):
            self._warnings.append(NOT_WITH_IPV6)
            download = None
        sysctls = {**self._spec.get("sysctls", {}), **plain.sysctls}
        wanted = replace(
            plain, sysctls=sysctls, batch=self._batch, wireguard_go=download["sha256"] if download else ""
        )
        if present:
            as_it_is = replace(
                wanted, sysctls=present.sysctls, batch=present.batch, wireguard_go=present.wireguard_go
            )
            if wanted != as_it_is == present and is_busy():
                self._warnings.append("its tuning needs a new container. Provision again after the job.")
                return as_it_is
        stored = present.wireguard_go if present else ""
        if download and wanted.wireguard_go != stored:
            try:  # In check mode too, where it tells whether there would be a change.
                self._program = userspace.fetch(download)
            except WiretrainError as error:
                if setting != "auto":
                    raise
                self._warnings.append(f"{error} {ADVICE}")
                return replace(wanted, wireguard_go=stored)
        return wanted

    @contextmanager
    def installing(self, wanted: Container) -> Iterator[None]:
        """Put the downloaded wireguard-go in place, and the earlier one back if the block fails."""
        path = self._state.wireguard_go
        before = path.read_bytes() if path.exists() else b""
        self._store(self._program or (before if wanted.wireguard_go else b""))
        try:
            yield
        except WiretrainError:
            self._store(before)
            raise

    def _store(self, program: bytes) -> None:
        if program:
            write_atomically(self._state.wireguard_go, program, mode=0o755)
        else:
            self._state.wireguard_go.unlink(missing_ok=True)

    def check(self) -> None:
        """Warn of tuning without effect. The supervisor must be running: it has the kernel load modules."""
        version = ("docker", "exec", self._state.root.name, str(NODE_STATE.wireguard_go), "--version")
        if self._program and not succeeds(*version):
            self._warnings.append(
                f"the fetched wireguard-go does not run in node_image; Debian's needs glibc 2.34. {ADVICE}"
            )
        name = self._algorithm
        if name not in ("auto", "host") and name not in CONGESTION_CONTROLS.read_text().split():
            self._warnings.append(f"its kernel has no congestion control named {name}, and keeps its own.")
