"""Every use of a part of Ansible that is private, or that carries no promise to stay.

The tests run it on both ends of the range of ansible-core in meta/runtime.yml. When a new release comes out,
widen that range: what breaks is in this file.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ansible import constants, context
from ansible._internal._datatag._tags import Origin
from ansible.errors import AnsibleError
from ansible.inventory.manager import IGNORED, split_host_pattern
from ansible.parsing.splitter import parse_kv
from ansible.plugins.action import ActionBase
from ansible.template import Templar

from ...module_utils.contract.errors import WiretrainError

Variables = Mapping[str, Any]  # As Ansible holds them: of any type, and not yet templated.

# They go after the user's own arguments, which therefore win, and they beat the SSH configuration.
SSH_OPTIONS = (
    # Without these, a host that vanishes in mid-call hangs the run.
    *("ServerAliveInterval=10", "ServerAliveCountMax=3"),
    # People set these up for their own logins: to attach tmux, to forward a notebook or to colour a tab.
    *("RemoteCommand=none", "RequestTTY=no", "ExitOnForwardFailure=no", "PermitLocalCommand=no"),
)


class BareAction(ActionBase):
    """Ansible's base class of actions, with public names for the parts that wiretrain needs."""

    def __init_subclass__(cls, *, options: tuple[str, ...] = (), connects: bool = True) -> None:
        """With `options`, Ansible refuses any other. An action that calls a module leaves that to it."""
        cls._VALID_ARGS, cls._requires_connection = frozenset(options), connects

    @property
    def raw_arguments(self) -> Variables:
        arguments: Variables = self._task.args
        return arguments

    @property
    def check_mode(self) -> bool:
        return bool(self._task.check_mode)

    @property
    def delegate(self) -> str | None:
        return str(self._task.delegate_to) if self._task.delegate_to else None

    @property
    def templar(self) -> Templar:
        return self._templar

    @property
    def uses_ssh(self) -> bool:
        return bool(self._connection.transport == "ssh")

    @property
    def become_method(self) -> str | None:
        return str(self._connection.become.name) if self._connection.become else None

    @property
    def ssh_extra_args(self) -> str:
        return str(self._connection.get_option("ssh_extra_args") or "") if self.uses_ssh else ""

    @property
    def carries_by_pipe(self) -> bool:
        return False

    def adjust_ssh(self) -> None:
        options = "".join(f" -o {option}" for option in SSH_OPTIONS)
        if not self.ssh_extra_args.endswith(options):
            self._connection.set_option("ssh_extra_args", self.ssh_extra_args + options)

    def ssh_command(self, *options: str) -> list[str]:
        """The words with which ssh reaches this host as Ansible does."""
        option = self._connection.get_option
        words = [option("ssh_executable")]
        for flag, name in (("-p", "port"), ("-l", "remote_user"), ("-i", "private_key_file")):
            words += [flag, str(option(name))] if option(name) else []
        for name in ("ssh_common_args", "ssh_extra_args", "ssh_args"):
            words += shlex.split(option(name) or "")
        return [*words, *options, "--", option("host")]

    def execute(self, module: str, arguments: Mapping[str, object], variables: Variables) -> Variables:
        result = self._execute_module(module, dict(arguments), task_vars=variables)
        return {key: value for key, value in result.items() if key != "invocation"}

    def remote_file(self, name: str) -> str:
        """A path in the SSH user's temporary folder, which is removed when the action ends."""
        shell = self._connection._shell
        return str(shell.join_path(shell.tmpdir or self._make_tmp_path(), name))

    def remove_remote_files(self) -> None:
        self._remove_tmp_path(self._connection._shell.tmpdir)

    def send(self, path: Path) -> str:
        self._choose_transfer()
        return str(self._transfer_file(str(path), self.remote_file(path.name)))

    def receive(self, remote: str, path: Path) -> None:
        """By a pipe, the file comes after whatever the login prints."""
        self._choose_transfer()
        self._connection.fetch_file(remote, str(path))

    def _choose_transfer(self) -> None:
        if self.carries_by_pipe:
            self._connection.set_option("ssh_transfer_method", "piped")


