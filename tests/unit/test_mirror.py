"""Copies of job_checkpoint_dir among real replicas on loopback."""

import io
import json
import os
import shutil
import struct
import zipfile
from contextlib import ExitStack

import pytest

from wiretrain_node.programs.mirror import server
from wiretrain_node.programs.mirror.conductor import Conductor
from wiretrain_node.programs.mirror.intact import is_whole


def archive(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as written:
        written.writestr(zipfile.ZipInfo("data"), text * 100)
    return buffer.getvalue()


def safetensors(text):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, len(text)]}}).encode()
    return struct.pack("<Q", len(header)) + header + text.encode()


class Trainers:
    def __init__(self, root):
        self.root, self._attempt, self._clock, self.running = root, 0, 0, ExitStack()

    def write(self, host, name, content):
        path = self.root / host / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._clock += 1
        os.utime(path, (self._clock, self._clock))

    def files(self, host, under="folder"):
        folder = self.root / host / under
        return {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }

    def restart(self, hosts):
        """Return what every node's folder then holds."""
        self.running.close()
        self._attempt += 1
        addresses = {host: f"127.77.0.{ord(host)}" for host in hosts}
        for host in reversed(hosts):
            home = self.root / host
            (home / "store").mkdir(parents=True, exist_ok=True)
            places = {"folder": str(home / "folder"), "store": str(home / "store"), "channels": str(home)}
            plan = {
                "host": host,
                "addresses": addresses,
                "epoch": [1, self._attempt],
                "cut_short": True,
                **places,
            }
            self.running.callback(self.running.enter_context(server.serve(plan)).shutdown)
        self._plan, self.said = plan, []
        self._conductor = Conductor(plan, say=self.said.append)
        server.carry_out(self._conductor.restore(), plan)
        assert all(self.files(host) == self.files(hosts[0]) for host in hosts)
        return self.files(hosts[0])

    def snapshot(self):
        for _ in ("sees the change", "sees that it rests"):
            server.carry_out(self._conductor.watch(0), self._plan)


@pytest.fixture
def trainers(tmp_path):
    trainers = Trainers(tmp_path)
    with trainers.running:
        assert trainers.restart("abc") == {}
        yield trainers


def test_rank_0s_files_outlive_its_disk_and_its_deletions_count(trainers):
    for step in "123":
        trainers.write("a", f"step-{step}/model.pt", archive(step))
        trainers.snapshot()
    trainers.restart("abc")
    shutil.rmtree(trainers.root / "a/folder/step-1")
    trainers.snapshot()
    shutil.rmtree(trainers.root / "a")
    assert trainers.restart("abc") == {"step-2/model.pt": archive("2"), "step-3/model.pt": archive("3")}
    assert not (trainers.root / "b/folder/step-1").exists()


def test_a_checkpoint_that_was_not_yet_copied_survives_the_loss_of_another_host(trainers):
    trainers.write("a", "model.pt", archive("1"))
    trainers.snapshot()
    trainers.write("a", "model.pt", archive("2"))
    assert trainers.restart("ab") == {"model.pt": archive("2")}
    assert sorted(trainers.files("b", "store/blobs").values()) == sorted([archive("1"), archive("2")])


@pytest.mark.parametrize(("name", "make"), [("model.pt", archive), ("model.safetensors", safetensors)])
def test_a_half_written_file_replaces_nothing_and_is_set_aside(trainers, name, make):
    trainers.write("a", name, make("good"))
    trainers.snapshot()
    trainers.write("a", name, make("next")[:-3])
    trainers.snapshot()
    assert f"{name} on a is half-written" in trainers.said[-1]
    assert trainers.restart("abc") == {name: make("good")}
    assert list(trainers.files("a", "store/set-aside").values()) == [make("next")[:-3]]


@pytest.mark.parametrize(("wrote", "left"), [("abc", "ab"), ("ab", "abc")])
def test_shards_of_two_steps_are_never_mixed(trainers, wrote, left):
    for host in "abc":
        trainers.write(host, f"{host}.distcp", archive("1"))
    trainers.snapshot()
    trainers.write("a", "best.pt", archive("1"))
    trainers.snapshot()
    for host in wrote:
        trainers.write(host, f"{host}.distcp", archive("2"))
    assert trainers.restart(left) == dict.fromkeys(
        ["a.distcp", "b.distcp", "c.distcp", "best.pt"], archive("1")
    )


def test_a_host_that_returns_does_not_bring_back_the_past(trainers):
    trainers.write("a", "model.pt", archive("1"))
    trainers.snapshot()
    trainers.write("a", "model.pt", archive("never copied"))
    assert trainers.restart("bc") == {"model.pt": archive("1")}
    trainers.write("b", "model.pt", archive("2"))
    assert trainers.restart("abc") == {"model.pt": archive("2")}


def test_an_empty_shard_is_whole_unless_it_takes_the_place_of_data(trainers):
    trainers.write("a", "0.distcp", archive("1"))
    trainers.write("b", "1.distcp", b"")
    trainers.snapshot()
    trainers.write("a", "0.distcp", b"")
    trainers.write("b", "1.distcp", b"")
    assert trainers.restart("abc") == {"0.distcp": archive("1"), "1.distcp": b""}


def test_rank_0s_first_checkpoint_is_kept_although_another_host_is_lost(trainers):
    trainers.write("a", "model.pt", archive("1"))
    assert trainers.restart("ab") == {"model.pt": archive("1")}


def test_a_folder_that_the_script_empties_was_not_wiped(trainers):
    trainers.write("b", "1.pt", archive("1"))
    trainers.restart("ab")
    for host in "ab":
        (trainers.root / host / "folder/1.pt").unlink()
    trainers.write("a", "2.pt", archive("2"))
    trainers.snapshot()
    assert trainers.restart("b") == {"2.pt": archive("2")}


def test_a_node_that_was_ahead_keeps_what_the_others_never_saw(trainers):
    trainers.restart("a")
    trainers.write("a", "model.pt", archive("5000"))
    trainers.snapshot()
    trainers.restart("b")
    assert trainers.restart("ab") == {}
    assert list(trainers.files("a", "store/set-aside").values()) == [archive("5000")]


def test_logs_stay_where_they_are_and_links_stay_links(trainers):
    trainers.write("a", "step-1/model.pt", archive("1"))
    trainers.write("a", "train.log", b"line")
    (trainers.root / "a/folder/latest").symlink_to("step-1")
    trainers.snapshot()
    shutil.rmtree(trainers.root / "a")
    assert trainers.restart("bc") == {"step-1/model.pt": archive("1")}
    assert os.readlink(trainers.root / "b/folder/latest") == "step-1"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pt", archive("x")),
        ("a.distcp", archive("x") + archive("y")),
        ("a.safetensors", safetensors("data")),
    ],
    ids=["zip", "shard", "safetensors"],
)
def test_every_truncation_is_noticed(tmp_path, name, content):
    whole = []
    for size in range(len(content) + 1):
        (tmp_path / name).write_bytes(content[:size])
        whole += [size] * is_whole(tmp_path / name)
    # Between two of a shard's archives, nothing shows that more should follow.
    assert whole == ([0, len(archive("x"))] if name == "a.distcp" else []) + [len(content)]
