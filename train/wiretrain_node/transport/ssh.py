"""Carries the streams of a pair that has a pod in it, over one login to the pod's sshd.

The login forwards a Unix socket each way, so a node that nothing can dial is reached back over it. Two pods
each log in to the other, and either login will do.
"""

from __future__ import annotations

import errno
import logging
import os
import secrets
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import pods
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    Member,
    Membership,
    PeerStatus,
    is_pod,
    own_member,
    ssh_peers_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import ECHO, Echo, Refused

from ..threads import start_vital
from . import calls, dial

log = logging.getLogger(__name__)

PING_SECONDS, DEAD_SECONDS, LOGIN_SECONDS = 1, 8, 20
# sshd bans an address for failing to log in more often than once in five seconds.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.5, 10
OPTIONS = (
    *("BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "LogLevel=ERROR"),
    *("StrictHostKeyChecking=yes", "HostKeyAlias=pod", "GlobalKnownHostsFile=/dev/null", "UpdateHostKeys=no"),
    *("ExitOnForwardFailure=yes", "StreamLocalBindUnlink=yes"),
    *("ConnectTimeout=10", "ServerAliveInterval=2", f"ServerAliveCountMax={DEAD_SECONDS // 2}"),
    # The default, ChaCha20, takes about twice the processor time. Its default class of service is the lowest.
    "Ciphers=aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com,aes256-ctr",
    "IPQoS=none",
)


def prepare() -> None:
    """Only root and a pod's account for its peers may enter."""
    shutil.rmtree(pods.OUTBOUND, ignore_errors=True)
    for folder, mode in ((pods.SOCKETS, 0o750), (pods.INBOUND, 0o770), (pods.OUTBOUND, 0o700)):
        folder.mkdir(exist_ok=True)
        os.chown(folder, 0, pods.PEERS_ID)
        folder.chmod(mode)
    pods.SUPERVISOR_SOCKET.unlink(missing_ok=True)


class Links:
    """To all of a node's peers that SSH reaches."""

    def __init__(self, key: Path, environment: Mapping[str, str]) -> None:
        self._key, self._environment = key, environment
        self._links: dict[str, Link] = {}

    def adopt(self, membership: Membership) -> None:
        own, before = own_member(membership), self._links
        links = {}
        for name, peer in ssh_peers_of(membership).items():
            link = Link(name, own["address"], peer, self._key, self._environment)
            links[name] = before[name] if name in before and before[name].terms == link.terms else link
        self._links = links
        for link in set(before.values()) - set(links.values()):
            link.close()
        for link in set(links.values()) - set(before.values()):
            link.open()
        finders = {link.address: link.socket for link in links.values()}
        finders |= {own["address"]: lambda: str(pods.SUPERVISOR_SOCKET)} if is_pod(own) else {}
        dial.OVER_SSH.update(finders)
        for address in dial.OVER_SSH.keys() - finders.keys():
            del dial.OVER_SSH[address]

    def hurry(self) -> None:
        for link in self._links.values():
            link.hurry()

    def note_answers(self, names: list[str]) -> None:
        for name in self._links.keys() & names:
            self._links[name].heard_at = time.monotonic()

    def out_of_reach(self, seconds: float) -> list[str]:
        return [name for name, link in self._links.items() if link.silence() > max(DEAD_SECONDS, seconds)]

    def status(self) -> dict[str, PeerStatus]:
        return {name: link.status() for name, link in self._links.items()}


class Link:
    def __init__(
        self, name: str, own_address: str, peer: Member, key: Path, environment: Mapping[str, str]
    ) -> None:
        self.address, self._host_keys = peer["address"], peer.get("host_keys", [])
        self._endpoint = peer["endpoint"] if is_pod(peer) else None
        self.terms = (own_address, self.address, self._endpoint, self._host_keys)
        self.heard_at: float | None = None
        self._name, self._own_address, self._key, self._environment = name, own_address, key, environment
        self._outbound = pods.OUTBOUND / f"{self.address}-{secrets.token_hex(4)}"
        self._made_at, self._error = time.monotonic(), ""
        self._ssh: subprocess.Popen[bytes] | None = None
        self._is_logged_in = False
        self._closed, self._wake = threading.Event(), threading.Event()

    def open(self) -> None:
        start_vital(self._keep_pinging)
        if self._endpoint:
            start_vital(self._keep_logging_in)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if ssh := self._ssh:
            ssh.kill()

    def hurry(self) -> None:
        self._wake.set()

    def socket(self) -> str:
        if self._is_logged_in:
            return str(self._outbound)
        # sshd leaves the socket of a login that has ended, so each login has a name of its own.
        found = sorted(pods.INBOUND.glob(f"{self.address}-*"), key=_made_at)
        for stale in found[:-1]:
            stale.unlink(missing_ok=True)
        if not found:
            raise OSError(errno.EHOSTUNREACH, "SSH has no connection to it")
        return str(found[-1])

    def silence(self) -> float:
        return time.monotonic() - (self.heard_at or self._made_at)

    def status(self) -> PeerStatus:
        age = None if self.heard_at is None else round(self.silence())
        is_up = age is not None and age <= DEAD_SECONDS
        status = PeerStatus(
            path="ssh" if is_up else "none",
            relay=None,
            endpoint=self._endpoint,
            mtu=0,
            path_mtu=None,
            heard_age_s=age,
            handshake_age_s=age if is_up else None,
            received_bytes=0,
            sent_bytes=0,
        )
        return {**status, "error": self._error} if self._error else status

    def _keep_pinging(self) -> None:
        while not self._closed.wait(PING_SECONDS):
            with suppress(OSError, Refused):
                calls.ask(self.address, ECHO, Echo(), timeout=DEAD_SECONDS)
                self.heard_at = time.monotonic()

    def _keep_logging_in(self) -> None:
        pause = SHORTEST_PAUSE
        while not self._closed.is_set():
            try:
                had_worked, error = self._log_in()
            except OSError as failure:
                had_worked, error = False, f"cannot run ssh: {failure.strerror}"
            if error != self._error and not self._closed.is_set():
                log.info("ssh: %s: %s", self._name, error)
            self._error = error
            pause = SHORTEST_PAUSE if had_worked else min(LONGEST_PAUSE, 2 * pause)
            self._wake.clear()
            if "Permission denied" in error:
                self._closed.wait(LONGEST_PAUSE / 2)
            elif not self._closed.is_set():
                self._wake.wait(pause)

    def _log_in(self) -> tuple[bool, str]:
        """Return, when the login has ended, whether it had worked and what ssh has said."""
        known, said = (Path(f"{self._outbound}.{suffix}") for suffix in ("hosts", "log"))
        known.write_text("".join(f"pod {key}\n" for key in self._host_keys))
        host, _, port = str(self._endpoint).rpartition(":")
        inbound = pods.INBOUND / f"{self._own_address}-{secrets.token_hex(4)}"
        command = [
            *("ssh", "-F/dev/null", "-T", f"-i{self._key}", f"-l{pods.PEERS_ACCOUNT}", f"-p{port}"),
            *(f"-o{option}" for option in (*OPTIONS, f"UserKnownHostsFile={known}")),
            *(f"-L{self._outbound}:{pods.SUPERVISOR_SOCKET}", f"-R{inbound}:{pods.SUPERVISOR_SOCKET}"),
            *("--", host.strip("[]")),
        ]
        with said.open("wb") as errors:
            ssh = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._environment,
                bufsize=0,
            )
        self._ssh = ssh
        patience = threading.Timer(0 if self._closed.is_set() else LOGIN_SECONDS, ssh.kill)
        with ssh:
            patience.start()
            has_worked = any(pods.GREETING.encode() in line for line in ssh.stdout or ())
            patience.cancel()
            if has_worked:
                self._is_logged_in, self._error = True, ""
                self._keep_alive(ssh)
            self._is_logged_in = False
            ssh.kill()
        lines = said.read_text(errors="replace").splitlines()
        for path in (known, said, self._outbound):
            path.unlink(missing_ok=True)
        return has_worked, " ".join(lines[-1:]) or "the login has ended, or has not answered."

    def _keep_alive(self, ssh: subprocess.Popen[bytes]) -> None:
        """The login ends when these lines do, and so also with this process."""
        while ssh.stdin and ssh.poll() is None and not self._closed.is_set():
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                ssh.stdin.write(b"\n")
                ssh.wait(pods.SILENT_SECONDS / 10)


def _made_at(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0
