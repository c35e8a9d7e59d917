"""Launching a job."""

from __future__ import annotations

import secrets
import shlex
from pathlib import Path
from textwrap import shorten

from ...module_utils.contract import world
from ...module_utils.contract.allocation import ResourceRequest
from ...module_utils.contract.errors import listed
from ...module_utils.contract.jobs import JobRecord, Launch, OrderExtras
from ...module_utils.contract.state import DataDir
from ...module_utils.contract.transfers import Seed, Watch
from ..planner import launch, links, nodes, placement, ranks, resuming, succession, tenants, wording
from ..planner.fleet import Fleet
from ..transfer import checkpoint, ignoring, source
from ..transfer.collection import supervisor_version
from ..transfer.download import is_named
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
    results_dir: str
    patterns: list[str] | None
    wants_checkpoint: bool


def plan(run: Run) -> JobOrders:
    settings, surveys = run.fleet.settings, run.available
    if run.check_mode and any(node["changed"] for node in run.record.nodes.read(run.fleet.hosts).values()):
        run.console.say(f"The job '{settings.job_name}' would be launched on the new nodes.")
        return {"changed": True, "action": "nothing", "watch": {}, "active": {}}
    part, token = placement.led(_part(run), surveys), secrets.token_hex(3)
    new = _launch(run, part, token)
    action, earlier = succession.decide(new, settings, surveys, part.hosts)
    result: JobOrders = {"action": action, "wait": settings.job_wait, "active": {}}
    if action == "queue":
        return result | _queueing(run, part, new, token)
    if action == "launch":
        _require_release(run, new)
        where = f" ({listed(new['nodes'])})" if settings.job_hosts else ""
        run.console.say(
            f"{'Would launch' if run.check_mode else 'Launching'} '{new['name']}' as {new['id']}: "
            f"{world.size(new['nodes'])} worker(s) on {len(world.trainers(new['nodes']))} node(s){where} run "
            f"{_words(run, new)}\n"
            f"Ctrl-C leaves it running; run the same command to attach, or {wording.verb('stop')} to stop it."
        )
        return result | _handing_out(run, _with_start(run, new), token)
    assert earlier is not None
    if action != "nothing" and (changed := succession.unapplied(new, earlier, surveys, settings)):
        remedy = f"{wording.option('job_replace=true')} applies that, in a new launch."
        run.console.warn([f"Not applied to the running job: the change of {', '.join(changed)}. {remedy}"])
    if action == "join":
        new = succession.continued(succession.joinable(new, earlier, surveys, settings), earlier)
        _require_release(run, new)
        running = [name for name, job in tenants.holders(surveys).items() if job["launch"] == new["id"]]
        joining = [name for name in new["nodes"] if name not in running or name not in earlier["hosts"]]
        run.console.say(
            f"The job '{new['name']}' is running as launch {new['id']}; {listed(joining)} will join it."
        )
        return result | _handing_out(run, new, token)
    if action == "attach":
        run.console.say(
            f"The job '{earlier['name']}' is already running as launch {earlier['launch']}; attaching."
        )
    else:
        run.console.say(
            f"The job '{earlier['name']}' has already {_past(earlier)}, so there is nothing to do. "
            f"{wording.option('job_rerun=true')} repeats it."
        )
    return result | watching(run, earlier["name"], earlier["launch"], earlier["hosts"])


def _part(run: Run) -> Fleet:
    wanted = run.fleet.settings.job_hosts
    if isinstance(wanted, int):
        return placement.by_number(run.fleet, run.available, wanted)
    return placement.matching(run.fleet, run.matching(wanted)) if wanted else run.fleet


def _launch(run: Run, part: Fleet, token: str) -> Launch:
    code, surveys = run.source, {name: each for name, each in run.available.items() if name in part.hosts}
    launch.check_ready(part, surveys, code_bytes=code["size"])
    run.console.warn(launch.warnings(part, surveys) + placement.warnings(part, surveys))
    origin = launch.Origin(
        code=code["code"],
        started_by=source.operator(),
        commit=code["commit"],
        token=token,
        last_fetched=_last_fetched(run),
    )
    return launch.plan_launch(part, run.available, code["command"], origin)


