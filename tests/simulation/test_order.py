"""The order in which a Job does things, where a slow disk would make it matter."""

from .schedule import Schedule


def test_a_node_that_loses_its_lease_stops_its_workers_before_it_writes():
    fleet = Schedule(0)
    for host in sorted(fleet.hosts.values(), key=lambda host: host is not fleet.leader):
        host.boot()
    host, phases = fleet.hosts["b"], []
    while host.workers.phase != "running":
        fleet.timeline.advance()
    while host.job.record["state"] != "running":
        fleet.timeline.advance()
    host.save = lambda record: phases.append(host.workers.phase)

    fleet.network.cuts[fleet.leader.name, "b"] += 1
    host.frozen += 1  # So that one step finds both the lease over and something to write.
    fleet.timeline.after(fleet.launch["peer_timeout"] + 1, host.thaw)
    while not phases:
        fleet.timeline.advance()

    assert phases == ["stopping"]
