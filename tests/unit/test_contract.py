"""Documents and messages are checked where they enter, and those of earlier releases still open."""

import io
import json
import os
from pathlib import Path
from typing import Optional, TypedDict, Union, get_args, get_origin, is_typeddict

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import (
    jobs,
    mesh,
    messages,
    nodes,
    queue_entries,
    snapshots,
    transfers,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.documents import Format
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Refused
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import Invalid, validate
from ansible_collections.wiretrain.fleet.plugins.module_utils.host import wgconf

# Each folder holds documents as that release wrote them on a lab host. A name begins with its format's.
RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("*.*.*"))
STORED = [path for release in RELEASES for path in sorted(release.glob("*.json"))]
FORMATS = {
    "members": mesh.MEMBERSHIP,
    "tuning": mesh.TUNING,
    "node": nodes.NODE_RECORD,
    "order": jobs.ORDER,
    "launch": jobs.LAUNCH,
    "job": jobs.JOB_RECORD,
    "result": jobs.JOB_RECORD,
    "stop": jobs.STOP_REQUEST,
    "secrets": jobs.SECRETS,
    "synced": transfers.MANIFEST,
    "spec": nodes.SPEC,
    "login": nodes.LOGIN,
    "entry": queue_entries.QUEUE_ENTRY,
    "state": snapshots.SNAPSHOT_STATE,
}


class Size(TypedDict):
    sizes: dict[str, list[int]]
    note: Optional[str]  # noqa: UP045


def rename_bytes(document):
    document["sizes"] = document.pop("bytes")


def add_note(document):
    document["note"] = None


THIRD = Format(Size, migrations=(rename_bytes, add_note))


def format_of(path):
    return FORMATS[path.name.partition(".")[0]]


def unread_keys(kind, value):
    """The keys that the type does not name. Validation keeps those, but no code would read them."""
    if get_origin(kind) is Union:
        return min((unread_keys(each, value) for each in get_args(kind) if each is not type(None)), key=len)
    if is_typeddict(kind) and isinstance(value, dict):
        fields = kind.__annotations__
        return [
            found
            for key in value
            for found in (unread_keys(fields[key], value[key]) if key in fields else [key])
        ]
    if get_origin(kind) in (list, dict) and value:
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in unread_keys(get_args(kind)[-1], item)]
    return []


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_what_an_earlier_release_stored_opens_whole_and_is_stored_the_same(path):
    stored = format_of(path)
    document = stored.at(path).require()

    # `present` mattered only while the job ran, to count who might elect a leader.
    assert [key for key in unread_keys(stored.kind, document) if key != "present"] == []
    assert stored.encode(document) == path.read_bytes()


def test_every_stored_format_has_a_document_of_the_last_release():
    modules = (jobs, mesh, nodes, queue_entries, snapshots, transfers)
    stored = {each for module in modules for each in vars(module).values() if isinstance(each, Format)}
    unreleased = {transfers.RECEIPTS}

    assert stored == {format_of(path) for path in RELEASES[-1].glob("*.json")} | unreleased


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_supervisor_of_an_earlier_release_finds_the_same_peers_in_wg0_conf(release):
    def settings(text):
        return [line for line in text.splitlines() if not line.startswith("#")]

    rendered = wgconf.render(mesh.MEMBERSHIP.at(release / "members.json").require())

    assert settings(rendered) == settings((release / "wg0.conf").read_text())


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
        (b'{"verdict": null}\n', Refused, "answer to `heartbeat` is not valid: it lacks digest"),
        (b'{"verdict": nu', ConnectionError, "cut short"),
    ],
)
def test_an_answer_is_checked(line, error, message):
    with pytest.raises(error, match=message):
        messages.HEARTBEAT.read_answer(io.BytesIO(line))


def test_a_write_reaches_the_disk_before_its_name_and_its_name_before_it_returns(tmp_path, monkeypatch):
    synced = []
    path = tmp_path / "size.json"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.path.isdir(fd), path.exists())))

    THIRD.at(path).write({"sizes": {}, "note": None})

    assert synced == [(False, False), (True, True)]
