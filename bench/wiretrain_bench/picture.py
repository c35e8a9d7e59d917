"""Draws loss against time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .results import Row

COLORS = ("#d55e00", "#0072b2", "#777777")


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(rows), 3.6), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(rows), sharex=True, sharey=True, squeeze=False)[0]
    for panel, row in zip(panels, rows):
        panel.axhline(row.details["goal"], color=COLORS[0], linewidth=0.8, linestyle=":")
        for color, (name, points) in zip(COLORS, row.details["curves"].items()):
            panel.plot(*zip(*points), label=name, color=color, marker="o", markersize=3)
        panel.set(title=f"{row.details['mbit']} Mbit/s", xlabel="Seconds of training", xscale="log")
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.xaxis.set_minor_formatter("")
        panel.grid(color="0.92", which="both")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Validation loss")
    panels[0].legend(frameon=False)
    figure.savefig(path)
