"""The figures and the widget of the chapter on real clusters."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import GB, HALO, add_legend, mark_limit
from mini_lib.course.cluster import RECOMPUTE, Cluster, Strategy
from mini_lib.course.cost_model import predict
from mini_lib.course.published import A100, FITTED, H100, RUNS, Run
from mini_lib.viz.controls import choice, option_slider, toggle
from mini_lib.viz.style import BLUE, GREY, INDIGO, INK, MEMORY_COLOURS, PALE, new_figure
from mini_lib.viz.widget import Widget

TIME_LABELS = {
    "tensor": "tensor-parallel traffic",
    "context": "context-parallel traffic",
    "bubble": "bubble and messages",
    "replicas": "data-parallel traffic",
}
OFFERED = [
    *("Megatron 1.7B", "Megatron 18B", "Megatron 76B", "Megatron 1T", "Korthikanti 175B, selective"),
    *("Llama 3, 8K GPUs", "Llama 3, 16K GPUs", "Llama 3, long sequences"),
]


def _draw_sum(axes: Axes, parts: Mapping[str, float], unit: str, mark: float, mark_label: str) -> None:
    """Draw each part as a bar that starts where the last one ends, then their total, and a line at `mark`."""
    *starts, total = accumulate(parts.values(), initial=0.0)
    colours = [*(MEMORY_COLOURS.get(name, INDIGO) for name in parts), GREY]
    sizes = [*parts.values(), total]
    bars = axes.barh([*parts, "total"], sizes, height=0.7, left=[*starts, 0], color=colours)
    labels = [f"{size:,.2f}" if size < 10 else f"{size:,.1f}" for size in sizes]
    axes.bar_label(bars, labels, padding=4, bbox=HALO)
    mark_limit(axes, mark, mark_label)
    axes.set(xlabel=unit, xlim=(0, 1.4 * max(total, mark)))
    axes.invert_yaxis()


def plot_terms(terms: Mapping[str, float], published: float) -> Figure:
    """Plot how the terms of a predicted update add up, against the published seconds."""
    figure, axes = new_figure(size=(8, 4), grid=False)
    _draw_sum(axes, terms, "predicted seconds for one update", published, f"published: {published:.1f} s")
    figure.suptitle(f"The terms add up to {sum(terms.values()) / published:.0%} of the published time")
    return figure


def plot_runs() -> Figure:
    """Plot each run's published MFU and its predicted one."""
    names = [f"{name} ({run.strategy.gpus:,})" for name, run in RUNS.items()]
    published, errors = np.transpose([(100 * run.mfu, run.error) for run in RUNS.values()])
    figure, axes = new_figure(size=(8, 5.6), grid=False)
    band = axes.barh(names, 0.2 * published, left=0.9 * published, color=PALE, label="within 10%")
    axes.plot(published, names, "|", color=INK, markersize=11, markeredgewidth=2, label="published")
    axes.plot(published * (1 + errors), names, "o", color=BLUE, markersize=5, label="predicted")
    column = ["fitted" if name in FITTED else f"{run.error:+.0%}" for name, run in RUNS.items()]
    for row, words in enumerate(["error", *column], start=-1):
        axes.text(1.02, row, words, va="center", transform=axes.get_yaxis_transform())
    axes.set(xlabel="MFU (%)", ylabel="run (GPUs)", xlim=(25, 65), ylim=(len(RUNS) - 0.4, -0.6))
    add_legend(figure, [*axes.lines, band])
    figure.suptitle(f"Every published run is predicted to within {abs(errors).max():.0%}")
    return figure


def plot_plan(run: Run, strategy: Strategy, cluster: Cluster) -> Figure:
    """Plot the predicted time and memory of `run`'s model and batch, under any strategy and on any cluster."""
    plan = predict(run.model, run.batch_size, strategy, cluster)
    seconds = {TIME_LABELS.get(part, part): time for part, time in plan.time.items()}
    sizes = {kind: size / GB for kind, size in plan.memory.items()}
    figure, (left, right) = new_figure(
        1, 2, size=(9, 3.6), margins=(1.8, 0.15, 0.5, 0.7), spacing=(0.5, 0), grid=False
    )
    _draw_sum(left, seconds, "seconds for one update", run.seconds, f"published: {run.seconds:.1f} s")
    _draw_sum(right, sizes, "GB on the fullest GPU", cluster.memory / GB, "a GPU's memory")
    verdict = "it fits" if plan.fits else "it does NOT fit"
    figure.suptitle(f"Predicted: {plan.seconds:.1f} s for an update, at {plan.mfu:.1%} MFU, and {verdict}")
    figure.notes = [
        f"The model has {run.model.parameters / 1e9:,.1f}B parameters, and a batch is {run.batch_size:,} "
        f"sequences of {run.model.context:,} tokens. The published MFU is {run.mfu:.1%}.",
        f"The layout is {strategy}.",
    ]
    figure.numbers = lambda: [
        {"seconds": plan.seconds, "MFU (%)": 100 * plan.mfu, "fits": plan.fits}
        | {f"{part} (s)": time for part, time in seconds.items()}
        | {f"{kind} (GB)": size for kind, size in sizes.items()}
    ]
    return figure


def cluster_widget() -> Widget:
    """Make a widget for planning a published run. Replicas take the GPUs that the other axes leave."""

    def draw(name: str, gpu: str, network: float, scale: float, reveal: bool, **options: Any) -> Figure:
        run, replica = RUNS[name], Strategy(**options)
        cluster = {"A100": A100, "H100": H100}.get(gpu, run.cluster)
        cluster, gpus = replace(cluster, network=network * cluster.network), round(scale * run.strategy.gpus)
        if reveal:
            return plot_plan(run, run.strategy, cluster)
        if gpus % replica.gpus:
            raise ValueError(
                f"{gpus:,} GPUs cannot form whole replicas of {replica.gpus:,}. "
                "Lower the tensor ranks, the context ranks or the pipeline workers."
            )
        return plot_plan(run, replace(replica, replicas=gpus // replica.gpus), cluster)

    return Widget(
        draw,
        name=choice("Model and batch", OFFERED, "Megatron 76B"),
        gpu=choice("GPU", ["as published", "A100", "H100"]),
        scale=option_slider("Number of GPUs, times", [0.25, 0.5, 1, 2, 4], 1),
        network=option_slider("Network bandwidth, times", [0.01, 0.1, 0.25, 0.5, 1, 2, 4], 1),
        tensor=option_slider("Tensor ranks T", [1, 2, 4, 8, 16], 8),
        context=option_slider("Context ranks", [1, 2, 4, 8, 16], 1),
        stages=option_slider("Pipeline workers N", [1, 2, 4, 8, 16, 32, 64], 4),
        chunks=option_slider("Stages on a worker K", [1, 2, 3, 4, 8, 16], 3),
        microbatch_size=option_slider("Micro-batch size b", [1, 2, 4, 8, 16], 2),
        zero=option_slider("ZeRO stage", {"none": 0, "1": 1, "2": 2, "3": 3}, 0),
        recompute=choice("Recomputation", RECOMPUTE, "full"),
        sequence_parallel=toggle("Sequence parallelism"),
        overlap=toggle("Overlap"),
        reveal=toggle("Use the published layout"),
    )
