"""job_checkpoint_dir as real scripts find it, under real supervisors and torch."""

import re

import pytest

from .pair import PROGRAMS, supervised


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with supervised(tmp_path_factory.mktemp("pair"), real_torch=True) as pair:
        yield pair


def test_what_one_host_saves_before_a_barrier_all_read_after_it(real):
    real.launch((PROGRAMS / "shares_a_disk.py").read_text(), checkpoint_dir="/job/src/shared", name="reads")

    assert real.outcome()["state"] == "succeeded"
    for each in real:
        assert sorted(path.name for path in (each.data.current_src / "shared").glob("step-*")) == [
            "step-4",
            "step-5",
        ]


def test_a_crash_in_mid_save_goes_back_to_the_save_before_and_a_sigterms_save_counts(real):
    script = (PROGRAMS / "crashes_in_mid_save.py").read_text()
    real.launch(script, checkpoint_dir="/job/src/out", resume_args=["--from={checkpoint}"], max_restarts=5)

    assert real.outcome()["state"] == "succeeded"
    for each in real:
        starts = [line.partition("starts ")[2] for line in each.log.splitlines() if "starts " in line]
        assert starts == [
            "at 0 from []",
            "at 0 from []",
            *(f"at {n} from ['--from=/job/src/out']" for n in (5, 10, 10, 18)),
        ]


def test_a_save_counts_though_one_worker_always_writes_before_the_other_makes_its_step(real):
    nodes = {"a": real.plan.launch["nodes"]["a"] | {"procs": 2}}
    script = (PROGRAMS / "one_worker_lags.py").read_text()
    real.launch(script, checkpoint_dir="/job/src/lags", nodes=nodes, max_restarts=1)

    assert real.outcome()["state"] == "succeeded"
    assert re.findall(r"starts at (\d+)", real.a.log) == ["0", "0", "5", "5"]
