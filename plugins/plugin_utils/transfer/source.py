"""The manifest of job_src: which files are the job's code."""

from __future__ import annotations

import getpass
import hashlib
import os
import posixpath
import socket
import stat
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...module_utils.commands import CommandError, run
from ...module_utils.contract import bundles
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.files import file_digest
from ...module_utils.contract.state import NODE_DATA
from ...module_utils.contract.transfers import MANIFEST, Code, Entry, Manifest
from ..planner import wording
from ..planner.settings import Settings
from .collection import EXAMPLES
from .ignoring import Ignoring, ignores_itself, patterns
from .privacy import Privacy

MAX_BYTES = 1 << 30
GZIP_FORMAT = 16 + zlib.MAX_WBITS
UNLISTED = (".git", ".lab", "__pycache__")  # No one expects these to be sent.
CODE_SUFFIXES = (".py", ".sh")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Source:
    root: Path
    files: dict[str, Entry]
    size: int
    left_out: list[str]  # A folder's name ends with a slash.

    def save(self, folder: Path) -> str:
        """Keep the manifest for the rest of this run, and return its digest."""
        content = MANIFEST.encode(Manifest(files=self.files))
        code = hashlib.sha256(content).hexdigest()
        _saved(folder, code).write_bytes(content)
        return code


def root_of(settings: Settings) -> Path:
    return Path(settings.job_src).expanduser().resolve() if settings.job_src else EXAMPLES


def scan(
    root: Path, *, include: list[str], leave_out: Collection[Path], checkpoint_dir: str | None = None
) -> Source:
    if not root.is_dir():
        raise WiretrainError(
            f"job_src {root} is not a folder. Name the folder, and the script in job_script."
        )
    if (root / ".ssh").is_dir() and root == Path.home().resolve():
        raise WiretrainError(
            "job_src is your home folder, with your keys. Run this in the project's own folder."
        )
    found: dict[Path, os.stat_result] = {}
    place, saves = PurePosixPath(checkpoint_dir or "/"), None
    if place.is_relative_to(NODE_DATA.current_src):
        saves = root / place.relative_to(NODE_DATA.current_src)
    size, walk = 0, _Walk(root, include, leave_out, saves)
    for path, info in walk.through(root, Ignoring.at(root, asks_git=root != EXAMPLES), is_hidden=False):
        found[path] = info
        size += info.st_size if stat.S_ISREG(info.st_mode) else 0
        if size > MAX_BYTES:  # Before any file is read.
            largest = max(found, key=lambda path: found[path].st_size).relative_to(root)
            raise WiretrainError(
                f"job_src {root} holds more than 1 GiB, {largest} for one. "
                f"List data in .gitignore, and send it with {wording.verb('push')} or mount it with "
                "node_volumes."
            )
    # An included file's folders may themselves be ignored.
    for parent in {path.parent for path in found} - found.keys():
        found |= {folder: folder.stat() for folder in (parent, *parent.parents) if root in folder.parents}
    return Source(
        root, {walk.name(path): entry_of(path, info) for path, info in found.items()}, size, walk.left_out
    )


def stray_links(source: Source, volumes: list[str]) -> list[str]:
    """The links that lead to nothing in a node, unless job_setup or the image puts something there."""
    provided = tuple(f"{place}/" for place in (NODE_DATA.root, *(mount.split(":")[1] for mount in volumes)))
    links = {name: entry["link"] for name, entry in source.files.items() if entry["link"] is not None}
    return [
        f"{name} -> {link}"
        for name, link in links.items()
        if (target := posixpath.normpath(posixpath.join(posixpath.dirname(name), link))) != "."
        and not f"{target}/".startswith(provided)
        and target not in source.files
        and links.keys().isdisjoint(map(str, PurePosixPath(target).parents))
    ]


def blobs(code: Code, *, saved_in: Path) -> dict[str, Path]:
    """Where to find the content of each digest in a saved manifest, the manifest's own included."""
    manifest = MANIFEST.at(_saved(saved_in, code["code"]))
    files = manifest.require()["files"]
    return {code["code"]: manifest.path} | {
        entry["digest"]: Path(code["root"], name) for name, entry in files.items() if entry["digest"]
    }


