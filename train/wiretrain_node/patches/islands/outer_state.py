"""An island's outer state as its Replica sees it. The workers hold the tensors, so names stand for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import A, Call, Q

from ...transport import calls
from .replica import STATE, Download
from .share import FETCH, PUBLISH, STEP, TAKE, Fetch, OfModel, Publish, Step


class OuterState:
    state = STATE

    def __init__(self, model: str, workers: int) -> None:
        self._model, self._workers, self._numbers = model, workers, count(1)
        self.replaces = False  # The model is to become the shared weights.
        self.is_owed = False  # The model lacks an outer step.

    def publish(self, kind: str, round_id: str, tensor: str | None) -> None:
        self._ask(PUBLISH, Publish(model=self._model, kind=kind, round_id=tensor and round_id))

    def fetch(self, download: Download, is_wanted: Callable[[str], bool]) -> dict[str, str]:
        """The hosts from which all workers have got their pieces."""
        number, wanted = next(self._numbers), download.addresses
        while True:
            wanted = {host: address for host, address in wanted.items() if is_wanted(host)}
            request = Fetch(
                model=self._model,
                number=number,
                kind=download.kind,
                round_id=download.round_id,
                addresses=wanted,
            )
            answers = self._ask(FETCH, request)
            if all(len(answer["whole"]) == len(wanted) for answer in answers):
                return {host: host for host in wanted}
            wanted = {
                h: address
                for h, address in wanted.items()
                if all(h not in each["failed"] for each in answers)
            }

    def take(self, state: str) -> None:
        self._ask(TAKE, OfModel(model=self._model))
        self.replaces = True

    def step(self, deltas: Mapping[str, str], weights: Mapping[str, float], own: str) -> None:
        self._ask(STEP, Step(model=self._model, weights=dict(weights), own=own))
        self.is_owed = True

    def _ask(self, call: Call[Q, A], request: Q) -> list[A]:
        """All workers at once."""
        with ExitStack() as stack:
            begin = (calls.begin(str(rank), call, request, timeout=None) for rank in range(self._workers))
            streams = list(map(stack.enter_context, begin))
            return [call.read_answer(stream.reader) for stream in streams]
