"""Images of the kinds that users bring, derived from the lab's node image."""

import os
import shutil
import subprocess

from wiretrain_lab.cache import cached, digest

from . import repositories

CONDA_PACKAGES = ("python=3.11", "pip")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TORCH_FOLDER = "/opt/venv/lib/python3.11/site-packages"


def derive(lab, host, tag, script, *settings):
    """Run a script in the node image on a host, and keep the result with these Dockerfile instructions."""
    host.run(f"docker run --name=derive --interactive {lab.node_image} bash -e", input=script, timeout=300)
    changes = " ".join(f"--change='{setting}'" for setting in settings)
    host.run(f"docker commit {changes} derive {tag} && docker rm derive")


def conda_script(lab):
    """Makes /opt/conda, which borrows the image's torch. Without micromamba, a venv stands in for it."""
    if shutil.which("micromamba"):
        url = lab.services.publish(cached(f"conda-{digest(CONDA_PACKAGES)}.tar", _pack_conda), "conda.tar")
        unpack = f"tarfile.open(fileobj=urllib.request.urlopen('{url}'), mode='r|').extractall('/opt')"
        create = f'python -c "import tarfile, urllib.request; {unpack}"'
    else:
        create = "/usr/bin/python3 -m venv /opt/conda"
    return f"{create}\necho {TORCH_FOLDER} >/opt/conda/lib/python3.11/site-packages/torch.pth\n"


def _pack_conda(archive):
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    places = [f"--prefix={archive.parent}/conda", "--relocate-prefix=/opt/conda"]
    # Its own root, so that it leaves no package cache or list of environments behind.
    env = {**os.environ, "MAMBA_ROOT_PREFIX": str(archive.parent / "mamba"), "CONDA_REGISTER_ENVS": "false"}
    subprocess.run([*create, *places, *CONDA_PACKAGES], env=env, check=True, timeout=600)
    subprocess.run(["tar", "-C", archive.parent, "--hard-dereference", "-cf", archive, "conda"], check=True)


def rocky_script(lab):
    return repositories.rocky_script(lab, repositories.for_images(lab))


def small_rootfs(lab):
    """The node image with a stand-in for torch, which would take minutes to push, pull and ship."""
    script = """
        torch=/usr/lib/python3/dist-packages/torch
        mkdir $torch
        echo '__version__ = "0"; cuda = type("cuda", (), {"device_count": int})' >$torch/__init__.py
        echo 'is_nccl_available = bool' >$torch/distributed.py
        tar --create --one-file-system --exclude=./opt/venv --directory=/ .
    """

    def build(archive):
        run = [*lab.engine.command, "run", "--rm", "--network=none", "--log-driver=none", lab.node_image]
        with archive.open("wb") as stream:
            subprocess.run([*run, "sh", "-ec", script], stdout=stream, check=True, timeout=300)

    return cached(f"small-{digest(lab.node_image, script)}.tar", build)
