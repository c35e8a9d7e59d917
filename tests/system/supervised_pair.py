"""Runs two real supervisors, rotates their keys, and prints what it saw as JSON.

The argument is a folder that holds each host's state folder under `state`, and under `staged` the files
that a key rotation would write. This runs in the QEMU guest too, where there is no pytest and no Ansible.
"""

import json
import sys
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import write_atomically
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import INTERFACE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import PROBE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE, StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import supervisor_client

from .namespaces import linked_nodes

WITH_STATE = Path(__file__).parent / "programs" / "with-state.sh"
SECONDS = 240  # Emulated, on a slow and busy processor, the supervisors take a minute to start.


class Supervised:
    def __init__(self, node, state):
        self._node, self._state = node, state
        self.process = node.start(
            "sh", WITH_STATE, state.root, sys.executable, "-I", "-S", NODE_STATE.supervisor, "supervise"
        )

    def wait_for(self, what, condition):
        status = supervisor_client.wait_for(self._state, condition, seconds=SECONDS)
        assert status, f"{self._node.hostname} has not {what} after {SECONDS} s"

    def stage(self, staged):
        write_atomically(
            self._state.key_files["wireguard"].next, staged.key_files["wireguard"].next.read_bytes()
        )
        self._state.members.write(staged.members.require())

    def wait_for_switch(self):
        self.wait_for("switched keys", lambda _: not self._state.key_files["wireguard"].next.exists())

    def observe(self):
        """Probe the peer, then ask the kernel what it has."""
        membership = self._state.members.require()
        members = membership["table"]["members"]
        peers = {name: member["address"] for name, member in members.items() if name != membership["host"]}
        request = {"addresses": peers, "seconds": SECONDS}
        status = supervisor_client.ask(self._state, PROBE, request, timeout=2 * SECONDS)
        (link,) = json.loads(self._node.run("ip", "-json", "-details", "link", "show", INTERFACE))
        routes = map(str.split, self._node.run("wg", "show", INTERFACE, "allowed-ips").splitlines())
        return {
            "status": status,
            "kind": link["linkinfo"]["info_kind"],
            "mtu": link["mtu"],
            "public_key": self._node.run("wg", "show", INTERFACE, "public-key").strip(),
            "peer_keys": {min(addresses): key for key, *addresses in routes},
        }


def watch(pair, folder):
    for supervised in pair.values():
        supervised.wait_for("answered", bool)
    started = {name: supervised.observe() for name, supervised in pair.items()}
    for name, supervised in pair.items():
        supervised.stage(StateDir(folder / "staged" / name))
    for supervised in pair.values():
        supervised.wait_for_switch()
    return {"started": started, "rotated": {name: supervised.observe() for name, supervised in pair.items()}}


def main():
    folder = Path(sys.argv[1]).resolve()
    states = {path.name: StateDir(path) for path in sorted((folder / "state").iterdir())}
    members = states["a"].members.require()["table"]["members"]
    with linked_nodes([members[name]["hostname"] for name in states]) as nodes:
        pair = {name: Supervised(node, states[name]) for name, node in zip(states, nodes, strict=True)}
        try:
            print(json.dumps(watch(pair, folder)))
        finally:
            for name, supervised in pair.items():
                print(f"--- {name}\n{supervised.process.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
