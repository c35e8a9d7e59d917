"""Steps and assertions that several fleet tests share."""

import json
import re
import shlex

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE

from ..waiting import wait_for
from .harness import JOBS, STATE

SHORT_GPT = ["--steps", "12", "--eval-interval", "12"]


def assert_gpt_trained(fleet, hosts):
    """The validation loss fell, node ranks follow the inventory, and all ranks have the same weights."""
    lines = fleet.result(hosts[0], "output/metrics.jsonl").read_text().splitlines()
    losses = [row["val_loss"] for row in map(json.loads, lines) if "val_loss" in row]
    assert losses[-1] < losses[0] - 1
    digests = set()
    for rank, host in enumerate(hosts):
        log = max(fleet.result(host, "logs").glob("*/output-*.log")).read_text()
        digests.add(re.search(rf"rank{rank} rank {rank} weights sha256 (\w+)", log)[1])
    assert len(digests) == 1
    assert fleet.result(hosts[0], "output/model.pt").stat().st_size > 100_000


def steady(name):
    """The variables of a job that runs until it is released."""
    return {"job_name": name, "job_src": str(JOBS), "job_script": "steady.py"}


def steps(fleet, host="node1"):
    return int(fleet.lab.host(host).run(f"cat {STATE}/data/output/steps", check=False).stdout or 0)


def assert_job_advances(fleet, host="node1"):
    before = steps(fleet, host)
    wait_for(lambda: steps(fleet, host) > before + 2, "the job to take more steps")
    assert fleet.job(host)["state"] == "running"


def release(fleet, *hosts):
    fleet.lab.host(hosts[0]).run(f"touch {STATE}/data/output/release")
    for host in hosts:
        fleet.await_job("succeeded", host)


def peers(fleet, host):
    """Public key -> mesh address, as the live tunnel has them."""
    lines = fleet.node(host, "wg show wg0 allowed-ips", check=False).stdout.splitlines()
    return {key: min(addresses).removesuffix("/32") for key, *addresses in map(str.split, lines)}


def identities(fleet, host):
    return {name: (member["address"], member["public_key"]) for name, member in fleet.members(host).items()}


def reaches(fleet, host, address, *, port=599, user="0", source_port=700):
    """Whether a TCP connection comes about; by default, one between supervisors."""
    connect = (
        "import socket, struct; s = socket.socket(); s.settimeout(2);"
        "s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0));"
        f"s.bind(('', {source_port})); s.connect(('{address}', {port}))"
    )
    return fleet.node(host, f'python3 -c "{connect}"', user=user, check=False).returncode == 0


def link(fleet, host, peer):
    status = fleet.ask(host)
    return status["tunnel"]["peers"].get(peer, {}) if status else {}


def assert_path(fleet, a, b, path, relay=None):
    """Both ends come to agree on the path, and it carries bulk TCP."""

    def views():
        return [(view.get("path"), view.get("relay")) for view in (link(fleet, a, b), link(fleet, b, a))]

    try:
        wait_for(lambda: views() == [(path, relay)] * 2, f"a {path} path between {a} and {b}", 60)
    except AssertionError as error:
        raise AssertionError(f"{error}: {link(fleet, a, b)} and {link(fleet, b, a)}") from None
    answer = fleet.ask(a, "probe", addresses={b: fleet.members(a)[b]["address"]}, seconds=20)
    assert answer["links"][b]["failed"] is None, answer


def dropping(host, match=""):
    """Drop the mesh's packets that arrive at a host, before Docker's rules see them."""
    rule = f"PREROUTING -i {host.uplink} -p udp ! --sport 53 {match} -j DROP"
    return host.changed(f"iptables -t raw -I {rule}", f"iptables -t raw -D {rule}")


def unbatched(host, device=None):
    """Have it send single packets, as a wire carries them. A veth passes an offloaded batch on whole."""
    command = f"ip link set {device or host.uplink} gso_max_segs"
    return host.changed(f"{command} 1", f"{command} 65535")


def unanswered(fleet, host, peers, *, seconds=5):
    """Ping the peers one after the other, over their direct paths, and return those that did not answer."""
    addresses = {peer: fleet.members(host)[peer]["address"] for peer in set(peers)}
    script = (
        f"import sys; sys.path.insert(0, '{NODE_STATE.supervisor}')\n"
        "from wiretrain_node.mesh import endpoints, pulse\n"
        f"for peer in {peers}:\n"
        f"    address = endpoints.pulse_address({addresses}[peer])\n"
        f"    if pulse.exchange(address, timeout={seconds}) is None: print(peer)"
    )
    return fleet.node(host, f"python3 -c {shlex.quote(script)}").stdout.split()
