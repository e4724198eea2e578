"""Pictures of stages x replicas: projected memory, traffic and throughput."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mini_lib.course.scaling import Job, Machine, layouts, project
from mini_lib.viz.controls import option_slider
from mini_lib.viz.style import GREY, INDIGO, INK, MEMORY_COLOURS, PALE, WINE, new_figure
from mini_lib.viz.widget import Widget

GB = 1e9
TRAFFIC_COLOURS = {"across cuts": INDIGO, "averaging": WINE}


def plot_layouts(job: Job, machine: Machine, gpus: int) -> Figure:
    """A row for each way to use all the GPUs. The throughput of one that does not fit in memory is pale."""
    options = layouts(job, gpus)
    if not options:
        raise ValueError(f"{gpus} GPUs cannot share {job.rows} rows equally. Use more rows, or fewer GPUs.")
    plans = [project(job, layout, machine) for layout in options]
    figure, (memory, traffic, speed) = new_figure(
        1, 3, size=(8, 3.1), margins=(0.95, 0.2, 0.55, 0.8), spacing=(0.12, 0), grid=False, sharey=True
    )
    figure.suptitle(f"Projection: {job.parameters / 1e9:.1f} billion parameters on {gpus} GPUs")

    colours = {kind: MEMORY_COLOURS[kind] for kind in plans[0].memory}
    held = np.array([list(plan.memory.values()) for plan in plans])
    _stack(memory, held / GB, list(colours.values()), "memory of a GPU (GB)", machine.memory / GB)
    _key(memory, colours)

    sent = np.array([(plan.cut_bytes, plan.averaging_bytes) for plan in plans])
    _stack(traffic, sent / GB, list(TRAFFIC_COLOURS.values()), "sent in an update (GB)")
    _key(traffic, TRAFFIC_COLOURS)

    rates = np.array([job.tokens / plan.seconds for plan in plans])
    fits = held.sum(axis=1) <= machine.memory
    never_waiting = gpus * machine.flops / (3 * job.forward_flops)
    by_fit = np.column_stack([rates * fits, rates * ~fits])
    _stack(speed, by_fit / 1000, [GREY, PALE], "thousand tokens a second", never_waiting / 1000)
    if fits.any():  # neighbouring bars can differ by less than a pixel
        fastest = options[by_fit[:, 0].argmax()]
        _key(speed, {f"fastest that fits: {fastest}": INK})

    memory.set(ylim=(len(options) - 0.5, -0.5), yticks=[])
    for row, layout in enumerate(options):  # text draws much faster than ticks
        memory.text(-0.03, row, str(layout), ha="right", va="center", transform=memory.get_yaxis_transform())
    memory.set_ylabel("stages \N{MULTIPLICATION SIGN} replicas")
    memory.yaxis.set_label_coords(-0.34, 0.5)
    return figure


def _stack(axes: Axes, parts: np.ndarray, colours: Sequence[str], label: str, limit: float = 0) -> None:
    """A stacked bar for each row of `parts`, and a dashed line at `limit`."""
    ends = parts.cumsum(axis=1)
    boxes = [
        [(end - size, row - 0.35), (end, row - 0.35), (end, row + 0.35), (end - size, row + 0.35)]
        for row in range(len(parts))
        for size, end in zip(parts[row], ends[row], strict=True)
    ]
    axes.add_collection(PolyCollection(boxes, facecolors=colours), autolim=False)
    if limit:
        axes.axvline(limit, color=INK, linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.05 * max(ends.max(), limit) or 1), xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_label_coords(0.5, -0.17)


def _key(axes: Axes, colours: dict[str, str]) -> None:
    """Names in their colours, two to a line. A legend would cost a quarter of the time to redraw."""
    for place, (name, colour) in enumerate(colours.items()):
        line, column = divmod(place, 2)
        x, y = 0.62 * column, 1.14 - 0.1 * line
        axes.text(x, y, name, color=colour, fontsize=9, weight="bold", transform=axes.transAxes)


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
