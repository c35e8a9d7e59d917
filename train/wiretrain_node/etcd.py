"""etcd as the rendezvous: the command that runs one, and a check that torch can use it."""

from __future__ import annotations

import http.client
import json
import ssl
import sys
import time
from collections.abc import Mapping

# The data is worth nothing after the attempt. A fresh folder keeps a killed server from stopping the next.
SERVER = 'rm -rf "$HOME/.etcd" && exec etcd --data-dir "$HOME/.etcd" "$@"'


def server(address: str, port: int) -> list[str]:
    url = f"http://{address}:{port}"
    return [
        *("/bin/sh", "-c", SERVER, "etcd", "--enable-v2=true", "--logger=zap", "--log-level=error"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
    ]


def check() -> None:
    """`check-etcd ENDPOINT CONF SECONDS` waits for it. torch would fail with a stack trace about JSON."""
    endpoint, conf, deadline = sys.argv[2], json.loads(sys.argv[3]), time.monotonic() + int(sys.argv[4])
    while True:
        try:
            status = _status(endpoint, conf)
            break
        except (OSError, http.client.HTTPException) as error:
            if time.monotonic() > deadline:
                sys.exit(f"etcd at {endpoint} does not answer: {error}. Check job_rdzv_endpoint.")
            time.sleep(0.2)
    if status == http.client.NOT_FOUND:
        sys.exit(
            f"etcd at {endpoint} does not serve the v2 API, the only one that torch speaks. "
            "Start etcd 3.4 or "
            "3.5 with --enable-v2=true; 3.6 no longer has it."
        )


def _status(endpoint: str, conf: Mapping[str, str]) -> int:
    connection = http.client.HTTPConnection(endpoint, timeout=5)
    if conf.get("protocol") == "https":
        context = ssl.create_default_context(cafile=conf.get("cacert"))
        if "cert" in conf:
            context.load_cert_chain(conf["cert"], conf.get("key"))
        connection = http.client.HTTPSConnection(endpoint, timeout=5, context=context)
    connection.request("GET", "/v2/keys/")
    return connection.getresponse().status
