"""Debian root file systems and package repositories, made with mmdebstrap and cached."""

import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .cache import cached, digest
from .commands import as_root, run
from .tools import require_program

ROOTFS_OPTIONS = (
    "--variant=apt",
    "--dpkgopt=force-unsafe-io",
    # Not with --dpkgopt, for which mmdebstrap would pass each essential package through a slow filter.
    "--extract-hook=printf 'path-exclude=/usr/share/%s/*\\n' doc info locale man"
    ' >"$1/etc/dpkg/dpkg.cfg.d/no-documentation" && cd "$1/usr/share" && rm -rf doc/* info/* locale/* man/*',
    # mmdebstrap copies these two from this machine, whose resolver lies outside the lab.
    '--customize-hook=truncate --size=0 "$1/etc/resolv.conf" "$1/etc/hostname"',
)


def debian_rootfs(
    suite: str, packages: Sequence[str], hooks: Sequence[str] = (), *, archive: Sequence[str] = ()
) -> Path:
    """An uncompressed tarball of a minimal Debian with the packages, fit for `docker import`.

    Each hook is an mmdebstrap customize hook: a shell command that gets the new root as "$1". `archive` holds
    the options that a suite of another distribution needs, such as its keyring.
    """
    options = [*ROOTFS_OPTIONS, *archive, *(f"--include={name}" for name in packages)]
    options += [f"--customize-hook={hook}" for hook in hooks]

    def build(tarball: Path) -> None:
        tarball.touch()  # So that it is the user's, although root fills it.
        _mmdebstrap(*options, suite, tarball)

    return cached(f"rootfs-{suite}-{digest(options)}.tar", build)


def debian_repository(suite: str, packages: Sequence[str], *, archive: Sequence[str] = ()) -> Path:
    """A folder that is an unsigned, flat apt repository of the packages and all that they depend on."""

    def build(repository: Path) -> None:
        repository.mkdir()
        # In a root where nothing is installed, apt downloads every dependency.
        download = (
            f'APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get --yes --download-only install'
            f' {shlex.join(packages)} && cp "$1"/var/cache/apt/archives/*.deb {shlex.quote(str(repository))}'
        )
        _mmdebstrap("--variant=extract", *archive, f"--extract-hook={download}", suite, "/dev/null")
        ftparchive = require_program("apt-ftparchive", "apt-utils")
        for index in ("Packages", "Release"):
            listing = run(["env", "--chdir", repository, ftparchive, index.lower(), "."])
            (repository / index).write_text(listing.stdout, encoding="utf-8")

    return cached(f"apt-{suite}-{digest(list(packages))}", build)


def _mmdebstrap(*args: str | Path) -> None:
    mmdebstrap = require_program("mmdebstrap", "mmdebstrap", "debian-archive-keyring", "apt-utils")
    root = as_root("build its images")
    # Working in memory saves dpkg's many waits for the disk, and leaves nothing behind if it is killed.
    in_memory = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$TMPDIR" && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as scratch:
        run([*root, "env", f"TMPDIR={scratch}", *in_memory, mmdebstrap, "--mode=root", *args])
