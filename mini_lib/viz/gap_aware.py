"""Remedies compared: curves over seeds, maps over rate and depth, and the widget of chapter 07."""

import itertools
import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mini_lib.course.experiment import Progress
from mini_lib.course.recipe import pipeline_times, with_microbatches
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import race
from mini_lib.course.tuning import by_settings, ranking
from mini_lib.viz.controls import log_slider, multi_choice, option_slider, slider
from mini_lib.viz.style import GREY, INK, METHOD_COLOURS, new_figure, pin_labels
from mini_lib.viz.widget import Drawing, RunWidget

METHOD_LABELS = {
    "synchronous": "synchronous",
    "stale": "stale",
    "staleness-aware": "Staleness-Aware",
    "gap-aware": "Gap-Aware",
    "gap-aware-update": "Gap-Aware (update)",
    "prediction": "prediction",
    "prediction+gap-aware": "prediction + Gap-Aware",
}
OPTIMIZER_LABELS = {
    "sgd": "SGD",
    "sutskever": "Sutskever SGD",
    "adam": "Adam",
    "adamw": "AdamW",
    "nadam": "NAdam",
    "muon": "Muon",
}
LINE_STYLES = ("-", "--", ":", "-.")
MOST_RUNS = 32
PAUSES = (2, 20, 40, 60, 100, 150, 200, 250, 300, 350, 400)  # the numbers of updates at which runs are scored


def comparison_figure(runs: Sequence[Progress], microbatches: int = 8) -> Figure:
    """Loss, gap and accuracy by update, and accuracy by pipeline time.

    A line is the mean over seeds and its band their range. Synchronous runs are timed with `microbatches`.
    """
    groups = by_settings(runs)
    legend_rows = math.ceil(len(groups) / 2)
    figure, axes = new_figure(
        2,
        2,
        size=(8, 4.9 + 0.22 * legend_rows),
        margins=(0.8, 0.2, 0.5, 0.25 + 0.22 * legend_rows),
        spacing=(0.32, 0.32),
    )
    (loss, gap), (accuracy, timed) = axes
    optimizers = list(dict.fromkeys(settings.optimizer for settings in groups))
    handles, longest = [], 1.0
    for settings, seeds in groups.items():
        style: dict[str, Any] = {
            "color": METHOD_COLOURS[METHOD_LABELS[settings.method]],
            "linestyle": LINE_STYLES[optimizers.index(settings.optimizer) % len(LINE_STYLES)],
            "marker": ".",
            "markersize": 4,
        }
        handles.append(Line2D([], [], label=_summary(settings, seeds), **style))
        if settings.method == "synchronous":
            settings = with_microbatches(seeds[0], microbatches).settings
        steps = max((run.steps for run in seeds), key=len)
        *times, end = pipeline_times(settings, [*steps, settings.steps])
        longest = max(longest, end)
        percent = [[100 * share for share in run.accuracies] for run in seeds]
        _band(loss, steps, [_mean_losses(run) for run in seeds], style)
        _band(gap, steps, [run.gaps for run in seeds], style)
        _band(accuracy, steps, percent, style)
        _band(timed, times, percent, style)

    updates = (0, max(settings.steps for settings in groups))
    loss.set(xlabel="update", ylabel="training loss (nats)", xlim=updates, ylim=(0.1, 30), yscale="log")
    gap.set(xlabel="update", ylabel="gap on stage 0 (RMS)", xlim=updates, ylim=(1e-7, 1), yscale="log")
    accuracy.set(xlabel="update", ylabel="test accuracy (%)", xlim=updates, ylim=(0, 90))
    timed.set(xlabel="pipeline time (simulated)", ylabel="test accuracy (%)", xlim=(0, longest), ylim=(0, 90))
    loss.set_yticks([0.3, 1, 3, 10], ["0.3", "1", "3", "10"])
    gap.set_yticks([1e-7, 1e-5, 1e-3, 0.1], ["1e-7", "1e-5", "1e-3", "0.1"])
    # The gap shrinks with the rate, which ends near zero.
    gap.set_ylim(min([1e-5, *(size / 2 for run in runs for size in run.gaps if size > 0)]), 1)
    for panel in axes.flat:
        panel.minorticks_off()
        panel.locator_params("x", nbins=3)  # ticks are most of the cost of drawing
        pin_labels(panel, left=0.52)
        panel.set_title("", y=1)
    figure.legend(handles=handles, loc="upper center", ncols=2, frameon=False, fontsize=9)
    return figure


def _summary(settings: Settings, seeds: Sequence[Progress]) -> str:
    name = f"{OPTIMIZER_LABELS[settings.optimizer]}, {METHOD_LABELS[settings.method]}"
    if not seeds[0].steps:
        return name
    if diverged := sum(run.diverged for run in seeds):
        return f"{name}: {diverged} of {len(seeds)} diverged"
    return f"{name}: {np.mean([run.accuracy for run in seeds]):.1%}"


def _mean_losses(run: Progress) -> list[float]:
    """The mean loss over the updates between one scoring and the next."""
    return [sum(run.losses[start:end]) / (end - start) for start, end in itertools.pairwise((0, *run.steps))]


def _band(axes: Any, x: Sequence[float], seeds: Sequence[Sequence[float]], style: dict[str, Any]) -> None:
    padded = np.array([[*values, *[math.nan] * (len(x) - len(values))] for values in seeds])
    # A run on its way to diverging reaches sizes that overflow the axis's own arithmetic.
    curves = np.ma.masked_invalid(padded).clip(max=1e6)
    axes.plot(x, curves.mean(0), **style)
    if len(seeds) > 1:
        axes.fill_between(x, curves.min(0), curves.max(0), color=style["color"], alpha=0.18, linewidth=0)


