from itertools import combinations

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import links
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.doctor import Doctor
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.problems import Problems
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.report import findings

from .factories import fleet, provisioned


def examined(hosts, *, routers=None, relayed=(), **variables):
    of_fleet = fleet(hosts, **variables)
    surveys = provisioned(of_fleet)
    for pair in links.pairs(list(hosts), hosts[0]):
        surveys[pair[0]]["supervisor"]["links"][pair[1]] = {"failed": None, "clock_ahead_s": 0, "rtt_ms": 20}
        relay = hosts[0] if pair in relayed else None
        for a, b in (pair, pair[::-1]):
            surveys[a]["supervisor"]["tunnel"]["peers"][b] = {
                "path": "relayed" if relay else "direct",
                "relay": relay,
                "endpoint": f"{(routers or {}).get(b, b + '.example')}:51820",
                "mtu": 1420,
                "path_mtu": 1420,
                "heard_age_s": None if relay else 0,
            }
    return Doctor(of_fleet, surveys)


def test_a_round_shares_no_host_no_relay_and_no_router():
    doctor = examined("abcdef", routers={"b": "home", "c": "home"}, relayed=[("e", "f")])
    rounds = [[(a, request["peer"]) for a, request in each.items()] for each in doctor.rounds()]

    assert sorted(pair for each in rounds for pair in each) == list(combinations("abcdef", 2))
    assert max(map(len, rounds)) > 1
    for each in rounds:
        used = [
            name for pair in each for name in {*"".join(pair).replace("c", "b"), *"a" * (pair == ("e", "f"))}
        ]
        assert len(used) == len(set(used))


def test_a_large_fleet_is_sampled_and_its_worst_links_are_shown(tmp_path):
    hosts = [f"h{number}" for number in range(40)]
    doctor = examined(hosts)
    rates = {way: 5 if "h7" in way else 900 for pair in doctor.probed for way in (pair, pair[::-1])}

    document = doctor.diagnose(rates=rates, reduced={}, errors=Problems(), controller={})

    assert len(doctor.probed) < 3 * len(hosts)
    assert [problem["hosts"] for problem in document["problems"]] == [["h7"]]
    assert "h7" in findings.text(document).splitlines()[1]
    assert findings.draw(document, tmp_path / "map.png")


def test_the_estimate_is_that_of_a_ring_at_the_slowest_links_pace():
    doctor = examined("abcd", doctor_parameters="25M")
    rates = {way: 1000 for pair in doctor.probed for way in (pair, pair[::-1])} | {
        ("b", "c"): 100,
        ("a", "c"): 1,
    }

    estimate = doctor.diagnose(rates=rates, reduced={}, errors=Problems(), controller={})["estimate"]

    # Six steps of 200 Mbit, and half a round trip for each.
    assert (estimate["seconds"], estimate["slowest"]) == (pytest.approx(6 * 2.01), ["b", "c"])


def test_the_worker_that_failed_is_named_and_not_those_that_waited_for_it():
    reduced = {
        "a": [{"state": "hung", "output": "waiting"}],
        "b": [{"state": "failed", "output": "CUDA error"}],
    }

    document = examined("ab").diagnose(rates={}, reduced=reduced, errors=Problems(), controller={})

    assert (document["ok"], document["all_reduce"]["ok"]) == (False, False)
    assert [(found["hosts"], "CUDA error" in found["message"]) for found in document["problems"]] == [
        (["b"], True)
    ]
