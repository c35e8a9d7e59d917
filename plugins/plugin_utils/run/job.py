"""Launching a job."""

from __future__ import annotations

import secrets
from collections import defaultdict
from pathlib import Path
from textwrap import shorten

from ...module_utils.contract import runs, world
from ...module_utils.contract.allocation import ResourceRequest
from ...module_utils.contract.errors import listed
from ...module_utils.contract.jobs import JobRecord, Launch, OrderExtras, run_of
from ...module_utils.contract.transfers import Seed, Watch
from ..planner import (
    datasets,
    launch,
    links,
    nodes,
    placement,
    pods,
    ranks,
    resuming,
    succession,
    tenants,
    wording,
)
from ..planner.fleet import Fleet
from ..transfer import checkpoint, ignoring, results, source
from ..transfer.collection import supervisor_version
from ..transfer.download import is_named
from ..transfer.results import Label
from .context import Outcome, Run

# Fewer than Ansible's five forks, so that all of them are followed at once.
HOSTS_SHOWN_LIVE = 4
# Code up to this size travels inside the launch's own call, which spares each host five SSH commands.
ENCLOSED_BYTES = 256 << 10
SHOWN_COMMAND = 200


class NodeOrder(OrderExtras):
    """An Order without its launch, which is the same for all nodes."""

    host: str
    user: str
    issued: str
    env: dict[str, str]


class JobOrders(Outcome, total=False):
    action: succession.Action
    wait: bool
    active: dict[str, str]  # The hosts on which an earlier launch must be stopped, and its id.
    stop_reason: str

    launch: Launch
    orders: dict[str, NodeOrder]
    code_ahead: list[str]  # The hosts that are sent the code before the launch.
    code_enclosed: list[str]  # Those that get it with the launch.
    seeds: dict[str, Seed]
    resources: ResourceRequest
    scheduler: str  # Of a queued launch.

    launch_id: str
    watch: dict[str, Watch]
    shown: list[str]

    labels: list[Label]  # Of the runs to fetch, newest first.
    runs: dict[str, list[str]]  # Those to fetch from each host.
    results_dir: str
    patterns: list[str] | None
    wants_checkpoint: bool


def plan(run: Run) -> JobOrders:
    settings, surveys = run.fleet.settings, run.available
    if run.check_mode and any(node["changed"] for node in run.record.nodes.read(run.fleet.hosts).values()):
        run.console.say(f"The job '{settings.job_name}' would be launched on the new nodes.")
        return {"changed": True, "action": "nothing", "watch": {}, "active": {}}
    token = secrets.token_hex(3)
    origin = launch.Origin(
        code=run.source["code"],
        started_by=source.operator(),
        folder=run.folder,
        commit=run.source["commit"],
        token=token,
        last_fetched=results.last_number(Path(settings.job_results_dir).expanduser() / settings.job_name),
    )
    part = placement.led(_part(run, origin), surveys)
    new = _launch(run, part, origin)
    action, earlier = succession.decide(new, settings, surveys, part.hosts)
    result: JobOrders = {"action": action, "wait": settings.job_wait, "active": {}}
    if action != "attach":
        run.console.warn(resuming.changed_data(new, surveys))
    if action == "queue":
        return result | _queueing(run, part, new, token)
    if action == "launch":
        _require_release(run, new)
        new = _with_datasets(run, new)
        where = f" ({listed(new['nodes'])})" if settings.job_hosts else ""
        run.console.say(
            f"{'Would launch' if run.check_mode else 'Launching'} '{new['name']}' as {new['id']}: "
            f"{world.size(new['nodes'])} worker(s) on {len(world.trainers(new['nodes']))} node(s){where} run "
            f"{new['summary']}\n"
            f"Ctrl-C leaves it running; run the same command to attach, or {wording.verb('stop')} to stop it."
        )
        return result | _handing_out(run, _with_start(run, new), token, earlier)
    assert earlier is not None
    if action != "nothing" and (changed := succession.unapplied(new, earlier, surveys, settings)):
        remedy = f"{wording.option('job_replace=true')} applies that, in a new launch."
        run.console.warn([f"Not applied to the running job: the change of {', '.join(changed)}. {remedy}"])
    if action == "join":
        new = succession.joined(succession.joinable(new, earlier, surveys, settings), earlier, surveys)
        _require_release(run, new)
        running = [name for name, job in tenants.holders(surveys).items() if job["launch"] == new["id"]]
        joining = [name for name in new["nodes"] if name not in running or name not in earlier["hosts"]]
        run.console.say(
            f"The job '{new['name']}' is running as launch {new['id']}; {listed(joining)} will join it."
        )
        return result | _handing_out(run, new, token, earlier)
    if action == "attach":
        run.console.say(
            f"The job '{earlier['name']}' is already running as launch {earlier['launch']}; attaching."
        )
    else:
        run.console.say(
            f"The job '{earlier['name']}' has already {_past(earlier)}, so there is nothing to do. "
            f"{wording.option('job_rerun=true')} repeats it."
        )
    return result | watching_job(run, earlier)


