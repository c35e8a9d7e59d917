"""The doctor's three steps: what to examine, what to load, and what it all means."""

from __future__ import annotations

import json
import platform
from importlib import metadata
from pathlib import Path

from ...module_utils.contract.jobs import is_active
from ...module_utils.contract.mesh import peers_of
from ...module_utils.contract.messages import CollectiveRequest, ProbeRequest
from ...module_utils.contract.published import Controller
from ...module_utils.contract.survey import Survey
from ..planner import links, members, wording
from ..planner.doctor import Doctor, Measurement, Pair
from ..planner.problems import Problems
from ..report import findings
from ..transfer import collection
from .context import Outcome, Run


class ExaminationOrders(Outcome):
    requests: dict[str, ProbeRequest]


class LoadOrders(Outcome):
    rounds: list[dict[str, Measurement]]
    collective: dict[str, CollectiveRequest]


def examination(run: Run) -> ExaminationOrders:
    tables = members.tables_of(run.available)
    up = [name for name, survey in run.available.items() if survey["supervisor"]]
    requests: dict[str, ProbeRequest] = {
        name: {
            "addresses": addresses,
            "seconds": run.fleet.hosts[name].settings.mesh_link_timeout,
            "bulk": _may_load(run),
            "measure": True,
        }
        for name, addresses in links.probes(run.fleet, tables, up=up, probers=up).items()
    }
    return {"requests": requests}


def load(run: Run) -> LoadOrders:
    if not _may_load(run):
        remedy = f"{wording.option('doctor_load=true')} tests them."
        run.console.warn([f"A job is running, so bandwidth and the all-reduce are not tested. {remedy}"])
        return {"rounds": [], "collective": {}}
    doctor = Doctor(run.fleet, _examined(run))
    return {"rounds": doctor.rounds(), "collective": doctor.collective()}


def diagnosis(run: Run) -> Outcome:
    errors, surveys = Problems(), _examined(run)
    for name in run.fleet.hosts:
        if name not in surveys and name not in run.outside_play:
            errors.add(name, "not reachable over SSH. Check the host, or take it out of the inventory.")
    for name, error in run.record.test_errors.read(run.fleet.hosts).items():
        errors.add(name, f"cannot be examined: {error}")
    links.check_set_up(surveys, errors)
    reduced = {name: each["workers"] for name, each in run.record.reduced.read(run.fleet.hosts).items()}
    document = Doctor(run.fleet, surveys).diagnose(
        rates=_rates(run), reduced=reduced, errors=errors, controller=_controller()
    )

    folder = Path(run.fleet.settings.job_results_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "doctor.json").write_text(json.dumps(document, indent=2) + "\n")
    written = ["doctor.json", *(["doctor.png"] if findings.draw(document, folder / "doctor.png") else [])]
    run.console.say(
        f"{findings.text(document)}\nWrote {' and '.join(str(folder / name) for name in written)}."
    )
    outcome: Outcome = {"publish": {"wiretrain_doctor": document}}
    if not document["ok"]:
        outcome["failure"] = f"The doctor found {len(errors.lines())} error(s)."
    return outcome


def _controller() -> Controller:
    return Controller(
        wiretrain=collection.version(),
        supervisor=collection.supervisor_version(),
        ansible_core=metadata.version("ansible-core"),
        python=platform.python_version(),
        system=platform.platform(),
    )


def _may_load(run: Run) -> bool:
    return run.fleet.settings.doctor_load or not any(is_active(s["job"]) for s in run.surveys.values())


def _examined(run: Run) -> dict[str, Survey]:
    surveys = {name: survey.copy() for name, survey in run.surveys.items()}
    for name, status in run.record.examined.read(surveys).items():
        surveys[name]["supervisor"] = status
        if node := surveys[name]["node"]:
            surveys[name]["node"] = {**node, **status["software"]}
    return surveys


def _rates(run: Run) -> dict[Pair, float | None]:
    rates: dict[Pair, float | None] = {}
    for name, by_address in run.record.rates.read(run.surveys).items():
        membership = run.surveys[name]["membership"]
        for peer, member in (peers_of(membership) if membership else {}).items():
            if measured := by_address.get(member["address"]):
                rates |= {(name, peer): measured["out"], (peer, name): measured["in"]}
    return rates
