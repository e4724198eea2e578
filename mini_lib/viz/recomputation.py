"""Pictures of memory: over time and by kind, against time, and stage by stage."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mini_lib.course.models import ACTIVATIONS
from mini_lib.course.recomputation import (
    BLOCKS,
    STAGES,
    Cost,
    Plan,
    make_state,
    measure_costs,
    watch_memory,
    watch_pipeline,
    workload,
)
from mini_lib.memory import KINDS, MemoryLog
from mini_lib.viz.controls import Control, choice, option_slider, slider, toggle
from mini_lib.viz.style import GREY, INDIGO, INK, MEMORY_COLOURS, WINE, literal, new_figure
from mini_lib.viz.widget import Drawing, RunWidget

MIB = 2**20
SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B"}
OPTIMIZERS = {"Adam": torch.optim.Adam, "SGD": torch.optim.SGD}
FIRST_BLOCKS = [Plan(blocks) for blocks in range(0, BLOCKS + 1, 4)]
SEGMENTS = [Plan(BLOCKS, segment) for segment in (2, 4, 8, 16)]
OFFLOADED = Plan(BLOCKS, offload=True)
FAMILIES = [
    ("the first n blocks, one by one", FIRST_BLOCKS, INDIGO, "o"),
    ("all blocks, in segments of k", SEGMENTS, WINE, "s"),
    ("n=16, offloaded", [OFFLOADED], INK, "^"),
]


def plot_memory(logs: Mapping[str, MemoryLog | None], *, one_run: bool = False) -> Figure:
    """One panel of bytes over time for each titled log, all on the same scales. None leaves one empty.

    Each log's time starts from zero, unless they are the stages of `one_run`.
    """
    columns = min(2, len(logs))
    rows = -(-len(logs) // columns)
    figure, _ = new_figure(
        rows, columns, size=(8, 1.5 + 1.7 * rows), margins=(0.75, 0.2, 0.55, 0.7), spacing=(0.1, 0.25)
    )
    measured = [log for log in logs.values() if log is not None]
    first = min((log.times[0] for log in measured), default=0)
    longest = max((log.times[-1] - (first if one_run else log.times[0]) for log in measured), default=0)
    highest = max((log.peak for log in measured), default=0)
    for axes, (title, log) in zip(figure.axes, logs.items(), strict=False):
        peak = "" if log is None else f": peak {log.peak / MIB:.1f} MiB"
        axes.set_title(literal(title) + peak, fontsize=11)
        axes.set(xlabel="time under the meter (ms)", xlim=(0, 1020 * longest or 1))
        axes.set(ylabel="memory (MiB)", ylim=(0, 1.05 * highest / MIB or 1))
        axes.label_outer()
        if log is not None:
            _stack_kinds(axes, log, start=first if one_run else log.times[0])
    kinds = [kind for kind in KINDS if any(log.peak_of(kind) for log in measured)] or KINDS
    patches = [Patch(color=MEMORY_COLOURS[kind], label=kind) for kind in kinds]
    figure.legend(handles=patches, loc="upper center", ncols=len(kinds), frameon=False, columnspacing=1.2)
    return figure


def _stack_kinds(axes: Axes, log: MemoryLog, start: float) -> None:
    # What changes least goes at the bottom.
    kinds = ["parameters", "optimizer state", "stashed weights", "gradients", "activations"]
    # Each sample holds until the next. One collection draws these steps much faster than `stackplot` does.
    times = np.repeat(1000 * (np.array(log.times) - start), 2)[1:]
    tops = np.repeat(np.cumsum([log.by_kind[kind] for kind in kinds], axis=0) / MIB, 2, axis=1)[:, :-1]
    outlines = [np.vstack([(times[0], 0), np.column_stack([times, top]), (times[-1], 0)]) for top in tops]
    colours = [MEMORY_COLOURS[kind] for kind in kinds]
    # The highest is painted first, and each lower one over it.
    axes.add_collection(PolyCollection(outlines[::-1], facecolors=colours[::-1], linewidths=0), autolim=False)


def plot_frontier(costs: Mapping[Plan, Cost]) -> Figure:
    """Each plan's arithmetic and time, relative to the plain step's, against its peak of activations."""
    figure, (counted, timed) = new_figure(
        1, 2, size=(8, 3.8), margins=(0.75, 0.15, 0.55, 0.7), spacing=(0.25, 0)
    )
    for label, plans, colour, marker in FAMILIES:
        memory = {plan: costs[plan].activations / MIB for plan in plans if plan in costs}
        points = {plan: (x, y) for plan, x in memory.items() if (y := _relative_flops(costs, plan))}
        if points:
            counted.plot(*zip(*points.values(), strict=True), marker=marker, color=colour, label=label)
        for plan, (x, y) in points.items():
            _name_point(counted, plan, x, y, colour)
            if costs[plan].seconds:
                # A busy machine can only slow a run down, so the fastest is the fairest.
                times = np.array(costs[plan].seconds) / min(costs[Plan()].seconds)
                timed.plot([x, x], [times.min(), times.max()], color=colour, alpha=0.3)
                timed.plot(x, times.min(), marker=marker, color=colour)
    widest = max((cost.activations / MIB for cost in costs.values()), default=1)
    for axes, title in ((counted, "Arithmetic, counted"), (timed, "Time: fastest round, and range")):
        axes.set(xlabel="peak of activations (MiB)", xlim=(0, 1.1 * widest))
        axes.set_title(title, fontsize=11)
        axes.axhline(1, color=GREY, linewidth=1)
    counted.set(ylabel="FLOPs / plain FLOPs", ylim=(0.95, 1.4))  # a whole replay adds a third
    timed.set(
        ylabel="time / plain time",
        ylim=(min(0.9, timed.dataLim.y0 - 0.05), max(1.5, 1.05 * timed.dataLim.y1)),
    )
    if costs:
        figure.legend(loc="upper center", ncols=3, frameon=False)
    return figure


def _relative_flops(costs: Mapping[Plan, Cost], plan: Plan) -> float | None:
    if plan == Plan():
        return 1.0
    flops, plain = costs[plan].flops, costs[Plan()].flops
    return flops / plain if flops and plain else None


def _name_point(axes: Axes, plan: Plan, x: float, y: float, colour: str) -> None:
    if plan in SEGMENTS:
        name, offset = f"k={plan.segment}", (-8 if plan == SEGMENTS[0] else 4, 7)
    else:
        name, offset = "" if plan.offload else f"n={plan.blocks}", (-8, -15)
    axes.annotate(name, (x, y), offset, textcoords="offset points", ha="center", color=colour, fontsize=9)


def plot_stage_peaks(runs: Mapping[tuple[str, bool, int], Sequence[MemoryLog]]) -> Figure:
    """Peak activations, from each stage's log for each (schedule, recompute, micro-batches)."""
    figure, (growth, by_stage) = new_figure(1, 2, size=(8, 3.6), sharey=True)
    counts = sorted({count for _, _, count in runs})
    for (schedule, name), colour, marker in zip(SCHEDULES.items(), (WINE, INDIGO), "so", strict=True):
        for recompute in (False, True):
            peaks = [
                [log.peak_of("activations") / MIB for log in runs[schedule, recompute, n]] for n in counts
            ]
            style = {"color": colour, "marker": marker, "linestyle": "--" if recompute else "-"}
            style["markerfacecolor"] = "white" if recompute else colour
            growth.plot(counts, [row[0] for row in peaks], label=name + recompute * ", recomputing", **style)
            by_stage.plot(peaks[-1], **style)
    growth.set(title="Stage 0", xlabel="micro-batches", ylabel="peak of activations (MiB)", xticks=counts)
    growth.set_ylim(bottom=0)
    by_stage.set(title=f"{counts[-1]} micro-batches", xlabel="stage")
    by_stage.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def memory_widget(device: torch.device | str = "cpu") -> RunWidget:
    """One training step under the meter, without and with recomputation."""

    def run(
        model: str,
        activation: str,
        optimizer: str,
        rows: int,
        blocks: int,
        segment: int,
        offload: bool = False,
    ) -> Iterator[Drawing]:
        plans = {"Plain": Plan(), "Recomputed": Plan(blocks, segment, offload)}
        logs: dict[str, MemoryLog | None] = dict.fromkeys(plans)
        yield partial(plot_memory, logs)
        work = workload(model, rows=rows, activation=activation, device=device)
        stepper = OPTIMIZERS[optimizer](work.model.parameters())
        make_state(stepper)
        for title, plan in plans.items():
            for log in watch_memory(plan.apply(work), stepper):
                logs = logs | {title: log}
                yield partial(plot_memory, logs)

    controls = _model_controls() | {
        "optimizer": choice("Optimizer", list(OPTIMIZERS)),
        "rows": option_slider("Rows in the batch", [1, 2, 4, 8, 16, 32], 16),
        "blocks": slider("Blocks recomputed", BLOCKS, 0, BLOCKS),
        "segment": option_slider("Blocks in a segment", [1, 2, 4, 8, 16], 4),
    }
    if torch.device(device).type == "cuda":
        controls["offload"] = toggle("Offload the kept inputs")
    return RunWidget(run, **controls)


