"""One host's variables, parsed. The roles' argument specs hold their defaults and meanings."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, get_args, get_origin

from ...module_utils.contract.nodes import AUTO_IMAGE
from . import values
from .values import Endpoint, between, matching, one_of, word_or

NAME = matching(r"\w[\w.-]{0,99}", "up to 100 letters, digits, `.`, `-` or `_`")
_MESH_NAME = matching(r"[A-Za-z0-9][\w-]{1,31}", "2 to 32 letters, digits, `-` or `_`")
_URL = matching(r"(https?|file)://\S+", "a URL")
_PYTHON = matching(r"(/[\w.+@-]+)+/python[\d.]*", "a path such as /opt/venv/bin/python3")
_IMAGE = matching(r"\w[\w./:@-]*", "`auto` or an image's name, such as registry.example/team/torch:2")
_ALGORITHM = matching(r"\w{1,15}", "`auto`, `host` or a name such as `bbr`", any_case=True)
_SHA256 = matching("[0-9a-f]{64}", "64 hexadecimal digits", any_case=True)
_HOST_FOLDER = matching(r"/[^:]*", "an absolute path on the host, without a colon")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field's annotation names its parser. Without one, only the argument spec's type is checked."""

    host_restart_docker: bool
    host_nvidia_repository: Annotated[str, _URL]
    host_docker_repository: Annotated[str, _URL]

    mesh_name: Annotated[str, _MESH_NAME]
    mesh_subnet: Annotated[IPv4Network, values.subnet]
    mesh_address: Annotated[IPv4Address | None, values.address]
    mesh_port: Annotated[int, between(1, 65535)]
    mesh_endpoint: Annotated[Endpoint | None, values.endpoint]  # None: peers cannot dial this host.
    mesh_mtu: Annotated[int | None, word_or("auto", between(576, 65455))]
    mesh_relay: Annotated[bool | None, values.switch]  # None: auto.
    mesh_ipv6: Annotated[bool | None, values.switch]  # None: auto.
    mesh_remove: list[str]
    mesh_link_timeout: Annotated[int, between(1)]
    mesh_batch: Annotated[str, matching(r"[1-9]\d*%?", "a count or a percentage")]
    mesh_trainer_group: str
    mesh_coordinator_group: str
    mesh_teardown: bool
    mesh_purge: bool

    node_runtime: Annotated[str, one_of("auto", "docker", "direct")]
    node_image: Annotated[str, lambda text: AUTO_IMAGE if text.lower() == AUTO_IMAGE else _IMAGE(text)]
    node_image_source: Annotated[str, one_of("registry", "controller")]
    node_python: Annotated[str | None, _PYTHON]
    node_registry_username: str | None
    node_registry_password: str | None = field(repr=False)
    node_packages: Annotated[list[str], values.packages]
    node_requirements: str | None
    node_gpus: Annotated[int | None, word_or("all", between(0))]
    node_gpu_devices: list[str]
    node_user: Annotated[str | None, values.user]
    node_volumes: Annotated[list[str], values.volumes]
    node_data_dir: Annotated[str | None, _HOST_FOLDER]
    node_shm_size: Annotated[int | None, values.size]
    node_congestion_control: Annotated[str, _ALGORITHM]
    node_sysctls: Annotated[dict[str, str], values.sysctls]
    node_wireguard_go: Annotated[str, values.wireguard_go]
    node_wireguard_go_sha256: Annotated[str | None, _SHA256]
    node_wireguard_go_ipv6: bool
    node_wireguard_go_batch: bool
    node_recreate: bool

    job_name: Annotated[str, NAME]
    job_src: str | None
    job_include: list[str]
    job_script: str | None
    job_module: Annotated[str | None, matching(r"\w+(\.\w+)*", "a module's dotted name")]
    job_command: str | None
    job_args: Annotated[list[str], values.arguments]
    job_setup: str | None
    job_env: Annotated[dict[str, str], values.environment]
    job_secrets: Annotated[dict[str, str], values.environment] = field(repr=False)
    job_procs: Annotated[int | None, between(1, 1024)]
    job_torchrun_args: Annotated[list[str], values.torchrun_arguments]
    job_rendezvous: Annotated[str, one_of("c10d", "static", "etcd")]
    job_rdzv_endpoint: str | None
    job_rdzv_conf: Annotated[dict[str, str], values.rendezvous_settings]
    job_min_nodes: Annotated[int | None, between(1)]
    job_max_restarts: Annotated[int | None, between(0)]  # None: by whether the job is elastic.
    job_recovery_timeout: Annotated[int, between(5)]
    job_checkpoint_dir: Annotated[str | None, values.checkpoint_folder]
    job_resume: Annotated[str, one_of("auto", "always", "never")]
    job_resume_args: Annotated[list[str], values.arguments]
    job_resume_from: str | None
    job_compression: Annotated[str, one_of("none", "fp16", "bf16", "powersgd", "diloco")]
    job_powersgd_rank: Annotated[int, between(1)]
    job_powersgd_start: Annotated[int, between(2)]
    job_diloco_every: Annotated[int | None, word_or("auto", between(1))]
    job_diloco_bits: Annotated[int, lambda bits: int(one_of("8", "4", "2")(str(bits)))]
    job_notify: str | None
    job_stall_timeout: Annotated[int | None, between(5)]
    job_hosts: Annotated[int | str | None, values.hosts]
    job_queue: bool
    job_islands: bool
    job_wait: bool
    job_timeout: Annotated[int | None, between(1)]
    job_stop_grace: Annotated[int, between(0)]
    job_join_timeout: Annotated[int, between(5)]
    job_peer_timeout: Annotated[int, between(5)]
    job_log_limit: Annotated[int, values.size]
    job_replace: bool
    job_rerun: bool
    job_results_dir: str
    job_fetch: list[str] | None

    push_src: str | None
    push_name: Annotated[str | None, NAME]
    push_include: list[str]
    push_quick: bool
    push_replace: bool

    doctor_parameters: Annotated[int, values.count]
    doctor_load: bool
    doctor_seconds: Annotated[int, between(1, 20)]
    doctor_timeout: Annotated[int, between(5, 3600)]

    @property
    def fewest_trainers(self) -> int | None:
        """The fewest trainers with which the job goes on. None if it needs all of them."""
        return self.job_min_nodes or (1 if self.job_islands else None)


PARSERS: dict[str, Callable[[Any], Any]] = {
    each.name: get_args(each.type)[1] for each in fields(Settings) if get_origin(each.type) is Annotated
}
MESH_WIDE = ("mesh_name", "mesh_subnet", "mesh_mtu", "mesh_remove")
JOB_PER_HOST = ("job_env", "job_secrets", "job_procs")
JOB_WIDE = tuple(
    each.name for each in fields(Settings) if each.name.startswith("job_") and each.name not in JOB_PER_HOST
)
