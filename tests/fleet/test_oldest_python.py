"""The modules on a host whose Python is the oldest that wiretrain accepts."""

import base64
import re
import subprocess

import pytest

from ..pythons import OLDEST_ON_HOSTS, python

PLACE = "/opt/oldest-python"


@pytest.mark.journey
def test_every_module_runs_on_the_oldest_python(fleet):
    host, program = fleet.lab.host("node1"), python(OLDEST_ON_HOSTS)
    parts = [f"bin/{program.name}", f"lib/python{OLDEST_ON_HOSTS}"]
    parts += [f"lib/{path.name}" for path in program.parents[1].glob("lib/libpython*.so*")]
    left_out = [f"--exclude={name}" for name in ("test", "site-packages", "__pycache__", "config-*")]
    packed = subprocess.check_output(["tar", "-cz", *left_out, "-C", program.parents[1], *parts])
    host.run(f"mkdir -p {PLACE} && base64 -d | tar -xz -C {PLACE}", input=base64.b64encode(packed).decode())
    # The wrapper notes each call, which shows that no other Python has stood in.
    wrapper = f'#!/bin/sh\nexport LD_LIBRARY_PATH={PLACE}/lib\necho "$*" >>{PLACE}/calls\n'
    host.put(f"{PLACE}/python", f'{wrapper}exec {PLACE}/bin/{program.name} "$@"\n')
    host.run(f"chmod +x {PLACE}/python; install -m 666 /dev/null {PLACE}/calls")
    assert host.run(f"{PLACE}/python -V").stdout.startswith(f"Python {OLDEST_ON_HOSTS}.")
    fleet.use(f"node1 ansible_python_interpreter={PLACE}/python", "node2")
    named = "--extra-vars=ansible_pipelining=false"  # So that each call names its module.

    try:
        assert "rank 0 weights" in fleet.play("site", named, job_script="minimal.py").stdout
        fleet.play("rotate_keys", named)
        fleet.play("doctor", named, ok=None)
        fleet.play("teardown", named, mesh_teardown=True)
        called = set(
            re.findall(r"AnsiballZ_(?:wiretrain\.fleet\.)?(\w+)", host.run(f"cat {PLACE}/calls").stdout)
        )
    finally:
        host.run(f"rm -rf {PLACE}")

    assert called >= {"facts", "mesh", "node", "probe", "job", "job_info"}
