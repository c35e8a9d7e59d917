"""Checks that torch can use an etcd as its rendezvous."""

from __future__ import annotations

import http.client
import ssl
import sys
import time
from collections.abc import Mapping

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse


def check() -> None:
    """`check-etcd ENDPOINT CONF SECONDS` waits for it. torch would fail with a stack trace about JSON."""
    endpoint, conf, deadline = (
        sys.argv[2],
        parse(dict[str, str], sys.argv[3]),
        time.monotonic() + int(sys.argv[4]),
    )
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
