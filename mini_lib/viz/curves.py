"""Training curves over several seeds, in one colour for each configuration."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Polygon
from matplotlib.ticker import FuncFormatter, LogLocator

from mini_lib.course.contender import Contender, ContenderResult
from mini_lib.course.experiment import Progress
from mini_lib.course.metrics import ACCURACY
from mini_lib.course.names import method_name
from mini_lib.course.results import settings_of, times_of
from mini_lib.viz.series import rows_of
from mini_lib.viz.style import (
    GREY,
    INK,
    METHOD_COLOURS,
    PALETTE,
    CourseFigure,
    Rows,
    literal,
    new_figure,
    pin_labels,
)

COLOURS = (*PALETTE, INK, GREY)
DASHES = ("-", "--", ":", "-.")
FAR = 1e6  # a diverging run is cut off here, before it overflows an axis's own arithmetic
LONGEST_NAME = 34  # characters, in a legend


def colours_of(contenders: Sequence[Contender]) -> list[str]:
    """A colour for each configuration: its own, else its method's if no other has that method, else a free one."""
    by_method = [METHOD_COLOURS.get(method_name(contender.remedy)) for contender in contenders]
    chosen = [to_hex(contender.colour).upper() if contender.colour else None for contender in contenders]
    colours = [
        colour or (usual if by_method.count(usual) == 1 and usual not in chosen else None)
        for colour, usual in zip(chosen, by_method, strict=True)
    ]
    free = itertools.chain([colour for colour in COLOURS if colour not in colours], itertools.cycle(COLOURS))
    return [colour or next(free) for colour in colours]


