"""What a part of the benchmarks returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    figure: float
    unit: str
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def met(self) -> bool:
        return self.at_least <= self.figure <= self.at_most

    def __str__(self) -> str:
        bound = f"at most {self.at_most:.3g}" if self.at_most < math.inf else f"at least {self.at_least:.3g}"
        return f"{self.figure:.3g}{self.unit}, {'met' if self.met else 'MISSED'} ({bound})"


@dataclass(frozen=True)
class Row:
    measure: str
    runs: Mapping[str, list[float]]  # Of each contender.
    target: Target | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def document(self) -> dict[str, Any]:
        medians = {name: median(runs) for name, runs in self.runs.items()}
        target = self.target and {**asdict(self.target), "met": self.target.met}
        return dict(_finite({**vars(self), "medians": medians, "target": target}))


def alternate(contenders: Mapping[str, Callable[[], T]], *, repeats: int) -> dict[str, list[T]]:
    """In turns, so that a slow spell of the machine falls on all alike."""
    runs: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            runs[name].append(measure())
    return runs


def ratio(runs: Mapping[str, list[float]], one: str, other: str) -> float:
    return median(runs[one]) / median(runs[other])


def _finite(value: Any) -> Any:
    """JSON has no infinity, which stands for what never happened."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
