"""Checks JSON data against the type that describes it.

Keys that a type does not name are kept, so a release can add one without breaking an older reader. No error
shows a value, which might be a secret.
"""

import json
from functools import cache
from typing import Any, Callable, Literal, TypeVar, Union, cast, get_args, get_origin

from .errors import WiretrainError

T = TypeVar("T")
Check = Callable[[Any], None]

WORDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
    type(None): "null",
}


class Invalid(WiretrainError):
    """Data that does not have the shape of its type."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.place: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.place) or 'it'} {self.args[0]}"


def validate(kind: type[T], value: object) -> T:
    """Return the value itself, or raise Invalid with the place of its first mistake."""
    _check_for(cast(Any, kind))(value)
    return cast(T, value)


def expect(kind: type[T], value: object, what: str) -> T:
    """The same, with an error that is a whole sentence about `what`."""
    try:
        return validate(kind, value)
    except Invalid as error:
        raise WiretrainError(f"{what} is not valid: {error}.") from error


def parse(kind: type[T], content: Union[bytes, str]) -> T:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"is not JSON ({error})") from error
    return validate(kind, value)


@cache
def _check_for(kind: Any) -> Check:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return _any_of(arguments)
    if origin is Literal:
        return _one_of(arguments)
    if origin in (list, dict):
        return _collection(origin, _check_for(arguments[-1]))
    if hasattr(kind, "__required_keys__"):
        return _typed_dict(kind)
    return _plain(kind)


def _plain(kind: type) -> Check:
    accepted = (int, float) if kind is float else kind
    is_number = kind in (int, float)

    def check(value: Any) -> None:
        if not isinstance(value, accepted) or (is_number and isinstance(value, bool)):
            raise Invalid(f"must be {WORDS[kind]}")

    return check


def _one_of(words: tuple[Any, ...]) -> Check:
    def check(value: Any) -> None:
        if value not in words:
            raise Invalid(f"must be one of {', '.join(map(str, words))}")

    return check


def _any_of(kinds: tuple[Any, ...]) -> Check:
    may_be_null = type(None) in kinds
    checks = [_check_for(kind) for kind in kinds if kind is not type(None)]

    def check(value: Any) -> None:
        if value is None and may_be_null:
            return
        mistakes = []
        for alternative in checks:
            try:
                alternative(value)
            except Invalid as error:
                mistakes.append(error)
            else:
                return
        raise mistakes[0]

    return check


def _collection(kind: type, check_item: Check) -> Check:
    check_kind = _plain(kind)

    def check(value: Any) -> None:
        check_kind(value)
        for key, item in value.items() if kind is dict else enumerate(value):
            _check_at(key, item, check_item)

    return check


def _typed_dict(kind: Any) -> Check:
    check_kind = _plain(dict)
    fields = {name: _check_for(field) for name, field in kind.__annotations__.items()}

    def check(value: Any) -> None:
        check_kind(value)
        for name, check_field in fields.items():
            if name in value:
                _check_at(name, value[name], check_field)
            elif name in kind.__required_keys__:
                raise Invalid(f"lacks {name}")

    return check


def _check_at(key: object, value: Any, check: Check) -> None:
    try:
        check(value)
    except Invalid as error:
        error.place.insert(0, str(key))
        raise
