"""What can go wrong. Each fault tells the checks which hosts may now be blamed."""

import math


def duration(fleet):
    """Short, close to a deadline, long, or for good."""
    lease, patience = fleet.launch["peer_timeout"], fleet.launch["recovery_timeout"]
    spans = [(0.5, 4), (lease - 3, lease + 1), (lease, lease + 8), (lease, lease + patience + 10)]
    return math.inf if fleet.random.random() < 0.05 else fleet.random.uniform(*fleet.random.choice(spans))


def kill_worker(fleet, host):
    if host.runs:
        fleet.checks.excuse(host.name)
        host.workers.fail("was killed by signal 9")


def crash(fleet, host):
    host.crash(duration(fleet))


def cut_power_in_mid_write(fleet, host):
    host.disk.writes_left = fleet.random.randrange(8)


def lose_checkpoint_disk(fleet, host):
    """Only once, and only where any two attempts share a second host that holds the checkpoint."""
    if fleet.may_lose_a_disk:
        fleet.may_lose_a_disk = False
        host.crash(fleet.random.uniform(1, 10))
        host.disk.wipe()


def freeze(fleet, host):
    fleet.checks.excuse(host.name)
    host.frozen += 1
    fleet.timeline.after(duration(fleet), host.thaw)


def fill_disk(fleet, host):
    fleet.checks.excuse(host.name)
    host.disk.full += 1
    fleet.timeline.after(duration(fleet), lambda: setattr(host.disk, "full", host.disk.full - 1))


def isolate(fleet, host):
    spoil(fleet, fleet.network.cuts, [(host, other) for other in fleet.hosts.values() if other is not host])


def cut_link(fleet, host):
    spoil(fleet, fleet.network.cuts, [_link_of(fleet, host)])


def deafen(fleet, host):
    """Its messages arrive, and the answers do not."""
    spoil(fleet, fleet.network.cuts, [_link_of(fleet, host)[::-1]], both_ways=False)


def delay(fleet, host):
    spoil(fleet, fleet.network.slow, [_link_of(fleet, host)])


def stop(fleet, host):
    host.stop_request = "stopped on request"


def _link_of(fleet, host):
    others = [other for other in fleet.hosts.values() if other is not host]
    return host, fleet.random.choice(others if host is fleet.leader else [fleet.leader, *others])


def spoil(fleet, counter, links, *, both_ways=True):
    """No one can tell which end of a link is at fault."""
    pairs = [(one.name, other.name) for one, other in links]
    for pair in pairs:
        fleet.checks.excuse(*pair)
    pairs += [pair[::-1] for pair in pairs if both_ways]
    counter.update(pairs)
    fleet.timeline.after(duration(fleet), counter.subtract, pairs)


FAULTS = (
    *(kill_worker, crash, freeze, fill_disk, cut_power_in_mid_write) * 3,
    *(isolate, cut_link, deafen, delay, lose_checkpoint_disk) * 2,
    stop,
)
