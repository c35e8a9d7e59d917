"""Brings one host's logs and output to the controller, or the job's checkpoint."""

from __future__ import annotations

import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from ..module_utils.contract.errors import listed
from ..module_utils.contract.jobs import term_of
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Listing, Packed, Watch
from ..plugin_utils.adapter.action import Action, Arguments, Result
from ..plugin_utils.report.plot import draw_metrics
from ..plugin_utils.run.record import Fetched
from ..plugin_utils.transfer import checkpoint
from ..plugin_utils.transfer.download import Download, Earlier

METRICS = "output/metrics.jsonl"


class ActionModule(Action, options=("name", "job", "dest", "patterns", "checkpoint")):
    def perform(self, args: Arguments) -> Result:
        watch = expect(Watch, args["job"], "the job")
        question = {"name": args["name"], **watch}
        job_folder = Path(args["dest"]).expanduser() / watch["job_name"]
        folder = job_folder / (quote(self.host, safe="") if "/" in self.host else self.host)
        listing = self.call_in_bulk("job_info", Listing, {}, **question, query="files")
        earlier = Earlier.of(job_folder, listing["job"]) if listing["job"] else None
        result = listing["job"].get("result") if listing["job"] else None
        download, saved_download = Download(folder, listing["files"], args.get("patterns"), earlier), None
        if not self.check_mode:
            self._transfer(question, download)
            if earlier and (snapshot := checkpoint.rank(listing, self.host)) and args.get("checkpoint"):
                with self.record.fetched_snapshot() as newest:
                    if not newest.exists() or newest.read() < snapshot:
                        saved_download = checkpoint.fetch(
                            job_folder,
                            listing["checkpoint"],
                            earlier,
                            partial(self._transfer, question),
                            is_result=result == self.host,
                        )
                        if saved_download and saved_download.is_whole:
                            newest.write(snapshot)
        downloads = [download, saved_download] if saved_download else [download]
        done = [artifact for each in downloads for artifact in each.done.values()]
        picture = folder / "metrics.png"
        drawn = (
            METRICS in download.done
            and find_spec("matplotlib")  # The collection can be installed without the wheel.
            and draw_metrics(folder / METRICS, picture, title=watch["job_name"])
        )
        fetched = Fetched(
            folder=str(job_folder),
            fetched=len(done),
            bytes=sum(artifact["stamp"][0] for artifact in done),
            left={reason: listed(names) for each in downloads for reason, names in each.left.items()},
            picture=str(picture) if drawn else None,
            result=result,
            term=term_of(listing["job"]),
            checkpoint=str(job_folder / checkpoint.NAME)
            if saved_download and saved_download.is_whole
            else None,
            earlier=str(earlier.folder) if earlier and any(each.displaced for each in downloads) else None,
        )
        self.record.fetched[self.host].write(fetched)
        return {**fetched, "changed": any(each.wanted for each in downloads)}

    def _transfer(self, question: Arguments, download: Download) -> None:
        """Ansible's own fetch holds a whole file in memory when it runs with become."""
        for pieces in download.packs():
            remote = self.remote_file("pack")
            wanted = {"pieces": pieces, "files": {each.name: download.wanted[each.name] for each in pieces}}
            answer = self.call_in_bulk("job_info", Packed, wanted, **question, query="pack", target=remote)
            with tempfile.NamedTemporaryFile(dir=self.scratch) as local:
                self.receive(remote, Path(local.name))
                with open(local.name, "rb") as pack:
                    download.unpack(pieces, answer["stale"], pack)
