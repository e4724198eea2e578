import math

import pytest

from mini_lib.course.experiment import Progress
from mini_lib.course.settings import METHODS, OPTIMIZERS, Settings
from mini_lib.viz import gap_aware
from mini_lib.viz.gap_aware import accuracy_maps, comparison_figure, recipe_figure, remedies_widget
from mini_lib.viz.style import to_png
from tests.widgets import apply, drive


@pytest.fixture
def widget(monkeypatch):
    monkeypatch.setattr(gap_aware, "PAUSES", (3,))
    return remedies_widget()


def scored(settings, *accuracies, loss=1.0):
    run = Progress(settings)
    for accuracy in accuracies:
        run = run.extended([loss] * 10, accuracy, 0.01)
    return run


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def test_every_control_works(widget):
    everything = {"methods": [(), tuple(METHODS)], "optimizers": [(), OPTIMIZERS[:3], OPTIMIZERS[3:]]}
    drive(widget, refusals="Tick at least one", values=everything)


def test_the_controls_reach_the_figure(widget):
    figure = apply(widget, optimizers=["adam"], methods=["synchronous", "stale"], stages=4, microbatches=1)
    assert [label.partition(":")[0] for label in legend(figure)] == ["Adam, synchronous", "Adam, stale"]
    flushed, unflushed = (line.get_xdata()[-1] for line in figure.axes[3].lines)
    assert unflushed == 3 + (4 - 1) < flushed


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"methods": list(METHODS), "seeds": 5}, "35 runs"),
        ({"optimizers": OPTIMIZERS}, "at most 4 optimizers"),
    ],
)
def test_too_much_is_refused(widget, settings, complaint):
    with pytest.raises(AssertionError, match=complaint):
        apply(widget, **settings)


@pytest.mark.filterwarnings("error")
def test_a_diverged_seed_is_named_and_the_others_are_drawn():
    runs = [scored(Settings(seed=0), 0.4, 0.6), scored(Settings(seed=1), 0.2, loss=math.nan)]
    figure = comparison_figure(runs)
    assert legend(figure) == ["SGD, Gap-Aware: 1 of 2 diverged"]
    assert list(figure.axes[2].lines[0].get_ydata()) == pytest.approx([30, 60])
    to_png(figure)
    to_png(comparison_figure(runs[1:]))


def test_the_gap_axis_reaches_down_to_the_smallest_gap():
    run = scored(Settings(), 0.5).extended([1.0] * 10, 0.6, 3e-9)
    assert 0 < comparison_figure([run, scored(Settings(method="stale"), 0.5)]).axes[1].get_ylim()[0] < 3e-9


def test_the_map_puts_each_mean_in_its_cell():
    runs = [
        scored(Settings(rate=0.1, stages=2, seed=0), 0.6),
        scored(Settings(rate=0.1, stages=2, seed=1), 0.8),
        scored(Settings(rate=0.01, stages=2), 0.55),
        scored(Settings(rate=0.1, stages=8), 0.1, loss=math.inf),
    ]
    cells = {text.get_position(): text.get_text() for text in accuracy_maps(runs).axes[0].texts}
    assert cells == {(0, 0): "55", (0, 1): "70", (1, 1): "\N{MULTIPLICATION SIGN}"}
    with pytest.raises(ValueError, match="differ only in"):
        accuracy_maps([*runs, scored(Settings("adam", rate=0.1, stages=2), 0.5)])


def test_the_recipe_is_drawn_against_its_own_clock():
    figure = recipe_figure([scored(Settings(method="stale", microbatches=7), 0.8, 0.85)], target=0.84)
    assert list(figure.axes[1].lines[0].get_xdata()) == [11, 21]
