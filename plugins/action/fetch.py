"""Brings one host's logs and output to the controller."""

from __future__ import annotations

import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ansible import constants

from ..module_utils.formats import listed
from ..plugin_utils.action import Action, Result
from ..plugin_utils.download import Download
from ..plugin_utils.plot import draw_metrics

METRICS = "output/metrics.jsonl"


class ActionModule(Action):
    _VALID_ARGS = frozenset({"name", "job", "dest", "patterns"})

    def perform(self, args: dict[str, Any]) -> Result:
        question = {"name": args["name"], **args["job"]}
        job_folder = Path(args["dest"]).expanduser() / question["job_name"]
        folder = job_folder / (quote(self.host, safe="") if "/" in self.host else self.host)
        download = Download(
            folder, self.call("job_info", **question, query="files")["files"], args.get("patterns")
        )
        if not self._task.check_mode:
            self._transfer(download, question)
        picture = folder / "metrics.png"
        drawn = (
            any(artifact["name"] == METRICS for artifact in download.done)
            and find_spec("matplotlib")  # The collection can be installed without the wheel.
            and draw_metrics(folder / METRICS, picture, title=question["job_name"])
        )
        return {
            "changed": bool(download.wanted),
            "folder": str(job_folder),
            "fetched": len(download.done),
            "bytes": sum(artifact["size"] for artifact in download.done),
            "left": {reason: listed(names) for reason, names in download.left.items()},
            "picture": str(picture) if drawn else None,
        }

    def _transfer(self, download: Download, question: dict[str, Any]) -> None:
        """Ansible's own fetch holds a whole file in memory when it runs with become."""
        for pieces in download.packs():
            remote = self.remote_file("pack")
            packed = self.call("job_info", **question, query="pack", pieces=pieces, target=remote)["packed"]
            with tempfile.NamedTemporaryFile(dir=constants.DEFAULT_LOCAL_TMP) as local:
                self._connection.fetch_file(remote, local.name)
                with open(local.name, "rb") as stream:
                    download.unpack(pieces, packed, stream)
