"""What the log, the summary and the supervisor learn of one model under job_compression=diloco."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable

from wiretrain_torch.diloco.rounds import Rounds

from .events import say, tell
from .timing import CLOCK

NOTABLE_CHANGE = 1.5  # The interval is logged again once it has changed by this factor.
NOTABLE_SHARE = 0.05

_reporters: list[Reporter] = []


class Reporter:
    def __init__(self, rounds: Rounds, bits: int, has_uncounted_step: Callable[[], bool]) -> None:
        self._rounds, self._bits, self._has_uncounted_step = rounds, bits, has_uncounted_step
        self._said_every, self._has_met, self._pid = 0, False, os.getpid()
        self._marks: list[tuple[float, float, float, float]] = []  # At the first step, and at the last.
        CLOCK.exchanges.append(lambda: rounds.waited)
        _reporters.append(self)
        atexit.register(self._sum_up)

    def close(self) -> None:
        """Its model has been wrapped again."""
        _reporters.remove(self)
        atexit.unregister(self._sum_up)

    def note_step(self) -> None:
        rounds, schedule = self._rounds, self._rounds.schedule
        self._marks[1:] = [(time.monotonic(), rounds.waited, rounds.worked, CLOCK.collectives)]
        CLOCK.note_step(rounds.steps)
        if not self._has_met and rounds.has_met:
            self._has_met = True
            tell(compressed=True)
        is_news = not self._said_every / NOTABLE_CHANGE < schedule.every < self._said_every * NOTABLE_CHANGE
        if is_news and (schedule.measured or not schedule.is_automatic):
            self._said_every, times = schedule.every, schedule.measured
            reason = times and (
                f" A step takes {times.step:.3g} s. The whole model takes {times.link:.3g} s to exchange, "
                f"and {times.work:.3g} s of work."
            )
            say(f"{self._setting()}.{reason or ''}")

    def _setting(self) -> str:
        every = self._rounds.schedule.every
        model = f"model {_reporters.index(self) + 1}" if len(_reporters) > 1 else "the model"
        return f"job_compression=diloco exchanges {model} every {every} steps, at {self._bits} bits"

    def _sum_up(self) -> None:
        if len(self._marks) < 2 or os.getpid() != self._pid or os.environ.get("RANK", "0") != "0":
            return
        seconds, waited, worked, collectives = (last - first for first, last in zip(*self._marks))
        causes = {
            "waiting for the exchange": waited / seconds,
            "the outer steps": worked / seconds,
            "the script's own collectives": collectives / seconds,
        }
        notable = [f"{share:.0%} went to {what}" for what, share in causes.items() if share >= NOTABLE_SHARE]
        shares = "; ".join([f"{max(0, 1 - sum(causes.values())):.0%} of the time was computing", *notable])
        steps, behind = (
            each + self._has_uncounted_step() for each in (self._rounds.steps, self._rounds.behind)
        )
        lack = f"Rank 0's weights lack at most the last {behind} of the other hosts' {steps} steps."
        if 2 * behind > steps and (self._has_met or len(_reporters) > 1):  # Otherwise the job fails.
            tell(warning=f"{lack} Train for longer, or lower job_diloco_every.")
        ending = lack if behind else f"The hosts have merged their weights after all {steps} steps."
        say(remark := f"{self._setting()}. {shares}. {ending}")
        tell(remark=remark, topic=f"diloco {_reporters.index(self)}")
