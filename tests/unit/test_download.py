"""Both ends of a fetch: artifacts.py, which runs on the host, and download.py."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import file_digest
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import artifacts
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import download

PACK_BYTES = 10


class Transfer:
    def __init__(self, root):
        self.data, self.results = DataDir(root / "host"), root / "results"
        self.job = self.data.jobs / "job"
        self.pack_sizes = []

    def write(self, name, content=b"x"):
        path = self.job / name
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.stat().st_mtime_ns if path.exists() else 0
        path.write_bytes(content)
        # Two writes can fall within one tick of the file system's clock.
        os.utime(path, ns=(0, before + 10**9))
        return path

    def start(self, patterns=None):
        listing = json.dumps(artifacts.listing(self.data, "job")["files"], ensure_ascii=False).encode()
        return download.Download(self.results, json.loads(listing), patterns)

    def finish(self, fetch, *, after_each_pack=lambda: None):
        for pieces in fetch.packs():
            stream = io.BytesIO()
            stale = artifacts.pack(self.data, "job", fetch.wanted, pieces, stream)
            self.pack_sizes.append(stream.tell() - sum(len(piece.header) for piece in pieces))
            stream.seek(0)
            fetch.unpack(pieces, stale, stream)
            after_each_pack()
        return fetch

    def fetch(self, patterns=None):
        return self.finish(self.start(patterns))

    def fetched(self):
        files = (path for path in self.results.rglob("*") if path.is_file())
        return {str(path.relative_to(self.results)): path.read_bytes() for path in files}


@pytest.fixture
def transfer(tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "PACK_BYTES", PACK_BYTES)
    monkeypatch.setattr(bundles, "PACK_PIECES", 3)
    return Transfer(tmp_path)


def test_files_of_any_size_arrive_whole_in_bounded_packs(transfer):
    files = {f"output/{size}": bytes(range(size)) for size in (0, 1, 2, 3, 9, 10, 11, 20, 35)}
    for name, content in files.items():
        transfer.write(name, content)

    transfer.fetch()

    assert transfer.fetched() == files
    assert max(transfer.pack_sizes) == PACK_BYTES


def test_only_what_changed_is_fetched_again(transfer):
    transfer.write("output/same")
    transfer.write("output/newer", b"1")
    transfer.fetch()
    transfer.write("output/newer", b"2")

    assert list(transfer.fetch().done) == ["output/newer"]
    assert transfer.fetched()["output/newer"] == b"2"
    assert not list(transfer.start().packs())


def test_names_need_not_be_text_and_modes_lose_setuid(transfer):
    name = os.fsdecode(b"output/caf\xe9 %41\n{{ x }}")
    transfer.write(name).chmod(0o4455)
    transfer.write(os.fsdecode(b"src/\xff"))

    fetch = transfer.fetch()

    assert transfer.fetched() == {name: b"x"}
    assert (transfer.results / name).stat().st_mode & 0o7777 == 0o655
    assert fetch.left == {"job_fetch can name them": ["src/\ufffd"]}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (None, {"output/a.pt", "output/ckpt/b.pt", "output/c.txt"}),
        ([], set()),
        (["*.pt"], {"output/a.pt", "output/ckpt/b.pt", "src/out/d.pt"}),
        (["ckpt/"], {"output/ckpt/b.pt"}),
        (["out/*.pt", "output/c.txt"], {"src/out/d.pt", "output/c.txt"}),
        (["output/**", "!ckpt/b.pt"], {"output/a.pt", "output/c.txt"}),
        (["*", "!*.pt", "output/a.pt"], {"output/a.pt", "output/c.txt"}),
    ],
)
def test_job_fetch_chooses_and_logs_always_come(transfer, patterns, expected):
    names = {"output/a.pt", "output/ckpt/b.pt", "output/c.txt", "src/out/d.pt"}
    for name in (*names, "logs/0001/output-000000.log"):
        transfer.write(name)

    fetch = transfer.fetch(patterns)

    assert transfer.fetched().keys() == {*expected, "logs/0001/output-000000.log"}
    assert set(fetch.left["job_fetch can name them"]) == names - expected


def test_code_comes_back_only_if_the_job_changed_it(transfer):
    digests = {name: file_digest(transfer.write(f"src/{name}")) for name in ("kept", "edited")}
    sent = {name: {"digest": digest, "link": None, "mode": 0o644} for name, digest in digests.items()}
    transfer.data.synced("job").write({"files": sent})
    transfer.write("src/edited", b"y")
    transfer.write("src/__pycache__/a.pyc")

    transfer.fetch(["*"])

    assert transfer.fetched() == {"src/edited": b"y"}


def test_links_and_pipes_are_named_and_not_followed(transfer):
    private = transfer.write("private/key")
    output = transfer.write("output/real").parent
    (output / "file").symlink_to(private)
    (output / "folder").symlink_to(private.parent)
    os.mkfifo(output / "pipe")

    [left] = transfer.fetch().left.values()

    assert transfer.fetched().keys() == {"output/real"}
    assert left == ["output/file", "output/folder", "output/pipe"]


@pytest.mark.parametrize("swapped", ["output/folder", "output/folder/file"])
def test_link_that_appears_after_the_listing_is_not_followed(transfer, swapped):
    transfer.write("output/folder/file")
    fetch = transfer.start()
    # The link leads to the very file that was listed, so nothing else can give it away.
    (transfer.job / swapped).symlink_to((transfer.job / swapped).rename(transfer.job / "elsewhere"))

    transfer.finish(fetch)

    assert transfer.fetched() == {}
    assert fetch.left == {"changed while being fetched": ["output/folder/file"]}


@pytest.mark.parametrize("change", ["rewritten", "replaced", "deleted", "shrunk"])
def test_file_that_changes_between_packs_keeps_its_earlier_copy(transfer, change):
    transfer.write("output/model.pt", b"earlier")
    transfer.fetch()
    model = transfer.write("output/model.pt", b"1" * 35)
    transfer.write("output/next")
    changes = {
        "rewritten": lambda: transfer.write("output/model.pt", b"2" * 35),
        "replaced": lambda: transfer.write("saving", b"2" * 35).replace(model),
        "shrunk": lambda: transfer.write("output/model.pt", b"1" * 12),
        "deleted": lambda: model.unlink(missing_ok=True),
    }

    fetch = transfer.finish(transfer.start(), after_each_pack=changes[change])

    assert transfer.fetched() == {"output/model.pt": b"earlier", "output/next": b"x"}
    assert fetch.left == {"changed while being fetched": ["output/model.pt"]}


def test_growing_log_is_fetched_as_far_as_it_was_listed(transfer):
    transfer.write("output/metrics.jsonl", b"1" * 15)
    fetch = transfer.start()
    transfer.write("output/metrics.jsonl", b"1" * 15 + b"2")

    transfer.finish(fetch)

    assert transfer.fetched() == {"output/metrics.jsonl": b"1" * 15}
    assert transfer.start().wanted


@pytest.mark.parametrize("arrived", [b"", b"output/a 5\nla", b"output/b 5\nlater"])
def test_cut_transfer_keeps_the_earlier_copy_and_the_next_fetch_completes(transfer, arrived):
    transfer.write("output/a", b"earlier")
    transfer.fetch()
    transfer.write("output/a", b"later")
    fetch = transfer.start()

    with pytest.raises(WiretrainError, match="cut short"):
        fetch.unpack(next(fetch.packs()), [], io.BytesIO(arrived))

    assert transfer.fetched()["output/a"] == b"earlier"
    transfer.fetch()
    assert transfer.fetched() == {"output/a": b"later"}


def test_file_that_became_a_folder_or_the_reverse_does_not_stop_the_rest(transfer):
    transfer.write("output/a")
    transfer.write("output/b/shard")
    transfer.fetch()
    shutil.rmtree(transfer.job / "output")
    for name in ("output/a/shard", "output/b", "output/c"):
        transfer.write(name)

    [left] = transfer.fetch().left.values()

    assert sorted(left) == ["output/a/shard", "output/b"]
    assert transfer.fetched().keys() == {"output/a", "output/b/shard", "output/c"}


@pytest.mark.parametrize("name", ["output/../../escape", "output/%2E%2E/%2E%2E/escape"])
def test_host_cannot_name_a_place_outside_the_results(transfer, name):
    transfer.write("output/a")
    [artifact] = artifacts.listing(transfer.data, "job")["files"].values()

    with pytest.raises(WiretrainError, match="outside the job's folder"):
        download.Download(transfer.results, {name: artifact}, None)


def test_a_path_that_no_program_can_open_is_left_and_the_rest_is_fetched(transfer, monkeypatch):
    monkeypatch.chdir(transfer.write("output/model.pt").parent)
    for _ in range(25):
        os.mkdir("d" * 200)
        os.chdir("d" * 200)
    Path("lost").touch()

    assert list(transfer.fetch().left) == ["their paths are too long"]
    assert transfer.fetched() == {"output/model.pt": b"x"}
