"""Whether the hosts are fit for a launch, and what it consists of."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from posixpath import isabs, normpath

from ...module_utils.contract.errors import WiretrainError
from ...module_utils.contract.files import digest_of
from ...module_utils.contract.jobs import IslandTerms, Launch
from ...module_utils.contract.nodes import NodeRecord
from ...module_utils.contract.survey import Survey
from . import images, links, members, placement, pods, ranks, recovery, resuming, wording
from .fleet import Fleet
from .problems import Problems
from .settings import Settings

LEAST_FREE_BYTES = 256 << 20
ELASTIC_RESTARTS = 3
MOST_ISLANDS = 32
TERMS = (
    *("job_rendezvous", "job_rdzv_endpoint", "job_rdzv_conf", "job_min_nodes", "job_max_restarts"),
    *("job_peer_timeout", "job_checkpoint_dir", "job_resume_args"),
)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What the controller knows of a launch."""

    code: str
    started_by: str
    folder: str
    commit: str | None
    token: str  # Tells apart two launches that were given one number at the same moment.
    last_fetched: int = 0  # The highest number among the results, which may be from another fleet.


def default_script(settings: Settings) -> str:
    return "gpt_islands.py" if settings.job_islands else "gpt.py"


def command(settings: Settings, files: Container[str]) -> list[str]:
    if settings.job_command:
        return settings.job_args
    if settings.job_module:
        return ["-m", settings.job_module, *settings.job_args]
    if settings.job_src and not settings.job_script:
        raise WiretrainError("job_src is set, so set job_script, job_module or job_command as well.")
    script = normpath(settings.job_script or default_script(settings))
    # An absolute path lies in the image or a volume, and job_setup may create anything.
    if script not in files and not isabs(script) and not settings.job_setup:
        place = (
            f"job_src ({settings.job_src})"
            if settings.job_src
            else "the bundled examples; job_src is not set"
        )
        raise WiretrainError(
            f"job_script {script} is not among the files sent from {place}. Its path counts from job_src, "
            "and an ignored file needs job_include."
        )
    return [f"./{script}" if script.startswith("-") else script, *settings.job_args]


def check_ready(fleet: Fleet, surveys: Mapping[str, Survey], *, code_bytes: int) -> None:
    problems = Problems()
    away = [name for name in fleet.hosts if name not in surveys]
    needed = fleet.settings.fewest_trainers or len(fleet.trainers)
    leader = placement.led(fleet, surveys).leader
    if sum(host.name in surveys for host in fleet.trainers) < needed or leader.name in away:
        remedy = placement.going_on_without(fleet, fleet.hosts, away)
        problems.add(away, f"the job needs it, and it is not available. Bring it back. {remedy}".strip())
    pods.check_world(fleet, surveys, problems)
    check_nodes(fleet, surveys, problems, code_bytes=code_bytes)
    problems.raise_any()
    links.check_set_up(surveys, problems)
    links.check_software(fleet, surveys, problems)
    images.check_packages(fleet, surveys, problems)
    problems.raise_any()


def check_nodes(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems, *, code_bytes: int) -> None:
    images.check_built_for(fleet, surveys, problems)
    for name, survey in surveys.items():
        node, host = survey["node"], fleet.hosts[name]
        if node is None or survey["supervisor"] is None or survey["membership"] is None:
            problems.add(name, wording.node_is_down())
        elif (former := survey["membership"]["host"]) != name:
            problems.add(name, f"the mesh still knows it as {former}. Run {wording.verb('provision')}.")
        elif host.uses_gpus != bool(node["gpus"]):
            problems.add(name, f"its node was made with another node_gpus. Run {wording.verb('provision')}.")
        elif node["visible_gpus"] < node["gpus"]:
            problems.add(
                name,
                f"torch {node['torch']} finds {node['visible_gpus']} of its {node['gpus']} GPUs. "
                f"Use a CUDA image that fits the driver, and run {wording.verb('provision')}.",
            )
        if (free := survey["data_dir"]["free_bytes"]) < LEAST_FREE_BYTES + 2 * code_bytes:
            problems.add(
                name,
                f"its data folder is nearly full, with {free >> 20} MiB free. "
                f"Make room with {wording.verb('clean')}, or set node_data_dir.",
            )
        if not survey["data_dir"]["writable"]:
            problems.add(name, "its data folder cannot be written. Repair its disk, or set node_data_dir.")


