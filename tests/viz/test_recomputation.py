import pytest

from mini_lib.memory import KINDS, MemoryLog
from mini_lib.viz.recomputation import MIB, frontier_widget, memory_widget, plot_memory, stages_widget
from mini_lib.viz.style import to_png
from tests.widgets import apply, drive


def heights(figure):
    """The top of the stack in each panel."""
    return [axes.collections[-1].get_paths()[0].vertices[:, 1].max() for axes in figure.axes]


def test_the_kinds_are_stacked_and_a_title_stays_text():
    log = MemoryLog([5.0, 5.1, 5.2], {kind: [MIB, 3 * MIB, 0] for kind in KINDS})
    figure = plot_memory({r"$\nonsense{$": log})
    tops = [path.vertices[:, 1].max() for path in figure.axes[0].collections[0].get_paths()]
    assert tops == [15, 12, 9, 6, 3]
    outline = figure.axes[0].collections[0].get_paths()[0]
    assert [outline.contains_point((ms, 10)) for ms in (90, 110, 190)] == [False, True, True]
    assert figure.axes[0].get_title().endswith("peak 15.0 MiB")
    assert to_png(figure).startswith(b"\x89PNG")


def test_the_memory_widget():
    widget = memory_widget()
    plain, recomputed = heights(apply(widget, rows=2, optimizer="SGD"))
    assert recomputed < plain
    assert heights(apply(widget, blocks=0)) == pytest.approx([plain, plain])
    widget.controls["blocks"].value = 7
    drive(
        widget, values={"rows": [1], "segment": [16], "blocks": [], "activation": ["relu"], "optimizer": []}
    )


def test_the_frontier_widget():
    widget = frontier_widget()
    counted, _ = apply(widget, rounds=1, rows=2, model="resnet").axes
    assert [len(line.get_xdata()) for line in counted.lines[:2]] == [5, 4]
    drive(
        frontier_widget(),
        pictures=2,
        values={"activation": ["swish"], "model": [], "rows": [2], "rounds": [9]},
    )


def test_the_stages_widget():
    widget = stages_widget()
    peaks = heights(apply(widget, microbatches=4))
    assert peaks == sorted(peaks, reverse=True)
    assert heights(apply(widget, schedule="gpipe", recompute=True))[0] < peaks[0]
    figure = apply(widget, schedule="async", microbatches=1)
    assert "stashed weights" in [text.get_text() for text in figure.legends[0].get_texts()]