def accuracy_maps(runs: Sequence[Progress]) -> Figure:
    """For each method, final accuracy over rate and depth. A cross marks where a run diverged."""
    cells = {(key.method, key.rate, key.stages): mean for key, mean in ranking(runs).items()}
    if not cells or len(cells) != len(by_settings(runs)):
        raise ValueError("runs must be one or more that differ only in method, rate, stages and seed.")
    diverged = {(run.settings.method, run.settings.rate, run.settings.stages) for run in runs if run.diverged}
    methods = list(dict.fromkeys(run.settings.method for run in runs))
    rates, depths = sorted({rate for _, rate, _ in cells}), sorted({depth for *_, depth in cells})
    columns = min(3, len(methods))
    rows = math.ceil(len(methods) / columns)
    figure, axes = new_figure(rows, columns, size=(8, 2.6 * rows), grid=False, squeeze=False, sharey=True)
    for spare in axes.flat[len(methods) :]:
        spare.remove()
    for panel, method in zip(axes.flat, methods, strict=False):
        percent = [[100 * cells.get((method, rate, depth), math.nan) for depth in depths] for rate in rates]
        image = panel.imshow(percent, vmin=50, vmax=87, cmap="cividis", origin="lower", aspect="auto")
        for (y, rate), (x, depth) in itertools.product(enumerate(rates), enumerate(depths)):
            if (method, rate, depth) in cells:
                text = (
                    "\N{MULTIPLICATION SIGN}" if (method, rate, depth) in diverged else f"{percent[y][x]:.0f}"
                )
                panel.text(x, y, text, ha="center", va="center", color=INK if percent[y][x] > 70 else "white")
        panel.set_xticks(range(len(depths)), map(str, depths))
        panel.set_yticks(range(len(rates)), [f"{rate:g}" for rate in rates])
        panel.set_title(METHOD_LABELS[method], fontsize=11)
        panel.set_xlabel("stages")
    for panel in axes[:, 0]:
        panel.set_ylabel("learning rate")
    figure.colorbar(image, ax=figure.axes, label="test accuracy (%)", extend="min", aspect=15 * rows)
    return figure


def recipe_figure(runs: Sequence[Progress], target: float) -> Figure:
    """The top of the accuracy curves, by update and by pipeline time, with a line at `target`."""
    figure, (by_update, by_time) = new_figure(1, 2, size=(8, 3.8), sharey=True)
    for settings, seeds in by_settings(runs).items():
        style = {
            "color": METHOD_COLOURS[METHOD_LABELS[settings.method]],
            "linestyle": "--" if settings.microbatches == 1 else "-",
        }
        steps = max((run.steps for run in seeds), key=len)
        percent = [[100 * share for share in run.accuracies] for run in seeds]
        _band(by_update, steps, percent, style)
        _band(by_time, pipeline_times(settings, steps), percent, style)
        cut = "whole batches" if settings.microbatches == 1 else f"{settings.microbatches} micro-batches"
        by_update.lines[-1].set_label(f"{_summary(settings, seeds)} ({cut})")
    for panel, label in [(by_update, "update"), (by_time, "pipeline time (simulated)")]:
        panel.axhline(100 * target, color=GREY, linestyle=":")
        panel.set(xlabel=label, xlim=(0, None), ylim=(100 * target - 10, 100 * target + 4))
    by_update.set_ylabel("test accuracy (%)")
    figure.legend(loc="outside upper center", frameon=False)
    return figure


def compare(
    optimizers: Sequence[str],
    methods: Sequence[str],
    stages: int,
    rate: float,
    momentum: float,
    seeds: int,
    microbatches: int,
) -> Generator[Drawing, None, None]:
    """Train each optimizer with each method on each seed, and yield the figure as it grows."""
    runs = [
        Settings(optimizer, method, stages, rate, momentum, PAUSES[-1], seed)
        for optimizer, method, seed in itertools.product(optimizers, methods, range(seeds))
    ]
    if not runs:
        raise ValueError("Tick at least one optimizer and one method.")
    if len(optimizers) > len(LINE_STYLES):
        raise ValueError(
            f"Tick at most {len(LINE_STYLES)} optimizers, so that their lines can be told apart."
        )
    if len(runs) > MOST_RUNS:
        raise ValueError(
            f"That is {len(runs)} runs, and {MOST_RUNS} is the most. Tick less, or use fewer seeds."
        )
    yield partial(comparison_figure, [Progress(run) for run in runs], microbatches)
    for progress in race(runs, PAUSES):
        yield partial(comparison_figure, progress, microbatches)


def remedies_widget() -> RunWidget:
    return RunWidget(
        compare,
        optimizers=multi_choice("Optimizers", _by_label(OPTIMIZER_LABELS), ["sgd"]),
        methods=multi_choice("Methods", _by_label(METHOD_LABELS), ["synchronous", "stale", "gap-aware"]),
        stages=slider("Stages", 8, 1, 8),
        rate=log_slider("Learning rate", 0.03, 0.001, 0.3),
        momentum=option_slider("Momentum (beta1 for Adam)", [0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99], 0.9),
        seeds=slider("Seeds", 3, 1, 5),
        microbatches=option_slider("Micro-batches of the synchronous run", [1, 2, 4, 8, 16, 32], 8),
    )


def _by_label(labels: dict[str, str]) -> dict[str, str]:
    return {label: name for name, label in labels.items()}
