"""Code goes to the hosts, and results come back."""

import json
import re
import subprocess
import sys

from .harness import STATE

WRITER = """
    import os, subprocess
    from pathlib import Path

    Path("out").mkdir(exist_ok=True)
    with open("out/runs.txt", "a") as runs:
        runs.write(subprocess.check_output(["./version.sh"], text=True))
    Path("/job/output/listing.txt").write_text(" ".join(sorted(os.listdir())))
"""
LARGE_BYTES = 3 << 30
# Runs a command and prints the peak memory, in KiB, of the largest process under it.
PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def test_a_later_sync_sends_only_changes_and_keeps_what_the_job_wrote(mesh):
    mesh.use("node1")
    files = {
        ".gitignore": "*.bin\n",
        "needed.bin": "1" * (300 << 10),  # Too much to be sent whole.
        "ignored.bin": "2",
        "old.txt": "3",
        "version.sh": "#!/bin/sh\necho one",
    }
    job = {
        "job_name": "sync",
        "job_src": mesh.code(main=WRITER, **files),
        "job_script": "main.py",
        "job_include": ["needed.bin"],
        "job_resume": "always",
    }
    source = mesh.folder / "src"
    (source / "version.sh").chmod(0o755)
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@wiretrain.example"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *step], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    first = mesh.play("train", **job).stdout
    assert (
        mesh.result("node1", "output/listing.txt", "sync").read_text()
        == ".gitignore main.py needed.bin old.txt out version.sh"
    )
    assert "Left on node1 (job_fetch can name them): src/out/runs.txt\n" in first

    (source / "old.txt").unlink()
    (source / "version.sh").write_text("#!/bin/sh\necho two")
    second = mesh.play("train", "-v", **job, job_fetch=["out/*.txt", "listing.txt"]).stdout
    assert re.search(r'"sent_files": (\d+)', second)[1] == "1"
    assert mesh.result("node1", "src/out/runs.txt", "sync").read_text() == "one\ntwo\n"
    assert "old.txt" not in mesh.result("node1", "output/listing.txt", "sync").read_text()

    launches = [
        json.loads(path.read_text())
        for path in sorted(mesh.result("node1", "logs", "sync").glob("*/launch.json"))
    ]
    assert [launch["commit"] for launch in launches] == [commit, f"{commit}-dirty"]
    assert all("@" in launch["started_by"] for launch in launches)


def test_fetch_streams_a_large_file_once_and_logs_stay_bounded(mesh):
    mesh.use("node1")
    flood = f"""
        import os
        with open("/job/output/large.bin", "wb") as large:
            large.seek({LARGE_BYTES} - 3)
            large.write(b"end")
        os.symlink("/etc/shadow", "/job/output/file-link")
        os.symlink("/etc", "/job/output/folder-link")
        print("first line")
        for _ in range(20_000):
            print("x" * 1000)
        print("last line")
    """
    job = {
        "job_name": "large",
        "job_src": mesh.code(flood=flood),
        "job_script": "flood.py",
        "job_log_limit": "1m",
    }
    mesh.play("train", **job, job_wait=False)
    mesh.await_job("succeeded")
    output = mesh.result("node1", "output", "large")
    try:
        fetched = mesh.run([sys.executable, "-c", PEAK_MEMORY, *mesh.playbook_command("fetch")]).stdout
        assert int(fetched.split()[-1]) < 300 << 10
        assert [path.name for path in output.iterdir()] == ["large.bin"]
        assert "not followed): output/file-link, output/folder-link" in fetched
        with (output / "large.bin").open("rb") as large:
            large.seek(LARGE_BYTES - 4)
            assert large.read() == b"\0end"
        assert "0 new file(s)" in mesh.cli("fetch").stdout
    finally:
        (output / "large.bin").unlink(missing_ok=True)
        mesh.lab.host("node1").run(f"rm {STATE}/data/jobs/large@*/output/large.bin")

    log = "".join(
        path.read_text() for path in sorted(mesh.result("node1", "logs", "large").glob("*/output-*.log"))
    )
    assert len(log) <= 1.01 * (1 << 20)
    assert "first line" in log
    assert "last line" in log
