"""What the workers' steps say of a save, among real replicas. A restart stands for a crash."""

import os
import pickle
import threading

import pytest
import torch

from wiretrain_node.checkpoints.coordinator import PATIENCE_SECONDS
from wiretrain_node.checkpoints.journal import MOST_CUTS
from wiretrain_node.checkpoints.watcher import EXIT_SECONDS, OPEN_WEIGHTS_SECONDS, UNEVEN_SECONDS
from wiretrain_node.patches import saves

from .mirrors import Trainers, archive, folders, save_as_trainer

copied = pytest.mark.parametrize("seconds", [0, 1], ids=["not yet copied", "copied"])


@pytest.fixture(autouse=True)
def first_step(trainers):
    trainers.step()


def save_shards(trainers, folder, text, hosts="abc"):
    for host in hosts:
        trainers.write(host, f"{folder}/{host}.dat", text.encode())


@copied
@pytest.mark.parametrize("unfinished", [{"g": pickle.dumps(2)[:-2]}, {"g": b"2"}, {"g": b"2", "d": b"2"}])
def test_nothing_counts_that_no_step_has_followed(trainers, seconds, unfinished):
    trainers.save({"g": b"1", "d": b"1"})
    trainers.step()
    trainers.snapshot(seconds)
    trainers.save(unfinished)
    trainers.snapshot(seconds * 2 * UNEVEN_SECONDS)

    assert trainers.restart("abc") == {"g": b"1", "d": b"1"}
    assert trainers.resumes


@pytest.mark.parametrize("up_to", range(6))
@pytest.mark.parametrize("earlier", [set(), {"checkpoint-10"}], ids=["first", "second"])
def test_a_trainer_that_dies_between_two_files_resumes_from_the_save_before(trainers, earlier, up_to):
    if earlier:
        save_as_trainer(trainers, 10)
        trainers.step()
    save_as_trainer(trainers, 20, up_to=up_to)
    trainers.snapshot()
    assert folders(trainers.restart("abc")) == earlier


def test_a_host_that_is_ahead_waits_for_the_step_of_the_others(trainers):
    for step in (2, 3):
        trainers.write("a", "a.dat", b"%d" % step)
        trainers.step_of("a", step)
    for host in "bc":
        trainers.write(host, f"{host}.dat", b"2")
        trainers.step_of(host, 2)
    trainers.snapshot()
    trainers.lose("a")

    assert trainers.restart("bc") == dict.fromkeys(["a.dat", "b.dat", "c.dat"], b"2")


def test_hosts_that_count_differently_are_still_copied(trainers):
    trainers.write("a", "model.pt", archive("1"))
    trainers.step_of("a", 1000)
    trainers.snapshot(UNEVEN_SECONDS + 2)
    trainers.lose("a")

    assert trainers.restart("bc") == {"model.pt": archive("1")}


@copied
def test_each_host_gets_its_own_version_back_and_a_new_host_rank_0s(trainers, seconds):
    for host in "abc":
        trainers.write(host, "loader.pkl", host.encode())
    trainers.step()
    trainers.snapshot(seconds)
    trainers.restart("abc", are_alike=False)
    trainers.lose("b")

    trainers.restart("dbc", are_alike=False)

    assert [trainers.files(host)["loader.pkl"] for host in "dbc"] == [b"a", b"b", b"c"]
    trainers.step()
    trainers.write("d", "loader.pkl", b"later")
    trainers.step()
    assert trainers.restart("dbc") == {"loader.pkl": b"later"}


def test_no_name_keeps_a_file_out_of_a_save(trainers):
    files = dict.fromkeys(
        ["5/labels.csv", "5/sampler.jsonl", "5/dialog_vocab.txt", "5/w.out", "5/x.tmp"], b"1"
    )
    trainers.save({"5/model": b"1"})
    trainers.save(files, host="b")
    trainers.step()
    trainers.snapshot(1)
    trainers.lose("b")

    assert trainers.restart("ac") == files | {"5/model": b"1"}


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "spiece.model",
        "samples.csv",
        "samples/step-5.png",
        "samples_5.json",
        "run_args.json",
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_tokenizer_or_a_table_is_no_checkpoint(tmp_path, name, steps):
    trainers = Trainers(tmp_path / "new")
    with trainers.running:
        trainers.restart("abc")
        trainers.step(steps)
        trainers.write("a", name, b"{}")
        trainers.step(steps)

        assert trainers.restart("abc") == {name: b"{}"}
    assert not trainers.resumes


