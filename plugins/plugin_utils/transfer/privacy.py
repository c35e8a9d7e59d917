"""The files that stay on the controller, in a launch and in a push, unless they are named on purpose."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .ignoring import patterns

PRIVATE_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
    *(".aws", ".azure", ".docker", ".gnupg", ".kaggle", ".kube", ".ssh", ".git", ".lab"),
    *(".git-credentials", ".netrc", ".npmrc", ".pgpass", ".pypirc", ".vault[-_]pass*"),
    *("id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk", "id_rsa"),
)
PRIVATE = re.compile("|".join(map(fnmatch.translate, PRIVATE_NAMES)))
TEMPLATES = (".example", ".sample", ".template")
MAY_BE_A_KEY = re.compile(r".*\.(key|pem)|id_[^.]*|[^.]*(key|rsa|ed25519)[^.]*", re.I)
KEY_MARK, KEY_BYTES = b"PRIVATE KEY-----", 1 << 16


class Privacy:
    def __init__(self, include: Iterable[str]) -> None:
        self._include = [patterns([line]) for line in include]

    def withholds(self, path: Path, name: str) -> bool:
        """`name` is the path within what is sent, with a slash after a folder's."""
        return is_private(path) and not self.is_named(name)

    def is_named(self, name: str) -> bool:
        """A pattern such as `*` or `data/`, which takes any file in that place, names none on purpose."""
        any_other = re.sub(r"[^/]+(/?)$", "\0\\1", name)
        return any(each.match_file(name) and not each.match_file(any_other) for each in self._include)


def is_private(path: Path) -> bool:
    name = path.name
    if PRIVATE.match(name):
        return not name.endswith(TEMPLATES)
    if MAY_BE_A_KEY.fullmatch(name) and path.is_file():
        with suppress(PermissionError), path.open("rb") as file:
            return KEY_MARK in file.read(KEY_BYTES)
        return True
    return False