def warnings(fleet: Fleet, surveys: Mapping[str, Survey]) -> list[str]:
    found = Problems()
    for name, survey in surveys.items():
        for target in survey["unreadable_mounts"]:
            found.add(name, f"the workers cannot read {target}. Open it to the SSH user, or set node_user.")
        for target in survey["unwritable_mounts"]:
            found.add(
                name,
                f"the workers cannot write to {target}. Change its owner or node_user, or mount it with :ro.",
            )
        writable = [
            mount.split(":")[0] for mount in fleet.hosts[name].settings.node_volumes if ":ro" not in mount
        ]
        for source in () if survey["pod"] else writable:
            if survey["volumes"][source]["free_bytes"] < LEAST_FREE_BYTES:
                found.add(name, f"the volume {source} is nearly full.")
    return found.lines()


def plan_launch(fleet: Fleet, surveys: Mapping[str, Survey], argv: list[str], origin: Origin) -> Launch:
    """It has no run yet."""
    settings = fleet.settings
    nodes: dict[str, NodeRecord] = {
        name: survey["node"] for name, survey in surveys.items() if survey["node"]
    }
    addresses = members.addresses({name: each for name, each in surveys.items() if name in fleet.hosts})
    trainers = [host for host in fleet.trainers if host.name in surveys]
    procs = {host.name: host.settings.job_procs or nodes[host.name]["gpus"] or 1 for host in trainers}
    restarts = settings.job_max_restarts
    if restarts is None:
        restarts = ELASTIC_RESTARTS if settings.fewest_trainers else 0
    number = max(resuming.last_number(surveys), origin.last_fetched) + 1
    # Pods come and go, so what is installed on them counts only where no container has the same.
    built = [host.name for host in trainers if not surveys[host.name]["pod"]] or list(procs)
    identity = [
        *(settings.job_name, origin.code, argv, settings.job_setup, settings.job_torchrun_args),
        _distinct(digest_of(host.settings.job_env) for host in fleet.trainers),
        _distinct(nodes[name]["recipe"] for name in built),
        *ranks.compression(settings).values(),
        *filter(None, [settings.job_command]),
        *["islands", settings.job_diloco_every, settings.job_diloco_bits] * settings.job_islands,
    ]
    launch = Launch(
        id=f"{number:04d}-{origin.token}",
        number=number,
        name=settings.job_name,
        identity=digest_of(identity),
        terms=digest_of([getattr(settings, name) for name in TERMS]),
        follows_success=False,
        resume=settings.job_resume,
        folder=origin.folder,
        knows_name=any(settings.job_name in survey["own_names"] for survey in surveys.values()),
        code=origin.code,
        command=argv,
        setup=settings.job_setup,
        leader=fleet.leader.name,
        nodes=ranks.participants(fleet, addresses, procs),
        rendezvous=settings.job_rendezvous,
        rdzv_endpoint=settings.job_rdzv_endpoint,
        rdzv_conf=settings.job_rdzv_conf,
        store_port=ranks.STORE_PORTS[settings.job_rendezvous],
        torchrun_args=settings.job_torchrun_args,
        min_nodes=settings.fewest_trainers,
        max_restarts=restarts,
        recovery_timeout=settings.job_recovery_timeout,
        checkpoint_dir=settings.job_checkpoint_dir,
        resume_args=settings.job_resume_args,
        timeout=settings.job_timeout,
        join_timeout=settings.job_join_timeout,
        peer_timeout=settings.job_peer_timeout,
        stop_grace=settings.job_stop_grace,
        log_limit=settings.job_log_limit,
        started_by=origin.started_by,
        commit=origin.commit,
    )
    if shell := settings.job_command:
        has_arguments = settings.job_args or settings.job_resume_args
        launch["shell"] = (
            f'{shell} "$@"' if has_arguments and not recovery.USES_ARGUMENTS.search(shell) else shell
        )
    if settings.job_notify:
        launch["notify"] = settings.job_notify
    if settings.job_islands:
        if (settings.job_hosts if isinstance(settings.job_hosts, int) else len(trainers)) > MOST_ISLANDS:
            raise WiretrainError(
                f"job_islands is for up to {MOST_ISLANDS} hosts. Choose some with job_hosts."
            )
        launch["islands"] = IslandTerms(
            every=settings.job_diloco_every,
            bits=settings.job_diloco_bits,
            lead=None,
        )
    elif settings.job_compression == "diloco":
        launch["diloco"] = True
    if settings.job_stall_timeout:
        launch["stall_timeout"] = settings.job_stall_timeout
    if settings.job_hosts or settings.job_queue:
        launch["apart"] = True
    if remarks := images.differences(fleet, surveys):
        launch["remarks"] = remarks
    return launch


def _distinct(values: Iterable[str]) -> list[str]:
    """Without repeats, so that adding a host does not change the job's identity."""
    return sorted(set(values))
