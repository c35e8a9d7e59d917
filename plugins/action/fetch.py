"""Brings one host's logs and output to the controller."""

from __future__ import annotations

import tempfile
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from ..module_utils.contract.errors import listed
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Listing, Packed, Watch
from ..plugin_utils.adapter.action import Action, Arguments, Result
from ..plugin_utils.report.plot import draw_metrics
from ..plugin_utils.run.record import Fetched
from ..plugin_utils.transfer.download import Download

METRICS = "output/metrics.jsonl"


class ActionModule(Action, options=("name", "job", "dest", "patterns")):
    def perform(self, args: Arguments) -> Result:
        watch = expect(Watch, args["job"], "the job")
        question = {"name": args["name"], **watch}
        job_folder = Path(args["dest"]).expanduser() / watch["job_name"]
        folder = job_folder / (quote(self.host, safe="") if "/" in self.host else self.host)
        files = self.call("job_info", Listing, **question, query="files")["files"]
        download = Download(folder, files, args.get("patterns"))
        if not self.check_mode:
            self._transfer(download, question)
        picture = folder / "metrics.png"
        drawn = (
            any(artifact["name"] == METRICS for artifact in download.done)
            and find_spec("matplotlib")  # The collection can be installed without the wheel.
            and draw_metrics(folder / METRICS, picture, title=watch["job_name"])
        )
        fetched = Fetched(
            folder=str(job_folder),
            fetched=len(download.done),
            bytes=sum(artifact["size"] for artifact in download.done),
            left={reason: listed(names) for reason, names in download.left.items()},
            picture=str(picture) if drawn else None,
        )
        self.record.fetched[self.host].write(fetched)
        return {**fetched, "changed": bool(download.wanted)}

    def _transfer(self, download: Download, question: Arguments) -> None:
        """Ansible's own fetch holds a whole file in memory when it runs with become."""
        for pieces in download.packs():
            remote = self.remote_file("pack")
            answer = self.call("job_info", Packed, **question, query="pack", pieces=pieces, target=remote)
            with tempfile.NamedTemporaryFile(dir=self.scratch) as local:
                self.receive(remote, Path(local.name))
                with open(local.name, "rb") as stream:
                    download.unpack(pieces, answer["packed"], stream)