@pytest.mark.parametrize("name", ["eval_results.json", "generated_100.txt", "losses.npy"])
def test_nor_are_the_results_of_an_evaluation(trainers, name):
    trainers.write("a", name, b"{}")
    trainers.step()

    assert trainers.restart("abc") == {name: b"{}"}
    assert not trainers.resumes


def test_a_script_without_steps_may_resume_from_json(tmp_path):
    trainers = Trainers(tmp_path / "new")
    with trainers.running:
        trainers.restart("ab")
        trainers.write("a", "count.json", b"1")
        trainers.finish()
        trainers.restart("ab")

    assert trainers.resumes == "count.json"


@pytest.mark.parametrize("seconds", [0, 3])
def test_nor_is_anything_from_before_the_first_step_unless_the_job_has_resumed(trainers, seconds):
    trainers.restart("abc")
    trainers.write("a", "words.bin", b"words")
    trainers.snapshot(seconds)
    trainers.step(2)
    trainers.restart("abc")
    assert not trainers.resumes

    for steps_before in (1, 0):
        trainers.step(steps_before)
        trainers.write("a", "ckpt.pt", archive(str(steps_before)))
        trainers.step()
        assert trainers.restart("abc")["ckpt.pt"] == archive(str(steps_before))
        assert trainers.resumes == "ckpt.pt"


@pytest.mark.parametrize("every", [1, 4, 30])
def test_what_rank_0_prunes_goes_from_every_host_while_the_job_runs(trainers, every):
    for step in range(1, 31):
        save_shards(trainers, f"step-{step}", str(step))
        if step > 2:
            trainers.move("a", f"step-{step - 2}")
        trainers.step()
        trainers.snapshot(step % every == 0 or step == 30)

    for host in "abc":
        assert {path.name for path in trainers.path(host).iterdir()} == {"step-29", "step-30"}
        assert len(trainers.files(host, "store/blobs")) <= 4
    assert len(trainers.restart("abc")) == 6


@copied
@pytest.mark.parametrize("is_looked_at", [True, False], ids=["each step", "later"])
@pytest.mark.parametrize("names", [("tmp-step-{}", "step-{}"), ("tmp", "latest")], ids=["numbered", "fixed"])
def test_a_folder_that_rank_0_alone_renames_takes_all_shards_along(trainers, names, is_looked_at, seconds):
    for step in "12":
        source, target = (name.format(step) for name in names)
        trainers.steps += 3 * (not is_looked_at)
        save_shards(trainers, source, step)
        if trainers.path("a", target).exists():
            trainers.move("a", target)
        trainers.move("a", source, target)
        trainers.steps += 3 * (not is_looked_at)
        trainers.step()
        trainers.snapshot(seconds)

    files = trainers.restart("abc")

    assert folders(files) == {names[1].format(step) for step in "12"}
    assert [files[f"{target}/{host}.dat"] for host in "abc"] == [b"2"] * 3
    assert trainers.resumes == target


@pytest.mark.parametrize(("name", "purpose"), [("step-1/b.dat", "read"), ("", "list")])
def test_what_a_host_has_looked_at_goes_too_if_no_snapshot_ever_had_that_name(trainers, name, purpose):
    for step in "12":
        save_shards(trainers, "tmp", step)
        trainers.move("a", "tmp", f"step-{step}")
        trainers.need("b", name, purpose)
        trainers.step()
    assert trainers.path("b", "step-1").exists()
    trainers.move("a", "step-1")
    trainers.step()

    trainers.snapshot()

    assert not trainers.path("b", "step-1").exists()


