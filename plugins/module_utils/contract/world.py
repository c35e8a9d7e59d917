"""The ranks of one attempt, and the torchrun arguments that bring them about."""

from collections.abc import Collection, Mapping
from typing import Optional

from .jobs import Launch, Participant

# torchrun must wait longer than the supervisors, as only they can name the node that is missing.
TORCHRUN_PATIENCE_SECONDS = 60

COMMAND_PORT = 29500  # torchrun's own default.

LOOPBACK, LOOPBACK_VARIABLE = "127.0.0.1", "WIRETRAIN_LOOPBACK"

Nodes = Mapping[str, Participant]


def trainers(nodes: Nodes) -> list[str]:
    """The nodes that have workers, in rank order."""
    return sorted((host for host in nodes if nodes[host]["procs"]), key=lambda h: (nodes[h]["node_rank"], h))


def size(nodes: Nodes) -> int:
    return sum(node["procs"] for node in nodes.values())


def seat(nodes: Nodes, present: Collection[str]) -> dict[str, Participant]:
    """Give ranks to the nodes that are present, keeping their order."""
    ranked = [host for host in trainers(nodes) if host in present]
    # c10d ignores --node_rank and sorts the nodes by --local_addr as text, where .10 comes before .2.
    addresses = [nodes[host]["address"] for host in ranked]
    addresses_sort = addresses == sorted(addresses)
    seated, first_rank = {}, 0
    for rank, (host, address) in enumerate(zip(ranked, addresses)):
        alias = address if addresses_sort else f"r{rank:04d}-{address.replace('.', '-')}"
        procs = nodes[host]["procs"]
        seated[host] = Participant(
            address=address, alias=alias, node_rank=rank, first_rank=first_rank, procs=procs
        )
        first_rank += procs
    for host in present:
        if host not in seated:
            seated[host] = {**nodes[host], "first_rank": first_rank}
    return seated


def as_island(launch: Launch, host: str) -> Launch:
    """The launch as a host runs it in a world of its own."""
    nodes = seat(launch["nodes"], [host])
    return launch | {
        "nodes": nodes,
        "leader": host,
        "rendezvous": "static",
        "rdzv_endpoint": None,
        "rdzv_conf": {},
    }


def store_host(launch: Launch, nodes: Nodes) -> Optional[str]:
    """The node on which the others meet, unless they meet outside the mesh."""
    if launch["rdzv_endpoint"]:
        return None
    return trainers(nodes)[0] if launch["rendezvous"] == "static" else launch["leader"]


def endpoint(launch: Launch, nodes: Nodes) -> str:
    host = store_host(launch, nodes)
    return f"{nodes[host]['address']}:{launch['store_port']}" if host else str(launch["rdzv_endpoint"])


def store_ports(launch: Launch) -> list[int]:
    """On which launchers may keep asking each other whether all is well."""
    own = (launch["rdzv_endpoint"] or "").rpartition(":")[2]
    return [launch["store_port"], COMMAND_PORT, *([int(own)] if own.isdecimal() else [])]


def torchrun_arguments(launch: Launch, nodes: Nodes, host: str, *, attempt: int) -> list[str]:
    node, backend, meeting = nodes[host], launch["rendezvous"], endpoint(launch, nodes)
    patience = launch["join_timeout"] + TORCHRUN_PATIENCE_SECONDS
    name = f"{launch['id']}-{attempt}"  # A finished rendezvous stays closed.
    conf: dict[str, object] = {"timeout": patience}
    if backend == "c10d":
        # torchrun looks for the endpoint only among its host name's addresses, and advertises that name.
        # Neither need lead to the mesh, hence is_host and --local_addr.
        conf = {"is_host": int(host == launch["leader"]), "read_timeout": patience, "join_timeout": patience}
        meeting += f".{name}" if launch["rdzv_conf"].get("store_type") == "file" else ""
    return [
        f"--nnodes={len(trainers(nodes))}",
        f"--nproc_per_node={node['procs']}",
        "--max_restarts=0",
        f"--rdzv_backend={backend}",
        f"--rdzv_endpoint={meeting}",
        f"--rdzv_id={name}",
        f"--rdzv_conf={','.join(f'{key}={value}' for key, value in {**conf, **launch['rdzv_conf']}.items())}",
        f"--local_addr={node['alias']}",
        *([f"--node_rank={node['node_rank']}"] if backend == "static" else []),
        *launch["torchrun_args"],
    ]


def is_on_loopback(env: Mapping[str, str]) -> bool:
    """Whether the world lies within one pod, which has no interface with its mesh address."""
    return LOOPBACK_VARIABLE in env


def on_loopback(nodes: Nodes) -> dict[str, Participant]:
    return {host: {**node, "address": LOOPBACK, "alias": LOOPBACK} for host, node in nodes.items()}


def is_separate(env: Mapping[str, str]) -> bool:
    """Whether the user wants each host to work alone."""
    return env.get("WIRETRAIN_SEPARATE_WORLDS") == "1"


def command_environment(nodes: Nodes, host: str, env: Mapping[str, str]) -> dict[str, str]:
    """For job_command. torchrun reads its options' defaults from the PET_ variables."""
    node, ranked = nodes[host], trainers(nodes)
    place = {
        "NNODES": str(len(ranked)),
        "NODE_RANK": str(node["node_rank"]),
        "NPROC_PER_NODE": str(node["procs"]),
        "MASTER_ADDR": nodes[ranked[0]]["address"],
        "MASTER_PORT": str(COMMAND_PORT),
    }
    if is_separate(env):
        return {**place, "PET_NPROC_PER_NODE": place["NPROC_PER_NODE"]}
    return {
        **place,
        **{f"PET_{name}": value for name, value in place.items()},
        # These two are for a torchrun that is told to use c10d.
        "PET_RDZV_CONF": f"is_host={int(host == ranked[0])}",
        "PET_LOCAL_ADDR": node["alias"],
    }
