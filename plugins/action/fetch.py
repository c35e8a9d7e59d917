"""Carries a fetch's questions to one host, and its files back."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ..module_utils.contract.messages import Empty
from ..module_utils.contract.schema import expect
from ..module_utils.contract.transfers import Listing, Packed, Receipt
from ..plugin_utils.adapter.action import Action, Arguments, Result
from ..plugin_utils.run.fetch import Fetcher
from ..plugin_utils.transfer.download import Download
from ..plugin_utils.transfer.results import Label
from ..plugin_utils.transfer.source import origin_of


class ActionModule(Action, options=("name", "data_dir", "runs", "labels", "dest", "patterns", "checkpoint")):
    def perform(self, args: Arguments) -> Result:
        if self.check_mode:
            return {}
        self._where = {"name": args["name"], "data_dir": args["data_dir"]}
        fetcher = Fetcher(
            source=self,
            record=self.record,
            folder=origin_of(Path.cwd()),
            results_dir=Path(args["dest"]).expanduser(),
            patterns=args.get("patterns"),
            wants_checkpoint=bool(args.get("checkpoint")),
        )
        found = fetcher.fetch_all(args["runs"], expect(list[Label], args["labels"], "the labels"))
        count = sum(each["fetched"] for each in found)
        return {"changed": bool(count), "fetched": count, "bytes": sum(each["bytes"] for each in found)}

    def listing(self, run: str) -> Listing:
        return self.call_in_bulk("job_info", Listing, {}, **self._where, run=run, query="files")

    def transfer(self, run: str, download: Download) -> None:
        """Ansible's own fetch holds a whole file in memory when it runs with become."""
        for pieces in download.packs():
            remote = self.remote_file("pack")
            wanted = {"pieces": pieces, "files": {each.name: download.wanted[each.name] for each in pieces}}
            question = {**self._where, "run": run, "query": "pack", "target": remote}
            answer = self.call_in_bulk("job_info", Packed, wanted, **question)
            with tempfile.NamedTemporaryFile(dir=self.scratch) as local:
                self.receive(remote, Path(local.name))
                with open(local.name, "rb") as pack:
                    pack.seek(max(0, Path(local.name).stat().st_size - answer["size"]))
                    download.unpack(pieces, answer["stale"], pack)

    def acknowledge(self, run: str, receipt: Receipt) -> None:
        folder = origin_of(Path.cwd())
        self.call("job", Empty, **self._where, state="fetched", run=run, folder=folder, receipt=receipt)