@pytest.mark.parametrize("target", [None, "previous"])
def test_a_folder_that_is_made_anew_keeps_what_is_then_written_in_it(trainers, target):
    save_shards(trainers, "latest", "1")
    trainers.step()
    trainers.steps += 3
    trainers.move("a", "latest", target)
    save_shards(trainers, "latest", "2")
    trainers.step()

    expected = {
        f"{f}/{host}.dat": text for f, text in (("latest", b"2"), (target, b"1")) for host in "abc" if f
    }
    assert trainers.restart("abc") == expected


@pytest.mark.parametrize("left", ["ab", "a"])
@pytest.mark.parametrize("earlier", [set(), {"step-1"}], ids=["first", "second"])
def test_a_save_of_which_a_lost_host_may_have_had_a_part_is_left_out(trainers, earlier, left):
    if earlier:
        save_shards(trainers, "step-1", "1")
        trainers.step()
        trainers.snapshot(1)
    save_shards(trainers, "step-2", "2")
    trainers.step()

    assert folders(trainers.restart(left)) == earlier


@pytest.mark.parametrize("is_open", [True, False], ids=["an open file", "a thread"])
def test_a_save_in_the_background_counts_once_it_is_over(trainers, is_open):
    trainers.save({"g.dat": b"1", "d.dat": b"1"})
    trainers.step()
    trainers.write("a", "g.dat", b"2")
    with trainers.path("a", "g.dat").open("r+b" if is_open else "rb"):
        for _ in range(3):
            trainers.step(writing="" if is_open else "a")
            trainers.snapshot(1)
    assert (
        trainers.mirrors["c"].replica.snapshot["files"]["g.dat"]["stamp"][1]
        < trainers.path("a", "g.dat").stat().st_mtime_ns
    )

    trainers.write("a", "d.dat", b"2")
    for _ in range(2):
        trainers.step()
        trainers.snapshot(1)
    trainers.lose("a")
    assert trainers.restart("bc") == {"g.dat": b"2", "d.dat": b"2"}


@pytest.mark.parametrize("indexes", [{"a": ".metadata"}, {"a": "__0.metadata", "b": "__1.metadata"}])
def test_shards_count_once_their_index_is_there(trainers, indexes):
    for rank, host in enumerate("ab"):
        trainers.write(host, f"5/__{rank}_0.distcp", archive("1"))
    trainers.step()
    trainers.snapshot(PATIENCE_SECONDS + 2)
    assert trainers.said == ["not copying the last save yet: 5/.metadata has not been written"]

    for host, name in indexes.items():
        trainers.write(host, f"5/{name}", pickle.dumps(1))
    trainers.step()
    assert len(trainers.restart("abc")) == 2 + len(indexes)


@pytest.mark.parametrize("name", ["train.log", "metrics.csv", "history"])
def test_a_log_holds_up_no_save_and_is_never_set_back(trainers, name):
    trainers.write("a", name, b"1")
    with trainers.path("a", name).open("ab", buffering=0) as log:
        for _ in range(15):
            log.write(b"1")
            trainers.step()
            trainers.snapshot(1)
        trainers.write("a", "ckpt.pt", archive("1"))
        trainers.step(2)
        trainers.snapshot(1)
        log.write(b"2")

    assert trainers.restart("abc", are_alike=False) == {"ckpt.pt": archive("1"), name: b"1" * 16 + b"2"}
    assert trainers.files("b")[name] == b"1" * 16


def test_a_file_that_changes_at_each_step_neither_fills_the_journal_nor_costs_a_save(trainers):
    trainers.write("a", "ckpt.pt", archive("1"))
    watcher = trainers.mirrors["a"].replica.watcher
    for step in range(2, MOST_CUTS + 20):
        trainers.write("a", "progress.txt", b"%d" % step)
        watcher.at_step(
            {"worker": os.getpid(), "step": step, "next": step + 1, "is_writing": False, "is_last": False}
        )
    trainers.steps = step
    trainers.step()

    assert len(trainers.mirrors["a"].replica.journal.cuts()) == MOST_CUTS
    assert trainers.restart("abc") == {"ckpt.pt": archive("1"), "progress.txt": b"%d" % step}


