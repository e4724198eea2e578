import numpy as np
import pytest
from matplotlib.colors import LogNorm

from mini_lib.schedule import make_schedule, simulate
from mini_lib.viz.controls import option_slider, slider
from mini_lib.viz.pinning import MOST_FAINT_LINES
from mini_lib.viz.schedules import plot_schedules
from mini_lib.viz.series import series_of
from mini_lib.viz.style import new_figure, to_png
from mini_lib.viz.widget import RunWidget, Widget
from tests.widgets import apply

MARGINS = (0.6, 0.6, 0.5, 0.2)


def pinned_and_latest(fill, first, second, look):
    """What `look(figure)` sees as each of the two is drawn beside the other. Afterwards both must be as they were."""
    seen = {}

    def draw(n):
        figure = fill(n)
        figure.canvas.mpl_connect("draw_event", lambda _event: seen.update({n: look(figure)}))
        return figure

    widget = Widget(draw, n=option_slider("n", [first, second], first))
    old = widget.figure
    widget.pin_button.click()
    new = apply(widget, n=second)
    pair = seen[first], seen[second]
    assert (to_png(old), to_png(new)) == (to_png(fill(first)), to_png(fill(second)))
    return pair


def ramp(n, **options):
    figure, axes = new_figure(size=(3, 2), margins=MARGINS)
    axes.plot([1, n])
    axes.set(**{"xlabel": "update", "ylabel": "loss", "ylim": (1 / n, n)} | options)
    return figure


def y_limits(figure):
    return [tuple(np.round(axes.get_ylim(), 9)) for axes in figure.axes]


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("order", [(2, 8), (8, 2)])
def test_both_are_drawn_on_limits_that_hold_both(scale, order):
    assert pinned_and_latest(lambda n: ramp(n, yscale=scale), *order, y_limits) == ([(1 / 8, 8)],) * 2


@pytest.mark.parametrize(
    "fill",
    [
        lambda n: ramp(n, ylabel=f"loss in unit {n}"),
        lambda n: ramp(n, yscale="log" if n == 2 else "linear"),
        lambda n: ramp(n, yticks=[1], yticklabels=[f"category {n}"]),
    ],
    ids=["label", "scale", "categories"],
)
def test_axes_that_mean_different_things_are_left_apart(fill):
    old, new = pinned_and_latest(fill, 2, 8, lambda figure: (y_limits(figure), len(figure.axes[0].lines)))
    assert (old, new) == (([(1 / 2, 2)], 1), ([(1 / 8, 8)], 1))


def test_a_grid_that_grows_shares_its_scale_with_its_unlabelled_panels():
    def grid(n):
        figure, _ = new_figure(1, n + 1, size=(3, 2), margins=MARGINS)
        for axes in figure.axes:
            axes.set(ylabel="memory", ylim=(0, 12 / n))
            axes.label_outer()
        figure.axes[-1].set(ylabel="other", ylim=(0, n))
        return figure

    assert pinned_and_latest(grid, 1, 3, y_limits) == ([(0, 12), (0, 3)], [(0, 12)] * 3 + [(0, 3)])


def test_images_share_their_colours_but_not_their_rows():
    def heat(n):
        figure, axes = new_figure(size=(3, 2), margins=MARGINS)
        figure.colorbar(axes.imshow(np.full((n, 2), n), norm=LogNorm(1, 10 * n), aspect="auto"))
        return figure

    assert pinned_and_latest(heat, 2, 4, y_limits) == ([(1.5, -0.5), (1, 40)], [(3.5, -0.5), (1, 40)])


def test_ticks_that_were_set_by_hand_are_those_of_the_longer_axis():
    def ticks(figure):
        return list(figure.axes[0].get_yticks())

    assert pinned_and_latest(lambda n: ramp(n, yticks=[1, n]), 2, 90, ticks) == ([1, 90], [1, 90])


@pytest.mark.parametrize("more", [0, MOST_FAINT_LINES])
def test_a_few_pinned_curves_show_faintly_among_the_latest(more):
    def fill(n):
        figure = ramp(n)
        figure.axes[0].axhline(n)
        figure.axes[0].plot(np.ones((2, 1 + more)))  # the same in both
        return figure

    def faint(figure):
        return [list(line.get_ydata()) for line in figure.axes[0].lines if line.get_alpha()]

    assert pinned_and_latest(fill, 2, 8, faint) == ([], [] if more else [[1, 2]])


