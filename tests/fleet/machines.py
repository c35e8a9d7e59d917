"""A whole operating system on the lab's bridge: a QEMU guest with its own kernel and systemd."""

import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from wiretrain_lab import LabError, debian_repository, debian_rootfs
from wiretrain_lab.cache import cached
from wiretrain_lab.commands import run
from wiretrain_lab.names import SERVICES

from ..waiting import wait_for

BOOT_SECONDS = 600
BASE = (
    *("systemd-sysv", "udev", "dbus", "apparmor", "kmod", "initramfs-tools", "iproute2", "ca-certificates"),
    *("openssh-server", "sudo", "python3"),
)
# In place of cloud-init. The kernel's command line gives the values.
SET_UP = """\
[Unit]
Before=ssh.service ssh.socket docker.service
DefaultDependencies=no
After=local-fs.target systemd-udev-trigger.service
[Service]
Type=oneshot
ExecStart=sh -c 'until ip link set eth0 up; do sleep 0.1; done; ip address add ${ADDRESS} dev eth0'
ExecStart=sh -c 'rm /etc/resolv.conf; echo nameserver ${RESOLVER} >/etc/resolv.conf'
ExecStart=sh -c 'mkdir -p /home/lab/.ssh; echo ssh-ed25519 ${KEY} >/home/lab/.ssh/authorized_keys'
[Install]
WantedBy=multi-user.target
"""


@dataclass(frozen=True)
class System:
    suite: str
    kernel: str
    installable: tuple[str, ...]

    def archive(self):
        """mmdebstrap's options for it. The test is skipped where this machine cannot reach its packages."""
        if self.suite != UBUNTU.suite:
            return []
        keyring = cached("ubuntu-keyring", _unpack_ubuntu_keyring) / "usr/share/keyrings"
        # apt's own user cannot read the cache.
        options = [f"--keyring={keyring}", "--components=main,universe", '--aptopt=APT::Sandbox::User "root"']
        try:
            debian_repository(self.suite, ["base-files"], archive=options)
        except LabError as error:
            if "Failed to fetch" not in str(error):
                raise
            pytest.skip(f"Ubuntu's packages cannot be reached: {error}")
        return options

    def repository(self, lab):
        folder = debian_repository(self.suite, self.installable, archive=self.archive())
        return lab.services.publish(folder, f"system-{self.suite}")

    def rootfs(self, packages, *commands):
        source = f"deb [trusted=yes] http://{SERVICES}/files/system-{self.suite} ./"
        commands = [*commands, f"echo '{source}' >/etc/apt/sources.list"]
        hooks = [f'chroot "$1" sh -c {shlex.quote(command)}' for command in commands]
        return debian_rootfs(self.suite, packages, hooks, archive=self.archive())

    def disk(self):
        """A cached folder with the kernel, its RAM disk, the root disk and the public host key."""
        tarball = self.rootfs(
            (*BASE, self.kernel),
            "useradd --create-home lab && echo 'lab ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/lab",
            f"printf %s {shlex.quote(SET_UP)} >/etc/systemd/system/set-up.service && systemctl enable set-up",
        )

        def build(folder):
            folder.mkdir()
            with tempfile.TemporaryDirectory() as root:
                run(["tar", "--numeric-owner", "-xf", tarball, "-C", root, "--exclude=./dev/*"])
                Path(root, "etc/hostname").write_text("localhost\n")
                files = {
                    "kernel": "boot/vmlinuz-*",
                    "initrd": "boot/initrd.img-*",
                    "key": "etc/ssh/*ed25519*.pub",
                }
                for name, pattern in files.items():
                    (folder / name).write_bytes(next(Path(root).glob(pattern)).read_bytes())
                run(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "root.img", "6G"])

        return cached(f"machine-{tarball.stem}", build)


TOOLS = ("python3-apt", "wireguard-tools", "docker.io")
DEBIAN = System("trixie", "linux-image-cloud-amd64", (*TOOLS, "docker-cli", "docker-buildx"))
UBUNTU = System("noble", "linux-image-virtual", (*TOOLS, "wireguard-go", "iproute2", "iptables"))


def _unpack_ubuntu_keyring(folder):
    for package in debian_repository(DEBIAN.suite, ["ubuntu-archive-keyring"]).glob("ubuntu*.deb"):
        run(["dpkg-deb", "--extract", package, folder])


@dataclass(frozen=True)
class Guest:
    address: str
    ssh: list[str]

    def run(self, command, *, check=True):
        return run(
            [*self.ssh, f"sudo sh -c {shlex.quote(command)}"], check=check, timeout=BOOT_SECONDS
        ).stdout

    def boot_id(self):
        return self.run("cat /proc/sys/kernel/random/boot_id", check=False)

    def reboot(self):
        before = self.boot_id()
        self.run("systemctl reboot", check=False)
        wait_for(lambda: self.boot_id() not in ("", before), "the guest to come back", BOOT_SECONDS)


@contextmanager
def booted(lab, system, scratch):
    disk, place, credentials = system.disk(), lab.services.place, lab.credentials
    system.repository(lab)
    (address,) = place.free_addresses(1)
    credentials.trust([address], (disk / "key").read_text())
    values = {
        "ADDRESS": f"{address}/{place.network.subnet.prefixlen}",
        "RESOLVER": place.resolver,
        "KEY": credentials.public_key.read_text().split()[1],
    }
    words = [
        "root=/dev/vda rw console=ttyS0 net.ifnames=0",
        *(f"systemd.setenv={k}={v}" for k, v in values.items()),
    ]
    bridge = f"br-{place.engine.inspect('network', place.network.name)[:12]}"
    plug = scratch / "plug"  # The tap goes with QEMU.
    plug.write_text(f'#!/bin/sh\nexec ip link set "$1" master {bridge} mtu 9000 up\n')
    plug.chmod(0o755)
    # One processor: with two, emulation now and then crashes a kernel that is patching its own code.
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg"),  # Nested KVM may open, and then never run the guest.
        *("-m", "2048", "-nodefaults", "-display", "none"),
        *("-kernel", disk / "kernel", "-initrd", disk / "initrd", "-append", " ".join(words)),
        *("-drive", f"if=virtio,format=raw,snapshot=on,file={disk / 'root.img'}"),
        *("-nic", f"tap,model=virtio-net-pci,script={plug},downscript=no"),
        *("-serial", f"file:{scratch}/console"),
    ]
    ssh = ["ssh", "-i", str(credentials.private_key), *credentials.ssh_arguments, "-oConnectTimeout=20"]
    guest = Guest(address, [*ssh, "-oServerAliveInterval=10", f"lab@{address}"])
    with subprocess.Popen(qemu, stdin=subprocess.DEVNULL) as process:
        try:
            wait_for(guest.boot_id, "the guest to boot", BOOT_SECONDS)
            yield guest
        finally:
            process.kill()
            print(
                (scratch / "console").read_text(errors="replace")[-3000:]
            )  # pytest shows it with a failure.
