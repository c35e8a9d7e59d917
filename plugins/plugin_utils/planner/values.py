"""Parsers for single settings. Each raises ValueError with what the value should have been."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Callable, Mapping
from ipaddress import IPv4Address, IPv4Network, ip_address
from pathlib import PurePosixPath
from typing import NamedTuple

from ...module_utils.contract.nodes import SYSCTLS
from ...module_utils.contract.state import NODE_DATA, NODE_STATE

HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# The longest argument or variable that Linux passes to a program.
LONGEST_ARGUMENT = 128 * 1024 - 1
LARGEST_NUMBER = 10**9 - 1
LARGEST_ID = 2**32 - 2
RESERVED_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(NCCL|GLOO|TP)_SOCKET_IFNAME|PET_.*"
    r"|WIRETRAIN_(HOST|OUTPUT_DIR|LAUNCH|ATTEMPT)"
)
SWITCH_WORDS = {
    "auto": None,
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
OWN_TORCHRUN_FLAGS = (
    *("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "local-addr", "standalone"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"),
    *("max-restarts", "module", "no-python", "run-path"),
)


class Endpoint(NamedTuple):
    host: str
    port: int | None = None
    ssh_route: str | None = None  # How SSH gets there, if the endpoint is only taken from SSH.

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def is_loopback(self) -> bool:
        try:
            address = ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        return address.is_loopback or address.is_unspecified


def matching(pattern: str, expected: str, *, any_case: bool = False) -> Callable[[str], str]:
    def parse(text: str) -> str:
        text = text.lower() if any_case else text
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"is {text!r}, but must be {expected}")
        return text

    return parse


def one_of(*words: str) -> Callable[[str], str]:
    return matching("|".join(words), " or ".join(f"`{word}`" for word in words), any_case=True)


def between(low: int, high: int | None = None) -> Callable[[int | str], int]:
    def parse(value: int | str) -> int:
        if (
            not re.fullmatch(r"[0-9]+", str(value))
            or int(value) < low
            or int(value) > (high or LARGEST_NUMBER)
        ):
            limit = f"from {low} to {high}" if high else f"of at least {low}, with up to nine digits"
            raise ValueError(f"is {value!r}, but must be a whole number {limit}")
        return int(value)

    return parse


def word_or(word: str, number: Callable[[str], int]) -> Callable[[str], int | None]:
    """The word is parsed as None."""

    def parse(text: str) -> int | None:
        try:
            return None if text.lower() == word else number(text)
        except ValueError as error:
            raise ValueError(f"{error}, or `{word}`") from None

    return parse


def switch(value: object) -> bool | None:
    """None stands for `auto`."""
    word = str(value).lower()
    if word not in SWITCH_WORDS:
        raise ValueError(f"is {value!r}, but must be true, false or `auto`")
    return SWITCH_WORDS[word]


def count(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) *([kmbt]?)", str(value).lower().replace("_", ""))
    number = round(float(match[1]) * 1000 ** " kmbt".index(match[2] or " ")) if match else 0
    if number < 1:
        raise ValueError(f"is {value!r}, but must be a count such as 124M or 1.3B")
    return number


def subnet(text: str) -> IPv4Network:
    try:
        network = IPv4Network(text)
    except ValueError:
        raise ValueError(f"is {text!r}, but must be an IPv4 range such as 10.100.10.0/24") from None
    if network.is_loopback or network.is_multicast or network.is_reserved or not 8 <= network.prefixlen <= 30:
        raise ValueError(f"is {text}, but must be an ordinary range from /8 to /30")
    return network


def address(text: str) -> IPv4Address:
    try:
        return IPv4Address(text)
    except ValueError:
        raise ValueError(f"is {text!r}, but must be an IPv4 address, without a prefix length") from None


def endpoint(text: str) -> Endpoint | None:
    if text.lower() == "none":
        return None
    match = re.fullmatch(r"\[(.+)\](?::(\d+))?", text) or re.fullmatch(r"([^:]+):(\d+)", text)
    host, port = match.groups() if match else (text, None)
    try:
        host = str(ip_address(host))
    except ValueError:
        if not HOST_NAME.fullmatch(host) or re.fullmatch(r"[\d.]+", host):
            raise ValueError(
                f"is {text!r}, but must be `host`, `host:port`, `[IPv6]:port` or `none`"
            ) from None
    if port is not None and not 0 < int(port) < 65536:
        raise ValueError(f"is {text!r}, but its port must be from 1 to 65535")
    return Endpoint(host.lower(), int(port) if port else None)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", text.lower())
    number = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if number < 1 << 20:
        raise ValueError(f"is {text!r}, but must be a size of at least 1m, such as 512m or 16g")
    return number


def user(text: str) -> str:
    match = re.fullmatch(r"([0-9]{1,10})(?::([0-9]{1,10}))?", text)
    if not match or max(map(int, text.split(":"))) > LARGEST_ID:
        raise ValueError(f"is {text!r}, but must be numbers: `uid:gid`")
    if int(match[1]) == 0:
        raise ValueError("is root, who could read the key and alter the tunnel. Choose another uid")
    return f"{int(match[1])}:{int(match[2] or match[1])}"


def packages(names: list[str]) -> list[str]:
    check = matching(r"[\w@][\w.+:=~*()/-]*", "a list of package names")
    return [check(word) for name in names for word in name.split()]


def volumes(mounts: list[str]) -> list[str]:
    check = matching(r"/[^:]*:/[^:]+(:[\w,]+)?", "a list of `/on/host:/in/node`, each with an optional `:ro`")
    normal = []
    for source, target, *options in (check(mount).split(":") for mount in mounts):
        path = PurePosixPath(target)
        if any(path.is_relative_to(own) for own in (NODE_DATA.root, NODE_STATE.root)):
            raise ValueError(f"mounts on {target}, which is wiretrain's. Choose another place, such as /data")
        normal.append(":".join([source, str(path), *options]))
    return normal


def sysctls(mapping: Mapping[object, object]) -> dict[str, str]:
    """An empty value stands for the kernel's own."""
    for name in map(str, mapping):
        if not re.fullmatch(r"net(\.[\w-]+)+", name, re.ASCII):
            raise ValueError(f"has {name!r}, but the names must begin with net. and be a container's own")
        if name == "net.ipv4.tcp_congestion_control":
            raise ValueError(f"sets {name}. Set node_congestion_control instead")
        if name in SYSCTLS:
            raise ValueError(f"sets {name}, which wiretrain needs as it is. Take it out")
    texts = {str(name): "" if value is None else _text(value, str(name)) for name, value in mapping.items()}
    return {name: " ".join(text.split()) for name, text in texts.items()}


