import io
import os
import subprocess
from random import Random

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import bundles
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import file_digest
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import DataDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import launches
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run.summary import hint_at_left_out
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import source


def make(root, *names, **contents):
    for name, content in (dict.fromkeys(names, "") | contents).items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode())


def scan(root, *, include=(), leave_out=()):
    return source.scan(root, include=list(include), leave_out=leave_out)


def sent(root, **options):
    return {name for name, entry in scan(root, **options).files.items() if entry["digest"]}


def git(root, *arguments):
    alone = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    return subprocess.check_output(["git", "-C", root, *identity, *arguments], env=alone, text=True)


def test_ignores_what_git_ignores(tmp_path):
    rules = ["*.log", "data", "data/", "/data", "data/*", "data/**", "**/keep", "/a.py", "sub/data/", "keep"]
    rules += [f"!{rule}" for rule in rules] + [
        "*",
        "!*/",
        "!*.py",
        "!data/**/",
        "# data",
        "**",
        "/",
        "*.py  ",
        "!",
        "[z-a]",
        "a\\",
    ]
    folders = ["", "data/", "data/deep/", "sub/", "sub/data/"]
    make(tmp_path, *(folder + name for folder in folders for name in ("a.py", "b.log", "keep")))
    git(tmp_path, "init", "-q")
    random = Random(0)

    for _ in range(100):
        files = {name: "\n".join(random.sample(rules, 4)) for name in (".gitignore", "sub/.gitignore")}
        make(tmp_path, **files)
        expected = git(tmp_path, "ls-files", "--others", "--exclude-per-directory=.gitignore").split()

        assert sent(tmp_path) == set(expected), files


def test_gitignore_from_windows(tmp_path):
    make(tmp_path, "a.py", "secret.env", "data/big", **{".gitignore": "\ufeff*.env\r\ndata/ \r\n"})

    assert sent(tmp_path) == {".gitignore", "a.py"}


def test_subfolder_inherits_the_rules_of_its_repository_only(tmp_path):
    make(tmp_path, "repo/.git/HEAD", "repo/job/a.py", "repo/job/b.log", "repo/job/c.bin", "repo/build/b.log")
    make(tmp_path, **{".gitignore": "*.py", "repo/.gitignore": "*.log\n/job/c.bin\nbuild/"})

    assert sent(tmp_path / "repo/job") == {"a.py"}
    assert sent(tmp_path / "repo/build") == {"b.log"}


def test_job_include_reaches_into_ignored_folders(tmp_path):
    make(tmp_path, "data/x/train.bin", "data/x/raw.txt", "vocab/en/words", **{".gitignore": "*"})

    files = scan(tmp_path, include=["*.bin", "vocab/"]).files

    assert files.keys() == {"data", "data/x", "data/x/train.bin", "vocab", "vocab/en", "vocab/en/words"}


def test_repository_environments_and_results_stay_behind_even_if_included(tmp_path):
    make(tmp_path, "a.py", ".git/HEAD", "lib/.git", "env/pyvenv.cfg", "conda/conda-meta/x", "results/r")
    make(tmp_path, "__pycache__/a.pyc", ".lab/key", "lib/results/kept")

    assert sent(tmp_path, include=["*"], leave_out={tmp_path / "results"}) == {"a.py", "lib/results/kept"}


def test_fetching_results_or_running_a_linter_does_not_make_new_code(tmp_path, tmp_path_factory):
    saved = tmp_path_factory.mktemp("run")
    make(tmp_path, "a.py")
    results = {tmp_path / "out/results"}
    before = scan(tmp_path, leave_out=results).save(saved)
    make(tmp_path, "out/results/model.pt", ".ruff_cache/x/y", **{".ruff_cache/.gitignore": "*"})
    os.utime(tmp_path / "a.py", (1, 1))

    assert scan(tmp_path, leave_out=results).save(saved) == before
    make(tmp_path, **{"a.py": "changed"})
    assert scan(tmp_path, leave_out=results).save(saved) != before


def test_modes_links_and_empty_folders_are_kept_and_pipes_are_not(tmp_path):
    make(tmp_path, "run.sh")
    (tmp_path / "run.sh").chmod(0o4750)
    (tmp_path / "empty").mkdir(0o700)
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "data").symlink_to("/only/in/the/node")
    os.mkfifo(tmp_path / "pipe")

    assert {name: (entry["mode"], entry["link"]) for name, entry in scan(tmp_path).files.items()} == {
        "run.sh": (0o750, None),
        "empty": (0o700, None),
        "loop": (0o777, "."),
        "data": (0o777, "/only/in/the/node"),
    }


def test_more_than_a_gibibyte_is_refused_before_a_file_is_read(tmp_path, monkeypatch):
    make(tmp_path, "data/corpus.bin", **{"a.py": "x"})
    os.truncate(tmp_path / "data/corpus.bin", 1 << 30)
    with monkeypatch.context() as patch:
        patch.setattr(source, "file_digest", lambda path: pytest.fail(f"read {path}"))
        with pytest.raises(WiretrainError, match=r"more than 1 GiB, data/corpus.bin .* node_volumes"):
            scan(tmp_path)

    make(tmp_path, **{".gitignore": "data"})
    assert scan(tmp_path).size == 5


