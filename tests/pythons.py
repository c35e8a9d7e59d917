"""Finds other Pythons than the one that runs the tests. A missing one is an error, never a reason to skip."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

OLDEST_ON_HOSTS = "3.9"
NEWEST_ON_CONTROLLER = "3.13"  # ansible-core 2.20 and later do not install on the oldest, 3.11.


@cache
def python(version):
    """One on PATH or of pyenv's, or else one that uv downloads."""
    uv = [Path(sys.executable).with_name("uv"), "python"]
    pyenv = map(str, Path.home().glob(".pyenv/versions/*/bin"))
    env = {**os.environ, "PATH": os.pathsep.join([*pyenv, os.environ["PATH"]])}
    find = [*uv, "find", "--system", "--no-project", "--resolve-links", version]
    if subprocess.run(find, env=env, capture_output=True, check=False).returncode:
        subprocess.run([*uv, "install", "--no-bin", version], check=True)
    return Path(subprocess.check_output(find, env=env, text=True).strip())
