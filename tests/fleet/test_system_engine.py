"""The lab on a Docker engine as a distribution starts it: with docker0, its firewall and forwarding.

That engine gets a network and a /run of its own, so this machine's are left alone.
"""

import os
import sys

from ..system.namespaces import Node
from ..waiting import wait_for
from .harness import BIN

# Docker looks for its bridges in /sys, which must therefore show this network.
OWN_SYS = """
mkdir /run/cgroup && mount --rbind /sys/fs/cgroup /run/cgroup
mount -t sysfs sysfs /sys && mount --rbind /run/cgroup /sys/fs/cgroup && umount --recursive /run/cgroup
"""
ACROSS_NAT = """
import subprocess
from wiretrain_lab import Lab, Site

lab = Lab(".")
lab.up(hosts=2)
assert lab.engine.url is None
with lab.wired(home=Site("node2")) as net:
    inventory = lab.inventory.read_text()
    direct = f"ansible_host={lab.host('node2').address}"
    lab.inventory.write_text(inventory.replace(direct, net.ssh_variables("node2")))
    subprocess.run(["wiretrain", "run", "-i", lab.inventory, "-e", "job_script=minimal.py"], check=True)
lab.down()
"""


def test_the_lab_trains_on_the_systems_own_engine(tmp_path):
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "ANSIBLE_SSH_CONTROL_PATH_DIR": "/run/ssh"}
    with Node("workstation") as machine:
        machine.run("sh", "-ec", OWN_SYS)
        machine.run("sysctl", "net.ipv4.ip_forward=0")  # Docker drops forwarded packets if it turns this on.
        engine = machine.start("dockerd", f"--data-root={tmp_path}/docker")
        wait_for(lambda: machine.succeeds("docker", "version"), "the engine")
        assert "-P FORWARD DROP" in machine.run("iptables", "--list-rules"), engine.output

        run = machine.start("env", f"--chdir={tmp_path}", sys.executable, "-c", ACROSS_NAT, env=env)

        assert run.wait(1500) == 0, run.output
        assert "succeeded after" in run.output
        assert machine.run("docker", "ps", "--all", "--quiet") == ""
