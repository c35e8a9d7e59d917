"""Files that ship with the collection, and the supervisor's archive that is made of them."""

from __future__ import annotations

import hashlib
import io
import re
import zipfile
from functools import cache
from pathlib import Path, PurePosixPath

from ...module_utils.contract.workers import STARTUP_FILE

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "train" / "examples"
SUPERVISOR = ROOT / "train" / "wiretrain_node"
HELPERS = ROOT / "train" / "wiretrain_torch"
MODULE_UTILS = ROOT / "plugins" / "module_utils"
# The supervisor imports the contract by the same name as the modules do.
MODULE_UTILS_PACKAGE = PurePosixPath("ansible_collections/wiretrain/fleet/plugins/module_utils")


def supervisor_archive() -> bytes:
    """One file, so that an update is atomic. The same code gives the same bytes on any controller."""
    parents = (MODULE_UTILS_PACKAGE, *MODULE_UTILS_PACKAGE.parents[:-1])
    sources = {
        **{f"{package}/__init__.py": b"" for package in parents},
        **_package(MODULE_UTILS / "contract", f"{MODULE_UTILS_PACKAGE}/contract"),
        f"{MODULE_UTILS_PACKAGE}/commands.py": (MODULE_UTILS / "commands.py").read_bytes(),
        **_package(SUPERVISOR, SUPERVISOR.name),
        **_package(HELPERS, f"helpers/{HELPERS.name}"),
        STARTUP_FILE: (SUPERVISOR / "patches" / "startup.py").read_bytes(),
        "__main__.py": b"from wiretrain_node.main import main\n\nmain()\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def version() -> str:
    """Galaxy leaves galaxy.yml out of a collection that it builds, and writes a manifest in its place."""
    source = next(path for name in ("galaxy.yml", "MANIFEST.json") if (path := ROOT / name).exists())
    return str(re.findall(r'(?m)^\s*"?version"?: "?([\w.+-]+)', source.read_text())[0])


@cache
def supervisor_version() -> str:
    """What a supervisor that runs this code says in its status."""
    return hashlib.sha256(supervisor_archive()).hexdigest()


def _package(folder: Path, name: str) -> dict[str, bytes]:
    return {f"{name}/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*.py")}
