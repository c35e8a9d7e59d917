"""The set-up made by hand: the image's own wireguard-go, wg-quick's defaults and bare torchrun."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wiretrain_lab import Host

from .rig import LONGEST_SECONDS, ROOT, Metrics, Rig, parse_metrics

PORT = 51821  # Beside wiretrain's, so that the two can take turns.
FOLDER = "/srv/baseline"


class Baseline:
    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts

    def train(self, script: Path, *arguments: str) -> Metrics:
        """Return the metrics.jsonl of rank 0."""
        command = shlex.join([f"/code/{script.parent.name}/{script.name}", *arguments])
        launchers = [
            host.popen(
                f"rm -rf {FOLDER}/output; docker exec --workdir=/code --env=GLOO_SOCKET_IFNAME=wg0 baseline "
                f"timeout {LONGEST_SECONDS} torchrun --nnodes={len(self._hosts)} --node_rank={rank} "
                f"--master_addr={_address(0)} {command}",
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            for rank, host in enumerate(self._hosts)
        ]
        errors = [launcher.communicate()[1] for launcher in launchers]
        if any(launcher.returncode for launcher in launchers):
            raise RuntimeError("The baseline failed:\n" + "\n".join(errors))
        return parse_metrics(self._hosts[0].run(f"cat {FOLDER}/output/metrics.jsonl").stdout)


@contextmanager
def baseline(rig: Rig) -> Iterator[Baseline]:
    try:
        keys = [host.run("k=$(wg genkey); echo $k; echo $k | wg pubkey").stdout.split() for host in rig.hosts]
        for rank, host in enumerate(rig.hosts):
            config = (
                f"[Interface]\nAddress={_address(rank)}/24\nListenPort={PORT}\nPrivateKey={keys[rank][0]}\n"
            )
            config += "".join(
                f"[Peer]\nPublicKey={keys[other][1]}\nAllowedIPs={_address(other)}/32\n"
                f"Endpoint={peer.address}:{PORT}\n"
                for other, peer in enumerate(rig.hosts)
                if other != rank
            )
            _start(host, rig.lab.node_image, config)
        yield Baseline(rig.hosts)
    finally:
        for host in rig.hosts:
            host.run(f"docker rm -f baseline; rm -rf {FOLDER}")


def _address(rank: int) -> str:
    return f"10.100.20.{rank + 1}"


def _start(host: Host, image: str, config: str) -> None:
    host.put(f"{FOLDER}/wg0.conf", config, mode=0o600)
    for folder in (
        ROOT / "train" / "examples",
        ROOT / "train" / "wiretrain_torch",
        Path(__file__).parent / "jobs",
    ):
        host.place.engine.docker("cp", folder, f"{host.container}:{FOLDER}/")
    install = (
        "apt-get update && apt-get install -y --no-install-recommends wireguard-tools wireguard-go iproute2"
    )
    host.run("docker build --tag=baseline -", input=f"FROM {image}\nRUN {install}\n")
    host.run(
        f"docker run --detach --init --name=baseline --cap-add=NET_ADMIN --device=/dev/net/tun "
        f"--publish={PORT}:{PORT}/udp --volume={FOLDER}:/code baseline sleep infinity && "
        "docker exec baseline wg-quick up /code/wg0.conf"
    )
