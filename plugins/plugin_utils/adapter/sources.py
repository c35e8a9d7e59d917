"""Finds the mistakes in an inventory's files of which Ansible says little or nothing."""

from __future__ import annotations

import codecs
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from . import internals

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
YAML_SUFFIXES = (".yml", ".yaml")
# What a web page or a word processor puts in place of a space or a quote.
LOOKALIKE = re.compile("[\u00a0\u2000-\u200d\u2018\u2019\u201c\u201d\u202f\u2060\u3000]")
MOST_BYTES = 16 << 20


def files(sources: Iterable[str]) -> Iterator[Path]:
    """The files among these inventory sources that Ansible tries to parse."""
    for path in (Path(os.path.abspath(source)) for source in sources):
        if path.is_dir():
            yield from files(
                str(p) for p in sorted(path.iterdir()) if not internals.is_ignored_source(p.name)
            )
        else:
            yield path


def why_unread(path: Path) -> str:
    if not path.exists():
        return f"The inventory {path} does not exist."
    if _content(path).startswith(BYTE_ORDER_MARKS):
        return f"Ansible cannot read {path}, which starts with a byte-order mark. Save it as plain UTF-8."
    cause = lookalike(path) or wrong_suffix(path) or _yaml_mistake(path) or _encoding_mistake(path)
    return (
        f"Ansible cannot parse the inventory {path}, so hosts or settings would be missing. "
        f"{cause or f'`ansible-inventory -i {path} --list` says why.'}"
    )


def lookalike(path: Path) -> str | None:
    """Names the first lookalike character outside comments and quotes."""
    for number, line in _lines(path):
        if found := LOOKALIKE.search(re.sub(r"""(^|\s)[#;].*|"[^"]*"|'[^']*'""", "", line)):
            return f"Line {number} of {path} has a {unicodedata.name(found[0]).lower()}. Retype it."
    return None


def wrong_suffix(path: Path) -> str | None:
    if path.suffix not in (*YAML_SUFFIXES, ".json", "") and _is_yaml(path):
        return f"It reads YAML only from a file that ends in .yml or .yaml, not {path.suffix}. Rename it."
    return None


def _is_yaml(path: Path) -> bool:
    first = next((line for _, line in _lines(path) if line.strip() and not line.lstrip().startswith("#")), "")
    return path.suffix.lower() in YAML_SUFFIXES or bool(re.fullmatch(r"(---|[\w-]+:)\s*(#.*)?", first))


def _yaml_mistake(path: Path) -> str | None:
    """The line itself is not shown, as it may hold a secret."""
    if not _is_yaml(path):
        return None
    try:
        yaml.compose(_content(path).decode(errors="replace"), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        if "\t" in dict(_lines(path)).get(number, ""):
            return f"Line {number} has a tab, which YAML does not allow there. Use spaces."
        return f"Line {number} is not valid YAML: {error.problem}."
    except yaml.YAMLError:
        pass
    return None


def _encoding_mistake(path: Path) -> str | None:
    number = next((number for number, line in _lines(path) if "\ufffd" in line), None)
    return f"Line {number} is not UTF-8. Save the file as UTF-8." if number else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(_content(path).decode(errors="replace").split("\n"), 1)


def _content(path: Path) -> bytes:
    """Nothing for a program, whose text is not the inventory, or for a file that is too large to search."""
    is_text = path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MOST_BYTES
    content = path.read_bytes() if is_text else b""
    return b"" if content.startswith(b"#!") else content
