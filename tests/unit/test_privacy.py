"""Private files stay on the controller, in a launch and in a push."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import source, upload

KEY = "-----BEGIN {} KEY-----\n".format("OPENSSH PRIVATE")  # In two parts, for scanners of secrets.
PRIVATE = {
    ".env": "",
    "deep/.env.local": "",
    ".ssh/config": "",
    ".git/HEAD": "",
    "cloud.pem": KEY,
    "id_rsa": "",
    "deploy_key": KEY,
    "id_work": KEY,
}
PUBLIC = {"train.py": "", ".env.example": "", "ca.pem": "-----BEGIN CERTIFICATE-----", "deep/keys.py": KEY}


def launched(folder, include=(), leave_out=()):
    scanned = source.scan(folder, include=list(include), leave_out=leave_out)
    return {name for name, entry in scanned.files.items() if entry["digest"]}, scanned.left_out


def pushed(folder, include=(), leave_out=()):
    scanned = upload.scan(folder, include=list(include), leave_out=leave_out)
    return set(scanned["files"]), scanned["left_out"]


@pytest.fixture
def project(tmp_path):
    for name, text in (PRIVATE | PUBLIC).items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "project"


@pytest.mark.parametrize("send", [launched, pushed])
@pytest.mark.parametrize("include", [[], ["*"], ["deep/"], ["**"]])
def test_they_are_left_out_and_listed_whatever_takes_all_files(project, send, include):
    sent, left_out = send(project, include)

    assert sent == PUBLIC.keys()
    assert set(left_out) >= {".env", "deep/.env.local", ".ssh/", "cloud.pem", "id_rsa"}


@pytest.mark.parametrize("send", [launched, pushed])
def test_one_that_is_named_on_purpose_is_sent_but_never_one_that_ansible_reads(project, send):
    sent, _ = send(project, [".git", "*.pem", ".env"], leave_out={project / ".env"})

    assert sent - PUBLIC.keys() == {".git/HEAD", "cloud.pem"}


def test_a_push_follows_no_link_into_a_private_place(project, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, target in {"keys": ".ssh", "one": ".ssh/config", "settings": ".env", "all": "."}.items():
        (folder / name).symlink_to(project / target)

    sent, left_out = pushed(folder)

    assert sent == {f"all/{name}" for name in PUBLIC}
    assert {"keys/", "one", "settings", "all/.ssh/"} <= set(left_out)


def test_a_private_folder_that_is_itself_pushed_is_named_on_purpose(project):
    assert pushed(project / ".git")[0] == {"HEAD"}
