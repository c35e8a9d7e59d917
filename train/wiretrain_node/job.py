"""Follows one launch on this node: runs its part, reports to the leader and records the verdict."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from . import journal, names, protocol, world
from .formats import FINAL_STATES, JobRecord, Order, describe_restart
from .leader import ADVICE, Leader
from .protocol import Message
from .reports import IDLE_PHASES, SHORT_GRACE_SECONDS, Report, Suspect, Verdict, blame, describe, verdict_of
from .runner import Runner
from .state import NODE_DATA, NODE_STATE, WiretrainError, digest_of, read_document, write_document
from .tunnel import Tunnel

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
REPORT_SECONDS = 1.0


class Job:
    def __init__(self, order: Order, stored: JobRecord | None, tunnel: Tunnel) -> None:
        """`stored` is this launch's record, if an earlier supervisor has begun it."""
        self.order, self._host, self._tunnel = order, order["host"], tunnel
        self.launch = launch = order["launch"]
        self.record = stored or _first_record(order)
        self._logs = NODE_DATA.logs(launch["name"]) / launch["id"]
        self._lock, self._news = threading.Lock(), threading.Event()
        self._born, self._order_stamp = time.monotonic(), 0
        self._leased_at: float | None = None
        self._leader = None
        if launch["leader"] == self._host:
            self._leader = Leader(launch, self.record, self._born, clock=time.time())
        self._heard = verdict_of(self.record)
        self._announced = self._heard, digest_of(self._heard)
        self._stored = stored
        self._report = Report(
            host=self._host,
            launch=launch["id"],
            attempt=self.record["attempt"],
            phase="preparing",
            at_store=False,
            stop=None,
            suspect=self._suspect("the node was restarted while the job ran")
            if self.record["attempt"]
            else None,
            unreached=[],
            cut=[],
            clock=0,
        )

    @property
    def ended(self) -> bool:
        return self.record["state"] in FINAL_STATES

    def hear(self, request: Message) -> Message:
        """Answer a follower. The verdict stays available after the end, until the next launch."""
        if self._leader is None or request["report"]["launch"] != self.launch["id"]:
            return {"refused": "it does not lead this launch"}
        with self._lock:
            self._leader.hear(request["report"], time.monotonic())
            verdict, digest = self._announced
        return {"verdict": None if request["has"] == digest else verdict, "digest": digest}

    def run(self) -> None:
        """Return when the launch has ended and none of its processes is left here."""
        if self._leader is None:
            threading.Thread(target=self._keep_reporting, daemon=True).start()
        try:
            self._work()
        except (OSError, WiretrainError) as error:
            log.exception("job: cannot run launch %s", self.launch["id"])
            self._update(
                {**self._report, "phase": "unfit", "suspect": self._suspect(f"cannot run the job: {error}")}
            )
        while (verdict := self._consult())["state"] not in FINAL_STATES:
            time.sleep(TICK_SECONDS)
        self._store(verdict)

    def _work(self) -> None:
        if self._consult()["ending"] or self._report["stop"]:
            self._update({**self._report, "phase": "ready"})
            return
        journal.prune(NODE_DATA, limit=self.launch["log_limit"])
        self._logs.mkdir(parents=True, exist_ok=True)
        write_document(self._logs / "launch.json", self.launch, mode=0o644)
        if (stored := read_document(NODE_STATE.secrets)) is None:
            raise WiretrainError("its secrets are gone. Run the job again.")
        secrets = stored["secrets"]
        output = journal.Journal(self._logs, limit=self.launch["log_limit"], secrets=secrets.values())
        with Runner(self.order, secrets, output, prepared=self._logs / ".prepared") as runner:
            while True:
                verdict = self._consult()
                self._steer(runner, verdict, output)
                runner.advance(wait=TICK_SECONDS)
                self.record = {**self.record, "warning": runner.warning or self.record["warning"]}
                at_store = runner.phase == "joining" and runner.at_store()
                suspect = self._report["suspect"] if runner.attempt is None else None
                self._update(
                    {
                        **self._report,
                        "phase": runner.phase,
                        "at_store": at_store,
                        "suspect": runner.suspect() or suspect,
                    }
                )
                if runner.phase in IDLE_PHASES and (verdict["ending"] or self._report["stop"]):
                    return

    def _steer(self, runner: Runner, verdict: Verdict, output: journal.Journal) -> None:
        attempt, nodes = verdict["attempt"], verdict["nodes"]
        if self._lease_is_over():
            runner.stop(
                SHORT_GRACE_SECONDS, why=self._suspect(f"lost the leader for {self.launch['peer_timeout']} s")
            )
        if verdict["ending"] or self._report["stop"]:
            runner.stop(self.launch["stop_grace"], preparation=True)
        elif verdict["grace"] is not None:
            runner.stop(verdict["grace"])
        elif attempt > self._report["attempt"]:
            runner.stop(SHORT_GRACE_SECONDS)  # A node that was cut off may have missed the halt.
            if self._host in nodes and runner.phase in ("ready", "finished") and not self._lease_is_over():
                output.write("wiretrain", list(map(describe_restart, verdict["restarts"][-1:])))
                if self._tunnel.membership:
                    names.publish(self._tunnel.membership["table"], nodes)
                runner.begin(attempt, nodes)
                self._update({**self._report, "attempt": attempt, "phase": runner.phase, "suspect": None})

    def _suspect(self, message: str) -> Suspect:
        return Suspect(failure=blame(self._host, message), doubt=0, at=time.monotonic())

    def _update(self, report: Report) -> None:
        if report != self._report:
            self._report = report
            self._news.set()

    def _full_report(self, now: float) -> Report:
        report: Report = {**self._report, "clock": now}
        if paths := self._tunnel.pathfinder.paths:
            report["unreached"] = paths.out_of_reach(now, seconds=0)
            report["cut"] = paths.out_of_reach(now, seconds=self.launch["peer_timeout"])
        return report

    def _consult(self) -> Verdict:
        now = time.monotonic()
        self._read_orders()
        if self._leader is None:
            verdict = self._without_leader(now) if self._lease_is_over() or self._report["stop"] else None
            verdict = verdict or self._heard
        else:
            with self._lock:
                self._leader.hear(self._full_report(now), now)
                verdict = self._leader.decide(now)
        if verdict["state"] not in FINAL_STATES:
            self._store(verdict)
        return verdict

    def _read_orders(self) -> None:
        if self._report["stop"] is None:
            stop = read_document(NODE_STATE.stop)
            if stop and stop["launch"] == self.launch["id"]:
                self._update({**self._report, "stop": stop["reason"]})
        if (stamp := NODE_STATE.order.stat().st_mtime_ns) != self._order_stamp:  # Hosts were added.
            order: Order = read_document(NODE_STATE.order)
            self._order_stamp, self.launch["nodes"] = stamp, order["launch"]["nodes"]
            self.order["issued"] = order["issued"]

    def _lease_is_over(self) -> bool:
        """A node never trains on without its leader."""
        if self._leader is not None or self._heard["state"] in FINAL_STATES:
            return False
        return time.monotonic() - (self._leased_at or self._born) > self.launch["peer_timeout"]

    def _without_leader(self, now: float) -> Verdict | None:
        """What a follower makes of the launch while its leader is silent."""
        heard, leader, silence = self._heard, self.launch["leader"], now - (self._leased_at or self._born)
        if self._report["stop"]:
            if silence < 5 * REPORT_SECONDS or heard["state"] in FINAL_STATES:
                return None
            return {**heard, "state": "stopped", "ending": True, "detail": self._report["stop"]}
        limit, what = self.launch["peer_timeout"], "silent for"
        if self._leased_at is None and not heard["attempt"]:
            limit, what = self.launch["join_timeout"], "never joined: not heard from in"
        elif heard["restarts_left"] or heard["state"] == "restarting":
            limit += self.launch["recovery_timeout"]
        if silence <= limit:
            state = "restarting" if heard["attempt"] else "starting"
            return {**heard, "state": state, "detail": f"waiting for the leader, {leader}"}
        failure = blame(leader, f"{what} {limit} s. {ADVICE}")
        self._heard = {
            **heard,
            "state": "failed",
            "ending": True,
            "detail": describe(failure),
            "failure": failure,
        }
        return self._heard

    def _keep_reporting(self) -> None:
        address, digest = self.launch["nodes"][self.launch["leader"]]["address"], None
        while not self.ended and self._heard["state"] not in FINAL_STATES:
            self._news.clear()
            with suppress(OSError, WiretrainError):  # The lease decides when silence matters.
                sent_at = time.monotonic()
                reply = protocol.ask(
                    address, {"op": "report", "report": self._full_report(sent_at), "has": digest}
                )
                if self._heard["state"] not in FINAL_STATES:
                    self._heard, digest = reply["verdict"] or self._heard, reply["digest"]
                self._leased_at = sent_at  # Before the leader's own count began.
            waiting = self._report["phase"] in IDLE_PHASES
            self._news.wait(REPORT_SECONDS / 4 if waiting else REPORT_SECONDS)

    def _store(self, verdict: Verdict) -> None:
        """An attempt is on disk before it is begun or announced, so that no crash makes it run twice."""
        record: JobRecord = {
            **self.record,
            "hosts": list(world.seat(self.launch["nodes"], self.launch["nodes"])),
            "issued": self.order["issued"],
            "state": verdict["state"],
            "attempt": verdict["attempt"],
            "nodes": verdict["nodes"],
            "detail": verdict["detail"],
            "failure": verdict["failure"],
            "restarts": verdict["restarts"],
            "restarts_left": verdict["restarts_left"],
        }
        if record["state"] in FINAL_STATES:
            record["ended_at"] = time.time()
            NODE_STATE.secrets.unlink(missing_ok=True)
        if record != self._stored:
            log.info("job: %s %s: %s", record["launch"], record["state"], record["detail"])
            for path in (NODE_STATE.job, NODE_DATA.last(record["name"]), self._logs / "result.json"):
                with suppress(OSError):  # On a full disk, the record is still served from memory.
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_document(path, record, mode=0o644)
            self.record = self._stored = record
        if verdict != self._announced[0]:
            self._announced = verdict, digest_of(verdict)


def _first_record(order: Order) -> JobRecord:
    launch = order["launch"]
    return JobRecord(
        name=launch["name"],
        launch=launch["id"],
        number=launch["number"],
        identity=launch["identity"],
        terms=launch["terms"],
        issued=order["issued"],
        hosts=list(launch["nodes"]),
        leader=launch["leader"],
        state="starting",
        attempt=0,
        nodes={},
        detail="waiting for the leader",
        warning=None,
        failure=None,
        restarts=[],
        restarts_left=launch["max_restarts"],
        started_by=launch["started_by"],
        commit=launch["commit"],
        started_at=time.time(),
        ended_at=None,
    )
