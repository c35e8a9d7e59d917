"""The short cut past `ssh -G` must never give another answer than ssh."""

import subprocess

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter import openssh

NAMES = ("gpu1", "GPU1", "gpu22.example", "other.example", "me@gpu1")


@pytest.mark.parametrize(
    ("config", "skipped"),
    [
        ("Host *\n  User me\n  # HostName x.example", True),
        ("Host git\n  HostName git.example", True),
        ("Host=gpu? !gpu2\nHOSTNAME = %h.example", True),
        ('Host "gpu1"\n  Hostname x.example\nHost *\n  Port 2', True),
        ("Host 'gpu1'\n  Hostname x.example", True),
        ("HostName %h.example", False),
        ("Host git\n  Port 2\nMatch originalhost gpu*\n  HostName x.example", False),
        ("Host gpu*\n  Include INCLUDED", False),
    ],
)
def test_names_lead_where_ssh_says(tmp_path, config, skipped):
    (tmp_path / "included").write_text("HostName included.example\n")
    (tmp_path / "config").write_text(config.replace("INCLUDED", str(tmp_path / "included")) + "\n")
    arguments = [f"-F {tmp_path / 'config'}"]

    for name in NAMES:
        said = subprocess.check_output(["ssh", "-TG", "-F", tmp_path / "config", name], text=True)
        assert f"\nhostname {openssh.destination(name, arguments)}\n" in said
    assert openssh.may_be_alias("other.example", arguments) != skipped


def test_a_host_name_among_the_arguments_counts():
    assert openssh.destination("gpu1", ["-F /dev/null -o HostName=x.example"]) == "x.example"