def _require_release(run: Run, new: Launch) -> None:
    """One launch has one release. An older supervisor would ignore the settings that it does not know."""
    links.other_releases({name: run.surveys[name] for name in new["nodes"]}, supervisor_version()).raise_any()


def _words(run: Run, new: Launch) -> str:
    words = " ".join(filter(None, [run.fleet.settings.job_command, shlex.join(new["command"])]))
    return shorten(words, SHOWN_COMMAND, placeholder=" ...")


def _queueing(run: Run, part: Fleet, new: Launch, token: str) -> JobOrders:
    queue = tenants.waiting(run.available)
    same = next((each for each in queue if each["identity"] == new["identity"]), None)
    if same and not run.fleet.settings.job_rerun:
        tenants.require_whole(same, placement.resources(part, run.available), run.available)
        kept = " It keeps the secrets that it was given then." * bool(run.fleet.settings.job_secrets)
        run.console.say(f"The job '{new['name']}' is already queued as launch {same['launch']}.{kept}")
        return {"scheduler": same["scheduler"], **watching(run, new["name"], same["launch"], same["hosts"])}
    _require_release(run, new)
    run.console.say(
        f"{'Would queue' if run.check_mode else 'Queueing'} '{new['name']}' as {new['id']}, behind "
        f"{len(queue)} other(s): {_words(run, new)}\n"
        "The hosts start it by themselves. "
        f"To take it out of the queue, run {wording.verb('stop')} with its name."
    )
    orders = _handing_out(run, _with_start(run, new), token)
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


def _last_fetched(run: Run) -> int:
    folder = Path(run.fleet.settings.job_results_dir).expanduser() / run.fleet.settings.job_name
    numbers = (path.name.partition("-")[0] for path in folder.glob("*/logs/*-*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _seeds(run: Run, new: Launch) -> dict[str, Seed]:
    if not (wanted := new.get("checkpoint_from")) or wanted["address"]:
        return {}
    path = str(Path(str(run.fleet.settings.job_resume_from)).expanduser().absolute())
    return {wanted["host"]: Seed(path=path, checkpoint_dir=str(new["checkpoint_dir"]), job_name=new["name"])}


def _handing_out(run: Run, new: Launch, token: str) -> JobOrders:
    orders: dict[str, NodeOrder] = {
        name: {
            "host": name,
            "user": node["user"],
            "issued": token,
            "env": ranks.environment(run.fleet.hosts[name]),
            "gpus": nodes.gpu_names(run.fleet.hosts[name], run.surveys[name], node),
            "recipe": node["recipe"],
        }
        for name in new["nodes"]
        if (node := run.surveys[name]["node"])
    }
    lacking = [name for name in orders if not run.surveys[name]["holds_code"]]
    # The code goes ahead if a running job is replaced, so that a failed upload does not stop that job.
    active = succession.displaced(new, run.available)
    encloses = not active and run.source["size"] <= ENCLOSED_BYTES
    return {
        "launch": new,
        "active": active,
        "orders": orders,
        "code_ahead": [] if encloses else lacking,
        "code_enclosed": lacking if encloses else [],
        "seeds": _seeds(run, new),
        "stop_reason": f"replaced by launch {new['id']}",
        **watching(run, new["name"], new["id"], list(new["nodes"])),
    }


def watching(run: Run, job_name: str, launch_id: str, hosts: list[str]) -> JobOrders:
    """The arguments of the follow and fetch actions for each host."""
    settings, watch = run.fleet.settings, {}
    for name in (name for name in run.available if name in hosts):
        node = run.available[name]["node"]
        default = DataDir.of(settings.mesh_name, run.fleet.hosts[name].settings.node_data_dir)
        watch[name] = Watch(data_dir=node["data_dir"] if node else str(default.root), job_name=job_name)
    return {
        "watch": watch,
        "launch_id": launch_id,
        "shown": list(watch)[:HOSTS_SHOWN_LIVE],
        "results_dir": settings.job_results_dir,
        "patterns": settings.job_fetch,
        "wants_checkpoint": is_named(
            ignoring.patterns(settings.job_fetch or []), f"{checkpoint.NAME}/", default=True
        ),
    }


def _past(job: JobRecord) -> str:
    return f"{'been stopped' if job['state'] == 'stopped' else job['state']} (launch {job['launch']})"
