"""Launching a job, and finding one."""

from __future__ import annotations

import secrets
import shlex
from pathlib import Path
from textwrap import shorten

from ...module_utils.contract import world
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.jobs import JobRecord, Launch, OrderExtras, is_active
from ...module_utils.contract.state import DataDir
from ...module_utils.contract.transfers import Seed, Watch
from ..planner import history, launch, nodes, ranks, resuming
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
    action: launch.Action
    wait: bool
    active: list[str]  # The hosts on which an earlier job must be stopped.
    stop_reason: str

    launch: Launch
    orders: dict[str, NodeOrder]
    code_ahead: list[str]  # The hosts that are sent the code before the launch.
    code_enclosed: list[str]  # Those that get it with the launch.
    seeds: dict[str, Seed]

    launch_id: str
    watch: dict[str, Watch]
    shown: list[str]
    results_dir: str
    patterns: list[str] | None
    wants_checkpoint: bool


def plan(run: Run) -> JobOrders:
    fleet, settings, surveys, code = run.fleet, run.fleet.settings, run.available, run.source
    if run.check_mode and any(node["changed"] for node in run.record.nodes.read(fleet.hosts).values()):
        run.console.say(f"The job '{settings.job_name}' would be launched on the new nodes.")
        return {"changed": True, "action": "nothing", "watch": {}, "active": []}
    launch.check_ready(fleet, surveys, code_bytes=code["size"])
    run.console.warn(launch.warnings(fleet, surveys))
    origin = launch.Origin(
        code=code["code"],
        started_by=source.operator(),
        commit=code["commit"],
        token=secrets.token_hex(3),
        last_fetched=_last_fetched(run),
    )
    new = launch.plan_launch(fleet, surveys, code["command"], origin)
    action, earlier = launch.decide(new, settings, surveys)
    result: JobOrders = {
        "action": action,
        "wait": settings.job_wait,
        "active": [name for name, survey in surveys.items() if is_active(survey["job"])],
    }
    if action == "launch":
        words = " ".join(filter(None, [settings.job_command, shlex.join(new["command"])]))
        run.console.say(
            f"{'Would launch' if run.check_mode else 'Launching'} '{new['name']}' as {new['id']}: "
            f"{world.size(new['nodes'])} worker(s) on {len(world.trainers(new['nodes']))} node(s) run "
            f"{shorten(words, SHOWN_COMMAND, placeholder=' ...')}\n"
            "Ctrl-C leaves it running; run the same command to attach, or stop.yml to stop it."
        )
        new = _with_start(run, new)
        return result | _handing_out(run, new, origin.token)
    assert earlier is not None
    if action != "nothing" and (changed := launch.unapplied(new, earlier, surveys)):
        remedy = "job_replace=true applies that, in a new launch."
        run.console.warn([f"Not applied to the running job: the change of {', '.join(changed)}. {remedy}"])
    if action == "join":
        new = launch.continued(new, earlier)
        if "shell" in new:
            launch.check_releases(new, surveys, supervisor_version())
        running = [
            name for name in result["active"] if (surveys[name]["job"] or earlier)["launch"] == new["id"]
        ]
        joining = [name for name in new["nodes"] if name not in running or name not in earlier["hosts"]]
        run.console.say(
            f"The job '{new['name']}' is running as launch {new['id']}; {listed(joining)} will join it."
        )
        result["active"] = [name for name in result["active"] if name not in running]
        return result | _handing_out(run, new, origin.token)
    if action == "attach":
        run.console.say(
            f"The job '{earlier['name']}' is already running as launch {earlier['launch']}; attaching."
        )
    else:
        run.console.say(
            f"The job '{earlier['name']}' has already {_past(earlier)}, so there is nothing to do. "
            "job_rerun=true repeats it."
        )
    return result | _watching(run, earlier["name"], earlier["launch"], earlier["hosts"])


def locate(run: Run, wanted: str | None = None) -> JobOrders:
    """Find the launch that fetch and logs are about: by default the latest, of job_name if that is set."""
    if wanted:
        found = history.find(history.launches(run.available), wanted)
        return _watching(run, found["name"], found["launch"], list(run.available))
    by_name = run.is_set("job_name")
    # After a teardown, only the records in the data folder are left.
    records = {
        name: (None if by_name else s["job"]) or s["last_of_name"] for name, s in run.available.items()
    }
    job = launch.best_record(records)
    if job is None:
        named = f" named '{run.fleet.settings.job_name}'" if by_name else ""
        raise WiretrainError(f"No job{named} has run on {listed(run.available)}.")
    return _watching(run, job["name"], job["launch"], list(run.available))


def check_stop(run: Run, name: str) -> Outcome:
    job = launch.best_record({host: survey["job"] for host, survey in run.available.items()})
    if job and is_active(job) and job["name"] != name:
        raise WiretrainError(f"No job named '{name}' is running, and '{job['name']}' was left alone.")
    return {}


def _with_start(run: Run, new: Launch) -> Launch:
    """Say what the launch starts from, and tell it where to find that."""
    start, left_out = resuming.plan(new, run.fleet.settings, run.available), run.source["left_out"]
    new = {**new, "checkpoint_from": start.source} if start.source else new
    launch.check_releases(new, run.available, supervisor_version())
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
    # A job that runs is not stopped before all hosts hold its successor's code.
    is_idle = not any(is_active(survey["job"]) for survey in run.available.values())
    encloses = is_idle and run.source["size"] <= ENCLOSED_BYTES
    return {
        "launch": new,
        "orders": orders,
        "code_ahead": [] if encloses else lacking,
        "code_enclosed": lacking if encloses else [],
        "seeds": _seeds(run, new),
        "stop_reason": f"{launch.REPLACED} {new['id']}",
        **_watching(run, new["name"], new["id"], list(new["nodes"])),
    }


def _watching(run: Run, job_name: str, launch_id: str, hosts: list[str]) -> JobOrders:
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