@pytest.mark.parametrize("naming", ["label", "gid"])
def test_the_pointer_names_a_pinned_curve_and_says_that_it_is_pinned(naming):
    def named(n):
        figure = ramp(n)
        figure.axes[0].lines[0].set(**{naming: f"run {n}"})
        return figure

    def names(figure):
        return [series.columns["series"][0] for series in series_of(figure.axes[0])]

    assert pinned_and_latest(named, 2, 3, names)[1] == ["run 3", "run 2 (pinned)"]


def test_a_pinned_run_keeps_its_table_and_is_remembered_as_it_was():
    def run(n):
        yield ramp(2)
        figure = ramp(n)
        figure.table = [{"top": n}]
        yield figure

    widget = RunWidget(run, n=slider("n", 3, 2, 9))
    assert widget.pin_button.disabled
    with pytest.raises(ValueError, match="Press Run"):
        widget.pin()
    apply(widget)
    alone = bytes(widget.picture.value)
    widget.pin_button.click()
    apply(widget, n=9)
    assert [
        f"<td>{n}</td>" in pane.table.value for pane, n in zip(widget._panes.children, (9, 3), strict=True)
    ] == [True] * 2
    assert widget.pin_button.description == "Unpin"
    widget.pin_button.click()
    assert len(widget._panes.children) == 1
    assert bytes(widget.picture.value) == to_png(ramp(9), ["n: 9"])
    apply(widget, n=3)
    assert bytes(widget.picture.value) == alone


def test_a_detail_stays_apart_from_the_overview_with_the_same_label():
    def two_views(n):
        figure, (overview, detail) = new_figure(1, 2, size=(3, 2), margins=MARGINS)
        overview.set(ylabel="loss", ylim=(0, 100 * n))
        detail.set(ylabel="loss", ylim=(0, n))
        return figure

    assert pinned_and_latest(two_views, 1, 2, y_limits) == ([(0, 200), (0, 2)],) * 2


def test_every_image_of_a_grid_that_grows_gets_the_same_colours():
    def heat(n):
        figure, _ = new_figure(1, n, size=(3, 2), margins=MARGINS)
        for axes in figure.axes:
            axes.imshow(np.ones((2, 2)), vmin=0, vmax=12 / n)
        return figure

    def ranges(figure):
        return {axes.images[0].get_clim() for axes in figure.axes}

    assert pinned_and_latest(heat, 1, 3, ranges) == ({(0, 12)},) * 2


@pytest.mark.parametrize(
    ("first", "second", "faint"),
    [(("loss",), ("gap", "loss"), [0, 1]), (("loss",), ("loss", "loss"), [0, 0])],
    ids=["it has moved", "it could be either"],
)
def test_faint_curves_go_only_into_the_panel_that_is_theirs(first, second, faint):
    def panels(labels):
        figure, _ = new_figure(1, len(labels), size=(3, 2), margins=MARGINS)
        for axes, label in zip(figure.axes, labels, strict=True):
            axes.plot([0, len(labels)])
            axes.set(xlabel="update", ylabel=label)
        return figure

    def count(figure):
        return [len(axes.lines) - 1 for axes in figure.axes]

    assert pinned_and_latest(panels, first, second, count)[1] == faint


def test_named_ticks_that_only_go_further_share_their_limits():
    def named(n):
        return ramp(n, yticks=range(1, n), yticklabels=[f"{tick} GB" for tick in range(1, n)])

    assert pinned_and_latest(named, 2, 8, y_limits) == ([(1 / 8, 8)],) * 2


def test_the_activations_of_different_numbers_of_schedules_share_a_scale():
    def schedules(names):
        return plot_schedules({name: simulate(make_schedule(name, 2, 8)) for name in names})

    old, new = pinned_and_latest(schedules, ("1f1b",), ("1f1b", "gpipe"), lambda fig: fig.axes[1].get_xlim())
    assert old == new


def test_the_pinned_result_is_redrawn_only_when_its_limits_change():
    widget, drawings = Widget(ramp, n=slider("n", 8, 2, 9)), []
    widget.pin()
    widget.figure.canvas.mpl_connect("draw_event", drawings.append)
    for n, count in [(2, 1), (3, 1), (9, 2), (4, 3)]:
        apply(widget, n=n)
        assert len(drawings) == count
