"""Gets a fast wireguard-go for a host whose kernel has no WireGuard.

The one that most distributions ship hands the kernel one packet at a time, and is several times slower.
"""

from __future__ import annotations

import hashlib
import io
import os
import platform
from pathlib import Path
from typing import Literal

from ..commands import succeeds
from ..contract.errors import WiretrainError
from ..contract.nodes import Download
from . import proxies

TIMEOUT_SECONDS = 10
MOST_BYTES = 32 << 20
AR_MAGIC, AR_HEADER_BYTES = b"!<arch>\n", 60
PROGRAM_IN_PACKAGE = "./usr/bin/wireguard-go"


def _debian(architecture: str, *, sha1: str, sha256: str) -> Download:
    """Debian 13's package. The snapshot archive still has it once the pool has moved on."""
    package = f"wireguard-go_0.0.20231211-1+b9_{architecture}.deb"
    urls = [
        f"https://deb.debian.org/debian/pool/main/w/wireguard-go/{package}",
        f"https://snapshot.debian.org/file/{sha1}",
    ]
    return Download(urls=urls, sha256=sha256)


PINNED = {
    "x86_64": _debian(
        "amd64",
        sha1="f369b5cef4f400761b387d20c0c05b25aa64dc1e",
        sha256="cce54ea802611a45d07d1053ff285ea9f1a8f15499f3b86ccd8edd2b81ed7f7e",
    ),
    "aarch64": _debian(
        "arm64",
        sha1="9e1811e297d332aac629f498faae57142fb2d0a3",
        sha256="fcb53fa683ea8d0640e675e9168fa4e4347ceb1abfaecc85edaf6ed06ee9b09a",
    ),
}


def chosen(setting: Download | Literal["auto", "image"]) -> Download | None:
    """None if this host needs no download."""
    if (
        setting == "image"
        or Path("/sys/module/wireguard").exists()
        or succeeds("modprobe", "-n", "wireguard")
    ):
        return None
    return PINNED.get(platform.machine()) if setting == "auto" else setting


def fetch(download: Download) -> bytes:
    """Return the program."""
    # These take long to import, and most runs fetch nothing.
    from http.client import HTTPException
    from urllib.request import urlopen

    os.environ.update(proxies.for_downloads())
    failures = []
    for url in download["urls"]:
        try:
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                content: bytes = response.read(MOST_BYTES + 1)
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
            continue
        if len(content) > MOST_BYTES:
            failures.append(f"{url} is larger than {MOST_BYTES >> 20} MiB")
        elif (digest := hashlib.sha256(content).hexdigest()) != download["sha256"]:
            failures.append(f"{url} has the SHA-256 {digest}, not {download['sha256']}")
        else:
            return _unpack(content, url) if content.startswith(AR_MAGIC) else content
    raise WiretrainError(f"cannot get wireguard-go. {'; '.join(failures)}.")


def _unpack(package: bytes, url: str) -> bytes:
    """A .deb is an ar archive that ends with a tarball. Hosts that use dnf have no tool for it."""
    import tarfile

    members = io.BytesIO(package[len(AR_MAGIC) :])
    try:
        while not (header := members.read(AR_HEADER_BYTES)).startswith(b"data.tar"):
            size = int(header[48:58])
            members.seek(size + size % 2, io.SEEK_CUR)
        with tarfile.open(fileobj=io.BytesIO(members.read(int(header[48:58])))) as files:
            return files.extractfile(PROGRAM_IN_PACKAGE).read()  # type: ignore[union-attr]
    except (KeyError, ValueError, tarfile.TarError) as error:
        raise WiretrainError(f"cannot take {PROGRAM_IN_PACKAGE[1:]} out of {url}: {error}.") from error
