"""The container that each host should run."""

from __future__ import annotations

import re
from ipaddress import IPv4Network
from typing import Literal, NamedTuple

from ...module_utils.contract.gpus import Gpu
from ...module_utils.contract.mesh import Table
from ...module_utils.contract.nodes import Download, NodeRecord, NodeSpec, gpus_flag
from ...module_utils.contract.pods import WORKERS_ID
from ...module_utils.contract.survey import Survey
from .fleet import Fleet, Host
from .settings import Settings

# Above the range that distributions give to people, so that no one on the host shares it.
USER_IN_PLACE_OF_ROOT = "61000:61000"
GIB = 1 << 30
TCP_TUNING = {
    # Linux's limits, 4 and 6 MiB, cap a stream on a path that holds more than about 2 MB in flight.
    "net.ipv4.tcp_rmem": f"4096 131072 {32 << 20}",
    "net.ipv4.tcp_wmem": f"4096 16384 {32 << 20}",
    # Connections are idle while a step computes, after which TCP would begin with slow start again.
    "net.ipv4.tcp_slow_start_after_idle": "0",
}


class Requirements(NamedTuple):
    """For pip, with all that the user's files include."""

    text: str
    constraints: str


def chosen_gpus(host: Host, survey: Survey) -> list[Gpu]:
    devices = {device.lower() for device in host.settings.node_gpu_devices}
    if not host.uses_gpus:
        return []
    if devices:
        return [gpu for gpu in survey["gpus"] if devices & {str(gpu["index"]), gpu["uuid"].lower()}]
    return survey["gpus"][: host.settings.node_gpus]


def wants_ipv6(host: Host, survey: Survey, table: Table) -> bool:
    """Only if a peer needs it, as Docker then turns on IPv6 forwarding and some hosts lose their route."""
    if survey["pod"] or not any(":" in address for address in survey["local_addresses"]):
        return False
    if host.settings.mesh_ipv6 is not None:
        return host.settings.mesh_ipv6
    return any(str(member["endpoint"]).startswith("[") for member in table["members"].values())


def gpu_names(host: Host, survey: Survey, node: NodeRecord) -> list[str]:
    """A node may keep its GPUs when the host's nvidia-smi no longer works."""
    gpus = chosen_gpus(host, survey)
    if len(gpus) != node["gpus"]:
        return [f"GPU {index}" for index in range(node["gpus"])]
    return [f"GPU {gpu['index']} ({gpu['name']})" for gpu in gpus]


def peer_networks(table: Table) -> list[str]:
    """The private ranges that peers are dialled in. Docker must not give the node's network one of them."""
    members = table["members"].values()
    addresses = (str(member["endpoint"]).rpartition(":")[0] for member in members)
    found = {IPv4Network(f"{text}/16", strict=False) for text in addresses if re.fullmatch(r"[\d.]+", text)}
    return [str(network) for network in sorted(found) if network.is_private]


def node_spec(
    fleet: Fleet,
    name: str,
    survey: Survey,
    table: Table,
    *,
    image: str,
    pip: Requirements | None,
    keep_clear: list[str],
    has_pods: bool = False,
) -> NodeSpec:
    host = fleet.hosts[name]
    settings, gpus = host.settings, chosen_gpus(host, survey)
    devices = [gpu["uuid"] for gpu in gpus] if settings.node_gpu_devices else None
    packages, requirements = settings.node_packages, pip.text if pip else None
    # On a pod, the SSH user's home is in a job's reach, and with that its sudo.
    usual = f"{WORKERS_ID}:{WORKERS_ID}" if survey["pod"] else survey["login_user"] or USER_IN_PLACE_OF_ROOT
    user = settings.node_user or usual
    is_ssh_user = user.partition(":")[0] == str(survey["login_user"]).partition(":")[0]
    if "git" not in packages and re.search(r"^[^#\n]*\bgit\+\w+://", requirements or "", re.M):
        packages = [*packages, "git"]
    if fleet.settings.job_rendezvous == "etcd" and not survey["pod"]:
        # On every node, so that a new leader needs no new image.
        packages = packages if fleet.settings.job_rdzv_endpoint else [*packages, "etcd-server"]
        requirements = f"{requirements or ''}\npython-etcd\n" if host.trains else requirements
    spec = NodeSpec(
        image=image,
        python=settings.node_python,
        packages=packages,
        requirements=requirements,
        constraints=pip.constraints if pip else None,
        hostname=table["members"][host.name]["hostname"],
        subnet=table["subnet"],
        keep_clear=keep_clear,
        port=settings.mesh_port,
        network_mtu=survey["uplink_mtu"],
        ipv6=wants_ipv6(host, survey, table),
        gpus=gpus_flag(settings.node_gpus or -1, devices) if gpus else None,
        gpu_minors=[gpu["minor"] for gpu in gpus],
        chosen_gpus=gpus,
        # In whole GiB: the kernel's count varies a little between boots, which must not look like drift.
        shm_bytes=settings.node_shm_size or max(1, round(survey["memory_bytes"] / GIB)) * GIB // 2,
        user=user,
        groups=survey["login_groups"] if is_ssh_user else [],
        volumes=settings.node_volumes,
        data_dir=settings.node_data_dir,
        recreate=settings.node_recreate,
        batch=settings.node_wireguard_go_batch,
        congestion_control=settings.node_congestion_control,
        sysctls={key: value for key, value in (TCP_TUNING | settings.node_sysctls).items() if value},
        wireguard_go=_wireguard_go(settings),
        wireguard_go_ipv6=settings.node_wireguard_go_ipv6,
    )
    if survey["pod"]:
        return {**spec, "is_direct": True}
    return {**spec, "dials_pods": True} if has_pods else spec


def _wireguard_go(settings: Settings) -> Download | Literal["auto", "image"]:
    if "://" in settings.node_wireguard_go:
        return Download(urls=[settings.node_wireguard_go], sha256=settings.node_wireguard_go_sha256 or "")
    return "auto" if settings.node_wireguard_go == "auto" else "image"
