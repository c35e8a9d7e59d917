"""Makes the environment that job_setup installs into: a venv that also sees all of the image's packages.

Its arguments are the venv's folder, and a stamp under which the last one is kept. It imports nothing of
wiretrain's, as it runs in the user's Python.
"""

from __future__ import annotations

import importlib.util
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

PIP = '#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n'


def make(folder: Path) -> None:
    # With the system's packages comes `pip install --user`, which must go on working where it did.
    venv.create(folder, system_site_packages=bool(site.ENABLE_USER_SITE), symlinks=True)
    (own,) = folder.glob("lib/*/site-packages")
    hooks = (f"import site; site.addsitedir({place!r})\n" for place in site.getsitepackages())
    (own / "wiretrain-image.pth").write_text("".join(hooks))
    if importlib.util.find_spec("pip") is None:  # If this fails, pip says so when it is used.
        subprocess.run([folder / "bin/python", "-m", "ensurepip"], capture_output=True, check=False)
    for name in ("pip", "pip3"):
        (folder / "bin" / name).write_text(PIP)
        (folder / "bin" / name).chmod(0o755)


def main(folder: Path, stamp: str) -> None:
    if not (folder / stamp).exists():
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        make(folder)
        (folder / stamp).touch()


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3])
