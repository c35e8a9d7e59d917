"""Gives a run its folders at /job/src and /job/output."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from pathlib import Path

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import holdings, runs
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import sync_folder, walk
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    JobRecord,
    Launch,
    new_run,
    run_of,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.transfers import MANIFEST
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import SyncOrders

from .account import Account

COMPLAINT = re.compile(r".*(?:Error|No such file|not exist|not found).*")
PATH = re.compile(r"""'([^']+)'|"([^"]+)"|([\w@+=-]*[./][\w./@+=-]*\w)""")


def enter(data: DataDir, launch: Launch, account: Account) -> SyncOrders:
    """Put the launch's run in place, and return what remains for the workers' user to do."""
    _check_checkpoint_folder(data, launch)
    run, previous = run_of(launch), data.current_run()
    activate(data, run, account)
    # If the sync is interrupted, the next one must know whose files it may find.
    data.unfinished_syncs(run).mkdir(exist_ok=True)
    MANIFEST.at(data.unfinished_syncs(run) / launch["code"]).write(data.manifest(launch["code"]).require())
    if keeps := _would_overwrite_results(data, launch):
        account.own(data.earlier(run))
    return SyncOrders(
        run=run,
        code=launch["code"],
        parked=previous if previous != run else None,
        keep_as=f"before-{launch['id']}" if keeps else None,
    )


def activate(data: DataDir, run: str, account: Account) -> None:
    """Each step can be repeated after a crash. src is moved, not linked, so that getcwd() says /job/src."""
    previous = data.current_run()
    if previous != run:
        if previous is not None and data.current_src.exists():
            data.parked_src(previous).parent.mkdir(parents=True, exist_ok=True)
            data.current_src.rename(data.parked_src(previous))
        data.current_output.unlink(missing_ok=True)
        data.current_output.symlink_to(data.output(run).relative_to(data.root))
    if data.parked_src(run).exists():
        data.parked_src(run).rename(data.current_src)
    for folder in (data.current_src, data.output(run), data.snapshots(run), data.packages(run), data.home):
        account.own(folder)


def own_torch(data: DataDir, run: str) -> str | None:
    """uv does not see the image's packages, and brings another torch for any package that needs one."""
    found = data.packages(run).glob("lib/*/site-packages/torch-*.dist-info")
    return next((path.stem.removeprefix("torch-") for path in found), None)


def end_sync(data: DataDir, run: str, code: str) -> None:
    (data.unfinished_syncs(run) / code).replace(data.synced(run).path)
    sync_folder(data.synced(run).path.parent)
    shutil.rmtree(data.unfinished_syncs(run))


def missed_file(data: DataDir, launch: Launch, output: str) -> str | None:
    """Says so if a failure's output complains of a file that the run before this new one has."""
    run = run_of(launch)
    if run != new_run(launch):
        return None
    others = [each for each in holdings.holdings(data, [launch["name"]], "") if each["run"] != run]
    before = runs.continued({**launch, "resume": "always"}, runs.merged({"": others}))
    if before is None:
        return None
    for word in ("".join(groups) for line in COMPLAINT.findall(output) for groups in PATH.findall(line)):
        path = posixpath.normpath(posixpath.join(NODE_DATA.current_src, word))
        for place, folder in ((NODE_DATA.current_src, data.src), (NODE_DATA.current_output, data.output)):
            within = path.removeprefix(f"{place}/")
            is_lacking = within != path and not os.path.lexists(folder(run) / within)
            if is_lacking and os.path.lexists(folder(before.id) / within):
                return f"{word} is in the run of launch {before.job['launch']}, and this is a new run."
    return None


def _would_overwrite_results(data: DataDir, launch: Launch) -> bool:
    """Whether the last launch that has trained in this run has results that its folder has not fetched.

    A job that goes on after a failure or a stop has none yet.
    """
    before = _earlier_launches(data, launch)
    trained = [index for index, job in enumerate(before) if job["attempt"]]
    if not trained or data.launch(launch["name"], launch["id"]).prepared.exists():
        return False
    last, *since = before[trained[-1] :]
    receipts = (
        item for job in (last, *since) for item in data.receipts_for(run_of(job), job["launch"]).items()
    )
    is_fetched = any(last.get("folder") in (None, folder) and not its["left"] for folder, its in receipts)
    return not is_fetched and (last["state"] == "succeeded" or last["identity"] != launch["identity"])


def _check_checkpoint_folder(data: DataDir, launch: Launch) -> None:
    """One that lies outside the run's own folders may hold another run's weights."""
    if not launch["checkpoint_dir"] or launch.get("resume", "always") == "always":
        return
    place = Path(launch["checkpoint_dir"])
    is_own = any(place.is_relative_to(each) for each in (NODE_DATA.current_src, NODE_DATA.current_output))
    has_begun = data.launch(launch["name"], launch["id"]).prepared.exists() or any(
        job["attempt"] for job in _earlier_launches(data, launch)
    )
    if not (is_own or has_begun) and (place.is_file() or any(walk(place))):
        raise WiretrainError(
            f"job_checkpoint_dir, {place}, holds files that are not this run's. Choose a folder in /job/src "
            "or /job/output, which each run has for itself, or set job_resume=always to go on from them"
        )


def _earlier_launches(data: DataDir, launch: Launch) -> list[JobRecord]:
    records = holdings.launches(data, launch["name"])
    return [job for job in records if run_of(job) == run_of(launch) and job["launch"] != launch["id"]]
