"""Everything that the planner needs to know about a host, in one read."""

from __future__ import annotations

import shutil
import zipfile
from pathlib import Path
from typing import Any, TypedDict

from . import engine, keys, launches, machine, supervisor_client, wgconf
from .commands import succeeds
from .engine import Engine
from .formats import COMPRESSION_STARTUP, JobRecord, Membership, NodeRecord
from .machine import Firewall, Folder, Gpu
from .state import NODE_STATE, DataDir, StateDir, read_document

GPU_DEVICES_UNIT = Path("/etc/systemd/system/docker.service.wants/wiretrain-gpu-devices.service")


class Survey(TypedDict):
    identity: str
    distribution: str
    can_run_containers: bool
    memory_bytes: int
    login_user: str | None
    routes: dict[str, str]
    uplink_mtu: int
    local_addresses: list[str]
    port_is_bound: bool
    firewall: Firewall | None
    gpus: list[Gpu]
    no_gpu_reason: str | None
    has_wg: bool
    has_gpu_hook: bool
    lacks_gpu_unit: bool
    engine: Engine
    image_digest: str | None
    data_dir: Folder
    volumes: dict[str, Folder]

    public_key: str | None
    next_public_key: str | None
    membership: Membership | None
    config_is_intact: bool
    node: NodeRecord | None
    unwritable_mounts: list[str]
    supervisor: dict[str, Any] | None
    can_compress: bool  # The supervisor of release 0.1 cannot.
    holds_code: bool
    job: JobRecord | None
    last_of_name: JobRecord | None


def take(
    state: StateDir,
    *,
    port: int,
    image: str,
    data_dir: str | None,
    volumes: list[str],
    job_name: str,
    probe: dict[str, str] | None,
    probe_seconds: int,
    code: str | None = None,
    peers: list[str] | None = None,
) -> Survey:
    name = state.root.name
    membership: Membership | None = read_document(state.members)
    if probe is None and peers is not None and membership:
        members = membership["table"]["members"]
        probe, probe_seconds = {peer: members[peer]["address"] for peer in peers if peer in members}, 0
    if probe is None:
        status = supervisor_client.ask(state)
    else:
        status = supervisor_client.ask(
            state, "probe", addresses=probe, seconds=probe_seconds, timeout=probe_seconds + 120
        )
    docker = engine.survey(name, port)
    base_image = None if docker["error"] else engine.inspect("image", image)
    node: NodeRecord | None = read_document(state.node)
    data = DataDir(Path(node["data_dir"])) if node else DataDir.of(name, data_dir)
    gpus, no_gpu_reason = machine.gpus()
    # In this order: a supervisor may rename the second file to the first at any moment.
    next_public_key, public_key = keys.public_key(state.next_key), keys.public_key(state.key)
    return Survey(
        identity=machine.identity(),
        distribution=machine.distribution(),
        can_run_containers=machine.can_run_containers(),
        memory_bytes=machine.memory_bytes(),
        login_user=machine.login_user(),
        routes=machine.routes(),
        uplink_mtu=machine.uplink_mtu(),
        local_addresses=machine.local_addresses(),
        port_is_bound=machine.udp_port_is_bound(port),
        firewall=machine.firewall(port),
        gpus=gpus,
        no_gpu_reason=no_gpu_reason,
        has_wg=shutil.which("wg") is not None,
        has_gpu_hook=shutil.which("nvidia-container-runtime-hook") is not None,
        lacks_gpu_unit=Path("/run/systemd/system").exists() and not GPU_DEVICES_UNIT.exists(),
        engine=docker,
        image_digest=engine.image_digest(base_image) if base_image else None,
        data_dir=machine.folder(DataDir.of(name, data_dir).root),
        volumes={source: machine.folder(Path(source)) for source in volumes},
        public_key=public_key,
        next_public_key=None if next_public_key == public_key else next_public_key,
        membership=membership,
        config_is_intact=membership is not None and stored_config(state) == config_text(membership),
        node=node,
        unwritable_mounts=_unwritable_mounts(node) if node and status else [],
        supervisor=status,
        can_compress=zipfile.is_zipfile(state.supervisor)
        and zipfile.Path(state.supervisor, COMPRESSION_STARTUP).exists(),
        holds_code=code is not None and launches.holds_code(data, code),
        job=supervisor_client.current_job(state, status),
        last_of_name=read_document(data.last(job_name)),
    )


def config_text(membership: Membership) -> str:
    return wgconf.render(
        wgconf.config_of(membership["table"], membership["host"]), key_file=str(NODE_STATE.key)
    )


def stored_config(state: StateDir) -> str:
    return state.config.read_text(errors="replace") if state.config.exists() else ""


def _unwritable_mounts(node: NodeRecord) -> list[str]:
    as_worker = ("docker", "exec", "--user", node["user"], node["container"])
    return [target for target in node["writable_mounts"] if not succeeds(*as_worker, "test", "-w", target)]
