"""Follows one launch on this node: runs its part, reports to the leader and records the verdict."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress

from . import journal, protocol
from .formats import FINAL_STATES, JobRecord, Order
from .leader import Leader, Report, Suspect, Verdict, blame, first_verdict
from .protocol import Message
from .runner import Runner
from .state import NODE_DATA, NODE_STATE, WiretrainError, read_document, write_document

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
REPORT_SECONDS = 1.0


class Job:
    def __init__(self, order: Order, stored: JobRecord | None) -> None:
        """`stored` is this launch's record, if an earlier supervisor has begun it."""
        self.launch = launch = order["launch"]
        self._order, self._host = order, order["host"]
        self._resumed = stored is not None
        self._logs = NODE_DATA.logs(launch["name"]) / launch["id"]
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._heard_at: float | None = None
        self._began = time.monotonic()
        self._leader = Leader(launch, self._began) if launch["leader"] == self._host else None
        self._verdict = first_verdict()
        self._report = Report(
            host=self._host,
            launch=launch["id"],
            phase="preparing",
            at_store=False,
            stop=None,
            suspect=None,
            clock=0,
        )
        self.record = stored or JobRecord(
            name=launch["name"],
            launch=launch["id"],
            number=launch["number"],
            identity=launch["identity"],
            hosts=sorted(launch["nodes"], key=lambda host: launch["nodes"][host]["first_rank"]),
            leader=launch["leader"],
            state="starting",
            attempt=0,
            detail="",
            failure=None,
            started_by=launch["started_by"],
            commit=launch["commit"],
            started_at=time.time(),
            ended_at=None,
        )

    @property
    def ended(self) -> bool:
        return self.record["state"] in FINAL_STATES

    def hear(self, request: Message) -> Message:
        """Answer a follower. The verdict stays available after the end, until the next launch."""
        if self._leader is None or request["report"]["launch"] != self.launch["id"]:
            return {"refused": "it does not lead this launch"}
        if self.ended:
            record = self.record
            verdict = Verdict(
                state=record["state"],
                attempt=record["attempt"],
                ending=True,
                detail=record["detail"],
                failure=record["failure"],
            )
            return {"verdict": verdict}
        with self._lock:
            self._leader.hear(request["report"], time.monotonic())
            return {"verdict": self._leader.verdict}

    def run(self) -> None:
        """Return when the launch has ended and none of its processes is left here."""
        if self._leader is None:
            threading.Thread(target=self._keep_reporting, daemon=True).start()
        if self._resumed:
            self._give_up("the node was restarted while the job ran")
        else:
            try:
                self._work()
            except (OSError, WiretrainError) as error:
                log.exception("job: cannot run launch %s", self.launch["id"])
                self._give_up(f"cannot run the job: {error}")
        while self._consult()["state"] not in FINAL_STATES:
            time.sleep(TICK_SECONDS)
        self._store(self._verdict)

    def _work(self) -> None:
        self._store(self._verdict)  # First, so that a crash cannot make the launch run twice.
        journal.prune(NODE_DATA, limit=self.launch["log_limit"])
        self._logs.mkdir(parents=True, exist_ok=True)
        write_document(self._logs / "launch.json", self.launch, mode=0o644)
        secrets = read_document(NODE_STATE.secrets)["secrets"]
        output = journal.Journal(self._logs, limit=self.launch["log_limit"], secrets=secrets.values())
        runner = Runner(self._order, secrets, output)
        while runner.phase != "done":
            verdict = self._consult()
            stop = verdict["ending"] or self._report["stop"] is not None
            runner.advance(go=verdict["attempt"] > 0, stop=stop, wait=TICK_SECONDS)
            at_store = runner.phase == "joining" and runner.at_store()
            self._update(
                {**self._report, "phase": runner.phase, "suspect": runner.suspect(), "at_store": at_store}
            )

    def _give_up(self, message: str) -> None:
        suspect = Suspect(failure=blame(self._host, message), doubt=0, at=time.monotonic())
        self._update({**self._report, "phase": "done", "suspect": suspect})

    def _update(self, report: Report) -> None:
        if report != self._report:
            self._report = report
            self._news.set()

    def _consult(self) -> Verdict:
        now = time.monotonic()
        if self._report["stop"] is None:
            stop = read_document(NODE_STATE.stop)
            if stop and stop["launch"] == self.launch["id"]:
                self._update({**self._report, "stop": stop["reason"]})
        if self._leader is not None:
            with self._lock:
                self._leader.hear({**self._report, "clock": now}, now)
                self._verdict = self._leader.decide(now)
        elif self._verdict["state"] not in FINAL_STATES:
            self._check_lease(now)
        if self._verdict["state"] not in FINAL_STATES:
            self._store(self._verdict)
        return self._verdict

    def _check_lease(self, now: float) -> None:
        """Without its leader a node ends the launch by itself; it never trains on alone."""
        silence = now - (self._heard_at or self._began)
        limit = self.launch["join_timeout" if self._heard_at is None else "peer_timeout"]
        if self._report["stop"] is not None and silence > 5 * REPORT_SECONDS:
            self._verdict = {
                **self._verdict,
                "state": "stopped",
                "ending": True,
                "detail": self._report["stop"],
            }
        elif silence > limit:
            what = "never joined: not heard from in" if self._heard_at is None else "silent for"
            failure = blame(self.launch["leader"], f"{what} {limit} s. Check the host and its network.")
            detail = f"{failure['host']}: {failure['message']}"
            self._verdict = {
                **self._verdict,
                "state": "failed",
                "ending": True,
                "detail": detail,
                "failure": failure,
            }

    def _keep_reporting(self) -> None:
        address = self.launch["nodes"][self.launch["leader"]]["address"]
        while self._verdict["state"] not in FINAL_STATES:
            self._news.clear()
            with suppress(OSError, WiretrainError):  # _check_lease() decides when silence matters.
                report = {**self._report, "clock": time.monotonic()}
                verdict = protocol.ask(address, {"op": "report", "report": report})["verdict"]
                self._heard_at = time.monotonic()
                if self._verdict["state"] not in FINAL_STATES:
                    self._verdict = verdict
            waiting = self._report["phase"] in ("ready", "done")
            self._news.wait(REPORT_SECONDS / 4 if waiting else REPORT_SECONDS)

    def _store(self, verdict: Verdict) -> None:
        record = self.record.copy()
        record.update({"state": verdict["state"], "detail": verdict["detail"], "failure": verdict["failure"]})
        record["attempt"] = max(record["attempt"], verdict["attempt"])
        if record["state"] in FINAL_STATES:
            record["ended_at"] = time.time()
            NODE_STATE.secrets.unlink(missing_ok=True)
        if record == self.record:
            return
        log.info("job: %s %s: %s", record["launch"], record["state"], record["detail"])
        for path in (NODE_STATE.job, NODE_DATA.last(record["name"]), self._logs / "result.json"):
            with suppress(OSError):  # On a full disk, the record is still served from memory.
                path.parent.mkdir(parents=True, exist_ok=True)
                write_document(path, record, mode=0o644)
        self.record = record
