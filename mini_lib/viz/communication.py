"""The figure and the widget for the chapter on communication."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure

from mini_lib.course.communication import LAYERS, Comparison, median_run
from mini_lib.course.schedules import TITLES
from mini_lib.schedule import Timeline
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.style import GREY, new_figure
from mini_lib.viz.timeline import action_legend, draw_timeline
from mini_lib.viz.widget import Drawing, RunWidget

REPEATS = 5


def plot_comparison(
    predicted: Timeline | None = None, measured: Sequence[Timeline] = (), baseline: Sequence[Timeline] = ()
) -> Figure:
    """One process, the prediction for two, and two, on one scale. Of several runs it draws the median."""
    figure, panels = new_figure(
        3, size=(9, 4.5), margins=(0.6, 0.2, 0.55, 0.65), spacing=(0, 0.55), grid=False
    )
    rows = {
        "Measured in one process": baseline,
        "Simulated for two processes, from those costs": [predicted] if predicted else [],
        "Measured on two processes": measured,
    }
    longest = max((median_run(runs).duration for runs in rows.values() if runs), default=0.001)
    for axes, (title, runs) in zip(panels, rows.items(), strict=True):
        draw_timeline(axes, median_run(runs).events if runs else [], scale=1000, unit="ms")
        axes.set_title(title + _summary(runs), loc="left", size=11)
        axes.set_xlim(0, 1005 * longest)
    for axes in panels[:-1]:
        axes.set(xlabel="", xticks=[])
    if not measured:
        note = "The processes take a few seconds to start."
        panels[-1].text(0.5, 0.5, note, color=GREY, ha="center", va="center", transform=panels[-1].transAxes)
    if predicted:
        handles = action_legend(predicted.events)
        figure.legend(handles=handles, loc="upper center", ncols=4, frameon=False, borderaxespad=0.1)
    return figure


def run_comparison(
    backend: str, schedule: str, microbatches: int, width: int, first_layers: int
) -> Iterator[Drawing]:
    yield plot_comparison
    comparison = Comparison(schedule, microbatches, width, first_layers)
    baseline: list[Timeline] = []
    for timeline in comparison.baseline(REPEATS):
        baseline = [*baseline, timeline]
        predicted = comparison.predict(median_run(baseline))
        yield partial(plot_comparison, predicted, [], baseline)
    measured: list[Timeline] = []
    with contextlib.closing(comparison.measure(backend, REPEATS)) as timelines:
        for timeline in timelines:
            measured = [*measured, timeline]
            yield partial(plot_comparison, predicted, measured, baseline)


def processes_widget() -> RunWidget:
    # Interleaving needs more stages than workers.
    schedules = {title: name for name, title in TITLES.items() if name != "interleaved"}
    return RunWidget(
        run_comparison,
        backend=choice("Backend", ["shm", "gloo"]),
        schedule=choice("Schedule", schedules, "1f1b"),
        microbatches=slider("Micro-batches in a batch", 4, 1, 8),
        width=option_slider("Width of the layers", [16, 64, 128, 256, 384, 512], 384),
        first_layers=slider(f"Layers in stage 0, of {LAYERS}", LAYERS // 2, 1, LAYERS - 1),
    )


def _summary(runs: Sequence[Timeline]) -> str:
    if not runs:
        return ""
    median, lengths = median_run(runs), [1000 * run.duration for run in runs]
    spread = f" (median of {len(runs)} runs, {min(lengths):.0f} to {max(lengths):.0f} ms)"
    return f": {1000 * median.duration:.0f} ms, bubble {median.bubble:.0%}" + (
        spread if len(runs) > 1 else ""
    )
