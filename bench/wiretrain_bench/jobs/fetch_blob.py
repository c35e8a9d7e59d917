"""Fetches a blob from another island in the way of an exchange, whenever the file `go` appears."""

from __future__ import annotations

import io
import os
import sys
import time
from pathlib import Path

from wiretrain_node.transport import blobs, calls, dial


def main(peer: str, size: int) -> None:
    routes, content, folder = calls.Routes(), os.urandom(size), Path(os.environ["WIRETRAIN_OUTPUT_DIR"])
    blobs.add_route(routes, lambda _: io.BytesIO(content))
    calls.Server(routes, dial.local_address("tensors"))
    (folder / "ready").touch()
    while True:
        time.sleep(0.2)
        if (folder / "go").exists():
            (folder / "go").unlink()
            began = time.monotonic()
            with blobs.fetch(peer, "tensors", ["blob"], timeout=60) as bundle:
                count = sum(map(len, iter(lambda: bundle.read(1 << 20), b"")))
            (folder / "rate").write_text(str(count * 8 / 1e6 / (time.monotonic() - began)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
