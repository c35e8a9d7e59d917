"""What goes wrong under a job. No controller runs meanwhile."""

from contextlib import contextmanager

from ..waiting import wait_for
from .checks import dropping
from .harness import STATE


def kill_workers(fleet, host, script):
    """Only the script's own processes, as the kernel would when memory runs out."""
    fleet.node(host, _signal("KILL", f"-u.*{script}"))


def kill_torchrun(fleet, host):
    """torchrun and all below it."""
    fleet.node(host, "kill -KILL -1", user=fleet.stored(host, "node.json")["user"])


def paused_workers(fleet, host, script):
    node = fleet.lab.host(host)
    stop, go = (
        f"docker exec wiretrain sh -c '{_signal(name, f'-u.*{script}')}'" for name in ("STOP", "CONT")
    )
    return node.changed(stop, go)


@contextmanager
def powered_off(fleet, host):
    fleet.lab.host(host).kill()
    try:
        yield
    finally:
        fleet.lab.host(host).start()


@contextmanager
def killed_container(fleet, host):
    fleet.lab.host(host).run("docker kill wiretrain")
    try:
        yield
    finally:
        fleet.lab.host(host).run("docker start wiretrain")


@contextmanager
def silenced(fleet, host):
    """Nothing of the mesh gets in or out."""
    node = fleet.lab.host(host)
    rule = f"FORWARD -o {node.uplink} -p udp -j DROP"
    with dropping(node), node.changed(f"iptables -t mangle -I {rule}", f"iptables -t mangle -D {rule}"):
        yield


def wipe_job(fleet, host, job):
    """All that the job has written on this host, and the copies that the host holds for the others."""
    data = f"{STATE}/data"
    fleet.lab.host(host).run(f"rm -rf {data}/src/out {data}/jobs/{job}@*/{{output,snapshots}}")


def await_attempt(fleet, number, *, on=None, leader="node1", seconds=150):
    """Wait until this attempt or a later one runs, and return the record."""

    def running():
        job = fleet.job(leader)
        assert job["state"] not in ("failed", "stopped", "succeeded"), job
        trainers = {host for host, node in job["nodes"].items() if node["procs"]}
        return (
            job["state"] == "running" and job["attempt"] >= number and trainers == set(on or trainers) and job
        )

    return wait_for(running, f"attempt {number} on {on or 'all nodes'}", seconds)


def _signal(name, pattern):
    """The node image has no pkill. The brackets keep this command from matching itself."""
    found = f'grep -lae "[{pattern[0]}]{pattern[1:]}" /proc/[0-9]*/cmdline | cut -d/ -f3'
    return f"for pid in $({found}); do [ $pid = $$ ] || kill -{name} $pid; done; true"