def frontier_widget(device: torch.device | str = "cpu") -> RunWidget:
    """What each plan saves in memory, and costs in arithmetic and in time."""
    plans = FIRST_BLOCKS + SEGMENTS + ([OFFLOADED] if torch.device(device).type == "cuda" else [])

    def run(model: str, activation: str, rows: int, rounds: int) -> Iterator[Drawing]:
        yield partial(plot_frontier, {})
        work = workload(model, rows=rows, activation=activation, device=device)
        for costs in measure_costs(work, plans, rounds):
            yield partial(plot_frontier, costs)

    rows, rounds = option_slider("Rows in the batch", [2, 8, 32], 8), slider("Rounds of timing", 2, 1, 9)
    return RunWidget(run, **_model_controls(), rows=rows, rounds=rounds)


def stages_widget(device: torch.device | str = "cpu") -> RunWidget:
    """Each stage's memory over a few updates of a pipeline."""
    titles = [f"Stage {stage}" for stage in range(len(STAGES))]

    def run(schedule: str, microbatches: int, recompute: bool) -> Iterator[Drawing]:
        yield partial(plot_memory, dict.fromkeys(titles))
        updates = max(2, 8 // microbatches)
        for logs in watch_pipeline(schedule, microbatches, recompute, updates=updates, device=device):
            yield partial(plot_memory, dict(zip(titles, logs, strict=True)), one_run=True)

    schedules = {name: schedule for schedule, name in SCHEDULES.items()} | {"asynchronous": "async"}
    return RunWidget(
        run,
        schedule=choice("Schedule", schedules, "1f1b"),
        microbatches=slider("Micro-batches", 6, 1, 8),
        recompute=toggle("Recompute"),
    )


def _model_controls() -> dict[str, Control]:
    return {
        "model": choice("Model", {"character transformer": "transformer", "small ResNet": "resnet"}),
        "activation": choice("Activation", list(ACTIVATIONS), "gelu"),
    }
