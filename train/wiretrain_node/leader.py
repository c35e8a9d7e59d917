"""The leader's decisions about a launch, from what the nodes report. Pure: time is an argument."""

from __future__ import annotations

from typing import TypedDict

from .formats import FINAL_STATES, Failure, Launch, listed

# A node that is winding down still reports. One that does not is not waited for.
FAREWELL_SECONDS = 5


class Suspect(TypedDict):
    """A failure that may be the first. Lower `doubt` wins, then the earlier time."""

    failure: Failure
    doubt: int
    at: float


class Report(TypedDict):
    host: str
    launch: str
    phase: str  # preparing, ready, joining, running or done
    at_store: bool
    stop: str | None  # Why this node was told to stop.
    suspect: Suspect | None
    clock: float  # The node's own, which `suspect` also uses.


class Verdict(TypedDict):
    state: str
    attempt: int  # 0 until every node is ready.
    ending: bool  # Nodes stop their workers.
    detail: str
    failure: Failure | None


def first_verdict() -> Verdict:
    return Verdict(state="starting", attempt=0, ending=False, detail="waiting for the leader", failure=None)


def blame(host: str, message: str) -> Failure:
    return Failure(host=host, rank=None, message=message, output="")


class Leader:
    def __init__(self, launch: Launch, now: float) -> None:
        self.verdict = first_verdict()
        self._launch = launch
        self._reports: dict[str, Report] = {}
        self._heard: dict[str, float] = {}
        self._began = now
        self._progressed = now  # The join deadline counts from here, so that a large fleet has time.
        self._outcome = "failed"

    def hear(self, report: Report, now: float) -> None:
        if report["host"] not in self._reports:
            self._progressed = now
        self._reports[report["host"]] = report
        self._heard[report["host"]] = now

    def decide(self, now: float) -> Verdict:
        if not self.verdict["ending"]:
            self.verdict = self.verdict.copy()
            self._watch(now)
        if not self.verdict["ending"]:
            self._advance(now)
        if self.verdict["ending"] and self.verdict["state"] not in FINAL_STATES:
            self.verdict = self.verdict.copy()
            self._conclude(now)
        return self.verdict

    def _in(self, *phases: str) -> list[str]:
        return [
            h for h in self._launch["nodes"] if h in self._reports and self._reports[h]["phase"] in phases
        ]

    def _end(self, outcome: str, detail: str, failure: Failure | None = None) -> None:
        self._outcome = outcome
        self.verdict.update({"ending": True, "detail": detail, "failure": failure})

    def _fail(self, hosts: list[str], message: str) -> None:
        self._end("failed", f"{listed(hosts)}: {message}", blame(hosts[0], message))

    def _watch(self, now: float) -> None:
        """End the launch if anything calls for it."""
        launch, reports = self._launch, self._reports.values()
        unfinished = self._in("preparing", "ready", "joining", "running")
        if stop := next(filter(None, (report["stop"] for report in reports)), None):
            self._end("stopped", stop)
        elif any(report["suspect"] for report in reports):
            self._end("failed", "a node failed; stopping the others")
        elif lost := [host for host in unfinished if now - self._heard[host] > launch["peer_timeout"]]:
            self._fail(lost, f"silent for {launch['peer_timeout']} s. Check the host and its network.")
        elif launch["timeout"] and now - self._began > launch["timeout"]:
            self._end("stopped", f"job_timeout of {launch['timeout']} s reached")

    def _advance(self, now: float) -> None:
        nodes, limit = self._launch["nodes"], self._launch["join_timeout"]
        late = now - self._progressed > limit
        if absent := [host for host in nodes if host not in self._reports]:
            self.verdict["detail"] = f"waiting for {listed(absent)}"
            if late:
                self._fail(absent, f"never joined: not heard from in {limit} s. Check its node and its link.")
        elif preparing := self._in("preparing"):
            self.verdict["detail"] = f"preparing on {listed(preparing)}"
        elif self.verdict["attempt"] == 0:
            self.verdict.update({"attempt": 1, "detail": "forming the world"})
            self._progressed = now
        elif joining := self._in("ready", "joining"):
            if late:
                # All wait at the rendezvous for the one that has not reached it, or for the store itself.
                away = [host for host in joining if not self._reports[host]["at_store"]]
                leader = self._launch["leader"]
                self._fail(
                    [leader] if leader in away else away or joining,
                    f"never joined: no worker started in {limit} s. See its torchrun lines in the logs.",
                )
        elif any(nodes[host]["procs"] for host in self._in("running")):
            trainers = sum(1 for node in nodes.values() if node["procs"])
            detail = f"{self._launch['world_size']} worker(s) on {trainers} node(s)"
            self.verdict.update({"state": "running", "detail": detail})
        else:
            self._end("succeeded", "all workers finished")

    def _conclude(self, now: float) -> None:
        """Give the outcome once the nodes have stopped, when all their failures are known."""
        if any(
            report["phase"] != "done" and now - self._heard[host] < FAREWELL_SECONDS
            for host, report in self._reports.items()
        ):
            return
        self.verdict["state"] = self._outcome
        if self._outcome == "failed" and self.verdict["failure"] is None:
            ranked = [
                ((suspect["doubt"], suspect["at"] - report["clock"] + self._heard[host]), suspect["failure"])
                for host, report in self._reports.items()
                if (suspect := report["suspect"])
            ]
            failure = min(ranked, key=lambda entry: entry[0])[1]
            self.verdict.update({"failure": failure, "detail": f"{failure['host']}: {failure['message']}"})
