"""Images of the kinds that users bring, derived from the lab's node image."""

import os
import shutil
import subprocess
import zipfile

from wiretrain_lab.cache import cached, digest

from . import repositories

CONDA_PACKAGES = ("python=3.11", "pip")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TORCH_FOLDER = "/opt/venv/lib/python3.11/site-packages"
STAND_IN_TORCH = """
    torch=/usr/lib/python3/dist-packages/torch
    mkdir $torch
    echo '__version__ = "0"; version = type("version", (), {"cuda": None})' >$torch/__init__.py
    echo 'cuda = type("cuda", (), dict(device_count=int, get_arch_list=list, is_available=bool))' \\
        >>$torch/__init__.py
    echo 'is_nccl_available = bool' >$torch/distributed.py
"""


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


def uv_script(lab):
    """A stand-in for `uv sync`, with the same layout: the Python is the one that `conda_script` makes."""
    return f"""{conda_script(lab)}
        python=/root/.local/share/uv/python/cpython
        mkdir -p ${{python%/*}} && mv /opt/conda $python && chmod 700 /root
        rm -rf $python/lib/python3.11/site-packages/*
        $python/bin/python3 -m venv --without-pip /root/app/.venv
        cd {TORCH_FOLDER} && rm -r pip pip-*
        site=/root/app/.venv/lib/python3.11/site-packages
        # Moving torch would copy it. The search for it needs only this file to be real.
        mkdir $site/torch && ln -s $PWD/torch/* $site/torch
        cp --remove-destination torch/version.py $site/torch
        for entry in *; do [ $entry = torch ] || ln -s $PWD/$entry $site; done
        mv torch/version.py torch/version.py.moved
    """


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
    script = f"{STAND_IN_TORCH}\ntar --create --one-file-system --exclude=./opt/venv --directory=/ ."

    def build(archive):
        run = [*lab.engine.command, "run", "--rm", "--network=none", "--log-driver=none", lab.node_image]
        with archive.open("wb") as stream:
            subprocess.run([*run, "sh", "-ec", script], stdout=stream, check=True, timeout=300)

    return cached(f"small-{digest(lab.node_image, script)}.tar", build)


def import_small(lab, host):
    url = lab.services.publish(small_rootfs(lab), "small.tar")
    host.run(f"docker import --change='ENV PATH={SYSTEM_PATH}' {url} small:1")
    return "small:1"


def write_wheel(folder, name):
    folder.mkdir(exist_ok=True)
    wheel = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", "TEXT = 'hello'")
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return wheel


def publish_wheel(lab, folder):
    wheel = write_wheel(folder, "greeting")
    return lab.services.publish(wheel, f"wheels/{wheel.name}").removesuffix(wheel.name)
