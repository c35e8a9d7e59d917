"""Gives back the text that the user has typed, where YAML, JSON or an INI line has made a number of it.

To them 1.10 is 1.1, 010 is 8 and 12:30 is 750.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache

import yaml

from .internals import Place

YAML_NUMBER = re.compile(r"(?:[&!]\S+\s+)*([-+\w.]+(?::[\d_.]+)*)")  # An anchor or a tag may come first.
PLAIN_NUMBER = re.compile(r"(?<![\w.+-])[-+]?\.?\d(?:[eE][-+]|[\w.])*")
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def as_typed(value: object, place_of: Callable[[object], Place]) -> object:
    """Raises ValueError for a number whose spelling cannot be told."""
    if isinstance(value, Mapping):
        return {key: as_typed(item, place_of) for key, item in value.items()}
    if isinstance(value, list):
        return [as_typed(item, place_of) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    texts, is_exact = place_of(value)
    if is_exact:
        words = (found[1] for text in texts if (found := YAML_NUMBER.match(text)))
        spellings = {word for word in words if _yaml_value(word) == value}
    else:
        spellings = {
            word for text in texts for word in _numbers(text).get((isinstance(value, int), value), ())
        }
    if len(spellings) > 1:
        raise ValueError("has a number that is spelled in several ways where it is set. Put it in quotes")
    return next(iter(spellings), value)  # One that was computed has no spelling.


@lru_cache(maxsize=16)
def _numbers(text: str) -> dict[tuple[bool, float], set[str]]:
    """The spellings of each number in a JSON document or an INI line, by wholeness and value."""
    found: dict[tuple[bool, float], set[str]] = {}
    for word in PLAIN_NUMBER.findall(JSON_STRING.sub(" ", text) if text.lstrip().startswith("{") else text):
        with suppress(ValueError):
            is_whole = "x" in word.lower() or not re.search("[.eE]", word)
            found.setdefault((is_whole, int(word, 0) if is_whole else float(word)), set()).add(word)
    return found


def _yaml_value(word: str) -> object:
    with suppress(yaml.YAMLError, ValueError):
        return yaml.safe_load(word)
    return None
