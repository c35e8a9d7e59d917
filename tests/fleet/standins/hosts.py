"""Turns lab hosts into other kinds of host. Only a reinstall turns them back."""

from . import repositories
from .repositories import HERE


def install_driver(host, version="580.65.06"):
    host.put("/usr/bin/nvidia-smi", (HERE / "nvidia/nvidia-smi").read_bytes(), 0o755)
    host.put("/etc/stand-in-driver", version)


def gpus_asked_of_hook(host):
    return host.run("cat /var/log/stand-in-hook").stdout


def remove_docker(lab, host):
    """Its settings and data stay: they hold the lab's resolver and node image."""
    host.run(
        "service docker stop && apt-mark manual containerd runc tini && dpkg --remove docker.io docker-cli"
    )
    host.run(repositories.apt_script(repositories.for_hosts(lab)) + " && rm -r /var/lib/apt/lists/*")


def enable_ufw(host):
    host.run("apt-get update -qq && apt-get install -qq ufw && ufw logging off && ufw allow 22/tcp")
    host.run("ufw --force enable")


def enable_firewalld(lab, host):
    host.run(repositories.apt_script(repositories.for_hosts(lab)))
    # The package brings an init that is not running, and which Ansible would take for the service manager.
    host.run("apt-get install -qq --no-install-recommends firewalld && rm /sbin/init")
    host.run("mkdir -p /run/dbus && dbus-daemon --system && firewalld")
    host.run("timeout 60 sh -c 'until firewall-cmd --state; do sleep 0.2; done'")


def become_rocky(lab, host):
    host.run(repositories.rocky_script(lab, repositories.for_hosts(lab)))
    host.run("chmod +x /etc/init.d/docker")  # The stand-in for Docker's RPM brings no service.


def become_rental(host):
    """A container as RunPod rents them: no Docker, and logins without the capabilities to run one."""
    host.run("service docker stop && rm /usr/bin/docker")
    host.run("start-stop-daemon --stop --retry=10 --pidfile /run/sshd.pid")
    host.run("setpriv --bounding-set=-sys_admin,-net_admin /usr/sbin/sshd")


def add_macos(host):
    """Return the variables that lead to a Python which says that it runs on macOS."""
    host.put("/opt/macos/sitecustomize.py", "import platform\nplatform.system = lambda: 'Darwin'\n")
    host.put("/opt/macos/python3", '#!/bin/sh\nPYTHONPATH=/opt/macos exec python3 "$@"\n', 0o755)
    return "ansible_python_interpreter=/opt/macos/python3"


def add_windows(host, user, complaint):
    """Return the variables that lead to a login shell which answers every command with the complaint."""
    host.put(f"/opt/{user}", f'#!/bin/sh\necho "{complaint}" >&2\nexit 1\n', 0o755)
    host.run(f"useradd -m -s /opt/{user} {user} && cp -r ~lab/.ssh ~{user} && chown -R {user} ~{user}")
    return f"ansible_user={user}"