def test_script_given_as_job_src_is_refused(tmp_path):
    make(tmp_path, "a.py")

    with pytest.raises(WiretrainError, match="is not a folder"):
        scan(tmp_path / "a.py")


@pytest.mark.parametrize("joined", [False, True])
def test_code_arrives_in_bounded_packs_with_each_content_once_whatever_its_name(
    tmp_path, monkeypatch, joined
):
    monkeypatch.setattr(bundles, "PACK_BYTES", 20)
    root, data = tmp_path / "code", DataDir(tmp_path)
    make(root, **{"a": "same", "b": "same", "empty": "", "large": "1" * 50, os.fsdecode(b"caf\xe9"): "other"})
    code = scan(root).save(tmp_path)

    blobs = source.blobs({"root": str(root), "code": code}, saved_in=tmp_path)
    packs = [b"".join(pack) for pack in source.packs(blobs)]
    for pack in [b"".join(packs)] if joined else packs:
        assert not launches.holds_code(data, code)
        launches.store_code(data, io.BytesIO(pack))

    contents = [blob.read_bytes() for blob in data.blobs.iterdir() if blob.name != code]
    assert len(packs) > 3
    assert launches.holds_code(data, code)
    assert sorted(contents) == [b"", b"1" * 50, b"other", b"same"]


@pytest.mark.parametrize("size", [5, 50])
def test_code_that_changes_after_the_scan_is_refused_and_leaves_nothing(tmp_path, monkeypatch, size):
    monkeypatch.setattr(bundles, "PACK_BYTES", 20)
    data, path = DataDir(tmp_path), tmp_path / "train.py"
    path.write_text("1" * size)
    digest = file_digest(path)
    path.write_text("2" + "1" * (size - 1))
    *earlier, last = (io.BytesIO(b"".join(pack)) for pack in source.packs({digest: path}))
    for pack in earlier:
        launches.store_code(data, pack)

    with pytest.raises(WiretrainError, match="changed while it was being sent"):
        launches.store_code(data, last)
    assert not list(data.blobs.iterdir())


@pytest.mark.parametrize(
    ("stream", "said"), [(b"../escape 1\nx", "garbled"), (b"0" * 64 + b" 9\nx", "cut short")]
)
def test_a_bundle_that_is_garbled_or_cut_leaves_nothing(tmp_path, stream, said):
    with pytest.raises(WiretrainError, match=said):
        bundles.unpack(io.BytesIO(stream), tmp_path)
    assert not list(tmp_path.iterdir())


def test_commit_is_marked_once_the_code_has_changed(tmp_path):
    make(tmp_path, "a.py")
    git(tmp_path, "init", "-q")
    assert source.commit(tmp_path) is None
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "First")
    git(tmp_path, "tag", "-am", "Release", "v1")
    head = git(tmp_path, "rev-parse", "HEAD").strip()

    assert source.commit(tmp_path) == head
    make(tmp_path, **{"a.py": "changed"})
    assert source.commit(tmp_path) == f"{head}-dirty"


def test_in_a_repository_git_decides_what_belongs_to_the_project(tmp_path):
    make(tmp_path, "pkg/data/loader.py", "pkg/data/dump.bin", "data/x", "new.py", "private", "logs/a.log")
    make(
        tmp_path,
        "pkg/vendor/a.py",
        "pkg/vendor/a.o",
        **{".gitignore": "data/\n*.log", "pkg/vendor/.gitignore": "*.o"},
    )
    for repository in (tmp_path, tmp_path / "pkg/vendor"):
        git(repository, "init")
    make(tmp_path, **{".git/info/exclude": "private"})
    git(tmp_path, "add", "--force", "pkg/data/loader.py")

    vendored = {"vendor/a.py", "vendor/.gitignore"}
    assert sent(tmp_path / "pkg") == {"data/loader.py", *vendored}
    assert sent(tmp_path) == {
        ".gitignore",
        "new.py",
        "pkg/data/loader.py",
        *(f"pkg/{name}" for name in vendored),
    }
    assert scan(tmp_path).left_out == [
        "data/",
        "logs/a.log",
        "pkg/data/dump.bin",
        "pkg/vendor/a.o",
        "private",
    ]
    assert "logs" in scan(tmp_path).files
    assert sent(tmp_path / "data") == {"x"}


def test_links_that_lead_out_of_the_code_are_found(tmp_path):
    make(tmp_path, "lib/a.py")
    targets = {"in": "lib/a.py", "lib/up": "..", "via": "lib/up/in", "mounted": "/data/set", "out": "../x"}
    for name, target in (targets | {"home": "/home/ada/lib"}).items():
        (tmp_path / name).symlink_to(target)

    assert source.stray_links(scan(tmp_path), ["/mnt:/data:ro"]) == ["home -> /home/ada/lib", "out -> ../x"]


@pytest.mark.parametrize(
    ("output", "named"),
    [
        ("FileNotFoundError: No such file or directory: 'data/train.bin'", "data/"),
        ("cannot open /job/src/vocab.json", "vocab.json"),
        ("ModuleNotFoundError: No module named 'data'", "data/"),
        ('File "/opt/torch/utils/data/loader.py", in data', ""),
    ],
)
def test_a_failure_that_mentions_what_was_left_out_gets_a_hint(output, named):
    assert hint_at_left_out(output, ["data/", "vocab.json"]).strip().partition(" ")[0] == named
