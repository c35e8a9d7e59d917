"""The nodes of a launch, and the environment that keeps their traffic on the mesh."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.contract import world
from ...module_utils.contract.jobs import Participant
from ...module_utils.contract.mesh import INTERFACE
from ...module_utils.contract.state import NODE_DATA
from .fleet import Fleet, Host
from .settings import Settings

STORE_PORTS = {"c10d": 29400, "static": 29400, "etcd": 2379}


def participants(
    fleet: Fleet, addresses: Mapping[str, str], procs: Mapping[str, int]
) -> dict[str, Participant]:
    nodes = {
        name: Participant(
            address=address,
            alias=address,
            node_rank=fleet.node_ranks.get(name),
            first_rank=0,
            procs=procs.get(name, 0),
        )
        for name, address in addresses.items()
    }
    return world.seat(nodes, nodes)


def compression(settings: Settings) -> dict[str, str]:
    if settings.job_compression == "none" or settings.job_islands:
        return {}
    chosen = {"WIRETRAIN_COMPRESSION": settings.job_compression}
    if settings.job_compression == "powersgd":
        chosen["WIRETRAIN_POWERSGD_RANK"] = str(settings.job_powersgd_rank)
        chosen["WIRETRAIN_POWERSGD_START"] = str(settings.job_powersgd_start)
    if settings.job_compression == "diloco":
        chosen["WIRETRAIN_DILOCO_EVERY"] = str(settings.job_diloco_every or "auto")
        chosen["WIRETRAIN_DILOCO_BITS"] = str(settings.job_diloco_bits)
    return chosen


def environment(host: Host, *, is_pod: bool = False) -> dict[str, str]:
    interface = "lo" if is_pod else INTERFACE
    return {
        **({world.LOOPBACK_VARIABLE: "1"} if is_pod else {}),
        # Each library would also use eth0, whose address can be the same in every node.
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "GLOO_SOCKET_IFNAME": interface,
        "TP_SOCKET_IFNAME": interface,
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        # These need NUMA calls and IMEX devices, which a container lacks. Some versions fail rather than do
        # without them, and others choose differently from rank to rank.
        "NCCL_CUMEM_HOST_ENABLE": "0",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_HOSTID": f"{host.settings.mesh_name}-{host.name}",
        "WIRETRAIN_HOST": host.name,
        "WIRETRAIN_OUTPUT_DIR": str(NODE_DATA.current_output),
        **host.settings.job_env,
        **compression(host.settings),
    }