def _part(run: Run, origin: launch.Origin) -> Fleet:
    wanted = run.fleet.settings.job_hosts
    if isinstance(wanted, int):
        current = _predecessor(run, origin)
        fleet = run.fleet if current or run.fleet.settings.job_queue else _homes(run, origin, wanted)
        others = placement.part_of(fleet, fleet.hosts.keys() - pods.among(run.available))
        if 1 < wanted <= len(others.trainers) and not fleet.settings.job_islands:  # One world takes no pod.
            fleet = others
        return placement.by_number(fleet, run.available, wanted, current)
    return placement.matching(run.fleet, run.matching(wanted)) if wanted else run.fleet


def _homes(run: Run, origin: launch.Origin, count: int) -> Fleet:
    """The trainers among which to choose. A queued launch's scheduler narrows them when it starts."""
    up = [
        host.name
        for host in run.fleet.trainers
        if (s := run.available.get(host.name)) and s["supervisor"] and s["node"]
    ]
    if len(up) <= count:
        return run.fleet
    trial = launch.plan_launch(
        placement.part_of(run.fleet, up[:count]), run.available, run.source["command"], origin
    )
    return placement.part_of(
        run.fleet, runs.homes(trial, resuming.continued(trial, run.available), up, count)
    )


def _predecessor(run: Run, origin: launch.Origin) -> JobRecord | None:
    """A job's identity depends on its hosts, so this one is tried on the hosts of each running job."""
    for job in reversed(tenants.running(run.available)):
        part = placement.part_of(run.fleet, [h for h in job["hosts"] if h in tenants.holders(run.available)])
        if job["name"] == run.fleet.settings.job_name and part.trainers:
            trial = launch.plan_launch(part, run.available, run.source["command"], origin)
            if succession.predecessor(trial, run.fleet.settings, run.available) == job:
                return job
    return None


def _launch(run: Run, part: Fleet, origin: launch.Origin) -> Launch:
    code, surveys = run.source, {name: each for name, each in run.available.items() if name in part.hosts}
    launch.check_ready(part, surveys, code_bytes=code["size"])
    run.console.warn(launch.warnings(part, surveys) + placement.warnings(part, surveys))
    new = launch.plan_launch(part, run.available, code["command"], origin)
    new["summary"] = shorten(resuming.command_of(new), SHOWN_COMMAND, placeholder=" ...")
    return runs.placed_in(new, resuming.continued(new, run.available))


def _with_datasets(run: Run, new: Launch) -> Launch:
    trainers, settings = world.trainers(new["nodes"]), run.fleet.settings
    texts = [resuming.command_of(new), new["setup"] or "", *settings.job_env.values()]
    choice = datasets.choose({name: run.surveys[name]["datasets"] for name in trainers}, "\n".join(texts))
    run.console.warn(choice.warnings + new.get("remarks", []))
    return {**new, "datasets": choice.versions}


def _require_release(run: Run, new: Launch) -> None:
    """One launch has one release. An older supervisor would ignore the settings that it does not know."""
    links.other_releases({name: run.surveys[name] for name in new["nodes"]}, supervisor_version()).raise_any()


def _queueing(run: Run, part: Fleet, new: Launch, token: str) -> JobOrders:
    queue = tenants.waiting(run.available)
    same = next((each for each in queue if each["identity"] == new["identity"]), None)
    if same and not run.fleet.settings.job_rerun:
        tenants.require_whole(same, placement.resources(part, run.available), run.available)
        kept = " It keeps the secrets that it was given then." * bool(run.fleet.settings.job_secrets)
        run.console.say(f"The job '{new['name']}' is already queued as launch {same['launch']}.{kept}")
        return {"scheduler": same["scheduler"], **watching(run, new["name"], same["launch"], same["hosts"])}
    _require_release(run, new)
    new = _with_datasets(run, new)
    run.console.say(
        f"{'Would queue' if run.check_mode else 'Queueing'} '{new['name']}' as {new['id']}, behind "
        f"{len(queue)} other(s): {new['summary']}\n"
        "The hosts start it by themselves. "
        f"To take it out of the queue, run {wording.verb('stop')} with {wording.launch(new['id'])}."
    )
    orders = _handing_out(run, _with_start(run, new), token, None)
    orders["code_ahead"], orders["code_enclosed"] = orders["code_ahead"] + orders["code_enclosed"], []
    return orders | {
        "active": {},
        "resources": placement.resources(part, run.available),
        "scheduler": new["leader"],
    }


