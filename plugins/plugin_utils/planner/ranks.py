"""Ranks, and the torchrun arguments and environment that bring them about over the mesh."""

from __future__ import annotations

from collections.abc import Mapping

from ...module_utils.formats import INTERFACE, Launch, Participant
from ...module_utils.state import NODE_DATA
from .fleet import Fleet, Host

STORE_PORT = 29400
# torchrun must wait longer than the supervisors, as only they can name the node that is missing.
TORCHRUN_PATIENCE_SECONDS = 60


def participants(
    fleet: Fleet, addresses: Mapping[str, str], procs: Mapping[str, int]
) -> dict[str, Participant]:
    # c10d ignores --node_rank and sorts the nodes by --local_addr as text, where .10 comes before .2.
    in_rank_order = [addresses[host.name] for host in fleet.trainers]
    addresses_sort = in_rank_order == sorted(in_rank_order)
    nodes, first_rank = {}, 0
    for name in fleet.hosts:
        address, rank = addresses[name], fleet.node_ranks.get(name)
        alias = address if addresses_sort or rank is None else f"r{rank:04d}-{address.replace('.', '-')}"
        count = 0 if rank is None else procs[name]
        nodes[name] = Participant(
            address=address, alias=alias, node_rank=rank, first_rank=first_rank, procs=count
        )
        first_rank += count
    return nodes


def torchrun_arguments(launch: Launch, host: Host, *, nnodes: int) -> list[str]:
    node, store = launch["nodes"][host.name], launch["nodes"][launch["leader"]]
    patience = launch["join_timeout"] + TORCHRUN_PATIENCE_SECONDS
    # torchrun looks for the endpoint only among its host name's addresses, and advertises that name.
    # Neither need lead to the mesh, hence is_host and --local_addr.
    conf = f"is_host={int(host.name == launch['leader'])},read_timeout={patience},join_timeout={patience}"
    return [
        f"--nnodes={nnodes}",
        f"--nproc_per_node={node['procs']}",
        "--max_restarts=0",
        "--rdzv_backend=c10d",
        f"--rdzv_endpoint={store['address']}:{launch['store_port']}",
        f"--rdzv_id={launch['id']}",
        f"--rdzv_conf={conf}",
        f"--local_addr={node['alias']}",
        *host.settings.job_torchrun_args,
    ]


def environment(host: Host) -> dict[str, str]:
    return {
        # Each library would choose eth0, whose address can be the same in every node.
        "NCCL_SOCKET_IFNAME": f"={INTERFACE}",
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "TP_SOCKET_IFNAME": INTERFACE,
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_HOSTID": f"{host.settings.mesh_name}-{host.name}",
        "WIRETRAIN_HOST": host.name,
        "WIRETRAIN_OUTPUT_DIR": str(NODE_DATA.current_output),
        **host.settings.job_env,
    }
