"""Reads node_requirements, with the files that it includes. Hosts get the text, and none of the files."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ...module_utils.contract.errors import WiretrainError
from ..planner.nodes import Requirements

MOST_BYTES = 1 << 20
INCLUDE = re.compile(r"\s*(?:-([rc])\s*|--(r)equirement[=\s]+|--(c)onstraint[=\s]+)(.+?)\s*")
# A path that counts from the file's own folder, alone or after an option.
RELATIVE_PATH = re.compile(
    r"\s*((-e|-f|--editable|--find-links)[=\s]*(?![=\s/$]|[\w+.-]+\s*(:|@))\S+|\..*|\w[\w./+-]*\.(whl|zip|tar\.gz))\s*"
)
# What `pip freeze` writes in a conda environment.
BUILD_FOLDER = re.compile(r"@ *file:///(croot|home/conda|opt/conda/conda-bld|tmp/build|Users|[A-Z]:)")
OTHER_FORMATS = (".toml", ".yml", ".yaml")


def read(name: str) -> Requirements:
    path = Path(name).expanduser()
    if path.suffix.lower() in OTHER_FORMATS:
        raise WiretrainError(
            f"node_requirements is {name}, but must be a file for `pip install -r`. `uv export` and "
            "`pip list --format=freeze` write one."
        )
    reader = _Reader()
    reader.add(path, "r", "node_requirements")
    return Requirements("\n".join(reader.lines["r"]), "\n".join(reader.lines["c"]))


class _Reader:
    def __init__(self) -> None:
        # By pip's option: requirements and constraints.
        self.lines: dict[str, list[str]] = {"r": [], "c": []}
        self._seen: set[tuple[Path, str]] = set()

    def add(self, path: Path, kind: str, origin: str) -> None:
        if (path.resolve(), kind) in self._seen:
            return
        self._seen.add((path.resolve(), kind))
        number = 1
        # A backslash carries a line on into the next.
        for line in re.split(r"(?<!\\)\n", re.sub(r"\r\n?", "\n", _text(path, origin))):
            place = f"line {number} of {path}"
            number += 1 + line.count("\n")
            words = re.sub(r"(^|\s)#.*|[\"']", "", line.replace("\\\n", ""))
            found = INCLUDE.fullmatch(words)
            # A URL is pip's to fetch. An absolute path that is not here lies in the image.
            if found and "://" not in found[4] and (found[4][0] != "/" or Path(found[4]).exists()):
                self.add(path.parent / found[4], found[1] or found[2] or found[3], place)
            else:
                _check(words, place)
                self.lines[kind].append(line)


def _text(path: Path, origin: str) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise WiretrainError(f"{origin} names {path}, which has more than 1 MiB.")
        return content.decode(json.detect_encoding(content))  # PowerShell writes UTF-16.
    except OSError as error:
        raise WiretrainError(f"{origin} names {path}, which cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise WiretrainError(f"{path} cannot be read as UTF-8 text: {error}. Save it as UTF-8.") from error


def _check(words: str, place: str) -> None:
    if RELATIVE_PATH.fullmatch(words):
        raise WiretrainError(
            f"{place}, `{words.strip()}`, needs files that the image's build does not have. Take it out, and "
            "install it from job_src with job_setup."
        )
    if BUILD_FOLDER.search(words):
        raise WiretrainError(
            f"{place} names a folder on the machine that built the package. Write the file again with "
            "`pip list --format=freeze`."
        )
    if odd := re.search(r"[^\t -~]", words.partition("/")[0]):
        raise WiretrainError(
            f"{place} has the character U+{ord(odd[0]):04X}, which pip cannot read. Retype it."
        )
