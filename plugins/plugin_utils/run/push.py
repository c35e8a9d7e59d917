"""The steps of a push: what to send, which way, and how it went."""

from __future__ import annotations

from pathlib import Path

from ...module_utils.contract.datasets import Dataset
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.state import NODE_DATA
from ..planner import members, spreading, wording
from ..planner.problems import Problems
from ..planner.settings import NAME
from ..transfer import upload
from .context import Outcome, Run


class DatasetOrders(Outcome):
    dataset: Dataset
    hosts: list[str]


class SpreadOrders(Outcome):
    first: str
    rounds: list[dict[str, str]]  # The mesh address that each host copies from.


def dataset(run: Run) -> DatasetOrders:
    run.inventory_problems.raise_any()
    settings, problems = run.fleet.settings, Problems()
    if settings.push_src is None:
        raise WiretrainError("Name the folder to send in push_src.")
    folder = Path(settings.push_src).expanduser().absolute()
    try:
        name = settings.push_name or NAME(folder.resolve().name if folder.name == ".." else folder.name)
    except ValueError as error:
        raise WiretrainError(f"The folder's name {error}. Give the dataset another in push_name.") from error
    hosts = [host.name for host in run.fleet.trainers if host.name in run.available]
    for host in hosts:
        if not (run.available[host]["supervisor"] and run.available[host]["node"]):
            problems.add(host, wording.node_is_down())
    problems.raise_any()
    if not hosts:
        raise WiretrainError("No trainer is available.")
    found = upload.measure(folder, name, quick=settings.push_quick)
    run.record.dataset.write(found)
    verb = "Would push" if run.check_mode else "Pushing"
    run.console.say(f"{verb} {found['files']:,} file(s), {found['size'] / 1e6:,.1f} MB, to {listed(hosts)}.")
    return {"dataset": found, "hosts": hosts}


def spread(run: Run) -> SpreadOrders:
    rooms, problems = run.record.rooms.read(run.in_play), Problems()
    spreading.check_room(run.record.dataset.read(), rooms, problems)
    problems.raise_any()
    if not rooms:
        raise WiretrainError("No trainer is ready for the dataset.")
    hosts = spreading.order(rooms)
    addresses = members.addresses(run.surveys)
    rounds = [{host: addresses[source] for host, source in each.items()} for each in spreading.rounds(hosts)]
    return {"first": hosts[0], "rounds": rounds}


def pushed(run: Run) -> Outcome:
    done = run.record.transfers.read(run.fleet.hosts)
    place = NODE_DATA.datasets / run.record.dataset.read()["name"]
    sent = sum(each["sent_files"] or 0 for each in done.values())
    deleted = sum(each["deleted_files"] for each in done.values())
    run.console.say(
        f"{place} is whole on {listed(done)}. In all, {sent:,} file(s) were sent and {deleted:,} deleted."
    )
    if lacking := [host.name for host in run.fleet.trainers if host.name not in done]:
        run.console.warn([f"{listed(lacking)}: did not get {place}. Push again to include them."])
    return {}
