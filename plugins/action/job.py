"""Gives the job module what only the controller has: the code, the secrets and job_resume_from."""

from __future__ import annotations

import base64
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ..module_utils.contract.jobs import Order
from ..module_utils.contract.messages import Empty
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Code, Seed, Staged
from ..plugin_utils.adapter.action import Action, Arguments, Result, seal, without
from ..plugin_utils.transfer import seed, source


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        code = args.get("source") and expect(Code, args["source"], "the source")
        blobs = source.blobs(code, saved_in=self.record.folder) if code else {}
        args = without(args, "source")
        if args.get("seed"):
            self._send(seed.packs(expect(Seed, args["seed"], "the seed")), args)
            return {"changed": True}
        if args["state"] == "staged":
            missing = self.call_in_bulk("job", Staged, {"blobs": list(blobs)}, **args)["missing"]
            self._send(source.packs({digest: blobs[digest] for digest in missing}), args)
            # One of the blobs is the manifest.
            return {"changed": bool(missing), "sent_files": max(0, len(missing) - 1)}
        if args["state"] in ("started", "queued"):
            order = expect(Order, {**args["order"], "launch": args["launch"]}, "the order")
            trains = order["launch"]["nodes"][self.host]["procs"]
            notifies = "notify" in order["launch"]  # Any node may come to lead.
            args = {
                **without(args, "launch"),
                "order": order,
                "secrets": seal(self.own_settings().job_secrets if trains or notifies else {}),
                "content": base64.b64encode(b"".join(chain(*source.packs(blobs)))).decode() or None,
            }
        return self.call("job", Empty, **args)

    def _send(self, packs: Iterable[Iterable[bytes]], args: Arguments) -> None:
        offset = 0
        with tempfile.NamedTemporaryFile(dir=self.scratch) as local:
            for blocks in () if self.check_mode else packs:
                with open(local.name, "wb") as pack:
                    size = sum(map(pack.write, blocks))
                self.call("job", Empty, **args, pack=self.send(Path(local.name)), offset=offset)
                offset += size
