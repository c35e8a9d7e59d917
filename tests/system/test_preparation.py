"""What a node does before its workers start: the check of its GPUs, and job_setup's packages."""

import zipfile

import pytest

from wiretrain_node.patches import gpu_check

from .pair import supervised

GPUS = ["GPU 2 (H100)", "GPU 5 (H100)"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "CUDA error: out of memory\nKernel errors might be reported later",
            "out of memory. Another program",
        ),
        ("Error 803: system has unsupported display driver", "Reboot the host"),
        ("crash", "the process crashed. Look for Xid"),
    ],
)
def test_a_dead_gpu_is_named_with_its_remedy_before_anything_runs(pair, fault, words):
    (pair.b.data.root / "gpu1").write_text(fault)
    pair.launch("print('trained')", gpus=GPUS, setup="echo set up", max_restarts=3)

    job = pair.outcome()

    assert (job["state"], job["attempt"]) == ("failed", 0)
    assert job["detail"].startswith("b: CUDA does not work on GPU 5 (H100): ")
    assert words in job["detail"]
    assert "set up" not in pair.b.log


def test_a_node_waits_for_fabric_manager(pair):
    (fault := pair.b.data.root / "gpu1").write_text("Error 802: system not yet initialized")
    pair.launch("pass", gpus=GPUS)

    pair.b.await_log("Waiting for NVIDIA's Fabric Manager")
    fault.unlink()

    assert pair.outcome()["state"] == "succeeded"


def test_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(gpu_check, "READY_SECONDS", 0)
    monkeypatch.setattr(gpu_check, "failures", lambda _: {0: "Error 802: system not yet initialized"})

    assert "nvidia-fabricmanager" in gpu_check.describe(GPUS, gpu_check.lasting_failures(1)[0])


def test_a_gpu_that_dies_in_mid_job_does_not_restart_it_on_the_cpu(pair):
    pair.launch(
        """
        import os, time
        print("attempt", os.environ["WIRETRAIN_ATTEMPT"])
        while not os.path.exists("/job/gpu0"):
            time.sleep(0.05)
        exit(1)
        """,
        gpus=GPUS,
        max_restarts=9,
    )
    pair.b.await_log("attempt 1")
    (pair.b.data.root / "gpu0").write_text("CUDA unknown error")

    job = pair.outcome()

    assert (job["state"], job["attempt"]) == ("failed", 2)
    assert job["detail"].startswith("b: CUDA does not work on GPU 2 (H100): CUDA unknown error. Reload")
    assert "rank1 attempt 2" not in pair.b.log


@pytest.mark.parametrize(("visible", "warned"), [("1", False), ("0,2,1", False), ("", True), ("-1", True)])
def test_only_the_gpus_that_the_job_sees_are_checked(pair, visible, warned):
    (pair.a.data.root / "gpu1").write_text("CUDA error: invalid device ordinal")
    pair.launch("pass", gpus=GPUS, env={"CUDA_VISIBLE_DEVICES": visible})

    job = pair.outcome()

    assert job["state"] == "succeeded"
    assert ("runs on the CPU" in (job["warning"] or "")) == warned


def test_a_real_torch_without_cuda_does_not_train_on_the_cpu(tmp_path):
    with supervised(tmp_path, real_torch=True) as pair:
        pair.launch("pass", gpus=GPUS)

        assert "on GPU 2 (H100), GPU 5 (H100): Torch not compiled with CUDA" in pair.outcome()["detail"]


def test_job_setup_installs_packages_for_the_job_until_it_changes(pair):
    with zipfile.ZipFile(pair.code / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.pth", "/job/src/lib")  # As `pip install -e` leaves one.
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("greeting-1.dist-info/entry_points.txt", "[console_scripts]\ngreet = greeting:main")
        wheel.writestr("greeting-1.dist-info/RECORD", "")
    (pair.code / "lib").mkdir()
    (pair.code / "lib/greeting.py").write_text("def main(): print('hello')")
    (pair.code / "lib/pip.py").write_text("")  # It must win over the image's, and the next must not.
    (pair.code / "lib/csv.py").write_text("raise ImportError")
    script = "import csv, greeting, os, pip; greeting.main(); print(pip.__file__); exit(os.system('greet'))"

    pair.launch(script, setup="pip install --no-index --disable-pip-version-check *.whl")
    assert pair.outcome()["state"] == "succeeded"
    assert pair.b.log.count("rank1 hello") == 2
    assert "rank1 /job/src/lib/pip.py" in pair.b.log

    pair.launch(script, setup="true")
    assert "No module named 'greeting'" in pair.outcome()["failure"]["output"]
