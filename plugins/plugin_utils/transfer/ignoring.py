"""Which files are no part of a project: git says so in a repository, and .gitignore files elsewhere."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

END = "\0"  # No file's name can hold this character.
GIT_SECONDS = 300

Rules = list[tuple[Path, GitIgnoreSpec]]


class Ignoring(NamedTuple):
    """The ignore rules that apply within one folder."""

    rules: Rules
    by_git: set[str] | None  # Absolute paths. If git has answered, the rules play no part.

    @classmethod
    def at(cls, root: Path, *, asks_git: bool) -> Ignoring:
        return cls(_inherited_rules(root) + _rules_of(root), _ask_git(root) if asks_git else None)

    def within(self, folder: Path) -> Ignoring:
        if os.path.lexists(folder / ".git") and (answer := _ask_git(folder)) is not None:
            return Ignoring([], answer)
        return self if self.by_git is not None else Ignoring(self.rules + _rules_of(folder), None)

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        if self.by_git is not None:
            return str(path) in self.by_git
        return _is_ignored(path, self.rules, is_folder=is_folder)


def ignores_itself(folder: Path) -> bool:
    """Tools put such a .gitignore in their caches."""
    return _is_ignored(folder / ".gitignore", _rules_of(folder), is_folder=False)


def patterns(lines: Iterable[str]) -> GitIgnoreSpec:
    spec = GitIgnoreSpec.from_lines([])
    for line in lines:
        with suppress(ValueError, re.error):  # As in git, a malformed line matches nothing.
            spec += GitIgnoreSpec.from_lines([line])
    return spec


def _ask_git(folder: Path) -> set[str] | None:
    """None outside a repository, in a folder that is itself ignored, or where git does not run."""
    git = ["git", "--no-optional-locks", "-C", str(folder)]
    status = ["status", "--porcelain", "-z", "--no-renames", "--ignored=matching", "--untracked-files=normal"]
    try:
        top, listing = (
            os.fsdecode(subprocess.run(command, capture_output=True, timeout=GIT_SECONDS, check=True).stdout)
            for command in ([*git, "rev-parse", "--show-cdup"], [*git, *status, "--ignore-submodules", "."])
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = (line[3:] for line in listing.split("\0") if line.startswith("!! "))
    ignored = {os.path.normpath(os.path.join(folder, top.removesuffix("\n"), line)) for line in lines}
    return ignored if ignored.isdisjoint(map(str, (folder, *folder.parents))) else None


def _rules_of(folder: Path) -> Rules:
    path = folder / ".gitignore"
    if not path.is_file():
        return []
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    return [(folder, patterns(map(_exact, lines)))]


def _exact(line: str) -> str:
    """git tries a rule on one entry at a time. pathspec also applies it to all below a folder that it
    matches, which goes wrong with `!`. So both the rule and the path get a last part that marks the end.
    """
    line = re.sub(r"(?<!\\) +$", "", line)
    rule = line.removeprefix("!").removesuffix("/")
    if not rule or line.startswith("#") or rule.endswith("\\"):
        return ""
    rule = re.sub(r"/\*\*$", "/**/*", rule if "/" in rule else f"**/{rule}")
    return f"{'!' if line.startswith('!') else ''}{rule}/{END}{'folder' if line.endswith('/') else '*'}"


def _inherited_rules(root: Path) -> Rules:
    """The rules of the folders above, up to the top of the repository, unless they ignore `root` itself."""
    rules: Rules = []
    for folder in () if (root / ".git").exists() else root.parents:
        rules = _rules_of(folder) + rules
        if (folder / ".git").exists():
            return [] if _is_ignored(root, rules, is_folder=True) else rules
    return []


def _is_ignored(path: Path, rules: Rules, *, is_folder: bool) -> bool:
    kind = "folder" if is_folder else "file"
    verdicts = (
        spec.check_file(f"{path.relative_to(base)}/{END}{kind}").include for base, spec in reversed(rules)
    )
    return next((verdict for verdict in verdicts if verdict is not None), False)
