"""One worker's part in an island's rounds: it serves, fetches and steps the pieces that it owns.

Local rank 0 decides, and calls each worker of the island, itself included. A blob is named for its model,
kind and round, which is never used twice. That spares hashing it.
"""

import json
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Optional, TypedDict

import torch
from torch import Tensor

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.files import digest_of
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.messages import Call, Empty, Refused
from wiretrain_torch.diloco.alike import checksums
from wiretrain_torch.diloco.outer import Outer, Update, mean_of, update_in
from wiretrain_torch.diloco.rule import Rule

from ...transport import calls
from ..events import tell
from .replica import STATE, UPDATE
from .tensor_store import Download, TensorStore, bytes_in, memory_of

POLL_SECONDS = 0.05
FROZEN = "frozen"


class OfModel(TypedDict):
    model: str


class Publish(OfModel):
    kind: str
    round_id: Optional[str]  # None withdraws it.


class Fetch(OfModel):
    """What is still wanted. It is repeated until nothing is under way."""

    number: int  # Another one drops all that has been fetched.
    kind: str
    round_id: str
    addresses: dict[str, str]


class Fetched(TypedDict):
    whole: list[str]
    failed: list[str]


class Step(OfModel):
    weights: dict[str, float]
    own: str


PUBLISH = Call("publish", Publish, Empty, "share")
FETCH = Call("fetch", Fetch, Fetched, "share")
TAKE = Call("take", OfModel, Empty, "share")
STEP = Call("step", Step, Empty, "share")


class Share:
    def __init__(
        self,
        name: str,
        outer: Outer,
        rule: Rule,
        store: TensorStore,
        frozen: Sequence[Tensor],
    ) -> None:
        """Local rank 0 also sees to the `frozen` tensors, which go with the state if they differ."""
        self.outer, self._name, self._rule, self._store, self.frozen = outer, name, rule, store, frozen
        self.lock, self.is_closed = threading.Lock(), False  # It is held while a call is answered.
        self.updates: dict[int, Update] = {}  # Its last.
        self._number, self._taken = 0, dict[int, Tensor]()
        self._downloads: dict[str, Download] = {}

    def publish(self, request: Publish) -> Empty:
        kind, round_id, blobs = request["kind"], request["round_id"], dict[object, Callable[[], Tensor]]()
        if round_id:
            tensors = (
                self.outer.states if kind == STATE else {n: each.packet for n, each in self.updates.items()}
            )
            blobs = {number: tensor.detach for number, tensor in tensors.items()}
        if round_id and kind == STATE:
            blobs |= {(FROZEN, index): each.detach for index, each in enumerate(self.frozen)}
            blobs[FROZEN] = lambda: bytes_in(json.dumps(self._describe_frozen()).encode())
        named = {self._blob(kind, round_id, key): blob for key, blob in blobs.items()}
        self._store.publish((self._name, kind), named)
        return {}

    def fetch(self, request: Fetch) -> Fetched:
        wanted = request["addresses"]
        for host in [h for h in self._downloads if h not in wanted or request["number"] != self._number]:
            self._downloads.pop(host).cancel()
        self._number = request["number"]
        for host in wanted.keys() - self._downloads.keys():
            self._downloads[host] = self._store.download(wanted[host], partial(self._receive, request))
        for download in self._downloads.values():
            download.wait(POLL_SECONDS / len(wanted))
        ended = {host: each.result for host, each in self._downloads.items() if each.has_ended}
        return Fetched(
            whole=[h for h in ended if ended[h] is not None], failed=[h for h in ended if ended[h] is None]
        )

    def take(self, _: OfModel) -> Empty:
        tensors = self._downloads.pop(STATE).result or {}
        self.outer.states = {
            each.number: tensors[each.number].view(torch.float32).view(2, -1) for each in self.outer.own
        }
        self._taken = {key[1]: tensor for key, tensor in tensors.items() if isinstance(key, tuple)}
        return {}

    def step(self, request: Step) -> Empty:
        weights, own = request["weights"], request["own"]
        fetched = {host: each.result or {} for host, each in self._downloads.items()}
        means = {
            piece.number: mean_of(
                (
                    self.updates[piece.number]
                    if host == own
                    else update_in(fetched[host][piece.number], piece),
                    weights[host],
                )
                for host in sorted(weights)
            )
            for piece in self.outer.own
        }
        self.outer.step(means, self.updates if own in weights else {}, self._rule)
        self._downloads = {}
        return {}

    def settle_frozen(self) -> None:
        """On the thread that trains."""
        frozen, taken, self._taken = self.frozen, self._taken, {}
        for index, content in taken.items():
            frozen[index].data.copy_(content.view(frozen[index].dtype).view(frozen[index].shape))

    def close(self) -> None:
        """A thread that Python ends inside a call to torch aborts the process, so wait for the last call."""
        with self.lock:
            self.is_closed = True
            for download in self._downloads.values():
                download.cancel()
                download.wait(POLL_SECONDS)
            for kind in (STATE, UPDATE):
                self._store.publish((self._name, kind), {})

    def _receive(self, request: Fetch, get: Callable[[Sequence[str]], list[Tensor]]) -> dict[Any, Tensor]:
        def named(keys: Sequence[object]) -> list[Tensor]:
            return get([self._blob(request["kind"], request["round_id"], key) for key in keys])

        keys: list[object] = [piece.number for piece in self.outer.own]
        if request["kind"] == STATE and (own := self._describe_frozen()):
            theirs = json.loads(bytes(memory_of(named([FROZEN])[0])))
            # A buffer of another size is a cache, which has grown with the inputs.
            keys += [
                (FROZEN, n) for n, (a, b) in enumerate(zip(own, theirs)) if a[0] == b[0] and a[1] != b[1]
            ]
        return dict(zip(keys, named(keys)))

    def _describe_frozen(self) -> list[tuple[str, int]]:
        frozen = self.frozen
        return list(zip((f"{each.shape}{each.dtype}" for each in frozen), checksums(frozen)))

    def _blob(self, kind: str, round_id: Optional[str], key: object) -> str:
        return digest_of([self._name, kind, round_id, key])


def add_routes(routes: calls.Routes, shares: dict[str, Share]) -> None:
    def answer(method: Callable[[Share, Any], Any], request: OfModel) -> Any:
        share = shares.get(request["model"])
        with share.lock if share else nullcontext():
            if share is None or share.is_closed:
                raise Refused("this worker has left the rounds")
            return attempt(method, share, request)

    def attempt(method: Callable[[Share, Any], Any], share: Share, request: OfModel) -> Any:
        try:
            return method(share, request)
        except Exception as error:  # Or the island would train alone, and no one would know.
            traceback.print_exc()
            tell(problem=f"its part in the rounds has failed: {error!r}")
            raise Refused(repr(error)) from error

    routes.add(PUBLISH, partial(answer, Share.publish))
    routes.add(FETCH, partial(answer, Share.fetch))
    routes.add(TAKE, partial(answer, Share.take))
    routes.add(STEP, partial(answer, Share.step))
