"""One host's variables, parsed. The roles' argument specs hold their defaults and meanings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from ...module_utils.contract.nodes import AUTO_IMAGE
from . import values
from .values import Endpoint


@dataclass(frozen=True, kw_only=True)
class Settings:
    host_restart_docker: bool
    host_nvidia_repository: str
    host_docker_repository: str

    mesh_name: str
    mesh_subnet: IPv4Network
    mesh_address: IPv4Address | None
    mesh_port: int
    mesh_endpoint: Endpoint | None  # None: peers cannot dial this host.
    mesh_mtu: int | None  # None: auto.
    mesh_relay: bool | None  # None: auto.
    mesh_ipv6: bool | None  # None: auto.
    mesh_remove: list[str]
    mesh_link_timeout: int
    mesh_batch: str
    mesh_trainer_group: str
    mesh_coordinator_group: str
    mesh_teardown: bool
    mesh_purge: bool

    node_image: str
    node_image_source: str
    node_python: str | None
    node_registry_username: str | None
    node_registry_password: str | None = field(repr=False)
    node_packages: list[str]
    node_requirements: str | None
    node_gpus: int | None  # None: all.
    node_gpu_devices: list[str]
    node_user: str | None
    node_volumes: list[str]
    node_data_dir: str | None
    node_shm_size: int | None
    node_congestion_control: str
    node_sysctls: dict[str, str]
    node_wireguard_go: str
    node_wireguard_go_sha256: str | None
    node_wireguard_go_ipv6: bool
    node_wireguard_go_batch: bool
    node_recreate: bool

    job_name: str
    job_src: str | None
    job_include: list[str]
    job_script: str | None
    job_module: str | None
    job_command: str | None
    job_args: list[str]
    job_setup: str | None
    job_env: dict[str, str]
    job_secrets: dict[str, str] = field(repr=False)
    job_procs: int | None
    job_torchrun_args: list[str]
    job_rendezvous: str
    job_rdzv_endpoint: str | None
    job_rdzv_conf: dict[str, str]
    job_min_nodes: int | None
    job_max_restarts: int | None  # None: by whether the job is elastic.
    job_recovery_timeout: int
    job_checkpoint_dir: str | None
    job_resume_args: list[str]
    job_resume_from: str | None
    job_compression: str
    job_powersgd_rank: int
    job_powersgd_start: int
    job_diloco_every: int | None  # None: auto.
    job_diloco_bits: int
    job_notify: str | None
    job_stall_timeout: int | None
    job_hosts: int | str | None
    job_queue: bool
    job_islands: bool
    job_wait: bool
    job_timeout: int | None
    job_stop_grace: int
    job_join_timeout: int
    job_peer_timeout: int
    job_log_limit: int
    job_replace: bool
    job_rerun: bool
    job_results_dir: str
    job_fetch: list[str] | None

    push_src: str | None
    push_name: str | None
    push_quick: bool

    doctor_parameters: int
    doctor_load: bool
    doctor_seconds: int
    doctor_timeout: int

    @property
    def fewest_trainers(self) -> int | None:
        """With which the job goes on. None: all."""
        return self.job_min_nodes or (1 if self.job_islands else None)


NAME = values.matching(r"\w[\w.-]{0,99}", "up to 100 letters, digits, `.`, `-` or `_`")
_URL = values.matching(r"(https?|file)://\S+", "a URL")
_ALGORITHM = values.matching(r"\w{1,15}", "`auto`, `host` or a name such as `bbr`")
_IMAGE = values.matching(r"\w[\w./:@-]*", "`auto` or an image's name, such as registry.example/team/torch:2")
_SHA256 = values.matching("[0-9a-f]{64}", "64 hexadecimal digits")

PARSERS: dict[str, Callable[[Any], Any]] = {
    "host_nvidia_repository": _URL,
    "host_docker_repository": _URL,
    "mesh_name": values.matching(r"[A-Za-z0-9][\w-]{1,31}", "2 to 32 letters, digits, `-` or `_`"),
    "mesh_subnet": values.subnet,
    "mesh_address": values.address,
    "mesh_port": values.between(1, 65535),
    "mesh_endpoint": values.endpoint,
    "mesh_mtu": values.word_or("auto", values.between(576, 65455)),
    "mesh_relay": values.switch,
    "mesh_ipv6": values.switch,
    "mesh_link_timeout": values.between(1),
    "mesh_batch": values.matching(r"[1-9]\d*%?", "a count or a percentage"),
    "node_image": lambda text: AUTO_IMAGE if text.lower() == AUTO_IMAGE else _IMAGE(text),
    "node_python": values.matching(r"(/[\w.+@-]+)+/python[\d.]*", "a path such as /opt/venv/bin/python3"),
    "node_image_source": values.one_of("registry", "controller"),
    "node_packages": values.packages,
    "node_gpus": values.word_or("all", values.between(0)),
    "node_user": values.user,
    "node_volumes": values.volumes,
    "node_data_dir": values.matching(r"/[^:]*", "an absolute path on the host, without a colon"),
    "node_shm_size": values.size,
    "node_congestion_control": lambda text: _ALGORITHM(text.lower()),
    "node_sysctls": values.sysctls,
    "node_wireguard_go": values.wireguard_go,
    "node_wireguard_go_sha256": lambda text: _SHA256(text.lower()),
    "job_name": NAME,
    "push_name": NAME,
    "job_module": values.matching(r"\w+(\.\w+)*", "a module's dotted name"),
    "job_args": values.arguments,
    "job_env": values.environment,
    "job_secrets": values.environment,
    "job_procs": values.between(1, 1024),
    "job_torchrun_args": values.torchrun_arguments,
    "job_rendezvous": values.one_of("c10d", "static", "etcd"),
    "job_rdzv_conf": values.rendezvous_settings,
    "job_min_nodes": values.between(1),
    "job_max_restarts": values.between(0),
    "job_recovery_timeout": values.between(5),
    "job_checkpoint_dir": values.checkpoint_folder,
    "job_resume_args": values.arguments,
    "job_compression": values.one_of("none", "fp16", "bf16", "powersgd", "diloco"),
    "job_diloco_every": values.word_or("auto", values.between(1)),
    "job_diloco_bits": lambda bits: int(values.one_of("8", "4", "2")(str(bits))),
    "job_powersgd_rank": values.between(1),
    "job_powersgd_start": values.between(2),
    "job_timeout": values.between(1),
    "job_stall_timeout": values.between(5),
    "job_hosts": values.hosts,
    "job_stop_grace": values.between(0),
    "job_join_timeout": values.between(5),
    "job_peer_timeout": values.between(5),
    "job_log_limit": values.size,
    "doctor_parameters": values.count,
    "doctor_seconds": values.between(1, 20),
    "doctor_timeout": values.between(5, 3600),
}

MESH_WIDE = ("mesh_name", "mesh_subnet", "mesh_mtu", "mesh_remove")
JOB_WIDE = tuple(
    name
    for name in Settings.__dataclass_fields__
    if name.startswith("job_") and name not in ("job_env", "job_secrets", "job_procs")
)
