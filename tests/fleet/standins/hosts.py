"""Turns lab hosts into other kinds of host. Only a reinstall turns them back."""

import json
from base64 import b64encode

from . import repositories
from .repositories import HERE


def install_driver(host, version="580.65.06", capability="9.0"):
    host.put("/usr/bin/nvidia-smi", (HERE / "nvidia/nvidia-smi").read_bytes(), 0o755)
    host.put("/etc/stand-in-driver", f"{version} {capability}\n")


def gpus_asked_of_hook(host):
    return host.run("cat /var/log/stand-in-hook").stdout


def remove_docker(lab, host):
    """Its settings and data stay: they hold the lab's resolver and node image."""
    host.run(
        "service docker stop && apt-mark manual containerd runc tini && dpkg --remove docker.io docker-cli"
    )
    host.run(repositories.apt_script(repositories.for_hosts(lab)) + " && rm -r /var/lib/apt/lists/*")


def configure_engine(host, settings):
    path = "/etc/docker/daemon.json"
    host.put(path, json.dumps(json.loads(host.run(f"cat {path}").stdout) | settings))
    host.restart_engine()


def behind_proxy(lab, host, *, password):
    """Only a stand-in for a proxy, on the host itself, can then reach the lab's packages. Return its URL."""
    login = b64encode(f"ada:{password}".encode()).decode()
    host.put(
        "/etc/nginx/proxy.conf",
        f"""user www-data; events {{}} http {{ server {{ listen 3128; location / {{
            if ($http_proxy_authorization != "Basic {login}") {{ return 407; }}
            proxy_pass http://{lab.services.address};
        }} }} }}""",
    )
    url, refuse = f"http://ada:{password}@{host.address}:3128", "-p tcp --dport 80 -j REJECT"
    host.put("/etc/environment", f'http_proxy="{url}"\n')
    host.put("/etc/apt/apt.conf.d/proxy", f'Acquire::http::Proxy "{url}";\n')
    host.run(
        "nginx -c /etc/nginx/proxy.conf"
        f" && iptables -I OUTPUT -m owner ! --uid-owner www-data {refuse} && iptables -I DOCKER-USER {refuse}"
    )
    return url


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
