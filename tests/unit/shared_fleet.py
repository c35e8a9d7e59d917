"""Hosts in folders, and users who work on them.

The planner, the hosts' modules, the node's folders and both ends of a fetch are real. The supervisor, the
script and rsync are stand-ins, which tests/fleet/test_runs.py replaces with the real ones.
"""

import io
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import (
    dataset_store,
    holdings,
    queue_entries,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import blame, is_active, run_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir, StateDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import (
    artifacts,
    cleaning,
    datasets,
    launches,
    supervisor_client,
    survey,
)
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import spreading
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import clean, control, job, push, summary
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.context import Run
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.fetch import Fetcher
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.record import Record
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import source, upload
from wiretrain_node.control.verdicts import first_record
from wiretrain_node.queue.scheduler import settle
from wiretrain_node.workers import sync, workspace
from wiretrain_node.workers.account import Account

from . import factories

CHECKPOINT = "checkpoints/step-00000001.pt"


def texts_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


class StandInNode:
    """Its script saves a checkpoint as it starts, and writes `result` if it is told to succeed."""

    def __init__(self, name, folder, template):
        self.host, self._template = name, template
        self.state, self.data = StateDir(folder / name), DataDir(folder / name / "data")
        self.state.control.mkdir(parents=True)
        self.data.root.mkdir()
        user = f"{os.getuid()}:{os.getgid()}"
        self.state.node.write(template["node"] | {"data_dir": str(self.data.root), "user": user})
        self.record = self.order = None
        self.found = {}  # By launch: the output and the data that its script has found at its start.

    def status(self):
        if (order := self.state.order.salvage()) and not (self.order and self.order == order):
            self._begin(order)
        if (stop := self.state.stop.salvage()) and self.is_busy and stop["launch"] == self.record["launch"]:
            self.end("stopped", reason=stop["code"])
        return {**self._template["supervisor"], "job": self.record}

    @property
    def is_busy(self):
        return is_active(self.record)

    def survey(self, name, folder, *, everything):
        status, asked = self.status(), {"history": everything, "usage": everything}
        found = survey.work(
            self.state, self.data, status, [], host=self.host, name=name, folder=folder, **asked
        )
        return self._template | found | {"node": self.state.node.require(), "supervisor": status}

    def end(self, state, **changes):
        if state == "succeeded":
            (self.data.current_output / "result").write_text(f"{self.tag} in {self.record['launch']}")
        failure = blame(self.host, "worker_failed", "planted") if state == "failed" else None
        self._save(**{"state": state, "ended_at": time.time() + 0.1, "failure": failure, **changes})
        dataset_store.show_all(self.data, {})

    def _begin(self, order):
        self.order, launch = order, order["launch"]
        self.record = first_record(order, time_of_day=time.time() - 0.1)
        self._save(state="running", attempt=1)
        self.data.launch(launch["name"], launch["id"]).launch.write(launch)
        dataset_store.show_all(self.data, launch["datasets"])
        sync.prepare(self.data, workspace.enter(self.data, launch, Account(os.getuid(), os.getgid())))
        workspace.end_sync(self.data, run_of(launch), launch["code"])
        self.found[launch["id"]] = texts_in(self.data.current_output), texts_in(self.data.datasets)
        self.tag = " ".join([(self.data.current_src / "train.py").read_text(), *launch["command"][1:]])
        (self.data.current_output / CHECKPOINT).parent.mkdir(exist_ok=True)
        (self.data.current_output / CHECKPOINT).write_text(self.tag)

    def _save(self, **changes):
        self.record = record = self.record | changes
        logs = self.data.launch(record["name"], record["launch"])
        for document in (self.state.job, self.data.last(run_of(record)), logs.result):
            document.path.parent.mkdir(parents=True, exist_ok=True)
            document.write(record)


class Fleet:
    def __init__(self, folder, monkeypatch, hosts="ab"):
        self.folder, templates = folder, factories.provisioned(factories.fleet(hosts))
        self.nodes = {name: StandInNode(name, folder / "hosts", templates[name]) for name in hosts}
        monkeypatch.setattr(supervisor_client, "status", lambda state: self.nodes[state.root.name].status())
        monkeypatch.setattr(upload, "check_rsync", lambda: None)
        monkeypatch.setattr(datasets, "sync_disk", lambda _: None)

    def user(self, name):
        return User(self, name)

    def end(self, state="succeeded", launch=None, **changes):
        for node in self.nodes.values():
            if node.is_busy and launch in (None, node.record["launch"]):
                node.end(state, **changes)

    def advance_queue(self):
        """Start the first queued launch if its hosts are free, and return whether they were."""
        entries = [entry for node in self.nodes.values() for entry in queue_entries.held(node.state)]
        entry = min(entries, key=lambda each: each["order"]["launch"]["number"], default=None)
        if entry is None or any(self.nodes[host].is_busy for host in entry["wish"]["hosts"]):
            return False
        queued = entry["order"]["launch"]
        held = {
            host: holdings.holdings(node.data, [queued["name"]], host) for host, node in self.nodes.items()
        }
        launch = settle(queued, entry["wish"]["hosts"], held, {})
        if any(node.is_busy and run_of(node.record) == launch["run"] for node in self.nodes.values()):
            return False
        for node in (self.nodes[host] for host in launch["nodes"]):
            place = queue_entries.place(node.state, launch["id"])
            node.state.order.write({**place.require()["order"], "launch": launch})
            place.delete()
            node.status()
        return True

    def drain(self):
        self.end()
        while self.advance_queue():
            self.end()

    def unfinished(self):
        """The folder of each launch that is running or queued."""
        nodes = self.nodes.values()
        found = [node.order["launch"] for node in nodes if node.is_busy]
        found += [entry["order"]["launch"] for node in nodes for entry in queue_entries.held(node.state)]
        return {launch["id"]: launch["folder"] for launch in found}


class User:
    """Each method does what the playbook of its name does. `said` has all that the last has told."""

    def __init__(self, fleet, name):
        self.fleet, self.name, self.folder = fleet, name, fleet.folder / name
        self.src, self.results = self.folder / "src", self.folder / "results"
        self.src.mkdir(parents=True)
        (self.src / "train.py").write_text(name)
        self.origin = source.origin_of(self.folder)

    @property
    def said(self):
        told = (call.args[0] for call in self._console.method_calls)
        return "\n".join(text if isinstance(text, str) else "\n".join(text) for text in told)

    def train(self, *arguments, **variables):
        """Return the launch's id, or else what the run does in place of launching."""
        run = self._run(variables, arguments=arguments)
        orders = job.plan(run)
        if "orders" not in orders:
            return orders["action"]
        for host, launch_id in orders["active"].items():
            launches.stop(
                self.fleet.nodes[host].state, "", check_mode=False, code="replaced", only=[launch_id]
            )
        for host, own in orders["orders"].items():
            node, order = self.fleet.nodes[host], {**own, "launch": orders["launch"]}
            for pack in source.packs(source.blobs(run.source, saved_in=run.record.folder)):
                launches.store_code(node.data, io.BytesIO(b"".join(pack)))
            if orders["action"] == "queue":
                entry = {"order": order, "wish": orders["resources"], "secrets": {}, "queued_at": 0}
                launches.enqueue(node.state, entry | {"round": 0, "chosen": None}, check_mode=False)
            else:
                launches.start(node.state, order, {}, check_mode=False)
        return orders["launch"]["id"]

    def stop(self, name=None, launch=None):
        chosen = control.stop(self._run({"job_name": name} if name else {}), name, launch)["launches"]
        for node in self.fleet.nodes.values():
            launches.withdraw(node.state, chosen, check_mode=False)
            launches.stop(node.state, "on request", check_mode=False, only=chosen)

    def logs(self, **variables):
        return control.locate(self._run(variables, everything=True))["launch_id"]

    def look(self, step):
        return step(self._run({}, everything=True))

    def fetch(self, launch=None, **variables):
        run = self._run(variables, everything=True)
        orders = control.unfetched(run, launch)
        for host, runs in orders["runs"].items():
            Fetcher(
                source=HostsSide(self.fleet.nodes[host], self.origin),
                record=run.record,
                folder=self.origin,
                results_dir=self.results,
                patterns=orders["patterns"],
                wants_checkpoint=orders["wants_checkpoint"],
            ).fetch_all(runs, orders["labels"])
        summary.summarize(run)

    def fetched(self, file="result"):
        """By its folder within the results."""
        paths = self.results.rglob(f"output/{file}")
        return {str(path.parents[1].relative_to(self.results)): path.read_text() for path in paths}

    def clean(self, name=None, launch=None, dataset=None):
        for host, each in clean.plan(self._run({}, everything=True), name, launch, dataset)[
            "removals"
        ].items():
            node = self.fleet.nodes[host]
            cleaning.remove_runs(node.state, node.data, each["runs"])
            cleaning.remove_datasets(node.state, node.data, each["datasets"])

    def purge_question(self):
        return clean.teardown(self._run({"mesh_purge": True}, everything=True))["question"]

    def push(self, files, *, check_mode=False, meanwhile=lambda: None, **variables):
        """Of the folder `data`, which is first made to hold these files."""
        self._write(folder := self.folder / "data", files)
        run = self._run({"push_src": str(folder), **variables}, check_mode=check_mode)
        dataset, nodes = push.dataset(run)["dataset"], self.fleet.nodes
        contents = run.record.contents.read()["files"]
        for host, node in nodes.items():
            run.record.rooms[host].write(spreading.compare(contents, datasets.inventory(node.data, dataset)))
        push.spread(run)
        if check_mode:
            return
        for node in nodes.values():
            store = dataset_store.DatasetStore(node.data, dataset["name"])
            bases = [store.root / base for base in datasets.stage(node.state, dataset)]
            stand_in_rsync(folder, contents, store.staged(dataset["version"]), bases)
            meanwhile()
            datasets.seal(node.state, dataset)
            push.unchanged(run)
        for node in nodes.values():
            datasets.publish(node.state, dataset)

    def _write(self, folder, files):
        folder.mkdir(exist_ok=True)
        before = texts_in(folder)
        for name in before.keys() - files.keys():
            (folder / name).unlink()
        for name, text in files.items() - before.items():
            (folder / name).write_text(text)
            self._writes = (
                getattr(self, "_writes", 0) + 1
            )  # Two writes can fall within one tick of the clock.
            os.utime(folder / name, (self._writes, self._writes))

    def _run(self, variables, *, arguments=(), everything=False, check_mode=False):
        fleet = factories.fleet(self.fleet.nodes, job_results_dir=str(self.results), **variables)
        record, self._console = Record(self.folder / "record"), Mock()
        record.clear()
        code = {
            "root": str(self.src),
            "code": source.scan(self.src, include=[], leave_out=()).save(record.folder),
        }
        code |= {
            "size": 1,
            "command": ["train.py", *arguments],
            "commit": None,
            "left_out": [],
            "warnings": [],
        }
        record.start.write({"outside": [], "source": code})
        for host, node in self.fleet.nodes.items():
            record.note_survey(host, node.survey(fleet.settings.job_name, self.origin, everything=everything))
        return Run(
            fleet=fleet,
            record=record,
            console=self._console,
            check_mode=check_mode,
            in_play=list(fleet.hosts),
            outside_play=[],
            inventory_sources=[],
            folder=self.origin,
            private_files=list,
            inventory_problems=Problems(),
            inventory_warnings=Problems(),
            is_set_for=lambda host, name: name in variables,
            matching=lambda pattern: pattern.split(","),
        )


class HostsSide:
    def __init__(self, node, folder):
        self.host, self._data, self._folder = node.host, node.data, folder

    def listing(self, run):
        return artifacts.listing(self._data, run)

    def transfer(self, run, download):
        for pieces in download.packs():
            stream = io.BytesIO()
            stale = artifacts.pack(self._data, run, download.wanted, pieces, stream)
            download.unpack(pieces, stale, io.BytesIO(stream.getvalue()))

    def acknowledge(self, run, receipt):
        cleaning.acknowledge(self._data, run, self._folder, receipt)


def stand_in_rsync(folder: Path, files, target: Path, bases):
    for name in files:
        same = (base / name for base in bases if (base / name).exists())
        same = (path for path in same if path.stat().st_mtime_ns == (folder / name).stat().st_mtime_ns)
        with suppress(FileExistsError, shutil.SameFileError):
            if base := next((path for path in same if path.read_text() == (folder / name).read_text()), None):
                os.link(base, target / name)
            else:
                shutil.copy2(folder / name, target / name)
