"""The restart policy of a job whose workers form one world: any failure restarts all of them.

It cycles through three stages: gather the nodes, watch an attempt, and wind it down. The next attempt begins
only when each member of the last has reported that it has stopped, or its lease has run out. So two attempts
never train at once.
"""

from __future__ import annotations

from collections.abc import Callable

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import Failure, describe
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reasons import INCURABLE
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Suspect

from ..health import stalls
from ..health.postmortem import REACTION
from .heartbeats import Fault
from .leader import Leader, RestartPolicy
from .verdicts import ADVICE, SHORT_GRACE_SECONDS

SETTLE_SECONDS = 3  # Nodes that return together should cause one restart.


class RestartWorld(RestartPolicy):
    def __init__(self, leader: Leader, now: float) -> None:
        super().__init__(leader, now)
        self._stage: Callable[[float], None] = self._gather
        self._suspects: dict[str, Suspect] = {}
        self._is_growing = False  # The attempt is halted to take hosts in, and not for a failure.
        self._is_hosts_own = False  # The cause is that one host's processes have failed or hung.
        self._is_stall_clear = False
        self._whole_at = now  # The last time at which no node was waiting to join.

    def take_over(self, fault: Fault) -> None:
        restarts = self.verdict["restarts"]
        if not (restarts and restarts[-1]["attempt"] > self.verdict["attempt"]):  # Else it was gathering.
            self._fail(fault)

    def advance(self, now: float) -> None:
        stage = None
        while stage != self._stage and not self.leader.outcome:
            stage = self._stage
            stage(now)

    def conclude(self, now: float) -> None:
        if self.leader.outcome == "failed":
            self._settle_blame(now)

    def _gather(self, now: float) -> None:
        if chosen := self.leader.gather(now):
            self.leader.begin(chosen, now)
            self._stage, self._whole_at, self._is_hosts_own = self._watch, now, False
            self._suspects.clear()

    def _watch(self, now: float) -> None:
        leader, heartbeats, verdict = self.leader, self.heartbeats, self.verdict
        members, limit = verdict["nodes"], self.launch["peer_timeout"]
        phases = {host: self._phase(host) for host in members}
        working = [host for host in members if phases[host] != "finished"]
        silent = f"silent for {limit} s. {ADVICE}"
        if not leader.quorum.holds(now):  # All leases are over, so the workers are being stopped already.
            self._fail(heartbeats.account_for(leader.quorum.absent(now), "silent", silent))
        elif self._note_suspects():
            self._halt("a node failed; stopping the others")
        elif lost := [host for host in working if heartbeats.silence(host, now) > limit]:
            self._fail(heartbeats.account_for(lost, "silent", silent))
        elif cut := heartbeats.cut_link(working, now):
            worst, other = cut
            self._fail(heartbeats.account_for([worst], "no_path", f"no path to {other} for {limit} s."))
        elif not leader.is_committed:
            leader.progressed_at, verdict["detail"] = now, "forming the world"
        elif restoring := [host for host in members if phases[host] == "restoring"]:
            leader.progressed_at, verdict["detail"] = now, "copying the checkpoint"
            if stuck := self._stuck_copy(restoring, now):
                self._fail(stuck)
        elif joining := [host for host in members if phases[host] in ("ready", "joining")]:
            verdict["detail"] = "forming the world"
            if now - leader.progressed_at > self.launch["join_timeout"]:
                self._fail(self._never_joined(joining))
        elif trainers := [host for host in working if members[host]["procs"]]:
            detail = f"{world.size(members)} worker(s) on {len(world.trainers(members))} node(s)"
            verdict.update({"state": "running", "detail": detail})
            self._watch_progress(trainers, now)
            if len(working) == len(members) and verdict["grace"] is None:
                self._grow(now)
        else:
            leader.end("succeeded", "all workers finished")

    def _never_joined(self, joining: list[str]) -> Fault:
        """All wait at the rendezvous for the node that has not reached it, or for the store itself."""
        away = [host for host in joining if not self.heartbeats.reports[host]["at_store"]]
        store = world.store_host(self.launch | {"leader": self.leader.host}, self.verdict["nodes"])
        limit = self.launch["join_timeout"]
        message = f"never joined: no worker started in {limit} s. See its torchrun lines in the logs."
        return Fault([store] if store and store in away else away or joining, "never_joined", message)

    def _watch_progress(self, trainers: list[str], now: float) -> None:
        leader = self.leader
        warning, timeout = stalls.warning_seconds(self.launch), self.launch.get("stall_timeout")
        nodes = self.heartbeats.activities(trainers, now, steady_for=warning)
        if all(node["has_trained"] for node in nodes.values()):
            leader.stall = None
            if nodes and (stuck := self._stuck_copy(trainers, now)):
                leader.end("succeeded", f"all workers finished, but on {listed(stuck.hosts)} {stuck.message}")
        elif timeout and (stall := stalls.in_training(nodes, timeout)):
            leader.cause, self._is_hosts_own = stall
            self._halt(describe(stall.failure))
        elif stall := stalls.in_training(nodes, warning):
            if leader.stall is None:
                leader.stall, self._is_stall_clear = stall
            self.verdict["detail"] = f"stalled. {describe(leader.stall)}"
        else:
            leader.stall = None

    def _stuck_copy(self, copying: list[str], now: float) -> Fault | None:
        limit, trainers = stalls.chore_seconds(self.launch), world.trainers(self.verdict["nodes"])
        nodes = self.heartbeats.activities(trainers, now, steady_for=limit)
        hosts = stalls.in_copy(nodes, copying, limit) if nodes else []
        message = f"the copy of the checkpoint has made no progress for {limit} s. Check its disk."
        return Fault(hosts, "unfit", message) if hosts else None

    def _grow(self, now: float) -> None:
        leader, members = self.leader, self.verdict["nodes"]
        waiting = [host for host in leader.in_phase(now, "ready", "finished") if host not in members]
        chosen = leader.welcome([*members, *waiting]) if waiting else members
        if leader.count_trainers(chosen) <= len(trainers := world.trainers(members)):
            self._whole_at = now
        elif now - self._whole_at > SETTLE_SECONDS:
            comers = (host for host in chosen if leader.count_trainers([host]) and host not in trainers)
            self.verdict.update({"grace": self.launch["stop_grace"], "detail": f"taking in {listed(comers)}"})
            self._stage, self._is_growing = self._wind_down, True

    def _fail(self, fault: Fault) -> None:
        self.leader.cause = fault.failure
        self._halt(str(fault))

    def _halt(self, detail: str) -> None:
        if not self.verdict["restarts_left"]:
            self.leader.end("failed", detail)
            return
        self.verdict.update({"grace": min(self.launch["stop_grace"], SHORT_GRACE_SECONDS), "detail": detail})
        self._stage, self._is_growing = self._wind_down, False

    def _wind_down(self, now: float) -> None:
        leader, verdict = self.leader, self.verdict
        if not leader.have_stopped(verdict["nodes"], now):
            return
        if not self._is_growing:
            self._settle_blame(now)
            if leader.cause and leader.cause.get("reason") in INCURABLE:
                leader.end("failed", describe(leader.cause))
                return
            verdict["restarts_left"] -= 1
        leader.note_down_restart(verdict["detail"], [], now)
        verdict["state"], self._stage = "restarting", self._gather
        leader.cause, leader.progressed_at, leader.halted_at = None, now, now

    def _settle_blame(self, now: float) -> None:
        """Find the cause among the nodes' failures, and count it against its host."""
        leader, strikes = self.leader, self.leader.strikes
        if leader.cause is None and self._note_suspects():
            leader.cause = self._first_failure(now)
            self.verdict["detail"] = describe(leader.cause)
        cause = leader.cause if self._is_hosts_own else None
        others = [
            suspect["failure"]
            for host, suspect in self._suspects.items()
            if suspect["doubt"] < REACTION and cause and host != cause["host"]
        ]
        nodes, before = self.launch["nodes"], set(strikes.left_out)
        can_spare = leader.count_trainers(nodes) > (self.launch["min_nodes"] or len(nodes))
        strikes.note(cause, others, now, may_spare=can_spare and not leader.outcome)
        if cause and cause["host"] in strikes.left_out.keys() - before:
            self.verdict["detail"] += f". Going on without {cause['host']}."

    def _note_suspects(self) -> bool:
        """Keep this attempt's failures, as a node that starts afresh forgets its own."""
        for host in self.verdict["nodes"]:
            report = self.heartbeats.reports.get(host)
            is_in_attempt = report and (
                report["attempt"] == self.verdict["attempt"] or report["phase"] == "unfit"
            )
            if report and is_in_attempt and (suspect := report["suspect"]):
                at = suspect["at"] - report["clock"] + self.heartbeats.heard[host]
                self._suspects[host] = {**suspect, "at": at}
        return bool(self._suspects)

    def _first_failure(self, now: float) -> Failure:
        leader, heartbeats = self.leader, self.heartbeats
        first = min(
            self._suspects.values(),
            key=lambda each: (each["failure"]["reason"] not in INCURABLE, each["doubt"], each["at"]),
        )
        failure, is_reaction = first["failure"], first["doubt"] >= REACTION
        silent = [host for host in self.verdict["nodes"] if self._is_silent(host, now)]
        if failure["reason"] == "lease_expired" and not leader.quorum.holds(now):
            silent, is_reaction = leader.quorum.absent(now), True
        if silent and is_reaction:
            return heartbeats.account_for(silent, "silent", f"went silent. {ADVICE}").failure
        if leader.stall and is_reaction:  # A rank has given up waiting for the one that has stalled.
            self._is_hosts_own = self._is_stall_clear
            return leader.stall
        if failure["reason"] == "lease_expired":
            return heartbeats.account_for([failure["host"]], "lease_expired", failure["message"]).failure
        self._is_hosts_own = not is_reaction and failure["reason"] in ("worker_failed", "gpu_lost")
        return failure

    def _is_silent(self, host: str, now: float) -> bool:
        """A fresh report counts for nothing if the node has known neither of this attempt nor of its halt."""
        return not self.heartbeats.is_fresh(host, now) or (
            self.heartbeats.reports[host]["attempt"] < self.verdict["attempt"]
            and host not in self.leader.halted
        )

    def _phase(self, host: str) -> str:
        report = self.heartbeats.reports[host]
        return report["phase"] if report["attempt"] == self.verdict["attempt"] else "ready"
