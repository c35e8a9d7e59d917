"""Reads the fleet out of Ansible's inventory and variables."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ansible import constants
from ansible.errors import AnsibleError
from ansible.template import Templar
from ansible.utils.vars import transform_to_native_types

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.published import PROJECT_FILE, Typed
from ...module_utils.contract.schema import expect
from ..planner import values, wording
from ..planner.fleet import MAX_HOSTS, Fleet, Host
from ..planner.problems import Problems
from ..planner.settings import Settings
from . import internals, openssh, sources, spelling, variables
from .internals import Variables

SSH_ARGUMENTS = ("ssh_args", "ssh_common_args", "ssh_extra_args")
SSH_PORTS = ("ansible_ssh_port", "ansible_port")
GROUP_VARIABLES = ("mesh_trainer_group", "mesh_coordinator_group")
WINDOWS_WORDS = {"winrm", "psrp", "powershell", "cmd"}
DEFAULT_SOURCE = "/etc/ansible/hosts"
KEY_VARIABLES = ("ansible_private_key_file", "ansible_ssh_private_key_file")
SSH_KEY = re.compile(r"\0(?:-i\0?|(?:-o)?IdentityFile[= ])([^\0]+)", re.I)  # In words that NULs part.
NEAR_MISS = "{} means nothing to wiretrain. Did you mean {}?"
UNKNOWN = "{} means nothing to wiretrain. docs/variables.md lists what does."


def group_names(task_vars: Variables) -> list[list[str]]:
    """The trainers' and the coordinator's groups as the inventory spells them."""
    wanted = (variables.parse(name, task_vars.get(name)).lower() for name in GROUP_VARIABLES)
    return [[group for group in task_vars["groups"] if group.lower() == name] for name in wanted]


def fleet_groups(task_vars: Variables) -> list[str]:
    """Empty if the groups hold too many hosts, as Ansible would take minutes to set up a play for those."""
    groups = [group for names in group_names(task_vars) for group in names if task_vars["groups"][group]]
    return (
        groups if len({host for group in groups for host in task_vars["groups"][group]}) <= MAX_HOSTS else []
    )


class Inventory:
    def __init__(self, task_vars: Variables, templar: Templar) -> None:
        self.problems, self.warnings = Problems(), Problems()
        self._task_vars, self._templar = task_vars, templar

    def fleet(self, *, with_endpoints: bool) -> Fleet:
        """Endpoints may cost a call of ssh for each host, so they are left out where nothing needs them."""
        self._check_sources()
        groups = self._task_vars["groups"]
        trainers, coordinators = (
            dict.fromkeys(host for group in names for host in groups[group])
            for names in group_names(self._task_vars)
        )
        if (count := len(trainers.keys() | coordinators.keys())) > MAX_HOSTS:
            raise WiretrainError(f"The inventory has {count} hosts, and a mesh holds up to {MAX_HOSTS}.")
        self._check_group_overrides()
        self._check_extra_variables()
        for name in filter(trainers.__contains__, coordinators):
            self.problems.add(
                name, "both a trainer and the coordinator, which does not train. Keep it in one group."
            )

        raw = {name: self._raw(name) for name in {**trainers, **coordinators}}
        settings = {name: self._settings(name, raw[name]) for name in raw}
        removed = {name for each in settings.values() for name in each.mesh_remove}
        if not trainers.keys() - removed:
            raise WiretrainError(self._advice())
        names = [name for name in raw if name not in removed]
        if with_endpoints:
            settings |= self._default_endpoints({name: raw[name] for name in names}, settings)
        return Fleet({name: Host(name, name in trainers, settings[name]) for name in names})

    def settings(self, host: str) -> Settings:
        return self._settings(host, self._raw(host))

    def is_set(self, host: str, name: str) -> bool:
        return self._raw(host).get(name) is not None

    def private_files(self, hosts: Iterable[str]) -> list[str]:
        """Those that Ansible is told to read variables, keys and passwords from."""
        found = internals.files_given()
        found += [f"{self._task_vars['playbook_dir']}/{name}" for name in ("group_vars", "host_vars")]
        texts = {*filter(None, _configured_ssh().values()), *internals.ssh_arguments_given(SSH_ARGUMENTS)}
        for host in hosts:
            raw, arguments = self._raw(host), [f"ansible_{name}" for name in SSH_ARGUMENTS]
            given = self._resolve(host, raw, [name for name in (*KEY_VARIABLES, *arguments) if raw.get(name)])
            found += [str(given[name]) for name in KEY_VARIABLES if name in given]
            texts.update(str(given[name]) for name in given.keys() & arguments)
        for text in texts:
            with suppress(ValueError):  # ssh's own error says more.
                found += SSH_KEY.findall("\0".join(["", *shlex.split(text)]))
        return list(dict.fromkeys(found))

    def _check_sources(self) -> None:
        """Ansible only warns of a source that it cannot parse, and keeps the part before the mistake."""
        parsed = internals.parsed_sources(self._task_vars)
        unread = Problems()
        groups = self._task_vars["groups"]
        is_garbled = not any(groups[name] for name in group_names(self._task_vars)[0]) or any(
            map(sources.LOOKALIKE.search, [*groups, *groups["all"]])
        )
        for path in sources.files(self._sources()):
            if str(path) not in parsed:
                unread.add((), sources.why_unread(path))
            elif is_garbled and (cause := sources.wrong_suffix(path)):
                unread.add((), f"Ansible has misread {path}. {cause}")
            elif cause := sources.lookalike(path):
                (unread if is_garbled else self.warnings).add((), cause)
        for host in groups["all"]:
            # A mark before a comment does no harm: it becomes a host of its own, in no group.
            if host.startswith("\ufeff") and host != "\ufeff":
                unread.add(
                    host[1:], "its line starts with a byte-order mark. Save the inventory as plain UTF-8."
                )
        unread.raise_any()

    def _check_group_overrides(self) -> None:
        """Only -e can name the groups, as Ansible picks a play's hosts before it reads their variables."""
        extra_vars = internals.extra_variables(self._task_vars)
        own = self._raw(self._task_vars["inventory_hostname"])
        for name in GROUP_VARIABLES:
            if name not in extra_vars and own.get(name) not in (None, variables.parse(name, None)):
                raise WiretrainError(f"{name} has no effect in the inventory. Give it with -e.")

    def _check_extra_variables(self) -> None:
        """Ansible splits `-e KEY=VALUE` at spaces, once the shell has taken away the quotes."""
        given = internals.extra_variables(self._task_vars)
        spelling = """Quote the value twice, as in -e "job_args='--lr 3e-4'", or put it in a file."""
        if stray := [name for name in given if variables.is_stray(name)]:
            words = " ".join(
                str(given[name]) if name[0] == "_" else f"{name}={given[name]}" for name in stray
            )
            shown = "words" if any(map(variables.is_secret, given)) else repr(words)
            self.problems.add(
                (), f"-e has split a value at its spaces, and {shown} would be lost. {spelling}"
            )
        for names in internals.extra_variable_names():
            for before, name in pairwise(names):
                is_foreign = not (
                    variables.is_ours(name) or variables.is_stray(name) or name.startswith("ansible_")
                )
                if before in variables.VERBATIM and is_foreign:
                    self.warnings.add((), f"-e makes {name} a variable, and no part of {before}. {spelling}")
        for name in given:
            if (meant := variables.with_role(name)) and not _is_referred_to(name, given):
                # A playbook that imports ours may well have an `env` or a `name` of its own.
                is_for_us = wording.is_command() or str(internals.file_of(name)).endswith(PROJECT_FILE)
                (self.problems if is_for_us else self.warnings).add((), NEAR_MISS.format(name, meant))
            if name.partition("_")[0] in variables.ROLES and not (
                variables.is_ours(name) or variables.near_miss(name)
            ):
                self.warnings.add((), UNKNOWN.format(name))

    def _sources(self) -> list[str]:
        given = self._task_vars.get("ansible_inventory_sources", [])
        files = (source for source in given if source and "," not in source)
        return [source for source in files if source != DEFAULT_SOURCE or os.path.exists(source)]

    def _raw(self, host: str) -> Variables:
        return {
            **internals.raw_host_variables(self._task_vars, host),
            "hostvars": self._task_vars["hostvars"],
        }

    def _resolve(self, host: str, raw: Variables, names: list[str]) -> Variables:
        """Template and decrypt."""
        if not names:
            return {}
        templar = self._templar.copy_with_new_env(available_variables=raw)
        resolved = {}
        for name in names:
            try:
                value = templar.template(raw[name])
                if variables.takes_text(name):
                    value = spelling.as_typed(value, partial(internals.place_of, self._task_vars))
                resolved[name] = transform_to_native_types(value, redact=False)
            except ValueError as error:
                self.problems.add(host, f"{name} {error}.")
            except AnsibleError as error:
                # Jinja's errors quote the text, which may be a password that happens to hold `{{`.
                cause = (
                    "it names an undefined variable, lacks its vault password, or holds `{{` without !unsafe."
                    if variables.is_secret(name)
                    else error
                )
                self.problems.add(host, f"{name} cannot be read: {cause}")
        return resolved

    def _settings(self, host: str, raw: Variables) -> Settings:
        for name in raw:
            if (meant := variables.near_miss(name)) and not _is_referred_to(name, raw):
                self.problems.add(host, NEAR_MISS.format(name, meant))
            elif name in variables.REMOVED:  # Other unknown names in an inventory may be the user's own.
                self.warnings.add((), UNKNOWN.format(name))
        if raw.get("mesh_endpoint", "") is None:
            self.warnings.add(
                host,
                "mesh_endpoint is null or None, which asks for the default. For no endpoint, write none.",
            )
        transport = self._resolve(
            host, raw, [n for n in ("ansible_connection", "ansible_shell_type") if n in raw]
        )
        if WINDOWS_WORDS & {str(word).rpartition(".")[2].lower() for word in transport.values()}:
            self.problems.add(
                host, "it runs Windows, and hosts must run Linux. Take it out of the inventory."
            )
        given = self._resolve(host, raw, [name for name in raw if variables.is_ours(name)])
        return variables.settings_from(self._with_typed(given, raw), partial(self.problems.add, host))

    def _with_typed(self, given: Variables, raw: Variables) -> Variables:
        """What the wiretrain command adds to the variables. With -e, it would replace them."""
        if "wiretrain_typed" not in raw:
            return given
        typed = expect(Typed, transform_to_native_types(raw["wiretrain_typed"]), "wiretrain_typed")
        added = {
            "job_env": typed["env"],
            "job_secrets": {name: os.environ[name] for name in typed["secrets"]},
        }
        merged = dict(given)
        for name, more in added.items():
            with suppress(ValueError):  # settings_from reports it.
                merged[name] = variables.parse(name, given.get(name)) | more
        if typed["folder"] and not given.get("job_src"):
            merged["job_src"] = typed["folder"]
        return merged

    def _default_endpoints(
        self, raw: Mapping[str, Variables], settings: Mapping[str, Settings]
    ) -> dict[str, Settings]:
        configured = _configured_ssh()
        questions, routes = {}, {}
        for host, own in raw.items():
            names = ["mesh_endpoint", "ansible_host", "ansible_ssh_host", *SSH_PORTS, *configured]
            given = self._resolve(host, own, [name for name in names if name in own])
            # An invalid mesh_endpoint gets the default too, as `none` would cause a second error.
            if (
                not settings[host].mesh_endpoint
                and str(given.get("mesh_endpoint") or "").strip().lower() != "none"
            ):
                target = str(given.get("ansible_ssh_host") or given.get("ansible_host") or host).strip()
                questions[host] = (
                    target,
                    [given.get(name, default) or "" for name, default in configured.items()],
                )
                port = next((given[name] for name in SSH_PORTS if given.get(name)), 22)
                routes[host] = repr((target.lower(), str(port), questions[host][1]))
        with ThreadPoolExecutor() as pool:
            answers = {
                host: pool.submit(openssh.destination, *question) for host, question in questions.items()
            }
        resolved = {}
        for host, answer in answers.items():
            try:
                endpoint = values.endpoint(answer.result())
            except (ValueError, WiretrainError) as error:
                self.problems.add(
                    host,
                    f"the address that SSH connects to is no endpoint: {error}. "
                    "Set ansible_host or mesh_endpoint.",
                )
                endpoint = values.Endpoint(host)
            resolved[host] = replace(
                settings[host], mesh_endpoint=endpoint and endpoint._replace(ssh_route=routes[host])
            )
        return resolved

    def _advice(self) -> str:
        group = variables.parse("mesh_trainer_group", self._task_vars.get("mesh_trainer_group"))
        where = ", ".join(self._sources()) or "an inventory, named with -i"
        return (
            f"The group [{group}] has no hosts. List your GPU hosts under it in {where}, or let "
            "`wiretrain init HOST...` write it. To try wiretrain without hosts of your own, run `make demo`."
        )


def _configured_ssh() -> dict[str, str | None]:
    value_of = partial(constants.config.get_config_value, plugin_type="connection", plugin_name="ssh")
    return {f"ansible_{name}": value_of(name) for name in SSH_ARGUMENTS}


def _is_referred_to(name: str, given: Variables) -> bool:
    """Whether another variable's template uses it, which makes it the user's own."""
    mention = re.compile(rf"\{{[{{%][^}}]*\b{re.escape(name)}\b")
    others = (value for key, value in given.items() if key not in ("hostvars", "vars"))
    return any(mention.search(str(value)) for value in others if isinstance(value, str | list | dict))
