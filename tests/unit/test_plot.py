"""Drawing a job's metrics.jsonl, whatever its script wrote there."""

import json
import subprocess
import sys
import tracemalloc

import pytest
from matplotlib.image import imread

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.report import plot


@pytest.fixture
def metrics(tmp_path):
    return tmp_path / "metrics.jsonl"


def write(metrics, records):
    metrics.write_text("".join(json.dumps(record) + "\n" for record in records))


def points(metrics):
    return {
        curve.keys[0]: list(zip(series.xs, series.ys, strict=True))
        for curve, series in plot.read_curves(metrics).items()
    }


def colors(picture):
    pixels = (imread(picture)[..., :3] * 255).round().astype(int) @ [2**16, 2**8, 1]
    return {f"#{pixel:06x}" for pixel in set(pixels.flat)}


@pytest.mark.parametrize(
    "keys",
    [
        {"loss", "val_loss", "tokens_per_second"},
        {"train_loss", "eval_loss", "samples_per_second"},
        {"val_loss"},
        {"tokens_per_second"},
    ],
)
def test_the_picture_shows_the_curves_that_the_file_has(metrics, tmp_path, keys):
    write(metrics, [{"step": step, **dict.fromkeys(keys, 1 / step)} for step in (1, 2, 3)])

    assert plot.draw_metrics(metrics, tmp_path / "metrics.png", title="job")
    drawn = colors(tmp_path / "metrics.png") & {curve.color for curve in plot.CURVES}
    assert drawn == {curve.color for curve in plot.CURVES if keys & set(curve.keys)}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_lone_zero_is_drawn_under_a_title_that_is_bad_mathtext(metrics, tmp_path):
    write(metrics, [{"step": 0, "loss": 0, "tokens_per_second": 0}])

    assert plot.draw_metrics(metrics, tmp_path / "metrics.png", title=r"$\nonsense{$")
    assert plot.CURVES[0].color in colors(tmp_path / "metrics.png")


@pytest.mark.parametrize("text", ["", "\n", '{"step": 1, "accuracy": 0.5}\n', '{"loss": NaN}\n'])
def test_nothing_to_draw_leaves_no_picture(metrics, tmp_path, text):
    metrics.write_text(text)

    assert not plot.draw_metrics(metrics, tmp_path / "metrics.png", title="job")
    assert not (tmp_path / "metrics.png").exists()


def test_broken_lines_cost_only_themselves(metrics):
    lines = [
        b'\xef\xbb\xbf{"step": 0, "loss": 4}',
        b"",
        b"[1, 2]",
        b"[" * 100_000,
        b"\xff\xfe not text",
        b'{"step": 1, "loss": NaN, "val_loss": 3.5}',
        *(b'{"loss": %s}' % bad for bad in (b"-Infinity", b"1e308", b"9" * 5000, b"true", b"null", b'"2"')),
        b'{"step": 2, "loss": 0}',
        b'{"step": 3, "loss": 1.',
    ]
    metrics.write_bytes(b"\r\n".join(lines))

    assert points(metrics) == {"loss": [(0, 4), (2, 0)], "val_loss": [(1, 3.5)]}


def test_line_numbers_stand_in_for_steps(metrics):
    write(metrics, [{"loss": 3}, {"note": "warm"}, {"loss": 2}])

    assert points(metrics) == {"loss": [(1, 3), (3, 2)]}


def test_a_line_without_a_step_belongs_to_the_step_before(metrics):
    write(metrics, [{"step": 500, "loss": 3}, {"eval_loss": 2}])

    assert points(metrics)["val_loss"] == [(500, 2)]


def test_a_long_run_is_averaged_from_end_to_end(metrics):
    write(metrics, ({"step": step, "loss": 2 * step} for step in range(20_001)))

    curve = points(metrics)["loss"]
    assert plot.MAX_POINTS / 2 <= len(curve) <= plot.MAX_POINTS
    assert (curve[0], curve[-1]) == ((7.5, 15), (20_000, 40_000))
    assert all(loss == pytest.approx(2 * step) for step, loss in curve)


def test_a_huge_line_is_never_held_whole(metrics):
    metrics.write_text("x" * 32 * plot.MAX_LINE + '\n{"step": 1, "loss": 2}\n')
    tracemalloc.start()
    try:
        assert points(metrics) == {"loss": [(1, 2)]}
        assert tracemalloc.get_traced_memory()[1] < 8 * plot.MAX_LINE
    finally:
        tracemalloc.stop()


def test_importing_it_does_not_import_matplotlib():
    script = f"import sys, {plot.__name__}; print('matplotlib' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "False\n"
