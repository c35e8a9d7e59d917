"""A QEMU guest with Debian's cloud kernel, for machines whose own kernel has no WireGuard."""

import shlex
import subprocess
import tarfile
import tempfile
from pathlib import Path

from wiretrain_lab import debian_rootfs
from wiretrain_lab.cache import cached
from wiretrain_lab.commands import run

SUITE = "bookworm"
PACKAGES = (
    *("python3", "iproute2", "iptables", "wireguard-tools", "kmod", "mount", "util-linux", "hostname"),
    # The kernel insists on a maker of initial RAM disks. None is used, so take the quickest.
    *("linux-image-cloud-amd64", "tiny-initramfs"),
)
SECONDS = 900

# The guest has no network. Its work arrives as a tarball on a second disk, and the result leaves by a
# second serial port, where the kernel's messages cannot mix with it. Success ends in a reboot and
# failure in a panic, and either makes QEMU exit.
INIT = """#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/shm
timeout 30 sh -c 'until [ -b /dev/nvme0n2 ]; do sleep 0.1; done'
mkdir /work
cd /work
tar -xf /dev/nvme0n2
sh command >/dev/ttyS1
echo b >/proc/sysrq-trigger
"""


def image():
    """A cached folder that holds the kernel and its root disk."""
    install_init = f'printf %s {shlex.quote(INIT)} >"$1/init" && chmod +x "$1/init"'
    tarball = debian_rootfs(SUITE, PACKAGES, [install_init])

    def build(folder):
        folder.mkdir()
        with tempfile.TemporaryDirectory() as root:
            run(["tar", "-xf", tarball, "-C", root, "--exclude=./dev/*"])
            (folder / "kernel").write_bytes(next(Path(root, "boot").glob("vmlinuz-*")).read_bytes())
            run(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "root.img", "1G"])

    return cached(f"guest-{tarball.stem}", build)


def run_in_guest(command, files, scratch):
    """Run a command as root in a folder that holds `files` (name -> path here), and return what it prints."""
    work, console, output = scratch / "work.tar", scratch / "console", scratch / "output"
    (scratch / "command").write_text(shlex.join(command))
    with tarfile.open(work, "w", dereference=True) as archive:
        for name, path in {**files, "command": scratch / "command"}.items():
            archive.add(path, name)
    folder = image()
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg", "-nic", "none", "-m", "512"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-kernel", folder / "kernel"),
        *("-append", "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1"),
        # NVMe is built into this kernel, whereas virtio would have to be loaded from a RAM disk.
        *("-device", "nvme,serial=guest"),
        *("-drive", f"id=root,if=none,format=raw,snapshot=on,file={folder / 'root.img'}"),
        *("-drive", f"id=work,if=none,format=raw,file={work}"),
        *("-device", "nvme-ns,drive=root,nsid=1", "-device", "nvme-ns,drive=work,nsid=2"),
        *("-serial", f"file:{console}", "-serial", f"file:{output}"),
    ]
    try:
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=SECONDS, check=True)
    finally:
        if console.exists():
            print(console.read_text(errors="replace"))  # pytest shows it with a failure.
    printed = output.read_text()
    assert printed, "The guest's command printed nothing. Its console is in the captured output."
    return printed
