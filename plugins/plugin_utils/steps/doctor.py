"""The doctor's three steps: what to examine, what to load, and what it all means."""

from __future__ import annotations

import json
from pathlib import Path

from ...module_utils.formats import is_active
from ...module_utils.survey import Survey
from .. import events, findings
from ..action import Result
from ..planner import links
from ..planner.doctor import Doctor, Pair
from ..planner.problems import Problems
from ..run import Run


def examination(run: Run) -> Result:
    tables = {name: s["membership"]["table"] for name, s in run.available.items() if s["membership"]}
    up = [name for name, survey in run.available.items() if survey["supervisor"]]
    requests = {
        name: {
            "addresses": addresses,
            "seconds": run.fleet.hosts[name].settings.mesh_link_timeout,
            "bulk": _may_load(run),
            "measure": True,
        }
        for name, addresses in links.probes(run.fleet, tables, up=up, probers=up).items()
    }
    return {"requests": requests}


def load(run: Run) -> Result:
    if not _may_load(run):
        events.warn(
            ["A job is running, so bandwidth and the all-reduce are not tested. doctor_load=true tests them."]
        )
        return {"rounds": [], "collective": {}}
    doctor = Doctor(run.fleet, _examined(run))
    return {"rounds": doctor.rounds(), "collective": doctor.collective()}


def diagnosis(run: Run) -> Result:
    errors, surveys = Problems(), _examined(run)
    for name in run.fleet.hosts:
        if name not in surveys and name not in run.outside_play:
            errors.add(name, "not reachable over SSH. Check the host, or take it out of the inventory.")
    for register in ("doctor_links", "doctor_collective"):
        for name, result in run.results(register).items():
            if "answer" not in result:
                errors.add(name, f"cannot be examined: {result.get('msg')}")
    tables = {name: s["membership"]["table"] for name, s in surveys.items() if s["membership"]}
    if link := next(links.pending(list(tables), tables), None):
        errors.add((), f"the link {link} is not set up. Run provision.yml without --limit.")
    reduced = {
        n: r["answer"]["workers"] for n, r in run.results("doctor_collective").items() if "answer" in r
    }
    document = Doctor(run.fleet, surveys).diagnose(rates=_rates(run), reduced=reduced, errors=errors)

    folder = Path(run.fleet.settings.job_results_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "doctor.json").write_text(json.dumps(document, indent=2) + "\n")
    written = ["doctor.json", *(["doctor.png"] if findings.draw(document, folder / "doctor.png") else [])]
    events.say(f"{findings.text(document)}\nWrote {' and '.join(str(folder / name) for name in written)}.")
    outcome: Result = {"publish": {"wiretrain_doctor": document}}
    return (
        outcome
        if document["ok"]
        else outcome | {"failure": f"The doctor found {len(errors.lines())} error(s)."}
    )


def _may_load(run: Run) -> bool:
    return run.fleet.settings.doctor_load or not any(is_active(s["job"]) for s in run.surveys.values())


def _examined(run: Run) -> dict[str, Survey]:
    surveys = {name: survey.copy() for name, survey in run.surveys.items()}
    for name, result in run.results("doctor_links").items():
        if answer := result.get("answer"):
            surveys[name]["supervisor"] = answer
            if node := surveys[name]["node"]:
                surveys[name]["node"] = node | answer["software"]
    return surveys


def _rates(run: Run) -> dict[Pair, float | None]:
    rates: dict[Pair, float | None] = {}
    plans = list(run.results("doctor_plan").values())
    for number, requests in enumerate(plans[0]["rounds"] if plans else []):
        for name, result in run.results(f"doctor_rate_{number}").items():
            peer, answer = requests[name]["peer"], result.get("answer", {})
            rates |= {(name, peer): answer.get("out"), (peer, name): answer.get("in")}
    return rates
