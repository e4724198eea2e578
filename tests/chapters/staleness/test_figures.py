import math

import pytest

from mini_lib.chapters.staleness.figures import edge_figure, edge_widget, gap_widget, versions_widget
from mini_lib.course.gaps import Observation
from mini_lib.viz.staleness import gap_figure
from tests.widgets import apply


def test_the_bowl_converges_below_the_edge_and_not_above():
    widget = edge_widget()
    for rate, side, converges in [(0.15, "Below", True), (0.3, "Above", False)]:
        bowl, chart = apply(widget, lr=rate).axes
        assert chart.get_title() == f"{side} the edge, which is at {2 * math.sin(math.pi / 30):.3f}"
        assert (max(abs(bowl.lines[0].get_ydata()[-30:])) < 0.1) == converges
    assert apply(widget, delay=0, lr=2).axes[1].get_title().startswith("On the edge")


@pytest.mark.parametrize(
    ("settings", "delay"),
    [
        ({"stages": 6}, 5),
        ({"microbatches": 3}, 1),
        ({"stages": 6, "microbatches": 4}, 2),
        ({"cap": 2}, 2),
        ({"cap": 0}, 0),
    ],
)
def test_the_timeline_names_its_longest_delay(settings, delay):
    assert apply(versions_widget(), **settings).axes[0].get_title("left") == f"Longest delay: {delay}"


def test_a_diverged_run_is_marked():
    assert "Diverged" in apply(gap_widget(), lr=1).axes[0].get_title("left")


@pytest.mark.slow
def test_the_switch_applies_the_penalty_that_is_drawn_and_calms_the_run():
    widget = gap_widget()
    stale, gap_aware = (apply(widget, gap_aware=on) for on in (False, True))
    for figure in (stale, gap_aware):
        penalties = figure.axes[3].lines[0].get_ydata()
        assert penalties.min() >= 1 and penalties.max() > 3
    for loss_or_gap in (0, 2):
        calm, wild = (figure.axes[loss_or_gap].lines[0].get_ydata()[1:] for figure in (gap_aware, stale))
        assert calm.max() < wild.max() / 1.5


def test_the_title_says_when_the_gradient_points_the_wrong_way():
    seen = [Observation(1.0, 1, 0.1, 2.0, cosine) for cosine in (1, 0.2, -0.1, 0.5, -0.7)]
    title = gap_figure(seen, stage=3, steps=5).axes[0].get_title("left")
    assert title == "Stage 3's gradient points the wrong way in 2 of 5 updates, first at update 2"
    assert "has not pointed the wrong way" in gap_figure(seen[:2], stage=3, steps=5).axes[0].get_title("left")


def test_the_map_grows_to_hold_a_delay_beyond_the_sliders_range():
    chart = edge_figure(delay=40, lr=0.01, momentum=0).axes[1]
    assert chart.get_title() == f"Below the edge, which is at {2 * math.sin(math.pi / 162):.3g}"
    assert chart.get_xlim()[1] > 40


def test_a_negative_delay_is_refused():
    with pytest.raises(ValueError, match="delay"):
        edge_figure(delay=-1, lr=0.01, momentum=0)
