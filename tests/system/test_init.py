"""`wiretrain init` against a real sshd on loopback, judged by real ssh and ansible-inventory.

OpenSSH finds ~ in the password database and ignores $HOME, so every run names its own SSH config,
and that config names its own known_hosts.
"""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from wiretrain.init import init

INVENTORY = Path("inventory/gpus")
CONFIG = Path("ssh_config")
KNOWN_HOSTS = Path(".ssh/known_hosts")
OFFLINE = "ProxyCommand false"  # Neither resolves a name nor sends a packet.


def run(*command):
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@dataclass
class Server:
    folder: Path
    port: int

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def entry(self, key="ed25519", name=None):
        kind, base64, *_ = (self.folder / f"{key}.pub").read_text().split()
        return f"{name or f'[127.0.0.1]:{self.port}'} {kind} {base64}\n"

    def alias(self, name, *settings):
        return "\n".join([f"Host {name}", "HostName 127.0.0.1", f"Port {self.port}", *settings, ""])


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "These tests need sshd: install openssh-server."
    if os.geteuid() == 0:  # Debian leaves this folder to the service, which need not have started.
        Path("/run/sshd").mkdir(exist_ok=True)
    folder = tmp_path_factory.mktemp("sshd")
    kinds = {"ed25519": "ed25519", "ecdsa": "ecdsa", "rsa": "rsa", "user": "ed25519", "other": "ed25519"}
    for name, kind in kinds.items():
        run("ssh-keygen", "-q", "-N", "", "-t", kind, "-f", folder / name)
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        server = Server(folder, placeholder.getsockname()[1])
    settings = [
        f"ListenAddress {server.address}",
        *(f"HostKey {folder / kind}" for kind in ("ed25519", "ecdsa", "rsa")),
        f"AuthorizedKeysFile {folder / 'user.pub'}",
        "AuthenticationMethods publickey",
        "PermitOpen 127.0.0.1:*",
        "PidFile none",
        "StrictModes no",
        "UsePAM no",
    ]
    (folder / "config").write_text("\n".join(settings) + "\n")

    log = folder / "log"
    log.touch()
    with subprocess.Popen([program, "-D", "-E", log, "-f", folder / "config"]) as process:
        try:
            deadline = time.monotonic() + 30
            while "Server listening" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, sshd):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    defaults = [
        f"UserKnownHostsFile {tmp_path / KNOWN_HOSTS}",
        f"GlobalKnownHostsFile {tmp_path / 'global_known_hosts'}",
        f"IdentityFile {sshd.folder / 'user'}",
        "IdentityAgent none",
    ]
    CONFIG.write_text("\n".join(["Host *", *defaults, ""]))


def configure(*sections):
    CONFIG.write_text("\n".join([*sections, CONFIG.read_text()]))


def know(text):
    KNOWN_HOSTS.parent.mkdir()
    KNOWN_HOSTS.write_text(text)


