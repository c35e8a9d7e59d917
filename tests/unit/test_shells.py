"""What a shell would hide: a failure within job_setup, and the end of a worker of job_command."""

import os
import subprocess
import sys

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import Channels
from wiretrain_node.patches import outcomes
from wiretrain_node.workers import setup

START = "import os, subprocess, sys\nfrom wiretrain_node.patches import outcomes\noutcomes.start()\n"
WORKER = START + "outcomes.count()\n"


def set_up(script):
    return subprocess.run(
        [setup.BASH, "-c", setup.strict(script)], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "line",
    ["false", "false && true", "false | cat", "cd /absent && ls", "true &&\n false && true", "(", "echo 'a"],
)
def test_job_setup_ends_at_a_line_that_fails(line):
    done = set_up(f"echo first\n{line}\necho last\n")

    assert done.returncode
    assert done.stdout == "first\n"
    assert done.stderr.endswith("job_setup has failed in line 2.\n")


@pytest.mark.parametrize(
    "script",
    [
        "false || true\n[ -d /absent ] && false\necho fine",
        "echo fine\ntest -d /absent && false",
        "# It's a comment.\n\ncd /\nexport WORD=fine\nsay() {\n echo $WORD$#\n}\nsay | tr -d 0",
        "cat <<END\nfine\nEND",
        "echo \\\n fine |\n cat",
        "if false\nthen false\nelse\n echo fine\nfi\n",
        "set +e\nfalse\necho fine\nexit\nfalse",
    ],
)
def test_job_setup_is_otherwise_as_in_any_shell(script):
    done = set_up(script)

    assert (done.returncode, done.stdout, done.stderr) == (0, "fine\n", "")


@pytest.fixture
def crashes(tmp_path):
    def run(shell="$PY a.py | cat", **scripts):
        for name, text in scripts.items():
            (tmp_path / f"{name}.py").write_text(text)
        (folder := tmp_path / "outcomes").mkdir()
        env = {**os.environ, outcomes.FOLDER: str(folder), "PY": sys.executable}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        subprocess.run(shell, shell=True, cwd=tmp_path, env=env, check=True, timeout=60)
        return Channels(tmp_path).has_crash()

    return run


@pytest.mark.parametrize(
    "end",
    ["1 / 0", "sys.exit(1)", "raise SystemExit(10)", "exit('why')", "os._exit(3)", "os.kill(os.getpid(), 9)"],
)
def test_any_bad_end_of_a_worker_is_a_crash(crashes, end):
    assert crashes(a=WORKER + end)


@pytest.mark.parametrize(
    "end",
    [
        "",
        "sys.exit()",
        "os._exit(0)",
        "try: sys.exit(1)\nexcept SystemExit: pass",
        "os.execvp('true', ['true'])",
        "os.wait() if os.fork() else sys.exit(1)",
    ],
)
def test_a_good_end_is_none(crashes, end):
    assert not crashes(a=WORKER + end)


def test_nor_is_the_failure_of_a_python_that_does_not_train(crashes):
    assert not crashes(a=START + "sys.exit(1)")


def test_nor_one_that_a_retry_makes_up_for(crashes):
    assert not crashes(
        "$PY a.py || $PY a.py", a=WORKER + "sys.exit(not os.path.exists('a') and not os.mkdir('a'))"
    )


def test_nor_a_worker_that_still_runs(crashes, tmp_path):
    for name in ("began", "may-end"):
        os.mkfifo(tmp_path / name)
    try:
        assert not crashes("$PY a.py & cat began", a=WORKER + "open('began', 'w').close(); open('may-end')")
    finally:
        (tmp_path / "may-end").write_text("")


@pytest.mark.parametrize("minds", [True, False])
def test_a_launcher_answers_for_a_worker_that_is_killed(crashes, minds):
    launcher = START + f"sys.exit(subprocess.call([sys.executable, 'b.py']) and {minds})"

    assert crashes(a=launcher, b=WORKER + "os.kill(os.getpid(), 9)") == minds


def test_but_not_for_an_uncaught_exception(crashes):
    assert crashes(a=START + "os.system('$PY b.py')", b=WORKER + "1 / 0")