def packs(blobs: dict[str, Path]) -> Iterator[Iterator[bytes]]:
    """In gzip, so a host can also take several of them joined together."""
    return map(_compressed, bundles.in_packs(blobs))


def _compressed(blocks: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=GZIP_FORMAT)
    yield from map(compressor.compress, blocks)
    yield compressor.flush()


def operator() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def origin_of(folder: Path) -> str:
    """How the hosts know a folder of this machine. Its name need not be text."""
    return f"{socket.gethostname()}:{os.fsencode(folder.resolve()).decode(errors='backslashreplace')}"


def commit(root: Path) -> str | None:
    """The commit that the code comes from, marked if it has changed since."""
    command = ["git", "-C", str(root), "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty"]
    try:
        return run(*command, timeout=30).strip()
    except CommandError:
        return None


def _saved(folder: Path, code: str) -> Path:
    return folder / f"manifest-{code}"


class _Walk:
    def __init__(
        self, root: Path, include: list[str], leave_out: Collection[Path], saves: Path | None
    ) -> None:
        """`saves` is what would become job_checkpoint_dir."""
        self.left_out: list[str] = []
        self._saves = saves
        self._prefix, self._include, self._leave_out = (
            len(os.path.join(root, "")),
            patterns(include),
            leave_out,
        )
        self._privacy = Privacy(include)

    def name(self, path: Path) -> str:
        return str(path)[self._prefix :]

    def through(
        self, folder: Path, ignoring: Ignoring, *, is_hidden: bool
    ) -> Iterator[tuple[Path, os.stat_result]]:
        for path in (folder / name for name in sorted(os.listdir(folder))):
            info = path.lstat()
            is_folder = stat.S_ISDIR(info.st_mode)
            name = self.name(path) + "/" * is_folder
            if path.name in UNLISTED and not self._privacy.is_named(name):
                continue
            is_environment = is_folder and any(os.path.exists(path / mark) for mark in ENVIRONMENT_MARKS)
            if path in self._leave_out or is_environment or self._privacy.withholds(path, name):
                self.left_out += [name] * (not is_hidden)
                continue
            hidden = is_hidden or ignoring.ignores(path, is_folder=is_folder)
            wanted = not hidden or self._include.match_file(name)
            if path == self._saves:
                if is_folder:
                    self._refuse_code(self.through(path, ignoring.within(path), is_hidden=hidden))
                self.left_out += [name] * (not is_hidden)
                continue
            is_file = stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
            if wanted and (is_file or (is_folder and not self._is_generated(path))):
                yield path, info
            elif not is_hidden and not (wanted and is_folder):
                self.left_out.append(name)
            if is_folder and (wanted or self._include.patterns):
                yield from self.through(path, ignoring.within(path), is_hidden=hidden)

    def _refuse_code(self, found: Iterator[tuple[Path, os.stat_result]]) -> None:
        if code := [self.name(path) for path, _ in found if path.suffix in CODE_SUFFIXES]:
            raise WiretrainError(
                f"job_checkpoint_dir is never sent, and it holds code: {listed(code)}. Choose a folder for "
                "checkpoints alone, or list this one in .gitignore if the job does not need those files."
            )

    def _is_generated(self, folder: Path) -> bool:
        """Whether it holds the results or is a tool's cache. Listing it would change the job's identity."""
        return any(
            folder in path.parents for path in (*self._leave_out, *filter(None, [self._saves]))
        ) or ignores_itself(folder)


def entry_of(path: Path, info: os.stat_result) -> Entry:
    if stat.S_ISLNK(info.st_mode):
        return Entry(digest=None, link=os.readlink(path), mode=0o777)
    return Entry(
        digest=file_digest(path) if stat.S_ISREG(info.st_mode) else None, link=None, mode=info.st_mode & 0o777
    )