def curves_figure(results: Sequence[ContenderResult], steps: int) -> CourseFigure:
    """Plot the loss, the gap and the test metric by update, and that metric by simulated time.

    Each line is the mean over a configuration's seeds, in a band that shows their range.
    """
    legend_height = 0.22 * math.ceil(len(results) / 2)
    figure, _ = new_figure(
        2,
        2,
        size=(8, 4.9 + legend_height),
        margins=(0.8, 0.2, 0.5, 0.25 + legend_height),
        spacing=(0.32, 0.32),
    )
    loss, gap, tested, timed = figure.axes
    metric = results[0].metric if results else ACCURACY
    colours, longest = colours_of([result.contender for result in results]), 1.0
    for position, (result, colour) in enumerate(zip(results, colours, strict=True)):
        dashes = DASHES[colours[:position].count(colour) % len(DASHES)]
        style = {"color": colour, "linestyle": dashes, "marker": ".", "markersize": 4, "gid": result.name}
        seeds = result.runs
        updates = max((run.steps for run in seeds), key=len, default=())
        times: list[float] = []
        if seeds:
            *times, end = times_of(seeds[0], [*updates, seeds[0].settings.steps])
            longest = max(longest, end)
        band(loss, updates, map(_mean_losses, seeds), style)
        band(gap, updates, ([size or math.nan for size in run.gaps] for run in seeds), style)
        band(tested, updates, map(metric.curve, seeds), style)
        band(timed, times, map(metric.curve, seeds), style)

    score = f"test {metric.name}"
    y_labels = {loss: "training loss", gap: "gap on stage 0 (RMS)", tested: score, timed: score}
    for panel, label in y_labels.items():
        panel.set(xlabel="update", ylabel=label, xlim=(0, steps))
        panel.locator_params("x", nbins=3)  # ticks are most of the cost of drawing
        pin_labels(panel, left=0.55)
    timed.set(xlabel="pipeline time (simulated)", xlim=(0, longest))
    runs = [run for result in results for run in result.runs]
    scores = list(map(metric.curve, runs))
    for panel in (tested, timed):
        if metric is ACCURACY:
            panel.set_ylim(0, 10 + max(itertools.chain(*scores), default=80) // 10 * 10)
        else:
            fit_to_losses(panel, scores)
    fit_to_losses(loss, list(map(_mean_losses, runs)))
    log_scale(gap, (size for run in runs for size in run.gaps), ceiling=1)
    labels = [literal(_label(result)) for result in results]
    figure.legend(loss.lines, labels, loc="upper center", ncols=2, frameon=False, fontsize=9)
    figure.numbers = lambda: _numbers(results)
    return figure


def _label(result: ContenderResult) -> str:
    """A legend's label: the name, with the seeds' mean score or how many of them diverged."""
    name = result.name
    if len(name) > LONGEST_NAME:  # its end is what tells it from others of its kind
        name = f"{name[: LONGEST_NAME // 2 - 1]}…{name[-LONGEST_NAME // 2 :]}"
    if result.contender.rate is None and result.runs:
        name += f" at {result.runs[0].settings.rate:g}"
    if result.problem:
        return f"{name}: out of the race"
    if not result.runs or not all(run.steps for run in result.runs):
        return name
    if result.diverged_seeds:
        return f"{name}: {result.diverged_seeds} of {len(result.runs)} diverged"
    return f"{name}: {np.mean(result.scores):{result.metric.digits}}{result.metric.unit}"


def band(axes: Axes, x: Sequence[float], seeds: Iterable[Sequence[float]], style: dict[str, Any]) -> None:
    """Plot the mean of the seeds' curves, and shade their range. A seed that has diverged drops out."""
    means, lows, highs = [], [], []
    for position, values in zip(x, itertools.zip_longest(*seeds, fillvalue=math.nan), strict=True):
        finite = [min(value, FAR) for value in values if math.isfinite(value)]
        if finite:
            means.append((position, sum(finite) / len(finite)))
            lows.append((position, min(finite)))
            highs.append((position, max(finite)))
    axes.plot(*np.reshape(means, (-1, 2)).T, **style)
    if means:  # `fill_between` is much slower
        axes.add_artist(Polygon(lows + highs[::-1], color=style["color"], alpha=0.18, linewidth=0))


def fit_to_losses(axes: Axes, runs: Sequence[Sequence[float]]) -> None:
    """Give the runs' losses a logarithmic axis if all are positive, which ends at 15 times the highest first loss."""
    losses = [loss for run in runs for loss in run]
    if not any(loss <= 0 for loss in losses):
        first = max((run[0] for run in runs if run and run[0] < math.inf), default=2)
        log_scale(axes, losses, ceiling=15 * first)


def log_scale(axes: Axes, values: Iterable[float], ceiling: float) -> None:
    """Fit a logarithmic y axis to the values. Those above `ceiling` are diverging, and would flatten the rest."""
    shown = [value for value in values if 0 < value <= ceiling] or [ceiling / 100, ceiling / 2]
    low, high = min(shown) / 1.5, max(shown) * 1.5
    axes.set_ylim(low, high)
    axes.set_yscale("log", nonpositive="mask")
    axes.minorticks_off()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=5))
    axes.yaxis.set_major_formatter(FuncFormatter(_short))


def _short(value: float, _position: object) -> str:
    return (
        f"{value:g}" if 0.01 <= value < 1e4 else np.format_float_scientific(value, 0, trim="-", exp_digits=1)
    )


def _mean_losses(run: Progress) -> list[float]:
    """The mean loss over the updates between one scoring and the next."""
    return [sum(run.losses[start:end]) / (end - start) for start, end in itertools.pairwise((0, *run.steps))]


def _numbers(results: Sequence[ContenderResult]) -> Rows:
    """The rows that Save writes: every point of every seed's curves, and then the tuning trials."""
    points, trials = [], []
    for result in results:
        name, settings, metric = {"contender": result.name}, settings_of(result), result.metric
        for run in result.runs:
            # A run that has diverged ends on the score that the table gives it.
            curve = [*metric.curve(run)[:-1], metric.final(run)] if run.steps else []
            columns = {
                "update": run.steps,
                "pipeline time (simulated)": times_of(run, run.steps),
                "training loss": _mean_losses(run),
                "gap (RMS)": run.gaps,
                f"test {metric.name}": curve,
                "diverged": [run.diverged and step == run.steps[-1] for step in run.steps],
            }
            points += [{**name, "seed": run.settings.seed, **point, **settings} for point in rows_of(columns)]
        for trial, score in sorted(result.trials.items()):
            error = result.trial_errors.get(trial)
            outcome = (
                {"error": error} if error else {f"held-out {metric.name} in tuning": metric.sign * score}
            )
            trials.append({**name, **settings_of(result, trial), **outcome})
    return points + trials
