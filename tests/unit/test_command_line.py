"""What the wiretrain command makes of its words."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from wiretrain import main


def plain(value):
    return value["__ansible_unsafe"] if set(value) == {"__ansible_unsafe"} else value


@pytest.fixture
def typed(monkeypatch, tmp_path):
    """Gives the variables that a command line sets, or else what it is told."""
    monkeypatch.chdir(tmp_path)
    targets = []
    monkeypatch.setattr(main, "perform", lambda playbook, target, **_: targets.append(target))

    def run(*words):
        result = CliRunner().invoke(main.main, words, catch_exceptions=False)
        if result.exit_code:
            return result.output
        found = {"project": targets[-1].project_arguments}
        for word in targets[-1].arguments:
            found |= json.loads(word, object_hook=plain) if word.startswith("{") else {}
        return found

    return run


@pytest.mark.parametrize(
    "start", [["train.py"], ["-m", "pkg.train"], ["--name", "n", "-d", "--", "train.py"]]
)
def test_all_after_the_script_is_its_own(typed, start):
    own = ["--name", "-m", "-i", "--help", "--", "{{ a }}", " $b ", "", "-e", "é"]

    found = typed("run", *start, *own)

    assert found["job_args"] == own
    assert (found["job_script"] or found["job_module"]) == start[-1]
    assert found["wiretrain_typed"]["folder"] == str(Path.cwd())


def test_options_set_variables_and_a_secret_stays_in_the_environment(typed, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "sesame")

    found = typed(
        "train", "--name=s3", "--env", "A=b=c", "--secret", "HF_TOKEN", "--detach", "--command", "x $Y"
    )

    assert (found["job_name"], found["job_wait"], found["job_command"]) == ("s3", False, "x $Y")
    assert (found["wiretrain_typed"]["env"], found["wiretrain_typed"]["secrets"]) == (
        {"A": "b=c"},
        ["HF_TOKEN"],
    )
    assert "sesame" not in str(found)


@pytest.mark.parametrize("procs", ["--nproc-per-node=2", "--nproc_per_node=2"])
def test_the_options_of_a_launch_set_their_variables(typed, procs):
    options = [
        "--checkpoint-dir=out",
        "--compression=bf16",
        "--islands",
        "--max-restarts=0",
        "--fresh",
        procs,
    ]

    assert (
        typed("run", *options).items()
        >= {
            "job_checkpoint_dir": "out",
            "job_compression": "bf16",
            "job_islands": True,
            "job_max_restarts": "0",
            "job_resume": "never",
            "job_procs": "2",
        }.items()
    )
    assert typed("run", "--resume")["job_resume"] == "always"


def test_without_a_script_the_variables_decide_as_before(typed):
    assert typed("run") == {"project": [], "wiretrain_typed": {"env": {}, "secrets": [], "folder": None}}


def test_an_absolute_path_in_the_folder_is_sent_and_another_lies_in_the_image(typed):
    assert typed("run", str(Path.cwd() / "a/b.py"))["job_script"] == "a/b.py"
    assert typed("run", "/opt/b.py")["job_script"] == "/opt/b.py"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["python", "train.py"], "Name the script alone"),
        (["go.sh"], "--command"),
        (["--command", "torchrun", "train.py"], "as one word, in quotes"),
        (["--resume", "--fresh", "t.py"], "either --resume or --fresh"),
        (["-m"], "needs the name of a module"),
        (["--env", "A", "t.py"], "--env A=VALUE"),
        (["--secret", "A=sesame", "t.py"], "Export A"),
        (["--secret", "sesame", "t.py"], "not set in your environment"),
        (["t.py", "\udcff"], "not UTF-8"),
    ],
)
def test_mistakes_are_named_and_show_no_secret(typed, words, said):
    told = typed("run", *words)

    assert said in told
    assert "sesame" not in told


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_project_file_comes_first_and_names_the_inventory(typed, encoding):
    Path("wiretrain.yml").write_text("inventory: fleet.ini\r\njob_secrets: {A: !vault x}\r\n", encoding)

    assert typed("up")["project"] == ["-i", "fleet.ini", "--extra-vars=@wiretrain.yml"]
    assert typed("up", "-i", "other")["project"][1] == "other"


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("wiretrain.yml", "a: 1\n\tb: 2", "line 2"),
        ("wiretrain.yml", "job_name=a", "must have lines such as"),
        ("wiretrain.yaml", "a: 1", "Rename it"),
        ("Wiretrain.yml", "a: 1", "Rename it"),
        ("wiretrain.yml", "Inventory: a", "Did you mean `inventory`"),
    ],
)
def test_a_bad_project_file_is_named(typed, name, text, said):
    Path(name).write_text(text)

    assert said in typed("up")