def wiretrain_init(*args, config=CONFIG, answers=None, status=0):
    result = CliRunner().invoke(init, ["-F", str(config), *args], input=answers, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_ssh_trusts(host):
    run("ssh", "-F", CONFIG, "-oStrictHostKeyChecking=yes", "-oBatchMode=yes", host, "true")


def ansible_inventory():
    return json.loads(run(Path(sys.executable).with_name("ansible-inventory"), "-i", INVENTORY, "--list"))


def test_a_providers_ssh_line_becomes_a_host_that_ansible_reaches(sshd, monkeypatch):
    monkeypatch.setenv("ANSIBLE_SSH_ARGS", "-oControlPath=none")  # This home is too long for a socket's name.
    key = Path(shutil.copy(sshd.folder / "user", "my key")).absolute()
    user = getpass.getuser()

    wiretrain_init("ssh", f"{user}@127.0.0.1", "-p", str(sshd.port), "-i", "~/my key", "-L8080:a:80", "--yes")

    variables = ansible_inventory()["_meta"]["hostvars"]["gpu1"]
    assert [variables[f"ansible_{name}"] for name in ("host", "port", "user", "ssh_private_key_file")] == [
        *("127.0.0.1", sshd.port, user, str(key))
    ]
    run(Path(sys.executable).with_name("ansible"), "-i", INVENTORY, "gpus", "-m", "raw", "-a", "true")


def test_an_approved_key_is_the_one_shown_and_ssh_then_trusts_it(sshd):
    configure(sshd.alias("gpu-a"))
    output = wiretrain_init("gpu-a", answers="y\n")

    assert run("ssh-keygen", "-lf", sshd.folder / "ed25519.pub").split()[1] in output
    assert KNOWN_HOSTS.read_text() == sshd.entry()
    assert_ssh_trusts("gpu-a")


def test_ansible_reaches_an_alias_through_the_config_that_init_was_given(sshd):
    configure(sshd.alias("gpu-a"))
    config = CONFIG.rename("it's my #1 config")
    wiretrain_init("--yes", f"{getpass.getuser()}@gpu-a", config=config)

    ansible = Path(sys.executable).with_name("ansible")
    options = ["-e", "ansible_ssh_args=-oStrictHostKeyChecking=yes"]  # Leaves no control master behind.
    assert "gpu-a | CHANGED" in run(ansible, "-i", INVENTORY, "gpus", "-m", "raw", "-a", "true", *options)


def test_ansible_reads_back_every_form_of_host_in_order():
    configure(OFFLINE)
    expected = {
        "z.example": ("z.example", {}),
        "me@corp@b.example:2222": ("b.example", {"user": "me@corp", "port": 2222}),
        "2001:db8::1": ("host-2001-db8--1", {"host": "2001:db8::1"}),
        "1e3@[2001:DB8::2]:22": ("host-2001-db8--2", {"host": "2001:db8::2", "user": "1e3", "port": 22}),
        "nat.example:2201": ("nat.example-2201", {"host": "nat.example", "port": 2201}),
        "nat.example:2202": ("nat.example-2202", {"host": "nat.example", "port": 2202}),
        "localhost": ("host-localhost", {"host": "localhost"}),
    }
    wiretrain_init(*expected, "--coordinator", "hub.example")

    inventory = ansible_inventory()
    assert inventory["gpus"]["hosts"] == [name for name, _ in expected.values()]
    assert inventory["coordinator"]["hosts"] == ["hub.example"]
    for name, variables in expected.values():
        assert inventory["_meta"]["hostvars"][name] == {
            "ansible_ssh_common_args": f"-F {CONFIG.resolve()}",
            **{f"ansible_{key}": value for key, value in variables.items()},
        }


def test_included_settings_decide_where_and_how_a_key_is_kept(sshd):
    file = Path("my keys/hosts").absolute()
    settings = [
        "HostKeyAlias stable",
        "HashKnownHosts yes",
        f'UserKnownHostsFile "{file}" {file.parent.parent}/b',
    ]
    Path("included").write_text(sshd.alias("gpu-a", "HostKeyAlgorithms rsa-sha2-512", *settings))
    configure(f"Include {Path('included').absolute()}")
    wiretrain_init("--yes", "gpu-a")

    assert file.read_text().startswith("|1|")
    assert "ssh-rsa" in run("ssh-keygen", "-F", "stable", "-f", file)
    assert "gpu-a: known" in wiretrain_init("--force", "gpu-a")
    assert_ssh_trusts("gpu-a")


def test_existing_lines_are_kept_byte_for_byte(sshd):
    before = "# mine\nnot a key\n" + sshd.entry("other", "@cert-authority *.example").rstrip()
    know(before)
    wiretrain_init("--yes", sshd.address)

    assert KNOWN_HOSTS.read_text() == f"{before}\n{sshd.entry()}"


@pytest.mark.parametrize(("key", "name"), [("ed25519", None), ("ecdsa", None), ("rsa", "[127.0.0.?]:*")])
def test_a_known_key_of_any_kind_needs_no_approval(sshd, key, name):
    know(sshd.entry(key, name))

    assert f"{sshd.address}: known" in wiretrain_init(sshd.address)
    assert KNOWN_HOSTS.read_text() == sshd.entry(key, name)


def test_the_system_wide_file_counts(sshd):
    Path("global_known_hosts").write_text(sshd.entry())

    assert f"{sshd.address}: known" in wiretrain_init(sshd.address)
    assert not KNOWN_HOSTS.exists()


def test_a_host_under_a_certificate_authority_is_left_to_ssh(sshd):
    know(sshd.entry("other", "@cert-authority *"))

    assert "certificate authority" in wiretrain_init("--yes", sshd.address)
    assert KNOWN_HOSTS.read_text() == sshd.entry("other", "@cert-authority *")


@pytest.mark.parametrize("file", ["none", os.devnull])
def test_a_config_that_keeps_no_keys_is_pointed_out(sshd, file):
    configure(f"UserKnownHostsFile {file}")

    assert "cannot be kept" in wiretrain_init("--yes", sshd.address)


@pytest.mark.parametrize("answers", ["n\n", "\n", ""])
def test_a_key_that_is_not_approved_is_not_trusted(sshd, answers):
    wiretrain_init(sshd.address, answers=answers, status=1)

    assert not KNOWN_HOSTS.exists()
    assert not INVENTORY.exists()


def test_a_changed_key_is_an_error_with_a_remedy_that_works(sshd):
    configure(sshd.alias("gpu-a"))
    know(sshd.entry("other"))
    output = wiretrain_init("--yes", "gpu-a", status=1)

    assert "gpu-a: its host key has changed" in output
    assert KNOWN_HOSTS.read_text() == sshd.entry("other")
    run(*shlex.split(output.partition("run: ")[2].splitlines()[0]))
    assert "gpu-a: new" in wiretrain_init("--yes", "gpu-a")


def test_a_revoked_key_is_refused_although_it_is_known(sshd):
    know(sshd.entry() + sshd.entry(name="@revoked *"))

    assert "is revoked" in wiretrain_init("--yes", sshd.address, status=1)


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_host_is_named_and_still_written(listening):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        port = dead.getsockname()[1]
        output = wiretrain_init("--timeout=0.3", f"127.0.0.1:{port}")

    assert f"127.0.0.1:{port}: unreachable" in output
    assert f"ansible_port={port}" in INVENTORY.read_text()


def test_jump_hosts_are_approved_once_and_before_the_hosts_behind_them(sshd):
    configure(
        sshd.alias("gpu-a", "HostKeyAlias a", f"ProxyJump outer,{getpass.getuser()}@inner"),
        sshd.alias("gpu-b", "HostKeyAlias b", "ProxyJump outer"),
        sshd.alias("inner", "HostKeyAlias inner"),
        sshd.alias("outer", "HostKeyAlias outer"),
    )
    wiretrain_init("gpu-a", "gpu-b", answers="y\n" * 4)

    assert [line.split()[0] for line in KNOWN_HOSTS.read_text().splitlines()] == ["outer", "inner", "a", "b"]
    assert_ssh_trusts("gpu-a")


def test_a_declined_jump_host_is_not_used(sshd):
    configure(sshd.alias("gpu-a", "HostKeyAlias a", "ProxyJump gate"), sshd.alias("gate"))

    assert "gpu-a: not contacted" in wiretrain_init("gpu-a", answers="n\n", status=1)


def test_a_proxy_command_gets_its_tokens(sshd):
    know(sshd.entry(name="gpu-a-gate"))
    configure(
        sshd.alias("gpu-a", f"ProxyCommand ssh -F {CONFIG} -oUpdateHostKeys=no -W %h:%p %n-gate"),
        sshd.alias("gpu-a-gate", "HostKeyAlias gpu-a-gate"),
    )
    wiretrain_init("--yes", "gpu-a")

    assert KNOWN_HOSTS.read_text().endswith(sshd.entry())


def test_a_failing_proxy_is_quoted():
    configure("ProxyCommand sh -c 'echo token expired >&2'")

    assert "(token expired)" in wiretrain_init("a.example")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("Nonsense yes", "Bad configuration option"),
        ("Host a.example\nProxyJump b.example\nHost b.example\nProxyJump a.example", "lead back"),
    ],
)
def test_a_broken_ssh_config_is_explained(settings, message):
    configure(settings)

    assert message in wiretrain_init("a.example", status=1)


