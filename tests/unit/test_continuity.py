"""A checkpoint on its way between launches: to other hosts, to the controller, and back."""

import io
import os
import shutil
import time
from functools import partial

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import artifacts, launches
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import launch, resuming
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import checkpoint, seed, source
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer.download import Earlier
from wiretrain_node.checkpoints import handover
from wiretrain_node.checkpoints.disk import RealDisk
from wiretrain_node.checkpoints.intake import fetch_newest, read_seed, take_in

from . import factories
from .mirrors import Trainers, archive

ORIGIN = launch.Origin(code="code", started_by="ada", folder="here:/", commit=None, token="token")
FOLDER = "/job/src/out"


def data_of(trainers, host):
    """The mirror's store, in the place where a host has it."""
    data = DataDir(trainers.root / f"data-{host}")
    if not data.snapshots("job").exists():
        data.snapshots("job").parent.mkdir(parents=True)
        data.snapshots("job").symlink_to(trainers.root / host / "store")
    return data


def give(trainers, host, read):
    store, folder = trainers.root / host / "store", trainers.root / host / "folder"
    store.mkdir(parents=True, exist_ok=True)
    disk = RealDisk(store, folder)
    take_in(read(disk), disk, str(folder))


def fetch(trainers, results, *, started_at=0, host="b", meanwhile=lambda: None, is_result=False):
    data = data_of(trainers, host)

    def transfer(download):
        meanwhile()
        for pieces in download.packs():
            stream = io.BytesIO()
            stale = artifacts.pack(data, "job", download.wanted, pieces, stream)
            download.unpack(pieces, stale, io.BytesIO(stream.getvalue()))

    earlier = Earlier.of(results, factories.job(started_at=started_at))
    checkpoint.fetch(
        results, artifacts.listing(data, "job")["checkpoint"], earlier, transfer, is_result=is_result
    )
    return {
        str(path.relative_to(results)): path.read_bytes() for path in results.rglob("[!.]*") if path.is_file()
    }


def test_a_checkpoint_from_other_members_beats_what_a_host_has_from_before(trainers, monkeypatch):
    trainers.restart("c")
    trainers.write("c", "ckpt.pt", archive("old, and never copied"))
    trainers.restart("ab")
    trainers.write("a", "ckpt.pt", archive("new"))
    trainers.snapshot()

    monkeypatch.setattr(handover, "NODE_DATA", data_of(trainers, "b"))
    trainers._routes["b"] = handover.store("job")
    give(trainers, "d", partial(fetch_newest, "b"))

    assert trainers.restart("cd") == {"ckpt.pt": archive("new")}


def test_a_damaged_copy_is_replaced_from_a_peer(trainers):
    trainers.write("a", "ckpt.pt", archive("1"))
    trainers.snapshot()
    (blob,) = (trainers.root / "b/store/blobs").iterdir()
    blob.write_bytes(archive("2"))
    (trainers.root / "c/store/state.json").write_text("")

    assert trainers.restart("abc") == {"ckpt.pt": archive("1")}


@pytest.mark.parametrize("own", [None, "own"])
def test_a_seed_arrives_in_pieces_and_counts_only_where_there_is_no_checkpoint(trainers, monkeypatch, own):
    monkeypatch.setattr(bundles, "PACK_BYTES", 50)
    trainers.write("controller", "ckpt.pt", archive("seed"))
    trainers.write("controller", "metrics.csv", b"1")
    trainers.write("a", "tokenizer.json", b"{}")
    if own:
        trainers.write("b", "ckpt.pt", archive(own))
    data, offset = DataDir(trainers.root / "data"), 0
    for blocks in seed.packs({"path": str(trainers.root / "controller/folder"), "checkpoint_dir": FOLDER}):
        pack = b"".join(blocks)
        for _ in range(2):  # Ansible may repeat a call whose answer was lost.
            launches.store_seed(data, "job", io.BytesIO(pack), offset=offset)
        offset += len(pack)

    give(trainers, "a", partial(read_seed, io.BytesIO((data.seeds / "job").read_bytes())))

    expected = {"ckpt.pt": archive("own")} if own else {"ckpt.pt": archive("seed"), "metrics.csv": b"1"}
    assert trainers.restart("abc") == expected | {"tokenizer.json": b"{}"}
    assert ("job_resume_from is not used" in str(trainers.said)) == bool(own)


