"""The user's scripts, arguments and files arrive as they are."""

import json
import subprocess
import sys

from .harness import JOBS, STATE

AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "pa$$word",
    "$(id)",
    "`id`",
    "${local_rank}",
    "line\nbreak",
    "naïve ☃",
    "",
]
LIKE_TORCHRUN = ["--log", "--nnodes=9", "-m", "--", "--help"]
TEMPLATE = "{{ not_a_variable }}"
REPORT = """
    import getpass, json, os, sys
    from pathlib import Path

    seen = {"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "user": getpass.getuser()}
    seen["prepared"] = Path("prepared").read_text()
    Path(os.environ["WIRETRAIN_OUTPUT_DIR"], f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    print("the token is", os.environ["TOKEN"])
    lines = [path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline") if path.exists()]
    assert not any(b"hunter2" in line for line in lines)
"""


def test_a_module_on_unequal_hosts_gets_its_ranks_arguments_and_secrets(mesh):
    mesh.use("node3 job_procs=1", "node1 job_procs=2", "node2 job_procs=4")
    secret = "hunter2 $$ $(id) 'é'\nsecond-line " + TEMPLATE
    arguments = [*AWKWARD, *LIKE_TORCHRUN, TEMPLATE]
    environment = {f"VALUE_{index}": value for index, value in enumerate(arguments)}
    unsafe = {"job_args": arguments, "job_env": environment, "job_secrets": {"TOKEN": secret}}
    (mesh.folder / "job.yml").write_text(
        "".join(f"{key}: !unsafe {json.dumps(value)}\n" for key, value in unsafe.items())
    )

    outcome = mesh.play(
        *("train", "-e", "@job.yml", "-vvv", "--diff"),
        job_name="exact",
        job_src=mesh.code(**{"tool/__init__.py": "", "tool/report.py": REPORT}),
        job_module="tool.report",
        # It outlasts the deadline for joining, which must not have begun.
        job_setup='printf %s "$(id -un) $TOKEN" > prepared; [ $WIRETRAIN_HOST != node2 ] || sleep 51',
        job_join_timeout=50,
    )

    for host, ranks in {"node3": [0], "node1": [1, 2], "node2": [3, 4, 5, 6]}.items():
        reports = sorted(mesh.result(host, "output", "exact").iterdir())
        assert [int(path.stem) for path in reports] == ranks
        for seen in (json.loads(path.read_text()) for path in reports):
            assert seen["argv"] == arguments
            assert (
                seen["env"].items()
                >= {**environment, "TOKEN": secret, "WORLD_SIZE": "7", "WIRETRAIN_HOST": host}.items()
            )
            assert (seen["cwd"], seen["prepared"]) == ("/job/src", f"{seen['user']} {secret}")
        assert "hunter2" not in json.dumps(mesh.inspect(host))
        assert (
            mesh.lab.host(host)
            .run(f"grep -rl hunter2 {STATE}/control {STATE}/data/jobs/exact/logs", check=False)
            .stdout
            == ""
        )
    assert "the token is ********" in outcome.stdout
    assert "hunter2" not in outcome.text
    assert "second-line" not in outcome.text


def test_torch_features_and_accelerate_run_unchanged(fleet):
    wheels = fleet.folder / "wheels"
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        "--python-version=3.11",
        "-d",
        wheels,
    ]
    subprocess.run([*download, "--no-deps", "accelerate"], check=True)  # Or it would fetch a CUDA torch.
    subprocess.run([*download, "huggingface_hub", "packaging", "psutil", "pyyaml", "safetensors"], check=True)
    urls = [fleet.lab.services.publish(wheel, wheel.name) for wheel in wheels.iterdir()]
    (fleet.folder / "requirements.txt").write_text("\n".join(["--no-index", *urls]))
    fleet.use("node1", "node2")
    variables = {
        "node_packages": ["g++", "python3-dev"],
        "node_requirements": "requirements.txt",
        "job_src": str(JOBS),
    }

    features = fleet.play("site", **variables, job_script="features.py").stdout
    for part in ("extra group", "send and recv", "DataLoader workers", "spawn", "DDP", "compile", "rpc"):
        assert f"[node1 rank0] passed: {part}" in features
        assert f"[node2 rank1] passed: {part}" in features
    assert (
        "learnt on 2 processes, 16 batches each"
        in fleet.play("train", **variables, job_script="accelerated.py").stdout
    )


def test_a_coordinator_holds_the_rendezvous_and_does_not_train(mesh):
    mesh.use("node2", "node3", extra=f"[coordinator]\nnode1 ansible_host={mesh.lab.host('node1').address}")
    output = mesh.play("train", job_name="coordinated", job_script="minimal.py").stdout
    assert "[node2 rank0] rank 0 weights" in output
    assert "[node3 rank1] rank 1 weights" in output
    assert "[node1 rank" not in output
    assert mesh.job("node3")["leader"] == "node1"
