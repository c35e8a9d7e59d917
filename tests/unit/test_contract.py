"""Documents and messages are checked where they enter, and those of earlier releases still open."""

import json
import os
from pathlib import Path
from typing import Optional, TypedDict

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import (
    jobs,
    mesh,
    messages,
    nodes,
    snapshots,
    transfers,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.documents import Format
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, validate
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import wgconf

RELEASED = Path(__file__).parents[1] / "fixtures" / "0.3.0"
FORMATS = {
    "members.json": mesh.MEMBERSHIP,
    "tuning.json": mesh.TUNING,
    "node.json": nodes.NODE_RECORD,
    "order.json": jobs.ORDER,
    "launch.json": jobs.LAUNCH,
    "job.json": jobs.JOB_RECORD,
    "result.json": jobs.JOB_RECORD,
    "stop.json": jobs.STOP_REQUEST,
    "secrets.json": jobs.SECRETS,
    "synced.json": transfers.MANIFEST,
    "state.json": snapshots.SNAPSHOT_STATE,
}


class Size(TypedDict):
    sizes: dict[str, list[int]]
    note: Optional[str]  # noqa: UP045


def rename_bytes(document):
    document["sizes"] = document.pop("bytes")


def add_note(document):
    document["note"] = None


THIRD = Format(Size, migrations=(rename_bytes, add_note))


@pytest.mark.parametrize("name", FORMATS)
def test_what_release_0_3_0_stored_opens_whole_and_is_stored_the_same(name):
    content = (RELEASED / name).read_bytes()

    assert FORMATS[name].encode(FORMATS[name].decode(content, name=name)) == content


def test_every_stored_format_has_a_document_of_that_release():
    modules = (jobs, mesh, nodes, snapshots, transfers)
    stored = {each for module in modules for each in vars(module).values() if isinstance(each, Format)}

    assert stored - set(FORMATS.values()) == {nodes.LOGIN, nodes.SPEC}  # Which that release did not have.


def test_a_supervisor_of_that_release_finds_the_same_peers_in_wg0_conf():
    def settings(text):
        return [line for line in text.splitlines() if not line.startswith("#")]

    rendered = wgconf.render(mesh.MEMBERSHIP.at(RELEASED / "members.json").require())

    assert settings(rendered) == settings((RELEASED / "wg0.conf").read_text())


@pytest.mark.parametrize(
    "stored",
    [
        {"format": 1, "bytes": {"a": [1]}},
        {"format": 2, "sizes": {"a": [1]}},
        {"format": 3, "sizes": {"a": [1]}, "note": None},
    ],
)
def test_a_document_is_migrated_from_any_earlier_format_and_left_as_it_is(tmp_path, stored):
    (path := tmp_path / "size.json").write_text(json.dumps(stored))

    assert THIRD.at(path).read() == {"sizes": {"a": [1]}, "note": None}
    assert json.loads(path.read_text()) == stored


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "size.json is damaged: it is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "must be a mapping"),
        ("{}", "has no format number"),
        ('{"format": 1}', "is damaged: 'bytes'"),
        ('{"format": 3, "note": null}', "lacks sizes"),
        ('{"format": 3, "note": null, "sizes": {"a": [1, true]}}', r"sizes\.a\.1 must be a whole number"),
        ('{"format": 4}', "format 4, from a newer wiretrain"),
    ],
    ids=range(8),
)
def test_a_document_that_cannot_be_trusted_is_named(tmp_path, content, message):
    (tmp_path / "size.json").write_text(content)

    with pytest.raises(WiretrainError, match=message):
        THIRD.at(tmp_path / "size.json").read()


def test_a_key_from_a_later_release_is_kept_and_no_error_shows_a_value():
    assert validate(jobs.Secrets, {"secrets": {}, "later": 1}) == {"secrets": {}, "later": 1}
    with pytest.raises(Invalid) as refusal:
        validate(jobs.Secrets, {"secrets": {"TOKEN": ["hunter2"]}})
    assert str(refusal.value) == "secrets.TOKEN must be text"


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        (b'{"refused": "it has no launch"}\n', Refused, "it has no launch"),
        (b'{"verdict": null}\n', Refused, "answer to `report` is not valid: it lacks digest"),
        (b'{"verdict": nu', ConnectionError, "cut short"),
    ],
)
def test_an_answer_is_checked(line, error, message):
    with pytest.raises(error, match=message):
        messages.REPORT.decode(line)


def test_a_write_reaches_the_disk_before_its_name_and_its_name_before_it_returns(tmp_path, monkeypatch):
    synced = []
    path = tmp_path / "size.json"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.path.isdir(fd), path.exists())))

    THIRD.at(path).write({"sizes": {}, "note": None})

    assert synced == [(False, False), (True, True)]
