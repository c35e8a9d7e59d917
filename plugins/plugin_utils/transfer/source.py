"""The manifest of job_src: which files are the job's code."""

from __future__ import annotations

import getpass
import hashlib
import os
import re
import socket
import stat
import subprocess
import tarfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import file_digest
from ...module_utils.contract.transfers import MANIFEST, Code, Manifest, SourceFile
from ..planner.settings import Settings
from .collection import EXAMPLES

MAX_BYTES = 1 << 30
# .lab holds the lab's SSH key.
NEVER_SENT = (".git", ".lab", "__pycache__")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
LATER_EXAMPLES = ("gpt_diloco.py",)
END = "\0"  # In no file's name.

Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class Source:
    root: Path
    files: dict[str, SourceFile]
    size: int

    def save(self, folder: Path) -> str:
        """Keep the manifest for the rest of this run, and return its digest."""
        content = MANIFEST.encode(Manifest(files=self.files))
        code = hashlib.sha256(content).hexdigest()
        _saved(folder, code).write_bytes(content)
        return code


def root_of(settings: Settings) -> Path:
    return Path(settings.job_src).expanduser().resolve() if settings.job_src else EXAMPLES


def unused_examples(settings: Settings) -> set[Path]:
    """Later examples are sent only when they run. Else an upgrade would change the identity of older jobs."""
    named = Path(settings.job_script or f"{settings.job_module}.py").name
    return set() if settings.job_src else {EXAMPLES / name for name in LATER_EXAMPLES if name != named}


def scan(root: Path, *, include: list[str], leave_out: Collection[Path]) -> Source:
    if not root.is_dir():
        raise WiretrainError(
            f"job_src {root} is not a folder. Name the folder, and the script in job_script."
        )
    found: dict[Path, os.stat_result] = {}
    size = 0
    for path, info in _walk(root, root, _inherited_rules(root), patterns(include), leave_out, False):
        found[path] = info
        size += info.st_size if stat.S_ISREG(info.st_mode) else 0
        if size > MAX_BYTES:  # Before any file is read.
            largest = max(found, key=lambda path: found[path].st_size).relative_to(root)
            raise WiretrainError(
                f"job_src {root} holds more than 1 GiB, {largest} for one. "
                "Put data on the hosts and mount it "
                "with node_volumes, and list it in .gitignore."
            )
    # An included file's folders may themselves be ignored.
    for parent in {path.parent for path in found} - found.keys():
        found |= {folder: folder.stat() for folder in (parent, *parent.parents) if root in folder.parents}
    return Source(
        root, {str(path.relative_to(root)): _entry(path, info) for path, info in found.items()}, size
    )


def patterns(lines: Iterable[str]) -> GitIgnoreSpec:
    spec = GitIgnoreSpec.from_lines([])
    for line in lines:
        with suppress(ValueError, re.error):  # As in git, a malformed line matches nothing.
            spec += GitIgnoreSpec.from_lines([line])
    return spec


def blobs(code: Code, *, saved_in: Path) -> dict[str, Path]:
    """Where to find the content of each digest in a saved manifest, the manifest's own included."""
    manifest = MANIFEST.at(_saved(saved_in, code["code"]))
    files = manifest.require()["files"]
    return {code["code"]: manifest.path} | {
        entry["digest"]: Path(code["root"], name) for name, entry in files.items() if entry["digest"]
    }


def write_archive(target: Path, contents: dict[str, Path]) -> None:
    with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
        for digest, path in contents.items():
            archive.add(path, arcname=digest)


def operator() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def commit(root: Path) -> str | None:
    """The commit that the code comes from, marked if it has changed since."""
    command = ["git", "-C", str(root), "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _saved(folder: Path, code: str) -> Path:
    return folder / f"manifest-{code}"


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
    """Those of the folders above, up to the top of the repository, unless they disown this one."""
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


def _comes_and_goes(folder: Path, leave_out: Collection[Path]) -> bool:
    """Whether the folder holds the results or is a tool's cache. Its arrival must not change the job."""
    return any(folder in path.parents for path in leave_out) or _is_ignored(
        folder / ".gitignore", _rules_of(folder), is_folder=False
    )


def _walk(
    root: Path, folder: Path, rules: Rules, include: GitIgnoreSpec, leave_out: Collection[Path], ignored: bool
) -> Iterator[tuple[Path, os.stat_result]]:
    rules = rules + _rules_of(folder)
    for path in sorted(folder.iterdir()):
        info = path.lstat()
        is_folder = stat.S_ISDIR(info.st_mode)
        suffix = "/" if is_folder else ""
        if path.name in NEVER_SENT or path in leave_out:
            continue
        if is_folder and any(os.path.exists(path / mark) for mark in ENVIRONMENT_MARKS):
            continue
        hidden = ignored or _is_ignored(path, rules, is_folder=is_folder)
        wanted = not hidden or include.match_file(f"{path.relative_to(root)}{suffix}")
        is_file = stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
        if wanted and (is_file or (is_folder and not _comes_and_goes(path, leave_out))):
            yield path, info
        if is_folder and (wanted or include.patterns):
            yield from _walk(root, path, rules, include, leave_out, hidden)


def _entry(path: Path, info: os.stat_result) -> SourceFile:
    if stat.S_ISLNK(info.st_mode):
        return SourceFile(digest=None, link=os.readlink(path), mode=0o777)
    return SourceFile(
        digest=file_digest(path) if stat.S_ISREG(info.st_mode) else None, link=None, mode=info.st_mode & 0o777
    )
