"""Runs each role's Molecule scenario."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("role", ["host", "mesh", "node", "job"])
def test_role_converges_rests_and_verifies(role, tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MOLECULE_GLOB": "tests/molecule/*/molecule.yml",
        "MOLECULE_EPHEMERAL_DIRECTORY": str(tmp_path),
    }
    command = ["molecule", "--base-config", HERE / "config.yml", "test", "--scenario-name", role]
    done = subprocess.run(
        command,
        cwd=HERE.parents[1],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    assert "PLAY [Verify]" in done.stdout
    assert "no hosts matched" not in done.stdout
