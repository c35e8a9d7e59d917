"""How the benchmarks take turns and report."""

import json
import math
from collections import defaultdict

from wiretrain_bench.results import Row, Target, alternate, ratio


def test_contenders_take_turns_and_are_compared_by_medians():
    figures = iter([10, 1, 30, 100, 20, 2])

    runs = alternate({"baseline": lambda: next(figures), "wiretrain": lambda: next(figures)}, repeats=3)

    assert runs == {"baseline": [10, 30, 20], "wiretrain": [1, 100, 2]}
    assert ratio(runs, "baseline", "wiretrain") == 10


def test_a_miss_is_shown_and_what_never_happened_is_null():
    row = Row("time", defaultdict(list, wiretrain=[math.inf, 3, math.inf]), Target(3.5, "x", at_least=4))

    document = json.loads(json.dumps(row.document(), allow_nan=False))

    assert str(row.target) == "3.5x, MISSED (at least 4)"
    assert (document["medians"], document["target"]["met"]) == ({"wiretrain": None}, False)
