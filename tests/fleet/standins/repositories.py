"""Package repositories that only the tests need, served inside the lab. Each function returns a URL."""

import os
from functools import cache
from pathlib import Path

from wiretrain_lab import debian_repository
from wiretrain_lab.cache import cached, digest
from wiretrain_lab.recipes import HOST_SUITE, NODE_SUITE, REPOSITORIES

HERE = Path(__file__).parent
HOST_PACKAGES = ("docker.io", "docker-cli", "ca-certificates", "dnf", "rpm", "firewalld")
IMAGE_PACKAGES = ("dnf", "rpm", "createrepo-c", "gnupg", "apt-utils")


@cache
def for_hosts(lab):
    return lab.services.publish(debian_repository(HOST_SUITE, HOST_PACKAGES), "host-packages")


@cache
def for_images(lab):
    return lab.services.publish(debian_repository(NODE_SUITE, IMAGE_PACKAGES), "image-packages")


@cache
def of_vendors(lab):
    """Holds the stand-ins `nvidia`, `docker` and `rocky`."""
    script = (HERE / "make-repositories.sh").read_text()
    programs = [path.read_text() for path in sorted((HERE / "nvidia").iterdir())]
    debs = {
        "/debs/node": debian_repository(NODE_SUITE, REPOSITORIES[NODE_SUITE]),
        "/debs/tools": debian_repository(NODE_SUITE, IMAGE_PACKAGES),
        "/debs/host": debian_repository(HOST_SUITE, HOST_PACKAGES),
    }

    def build(folder):
        folder.mkdir()
        lab.engine.docker(
            *(
                "run",
                "--rm",
                "--network=none",
                f"--volume={folder}:/out",
                f"--volume={HERE}/nvidia:/nvidia:ro",
            ),
            *(f"--volume={source}:{target}:ro" for target, source in debs.items()),
            *(lab.node_image, "bash", "-c", script, "bash", f"{os.getuid()}:{os.getgid()}"),
        )

    return lab.services.publish(cached(f"stand-ins-{digest(script, programs, debs)}", build), "vendors")


def apt_script(url):
    """A shell script that adds one of the Debian repositories."""
    return f"echo 'deb [trusted=yes] {url} ./' >>/etc/apt/sources.list && apt-get update -qq"


def rocky_script(lab, url):
    """A shell script that makes a Debian pass for Rocky 9: real dnf and rpm from `url`, and no apt."""
    return f"""
        set -e
        {apt_script(url)}
        apt-get install -qq --no-install-recommends dnf rpm
        rm /usr/bin/apt /usr/bin/apt-* /etc/debian_version
        printf '%s\\n' 'NAME="Rocky Linux"' ID=rocky 'ID_LIKE="rhel centos fedora"' VERSION_ID=9 \
            >/etc/os-release
        mkdir -p /etc/dnf/vars /etc/yum.repos.d
        echo 9 >/etc/dnf/vars/releasever
        printf '%s\\n' [rocky] name=Stand-in baseurl={of_vendors(lab)}/rocky gpgcheck=0 \
            >/etc/yum.repos.d/rocky.repo
    """