@pytest.mark.parametrize(
    ("given", "place", "name"),
    [
        ("best.pt", "/job/src/out", "best.pt"),
        ("best.pt", "/job/src/snapshot.pt", "./snapshot.pt"),
        ("", "/job/src/best.pt", "./best.pt"),
    ],
)
def test_one_file_seeds_a_folder_or_takes_the_place_of_the_one_file(tmp_path, given, place, name):
    (tmp_path / "best.pt").write_text("weights")

    assert seed.files(tmp_path / given, place) == {name: tmp_path / "best.pt"}
    with pytest.raises(WiretrainError, match="does not exist"):
        seed.files(tmp_path / "typo", place)


def test_the_fetched_checkpoint_is_always_one_whole_state_and_another_launchs_is_kept(trainers, tmp_path):
    def save(step):
        shutil.rmtree(trainers.root / f"a/folder/step-{step - 1}", ignore_errors=True)
        trainers.write("a", f"step-{step}/model.pt", archive(str(step)))
        trainers.snapshot()

    fetched = partial(fetch, trainers, tmp_path / "results")
    save(1)
    first = fetched(started_at=0)
    assert first == {"checkpoint/step-1/model.pt": archive("1")}
    save(2)
    assert fetched(started_at=0, meanwhile=lambda: [save(3), save(4)]) == first
    assert fetched(started_at=0) == {"checkpoint/step-4/model.pt": archive("4")}
    save(5)
    assert fetched(started_at=time.time() + 1000) == {
        "checkpoint/step-5/model.pt": archive("5"),
        "earlier/before-0001-abcdef/checkpoint/step-4/model.pt": archive("4"),
    }


def test_a_link_travels_through_a_fetch_and_back_but_none_that_leads_out(trainers, tmp_path):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.path("a", "latest").symlink_to("step-1")
    trainers.path("a", "step-1/last.pt").symlink_to(trainers.path("a", "step-1/model.pt"))
    trainers.path("a", "outside").symlink_to("../../secret")
    trainers.snapshot()

    fetch(trainers, tmp_path / "results", host="a")
    packs = seed.packs({"path": str(tmp_path / "results/checkpoint"), "checkpoint_dir": FOLDER})
    give(trainers, "d", partial(read_seed, io.BytesIO(b"".join(b for blocks in packs for b in blocks))))
    trainers.restart("de")

    links = {path.name: os.readlink(path) for path in trainers.path("e").rglob("*") if path.is_symlink()}
    assert links == {"latest": "step-1", "last.pt": "model.pt"}
    assert trainers.resumes == "step-1"


@pytest.mark.parametrize("below", ["out", "checkpoint"])
def test_a_seed_that_is_one_folder_too_high_is_refused(tmp_path, below):
    (tmp_path / below).mkdir()
    (tmp_path / below / "ckpt.pt").write_text("weights")
    (tmp_path / "node1/logs").mkdir(parents=True)

    with pytest.raises(WiretrainError, match=f"one folder too high.*{below} does"):
        seed.files(tmp_path, FOLDER)


def test_so_is_one_without_a_checkpoint(trainers):
    trainers.write("controller", "config.json", b"{}")
    (pack,) = seed.packs({"path": str(trainers.path("controller")), "checkpoint_dir": FOLDER})

    with pytest.raises(WiretrainError, match=r"holds no checkpoint, only config\.json"):
        give(trainers, "a", partial(read_seed, io.BytesIO(b"".join(pack))))


@pytest.mark.parametrize("is_recorded", [True, False], ids=["now", "0.4.0"])
@pytest.mark.parametrize("written", [0, 2**32])
def test_a_fetch_neither_deletes_the_users_files_nor_is_put_off_by_them(
    trainers, tmp_path, written, is_recorded
):
    results = tmp_path / "results"
    trainers.write("a", "ckpt.pt", archive("1"))
    trainers.snapshot()
    fetch(trainers, results)
    if not is_recorded:
        (results / checkpoint.CONTENTS_FILE).unlink()
    (results / "checkpoint/notes.txt").write_text("mine")
    os.utime(results / "checkpoint/notes.txt", (written, written))

    for text in "23":
        trainers.write("a", "ckpt.pt", archive(text))
        trainers.snapshot()
        assert fetch(trainers, results) == {
            "checkpoint/ckpt.pt": archive(text),
            "checkpoint/notes.txt": b"mine",
        }


