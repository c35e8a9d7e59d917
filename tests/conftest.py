import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def wheel(tmp_path_factory, worker_id):
    """Built from the source distribution, as a release is. The workers of one run share it."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    with (shared / "dist.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(shared.glob("dist/*.whl")):
            subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], cwd=shared, check=True)
    return next(shared.glob("dist/*.whl"))