def scratch_folder() -> Path:
    """All of a run's processes share it, and Ansible removes it at the end."""
    return Path(constants.DEFAULT_LOCAL_TMP)


def raw_host_variables(variables: Variables, host: str) -> Variables:
    found: Variables = variables["hostvars"].raw_get(host)
    return found


def extra_variables(variables: Variables) -> Variables:
    found: Variables = variables["hostvars"]._variable_manager.extra_vars
    return found


def extra_variable_names() -> list[list[str]]:
    """The names that each `-e KEY=VALUE ...` sets, in their order."""
    options = context.CLIARGS.get("extra_vars", ())
    return [list(parse_kv(text)) for text in options if not text.startswith(("@", "[", "{"))]


def files_given() -> list[str]:
    """Those that Ansible's command line and configuration name for variables, keys and passwords."""
    given = context.CLIARGS
    named = [
        given.get(key) for key in ("private_key_file", "become_password_file", "connection_password_file")
    ]
    named += [
        *given.get("vault_password_files", ()),
        *(each.rpartition("@")[2] for each in given.get("vault_ids", ())),
    ]
    named += [text[1:] for text in given.get("extra_vars", ()) if text.startswith("@")]
    named += [constants.DEFAULT_VAULT_PASSWORD_FILE]
    named += [each.rpartition("@")[2] for each in constants.DEFAULT_VAULT_IDENTITY_LIST]
    return list(filter(None, named))


def ssh_arguments_given(names: Iterable[str]) -> list[str]:
    return [text for name in names if (text := context.CLIARGS.get(name))]


class Place(NamedTuple):
    """Where a value was typed. Ansible does not say which `-e` has set one, so there may be several texts."""

    texts: list[str]
    is_exact: bool  # They begin with the value. Otherwise it is somewhere in them.


def place_of(variables: Variables, value: object) -> Place:
    origin = Origin.get_tag(value)
    if origin is None:
        return Place([], is_exact=False)
    if origin.path:
        texts = [_text_of(variables["hostvars"]._loader, origin.path)]
    else:
        texts = [text for text in context.CLIARGS.get("extra_vars", ()) if text.startswith(("{", "["))]
    if line := origin.line_num:
        texts = ["".join(_lines(text)[line - 1 : line])[(origin.col_num or 1) - 1 :] for text in texts]
    return Place(texts, is_exact=bool(origin.col_num))


def file_of(value: object) -> str | None:
    origin = Origin.get_tag(value)
    return origin.path if origin else None


@cache
def _text_of(loader: Any, path: str) -> str:
    """Decrypted. A program's text is not the inventory that it prints."""
    text = str(loader.get_text_file_contents(path)) if os.path.isfile(path) else ""
    return "" if text.startswith("#!") else text.removeprefix("\ufeff")


@cache
def _lines(text: str) -> list[str]:
    return re.split("\r\n|[\n\r\x85\u2028\u2029]", text)


def parsed_sources(variables: Variables) -> set[str]:
    """The inventory files that Ansible could parse. No variable tells a task that."""
    return set(variables["hostvars"]._inventory._inventory.processed_sources)


def hosts_matching(variables: Variables, pattern: str) -> list[str]:
    """Ansible only warns of a part that matches nothing, and a typo would then cost the job a host."""
    find = partial(variables["hostvars"]._inventory.get_hosts, ignore_limits=True, ignore_restrictions=True)
    try:
        for part in split_host_pattern(pattern):
            if not find(part.lstrip("!&")):
                raise WiretrainError(f"job_hosts has {part!r}, which matches nothing in the inventory.")
        return [str(host.name) for host in find(pattern)]
    except (AnsibleError, IndexError) as error:
        raise WiretrainError(f"job_hosts is no host pattern: {error}") from error


def is_ignored_source(name: str) -> bool:
    """Whether Ansible skips a file of this name in an inventory folder."""
    return bool(IGNORED.search(os.fsencode(name)))
