"""Gives the job module what only the controller has: the code and the secrets."""

from __future__ import annotations

import base64
import tempfile
from pathlib import Path
from typing import Any

from ansible import constants

from ..plugin_utils import source
from ..plugin_utils.action import Action, Result, seal


class ActionModule(Action):
    def perform(self, args: dict[str, Any]) -> Result:
        if args["state"] == "staged":
            return self._stage(args)
        if args["state"] == "started":
            order = {**args.pop("order"), "launch": args.pop("launch")}
            trains = order["launch"]["nodes"][self.host]["procs"]
            secrets = seal(self.own_settings().job_secrets if trains else {})
            code = _enclosed(scanned) if (scanned := args.pop("source", None)) else {}
            return self.call("job", **args, **code, order=order, secrets=secrets)
        return self.call("job", **args)

    def _stage(self, args: dict[str, Any]) -> Result:
        scanned = args.pop("source")
        contents = source.blobs(Path(scanned["root"]), scanned["code"])
        missing = self.call("job", **args, blobs=list(contents))["missing"]
        if missing and not self._task.check_mode:
            with tempfile.TemporaryDirectory(dir=constants.DEFAULT_LOCAL_TMP) as folder:
                archive = Path(folder, "code.tar.gz")
                source.write_archive(archive, {digest: contents[digest] for digest in missing})
                self.call("job", **args, blobs=missing, archive=self.send(archive))
        # One of the blobs is the manifest.
        return {"changed": bool(missing), "sent_files": max(0, len(missing) - 1)}


def _enclosed(scanned: dict[str, Any]) -> dict[str, Any]:
    contents = source.blobs(Path(scanned["root"]), scanned["code"])
    with tempfile.NamedTemporaryFile(dir=constants.DEFAULT_LOCAL_TMP) as archive:
        source.write_archive(Path(archive.name), contents)
        return {"blobs": list(contents), "content": base64.b64encode(archive.read()).decode()}
