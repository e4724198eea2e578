"""The figures of the chapter on comparing optimizers."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from mini_lib.chapters.common.conditions import Conditions
from mini_lib.chapters.comparing_optimizers.experiments import recorded_prices, time_ratio
from mini_lib.course.experiment import Progress
from mini_lib.course.names import method_name, optimizer_name
from mini_lib.course.tuning import by_settings
from mini_lib.viz.style import INK, METHOD_COLOURS, new_figure

WORKERS, MICROBATCHES = (8, 4, 2), (1, 2, 4, 8, 16)  # the rows and the columns of a map


def plot_optimizers(runs: Sequence[Progress], title: str) -> Figure:
    """Plot the final accuracy of each method under each optimizer. A bar spans the seeds, and a dot is their mean."""
    optimizers = list(dict.fromkeys(run.settings.optimizer for run in runs))
    figure, panels = new_figure(1, len(optimizers), sharex=True, sharey=True)
    for settings, seeds in by_settings(runs).items():
        panel, name = panels[optimizers.index(settings.optimizer)], method_name(settings.method)
        scores = [100 * run.accuracy for run in seeds]
        panel.hlines(name, min(scores), max(scores), color=METHOD_COLOURS[name])
        panel.plot(fmean(scores), name, "o", color=METHOD_COLOURS[name], gid=name)
        panel.set(title=optimizer_name(settings.optimizer), xlabel="test accuracy (%)")
    panels[0].invert_yaxis()
    figure.suptitle(title)
    return figure


def plot_worth(conditions: Mapping[str, Conditions]) -> Figure:
    """Draw a map of `time_ratio` for each of the titled conditions, two to a row.

    A bold figure rests on recorded runs with those very settings. The others are interpolated.
    """
    rows = math.ceil(len(conditions) / 2)
    figure, _ = new_figure(rows, min(2, len(conditions)), size=(9, 0.6 + 2 * rows), grid=False)
    for spare in figure.axes[len(conditions) :]:
        spare.remove()
    trained = recorded_prices()
    for axes, (title, own) in zip(figure.axes, conditions.items(), strict=True):
        grid = [[time_ratio(workers, count, own) for count in MICROBATCHES] for workers in WORKERS]
        image = axes.imshow(grid, aspect="auto", cmap="RdBu_r", norm=LogNorm(0.25, 4))
        axes.set_xticks(range(len(MICROBATCHES)), map(str, MICROBATCHES))
        axes.set_yticks(range(len(WORKERS)), map(str, WORKERS))
        axes.set(xlabel="micro-batches", ylabel="workers")
        axes.set_title(title, size=10)
        for (y, x), ratio in np.ndenumerate(grid):
            colour = INK if 0.45 < ratio < 2.2 else "white"
            weight = "bold" if (WORKERS[y], MICROBATCHES[x]) in trained else "normal"
            axes.text(x, y, f"{ratio:.2f}", ha="center", va="center", color=colour, weight=weight)
    label = "async's time / synchronous time\n(simulated)"
    scale = figure.colorbar(image, ax=figure.axes, label=label, ticks=[0.25, 0.5, 1, 2, 4], format="{x:g}")
    scale.minorticks_off()
    figure.suptitle("Async is clearly faster only with fewer micro-batches than workers")
    return figure
