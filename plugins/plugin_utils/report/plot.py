"""Draw a job's metrics.jsonl. Users' scripts write that file, so what cannot be read is skipped."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

MAX_POINTS = 2000  # More than the picture has pixels across.
MAX_LINE = 2**20
MAX_MAGNITUDE = 1e100  # An axis overflows near the largest float.


@dataclass(frozen=True)
class Curve:
    panel: str
    label: str
    color: str
    keys: tuple[str, ...]


CURVES = (
    Curve("Loss", "training", "#0072b2", ("loss", "train_loss")),
    Curve("Loss", "validation", "#d55e00", ("val_loss", "eval_loss")),
    Curve("Tokens per second", "throughput", "#009e73", ("tokens_per_second",)),
    Curve("Samples per second", "throughput", "#009e73", ("samples_per_second",)),
)


@dataclass
class Series:
    """Any number of points, held as the means of at most MAX_POINTS runs of neighbours."""

    xs: list[float] = field(default_factory=list)
    ys: list[float] = field(default_factory=list)
    run_length: int = 1
    room: int = 0  # How many more points the last run takes.

    def add(self, x: float, y: float) -> None:
        if not self.room:
            if len(self.xs) == MAX_POINTS:
                self.xs, self.ys = _halve(self.xs), _halve(self.ys)
                self.run_length *= 2
            self.xs.append(0.0)
            self.ys.append(0.0)
            self.room = self.run_length
        self.room -= 1
        count = self.run_length - self.room
        self.xs[-1] += (x - self.xs[-1]) / count
        self.ys[-1] += (y - self.ys[-1]) / count


def draw_metrics(metrics: Path, picture: Path, *, title: str) -> bool:
    """Draw loss and throughput against the step, as a PNG. Return False if there is nothing to draw."""
    curves = read_curves(metrics)
    if not curves:
        return False

    # matplotlib is slow to import, and most runs draw nothing.
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import MaxNLocator

    names = list(dict.fromkeys(curve.panel for curve in curves))
    heights = [3.6 if name == "Loss" else 1.9 for name in names]
    figure = Figure(
        figsize=(8, sum(heights) + 0.8), dpi=150, layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.08)
    )
    grid = figure.subplots(len(names), sharex=True, squeeze=False, height_ratios=heights)
    panels = dict(zip(names, grid[:, 0], strict=True))

    for curve, series in curves.items():
        marker = "o" if len(series.xs) <= 50 else ""  # A lone point has no line to show it.
        label = f"{curve.label}, last {_rounded(series.ys[-1])}"
        panels[curve.panel].plot(
            series.xs, series.ys, color=curve.color, label=label, marker=marker, markersize=3.5
        )
    for name, panel in panels.items():
        panel.set_ylabel(name)
        panel.grid(color="0.92")
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
        if name != "Loss":  # From zero, so that jitter does not look like a collapse.
            panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
            panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")

    bottom = panels[names[-1]]
    bottom.set_xlabel("Step")
    bottom.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    bottom.xaxis.set_major_formatter("{x:,.10g}")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    figure.align_ylabels()
    figure.savefig(picture, format="png")
    return True


def read_curves(metrics: Path) -> dict[Curve, Series]:
    """Return the curves that have points. A line without a step takes the last one seen, else its number."""
    curves = {curve: Series() for curve in CURVES}
    step = None
    for number, record in _records(metrics):
        if _plottable(given := record.get("step")):
            step = given
        for curve, series in curves.items():
            value = next(filter(_plottable, map(record.get, curve.keys)), None)
            if value is not None:
                series.add(number if step is None else step, value)
    return {curve: series for curve, series in curves.items() if series.xs}


def _records(metrics: Path) -> Iterator[tuple[int, Mapping[str, object]]]:
    decoder = json.JSONDecoder(parse_int=float)
    with metrics.open(encoding="utf-8-sig", errors="replace") as file:
        # An overlong line arrives in pieces, which fail to parse like any other broken line.
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
            try:
                record = decoder.decode(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict):
                yield number, record


def _plottable(value: object) -> TypeGuard[float]:
    return isinstance(value, float) and abs(value) < MAX_MAGNITUDE  # False for NaN too.


def _halve(values: list[float]) -> list[float]:
    return [(left + right) / 2 for left, right in zip(values[::2], values[1::2], strict=True)]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e12 else f"{value:.4g}"
