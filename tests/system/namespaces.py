"""Stand-ins for containers, made of namespaces. Standard library only, as the QEMU guest uses it too."""

import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

UPLINK_SUBNET = "192.0.2.0/24"
UPLINK_ADDRESSES = ("192.0.2.1", "192.0.2.2", "192.0.2.3")
UPLINK_MTU = 1500

# A private /run keeps the nodes' wireguard-go sockets apart, and hides this machine's name services.
# `cat` is process 1: when its input closes, even because pytest was killed, the kernel ends all the rest.
INIT = """
mount -t tmpfs tmpfs /run
mount --bind "$2" /etc/hosts
hostname "$1"
ip link set lo up
echo ready
exec cat
"""


class Process:
    """A command that runs in the background. Its output goes to a file, which a daemon cannot hold up."""

    def __init__(self, command, output, env):
        self._output = output
        self._popen = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )

    @property
    def output(self):
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait(self, seconds=180):
        try:
            return self._popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{shlex.join(self._popen.args)} still runs:\n{self.output}") from None


class Node:
    """Its own network, host name, /etc/hosts and processes. No link leads to this machine's network."""

    def __init__(self, hostname):
        if os.geteuid():
            raise PermissionError("These tests make namespaces. Run them as root.")
        self.hostname = hostname
        self._processes = []

    def __enter__(self):
        with ExitStack() as stack:
            self._files = stack.enter_context(ExitStack())
            hosts = self._files.enter_context(tempfile.NamedTemporaryFile("w"))
            print("127.0.0.1 localhost", file=hosts, flush=True)
            os.fchmod(hosts.fileno(), 0o644)
            self.hosts_file = hosts.name
            unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
            self._init = subprocess.Popen(
                [*unshare, "sh", "-ec", INIT, "sh", self.hostname, self.hosts_file],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.callback(self._end)
            assert self._init.stdout.readline() == b"ready\n", "cannot make the namespaces"
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _end(self):
        self._init.communicate(timeout=60)
        for process in self._processes:
            process.wait()

    def start(self, *command, env=None):
        pid = self._init.pid
        enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--uts"]
        enter.append(f"--pid=/proc/{pid}/ns/pid_for_children")
        output = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._processes.append(Process([*enter, *map(str, command)], output, env))
        return self._processes[-1]

    def run(self, *command):
        process = self.start(*command)
        assert process.wait() == 0, f"{command} failed on {self.hostname}:\n{process.output}"
        return process.output

    def succeeds(self, *command):
        return self.start(*command).wait() == 0

    def plug_into(self, other, port="eth0"):
        # Only the network is entered: the other node's process id means nothing among this node's.
        veth = ["ip", "link", "add", "eth0", "type", "veth", "peer", "name", port, "netns"]
        subprocess.run(
            ["nsenter", f"--target={self._init.pid}", "--net", *veth, str(other._init.pid)], check=True
        )


@contextmanager
def linked_nodes(hostnames):
    """Two nodes on a cable, or three on a switch. As under Docker, each knows only its own name."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(Node(name)) for name in hostnames]
        if len(nodes) == 2:
            nodes[0].plug_into(nodes[1])
        else:
            switch = stack.enter_context(Node("switch"))
            switch.run("ip", "link", "add", "br0", "up", "type", "bridge")
            for number, node in enumerate(nodes):
                node.plug_into(switch, f"port{number}")
                switch.run("ip", "link", "set", f"port{number}", "master", "br0", "up")
        for node, address in zip(nodes, UPLINK_ADDRESSES[: len(nodes)], strict=True):
            node.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
            node.run("ip", "link", "set", "eth0", "mtu", UPLINK_MTU, "up")
            with open(node.hosts_file, "a") as hosts:
                print(address, node.hostname, file=hosts)
        yield nodes


def kernel_has_wireguard():
    with Node("trial") as node:
        return node.succeeds("ip", "link", "add", "wg0", "type", "wireguard")
