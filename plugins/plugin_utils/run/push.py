"""The steps of a push: what to send, which way, and how it went."""

from __future__ import annotations

from pathlib import Path

from ...module_utils.contract.datasets import Dataset
from ...module_utils.contract.errors import WiretrainError, listed
from ...module_utils.contract.state import NODE_DATA
from ..planner import datasets, links, members, spreading, tenants, wording
from ..planner.problems import Problems
from ..planner.settings import NAME
from ..transfer import source, upload
from ..transfer.collection import supervisor_version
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
    if len(hosts) > 1:  # The supervisors carry it between them.
        links.other_releases({host: run.available[host] for host in hosts}, supervisor_version()).raise_any()
    upload.check_rsync()
    held = {host: each["datasets"][name] for host, each in run.available.items() if name in each["datasets"]}
    contents, origin = _scan(run, folder), source.origin_of(folder)
    if not settings.push_replace:
        datasets.check_owner(name, origin, held)
    found = Dataset(
        name=name,
        folder=str(folder),
        source=origin,
        number=datasets.next_number(held),
        size=sum(size for size, _ in contents["files"].values()),
        files=len(contents["files"]),
        version=contents["version"],
        quick=settings.push_quick,
        replaces=settings.push_replace,
    )
    run.record.dataset.write(found)
    run.record.contents.write(contents)
    verb = "Would push" if run.check_mode else "Pushing"
    run.console.say(f"{verb} {found['files']:,} file(s), {found['size'] / 1e6:,.1f} MB, to {listed(hosts)}.")
    if left_out := contents["left_out"]:
        run.console.say(f"Left out as private: {listed(map(_shown, left_out))}. push_include can name them.")
    return {"dataset": found, "hosts": hosts}


def spread(run: Run) -> SpreadOrders:
    rooms, problems = run.record.rooms.read(run.in_play), Problems()
    spreading.check_room(run.record.dataset.read()["name"], rooms, problems)
    problems.raise_any()
    if not rooms:
        raise WiretrainError("No trainer is ready for the dataset.")
    if run.check_mode and (count := max(room["deleted_count"] for room in rooms.values())):
        names = sorted({_shown(name) for room in rooms.values() for name in room["deleted"]})
        more = [f"and {count - len(names):,} more"] * (count > len(names))
        run.console.say("\n  ".join([f"Would delete {max(count, len(names)):,} file(s):", *names, *more]))
    hosts = spreading.order(rooms)
    addresses = members.addresses(run.surveys)
    rounds = [{host: addresses[peer] for host, peer in each.items()} for each in spreading.rounds(hosts)]
    return {"first": hosts[0], "rounds": rounds}


def unchanged(run: Run) -> Outcome:
    sent = run.record.dataset.read()
    if _scan(run, Path(sent["folder"]))["version"] != sent["version"]:
        raise WiretrainError(
            f"{sent['folder']} has changed while it was being sent, so jobs go on seeing what they saw. "
            "Push again when nothing writes to it."
        )
    return {}


def pushed(run: Run) -> Outcome:
    done, name = run.record.transfers.read(run.fleet.hosts), run.record.dataset.read()["name"]
    place = NODE_DATA.datasets / name
    sent = sum(each["sent_files"] or 0 for each in done.values())
    deleted = sum(each["deleted_count"] for each in run.record.rooms.read(done).values())
    run.console.say(
        f"{place} is whole on {listed(done)}. In all, {sent:,} file(s) were sent and {deleted:,} deleted."
    )
    before = {host: each for host, each in run.available.items() if name in each["datasets"]}
    if jobs := [each["launch"] for each in (*tenants.running(before), *tenants.waiting(before))]:
        run.console.say(f"Launch {listed(jobs)} keeps the version that it began with.")
    if lacking := [host.name for host in run.fleet.trainers if host.name not in done]:
        run.console.warn([f"{listed(lacking)}: did not get {place}. Push again to include them."])
    return {}


def _scan(run: Run, folder: Path) -> upload.Contents:
    return upload.scan(folder, include=run.fleet.settings.push_include, leave_out=run.kept_home)


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)
