"""Pictures of stages x replicas: projected memory, traffic and throughput."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from mini_lib.course.scaling import Job, Layout, Machine, Projection, candidates, layouts, project, refusal
from mini_lib.viz.controls import option_slider
from mini_lib.viz.style import GREY, INDIGO, INK, MEMORY_COLOURS, PALE, VERMILION, WINE, new_figure
from mini_lib.viz.widget import Widget

GB = 1e9
TRAFFIC_COLOURS = {"across cuts": INDIGO, "averaging": WINE}


def plot_layouts(job: Job, machine: Machine, gpus: int) -> Figure:
    """A row for each way to use all the GPUs. The throughput of one that does not fit in memory is pale."""
    options = candidates(job, gpus)
    plans = {layout: project(job, layout, machine) for layout in layouts(job, gpus)}
    if not plans:
        raise ValueError(f"{gpus} GPUs cannot share {job.rows} rows equally. Use more rows, or fewer GPUs.")
    figure, (memory, traffic, speed) = new_figure(
        1, 3, size=(8, 3), margins=(0.95, 0.1, 0.35, 0.8), spacing=(0.08, 0), grid=False
    )
    figure.suptitle(f"Projection: {job.parameters / 1e9:.1f}B parameters")
    for axes in figure.axes:  # the bars carry their values, and ticks are slow to draw
        axes.set_axis_off()
        axes.set_ylim(len(options) - 0.5, -0.5)
    across = memory.get_yaxis_transform()
    memory.text(
        -0.04, -0.6, "stages \N{MULTIPLICATION SIGN}\nreplicas", ha="right", transform=across, fontsize=9
    )
    for row, layout in enumerate(options):
        memory.text(-0.04, row, str(layout), ha="right", va="center", transform=across)
        if reason := refusal(job, layout):
            figure.text(0, row, reason, va="center", color=GREY, backgroundcolor="white", transform=across)
    rows = [options.index(layout) for layout in plans]

    colours = {kind: MEMORY_COLOURS[kind] for kind in plans[options[rows[0]]].memory}
    held = np.array([list(plan.memory.values()) for plan in plans.values()])
    _stack(memory, rows, held / GB, list(colours.values()), "GB on a GPU", machine.memory / GB)
    _key(memory, colours)

    sent = np.array([(plan.cut_bytes, plan.averaging_bytes) for plan in plans.values()])
    _stack(traffic, rows, sent / GB, list(TRAFFIC_COLOURS.values()), "GB sent in an update")
    _key(traffic, TRAFFIC_COLOURS)

    rates = np.array([job.tokens / plan.seconds for plan in plans.values()])
    fits = held.sum(axis=1) <= machine.memory
    never_waiting = gpus * machine.flops / (3 * job.forward_flops)
    by_fit = np.column_stack([rates * fits, rates * ~fits])
    label = f"thousand tokens/s, of {_number(never_waiting / 1000)}"
    _stack(speed, rows, by_fit / 1000, [GREY, PALE], label, never_waiting / 1000)
    if fits.any():
        _key(speed, {f"fastest that fits: {list(plans)[by_fit[:, 0].argmax()]}": INK})
    else:
        least = _number(held.sum(axis=1).min() / GB)
        _key(speed, {f"nothing fits in {machine.memory / GB:g} GB:\nthe least is {least} GB": VERMILION})
    figure.numbers = lambda: [_numbers(job, machine, layout, plan) for layout, plan in plans.items()]
    return figure


def _stack(
    axes: Axes, rows: Sequence[int], parts: np.ndarray, colours: Sequence[str], label: str, limit: float = 0
) -> None:
    """In each of these rows a stacked bar with its total, and a dashed line at `limit`."""
    ends = parts.cumsum(axis=1)
    boxes = [
        [(end - size, row - 0.35), (end, row - 0.35), (end, row + 0.35), (end - size, row + 0.35)]
        for row, sizes, row_ends in zip(rows, parts, ends, strict=True)
        for size, end in zip(sizes, row_ends, strict=True)
    ]
    axes.add_collection(PolyCollection(boxes, facecolors=colours), autolim=False)
    across = axes.get_yaxis_transform()
    for row, total in zip(rows, ends[:, -1], strict=True):  # in a column, clear of the dashed line
        axes.text(0.97, row, _number(total), ha="right", va="center", fontsize=9, transform=across)
    if limit:
        axes.axvline(limit, color=INK, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.36 * max(ends.max(), limit) or 1)
    axes.text(0, -0.03, label, va="top", fontsize=9, transform=axes.transAxes)


def _number(value: float) -> str:
    """Three digits, or all that are before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value else "0"


def _key(axes: Axes, colours: dict[str, str]) -> None:
    """Names in their colours, two to a line. A legend would cost a quarter of the time to redraw."""
    for place, (name, colour) in enumerate(colours.items()):
        line, column = divmod(place, 2)
        x, y = 0.58 * column, 1.2 - 0.09 * line
        axes.text(x, y, name, va="top", color=colour, fontsize=9, weight="bold", transform=axes.transAxes)


def _numbers(job: Job, machine: Machine, layout: Layout, plan: Projection) -> dict[str, object]:
    return {
        **layout._asdict(),
        **{f"{kind} (GB)": size / GB for kind, size in plan.memory.items()},
        "fits": plan.total_memory <= machine.memory,
        "across cuts (GB)": plan.cut_bytes / GB,
        "averaging (GB)": plan.averaging_bytes / GB,
        "projected tokens a second": job.tokens / plan.seconds,
    }


def layout_widget() -> Widget:
    """Every layout of some GPUs, for a model of 32 blocks and rows of 2,048 tokens."""

    def draw(gpus: int, width: int, rows: int, link: float, memory: float) -> Figure:
        return plot_layouts(Job(width=width, rows=rows), Machine(link=link * GB, memory=memory * GB), gpus)

    return Widget(
        draw,
        gpus=option_slider("GPUs", [2**power for power in range(10)], 256),
        width=option_slider("Model width", [1024, 2048, 4096, 6144, 8192], 4096),
        rows=option_slider("Rows in the batch", [2**power for power in range(5, 14)], 1024),
        link=option_slider("Link (GB/s)", [1, 3, 10, 30, 100, 300], 10),
        memory=option_slider("GPU memory (GB)", [16, 24, 40, 80, 160], 80),
    )
