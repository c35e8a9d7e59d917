"""Files that ship with the collection."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

from ..module_utils.formats import COMPRESSION_STARTUP

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "train" / "examples"
SUPERVISOR = ROOT / "train" / "wiretrain_node"
HELPERS = ROOT / "train" / "wiretrain_torch"


def supervisor_archive() -> bytes:
    """One file, so that an update is atomic; the same bytes for the same code on any controller."""
    sources = {
        f"{SUPERVISOR.name}/{path.name}": path.read_bytes() for path in sorted(SUPERVISOR.glob("*.py"))
    }
    sources |= {
        f"helpers/{HELPERS.name}/{path.name}": path.read_bytes() for path in sorted(HELPERS.glob("*.py"))
    }
    sources[COMPRESSION_STARTUP] = sources.pop(f"{SUPERVISOR.name}/startup.py")
    sources["__main__.py"] = b"from wiretrain_node.main import main\n\nmain()\n"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sources.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()
