"""Before and after the hosts are read."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict

from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.files import digest_of
from ...module_utils.contract.mesh import KeyKind, Table
from ...module_utils.contract.nodes import NodeSpec
from ...module_utils.contract.transfers import Code
from ..planner import (
    fleet,
    hosts,
    images,
    launch,
    links,
    members,
    nodes,
    placement,
    pods,
    recovery,
    status,
    wording,
)
from ..planner.problems import Problems
from ..transfer import requirements, seed, source
from ..transfer.collection import supervisor_version
from .context import Outcome, Run
from .record import Start

# A mistake in the inventory must not keep anyone from looking at a job or stopping it.
CHECKED_GOALS = ("plan", "provision", "train", "site", "rotate")
PROVISIONING_GOALS = ("provision", "site")
TRAINING_GOALS = ("train", "site")
KEPT_LEFT_OUT = 200


class Ask(TypedDict):
    """The options of the facts module for one host."""

    port: int
    image: str
    runtime: str
    data_dir: str | None
    volumes: list[str]
    job_name: str
    folder: str
    code: str | None
    probe_seconds: int
    peers: NotRequired[list[str]]
    inventory: NotRequired[list[str]]
    history: bool
    usage: bool
    health: bool
    check_node: bool


class SurveyOrders(Outcome, total=False):
    name: str
    tolerant: bool  # The job may not need the hosts that do not answer.
    asks: dict[str, Ask]
    source: Code
    outside: list[str]
    read_outside: list[str]


class HostOrders(Outcome, total=False):
    ready: list[str]
    preparation: dict[str, hosts.Preparation]
    nodes: dict[str, NodeSpec]
    missing_keys: dict[str, list[KeyKind]]
    converged: bool  # Provisioning would change nothing, so a run that trains goes straight on.


def inventory(run: Run, goal: str) -> SurveyOrders:
    run.record.clear()
    problems, result = run.inventory_problems, SurveyOrders()
    run.console.warn(run.inventory_warnings.lines())
    if goal in CHECKED_GOALS:
        fleet.check(run.fleet, problems)
    if goal in (*TRAINING_GOALS, "rotate") and run.outside_play:
        work = "rotate keys" if goal == "rotate" else "train"
        problems.add(
            run.outside_play,
            f"left out by --limit, but it takes all hosts to {work}. Only provisioning can be limited.",
        )
    try:
        if goal in PROVISIONING_GOALS:
            _requirements(run)
        if goal in TRAINING_GOALS:
            result["source"] = _source(run)
            run.console.warn(list(recovery.without_effect(run.fleet.settings, run.is_set)))
            _check_seed(run)
            if isinstance(pattern := run.fleet.settings.job_hosts, str):
                placement.matching(run.fleet, run.matching(pattern))
    except (WiretrainError, OSError) as error:
        problems.add((), str(error))
    problems.raise_any()
    if goal == "plan":
        return {"publish": {"wiretrain_plan": status.fresh_plan(run.fleet)}}
    code = result.get("source")
    run.record.start.write(Start(outside=run.outside_play, source=code))
    name = run.fleet.settings.mesh_name
    measures = goal == "clean" or (goal == "teardown" and run.fleet.settings.mesh_purge)
    asks: dict[str, Ask] = {
        host.name: {
            "port": host.settings.mesh_port,
            "image": host.settings.node_image,
            "runtime": host.settings.node_runtime,
            "data_dir": host.settings.node_data_dir,
            "volumes": [mount.split(":")[0] for mount in host.settings.node_volumes],
            "job_name": run.fleet.settings.job_name,
            "code": code["code"] if code else None,
            "probe_seconds": host.settings.mesh_link_timeout,
            "folder": run.folder,
            "history": goal in ("history", "clean"),
            "usage": measures,
            "health": goal == "status",
            "check_node": goal == "site" and not run.check_mode,
        }
        for host in run.fleet.hosts.values()
    }
    if goal in TRAINING_GOALS:
        asks[run.fleet.leader.name]["inventory"] = list(run.fleet.hosts)
    if goal in TRAINING_GOALS and not run.check_mode:  # Links that pass now need no second call.
        for host, peers in links.first_probes(run.fleet).items():
            asks[host]["peers"] = peers
    reads_outside = run.outside_play if goal in PROVISIONING_GOALS else []
    result["tolerant"] = goal in TRAINING_GOALS and run.fleet.settings.job_hosts is not None
    return {**result, "name": name, "asks": asks, "outside": run.outside_play, "read_outside": reads_outside}


def surveyed(run: Run, goal: str) -> HostOrders:
    problems, ready = Problems(), list(run.available)
    for name, absence in run.absences.items():
        if system := absence["system"]:
            problems.add(name, f"it runs {system}, and hosts must run Linux. Take it out of the inventory.")
    warnings = Problems()
    for name, survey in run.surveys.items():
        for problem in status.damage(survey):
            warnings.add(name, problem)
    hosts.warn_of_lost_rules(run.surveys, warnings)
    run.console.warn(warnings.lines())
    if not ready and goal in (*TRAINING_GOALS, "control", "clean"):
        problems.add((), "No host answers.")
    if goal == "rotate":
        _check_rotation(run, problems)
    if goal == "train" and run.fleet.settings.job_hosts:  # The launch checks those that it needs.
        ready = [name for name in ready if run.surveys[name]["supervisor"]] or ready
    elif goal == "train":
        launch.check_ready(run.fleet, run.available, code_bytes=run.source["size"])
    if goal not in PROVISIONING_GOALS:
        problems.raise_any()
        return {"ready": ready}

    if goal == "site" and not run.fleet.settings.job_hosts:
        pods.check_world(run.fleet, run.surveys, problems)
    hosts.check(run.fleet, run.surveys, changing=ready, problems=problems)
    choice = images.choose(run.fleet, run.surveys, changing=ready, problems=problems)
    table = members.plan_table(run.fleet, run.surveys, changing=ready, problems=problems)
    problems.raise_any()
    run.console.warn(members.warnings(run.fleet, table))
    if choice.note:
        run.console.say(choice.note)
    pip, keep_clear = _requirements(run), nodes.peer_networks(table)
    has_pods = pods.are_in(table, run.surveys)
    spec = partial(nodes.node_spec, run.fleet, table=table, keep_clear=keep_clear, has_pods=has_pods)
    keys = {
        name: kinds for name in ready if (kinds := pods.missing_keys(run.surveys[name], has_pods=has_pods))
    }
    preparation = {name: hosts.prepare(run.fleet.hosts[name], run.surveys[name]) for name in ready}
    specs = {name: spec(name, run.surveys[name], image=choice.images[name], pip=pip[name]) for name in ready}
    converged = (
        len(ready) == len(run.fleet.hosts)
        and not keys
        and all(
            not preparation[name]["steps"] and _is_converged(run, name, specs[name], table) for name in ready
        )
    )
    changed = {name: s for name, s in run.available.items() if s["spec_that_holds"] != digest_of(specs[name])}
    run.console.warn(pods.notes(run.fleet, changed, run.is_set_for))
    return {
        "ready": ready,
        "preparation": preparation,
        "nodes": specs,
        "missing_keys": keys,
        "converged": converged,
    }


def _is_converged(run: Run, name: str, spec: NodeSpec, table: Table) -> bool:
    survey = run.surveys[name]
    return (
        survey["spec_that_holds"] == digest_of(spec)
        and (bool(survey["pod"]) or run.fleet.hosts[name].settings.node_image_source == "registry")
        and survey["membership"] == {"host": name, "table": table}
        and survey["config_is_intact"]
        and survey["supervisor"] is not None
        and survey["supervisor"]["version"] == supervisor_version()
    )


def _check_rotation(run: Run, problems: Problems) -> None:
    table = members.plan_table(run.fleet, run.surveys, changing=(), problems=problems)
    for name in table["members"]:
        if name not in run.available:
            problems.add(
                name, "not reachable, and it would be cut off by new keys. Bring it back, or use mesh_remove."
            )
        elif run.available[name]["supervisor"] is None:
            problems.add(name, wording.node_is_down())


def _requirements(run: Run) -> dict[str, nodes.Requirements | None]:
    files = {name: host.settings.node_requirements for name, host in run.fleet.hosts.items()}
    texts = {file: requirements.read(file) for file in dict.fromkeys(files.values()) if file}
    return {name: texts[file] if file else None for name, file in files.items()}


def _check_seed(run: Run) -> None:
    settings = run.fleet.settings
    if settings.job_resume_from and settings.job_checkpoint_dir:
        seed.files(Path(settings.job_resume_from).expanduser(), settings.job_checkpoint_dir)


def _source(run: Run) -> Code:
    settings = run.fleet.settings
    root = source.root_of(settings)
    leave_out = {*run.kept_home, Path(settings.job_results_dir).expanduser().resolve()}
    if settings.job_resume_from:
        leave_out.add(Path(settings.job_resume_from).expanduser().resolve())
    scanned = source.scan(
        root, include=settings.job_include, leave_out=leave_out, checkpoint_dir=settings.job_checkpoint_dir
    )
    stray = source.stray_links(scanned, run.fleet.trainers[0].settings.node_volumes)
    advice = "Put the files in job_src, or on the hosts and in node_volumes."
    return {
        "root": str(root),
        "code": scanned.save(run.record.folder),
        "size": scanned.size,
        "command": launch.command(settings, scanned.files),
        "commit": source.commit(root) if settings.job_src else None,
        "left_out": scanned.left_out[:KEPT_LEFT_OUT] if settings.job_src else [],
        "warnings": [f"These links in job_src lead to what is not sent: {listed(stray)}. {advice}"]
        * bool(stray),
    }
