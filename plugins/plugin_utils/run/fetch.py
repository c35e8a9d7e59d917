"""Brings one host's part of some runs to the controller, and tells the host what has arrived."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from ...module_utils.contract.errors import listed
from ...module_utils.contract.holdings import in_brief
from ...module_utils.contract.jobs import FINAL_STATES, JobRecord, name_of
from ...module_utils.contract.transfers import NAMED_FILES, Listing, Receipt
from ..report.plot import draw_metrics
from ..transfer import checkpoint, results
from ..transfer.download import Download, Earlier
from ..transfer.results import Label
from .record import Fetched, Record

METRICS = "output/metrics.jsonl"


class Source(Protocol):
    """The host's side."""

    @property
    def host(self) -> str: ...

    def listing(self, run: str) -> Listing: ...

    def transfer(self, run: str, download: Download) -> None: ...

    def acknowledge(self, run: str, receipt: Receipt) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Fetcher:
    source: Source
    record: Record
    folder: str  # From which the fetch is made, as the hosts know it.
    results_dir: Path
    patterns: list[str] | None
    wants_checkpoint: bool

    def fetch_all(self, runs: list[str], labels: list[Label]) -> list[Fetched]:
        """`labels` are of the runs that all hosts together are asked for, newest first."""
        newest = {name_of(label["run"]): label for label in reversed(labels)}
        found = []
        for label in (label for label in labels if label["run"] in runs):
            name, listing = name_of(label["run"]), self.source.listing(label["run"])
            if job := listing["job"]:
                with results.place_of(self.results_dir / name, label, newest=newest[name]) as place:
                    found.append(self._fetch(label, listing, job, place))
        self.record.fetched[self.source.host].write(found)
        return found

    def _fetch(self, label: Label, listing: Listing, job: JobRecord, place: results.Place) -> Fetched:
        host, run = self.source.host, label["run"]
        earlier = Earlier.of(self.results_dir / job["name"], job)
        folder = place.folder / (quote(host, safe="") if "/" in host else host)
        download = Download(folder, listing["files"], self.patterns, earlier)
        self.source.transfer(run, download)
        saved, lacks_checkpoint = self._fetch_checkpoint(run, listing, place.folder, earlier)
        if job["state"] in FINAL_STATES and download.is_whole:
            left = [*[f"{checkpoint.NAME}/"] * lacks_checkpoint, *download.results_left][:NAMED_FILES]
            self._acknowledge(
                run,
                listing,
                Receipt(launch=job["launch"], listed_at=listing["listed_at"], left=left),
                is_news=bool(download.done),
            )
        downloads = [download, saved] if saved else [download]
        done = [artifact for each in downloads for artifact in each.done.values()]
        picture = folder / "metrics.png"
        drawn = (
            METRICS in download.done
            and find_spec("matplotlib")  # The collection can be installed without the wheel.
            and draw_metrics(folder / METRICS, picture, title=job["name"])
        )
        return Fetched(
            label=label,
            job=in_brief(job),
            folder=str(place.folder),
            fetched=len(done),
            bytes=sum(artifact["stamp"][0] for artifact in done),
            left={reason: listed(names) for each in downloads for reason, names in each.left.items()},
            picture=str(picture) if drawn else None,
            checkpoint=str(place.folder / checkpoint.NAME) if saved and saved.is_whole else None,
            earlier=sorted({str(folder) for each in downloads for folder in each.earlier_folders}),
            made_way=str(place.made_way) if place.made_way else None,
        )

    def _fetch_checkpoint(
        self, run: str, listing: Listing, folder: Path, earlier: Earlier
    ) -> tuple[Download | None, bool]:
        """What this host has sent of it, and whether the controller still lacks one as good."""
        host = self.source.host
        if not (snapshot := checkpoint.rank(listing, host)) or not self.wants_checkpoint:
            return None, bool(snapshot)
        with self.record.fetched_snapshot(run) as newest:
            if newest.exists() and newest.read() >= snapshot:
                return None, False
            transfer, is_result = partial(self.source.transfer, run), checkpoint.is_result(listing, host)
            saved = checkpoint.fetch(folder, listing["checkpoint"], earlier, transfer, is_result=is_result)
            if is_whole := bool(saved and saved.is_whole):
                newest.write(snapshot)
        return saved, not is_whole

    def _acknowledge(self, run: str, listing: Listing, receipt: Receipt, *, is_news: bool) -> None:
        known = listing["receipts"].get(self.folder)
        if is_news or known is None or known["left"] != receipt["left"]:
            self.source.acknowledge(run, receipt)
