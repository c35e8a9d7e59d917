"""Real supervisors that lose their leader, and what a job's programs can reach through them."""

import pytest

from .pair import supervised
from .test_launches import WAITS, release

ELASTIC = {"min_nodes": 1, "max_restarts": 3, "peer_timeout": 5, "stop_grace": 1}
CUT = ("OUTPUT", "-o", "wg0", "-j", "DROP")


@pytest.fixture
def trio(tmp_path):
    with supervised(tmp_path, hosts="abc") as supervisors:
        yield supervisors


def trains_on(hosts):
    return lambda status: status["job"]["state"] == "running" and "".join(status["job"]["nodes"]) == hosts


def test_a_job_outlives_a_leader_that_is_cut_off_and_takes_it_back(trio):
    a, b, _ = trio
    trio.launch(WAITS, **ELASTIC)
    for each in trio:
        each.await_job("running")

    a.node.run("iptables", "-I", *CUT)
    without = b.wait_for("a world without a", trains_on("bc"))["job"]
    alone, trains_alone = a.status(), a.node.succeeds("pgrep", "--full", "train.py")
    a.node.run("iptables", "-D", *CUT)
    b.wait_for("a's return", trains_on("abc"))
    release(trio)

    assert (without["leader"], without["restarts"][0]["cause"][:17]) == ("b", "a: silent for 5 s")
    assert (alone["job"]["state"], alone["job"]["attempt"]) == ("restarting", 1)
    assert (trains_alone, alone["activity"]["workers"]) == (False, [])
    assert {key: trio.outcome()[key] for key in ("state", "leader")} == {"state": "succeeded", "leader": "b"}


@pytest.mark.long
def test_the_end_of_a_job_that_cannot_restart_is_told_although_its_leader_is_lost(trio):
    a, b, c = trio
    trio.launch(WAITS, peer_timeout=5, notify="echo $WIRETRAIN_STATE: $WIRETRAIN_REASON")
    for each in trio:
        each.await_job("running")

    a.signal("STOP")

    b.await_log("notify failed: a: silent for 5 s")
    assert c.await_job("failed")["failure"]["host"] == "a"


REACHES = """
    import json, socket

    def ask(peer, service, **call):
        with socket.socket(socket.AF_UNIX) as gateway:
            gateway.connect("\\0wiretrain/gateway")
            for line in ({{"op": "dial", "peer": peer, "service": service, "timeout": 30}}, call):
                gateway.sendall(json.dumps({{"version": 1, **line}}).encode() + b"\\n")
            print(service, gateway.makefile().read().strip()[:80].split("\\n"))

    ask("{other}", "store", op="blobs", digests={digests})
    ask("{own}", "store", op="blobs", digests={digests})
    ask("{other}", "mirror", op="state")
    ask("{own}", "supervisor", op="echo")
"""


def test_a_jobs_programs_reach_neither_another_jobs_checkpoint_nor_a_supervisors_own_calls(pair):
    nodes = pair.plan.launch["nodes"]
    saves = "import os; os.makedirs('out'); open('out/ckpt.json', 'w').write('private')"
    pair.launch(saves, checkpoint_dir="/job/src/out", name="other")
    assert pair.outcome()["state"] == "succeeded"
    digests = [blob.name for blob in (pair.a.data.snapshots("other") / "blobs").iterdir()]
    own, other = (node["address"] for node in nodes.values())

    pair.launch(REACHES.format(own=own, other=other, digests=digests), nodes={"a": nodes["a"]})

    assert (pair.outcome()["state"], len(digests)) == ("succeeded", 1)
    assert f"{other} has no store for this job" in pair.a.log
    assert "store ['{}']" in pair.a.log  # Its own store, which lacks that blob.
    assert f"{other} has no mirror for this job" in pair.a.log
    assert f"{own} has no supervisor for this job" in pair.a.log
