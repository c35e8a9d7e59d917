"""The container that each host should run."""

from __future__ import annotations

from typing import Literal

from ...module_utils.contract.mesh import Table
from ...module_utils.contract.nodes import Download, NodeSpec, gpus_flag
from ...module_utils.contract.survey import Gpu, Survey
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


def chosen_gpus(host: Host, survey: Survey) -> list[Gpu]:
    devices = {device.lower() for device in host.settings.node_gpu_devices}
    if not host.uses_gpus:
        return []
    if devices:
        return [gpu for gpu in survey["gpus"] if devices & {str(gpu["index"]), gpu["uuid"].lower()}]
    return survey["gpus"][: host.settings.node_gpus]


def wants_ipv6(host: Host, survey: Survey, table: Table) -> bool:
    """Only where needed: Docker then turns on IPv6 forwarding, which costs some hosts their route."""
    if not any(":" in address for address in survey["local_addresses"]):
        return False
    if host.settings.mesh_ipv6 is not None:
        return host.settings.mesh_ipv6
    return any(str(member["endpoint"]).startswith("[") for member in table["members"].values())


def node_spec(fleet: Fleet, name: str, survey: Survey, table: Table, *, requirements: str | None) -> NodeSpec:
    host = fleet.hosts[name]
    settings, gpus = host.settings, chosen_gpus(host, survey)
    devices = [gpu["uuid"] for gpu in gpus] if settings.node_gpu_devices else None
    packages = settings.node_packages
    if fleet.settings.job_rendezvous == "etcd":
        # On every node, so that a new leader needs no new image.
        packages = packages if fleet.settings.job_rdzv_endpoint else [*packages, "etcd-server"]
        requirements = f"{requirements or ''}\npython-etcd\n" if host.trains else requirements
    return NodeSpec(
        image=settings.node_image,
        packages=packages,
        requirements=requirements,
        hostname=table["members"][host.name]["hostname"],
        subnet=table["subnet"],
        port=settings.mesh_port,
        network_mtu=survey["uplink_mtu"],
        ipv6=wants_ipv6(host, survey, table),
        gpus=gpus_flag(settings.node_gpus or -1, devices) if gpus else None,
        gpu_minors=[gpu["minor"] for gpu in gpus],
        # In whole GiB: the kernel's count varies a little between boots, which must not look like drift.
        shm_bytes=settings.node_shm_size or max(1, round(survey["memory_bytes"] / GIB)) * GIB // 2,
        user=settings.node_user or survey["login_user"] or USER_IN_PLACE_OF_ROOT,
        volumes=settings.node_volumes,
        data_dir=settings.node_data_dir,
        recreate=settings.node_recreate,
        batch=settings.node_wireguard_go_batch,
        congestion_control=settings.node_congestion_control,
        sysctls={key: value for key, value in (TCP_TUNING | settings.node_sysctls).items() if value},
        wireguard_go=_wireguard_go(settings),
        wireguard_go_ipv6=settings.node_wireguard_go_ipv6,
    )


def _wireguard_go(settings: Settings) -> Download | Literal["auto", "image"]:
    if "://" in settings.node_wireguard_go:
        return Download(urls=[settings.node_wireguard_go], sha256=settings.node_wireguard_go_sha256 or "")
    return "auto" if settings.node_wireguard_go == "auto" else "image"
