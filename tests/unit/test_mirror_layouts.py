"""The snapshot rules, on the folders that other people's scripts leave behind."""

import shutil

import pytest

from wiretrain_node.checkpoints.coordinator import PATIENCE_LOOKS
from wiretrain_node.checkpoints.layouts import unit_of

from .mirrors import Trainers, archive, safetensors


def save_as_trainer(trainers, step, *, up_to=None):
    files = {
        "config.json": b"{}",
        "model.safetensors": safetensors(str(step)),
        "training_args.bin": archive("arguments"),
        "optimizer.pt": archive(str(step)),
        "rng_state_0.pth": archive("a"),
        "trainer_state.json": b"{}",
    }
    for name, content in list(files.items())[:up_to]:
        trainers.write("a", f"checkpoint-{step}/{name}", content)
    trainers.write("b", f"checkpoint-{step}/rng_state_1.pth", archive("b"))


def folders(files):
    return {name.partition("/")[0] for name in files}


@pytest.mark.parametrize("doubtful", [b"", b"PK\x03\x04 and no more"], ids=["empty", "cut off"])
@pytest.mark.parametrize("name", ["val.bin", "other.pt", "data/val.npz"])
@pytest.mark.parametrize("looks", [0, 2])
def test_a_doubtful_file_costs_no_other(trainers, name, doubtful, looks):
    trainers.write("a", name, doubtful)
    trainers.write("a", "ckpt.pt", archive("1"))
    trainers.snapshot(looks)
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
            trainers.snapshot(looks=1)

    beat(5)
    trainers.restart("abc")
    assert not trainers.resumes
    trainers.write("a", "ckpt.pt", archive("1"))
    beat(2)
    trainers.lose("a")
    assert trainers.restart("bc")["ckpt.pt"] == archive("1")
    assert trainers.resumes


def test_a_checkpoint_of_any_name_still_counts_after_a_slow_save_is_cut_short(trainers):
    content = archive("weights" * 5000)
    trainers.write("a", "run.out1", content)
    trainers.snapshot()
    for size in range(2_000_000, 2_000_005):
        trainers.write("a", "run.out1", content[:size])
        trainers.snapshot(looks=1)
    assert trainers.restart("abc") == {"run.out1": content}
    assert trainers.resumes


@pytest.mark.parametrize("copied", [True, False])
def test_a_folder_that_rank_0_deletes_goes_with_what_others_wrote_in_it(trainers, copied):
    save_as_trainer(trainers, 10)
    trainers.snapshot(2 * copied)
    save_as_trainer(trainers, 20)
    shutil.rmtree(trainers.root / "a/folder/checkpoint-10")
    trainers.snapshot(PATIENCE_LOOKS + 3)
    assert folders(trainers.restart("abc")) == {"checkpoint-20"}


@pytest.mark.parametrize("up_to", range(6))
@pytest.mark.parametrize("earlier", [set(), {"checkpoint-10"}], ids=["first", "second"])
def test_a_trainer_that_dies_between_two_files_resumes_from_the_save_before(trainers, earlier, up_to):
    if earlier:
        save_as_trainer(trainers, 10)
        trainers.snapshot()
    save_as_trainer(trainers, 20, up_to=up_to)
    trainers.snapshot()
    assert folders(trainers.restart("abc")) == earlier


def test_a_trainers_newest_save_outlives_a_host_that_only_had_its_random_state(trainers):
    save_as_trainer(trainers, 10)
    trainers.snapshot()
    save_as_trainer(trainers, 20)
    assert folders(trainers.restart("ac")) == {"checkpoint-10", "checkpoint-20"}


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
        "best_model.pt": archive("2"),
    }


def test_a_script_that_changes_its_habit_is_believed_after_a_while(trainers):
    for name in ("model.pt", "optimizer.pt"):
        trainers.write("a", f"step-1/{name}", archive("1"))
    trainers.snapshot()
    trainers.write("a", "step-2/model.pt", archive("2"))
    trainers.snapshot()
    assert trainers.said[-1] == "not copying step-2 yet: it lacks optimizer.pt, which the save before had"
    trainers.snapshot(PATIENCE_LOOKS)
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


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("bert-epoch3/checkpoint-200/model.pt", "bert-epoch3/checkpoint-200"),
        ("checkpoint-20/global_step20/model.pt", "checkpoint-20"),
        ("42/epoch3/step_5/state/0/model.pt", "42/epoch3/step_5"),
        ("run-epoch3/500/model.pt", "run-epoch3/500"),
        ("gpt-step=7-loss=2.1/model.pt", "gpt-step=7-loss=2.1"),
    ],
)
def test_the_steps_folder_is_told_from_others_with_numbers(name, folder):
    assert unit_of(name) == ("step folder", folder)


def test_a_step_folder_in_which_nothing_was_finished_is_set_aside(trainers):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.write("a", "step-2/model.pt.tmp", b"half")
    (trainers.root / "a/folder/step-3").mkdir()

    trainers.restart("abc")

    assert [path.name for path in (trainers.root / "a/folder").iterdir()] == ["step-1"]


def test_a_last_save_that_cannot_be_copied_is_a_warning(trainers):
    trainers.write("a", "ckpt.pt", archive("last"))
    shutil.rmtree(trainers.root / "b/store")

    trainers.finish()

    assert "the last save may be only on the host that wrote it" in trainers.said[-1]["warning"]
