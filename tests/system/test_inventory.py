"""Inventories as people write them, through `wiretrain plan`, which contacts no host.

A run costs seconds, so each test packs many cases into one inventory.
"""

import codecs
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from ansible.parsing.vault import VaultLib, VaultSecret

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, *, start=b"", newline="\n"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start + textwrap.dedent(text).lstrip("\n").replace("\n", newline).encode())
    return path


def run(*command):
    program, *arguments = map(str, command)
    return subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        # A wide terminal, so that no message is wrapped.
        env=os.environ | {"COLUMNS": "1000", "ANSIBLE_SSH_ARGS": "-F none"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def plan(*arguments):
    """Return (host, last byte of the address, node rank, endpoint) for each node, and the warnings."""
    done = run("wiretrain", "plan", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    nodes = json.loads(done.stdout)["nodes"]
    rows = [(n["host"], int(n["address"].split(".")[3]), n["node_rank"], n["endpoint"]) for n in nodes]
    return rows, done.stderr


def refusal(*arguments):
    done = run("wiretrain", "plan", "--json", *arguments)
    assert done.returncode != 0
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    return done.stderr


def vaulted(text):
    secret = VaultSecret(b"sesame")
    return json.dumps(VaultLib([("default", secret)]).encrypt(text, secret).decode())


def test_ini_from_windows_with_ranges_child_groups_and_ssh_aliases():
    write("ssh config", "Host alias\n  HostName Real.example\nHost inner\n  HostName 10.77.0.5\n")
    write(
        "hosts",
        """
        # Saved by Notepad.
        [GPUs:children]
        west
        east

        [west]
          w[09:10].example  \t
        alias mesh_port=" 51821 " mesh_address=10.100.10.200
        inner ansible_ssh_extra_args="-J jump.example"

        [east]
        räck/1_Gpu ansible_host=" odd.example " node_gpu_devices=0,2
        six ansible_host=2001:db8::6 job_procs='"2"' node_recreate=Yes
        attic mesh_endpoint=NONE
        with-port.example:2222

        [Coordinator]
        hub mesh_endpoint=Hub.Example:4000 node_gpus=0

        [all:vars]
        ansible_ssh_common_args = -F 'ssh config'
        mesh_mtu = Auto
        job_args = --title "a b"
        my_own_setting = 1
        """,
        start=codecs.BOM_UTF8,
        newline="\r\n",
    )

    nodes, warnings = plan("-i", "hosts")

    assert nodes == [
        ("w09.example", 1, 0, "w09.example:51820"),
        ("w10.example", 2, 1, "w10.example:51820"),
        ("alias", 200, 2, "real.example:51821"),
        ("inner", 3, 3, "10.77.0.5:51820"),
        ("räck/1_Gpu", 4, 4, "odd.example:51820"),
        ("six", 5, 5, "[2001:db8::6]:51820"),
        ("attic", 6, 6, None),
        ("with-port.example", 7, 7, "with-port.example:51820"),
        ("hub", 8, None, "hub.example:4000"),
    ]
    assert "my_own_setting" not in warnings


def test_folder_of_yaml_and_a_script_with_vaulted_and_templated_values():
    write("password", "sesame\n")
    write(
        "real/1-static.yml",
        f"""
        workers:
          hosts:
            zed:
              ansible_host: "{{{{ inventory_hostname }}}}.{{{{ domain }}}}"
              mesh_port: !vault {vaulted("4001")}
            amy:
              ansible_host: !vault {vaulted("amy.example")}
              mesh_port: "{{{{ hostvars.zed.mesh_port | int + groups.workers | length }}}}"
              mesh_address:
            nil.example: {{mesh_port: null, mesh_endpoint: null, node_recreate: "off"}}
        gpus:
          hosts: {{not-this-group.example: }}
        """,
        start=codecs.BOM_UTF8,
        newline="\r\n",
    )
    listing = {
        "workers": ["cloud"],
        "boss": ["hub.example"],
        "_meta": {
            "hostvars": {"cloud": {"ansible_host": "10.77.0.9", "node_gpus": "4", "mesh_port": "4100"}}
        },
    }
    write("real/2-cloud", f"#!/bin/sh\necho '{json.dumps(listing)}'\n").chmod(0o755)
    write("real/notes.md", "Ansible does not look at [this].")
    write("real/group_vars/all.yml", f"domain: example\njob_secrets:\n  TOKEN: !vault {vaulted('{{ raw')}\n")
    write("real/host_vars/hub.example.yml", "mesh_address: \"10.100.10.{{ groups['all'] | length }}0\"\n")
    Path("link").symlink_to("real")

    nodes, _ = plan(
        *("-i", "./link/", "--vault-password-file", "password"),
        *("-e", "mesh_trainer_group=workers", "-e", "mesh_coordinator_group=Boss"),
    )

    assert nodes == [
        ("zed", 1, 0, "zed.example:4001"),
        ("amy", 2, 1, "amy.example:4005"),
        ("nil.example", 3, 2, "nil.example:51820"),
        ("cloud", 4, 3, "10.77.0.9:4100"),
        ("hub.example", 60, None, "hub.example:51820"),
    ]


def test_all_mistakes_are_reported_together_and_show_no_secret():
    write(
        "hosts.yml",
        f"""
        all:
          vars: {{mesh_subnet: 10.100.10.0/29}}
        gpus:
          hosts:
            a.example: {{mesh_address: 10.100.10.2, mesh_port: 70000, mesh_endpoint: "http://a.example"}}
            b.example: {{mesh_address: 10.100.10.2, job_name: other, mesh_endpoint: "b.example:0"}}
            c: {{ansible_host: twin.example, node_gpus: 0, job_secrets: {{T: "x{{{{ hunter2 }}}}"}}}}
            d: {{ansible_host: twin.example, job_secrets: hunter2, node_user: "{{{{ nobody }}}}"}}
            e: {{ansible_host: 127.0.0.1, node_registry_password: "{{{{ 1 hunter2"}}
            f.example: {{ansible_connection: winrm, job_secrets: {{T: [hunter2]}}}}
            g.example: {{job_secrets: {{T: !vault {vaulted("hunter2")}}}, job_compression: zip}}
            rack/7:
        coordinator:
          hosts: {{g.example: }}
        """,
    )

    report = refusal("-i", "hosts.yml")

    expected = [
        "a.example: mesh_port is 70000, but must be a whole number from 1 to 65535.",
        "a.example: mesh_endpoint is 'http://a.example', but must be `host`, `host:port`",
        "b.example: mesh_endpoint is 'b.example:0', but its port must be from 1 to 65535.",
        "a.example, b.example: mesh_address is 10.100.10.2 on each. Give each its own",
        "b.example: job_name differs from that of a.example, c, d",
        "c: node_gpus is 0, but other trainers use GPUs.",
        "c, g.example: job_secrets cannot be read",
        "c, d: each would be dialled at twin.example:51820. List a machine only once",
        "d: job_secrets must be a mapping.",
        "d: node_user cannot be read: 'nobody' is undefined",
        "e: node_registry_password cannot be read",
        "e: peers cannot dial 127.0.0.1. Set mesh_endpoint",
        "f.example: it runs Windows",
        "f.example: job_secrets has T as list, which can be spelled in several ways. Put it in quotes.",
        "g.example: job_compression is 'zip', but must be `none` or `fp16` or `bf16` or `powersgd` or",
        "g.example: both a trainer and the coordinator",
        "rack/7: the address that SSH connects to is no endpoint",
        "mesh_subnet 10.100.10.0/29 holds 6 hosts, and the inventory has 8. Use a /28",
    ]
    assert [line for line in expected if line not in report] == []
    assert "hunter2" not in report
    assert "mesh_endpoint is none" not in report


def test_sources_that_ansible_only_warns_of_stop_the_run(tmp_path):
    write("good", "[gpus]\na.example\n")
    write("half", "[gpus]\nb.example\nc.example node_gpus = 4\nd.example\n")
    write("folder/marked", "[gpus]\ne.example\n", start=codecs.BOM_UTF8)
    write("folder/host-first", "f.example mesh_port=4000\n[gpus]\nf.example\n", start=codecs.BOM_UTF8)
    write("folder/down", "#!/bin/sh\nexit 1\n").chmod(0o755)
    Path("wide").write_text("[gpus]\ng.example\n", encoding="utf-16")

    report = refusal(*(f"--inventory={name}" for name in ("good", "half", "folder", "wide", "absent")))

    expected = [
        f"cannot parse the inventory {tmp_path}/half",
        f"cannot parse the inventory {tmp_path}/folder/down",
        f"{tmp_path}/folder/marked, which starts with a byte-order mark",
        f"{tmp_path}/wide, which starts with a byte-order mark",
        "f.example: its line starts with a byte-order mark",
        f"{tmp_path}/absent does not exist",
    ]
    assert [line for line in expected if line not in report] == []
    assert f"{tmp_path}/good" not in report


def test_group_name_set_in_the_inventory_is_refused():
    write("hosts", "[workers]\na.example\n[all:vars]\nmesh_trainer_group=workers\n")

    assert "mesh_trainer_group has no effect in the inventory. Give it with -e." in refusal("-i", "hosts")


def test_too_many_hosts_are_refused_before_any_is_looked_at():
    write("hosts", "[gpus]\ngpu[1:2001].example mesh_port=none\n")

    report = refusal("-i", "hosts")

    assert "The inventory has 2001 hosts, and a mesh holds up to 2000." in report
    assert "mesh_port" not in report


def test_unedited_inventory_stops_the_bare_playbook_with_advice():
    done = run("ansible-playbook", ROOT / "playbooks/plan.yml", "-i", ROOT / "inventory/gpus")

    assert done.returncode != 0
    assert f"[gpus] has no hosts. List your GPU hosts under it in {ROOT}/inventory/gpus" in done.stdout


def test_one_host_plans_for_all_and_a_later_play_still_gets_them_all():
    write("hosts", "[gpus]\ngpu[1:3].example\n")
    write(
        "both.yml",
        """
        - ansible.builtin.import_playbook: wiretrain.fleet.plan
        - hosts: gpus
          gather_facts: false
          tasks:
            - ansible.builtin.debug: {msg: afterwards}
        """,
    )

    done = run("ansible-playbook", "-i", "hosts", "both.yml")

    assert done.returncode == 0, done.stdout
    assert (done.stdout.count("Publish the plan"), done.stdout.count("afterwards")) == (1, 3)
    assert len(plan("-i", "hosts", "--limit", "gpu2.example,gpu3.example")[0]) == 3


def test_a_mistake_is_reported_once_and_not_for_each_host_in_turn():
    write("hosts", "[gpus]\ngpu[1:3].example mesh_port=0\n")

    assert refusal("-i", "hosts").count("mesh_port") == 1


def test_example_inventory_plans_once_its_secrets_are_given():
    nodes, warnings = plan(
        "-i", ROOT / "inventory/example.yml", "-e", "vault_registry_password=a vault_hf_token=b"
    )

    assert nodes == [
        *((f"gpu{n}.cloud.example", n, n - 1, f"gpu{n}.cloud.example:51820") for n in range(1, 5)),
        ("workstation", 5, 4, "router.office.example:51900"),
    ]
    assert "Did you mean" not in warnings


@pytest.mark.parametrize(("given", "lost"), [("--lr 3e-4", "3e-4"), ("--lr=1 --steps=9", "--steps=9")])
def test_words_that_ansible_splits_off_a_value_are_refused_with_the_right_spelling(given, lost):
    write("hosts", "[gpus]\na.example\n")

    report = refusal("-i", "hosts", "-e", f"job_args={given}")

    assert f"'{lost}' would be lost" in report
    assert """-e "job_args='--lr 3e-4'\"""" in report


def test_words_that_become_variables_of_no_meaning_are_named():
    write("hosts", "[gpus]\na.example job_gloo_pieces=auto job_of_my_own=1\n")

    _, warnings = plan("-i", "hosts", "-e", "job_args=model=gpt lr=3", "-e", "job_epochs=3")

    assert "-e makes lr a variable, and no part of job_args" in warnings
    assert "job_epochs means nothing to wiretrain" in warnings
    assert "job_gloo_pieces means nothing to wiretrain" in warnings
    assert "job_of_my_own" not in warnings


def test_a_removed_variable_on_the_command_line_costs_only_one_warning():
    write("hosts", "[gpus]\na.example\nb.example\n")

    nodes, warnings = plan("-i", "hosts", "-e", "job_gloo_pieces=auto")

    assert len(nodes) == 2
    assert warnings.count("job_gloo_pieces means nothing to wiretrain") == 1


def test_invisible_mistakes_are_named_with_their_line(tmp_path):
    write("tab.yml", "gpus:\n  hosts:\n\ta.example:\n")
    write(
        "space.yml",
        "# A\u00a0comment.\ngpus:\n  hosts:\n    a.example:\u00a0{mesh_port: 1}\n    b.example:\n",
    )
    write("space.ini", "[gpus]\nc.example\u00a0mesh_port=1\n")
    write("upper.YML", "gpus:\n  hosts:\n    d.example:\n")
    write("open.yml", "gpus:\n  hosts: [a\n  vars: {}\n")

    said = refusal(*(f"-i{path}" for path in sorted(tmp_path.iterdir())))

    expected = [
        "tab.yml, so hosts or settings would be missing. Line 3 has a tab",
        f"Line 4 of {tmp_path}/space.yml has a no-break space",
        f"Line 2 of {tmp_path}/space.ini has a no-break space",
        "ends in .yml or .yaml, not .YML",
        "open.yml, so hosts or settings would be missing. Line 3 is not valid YAML",
    ]
    assert [words for words in expected if words not in said] == [], said
