"""Gives a job its folders at /job/src and /job/output."""

from __future__ import annotations

import shutil

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import sync_folder
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.transfers import MANIFEST

from .account import Account


def activate(data: DataDir, job: str, account: Account) -> None:
    """Each step can be repeated after a crash. src is moved, not linked, so that getcwd() says /job/src."""
    previous = data.current_job()
    if previous != job:
        if previous is not None and data.current_src.exists():
            data.parked_src(previous).parent.mkdir(parents=True, exist_ok=True)
            data.current_src.rename(data.parked_src(previous))
        data.current_output.unlink(missing_ok=True)
        data.current_output.symlink_to(data.output(job).relative_to(data.root))
    if data.parked_src(job).exists():
        data.parked_src(job).rename(data.current_src)
    for folder in (data.current_src, data.output(job), data.snapshots(job), data.packages(job), data.home):
        account.own(folder)


def own_torch(data: DataDir, job: str) -> str | None:
    """uv does not see the image's packages, and brings another torch for any package that needs one."""
    found = data.packages(job).glob("lib/*/site-packages/torch-*.dist-info")
    return next((path.stem.removeprefix("torch-") for path in found), None)


def begin_sync(data: DataDir, job: str, code: str) -> None:
    """If the sync is interrupted, the next one must know whose files it may find."""
    data.unfinished_syncs(job).mkdir(exist_ok=True)
    MANIFEST.at(data.unfinished_syncs(job) / code).write(data.manifest(code).require())


def end_sync(data: DataDir, job: str, code: str) -> None:
    (data.unfinished_syncs(job) / code).replace(data.synced(job).path)
    sync_folder(data.synced(job).path.parent)
    shutil.rmtree(data.unfinished_syncs(job))
