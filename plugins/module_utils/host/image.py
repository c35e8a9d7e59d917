"""Gets node_image onto the host and layers the tunnel's tools on it."""

from __future__ import annotations

import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..commands import CommandError, run
from ..contract.errors import WiretrainError, listed
from ..contract.files import digest_of
from . import engine, proxies

SLOW_SECONDS = 4 * 3600

# wireguard-go is optional: only a host whose kernel lacks WireGuard needs it, and the supervisor says so.
INSTALL = """\
set -eu
if command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq || echo "Going on with the repositories that answered."
    fallback=$(apt-cache search --names-only '^wireguard-go$' | cut -d' ' -f1)
    apt-get install -qq --no-install-recommends wireguard-tools iproute2 iptables $fallback "$@"
    rm -rf /var/lib/apt/lists/*
elif command -v dnf >/dev/null; then
    dnf install -y -q --setopt=install_weak_deps=False wireguard-tools iproute iptables "$@"
    dnf install -y -q wireguard-go || echo "Going on without wireguard-go."
    dnf clean all
else
    echo "node_image has neither apt-get nor dnf. Use an image based on Debian, Ubuntu, Fedora or Rocky."
    exit 1
fi
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' || {
    echo "node_image needs python3, 3.9 or later, on the PATH that its ENV sets."
    exit 1
}
"""

# uv puts Python under /root, and conda or pip may put torch in a home that only its owner can enter.
OPEN_UP = """\
import os, site, stat, sys
for folder in sys.argv[1:]:
    with open(os.path.join(site.getsitepackages()[0], "wiretrain.pth"), "w") as hook:
        print(f"import site; site.addsitedir({folder!r})", file=hook)
places = [sys.executable, sys.base_prefix, *sys.path, *sys.argv[1:], *os.get_exec_path()]
for path in {way(place) for place in places if place for way in (os.path.abspath, os.path.realpath)}:
    needed = stat.S_IROTH | stat.S_IXOTH
    while path != os.path.dirname(path):
        if os.path.isdir(path) and (mode := os.stat(path).st_mode) & needed != needed:
            os.chmod(path, mode | needed)
        path, needed = os.path.dirname(path), stat.S_IXOTH
"""
# An environment made by uv has no pip, and Debian keeps both pip and the means to get it in packages.
PIP = """\
set -eu
has_pip() { python3 -m pip --version >/dev/null 2>&1 || python3 -m ensurepip >/dev/null 2>&1; }
export PIP_BREAK_SYSTEM_PACKAGES=1
if ! has_pip; then
    sh /tmp/wiretrain/install.sh python3-pip $(command -v apt-get >/dev/null && echo python3-venv)
    has_pip || { echo "The image's Python has no pip, and none can be added. Add it yourself."; exit 1; }
fi
python3 -m pip install --no-cache-dir -r /tmp/wiretrain/requirements.txt -c /tmp/wiretrain/constraints.txt
"""
CHOSEN_PYTHON = "/opt/wiretrain/bin"
NAME_PYTHON = f"""\
test -x "$0" || {{ echo "node_python is $0, which the image does not have."; exit 1; }}
mkdir -p {CHOSEN_PYTHON} && cd {CHOSEN_PYTHON}
printf '#!/bin/sh\\nexec %s "$@"\\n' "$0" | tee python >python3 && chmod 755 python python3
"""
# Prints the folders that hold torch, unless the Python on PATH has it.
FIND_TORCH = """\
python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null && exit
find / -xdev -maxdepth 10 -name pkgs -prune -o -path '*/lib/python3*/site-packages/torch/version.py' -print
exit 0
"""


