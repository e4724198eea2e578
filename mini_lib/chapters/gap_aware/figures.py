"""The figure of the chapter on Gap-Aware."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import add_legend
from mini_lib.course.experiment import Progress
from mini_lib.course.names import method_name
from mini_lib.course.tuning import by_settings
from mini_lib.viz.curves import band
from mini_lib.viz.style import METHOD_COLOURS, new_figure


def learning_rate_figure(runs: Sequence[Progress]) -> Figure:
    """Plot the study of learning rates, with a panel for each momentum."""
    panels = {
        f"momentum {momentum:g}": [run for run in runs if run.settings.momentum == momentum]
        for momentum in (0, 0.9)
    }
    title = "Gap-Aware tolerates higher learning rates than stale SGD, but its peak is hardly higher"
    return accuracy_figure(panels, f"{title}\n(recorded: SGD on 8 stages, Fashion-MNIST, 5 seeds)")


def accuracy_figure(
    panels: Mapping[str, Sequence[Progress]], title: str, across: str = "learning rate"
) -> Figure:
    """Plot the final accuracy of each titled group of runs, with a line for each method.

    `across` is "learning rate", or else the word for the stages, such as "workers". A line is the mean of the seeds,
    and its band their range. A run that has diverged counts as 0.
    """
    figure, _ = new_figure(1, len(panels), size=(8, 3.9), sharey=True)
    for axes, (name, runs) in zip(figure.axes, panels.items(), strict=True):
        lines: dict[str, dict[float, list[float]]] = defaultdict(dict)
        for settings, seeds in by_settings(runs).items():
            x = settings.rate if across == "learning rate" else settings.stages
            lines[method_name(settings.method)][x] = [100 * run.accuracy for run in seeds]
        for method, points in lines.items():
            xs = sorted(points)
            style = {"color": METHOD_COLOURS[method], "marker": "o", "markersize": 4, "label": method}
            curve_of_each_seed = np.transpose([points[x] for x in xs]).tolist()
            band(axes, xs, curve_of_each_seed, style)
        axes.set_title(name, size=10)
        axes.set(xlabel=across, ylabel="test accuracy (%)", xscale="log")
        axes.minorticks_off()
        if across != "learning rate":
            axes.set_xticks(sorted({run.settings.stages for run in runs}))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.label_outer()
    first = figure.axes[0]
    first.set_ylim(bottom=100 * min(run.accuracy for runs in panels.values() for run in runs))
    figure.suptitle(title, size=11)
    add_legend(figure, first.lines)
    return figure
