"""Mistakes in the settings for the rendezvous, restarts and checkpoints."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from .settings import Settings

USES_ARGUMENTS = re.compile(r"\$\{?[@*]")
RENDEZVOUS_KEYS = {
    "c10d": (
        *("store_type", "read_timeout", "join_timeout", "last_call_timeout", "close_timeout"),
        *("heartbeat_timeout", "keep_alive_interval", "keep_alive_max_attempt"),
    ),
    "static": ("timeout",),
    "etcd": ("timeout", "last_call_timeout", "etcd_prefix", "protocol", "cacert", "cert", "key"),
}


def mistakes(settings: Settings, *, trainers: int) -> Iterator[str]:
    backend, conf, endpoint = settings.job_rendezvous, settings.job_rdzv_conf, settings.job_rdzv_endpoint
    for key in sorted(conf.keys() - set(RENDEZVOUS_KEYS[backend])):
        yield f"job_rdzv_conf has {key}, but {backend} takes only {', '.join(RENDEZVOUS_KEYS[backend])}."
    if conf.get("store_type", "tcp") not in ("tcp", "file"):
        yield "job_rdzv_conf's store_type must be tcp or file."
    elif conf.get("store_type") == "file":
        if not (endpoint and endpoint.startswith("/")):
            yield "The file store needs job_rdzv_endpoint: a file's path on a volume that all nodes share."
    elif endpoint and backend != "etcd":
        yield "job_rdzv_endpoint is only for your own etcd or the file store. Unset it."
    elif endpoint and not re.fullmatch(r"[\w.-]+:\d+", endpoint):
        yield f"job_rdzv_endpoint is {endpoint!r}, but must be etcd's `host:port`."
    elif not endpoint and conf.keys() & {"protocol", "cacert", "cert", "key"}:
        yield "job_rdzv_conf's TLS settings are for your own etcd. Set job_rdzv_endpoint."
    if settings.job_min_nodes and settings.job_min_nodes > trainers:
        yield f"job_min_nodes is {settings.job_min_nodes}, and there are {trainers} trainer(s). Lower it."
    if isinstance(count := settings.job_hosts, int):
        if count > trainers:
            yield f"job_hosts is {count}, and there are {trainers} trainer(s). Lower it."
        if (settings.job_min_nodes or 0) > count:
            yield f"job_min_nodes is {settings.job_min_nodes}, and job_hosts is {count}. Lower it."
        if settings.job_queue and settings.job_resume_from:
            yield "job_resume_from must know its host. With job_queue, name the hosts in job_hosts."
    if settings.job_islands and settings.job_compression not in ("none", "diloco"):
        yield f"job_islands uses DiLoCo, so job_compression={settings.job_compression} cannot apply."
    if settings.job_queue and settings.job_replace:
        yield "job_queue waits for a running job, and job_replace stops it. Keep one."
    if settings.job_resume_args and not settings.job_checkpoint_dir:
        yield "job_resume_args needs job_checkpoint_dir, which tells whether there is a checkpoint."
    if settings.job_resume_from and not settings.job_checkpoint_dir:
        yield "job_resume_from needs job_checkpoint_dir, which is where the script looks for it."
    if (settings.job_args or settings.job_resume_args) and not takes_arguments(settings.job_command or ""):
        yield 'job_command has several parts, so put "$@" where job_args and job_resume_args belong.'


def takes_arguments(shell: str) -> bool:
    return bool(USES_ARGUMENTS.search(shell)) or not re.search(
        r"[;&|#\n]|sh( +-\w+)* +-\w*c\b", shell.replace("\\\n", "")
    )


def without_effect(settings: Settings, is_set: Callable[[str], bool]) -> Iterator[str]:
    """Settings that others make pointless."""
    restarts = settings.job_max_restarts or settings.fewest_trainers
    has_diloco = settings.job_compression == "diloco" or settings.job_islands
    needs = {
        "job_powersgd_rank": ("job_compression=powersgd", settings.job_compression == "powersgd"),
        "job_powersgd_start": ("job_compression=powersgd", settings.job_compression == "powersgd"),
        "job_diloco_every": ("job_compression=diloco", has_diloco),
        "job_diloco_bits": ("job_compression=diloco", has_diloco),
        "job_include": ("job_src", settings.job_src),
        "job_recovery_timeout": ("job_max_restarts or job_min_nodes", restarts),
    }
    if settings.job_command:
        unused = ("job_rendezvous", "job_rdzv_endpoint", "job_rdzv_conf", "job_torchrun_args")
        needs |= dict.fromkeys(unused, ("job_script or job_module", False))
    if settings.job_islands:
        unused_here = ("job_rendezvous", "job_rdzv_endpoint", "job_rdzv_conf")
        needs |= dict.fromkeys(unused_here, ("job_islands=false", False))
    for name, (need, is_met) in needs.items():
        if is_set(name) and not is_met:
            yield f"{name} has no effect without {need}."
