"""The round coordinators of a job with islands, one for each model that its script trains. Pure."""

from __future__ import annotations

from collections.abc import Collection

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Launch
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import SyncRequest, SyncResponse

from .heartbeats import Fault
from .rounds import RoundCoordinator

OTHER_MODEL = "its model has other shapes or types than that of {}, or other frozen weights under FSDP2."
SAME_BATCHES = (
    "these islands read the same batches, as the script is rank 0 on each. Put $WIRETRAIN_ISLAND into its "
    "batches' seed. If that is meant, set WIRETRAIN_SAME_BATCHES=1 in job_env."
)


class Models:
    def __init__(self, launch: Launch, name: str, now: float, *, term: int) -> None:
        """No earlier leader of this launch has had this `name`."""
        self.nodes = launch["nodes"]
        self.expected: Collection[str] = ()
        self.awaited: Collection[str] = list(launch["nodes"])
        self.silent: Collection[str] = ()
        self._launch, self._name, self._term = launch, name, term
        self._unused = RoundCoordinator(launch, name, now, term=term)
        self._coordinators: dict[str, RoundCoordinator] = {}
        self._last: dict[str, SyncRequest] = {}  # Of the model on which each island has last made a step.
        self._progress: dict[tuple[str, str], tuple[int, int]] = {}
        self._latest: RoundCoordinator | None = None

    def hear(self, request: SyncRequest, now: float) -> SyncResponse:
        host, model = request["host"], request["model"]
        if model not in self._coordinators:
            name = f"{self._name}-{len(self._coordinators)}"
            self._coordinators[model] = self._latest = RoundCoordinator(
                self._launch, name, now, term=self._term
            )
        progress = request["incarnation"], request["progress"]
        if self._progress.get((host, model)) != progress or self._last[host]["model"] == model:
            self._progress[host, model], self._last[host] = progress, request
        # An island at another model may never come to this one, but its checkpoint is worth a wait.
        elsewhere = {name: last for name, last in self._last.items() if last["model"] != model}
        coordinator = self._coordinators[model]
        coordinator.nodes, coordinator.expected = self.nodes, self.expected
        coordinator.awaited = [name for name in self.awaited if name not in elsewhere]
        coordinator.silent = [
            *self.silent,
            *(name for name, last in elsewhere.items() if last["has_resumed"]),
        ]
        return coordinator.hear(request, now)

    def of(self, host: str | None) -> RoundCoordinator:
        """That of the model which this island trains, or else of the newest model."""
        return (
            self._coordinators[self._last[host]["model"]]
            if host in self._last
            else self._latest or self._unused
        )

    def forget(self, host: str) -> None:
        for coordinator in self._coordinators.values():
            coordinator.forget(host)

    def has_merged(self, host: str) -> bool:
        """Whether this island has any work of another, as its checkpoint may be taken to."""
        has_resumed = host in self._last and self._last[host]["has_resumed"]
        return has_resumed or any(each.has_merged(host) for each in self._coordinators.values())

    def problem(self) -> Fault | None:
        """A mistake in the job that more rounds would not mend. One that has resumed may skip a model."""
        models: dict[str, str] = {}
        batches: dict[str, list[str]] = {}
        for host, request in self._last.items():
            if not request["has_resumed"]:
                models.setdefault(request["first_model"], host)
            if request["batches"]:
                batches.setdefault(request["batches"], []).append(host)
        if len(models) > 1:
            first, other, *_ = models.values()
            return Fault([other], "refused", OTHER_MODEL.format(first))
        same = next((sorted(hosts) for hosts in batches.values() if len(hosts) > 1), None)
        return Fault(same, "refused", SAME_BATCHES) if same else None
