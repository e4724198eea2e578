"""Figures and widgets for the chapter on BatchNorm."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import nn

from mini_lib.chapters.batchnorm.experiments import (
    BATCH_SIZE,
    FIXES,
    ORDERS,
    REPLICA_COUNTS,
    STEPS_BETWEEN_TESTS,
    Experiment,
    TrainingRun,
)
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.style import INDIGO, INK, PALE, WINE, literal, new_figure, ran_on
from mini_lib.viz.widget import Drawing, RunWidget, Widget

# The two colours are close in lightness, so the marker and the dashes tell them apart too.
ORDER_STYLES: dict[str, dict[str, Any]] = {
    "shuffled": {"color": INDIGO, "marker": "o"},
    "sorted by class": {"color": WINE, "marker": "s", "linestyle": "--"},
}


def statistics_figure(experiment: Experiment, replicas: int, order: str, channel: int) -> Figure:
    """Plot each replica's mean and standard deviation of one channel, before the first BatchNorm."""
    figure, axes = new_figure(margins=(0.8, 0.1, 0.55, 0.4))
    images, _ = next(experiment.batches(order, steps=1))
    features = experiment.network().get_submodule("0.0")(images)
    values = features[:, channel].reshape(replicas, -1).numpy(force=True)
    mean, std, means, stds = values.mean(), values.std(), values.mean(1), values.std(1)
    axes.axhspan(mean - std, mean + std, color=PALE, label="whole batch")
    axes.axhline(mean, color=INK, linewidth=1)
    axes.vlines(range(replicas), means - stds, means + stds, color=INDIGO, linewidth=1)
    axes.plot(means, "o", color=INDIGO, markersize=4, label="one replica")
    axes.set(
        xlabel="simulated replica", ylabel="mean ± standard deviation", ylim=(mean - 3 * std, mean + 3 * std)
    )
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(loc="upper right", ncols=2, frameon=False)
    figure.suptitle(
        f"A replica's mean is typically {means.std() / std:.2f} standard deviations from the batch's"
    )
    return figure


def statistics_widget(experiment: Experiment) -> Widget:
    """Make a widget that shows the statistics which each simulated replica computes for itself."""
    return Widget(
        partial(statistics_figure, experiment),
        experiment.device,
        replicas=option_slider("Simulated replicas", REPLICA_COUNTS, 16),
        order=choice("Samples within a batch", ORDERS),
        channel=slider("Channel", 0, 0, experiment.width - 1),
    )


def sweep_figure(runs: Mapping[tuple[str, int], Sequence[TrainingRun]], experiment: Experiment) -> Figure:
    """Plot the final loss and accuracy for each (order, replicas), with a dot for each seed."""
    title = "On a few replicas, sorting lowers the training loss, but also the test accuracy"
    figure = _loss_and_accuracy(title, "simulated replicas (samples on each)")
    left, right = figure.axes
    counts = sorted({replicas for _, replicas in runs})
    ticks = [f"{count} ({BATCH_SIZE // count})" for count in counts]
    for order, style in ORDER_STYLES.items():
        losses = np.array([[run.final_loss for run in runs[order, count]] for count in counts])
        accuracies = np.array([[100 * run.final_accuracy for run in runs[order, count]] for count in counts])
        for axes, values in [(left, losses), (right, accuracies)]:
            axes.plot(ticks, values, style["marker"], color=style["color"], markersize=4, alpha=0.6)
            axes.plot(ticks, values.mean(1), markersize=0, label=order, **style)
    left.set_ylabel("final training loss (cross-entropy)")
    left.legend(frameon=False)
    return ran_on(figure, experiment.device)


def training_figure(whole: TrainingRun, split: TrainingRun, label: str, order: str, steps: int) -> Figure:
    """Plot the loss and the accuracy of a run on split batches, against one on whole batches."""
    figure = _loss_and_accuracy(f"{literal(label)}, against BatchNorm on one device", "update")
    left, right = figure.axes
    style: dict[str, Any]
    for run, name, style in [
        (whole, "one device", {"color": INK, "marker": "^"}),
        (split, "split", ORDER_STYLES[order]),
    ]:
        updates, accuracies = list(run.accuracies), 100 * np.array([*run.accuracies.values()])
        losses = np.reshape(run.losses, (-1, STEPS_BETWEEN_TESTS)).mean(1)
        for axes, values, form in [(left, losses, ": {:.2f}"), (right, accuracies, ": {:.1f}%")]:
            latest = form.format(values[-1]) if updates else ""
            axes.plot(updates, values, markersize=4, label=name + latest, **style)
            axes.legend(frameon=False)
    left.set(xlim=(0, 1.03 * steps), ylim=(0, 2.4))
    right.set(xlim=(0, 1.03 * steps), ylim=(0, 100))
    return figure


def _loss_and_accuracy(title: str, xlabel: str) -> Figure:
    """Make a figure with an empty panel for the training loss, and one for the test accuracy."""
    figure, (left, right) = new_figure(1, 2, margins=(0.7, 0.2, 0.55, 0.4))
    left.set(xlabel=xlabel, ylabel="training loss (cross-entropy)")
    right.set(xlabel=xlabel, ylabel="test accuracy (%)")
    figure.suptitle(title)
    return figure


def training_widget(experiment: Experiment) -> RunWidget:
    """Make a widget that trains on several simulated replicas and on one device, side by side."""

    def draw(replicas: int, order: str, fix: str, seed: int) -> Iterator[Drawing]:
        label = f"{replicas} simulated replicas, {order}" + ("" if fix == "none" else f", {fix}")
        figure = partial(training_figure, label=label, order=order, steps=experiment.steps)
        yield partial(figure, *[TrainingRun(nn.Identity())] * 2)  # empty axes, until the first results come
        for runs in zip(
            experiment.training(1, seed=seed), experiment.training(replicas, order, fix, seed), strict=True
        ):
            yield partial(figure, *runs)

    return RunWidget(
        draw,
        experiment.device,
        replicas=option_slider("Simulated replicas", REPLICA_COUNTS, 4),
        order=choice("Samples within a batch", ORDERS, "sorted by class"),
        fix=choice("Fix", FIXES),
        seed=slider("Seed", 0, 0, 9),
    )
