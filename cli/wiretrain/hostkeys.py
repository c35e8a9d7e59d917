"""Find how OpenSSH reaches a host, fetch the host's key, and keep it where OpenSSH will look."""

import ipaddress
import logging
import os
import re
import select
import shlex
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import paramiko

# Without a handler, paramiko prints a traceback for each failure that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:(?:(?P<name>\w[\w.-]*)|\[(?P<bracketed>[\w:.]+)\])(?::(?P<port>\d{1,5}))?|(?P<bare>[\w:.]+))",
    re.ASCII,
)
_SETTINGS = re.compile(
    r"^(?:hostname|port|user|proxy(?:command|jump)|hostkey(?:alias|algorithms)"
    r"|hashknownhosts|(?:user|global)knownhostsfile) .+$",
    re.MULTILINE,
)


class SSHError(Exception):
    """A host cannot be looked up or reached. The message gives the cause."""


@dataclass(frozen=True)
class Destination:
    """A host as its user names it. What is left out comes from the SSH config."""

    host: str
    user: str | None = None
    port: int | None = None
    key: str | None = None  # The file of the private key.
    is_from_line: bool = False  # Of a provider, whose addresses and ports may change.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Accept only what is plain text to ssh, to a shell, to an INI file and to Jinja."""
        match = _DESTINATION.fullmatch(text)
        if not match:
            raise ValueError(f"{text!r} is not an SSH alias, an address or [user@]host[:port]")
        port = int(match["port"]) if match["port"] else None
        if port is not None and not 0 < port < 2**16:
            raise ValueError(f"the port of {text!r} is not between 1 and 65535")
        host = match["name"] or str(ipaddress.ip_address(match["bracketed"] or match["bare"]))
        return cls(host, match["user"], port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.port and ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


@dataclass(frozen=True)
class Route:
    """What OpenSSH makes of a destination."""

    destination: Destination
    hostname: str
    port: int
    jump: "Route | None"
    proxy: tuple[str, ...]  # A command that carries the connection, or empty for a direct one.
    algorithms: tuple[str, ...]
    key_name: str  # The host's name in known_hosts.
    key_files: tuple[Path, ...]
    new_keys_file: Path | None
    hash_name: bool


@dataclass(frozen=True)
class KnownKey:
    marker: str  # "@revoked", "@cert-authority" or empty.
    kind: str
    base64: str
    file: Path


def find_route(destination: Destination, *, config: Path | None) -> Route:
    return _find_route(destination, ["ssh", "-F", str(config)] if config else ["ssh"], via="", behind=())


def _find_route(
    destination: Destination, ssh: list[str], *, via: str, behind: tuple[Destination, ...]
) -> Route:
    if destination in behind:
        raise SSHError(f"its ProxyJump settings lead back to {destination}")
    # paramiko ignores Include and the system-wide config, so OpenSSH flattens the config for it.
    flat = subprocess.run(
        [*ssh, "-G", *_arguments(destination, via=via)], capture_output=True, text=True, check=False
    )
    if flat.returncode:
        raise SSHError(" ".join(flat.stderr.split()))
    settings = paramiko.SSHConfig.from_text("\n".join(_SETTINGS.findall(flat.stdout))).lookup(
        destination.host
    )
    hostname, port = settings["hostname"], settings.as_int("port")

    jump, proxy = None, []
    if "proxyjump" in settings:
        earlier, _, last = settings["proxyjump"].rpartition(",")
        jump = _find_route(Destination.parse(last), ssh, via=earlier, behind=(*behind, destination))
        proxy = [*ssh, "-oBatchMode=yes", "-oControlMaster=no", "-oUpdateHostKeys=no"]
        proxy += ["-W", f"[{hostname}]:{port}", *_arguments(jump.destination, via=earlier)]
    elif command := settings.get("proxycommand"):
        # paramiko has expanded the other tokens.
        tokens = {"%%": "%", "%n": destination.host, "%k": settings.get("hostkeyalias", destination.host)}
        proxy = ["sh", "-c", "exec " + re.sub("%[%nk]", lambda token: tokens[token[0]], command)]

    user_files = _files(settings.get("userknownhostsfile", "none"))
    return Route(
        destination=destination,
        hostname=hostname,
        port=port,
        jump=jump,
        proxy=tuple(proxy),
        algorithms=tuple(settings["hostkeyalgorithms"].split(",")),
        key_name=settings.get("hostkeyalias", hostname if port == 22 else f"[{hostname}]:{port}"),
        key_files=user_files + _files(settings.get("globalknownhostsfile", "none")),
        new_keys_file=user_files[0] if user_files and user_files[0] != Path(os.devnull) else None,
        hash_name=settings.as_bool("hashknownhosts"),
    )


def _arguments(destination: Destination, *, via: str) -> list[str]:
    options = {"-l": destination.user, "-p": destination.port, "-J": via}
    return [*(f"{flag}{value}" for flag, value in options.items() if value), "--", destination.host]


def _files(setting: str) -> tuple[Path, ...]:
    # `ssh -G` joins paths with spaces, and does not quote those that hold one.
    return tuple(Path(path).expanduser() for path in re.split(" (?=[/~])", setting) if path != "none")


def known_keys(route: Route) -> list[KnownKey]:
    """Ask ssh-keygen, as paramiko's reader knows neither wildcards nor markers."""
    keys = []
    for file in filter(Path.is_file, route.key_files):
        command = ["ssh-keygen", "-q", "-F", route.key_name, "-f", str(file)]
        found = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        for marker, kind, base64 in re.findall(r"^(@\S+)?\s*[^#\s]\S*\s+(\S+)\s+(\S+)", found.stdout, re.M):
            keys.append(KnownKey(marker, kind, base64, file))
    return keys


def fetch_key(route: Route, *, prefer: set[str], timeout: float) -> paramiko.PKey:
    """Return a key that the host has proved it holds, of a preferred kind if it has one. Never logs in."""
    try:
        with _connect(route, timeout=timeout) as link, closing(paramiko.Transport(link)) as transport:
            options = transport.get_security_options()
            options.key_types = sorted(
                (name for name in route.algorithms if name in options.key_types),
                key=lambda name: ("ssh-rsa" if name.startswith("rsa-") else name) not in prefer,
            )
            transport.banner_timeout = transport.handshake_timeout = timeout
            transport.start_client(timeout=timeout)
            return transport.get_remote_server_key()
    except (OSError, EOFError, UnicodeError, paramiko.SSHException) as error:
        raise SSHError(str(error) or "the connection was closed") from error


def remember(route: Route, key: paramiko.PKey, *, file: Path) -> None:
    """Append one line. paramiko's writer would rewrite the file and drop what it cannot parse."""
    name = paramiko.HostKeys.hash_host(route.key_name) if route.hash_name else route.key_name
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with file.open("a+b") as known_hosts:
        known_hosts.seek(max(known_hosts.tell() - 1, 0))
        separator = "" if known_hosts.read() in (b"", b"\n") else "\n"
        known_hosts.write(f"{separator}{name} {key.get_name()} {key.get_base64()}\n".encode())


class _Proxy(paramiko.ProxyCommand):
    def recv(self, size: int) -> bytes:
        # paramiko's own recv misses the end of the stream, and spins on it until the timeout.
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], self.timeout)[0]:
            raise TimeoutError
        return os.read(self.process.stdout.fileno(), size)

    def close(self) -> None:
        self.process.kill()

    def complaint(self) -> str:
        assert self.process.stderr
        os.set_blocking(self.process.stderr.fileno(), False)
        return " ".join((self.process.stderr.read() or b"").decode(errors="replace").split())


@contextmanager
def _connect(route: Route, *, timeout: float) -> Iterator[socket.socket | _Proxy]:
    if not route.proxy:
        with socket.create_connection((route.hostname, route.port), timeout) as connection:
            yield connection
        return
    proxy = _Proxy(shlex.join(route.proxy))
    with proxy.process, closing(proxy):
        try:
            yield proxy
        except (EOFError, paramiko.SSHException) as error:
            raise SSHError(proxy.complaint() or f"its proxy gave no answer: {error}") from error
