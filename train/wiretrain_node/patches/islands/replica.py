"""One island's decisions about the rounds. Pure: it is given the time, and its tensors are someone else's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import (
    IslandSettings,
    LocalState,
    ModelVersion,
    Offer,
    SyncRequest,
    SyncResponse,
    Training,
)

T = TypeVar("T")  # A tensor.

# After so many rounds without a step, fetching the weights anew costs less than following further.
ROUNDS_BEFORE_REST = 4
MOST_OUTLIERS = MOST_UNUSED_ROUNDS = 3  # In a row.
STATE, UPDATE = "state", "update"


class Outer(Protocol[T]):
    replaces: bool  # The model is to become the shared weights.

    @property
    def state(self) -> T: ...

    def take(self, state: T) -> None: ...

    def step(self, deltas: Mapping[str, T], weights: Mapping[str, float], own: str) -> None: ...


class Download(NamedTuple):
    kind: str  # STATE or UPDATE.
    round_id: str
    addresses: dict[str, str]
    response: SyncResponse  # That has asked for it.


def empty() -> LocalState:
    return LocalState(model_version=None, round_id=None, offer=None, fetched=None, serves=None, missed=None)


class Replica(Generic[T]):
    def __init__(
        self,
        settings: IslandSettings,
        outer: Outer[T],
        *,
        publish: Callable[[str, str, T | None], None],
        say: Callable[[str], None],
        tell: Callable[..., None],
    ) -> None:
        """`publish` offers the other islands one tensor of a kind, for a round, in place of the last."""
        self.local = empty()  # Replaced and never changed, so that any thread may read it.
        self.response: SyncResponse | None = None
        self.stepless_rounds = 0
        self._settings, self._host, self._outer = settings, settings["host"], outer
        self._publish, self._say, self._tell = publish, say, tell
        self._deltas: dict[str, T] = {}  # Of the round that it is in.
        self._heard_at, self._has_contributed = -math.inf, False
        self._unshared_steps = self._outliers = self._unused_rounds = 0

    @property
    def has_unshared_steps(self) -> bool:
        return self._unshared_steps > 0

    @property
    def has_merged(self) -> bool:
        """Whether its shared weights hold the work of any other island."""
        version = self.local["model_version"]
        return bool(version and version["credits"].keys() - {self._host})

    def request(self, training: Training, *, rests: bool = False) -> SyncRequest:
        return {
            **self.local,
            **training,
            "host": self._host,
            "incarnation": self._settings["incarnation"],
            "rests": rests or self.stepless_rounds >= ROUNDS_BEFORE_REST,
        }

    def hear(self, response: SyncResponse, *, asked_at: float) -> None:
        self.response, self._heard_at = response, asked_at

    def must_wait(self, now: float) -> bool:
        """Whether steps would be wasted, as the shared weights are about to replace the model."""
        return self.local["model_version"] is None or (self._is_in_touch(now) and self._is_behind())

    def is_in_step(self, now: float) -> bool:
        """Whether this island may give the job's result."""
        is_quorate = self._is_in_touch(now) and self.response is not None and self.response["is_quorate"]
        return is_quorate and self._unused_rounds < MOST_UNUSED_ROUNDS and not self.must_wait(now)

    def add_steps(self, count: int) -> int | None:
        """Count the steps since the last call. If an offer is due, return how many it is to hold."""
        self._unshared_steps += 0 if self._outer.replaces else count
        local, response = self.local, self.response
        is_open = response and response["round_id"] and response["contributors"] is None
        is_due = is_open and response and local["round_id"] == response["round_id"] and local["offer"] is None
        return self._unshared_steps if is_due and self._unshared_steps else None

    def offer(self, delta: T, offer: Offer) -> None:
        self._publish(UPDATE, str(self.local["round_id"]), delta)
        self._deltas, self.local = {self._host: delta}, {**self.local, "offer": offer}

    def act(self) -> Download | None:
        """Do the next thing that the last response asks for. The caller carries out a download."""
        local, response = self.local, self.response
        if response is None:
            return None
        version = response["model_version"]
        if local["serves"] and not (response["serves_state"] and local["serves"] == version):
            self._publish(STATE, "", None)
            self.local = {**local, "serves": None}
        elif version is None:
            pass
        elif local["model_version"] != version:
            return self._catch_up(version, response)
        elif response["serves_state"] and not local["serves"]:
            self._publish(STATE, version["round_id"], self._outer.state)
            self.local = {**local, "serves": version}
        elif response["round_id"] and local["round_id"] != response["round_id"]:
            self._deltas = {}
            self.local = {**local, "round_id": response["round_id"], "offer": None, "fetched": None}
        elif response["contributors"] is not None and local["fetched"] is None:
            others = {
                host: address for host, address in response["contributors"].items() if host != self._host
            }
            return Download(UPDATE, str(response["round_id"]), others, response)
        return None

    def wants(self, download: Download, host: str) -> bool:
        """Whether the coordinator still counts on this part of a download."""
        now = self.response or download.response
        if download.kind == STATE:
            return now["state_source"] == download.addresses[host]
        return now["round_id"] == download.round_id and host in (now["contributors"] or ())

    def complete(self, download: Download, fetched: Mapping[str, T]) -> None:
        version = download.response["model_version"]
        if download.kind == UPDATE:
            self._deltas.update(fetched)
            self.local = {**self.local, "fetched": list(self._deltas)}
        elif fetched and version:
            self._outer.take(fetched[STATE])
            self.local = {**empty(), "model_version": version}
            self._unshared_steps, self._has_contributed = 0, False
            self._say(f"this island has taken the shared weights of round {version['round']}.")
        else:
            self.local = {**self.local, "missed": version}

    def _catch_up(self, version: ModelVersion, response: SyncResponse) -> Download | None:
        local, commit = self.local, response["commit"]
        if response["is_behind"]:
            source = response["state_source"]
            return Download(STATE, version["round_id"], {STATE: source}, response) if source else None
        if response["initialises"]:  # The outer state has begun as its own weights.
            self.local = {**empty(), "model_version": version}
        # Its state may have changed since the coordinator saw it, on the word of an earlier coordinator.
        elif commit and (local["model_version"], local["round_id"]) == (
            commit["parent"],
            version["round_id"],
        ):
            if commit["weights"]:
                self._outer.step(self._deltas, commit["weights"], self._host)
            self._account_for(
                is_used=self._host in commit["weights"], is_outlier=self._host in commit["outliers"]
            )
            if self._host in commit["weights"] and not self._has_contributed:
                self._has_contributed = True
                self._say(f"this island's work is shared from round {version['round']} on.")
            self.stepless_rounds += 1
            self._deltas, self.local = {}, {**local, "model_version": version}
        return None

    def _account_for(self, *, is_used: bool, is_outlier: bool) -> None:
        """What has become of its offer in a round."""
        offer = self.local["offer"]
        if is_outlier:
            self._outer.replaces, self._unshared_steps = True, 0
            self._outliers += 1
            self._tell(warning="its weights moved far more than usual in a round. That update was dropped.")
        elif offer and is_used:
            self._unshared_steps, self._outliers = self._unshared_steps - offer["steps"], 0
        if offer:
            self._unused_rounds = 0 if is_used else self._unused_rounds + 1
            if self._unused_rounds == MOST_UNUSED_ROUNDS and not self._outliers:
                self._tell(warning="its updates do not reach all islands, and so go unused. Check its links.")
        if self._outliers >= MOST_OUTLIERS:
            problem = (
                f"its updates were outliers in {MOST_OUTLIERS} rounds in a row. Check its data and its GPU."
            )
            self._tell(problem=problem)

    def _is_in_touch(self, now: float) -> bool:
        return now - self._heard_at < self._settings["timeout"]

    def _is_behind(self) -> bool:
        response = self.response
        return bool(
            response and response["is_behind"] and self.local["model_version"] != response["model_version"]
        )
