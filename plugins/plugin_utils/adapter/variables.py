"""Turns one host's variables into Settings, by the roles' argument specs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NotRequired, TypedDict

from ansible.module_utils.common.arg_spec import ArgumentSpecValidator
from ansible.module_utils.common.yaml import yaml_load

from ..planner.settings import PARSERS, Settings
from ..planner.values import LONGEST_ARGUMENT
from ..transfer.collection import ROOT

ROLES = ("host", "mesh", "node", "job", "push", "doctor")
REMOVED = ("job_gloo_pieces",)
VERBATIM = ("job_args", "job_resume_args", "job_setup", "node_registry_password")
EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "list": "a list",
    "dict": "a mapping",
    "str": "text",
}


class Option(TypedDict):
    """One variable in a role's argument specs."""

    type: str
    description: str
    default: NotRequired[object]
    elements: NotRequired[str]
    choices: NotRequired[list[str]]
    no_log: NotRequired[bool]


@cache
def role_options(role: str) -> dict[str, Option]:
    specs = yaml_load((ROOT / "roles" / role / "meta" / "argument_specs.yml").read_bytes())
    options: dict[str, Option] = specs["argument_specs"]["main"]["options"]
    return options


@cache
def options() -> dict[str, Option]:
    return {name: option for role in ROLES for name, option in role_options(role).items()}


def parse(name: str, value: object) -> Any:
    """None stands for the default. Raises ValueError."""
    option = options()[name]
    if isinstance(value, str) and name not in VERBATIM:
        value = value.strip() or None
    if value is None:
        return _default(name)
    # A float has lost its spelling: 1.10 would become 1.1.
    if option["type"] == "str" and isinstance(value, bool | float | list | dict):
        raise ValueError(f"must be text, not {type(value).__name__}. Put it in quotes")
    if (
        option["type"] in ("list", "raw")
        and isinstance(value, str)
        and re.fullmatch(r"\[.*\]", value.strip())
    ):
        raise ValueError(
            "is text that only looks like a list. Leave out the brackets, or give it as YAML, or with -e as "
            f"""JSON: -e '{{"{name}": [...]}}'"""
        )
    texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
    if option["type"] != "raw" and any("\0" in text or len(text) > LONGEST_ARGUMENT for text in texts):
        raise ValueError("has a NUL byte or more than 128 KiB, which no program can be given")
    if option["type"] == "int" and str(value).lower().strip("+-.") in ("inf", "infinity", "nan"):
        raise ValueError(f"is {value!r}, but must be a whole number. Leave it out for the default")
    kind = {key: value for key, value in option.items() if key in ("type", "elements")}
    result = ArgumentSpecValidator({name: kind}).validate({name: value})
    if result.error_messages or (option["type"] == "int" and isinstance(value, bool)):
        shown = "" if is_secret(name) else f"is {value!r}, but "
        raise ValueError(f"{shown}must be {EXPECTED[option['type']]}")
    typed = result.validated_parameters[name]
    if option["type"] == "list":
        typed = [item.strip() for item in typed if item.strip()]
    return PARSERS[name](typed) if name in PARSERS else typed


def settings_from(given: Mapping[str, object], complain: Callable[[str], None]) -> Settings:
    """A bad value is reported and replaced by the default, so that the other checks can go on."""
    parsed = {name: _default(name) for name in options()}
    for name, value in given.items():
        try:
            parsed[name] = parse(name, value)
        except ValueError as error:
            complain(f"{name} {error}.")
    return Settings(**parsed)


def is_ours(name: str) -> bool:
    return name in options()


def is_secret(name: str) -> bool:
    return is_ours(name) and options()[name].get("no_log", False)


def takes_text(name: str) -> bool:
    return is_ours(name) and options()[name]["type"] not in ("int", "bool")


def with_role(name: str) -> str | None:
    """The variable that `image` or `max-restarts` stands for, once it has the name of its role."""
    word = name.lower().replace("-", "_")
    return next((full for role in ("job", *ROLES) if is_ours(full := f"{role}_{word}")), None)


def is_stray(name: str) -> bool:
    """Whether Ansible has made this variable of words that were meant as part of another's value."""
    return name == "_raw_params" or name.startswith("-")


@cache
def near_miss(name: str) -> str | None:
    if is_ours(name) or name.startswith(("ansible_", "inventory_")):
        return None
    return next(iter(difflib.get_close_matches(name.lower(), options(), n=1, cutoff=0.85)), None)


@cache
def _default(name: str) -> Any:
    default = options()[name].get("default")
    return None if default is None else parse(name, default)
