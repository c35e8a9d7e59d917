"""Gives the job module what only the controller has: the code, the secrets and job_resume_from."""

from __future__ import annotations

import base64
import tempfile
from pathlib import Path

from ..module_utils.contract.jobs import Order, may_lead
from ..module_utils.contract.messages import Empty
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Code, Seed, Staged
from ..plugin_utils.adapter.action import Action, Arguments, Result, seal, without
from ..plugin_utils.transfer import seed, source


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        if args["state"] == "staged":
            return self._stage(self._contents(args), without(args, "source"))
        if args["state"] == "seeded":
            return self._seed(expect(Seed, args["seed"], "the seed"), args)
        if args["state"] in ("started", "queued"):
            order = expect(Order, {**args["order"], "launch": args["launch"]}, "the order")
            trains = order["launch"]["nodes"][self.host]["procs"]
            notifies = "notify" in order["launch"] and may_lead(order["launch"], self.host)
            secrets = seal(self.own_settings().job_secrets if trains or notifies else {})
            code = self._enclosed(self._contents(args)) if args.get("source") else {}
            others = without(args, "order", "launch", "source")
            return self.call("job", Empty, **others, **code, order=order, secrets=secrets)
        return self.call("job", Empty, **args)

    def _contents(self, args: Arguments) -> dict[str, Path]:
        return source.blobs(expect(Code, args["source"], "the source"), saved_in=self.record.folder)

    def _stage(self, contents: dict[str, Path], args: Arguments) -> Result:
        missing = self.call_in_bulk("job", Staged, {"blobs": list(contents)}, **args)["missing"]
        if missing and not self.check_mode:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                archive = Path(folder, "code.gz")
                source.write_archive(archive, {digest: contents[digest] for digest in missing})
                self.call("job", Staged, **args, archive=self.send(archive))
        # One of the blobs is the manifest.
        return {"changed": bool(missing), "sent_files": max(0, len(missing) - 1)}

    def _seed(self, wanted: Seed, args: Arguments) -> Result:
        if not self.check_mode:
            with tempfile.NamedTemporaryFile(dir=self.scratch) as piece:
                for offset in seed.pieces(wanted, Path(piece.name)):
                    self.call("job", Empty, **args, offset=offset, archive=self.send(Path(piece.name)))
        return {"changed": True}

    def _enclosed(self, contents: dict[str, Path]) -> Arguments:
        with tempfile.NamedTemporaryFile(dir=self.scratch) as archive:
            source.write_archive(Path(archive.name), contents)
            return {"content": base64.b64encode(archive.read()).decode()}
