"""What a real ansible-playbook makes of typed values and of its own files. No host is contacted."""

import json
from pathlib import Path

import pytest
from ansible.parsing.vault import VaultLib, VaultSecret

from .test_inventory import refusal, run, write

# Shows what the planner gets, which no playbook of the collection does before it contacts the hosts.
PROBE = """
    import json, pathlib
    from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter.action import Action
    from ansible_collections.wiretrain.fleet.plugins.plugin_utils.run import survey

    class ActionModule(Action, connects=False):
        def perform(self, args):
            run = self.whole_run(with_endpoints=False)
            left_out = survey.inventory(run, "train")["source"]["left_out"]
            own = run.fleet.settings
            seen = [own.job_name, own.job_args, own.job_env, own.job_secrets, own.job_rdzv_conf, left_out]
            pathlib.Path("../seen").write_text(json.dumps(seen))
            return {}
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def test_numbers_arrive_as_typed_and_ansibles_own_files_stay_home():
    write("../action_plugins/probe.py", PROBE)
    write("../probe.yml", "[{hosts: gpus, gather_facts: false, tasks: [probe: {}]}]")
    write(
        "hosts",
        "[gpus]\na.example job_name=1.10 ansible_ssh_private_key_file=own ansible_ssh_extra_args='-i jump'",
    )
    for name in ("train.py", "own", "jump", "key", "password", "extra", "group_vars/other.yml"):
        write(name, "sesame")
    secret = VaultSecret(b"sesame")
    Path("hidden.yml").write_bytes(
        VaultLib([("default", secret)]).encrypt("job_secrets: {PIN: 0012}", secret)
    )
    write(
        "wiretrain.yml",
        """
        job_src: .
        job_script: train.py
        version: 2.50
        job_env: {VER: 1.10, SEED: 010, SAME: 1.1, OTHER: "{{ version }}", SUM: "{{ 1 + 1 }}"}
        job_args: [é, 007, 12:30, &rate 1.0e-4, *rate, 1_000, 0x10]
        """,
        newline="\r\n",
    )
    given = [
        "-e@wiretrain.yml",
        "-e@hidden.yml",
        "--private-key=key",
        "--ssh-common-args=-o IdentityFile=extra",
        "--vault-password-file=password",
    ]

    done = run(
        "ansible-playbook", "-i", "hosts", "../probe.yml", *given, '-e{"job_rdzv_conf": {"read_timeout":60}}'
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(Path("../seen").read_text()) == [
        "1.10",
        ["é", "007", "12:30", "1.0e-4", "1.0e-4", "1_000", "0x10"],
        {"VER": "1.10", "SEED": "010", "SAME": "1.1", "OTHER": "2.50", "SUM": "2"},
        {"PIN": "0012"},
        {"read_timeout": "60"},
        ["extra", "group_vars/", "hidden.yml", "hosts", "jump", "key", "own", "password", "wiretrain.yml"],
    ]


def test_near_misses_are_refused_unless_a_template_uses_them():
    write("hosts", "[gpus]\na.example MESH_PORT=1\nb.example mesh_prot=1")
    write("wiretrain.yml", "image: mine\nname: sweep\njob_name: '{{ name }}'")

    said = refusal("-i", "hosts", "-e", "job_compresion=diloco", "-e", '{"job_args": [0.1, 0.10]}')

    for meant in ("mesh_port", "node_image", "job_compression"):
        assert f"Did you mean {meant}?" in said
    assert "a.example: MESH_PORT means nothing" in said
    assert "b.example: mesh_prot means nothing" in said
    assert "job_name" not in said
    assert "job_args has a number that is spelled in several ways" in said
