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
        with host.power:  # Its mirror writes as it quits.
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
    host.stop_request = {"launch": "simulated", "reason": "stopped on request"}


def split(fleet, host):
    """The network falls into two sides."""
    hosts = list(fleet.hosts.values())
    side = {host, fleet.random.choice(hosts)}
    spoil(fleet, fleet.network.cuts, [(a, b) for a in hosts for b in hosts if a in side and b not in side])


def strike_the_leader(fleet, host):
    """Whoever that is by now."""
    leader = next((each for each in fleet.hosts.values() if each.job and each.job.leads), host)
    fleet.random.choice((crash, freeze, isolate, split))(fleet, leader)


def lose_one_host(fleet, host):
    """As the only fault of a running job with three hosts or more. It is most often the leader."""
    is_running = all(
        each.job and each.job.record["attempt"] and not each.job.ended for each in fleet.hosts.values()
    )
    if fleet.checks.faults.total() == 1 and is_running and len(fleet.hosts) > 2:
        host = fleet.random.choice((fleet.leader, fleet.leader, host))
        seconds = fleet.random.choice((math.inf, fleet.launch["peer_timeout"] + fleet.random.uniform(8, 12)))
        fleet.is_calm, fleet.steps = True, 30  # The job outlasts the host's absence.
        fleet.checks.loses(host, for_good=seconds == math.inf)
        if fleet.random.random() < 0.5:
            host.crash(seconds)
        else:
            spoil(
                fleet,
                fleet.network.cuts,
                [(host, h) for h in fleet.hosts.values() if h is not host],
                seconds=seconds,
            )


def _link_of(fleet, host):
    others = [other for other in fleet.hosts.values() if other is not host]
    return host, fleet.random.choice(others if host is fleet.leader else [fleet.leader, *others])


def spoil(fleet, counter, links, *, both_ways=True, seconds=None):
    """No one can tell which end of a link is at fault."""
    pairs = [(one.name, other.name) for one, other in links]
    for pair in pairs:
        fleet.checks.excuse(*pair)
    pairs += [pair[::-1] for pair in pairs if both_ways]
    counter.update(pairs)
    fleet.timeline.after(seconds or duration(fleet), counter.subtract, pairs)


FAULTS = (
    *(kill_worker, crash, freeze, fill_disk, cut_power_in_mid_write) * 3,
    *(isolate, cut_link, deafen, delay, lose_checkpoint_disk, split) * 2,
    *(strike_the_leader, lose_one_host) * 3,
    stop,
)
