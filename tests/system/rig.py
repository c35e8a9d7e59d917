"""Two nodes joined by WireGuard, on which torchrun runs as planned. It needs no Docker and no supervisor."""

import io
import json
import os
import shutil
import sys
import zipfile
from contextlib import contextmanager

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import (
    INTERFACE,
    own_interface,
    own_member,
    peers_of,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.collection import supervisor_archive
from wiretrain_node.workers.environment import with_startup

from .namespaces import UPLINK_SUBNET, linked_nodes

# The caller's own tuning must neither spoil the planner's environment nor make up for a gap in it.
NOT_INHERITED = ("NCCL_", "GLOO_", "TP_", "TORCH_", "PET_")


class Rig:
    def __init__(self, plan, nodes, folder):
        self.plan, self.nodes, self._folder = plan, nodes, folder

    def output_dir(self, name):
        return self._folder / name / "output"

    def torchrun(self, name, command, *, arguments=None):
        """Start torchrun on one node, with the planner's arguments unless others are given."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(NOT_INHERITED)}
        env = {**inherited, **self.plan.environment(name)}
        env["WIRETRAIN_OUTPUT_DIR"] = str(self.output_dir(name))  # These nodes have no /job.
        env["WIRETRAIN_EVENTS_PIPE"] = os.devnull  # The shim's part.
        env = with_startup(env, self._folder / "code")
        if not self.plan.fleet.hosts[name].uses_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""  # Its container would be given none.
        arguments = arguments or self.plan.torchrun_arguments(name)
        return self.nodes[name].start(
            sys.executable, "-m", "torch.distributed.run", *arguments, *command, env=env
        )

    def received_bytes(self, name):
        """What has come out of the tunnel on this node."""
        (link,) = json.loads(self.nodes[name].run("ip", "-json", "-statistics", "link", "show", INTERFACE))
        return link["stats64"]["rx"]["bytes"]


@contextmanager
def rig_for(plan, folder):
    with linked_nodes(plan.hostnames) as pair:
        nodes = dict(zip(plan.fleet.hosts, pair, strict=True))
        for name, node in nodes.items():
            key_file = folder / f"{name}.key"
            key_file.touch(mode=0o600)
            key_file.write_text(plan.keys[name].private)
            _create_device(node)
            _configure(node, {"host": name, "table": plan.table}, key_file)
            # A stand-in for the node's firewall: TCP reaches the peer through the tunnel or not at all.
            node.run("ip", "rule", "add", "to", UPLINK_SUBNET, "ipproto", "tcp", "prohibit")
        zipfile.ZipFile(io.BytesIO(supervisor_archive())).extractall(folder / "code")
        yield Rig(plan, nodes, folder)


def _create_device(node):
    if not node.succeeds("ip", "link", "add", INTERFACE, "type", "wireguard"):
        program = shutil.which("wireguard-go") or shutil.which("wireguard")
        assert program, "This kernel has no WireGuard, and wireguard-go is not on PATH. Install it."
        node.run(program, INTERFACE)


def _configure(node, membership, key_file):
    (peer,) = peers_of(membership).values()
    node.run(
        *("wg", "set", INTERFACE, "private-key", key_file, "listen-port", own_member(membership)["port"]),
        *("peer", peer["public_key"], "allowed-ips", peer["address"], "endpoint", peer["endpoint"]),
    )
    node.run("ip", "address", "add", own_interface(membership), "dev", INTERFACE)
    node.run("ip", "link", "set", INTERFACE, "mtu", membership["table"]["mtu"], "up")