def wireguard_go(text: str) -> str:
    check = matching(r"auto|image|(https?|file)://\S+", "`auto`, `image` or a URL")
    return check(text if "://" in text else text.lower())


def arguments(value: object) -> list[str]:
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise ValueError(f"cannot be split like a shell would: {str(error).lower()}") from None
    items = value if isinstance(value, list | tuple) else [value]
    return [_text(item, f"item {number}") for number, item in enumerate(items, 1)]


def torchrun_arguments(value: object) -> list[str]:
    flags = arguments(value)
    for flag in flags:
        # torchrun takes underscores, and any unique prefix of a flag.
        name = flag.partition("=")[0].replace("_", "-")
        if name == "-m" or (
            name.startswith("--") and any(own.startswith(name[2:]) for own in OWN_TORCHRUN_FLAGS)
        ):
            raise ValueError(f"holds {flag}, which wiretrain sets. Take it out")
    return flags


def environment(mapping: Mapping[object, object]) -> dict[str, str]:
    """No message shows a value, as it may be a secret."""
    for name in map(str, mapping):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError("has a key that is not the name of an environment variable")
        if RESERVED_VARIABLES.fullmatch(name):
            raise ValueError(f"sets {name}, which wiretrain sets. Take it out")
    return {str(name): _text(value, str(name)) for name, value in mapping.items()}


def rendezvous_settings(mapping: Mapping[object, object]) -> dict[str, str]:
    settings = {str(key).strip().lower(): _text(value, str(key)).strip() for key, value in mapping.items()}
    for key, value in settings.items():
        if not value or "," in value:
            raise ValueError(f"has {key} empty or with a comma, which torchrun cannot be given")
        if re.search("timeout|keep_alive", key) and not value.isdecimal():
            raise ValueError(f"has {key} as {value!r}, but it must be a whole number")
    return settings


def checkpoint_folder(text: str) -> str:
    path = PurePosixPath(posixpath.normpath(NODE_DATA.current_src / text))
    if NODE_DATA.current_src.is_relative_to(path):
        raise ValueError(
            f"is {text!r}, which holds the code as well. Name a folder such as /job/output/checkpoints"
        )
    return str(path)


def _text(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(
            f"has {what} as {type(value).__name__}, which can be spelled in several ways. Put it in quotes"
        )
    text = str(value)
    if "\0" in text or len(text.encode(errors="replace")) + len(what) >= LONGEST_ARGUMENT:
        raise ValueError(f"has {what} with a NUL byte or more than 128 KiB, which no program can be given")
    return text


def hosts(value: object) -> int | str:
    """A number, a host pattern, or a list of patterns."""
    if isinstance(value, (bool, float, dict)) or re.fullmatch(r"\d*\.\d+", str(value)) or not value:
        raise ValueError("must be a number of trainers from 1, or a host pattern")
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
    return between(1)(int(text)) if re.fullmatch(r"-?\d+", text) and not isinstance(value, list) else text
