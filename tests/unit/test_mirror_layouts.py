"""The rule for scripts that step no torch optimizer, on the folders that they leave behind."""

import shutil

import pytest

from wiretrain_node.checkpoints.coordinator import PATIENCE_SECONDS

from .mirrors import Trainers, archive, folders, save_as_trainer


@pytest.mark.parametrize("doubtful", [b"", b"PK\x03\x04 and no more"], ids=["empty", "cut off"])
@pytest.mark.parametrize("name", ["val.bin", "other.pt", "data/val.npz"])
@pytest.mark.parametrize("steps", [False, True])
def test_a_doubtful_file_costs_no_other(trainers, name, doubtful, steps):
    trainers.step(steps)
    trainers.write("a", name, doubtful)
    trainers.write("a", "ckpt.pt", archive("1"))
    trainers.step() if steps else trainers.snapshot(PATIENCE_SECONDS + 3)
    for _ in range(4):
        assert trainers.restart("abc")["ckpt.pt"] == archive("1")
        assert trainers.resumes


def test_placeholders_and_settings_are_copied_but_are_no_checkpoint(trainers):
    files = {".gitkeep": b"", "val.bin": b"", "README.md": b"text", "hparams.yaml": b"lr: 1"}
    for name, content in files.items():
        trainers.write("a", name, content)
    assert trainers.restart("abc") == files
    assert not trainers.resumes


def test_a_file_that_never_rests_is_no_checkpoint_and_holds_none_up(trainers):
    def beat(times):
        for beat in range(times):
            trainers.write("a", "status.json", b"%d" % beat)
            trainers.snapshot(seconds=1)

    beat(5)
    trainers.restart("abc")
    assert not trainers.resumes
    trainers.write("a", "ckpt.pt", archive("1"))
    beat(5)
    trainers.lose("a")
    assert trainers.restart("bc")["ckpt.pt"] == archive("1")
    assert trainers.resumes


def test_a_checkpoint_of_any_name_still_counts_after_a_slow_save_is_cut_short(trainers):
    content = archive("weights" * 5000)
    trainers.write("a", "run.out1", content)
    trainers.snapshot()
    for size in range(2_000_000, 2_000_005):
        trainers.write("a", "run.out1", content[:size])
        trainers.snapshot(seconds=1)
    assert trainers.restart("abc") == {"run.out1": content}
    assert trainers.resumes


@pytest.mark.parametrize("up_to", range(6))
def test_a_save_that_lacks_what_the_last_one_had_is_left_out(trainers, up_to):
    save_as_trainer(trainers, 10)
    trainers.snapshot()
    save_as_trainer(trainers, 20, up_to=up_to)
    trainers.snapshot()
    assert folders(trainers.restart("abc")) == {"checkpoint-10"}


def test_a_deleted_checkpoint_stays_until_a_whole_one_has_taken_its_place(trainers):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.write("a", "latest", b"step-1")
    trainers.write("a", "best.pt", archive("1"))
    trainers.snapshot()
    shutil.rmtree(trainers.root / "a/folder/step-1")
    trainers.write("a", "step-2/model.pt", archive("2")[:-5])
    trainers.write("a", "latest", b"step-2")
    trainers.snapshot()
    assert trainers.restart("abc") == {
        "step-1/model.pt": archive("1"),
        "latest": b"step-1",
        "best.pt": archive("1"),
    }


def test_a_model_is_never_paired_with_an_older_optimizer(trainers):
    for name in ("model.pt", "optimizer.pt", "best_model.pt"):
        trainers.write("a", name, archive("1"))
    trainers.snapshot()
    for name in ("model.pt", "best_model.pt"):
        trainers.write("a", name, archive("2"))
    trainers.snapshot()
    assert trainers.restart("abc") == {
        "model.pt": archive("1"),
        "optimizer.pt": archive("1"),
        "best_model.pt": archive("1"),
    }


def test_a_script_that_changes_its_habit_is_believed_after_a_while(trainers):
    for name in ("model.pt", "optimizer.pt"):
        trainers.write("a", f"step-1/{name}", archive("1"))
    trainers.snapshot()
    trainers.write("a", "step-2/model.pt", archive("2"))
    trainers.snapshot()
    assert (
        trainers.said[-1] == "not copying the last save yet: it lacks optimizer.pt, which the save before had"
    )
    trainers.snapshot(PATIENCE_SECONDS)
    trainers.write("a", "step-3/model.pt", archive("3"))
    trainers.snapshot()
    trainers.lose("a")
    assert folders(trainers.restart("bc")) == {"step-1", "step-2", "step-3"}


def test_the_last_save_is_copied_with_no_wait(trainers):
    trainers.write("a", "ckpt.pt", archive("last"))
    trainers.finish()
    trainers.lose("a")
    assert trainers.restart("bc") == {"ckpt.pt": archive("last")}


def test_the_checkpoint_may_be_one_file(tmp_path):
    trainers = Trainers(tmp_path, "folder/snapshot.pt")
    with trainers.running:
        trainers.restart("ab")
        trainers.write("a", "snapshot.pt", archive("1"))
        trainers.snapshot()
        trainers.write("a", "snapshot.pt", archive("2")[:-5])
        assert trainers.restart("ab") == {"snapshot.pt": archive("1")}
        trainers.lose("a")
        assert trainers.restart("cb") == {"snapshot.pt": archive("1")}
        assert trainers.resumes


def test_what_is_set_aside_stays_until_a_newer_checkpoint_is_on_every_node(trainers):
    def sets_aside():
        return len(list((trainers.root / "a/store/set-aside").iterdir()))

    for _ in range(4):
        trainers.write("a", "ckpt.pt", archive("1")[:-5])
        trainers.restart("ab")
    assert sets_aside() == 4
    trainers.write("a", "ckpt.pt", archive("2"))
    trainers.restart("ab")
    assert sets_aside() == 2


def test_a_step_folder_in_which_nothing_was_finished_is_set_aside(trainers):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.snapshot()
    trainers.write("a", "step-2/model.pt.tmp", b"half")
    (trainers.root / "a/folder/step-3").mkdir()

    trainers.restart("abc")

    assert [path.name for path in (trainers.root / "a/folder").iterdir()] == ["step-1"]


def test_a_last_save_that_cannot_be_copied_is_a_warning(trainers):
    trainers.write("a", "ckpt.pt", archive("last"))
    shutil.rmtree(trainers.root / "b/store")

    trainers.finish()

    assert "the last save may be only on the host that wrote it" in trainers.said[-1]["warning"]
