"""The supervisor's logs, working folders and names."""

import hashlib
import os
from types import SimpleNamespace

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import (
    DataDir,
    LaunchDir,
    StateDir,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches, logtail
from wiretrain_node.mesh import names
from wiretrain_node.workers import journal, workspace
from wiretrain_node.workers.streams import LONGEST_LINE, Streams
from wiretrain_node.workers.sync import Sync


@pytest.fixture
def send(tmp_path):
    """Sync a folder to the given files; None stands for a folder."""
    folder, blobs, manifests = tmp_path / "src", tmp_path / "blobs", [{}]
    folder.mkdir()
    blobs.mkdir()

    def send(files, *, interrupted=False):
        manifest = {}
        for name, text in files.items():
            digest = text and hashlib.sha256(text.encode()).hexdigest()
            if digest:
                (blobs / digest).write_text(text)
            manifest[name] = {"digest": digest, "link": None, "mode": 0o755}
        send.notes = Sync(folder, blobs, old=manifests[0], unfinished=manifests[1:]).to(manifest)
        manifests[:] = [*manifests, manifest] if interrupted else [manifest]
        return {
            str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()
        }

    send.folder = folder
    return send


def test_sync_removes_only_what_it_sent_and_the_job_left_alone(send):
    send({"lib": None, "lib/a": "1", "gone": "2", "edited": "3", "kept": "4", "both": "5"})
    for name in ("lib/cache", "edited", "kept", "both", "new"):
        (send.folder / name).write_text("job")
    assert send({"kept": "4", "both": "6", "new": "7"}) == {
        **dict.fromkeys(("lib/cache", "edited", "kept", "both.job-1", "new.job-1"), "job"),
        "both": "6",
        "new": "7",
    }


def test_sync_turns_files_into_folders_and_back_and_restores_what_was_deleted(send):
    send({"a": "1", "b": None, "b/c": "2", "d": "3"})
    (send.folder / "d").unlink()
    assert send({"a": None, "a/c": "1", "b": "2", "d": "3"}) == {"a/c": "1", "b": "2", "d": "3"}


def test_no_file_of_an_interrupted_sync_runs(send):
    first = {"train.py": "one", "lib.py": "one"}
    send(first)
    send({"train.py": "two", "lib.py": "two", "torch.py": "shadows a package"}, interrupted=True)
    assert (send(first), send.notes) == (first, [])


@pytest.mark.parametrize("left", ["", "print(", "print(\0\0\0\0\0"])
def test_a_file_that_is_cut_short_is_sent_again_and_an_edited_one_is_named(send, left):
    files = {"train.py": "print('go')", "config": "sent"}
    send(files)
    (send.folder / "train.py").write_text(left)
    (send.folder / "config").write_text("edited")

    assert send(files).items() >= {"train.py": "print('go')", "config": "edited"}.items()
    assert send.notes == [
        "Kept as the job has changed them, so they differ from job_src: config.",
        "Sent again, as they were cut short: train.py.",
    ]


def test_a_damaged_blob_counts_as_missing_and_is_never_put_in_place(tmp_path):
    data, digest = DataDir(tmp_path), hashlib.sha256(b"code").hexdigest()
    data.blobs.mkdir()
    (data.blobs / digest).write_text("co")

    assert launches.missing_blobs(data, [digest]) == [digest]
    with pytest.raises(WiretrainError, match="is damaged"):
        Sync(tmp_path, data.blobs, old={}).to({"train.py": {"digest": digest, "link": None, "mode": 0o644}})
    assert not (tmp_path / "train.py").exists()


def test_each_job_name_keeps_its_own_working_folder(tmp_path):
    data = DataDir(tmp_path)
    account = SimpleNamespace(own=lambda folder: folder.mkdir(parents=True, exist_ok=True))
    for job in ("one", "two"):
        workspace.activate(data, job, account)
        assert list(data.current_src.iterdir()) == []
        (data.current_src / "note").write_text(job)
        (data.current_output / "model").write_text(job)
    workspace.activate(data, "one", account)
    assert (data.current_src / "note").read_text() == "one"
    for job in ("one", "two"):
        assert (data.src(job) / "note").read_text() == (data.output(job) / "model").read_text() == job


def test_a_reader_skips_dropped_segments_and_misses_nothing_else(tmp_path):
    log = journal.Journal(LaunchDir(tmp_path), limit=8000, secrets=["first\nsecond", "no"])
    log.write("rank0", ["no first, no second", *map(str, range(1000))])
    lines, cursor = [], [0, 0]
    while (batch := logtail.read(LaunchDir(tmp_path), cursor))[0]:
        lines += [line.split(" ", 2)[2] for line in batch[0].splitlines()]
        cursor = batch[1]
    assert lines[0] == "no ********, no ********"
    assert lines[-100:] == list(map(str, range(900, 1000)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 8500


def test_the_oldest_launches_give_up_their_output(tmp_path):
    data = DataDir(tmp_path)
    for number in range(12):
        segment = data.logs("job") / f"{number:04d}" / "output-000001.log"
        segment.parent.mkdir(parents=True)
        segment.write_text("x" * 100)
        os.utime(segment, (number, number))
    journal.prune(data, limit=100)
    assert sorted(int(path.parent.name) for path in tmp_path.rglob("*.log")) == list(range(5, 12))


def test_streams_keep_a_bars_last_state_and_the_last_words(tmp_path):
    streams, lines = Streams(), []
    streams.open(tmp_path / "pipe", lines.extend, owner=(os.getuid(), os.getgid()))
    (tmp_path / "pipe").write_bytes(b"10%\r20%\r\nbad \xff\nno newline")
    streams.close()
    assert lines == ["10%", "20%", "bad \ufffd", "no newline"]


@pytest.mark.parametrize("before", range(LONGEST_LINE - 24, LONGEST_LINE + 24, 4))
def test_a_long_line_is_never_cut_inside_a_secret(tmp_path, before):
    log, lines = journal.Journal(LaunchDir(tmp_path), limit=1 << 30, secrets=["hunter2-hunter3"]), []
    streams = Streams(log.secrets)
    streams.open(tmp_path / "pipe", lambda new: lines.extend(log.write("rank0", new)), owner=(-1, -1))
    text = b"." * before + b"hunter2-hunter3" + b"." * 100
    for part in (text[:60_000], *(text[at : at + 7] for at in range(60_000, len(text), 7))):
        (tmp_path / "pipe").write_bytes(part)
        streams.pump(0)
    streams.close()
    assert len(lines) == 2
    assert "".join(lines) == "." * before + "********" + "." * 100


def test_a_reader_that_must_keep_up_gets_the_last_lines_and_is_told_what_it_missed(tmp_path):
    logs = LaunchDir(tmp_path)
    journal.Journal(logs, limit=8 << 20, secrets=[]).write("rank0", [f"{n:0100d}" for n in range(30_000)])
    size = sum(path.stat().st_size for path in tmp_path.glob("*.log"))
    question = {"cursor": [0, 0], "seen": None, "wait": 0}

    answer = logtail.tail(StateDir(tmp_path), logs, **question, keep_up=True)

    assert answer["text"].endswith("29999\n")
    assert size - 200 < answer["skipped_bytes"] + len(answer["text"]) <= size
    assert logtail.tail(StateDir(tmp_path), logs, **question)["skipped_bytes"] == 0


def test_names_lead_to_the_mesh_in_both_forms(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1\tlocalhost\n172.18.0.2\tmesh-a\n")
    for address in ("10.100.10.9", "10.100.10.1"):
        names.publish({"members": {"a": {"address": address, "hostname": "mesh-a"}}}, {}, hosts)
    assert [line.split()[:2] for line in hosts.read_text().splitlines()] == [
        ["127.0.0.1", "localhost"],
        ["10.100.10.1", "mesh-a"],
        ["::ffff:10.100.10.1", "mesh-a"],
    ]


@pytest.mark.parametrize("piece_bytes", [1, 3, 1000])
@pytest.mark.parametrize(
    ("written", "logged", "last_bar"),
    [
        (b"\r 1%\r 2%\r 99%\n", [" 99%"], ""),
        (b"1%\r2%\r3%\r", ["1%"], "3%"),
        (b"loss 3\r 1%\r 2%\ndone\r   \n", ["loss 3", " 2%", "done"], ""),
        (b"one\r\ntwo\r\r\n\n", ["one", "two", ""], ""),
        (b"\r 1%\r    \rloss 3\n\r 2%", ["loss 3"], " 2%"),
        (b"\router\n\rinner 1\x1b[A\n\rinner 2\x1b[A\n\rinner 3", ["outer"], "inner 3"),
    ],
)
def test_a_line_that_is_redrawn_is_a_bar_until_it_ends(tmp_path, piece_bytes, written, logged, last_bar):
    streams, lines, bars = Streams(), [], [""]
    streams.open(tmp_path / "pipe", lines.extend, owner=(os.getuid(), os.getgid()), bars=bars.append)
    with (tmp_path / "pipe").open("wb", buffering=0) as pipe:
        for start in range(0, len(written), piece_bytes):
            pipe.write(written[start : start + piece_bytes])
            streams.pump(0)

    assert (lines, bars[-1]) == (logged, last_bar)
    streams.close()
    assert lines[len(logged) :] == [last_bar] * bool(last_bar)