@dataclass(frozen=True)
class Layer:
    base: str
    packages: list[str]
    requirements: str | None
    constraints: str | None = None
    python: str | None = None

    def recipe(self, base_image: Any) -> str:
        """A new recipe means a new container and a new job, so it names only what changes the software."""
        extras = [[name, text] for name in ("constraints", "python") if (text := getattr(self, name))]
        return digest_of(
            [engine.image_digest(base_image), INSTALL, self.packages, self.requirements, *extras]
        )

    def build(self, tag: str, *, remaps_users: bool) -> None:
        files = {
            "Dockerfile": self.dockerfile(*self._find_python()),
            "install.sh": INSTALL,
            "open_up.py": OPEN_UP,
            "pip.sh": PIP,
            "requirements.txt": self.requirements or "",
            "constraints.txt": self.constraints or "",
        }
        # Docker's default bridge has an MTU of 1500 whatever the uplink's is, and cannot reach a proxy on the
        # host's loopback. An engine that remaps users allows no other.
        command = ["docker", "build", "--force-rm", f"--tag={tag}", *["--network=host"] * (not remaps_users)]
        errors = []
        with tempfile.TemporaryDirectory(prefix="wiretrain-") as context:
            for name, text in files.items():
                Path(context, name).write_text(text, encoding="utf-8")
            # A proxy may serve only Docker's pulls, so the second try does without it.
            for proxy in [found, {}] if (found := proxies.for_downloads()) else [{}]:
                arguments = [f"--build-arg={name}" for name in proxy]
                try:
                    run(*command, *arguments, context, timeout=SLOW_SECONDS, env={**os.environ, **proxy})
                except CommandError as error:
                    errors.append(proxies.masked(str(error)))
                else:
                    return
        raise WiretrainError(f"cannot add the tunnel's tools and your packages to {self.base}: {errors[0]}")

    def dockerfile(self, programs: str | None, user_site: str | None) -> str:
        steps = [["/bin/sh", "/tmp/wiretrain/install.sh", *self.packages]]
        steps.append(["python3", "/tmp/wiretrain/open_up.py", *filter(None, [user_site])])
        if self.python:
            # The python3 beside it may be another. A link from elsewhere would leave its venv behind.
            steps.insert(0, ["/bin/sh", "-ec", NAME_PYTHON, self.python])
            programs = f"{CHOSEN_PYTHON}:{programs}"
        lines = [
            f"FROM {self.base}",
            "USER root",
            *([f'ENV PATH="{programs}:$PATH"'] if programs else []),
            "COPY install.sh open_up.py /tmp/wiretrain/",
            *(f"RUN {json.dumps(step)}" for step in steps),
        ]
        if self.requirements is not None:
            lines.append("COPY pip.sh requirements.txt constraints.txt /tmp/wiretrain/")
            lines.append(f"RUN {json.dumps(['/bin/sh', '/tmp/wiretrain/pip.sh'])}")
        return "\n".join(lines) + "\n"

    def _find_python(self) -> tuple[str | None, str | None]:
        """A folder to put first on PATH, and one into which `pip install --user` has put torch.

        Many images leave it to their entrypoint, to .bashrc or to `uv run` to activate an environment.
        """
        if self.python:
            return str(PurePosixPath(self.python).parent), None
        # With another home, as the workers will not have root's.
        look = ("--rm", "--network=none", "--user=0:0", "--env=HOME=/", "--env=NVIDIA_VISIBLE_DEVICES=void")
        listing = run(
            "docker", "run", *look, "--entrypoint=/bin/sh", self.base, "-c", FIND_TORCH, timeout=600
        )
        if site := site_with_torch(listing, self.base):
            return str(site.parents[2] / "bin"), str(site) if site.parents[2].name == ".local" else None
        return None, None


def site_with_torch(listing: str, place: str) -> PurePosixPath | None:
    """From what FIND_TORCH has printed."""
    sites = sorted(PurePosixPath(line).parents[1] for line in listing.splitlines())
    if len(sites) > 1:
        raise WiretrainError(
            f"the python3 on the PATH of {place} has no torch, and several others have: "
            f"{listed(str(site.parents[2] / 'bin/python3') for site in sites)}. Name one in node_python."
        )
    return next(iter(sites), None)


def repository(mesh_name: str) -> str:
    return f"wiretrain-node/{re.sub(r'[^a-z0-9]+', '-', mesh_name.lower())}-{digest_of(mesh_name)[:6]}"


def pull(name: str, login: dict[str, str]) -> None:
    """A login lives only as long as the pull; without one, root's own Docker logins apply."""
    try:
        if not login:
            run("docker", "pull", "--quiet", name, timeout=SLOW_SECONDS)
            return
        first, slash, _ = name.partition("/")
        registry = [first] if slash and (re.search("[.:]", first) or first == "localhost") else []
        with tempfile.TemporaryDirectory(prefix="wiretrain-") as config:
            env = {**os.environ, "DOCKER_CONFIG": config}
            user = f"--username={login['username']}"
            run("docker", "login", user, "--password-stdin", *registry, stdin=login["password"], env=env)
            run("docker", "pull", "--quiet", name, timeout=SLOW_SECONDS, env=env)
    except CommandError as error:
        raise WiretrainError(
            f"cannot pull {name}: {error}\nCheck node_image. A private one needs node_registry_username and "
            "node_registry_password; one that is only on the controller needs node_image_source=controller."
        ) from error


def load(archive: str) -> None:
    run("docker", "load", "--quiet", "--input", archive, timeout=SLOW_SECONDS)


def remove_layers(mesh_name: str, *, keep: str | None = None) -> None:
    for tag in run("docker", "images", "--format", "{{.Repository}}:{{.Tag}}", repository(mesh_name)).split():
        if tag != keep:
            run("docker", "rmi", "--force", tag)
