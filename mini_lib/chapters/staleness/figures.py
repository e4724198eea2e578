"""The figures and widgets of the chapter on staleness."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from mini_lib.chapters.common.plotting import plot_timelines
from mini_lib.chapters.staleness.experiments import descend, stability_edge
from mini_lib.course.device import Device, pick_device
from mini_lib.course.schedules import longest_delay
from mini_lib.course.tasks import fashion_task
from mini_lib.schedule import Event, Kind, make_schedule, simulate
from mini_lib.viz.controls import log_slider, option_slider, slider
from mini_lib.viz.curves import FAR
from mini_lib.viz.staleness import (
    CAPS,
    MOMENTA,
    max_delay_of,
    show_gaps,
)
from mini_lib.viz.style import GREY, INK, METHOD_COLOURS, PALE, literal, new_figure, until_lost
from mini_lib.viz.widget import RunWidget, Widget

GENTLE, STEEP = 0.2, 1.0  # the bowl's curvatures along its two weights, p and q
BOWL_STEPS = 150
LONGEST_DELAY = 15
SYNCHRONOUS, STALE = METHOD_COLOURS["synchronous"], METHOD_COLOURS["stale"]


def bowl_figure(paths: Mapping[str, tuple[Sequence[float], Sequence[float]]]) -> Figure:
    """Draw each titled path (xs, ys) across the quadratic bowl, in a panel of its own."""
    figure, _ = new_figure(1, len(paths), size=(8, 2.7), grid=False)
    for axes, (title, (xs, ys)) in zip(figure.axes, paths.items(), strict=True):
        _draw_bowl(axes, xs, ys, literal(title), SYNCHRONOUS if axes is figure.axes[0] else STALE)
        axes.label_outer()
    figure.suptitle("A delay makes the steep direction overshoot")
    return figure


def _draw_bowl(axes: Axes, xs: Sequence[float], ys: Sequence[float], title: str, colour: str) -> None:
    """Draw the bowl's contours, and a path across it up to the point where it leaves the picture."""
    for size in np.arange(0.8, 6, 0.8):
        width, height = size / GENTLE**0.5, size / STEEP**0.5
        axes.add_patch(Ellipse((0, 0), width, height, fill=False, color=PALE, linewidth=1.5))
    shown = until_lost(ys, limit=2.2).clip(-FAR, FAR)
    axes.plot(xs[: len(shown)], shown, ".-", color=colour, linewidth=0.9, markersize=3)
    axes.plot(0, 0, "+", color=INK, markersize=10)
    axes.set(xlabel="weight p (gentle)", ylabel="weight q (steep)", xlim=(-3.5, 2), ylim=(-2.2, 2.2))
    axes.set(xticks=[-3, 0], yticks=[-2, 0, 2])  # few ticks keep the widget quick
    axes.set_title(title, size=11)


def edge_figure(delay: int, lr: float, momentum: float) -> Figure:
    """Draw a run across the bowl, beside its place on the map of stable delays and learning rates."""
    figure, (bowl, chart) = new_figure(1, 2, margins=(0.6, 0.2, 0.55, 0.35), grid=False)
    colour = STALE if delay else SYNCHRONOUS
    xs = descend(GENTLE, lr, delay, momentum, BOWL_STEPS, start=-3)
    ys = descend(STEEP, lr, delay, momentum, BOWL_STEPS, start=1)
    # A product overflows to infinity, where a power would raise an error.
    loss = (GENTLE * xs[-1] * xs[-1] + STEEP * ys[-1] * ys[-1]) / 2
    _draw_bowl(bowl, xs, ys, f"Loss after {BOWL_STEPS} updates: {loss:.2g}", colour)

    delays = range(max(delay, LONGEST_DELAY) + 1)
    edges = [stability_edge(other, momentum) / STEEP for other in delays]
    chart.fill_between(delays, edges, color=PALE)
    chart.plot(delays, edges, color=GREY)
    chart.plot(delay, lr, "o", color=colour, markersize=8)
    chart.text(0.06, 0.04, "stable", transform=chart.transAxes)
    side = "On" if math.isclose(lr, edges[delay]) else "Below" if lr < edges[delay] else "Above"
    chart.set_title(f"{side} the edge, which is at {edges[delay]:.3g}", size=11)
    chart.set(xlabel="delay (updates)", ylabel="learning rate", ylim=(0.0015, 5), yscale="log")
    chart.minorticks_off()
    chart.yaxis.set_major_formatter("{x:g}")
    return figure


def edge_widget() -> Widget:
    """Make a widget for finding the edge of stability."""
    return Widget(
        edge_figure,
        delay=slider("Delay", 7, 0, LONGEST_DELAY),
        lr=log_slider("Learning rate", 0.15, 0.002, 3),
        momentum=option_slider("Momentum", MOMENTA, 0.0),
    )


def versions_figure(stages: int, microbatches: int, cap: float) -> Figure:
    """Draw an asynchronous timeline, with the weight version that each pass reads or updates."""
    schedule = make_schedule("async", stages, microbatches, max_delay_of(cap))
    # Enough batches to fill the picture, and for stage 0 to reach its longest delay.
    batches = max(math.ceil(8 / microbatches), math.ceil((stages - 1) / microbatches) + 1)
    timeline = simulate(schedule, batches)
    title = f"Longest delay: {longest_delay(timeline)}"
    figure = plot_timelines({title: timeline.events}, panel_height=2.4, label=_versions)
    figure.axes[0].set_ylabel("stage")
    return figure


def _versions(event: Event) -> str:
    """Label a forward with the version that it reads, and a backward also with the one it updates."""
    at_forward = event.batch - event.delay
    return str(at_forward) if event.kind == Kind.FORWARD else f"{at_forward}\N{RIGHTWARDS ARROW}{event.batch}"


def versions_widget() -> Widget:
    """Make a widget that shows the weight versions in an asynchronous pipeline."""
    return Widget(
        versions_figure,
        stages=slider("Stages", 4, 1, 6),
        microbatches=slider("Micro-batches", 1, 1, 4),
        cap=option_slider("Cap on delay", CAPS, math.inf),
    )


def gap_widget(device: Device = None) -> RunWidget:
    """Make a widget that trains a stale pipeline on Fashion-MNIST, and shows each stage's gap."""
    return show_gaps(fashion_task(device=pick_device(device)))
