"""Real Debian and Ubuntu, from bare to a node. NVIDIA's parts and the guest's torch are stand-ins."""

import json
import platform
import shlex

import pytest

from ..waiting import wait_for
from . import machines
from .checks import link, reaches
from .standins import images
from .standins.repositories import HERE

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The guests are x86_64.")
# With no driver behind it, a device that the node may use says ENXIO, and any other EPERM.
OPEN_GPU = "docker exec wiretrain sh -c 'cat /dev/nvidia0 2>&1'; true"
SLOW = {"mesh_link_timeout": 120, "ansible_timeout": 120}


@pytest.fixture
def small_image(lab):
    """In the controller's engine, which other labs share."""
    name, path = f"small:{lab.name}", f"--change=ENV PATH={images.SYSTEM_PATH}"
    lab.engine.docker("import", path, images.small_rootfs(lab), name)
    yield name
    lab.engine.docker("rmi", name)


@pytest.mark.parametrize("system", [machines.DEBIAN, machines.UBUNTU], ids=["debian", "ubuntu"])
def test_a_bare_system_becomes_a_node_that_outlasts_reloads_and_reboots(
    lab, fleet, vendors, small_image, system
):
    with machines.booted(lab, system, fleet.folder) as guest:
        smi = shlex.quote((HERE / "nvidia/nvidia-smi").read_text())
        guest.run(f"printf %s {smi} >/usr/bin/nvidia-smi; chmod +x /usr/bin/nvidia-smi")
        guest.run("echo 580.65.06 9.0 >/etc/stand-in-driver; ! command -v docker wg")
        own = f"node_gpus=all node_image={small_image} node_image_source=controller"
        hub = f"node1 ansible_host={lab.hosts[0].address}"
        fleet.use(extra=f"guest ansible_host={guest.address} {own}\n[coordinator]\n{hub}")

        said = fleet.run(fleet.playbook_command("provision", **vendors, **SLOW), timeout=3000).text

        assert "1 link(s) carry bulk TCP" in said
        assert "kernel WireGuard on guest" in said
        engine = json.loads(guest.run("docker info --format '{{json .}}'"))
        assert (engine["CgroupDriver"], engine["CgroupVersion"]) == ("systemd", "2")
        print(engine["OperatingSystem"], engine["KernelVersion"], engine["ServerVersion"])
        container = guest.run("docker ps --quiet")

        def assert_works():
            address = fleet.members("node1")["guest"]["address"]
            wait_for(lambda: reaches(fleet, "node1", address), "the guest's node", machines.BOOT_SECONDS)
            assert link(fleet, "node1", "guest")["path"] in ("direct", "lan")
            assert "No such device" in guest.run(OPEN_GPU)
            assert guest.run("docker ps --quiet") == container

        assert_works()
        for command in ("systemctl daemon-reload", "systemctl restart docker"):
            guest.run(command)
            assert_works()
        guest.reboot()
        assert_works()
        again = fleet.run(fleet.playbook_command("provision", **vendors, **SLOW), timeout=3000)
        assert again.changed == {"guest": 0, "node1": 0}


def test_an_ubuntu_image_with_the_systems_python_takes_requirements(lab, fleet):
    """The official images are built like this, and pip refuses to install into such a Python."""
    system, host = machines.UBUNTU, lab.host("node1")
    system.repository(lab)
    rootfs = system.rootfs(("python3", "python3-pip"), images.STAND_IN_TORCH)
    url = lab.services.publish(rootfs, "ubuntu.tar")
    host.run(f"docker import --change='ENV PATH={images.SYSTEM_PATH}' {url} ubuntu:1")
    wheels = images.publish_wheel(lab, fleet.folder)
    (fleet.folder / "r.txt").write_text(
        f"--no-index\n--trusted-host {lab.services.fqdn}\n-f {wheels}\ngreeting"
    )
    images.write_wheel(fleet.folder / "src", "farewell")
    fleet.use("node1")

    said = fleet.play(
        "site",
        ok=False,  # The stand-in has no torchrun.
        node_image="ubuntu:1",
        node_requirements="r.txt",
        job_src=fleet.code(train=""),
        job_script="train.py",
        job_setup="pip install --no-index *.whl && python -c 'import farewell, greeting, torch; print(42)'",
    )

    assert "1 node(s) up" in said.text
    assert "setup 42" in fleet.log("node1")