def test_a_large_file_that_is_overwritten_before_its_copy_is_never_taken(trainers):
    trainers.write("a", "weights", b"1")
    trainers.step()
    trainers.snapshot(1)
    trainers.write("a", "weights", b"2" * (2 << 20))
    for host in "abc":
        request = {"worker": os.getpid(), "step": 3, "next": 4, "is_writing": False, "is_last": False}
        trainers.mirrors[host].replica.watcher.at_step(request)
    trainers.write("a", "weights", b"3" * (2 << 20))
    trainers.snapshot(1)

    assert "weights on a has changed before it could be copied" in trainers.said[-1]
    assert trainers.restart("abc") == {"weights": b"1"}


@pytest.mark.parametrize(
    ("ending", "hosts", "is_whole"),
    [
        ("on a stop", "abc", True),
        ("on a stop", "ab", False),
        ("on torchrun's signal", "abc", True),
        ("long before", "abc", True),
        ("just before", "abc", False),
    ],
)
def test_a_last_save_counts_if_all_workers_have_ended_well(trainers, ending, hosts, is_whole):
    trainers.write("a", "state", b"last")
    for watcher in (trainers.mirrors[host].replica.watcher for host in hosts):
        if ending == "on a stop":
            watcher.stop()
        watcher.left({"worker": os.getpid(), "is_told": ending == "on torchrun's signal", "interrupted": []})
    trainers.snapshot(EXIT_SECONDS + 1 if ending == "long before" else 1)

    assert trainers.restart("abc") == ({"state": b"last"} if is_whole else {})


@pytest.mark.parametrize(("interrupted", "kept"), [("g.pt", "1"), ("status.json", "2"), ("renamed.tmp", "2")])
def test_a_save_that_a_handler_of_sigterm_has_cut_short_does_not_count(trainers, interrupted, kept):
    trainers.save({"g.pt": archive("1"), "status.json": b"{}"})
    trainers.step()
    trainers.save({"g.pt": archive("2"), "status.json": b"{}"})
    for host, mirror in trainers.mirrors.items():
        mirror.replica.watcher.stop()
        mirror.replica.watcher.left(
            {"worker": os.getpid(), "is_told": True, "interrupted": [interrupted] * (host == "a")}
        )

    assert trainers.restart("abc")["g.pt"] == archive(kept)


def test_a_stream_that_is_named_like_weights_holds_saves_up_only_at_first(trainers):
    trainers.write("a", "activations.h5", b"1")
    with trainers.path("a", "activations.h5").open("ab"):
        trainers.write("a", "ckpt.pt", archive("1"))
        for _ in range(OPEN_WEIGHTS_SECONDS + 5):
            trainers.step()
            trainers.snapshot(1)
    trainers.lose("a")

    assert trainers.restart("bc")["ckpt.pt"] == archive("1")
    assert trainers.resumes == "ckpt.pt"


def test_so_does_a_thread_that_never_ends(monkeypatch):
    worker, has_written, asked, over = saves.Worker(), threading.Event(), [], threading.Lock()
    monkeypatch.setattr(saves, "ask", lambda _, **request: asked.append(request["is_writing"]))
    monkeypatch.setattr(worker, "_leave_at_exit", lambda: None)

    def monitor():
        worker.note_write("status.json")
        has_written.set()
        over.acquire()

    with over:
        threading.Thread(target=monitor).start()
        has_written.wait()
        worker.after_step(torch)
        monkeypatch.setattr(saves, "LONGEST_WRITE_SECONDS", 0)
        worker.after_step(torch)

    assert asked == [True, False]


def test_a_file_of_the_helper_is_whole_by_itself(trainers):
    content = archive("1")[:-2] + b"\x40\x00" + b"0" * 64
    trainers.save({"step-00000005.pt": content, "step-00000006.pt": archive("the script's own")})

    assert trainers.restart("ab") == {"step-00000005.pt": content}
