"""Build products, kept between runs under a hash of their recipe."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wiretrain-lab"


def digest(*recipe: object) -> str:
    """A short name for a recipe made of strings, bytes, numbers and ordered collections of them."""
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other threads and processes out of the work of this name."""
    locks = folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / name).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cached file or folder `name`. If there is none, `build` creates it at the path it gets."""
    product = folder() / name
    with locked(name):
        if not product.exists():
            with tempfile.TemporaryDirectory(dir=folder(), prefix="partial-") as scratch:
                partial = Path(scratch, name)
                build(partial)
                partial.rename(product)
    return product


def clear() -> None:
    if folder().exists():
        shutil.rmtree(folder())
