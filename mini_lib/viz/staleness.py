"""Plot one stage's delay, gap and gradient direction during training, for chapter 7 and for the reader's own model."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from mini_lib.course.data import Batches, Examples
from mini_lib.course.device import Device, pick_device
from mini_lib.course.gaps import Observation, follow_stage
from mini_lib.course.names import OPTIMIZER_LABELS
from mini_lib.course.readers_model import layers_by_module
from mini_lib.course.readers_step import training_copy
from mini_lib.course.settings import STEPS, Settings
from mini_lib.course.tasks import Task
from mini_lib.viz.controls import choice, log_slider, option_slider, slider, toggle
from mini_lib.viz.curves import FAR, fit_to_losses, log_scale
from mini_lib.viz.style import GREY, METHOD_COLOURS, new_figure, pin_labels
from mini_lib.viz.widget import Drawing, RunWidget

MOMENTA = [0.0, 0.5, 0.7, 0.9, 0.95]
CAPS = {**{str(cap): cap for cap in range(7)}, "none": math.inf}
GAP_STEPS = STEPS // 2
MOST_STAGES = 8
# The CSV file's heading for each field of an `Observation`.
HEADINGS = (
    "training loss",
    "delay (updates)",
    "gap (RMS)",
    "mean G (1 + gap in typical steps)",
    "cosine of the stale and fresh gradients",
)


def gap_figure(seen: Sequence[Observation], stage: int, steps: int, gap_aware: bool = False) -> Figure:
    """Plot what one stage has seen at each update, and shade the updates whose gradient points the wrong way."""
    figure, panels = new_figure(
        5,
        size=(8, 6.2),
        margins=(0.9, 0.25, 0.5, 0.35),
        spacing=(0, 0.18),
        sharex=True,
        height_ratios=[3, 2, 3, 2, 5],
    )
    loss, delay, gap, penalty, cosine = panels
    curves = np.reshape(seen, (-1, len(panels))).T.clip(-FAR, FAR)
    labels = [
        "training loss",
        "delay\n(updates)",
        "gap (RMS)",
        "mean G" if gap_aware else "mean G\n(not applied)",
        "cosine of the stale\nand fresh gradients",
    ]
    for panel, label, curve in zip(panels, labels, curves, strict=True):
        panel.plot(curve, color=METHOD_COLOURS["Gap-Aware" if gap_aware else "stale"], linewidth=1)
        panel.set_ylabel(label, fontsize=9)
        pin_labels(panel, left=0.5)
    losses, _, gaps, penalties, cosines = curves
    fit_to_losses(loss, [list(losses)])
    delay.set(ylim=(-0.5, MOST_STAGES), yticks=[0, MOST_STAGES - 1])
    log_scale(gap, gaps, ceiling=10)
    penalty.locator_params("y", nbins=2)
    penalty.set_ylim(0, 1.2 * np.nanmax(penalties, initial=2).clip(max=30))
    cosine.axhline(0, color=GREY, linewidth=1)
    cosine.fill_between(range(len(seen)), cosines.clip(max=0), color=GREY, alpha=0.5, linewidth=0)
    cosine.set(xlabel="update", xlim=(0, steps), ylim=(-1.05, 1.05), yticks=[-1, 0, 1])
    loss.set_title(_finding(seen, stage), loc="left", fontsize=10)
    figure.numbers = lambda: [
        {"update": update, **dict(zip(HEADINGS, step, strict=True))} for update, step in enumerate(seen)
    ]
    return figure


def _finding(seen: Sequence[Observation], stage: int) -> str:
    """Say when the stage's gradient points the wrong way, which is when its cosine with the fresh one is negative."""
    wrong_way = [update for update, step in enumerate(seen) if step.cosine < 0]
    diverged = "Diverged. " if seen and not math.isfinite(seen[-1].loss) else ""
    if not wrong_way:
        return f"{diverged}Stage {stage}'s gradient has not pointed the wrong way" if seen else ""
    when = f"in {len(wrong_way)} of {len(seen)} updates, first at update {wrong_way[0]}"
    return f"{diverged}Stage {stage}'s gradient points the wrong way {when}"


def watch_gaps(
    stages: int,
    stage: int,
    optimizer: str,
    lr: float,
    momentum: float,
    cap: float,
    gap_aware: bool,
    task: Task,
) -> Iterator[Drawing]:
    """Train a stale pipeline, and yield the figure of one stage as it grows."""
    seen: list[Observation] = []

    def picture() -> Figure:
        return gap_figure(tuple(seen), stage, GAP_STEPS, gap_aware)

    yield picture
    settings = Settings(optimizer, "stale", stages, lr, momentum, GAP_STEPS)
    for observation in follow_stage(settings, task, stage, gap_aware, max_delay_of(cap)):
        seen.append(observation)
        yield picture


def gap_view(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[[Any, Any], Tensor] = F.cross_entropy,
    *,
    device: Device = None,
) -> RunWidget:
    """The gap widget for any model. A copy of it trains on the one `batch` of (inputs, target), over and over."""
    work, _ = training_copy(model, batch, loss_fn, pick_device(device))
    examples = Examples(*work.batch)
    layers = layers_by_module(work.model, examples.inputs)
    return show_gaps(
        Task(
            model=lambda _seed: copy.deepcopy(layers),
            batches=lambda steps, _seed: Batches(lambda _step: examples, range(steps)),
            loss_fn=work.loss_fn,
            scored=examples,
        )
    )


def show_gaps(task: Task) -> RunWidget:
    """The gap widget for `task`."""
    most = min(task.layers, MOST_STAGES)
    return RunWidget(
        partial(watch_gaps, task=task),
        task.device,
        stages=slider("Stages", most, 1, most),
        stage=slider("Stage to follow", 0, 0, most - 1),
        optimizer=choice("Optimizer", {label: name for name, label in OPTIMIZER_LABELS.items()}),
        lr=log_slider("Learning rate", 0.03, 0.0001, 1),
        momentum=option_slider("Momentum", MOMENTA, 0.9),
        cap=option_slider("Cap on delay", CAPS, math.inf),
        gap_aware=toggle("Gap-Aware"),
    )


def max_delay_of(cap: float) -> int | None:
    # To ipywidgets, a value of None means that nothing is selected.
    return None if cap == math.inf else int(cap)
