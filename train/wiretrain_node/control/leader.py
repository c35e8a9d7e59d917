"""The leader's decisions about a launch, from what the nodes report. Pure: time is an argument.

A launch cycles through three stages: gather the nodes, watch an attempt, and wind it down. Only the leader
starts an attempt. It waits until each member of the last one has reported that it has stopped, or has been
silent for so long that its lease has run out. So two attempts never train at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Literal

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import listed
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import (
    FINAL_STATES,
    Failure,
    JobRecord,
    Launch,
    Restart,
    blame,
    describe,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.reports import Report, Suspect, Verdict

from ..health import stalls
from ..health.postmortem import REACTION
from ..health.strikes import Strikes
from .heartbeats import FRESH_SECONDS, Hearing
from .verdicts import (
    ADVICE,
    IDLE_PHASES,
    LOST_LEADER,
    NODE_RESTARTED,
    SHORT_GRACE_SECONDS,
    bounded,
    set_sickness,
    verdict_of,
)

FENCE_MARGIN_SECONDS = 1
SETTLE_SECONDS = 3  # Nodes that return together should cause one restart.
KEPT_RESTARTS = 100


class Leader:
    def __init__(self, launch: Launch, record: JobRecord, now: float, *, clock: float) -> None:
        """`clock` is the time of day at `now`. A record with an attempt is an earlier supervisor's."""
        self.launch = launch  # Its nodes may change.
        self.verdict = verdict_of(record)
        self._hearing = Hearing(launch["leader"], now)
        self._reports, self._silence = self._hearing.reports, self._hearing.silence
        self._strikes = Strikes(record.get("left_out", {}))
        self._stall: Failure | None = None
        self._is_stall_clear = False
        self._suspects: dict[str, Suspect] = {}
        self._epoch, self._started_at = clock - now, record["started_at"]
        self._progressed = now  # Deadlines count from the last progress, as a large fleet is slow.
        self._whole_at = now  # The last time at which no node was waiting to join.
        self._stage: Callable[[float], None] = self._gather
        self._outcome: Literal["failed", "growing", "stopped", "succeeded"] = "failed"
        self._cause: Failure | None = None
        self._is_hosts_own = False  # The cause is that one host's processes have failed or hung.
        self._halted: set[str] = set()  # The nodes that are known to have heard of this attempt's halt.
        self._halted_at = now
        gathering = record["restarts"] and record["restarts"][-1]["attempt"] > record["attempt"]
        if record["attempt"] and not gathering:
            self._take_over()

    def hear(self, report: Report, now: float, *, holding: Verdict | None = None) -> None:
        """`holding` is the verdict that the node had when it reported, if that is known."""
        host = report["host"]
        if host not in self._reports and self._stage == self._gather:
            self._progressed = now
        self._hearing.hear(report, now)
        if holding and holding["grace"] is not None and holding["attempt"] == self.verdict["attempt"]:
            self._halted.add(host)
        is_past = now - self._hearing.returned_at > self.launch["peer_timeout"]
        if (report["phase"] == "running" and is_past) or report["attempt"] > self._hearing.returned_in:
            self._hearing.stranded.discard(host)

    def unheard(self, now: float) -> list[str]:
        return [
            h for h in self.launch["nodes"] if h not in self._reports or self._silence(h, now) > FRESH_SECONDS
        ]

    def note_taken(self, host: str, job: str) -> None:
        """Another job holds this host. A launch that has not begun gives its other hosts back."""
        if not (self.verdict["attempt"] or self.verdict["ending"]):
            self._cause = blame(host, f"{job} has taken it first. Run again.")
            self._end("failed", describe(self._cause))

    def readmit(self, hosts: Collection[str]) -> None:
        self._strikes.readmit(hosts)

    def note_restart(self, now: float) -> None:
        """An earlier supervisor has led this launch, and nothing tells for how long there was none."""
        self._hearing.strand(self.launch["nodes"], "the node was restarted", now, self.verdict["attempt"])

    def note_pause(self, seconds: float, now: float) -> None:
        """This node has not run for so long, so it could neither hear the others nor renew their leases."""
        self._progressed += seconds
        if seconds > self.launch["peer_timeout"] - FRESH_SECONDS:
            heard, absence = self._hearing.heard, f"the node stood still for {seconds:.0f} s"
            in_touch = [host for host in heard if self._silence(host, now) < seconds + FRESH_SECONDS]
            unheard = self.launch["nodes"].keys() - heard.keys()
            self._hearing.strand([*in_touch, *unheard], absence, now, self.verdict["attempt"])

    def decide(self, now: float) -> Verdict:
        if self.verdict["state"] in FINAL_STATES:
            return self.verdict
        self.verdict = self.verdict.copy()
        # A node that is told to stop does so at once, and its peers may fail before its report arrives.
        if not self.verdict["ending"] or (self._outcome == "failed" and self._cause is None):
            timeout = self.launch["timeout"]
            if stop := next(filter(None, (report["stop"] for report in self._reports.values())), None):
                self._end("stopped", stop)
            elif timeout and self._epoch + now - self._started_at > timeout:
                self._end("stopped", f"job_timeout of {timeout} s reached")
        stage = None
        while stage != self._stage and self.verdict["state"] not in FINAL_STATES:
            stage = self._stage
            stage(now)
        stall = self._stall if self._stage == self._watch else None
        set_sickness(self.verdict, stall, self._strikes.left_out)
        return self.verdict

    def _take_over(self) -> None:
        self._fail([self.launch["leader"]], NODE_RESTARTED)

    def _gather(self, now: float) -> None:
        launch, first = self.launch, self.verdict["attempt"] == 0
        everyone = len(world.trainers(launch["nodes"]))
        needed = launch["min_nodes"] or everyone
        if preparing := self._fresh(now, "preparing"):
            self._progressed = now
        limit = launch["join_timeout" if first else "recovery_timeout"]
        late = now - self._progressed > limit
        chosen = self._welcome(self._fresh(now, "ready", "finished"))
        if late and self._count(chosen) < needed:  # A bad host is better than none.
            self.readmit(launch["nodes"])
            chosen = self._welcome(self._fresh(now, "ready", "finished"))
        missing = [h for h in launch["nodes"] if h not in chosen and h not in self._strikes.left_out]
        # While the leader was away, a newer launch may have taken the others. Its driver is finding out.
        is_unsure = now - self._hearing.returned_at < FRESH_SECONDS and self._hearing.stranded & {*missing}
        # A node with no failure to show has only had its preparation halted, and prepares again.
        unfit = {h: suspect for h in self._fresh(now, "unfit") if (suspect := self._reports[h]["suspect"])}
        if unfit and (first or everyone - len(unfit) < needed or launch["leader"] in unfit):
            self._cause = next(iter(unfit.values()))["failure"]
            self._end("failed", describe(self._cause))
        elif unfenced := [host for host in self.verdict["nodes"] if self._may_train(host, now)]:
            self.verdict["detail"] = f"making sure that {listed(unfenced)} has stopped"
        elif (
            self._count(chosen) >= needed
            and launch["leader"] in chosen
            and (not (first or is_unsure) or not missing or late)
        ):
            self._begin(chosen, now)
        elif late:
            hosts, message = self._hearing.explain_missing(missing, limit, now, lost=not first)
            self._cause = blame(hosts[0], message)
            self._end("failed", f"{listed(hosts)}: {message}")
        elif first and preparing:
            self.verdict["detail"] = f"preparing on {listed(preparing)}"
        else:
            self.verdict["detail"] = f"waiting for {listed(missing or self._strikes.left_out)}"

    def _watch(self, now: float) -> None:
        launch, members, limit = self.launch, self.verdict["nodes"], self.launch["peer_timeout"]
        phases = {host: self._phase(host) for host in members}
        working = [host for host in members if phases[host] != "finished"]
        if self._note_suspects():
            self._halt("failed", "a node failed; stopping the others")
        elif lost := [host for host in working if self._silence(host, now) > limit]:
            self._fail(*self._hearing.account_for(lost, f"silent for {limit} s. {ADVICE}"))
        elif cut := self._hearing.cut_link(working, now):
            worst, other = cut
            self._fail(
                *self._hearing.account_for([worst], f"no path to {other} for {limit} s. Run doctor.yml.")
            )
        elif restoring := [host for host in members if phases[host] == "restoring"]:
            self._progressed, self.verdict["detail"] = now, "copying the checkpoint"
            if stuck := self._stuck_copy(restoring, now):
                self._fail(*stuck)
        elif joining := [host for host in members if phases[host] in ("ready", "joining")]:
            self.verdict["detail"] = "forming the world"
            if now - self._progressed > launch["join_timeout"]:
                # All wait at the rendezvous for the one that has not reached it, or for the store itself.
                away = [host for host in joining if not self._reports[host]["at_store"]]
                store = world.store_host(launch, members)
                self._fail(
                    [store] if store and store in away else away or joining,
                    f"never joined: no worker started in {launch['join_timeout']} s. "
                    "See its torchrun lines in the logs.",
                )
        elif trainers := [host for host in working if members[host]["procs"]]:
            detail = f"{world.size(members)} worker(s) on {len(world.trainers(members))} node(s)"
            self.verdict.update({"state": "running", "detail": detail})
            self._watch_progress(trainers, now)
            if len(working) == len(members) and self._stage == self._watch:
                self._grow(now)
        else:
            self._end("succeeded", "all workers finished")

    def _watch_progress(self, trainers: list[str], now: float) -> None:
        warning, timeout = stalls.warning_seconds(self.launch), self.launch.get("stall_timeout")
        nodes = self._hearing.activities(trainers, now, steady_for=warning)
        if all(node["has_trained"] for node in nodes.values()):
            self._stall = None
            if nodes and (stuck := self._stuck_copy(trainers, now)):
                self._end("succeeded", f"all workers finished, but on {listed(stuck[0])} {stuck[1]}")
        elif timeout and (stall := stalls.in_training(nodes, timeout)):
            self._cause, self._is_hosts_own = stall
            self._halt("failed", describe(stall.failure))
        elif stall := stalls.in_training(nodes, warning):
            if self._stall is None:
                self._stall, self._is_stall_clear = stall
            self.verdict["detail"] = f"stalled. {describe(self._stall)}"
        else:
            self._stall = None

    def _stuck_copy(self, copying: list[str], now: float) -> tuple[list[str], str] | None:
        limit, trainers = stalls.chore_seconds(self.launch), world.trainers(self.verdict["nodes"])
        nodes = self._hearing.activities(trainers, now, steady_for=limit)
        hosts = stalls.in_copy(nodes, copying, limit) if nodes else []
        message = f"the copy of the checkpoint has made no progress for {limit} s. Check its disk."
        return (hosts, message) if hosts else None

    def _wind_down(self, now: float) -> None:
        """Go on once the nodes have stopped, when all their failures are known."""
        concerned = self.launch["nodes"] if self.verdict["ending"] else self.verdict["nodes"]
        if any(
            self._silence(host, now) < FRESH_SECONDS and self._reports[host]["phase"] not in IDLE_PHASES
            for host in concerned
            if host in self._reports
        ):
            return
        if self._outcome == "failed" and self._cause is None and self._note_suspects():
            self._cause = self._first_failure(now)
            self.verdict["detail"] = describe(self._cause)
        if self._outcome == "failed":  # Also the last failure may clear a host.
            self._count_strike(now)
        if self.verdict["ending"] and self._outcome != "growing":
            self.verdict.update(
                {"state": self._outcome, "failure": self._cause if self._outcome == "failed" else None}
            )
            return
        restart = Restart(
            attempt=self.verdict["attempt"] + 1,
            at=self._epoch + now,
            cause=self.verdict["detail"],
            members=[],
        )
        self.verdict["state"] = "restarting"
        self.verdict["restarts"] = [*self.verdict["restarts"], restart][-KEPT_RESTARTS:]
        self.verdict["restarts_left"] -= self._outcome == "failed"
        self._stage, self._cause, self._progressed, self._halted_at = self._gather, None, now, now

    def _count_strike(self, now: float) -> None:
        cause, left_out = self._cause if self._is_hosts_own else None, self._strikes.left_out
        others = [
            suspect["failure"]
            for host, suspect in self._suspects.items()
            if suspect["doubt"] < REACTION and cause and host != cause["host"]
        ]
        spare = self._count(self.launch["nodes"]) - (self.launch["min_nodes"] or len(self.launch["nodes"]))
        before = set(left_out)
        self._strikes.note(cause, others, now, may_spare=spare > 0 and not self.verdict["ending"])
        if cause and cause["host"] in self._strikes.left_out.keys() - before:
            self.verdict["detail"] += f". Going on without {cause['host']}; to take it back, run readmit.yml."

    def _begin(self, chosen: Collection[str], now: float) -> None:
        nodes, leader = dict(self.launch["nodes"]), self.launch["leader"]
        if leader in self._strikes.left_out:  # It goes on as a coordinator.
            nodes[leader] = {**nodes[leader], "procs": 0, "node_rank": None}
        nodes = world.seat(nodes, chosen)
        if restarts := self.verdict["restarts"]:
            self.verdict["restarts"] = bounded(
                [*restarts[:-1], {**restarts[-1], "members": world.trainers(nodes)}]
            )
        self.verdict.update({"attempt": self.verdict["attempt"] + 1, "nodes": nodes, "grace": None})
        self._stage, self._progressed, self._whole_at = self._watch, now, now
        self._stall, self._is_hosts_own = None, False
        self._suspects.clear()
        self._halted.clear()

    def _grow(self, now: float) -> None:
        members = self.verdict["nodes"]
        waiting = [host for host in self._fresh(now, "ready", "finished") if host not in members]
        chosen = self._welcome([*members, *waiting]) if waiting else members
        if self._count(chosen) <= len(trainers := world.trainers(members)):
            self._whole_at = now
        elif now - self._whole_at > SETTLE_SECONDS:
            comers = (host for host in chosen if self._count([host]) and host not in trainers)
            self._halt("growing", f"taking in {listed(comers)}")

    def _welcome(self, hosts: list[str]) -> Collection[str]:
        wanted = [h for h in hosts if h not in self._strikes.left_out or h == self.launch["leader"]]
        return self._hearing.connected(wanted, members=self.verdict["nodes"])

    def _halt(self, outcome: Literal["failed", "growing"], detail: str) -> None:
        if outcome == "failed" and not self.verdict["restarts_left"]:
            self._end(outcome, detail)
            return
        grace = self.launch["stop_grace"]
        self.verdict["grace"] = min(grace, SHORT_GRACE_SECONDS) if outcome == "failed" else grace
        self.verdict["detail"], self._stage, self._outcome = detail, self._wind_down, outcome

    def _end(self, outcome: Literal["failed", "stopped", "succeeded"], detail: str) -> None:
        self.verdict.update({"grace": self.launch["stop_grace"], "detail": detail, "ending": True})
        self._stage, self._outcome = self._wind_down, outcome

    def _fail(self, hosts: list[str], message: str) -> None:
        self._cause = blame(hosts[0], message)
        self._halt("failed", f"{listed(hosts)}: {message}")

    def _note_suspects(self) -> bool:
        """Keep this attempt's failures, as a node that starts afresh forgets its own."""
        for report in self._in_attempt():
            if suspect := report["suspect"]:
                at = suspect["at"] - report["clock"] + self._hearing.heard[report["host"]]
                self._suspects[report["host"]] = {**suspect, "at": at}
        return bool(self._suspects)

    def _first_failure(self, now: float) -> Failure:
        first = min(self._suspects.values(), key=lambda suspect: (suspect["doubt"], suspect["at"]))
        silent = [host for host in self.verdict["nodes"] if self._silence(host, now) >= FRESH_SECONDS]
        if silent and first["doubt"] >= REACTION:
            hosts, message = self._hearing.account_for(silent, f"went silent. {ADVICE}")
        elif self._stall and first["doubt"] >= REACTION:  # A rank has given up waiting for that one.
            self._is_hosts_own = self._is_stall_clear
            return self._stall
        elif first["failure"]["message"].startswith(LOST_LEADER):
            hosts, message = self._hearing.account_for(
                [first["failure"]["host"]], first["failure"]["message"]
            )
        else:
            self._is_hosts_own = first["doubt"] < REACTION and first.get("is_workers", False)
            return first["failure"]
        return blame(hosts[0], message)

    def _may_train(self, host: str, now: float) -> bool:
        report = self._reports.get(host)
        if report and report["phase"] in (*IDLE_PHASES, "preparing"):
            # A node that has not begun the attempt might still do so, on a lease from before the halt.
            lapsed = self._hearing.heard[host] - self._halted_at > self.launch["peer_timeout"]
            if report["attempt"] >= self.verdict["attempt"] or host in self._halted or lapsed:
                return False
        return (
            self._silence(host, now)
            < self.launch["peer_timeout"] + SHORT_GRACE_SECONDS + FENCE_MARGIN_SECONDS
        )

    def _fresh(self, now: float, *phases: str) -> list[str]:
        return self._hearing.fresh(self.launch["nodes"], now, *phases)

    def _in_attempt(self) -> list[Report]:
        """The reports of the members that have begun this attempt, or never can."""
        reports = (self._reports.get(host) for host in self.verdict["nodes"])
        attempt = self.verdict["attempt"]
        return [each for each in reports if each and (each["attempt"] == attempt or each["phase"] == "unfit")]

    def _phase(self, host: str) -> str:
        report = self._reports[host]
        return report["phase"] if report["attempt"] == self.verdict["attempt"] else "ready"

    def _count(self, hosts: Collection[str]) -> int:
        """Those of them that may train."""
        nodes, left_out = self.launch["nodes"], self._strikes.left_out
        return sum(1 for host in hosts if nodes[host]["procs"] and host not in left_out)