def test_a_file_that_the_user_has_edited_is_kept_aside(trainers, tmp_path):
    trainers.write("a", "ckpt.pt", archive("1"))
    trainers.snapshot()
    fetch(trainers, tmp_path / "results")
    (tmp_path / "results/checkpoint/ckpt.pt").write_text("mine")

    assert sorted(fetch(trainers, tmp_path / "results").values()) == [archive("1"), b"mine"]


def test_the_result_of_islands_is_fetched_from_the_copy_on_another(tmp_path):
    trainers = Trainers(tmp_path)
    trainers.islands = {"a": {"c": "c", "b": "b"}, "b": {}}
    with trainers.running:
        trainers.restart("b")
        other, routes = trainers.mirrors["b"], trainers._routes["b"]
        trainers.restart("a")
        trainers._routes["b"] = routes
        trainers.cut_off("c")
        trainers.write("a", "model.pt", archive("the result"))
        trainers.finish()
    trainers.lose("a")
    data = data_of(trainers, "b")
    data.last("job").write(factories.job(number=1, state="succeeded", result="a", lives={}))

    listing = artifacts.listing(data, "job")

    assert checkpoint.rank(listing, "b")
    assert other.replica.snapshot["files"] == {}
    assert fetch(trainers, tmp_path / "results") == {"checkpoint/model.pt": archive("the result")}


def test_the_checkpoint_folder_is_never_sent_as_code_and_may_hold_none(tmp_path):
    for name in ("train.py", "out/ckpt.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    scan = partial(source.scan, tmp_path, include=[], leave_out=(), checkpoint_dir=FOLDER)

    assert (list(scan().files), scan().left_out) == (["train.py"], ["out/"])
    (tmp_path / "out/model.py").write_text("code")
    with pytest.raises(WiretrainError, match=r"it holds code: out/model\.py"):
        scan()
    (tmp_path / ".gitignore").write_text("out/")
    assert "train.py" in scan().files


def start(held, *, command=("train.py",), **given):
    """Hosts a and b launch. c is in the mesh and not in the inventory."""
    surveys = factories.provisioned(factories.fleet("abc"))
    del surveys["c"]
    surveys["a"]["elsewhere"] = {"c": held}
    fleet = factories.fleet("ab", job_checkpoint_dir="out", **given)
    new = launch.plan_launch(fleet, surveys, list(command), ORIGIN)
    return new, resuming.plan(new, fleet.settings, surveys)


def test_the_planner_takes_the_checkpoint_along_counts_on_and_says_what_has_changed():
    before, _ = start(None)
    saved = {"folder": FOLDER, "id": [7, 1, 3], "description": "ckpt.pt"}
    record = factories.job("c", launch=before["id"], identity=before["identity"], state="failed")
    held = [factories.holding(record, launch=before, checkpoint=saved)]

    new, plan = start(held, command=["train.py", "--lr=1"], job_resume_from="seed", job_resume="always")

    assert (new["number"], plan.source) == (8, {"host": "c", "address": "10.100.10.3"})
    assert "job_resume_from is not used" in plan.warnings[0]
    assert "although its command was `train.py`" in plan.notes[0]
    assert start(held)[1].warnings == []


def test_a_member_that_cannot_be_asked_is_named():
    _, plan = start(None, job_resume_from="seed")

    assert plan.source == {"host": "a", "address": None}
    assert plan.warnings[0].startswith("c: in the mesh, but could not be asked")


def test_a_host_that_is_behind_or_has_a_damaged_copy_costs_no_fetched_checkpoint(trainers, tmp_path):
    for hosts, text in (("abc", "early"), ("ab", "late")):
        trainers.restart(hosts)
        trainers.write("a", "ckpt.pt", archive(text))
        trainers.snapshot()
    for blob in (trainers.root / "a/store/blobs").iterdir():
        blob.write_bytes(bytes(blob.stat().st_size))
    fetched = partial(fetch, trainers, tmp_path / "results")

    assert fetched(host="a") == {}
    assert fetched(host="b") == fetched(host="c") == {"checkpoint/ckpt.pt": archive("late")}


def test_the_result_of_islands_takes_the_place_of_a_checkpoint_that_was_saved_later(trainers, tmp_path):
    trainers.write("a", "ckpt.pt", archive("the result"))
    trainers.snapshot()
    later = tmp_path / "results/checkpoint/ckpt.pt"
    later.parent.mkdir(parents=True)
    later.write_text("another island's")
    os.utime(later, (2**32, 2**32))

    assert fetch(trainers, tmp_path / "results", is_result=True) == {
        "checkpoint/ckpt.pt": archive("the result")
    }
