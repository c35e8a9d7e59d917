"""Reads everything that the planner needs to know about a host, in one module call."""

from __future__ import annotations

import shutil
from pathlib import Path

from ..commands import succeeds
from ..contract import holdings, queue_entries
from ..contract.dataset_store import DatasetStore
from ..contract.holdings import Holding
from ..contract.mesh import Membership, peers_of
from ..contract.messages import INQUIRE, PROBE, Inquiry, ProbeRequest, Refused, Status
from ..contract.nodes import AUTO_IMAGE, NodeRecord
from ..contract.state import DataDir, StateDir
from ..contract.survey import Survey, Work
from . import (
    cleaning,
    engine,
    inside,
    keys,
    launches,
    machine,
    members,
    nvidia,
    pod_folders,
    runtimes,
    supervisor_client,
)

GPU_DEVICES_UNIT = Path("/etc/systemd/system/docker.service.wants/wiretrain-gpu-devices.service")


def take(
    state: StateDir,
    *,
    port: int,
    image: str,
    runtime: str,
    data_dir: str | None,
    volumes: list[str],
    job_name: str,
    folder: str | None,
    probe: dict[str, str] | None,
    probe_seconds: int,
    code: str | None = None,
    peers: list[str] | None = None,
    inventory: list[str] | None = None,
    history: bool = False,
    health: bool = False,
    check_node: bool = False,
    usage: bool = False,
) -> Survey:
    name = state.root.name
    damage: list[str] = []
    membership = state.members.salvage(damage)
    for document in (state.job, state.order, state.tuning):
        document.salvage(damage)
    if probe is None and peers is not None and membership:
        known = membership["table"]["members"]
        probe, probe_seconds = {peer: known[peer]["address"] for peer in peers if peer in known}, 0
    if probe is None:
        status = supervisor_client.status(state)
    else:
        request = ProbeRequest(addresses=probe, seconds=probe_seconds)
        status = supervisor_client.ask(state, PROBE, request, timeout=probe_seconds + 120)
    docker = engine.survey(name, port)
    node = state.node.salvage(damage)
    image = node["image"] if node and image == AUTO_IMAGE else image
    base_image = None if docker["error"] or state.entry.exists() else engine.inspect("image", image)
    data = DataDir(Path(node["data_dir"])) if node else DataDir.of(name, data_dir)
    gpus, no_gpu_reason = nvidia.gpus()
    user, groups = machine.login()
    unreadable, unwritable = _inaccessible_mounts(state, node) if node and status else ([], [])
    public = keys.read(state)
    host = membership["host"] if membership else ""
    found = work(
        state, data, status, damage, host=host, name=job_name, folder=folder, history=history, usage=usage
    )
    return Survey(
        **found,
        identity=machine.identity(),
        system=machine.system(),
        distribution=machine.distribution(),
        package_manager=machine.package_manager(),
        lacks_docker_modules=docker["error"] is not None and machine.lacks_docker_modules(),
        can_run_containers=machine.can_run_containers(),
        pod=machine.pod(is_taken=pod_folders.are_taken(state))
        if runtimes.is_direct(state, runtime, docker)
        else None,
        memory_bytes=machine.memory_bytes(),
        login_user=user,
        login_groups=groups,
        routes=machine.routes(),
        uplink_mtu=machine.uplink_mtu(),
        local_addresses=machine.local_addresses(),
        port_is_bound=machine.udp_port_is_bound(port),
        firewall=machine.firewall(port),
        gpus=gpus,
        gpu_health=nvidia.health() if health and gpus else [],
        no_gpu_reason=no_gpu_reason,
        has_wg=shutil.which("wg") is not None,
        has_gpu_hook=shutil.which("nvidia-container-runtime-hook") is not None,
        lacks_gpu_unit=Path("/run/systemd/system").exists() and not GPU_DEVICES_UNIT.exists(),
        engine=docker,
        image_digest=engine.image_digest(base_image) if base_image else None,
        data_dir=machine.folder(DataDir.of(name, data_dir).root),
        volumes={source: machine.folder(Path(source)) for source in volumes},
        public_key=public["public_key"],
        next_public_key=public["next_public_key"],
        ssh_keys=public["ssh_keys"],
        membership=membership,
        config_is_intact=membership is not None and members.config_is_intact(state, membership),
        node=node,
        spec_that_holds=runtimes.spec_that_holds(state) if check_node and status else None,
        unreadable_mounts=unreadable,
        unwritable_mounts=unwritable,
        supervisor=status,
        holds_code=code is not None and launches.holds_code(data, code),
        elsewhere=_elsewhere(state, membership, inventory, job_name) if membership and inventory else None,
        damage=damage,
    )


def work(
    state: StateDir,
    data: DataDir,
    status: Status | None,
    damage: list[str],
    *,
    host: str,
    name: str,
    folder: str | None,
    history: bool,
    usage: bool,
) -> Work:
    runs = holdings.holdings(data, None if history or usage else [name], host)
    namesakes = (data.last(each["run"]).salvage(damage) for each in runs if each["job"]["name"] == name)
    return Work(
        datasets={store.name: store.stored() for store in DatasetStore.all(data)},
        job=supervisor_client.current_job(state, status),
        last_of_name=max(filter(None, namesakes), key=lambda job: job["number"], default=None),
        history=launches.history(data) if history else [],
        queue=[queue_entries.waiting(entry) for entry in queue_entries.held(state, damage)],
        runs=runs,
        own_names=sorted(path.name for path in data.launched_from(folder).glob("*")) if folder else [],
        usage=cleaning.usage(state, data) if usage else None,
    )


def _elsewhere(
    state: StateDir, membership: Membership, inventory: list[str], job: str
) -> dict[str, list[Holding] | None] | None:
    """What the members that the inventory does not list hold of the job, asked over the mesh."""
    listed = set(inventory)
    addresses = {name: peer["address"] for name, peer in peers_of(membership).items() if name not in listed}
    try:
        answer = supervisor_client.ask(state, INQUIRE, Inquiry(job=job, addresses=addresses), timeout=120)
    except Refused:  # A node of another release must still be surveyed, so that it can be upgraded.
        return None
    return answer["holdings"] if answer else None


def _inaccessible_mounts(state: StateDir, node: NodeRecord) -> tuple[list[str], list[str]]:
    """The mounts that workers cannot read, and the writable ones that they cannot write to."""
    test = (*inside.enter(state), *inside.as_worker(state, node["user"]), "test")
    return (
        [target for target in node.get("mounts", []) if not succeeds(*test, "-r", target)],
        [target for target in node["writable_mounts"] if not succeeds(*test, "-w", target)],
    )