@pytest.mark.parametrize(
    "host",
    [
        *("", "-v", "-v@a.example", "a b.example", "a.example\n", "a.example#b", "x=1", "[gpus]"),
        *("{{x}}", "{{x}}@a.example", "gpu[1:4].example", "a.example:0", "a.example:65536", "a.example:ssh"),
    ],
)
def test_text_that_is_not_a_host_is_refused(host):
    configure(OFFLINE)

    assert "Invalid value" in wiretrain_init("--", host, status=2)
    assert not INVENTORY.exists()


def test_a_config_path_that_ansible_would_template_is_refused():
    configure(OFFLINE)

    assert "cannot hold" in wiretrain_init("a.example", config=CONFIG.rename("{{ x }}"), status=2)


@pytest.mark.parametrize(
    "again", [["a.example"], ["me@A.example:22"], ["alias"], ["--coordinator", "a.example"]]
)
def test_one_host_cannot_be_named_twice(again):
    configure(OFFLINE, "Host alias\nHostName a.example")

    assert "are the same host" in wiretrain_init("a.example", *again, status=2)


@pytest.mark.parametrize("text", ["[gpus]\nold.example\n", "[all:vars]\nmesh_port=1\n", "gpus:\n  hosts:\n"])
def test_an_inventory_in_use_is_replaced_only_by_force(text):
    configure(OFFLINE)
    Path("mine").write_text(text)

    assert "--force" in wiretrain_init("-o", "mine", "a.example", status=1)
    assert Path("mine").read_text() == text
    wiretrain_init("-o", "mine", "--force", "a.example")
    assert "[gpus]\na.example" in Path("mine").read_text()


def test_an_unedited_inventory_is_replaced():
    configure(OFFLINE)
    Path("mine").write_text("# Edit me.\n[gpus]  # trainers\n# b.example\n\n; spare\n[all:vars]\n")
    wiretrain_init("-o", "mine", "a.example")

    assert "[gpus]\na.example" in Path("mine").read_text()