def _with_start(run: Run, new: Launch) -> Launch:
    """Say what the launch starts from, and tell it where to find that."""
    start, left_out = resuming.plan(new, run.fleet.settings, run.available), run.source["left_out"]
    new = {**new, "checkpoint_from": start.source} if start.source else new
    if notes := [f"Left out of job_src: {listed(left_out)}."] * bool(left_out) + start.notes:
        run.console.say("\n".join(notes))
    run.console.warn(run.source["warnings"] + start.warnings)
    return new


def _seeds(run: Run, new: Launch) -> dict[str, Seed]:
    if not (wanted := new.get("checkpoint_from")) or wanted["address"]:
        return {}
    path = str(Path(str(run.fleet.settings.job_resume_from)).expanduser().absolute())
    return {wanted["host"]: Seed(path=path, checkpoint_dir=str(new["checkpoint_dir"]), launch=new["id"])}


def _handing_out(run: Run, new: Launch, token: str, current: JobRecord | None) -> JobOrders:
    orders: dict[str, NodeOrder] = {
        name: {
            "host": name,
            "user": node["user"],
            "issued": token,
            "env": ranks.environment(run.fleet.hosts[name], is_pod=bool(run.surveys[name]["pod"])),
            "gpus": nodes.gpu_names(run.fleet.hosts[name], run.surveys[name], node),
            "recipe": node["recipe"],
        }
        for name in new["nodes"]
        if (node := run.surveys[name]["node"])
    }
    lacking = [name for name in orders if not run.surveys[name]["holds_code"]]
    # The code goes ahead if a running job is replaced, so that a failed upload does not stop that job.
    active = succession.displaced(new, run.available, current)
    encloses = not active and run.source["size"] <= ENCLOSED_BYTES
    label = Label(run=run_of(new), launch=new["id"], number=new["number"], command=new.get("summary", ""))
    return {
        "launch": new,
        "active": active,
        "orders": orders,
        "code_ahead": [] if encloses else lacking,
        "code_enclosed": lacking if encloses else [],
        "seeds": _seeds(run, new),
        "stop_reason": f"replaced by launch {new['id']}",
        **watching(run, new["name"], new["id"], list(new["nodes"])),
        **fetching(run, [(label, list(new["nodes"]))]),
    }


def watching(run: Run, job_name: str, launch_id: str, hosts: list[str]) -> JobOrders:
    """The arguments of the follow action for each host."""
    watch = {h: Watch(data_dir=run.data_dir(h), job_name=job_name) for h in run.available if h in hosts}
    return {"watch": watch, "launch_id": launch_id, "shown": list(watch)[:HOSTS_SHOWN_LIVE]}


def watching_job(run: Run, job: JobRecord) -> JobOrders:
    """Those of the follow and fetch actions, for a launch that has begun."""
    wanted = [(label_of(job), job["hosts"])]
    return watching(run, job["name"], job["launch"], job["hosts"]) | fetching(run, wanted)


def fetching(run: Run, wanted: list[tuple[Label, list[str]]]) -> JobOrders:
    """The arguments of the fetch action, for these runs and their hosts."""
    settings, by_host = run.fleet.settings, defaultdict[str, list[str]](list)
    for label, hosts in wanted:
        for host in (host for host in hosts if host in run.available):
            by_host[host].append(label["run"])
    patterns = ignoring.patterns(settings.job_fetch or [])
    return {
        "labels": [label for label, _ in wanted],
        "runs": dict(by_host),
        "results_dir": settings.job_results_dir,
        "patterns": settings.job_fetch,
        "wants_checkpoint": is_named(patterns, f"{checkpoint.NAME}/", default=True),
    }


def label_of(job: JobRecord) -> Label:
    return Label(run=run_of(job), launch=job["launch"], number=job["number"], command=job.get("summary", ""))


def _past(job: JobRecord) -> str:
    return f"{'been stopped' if job['state'] == 'stopped' else job['state']} (launch {job['launch']})"
