"""The figures and the widget of the chapter on memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import step_figure
from mini_lib.chapters.common.running_example import BLOCKS, make_workload
from mini_lib.chapters.common.running_table import MIB
from mini_lib.course.data import Examples
from mini_lib.course.device import Device, pick_device
from mini_lib.course.recomputation import Plan, watch_memory
from mini_lib.viz.controls import option_slider, slider
from mini_lib.viz.recomputation import idle_optimizer, step_controls
from mini_lib.viz.style import INDIGO, WINE, new_figure
from mini_lib.viz.widget import Drawing, RunWidget

Costs = Mapping[int, tuple[int, int]]  # the peak of activations in bytes, and the FLOPs


def tradeoff_figure(by_blocks: Costs, by_segment: Costs) -> Figure:
    """Plot the extra FLOPs against the peak of activations, by blocks recomputed and by the length of a segment."""
    figure, axes = new_figure(size=(9, 3.6))
    _, plain_flops = by_blocks[0]
    # Each family's labels lie on the side of its line that faces away from the other family.
    for costs, label, name, colour, offset in [
        (by_blocks, "some blocks, each alone", "{} blocks", INDIGO, (-24, -14)),
        (by_segment, "all blocks, in segments of k", "k = {}", WINE, (0, 8)),
    ]:
        points = [(peak / MIB, 100 * (flops / plain_flops - 1)) for peak, flops in costs.values()]
        axes.plot(*np.transpose(points), "o-", color=colour, label=label)
        for key, point in zip(costs, points, strict=True):
            axes.annotate(
                name.format(key), point, offset, textcoords="offset points", ha="center", color=colour
            )
    axes.margins(y=0.15)
    axes.set(xlabel="peak of activations (MiB)", ylabel="extra FLOPs (%)", xlim=(0, None))
    axes.legend(frameon=False)
    figure.suptitle("Recomputing more blocks trades FLOPs for memory, and longer segments cost more of both")
    return figure


def memory_widget(device: Device = None) -> RunWidget:
    """Make a widget that plots a step of the running example, with micro-batches and recomputation."""
    device = pick_device(device)

    def run(
        microbatches: int, blocks: int, segment: int, optimizer: str, offload: bool = False
    ) -> Iterator[Drawing]:
        yield partial(step_figure, None)
        whole = Plan(blocks, segment, offload).apply(make_workload(device))
        inputs, targets = whole.batch
        parts = zip(inputs.chunk(microbatches), targets.chunk(microbatches), strict=True)
        works = [replace(whole, batch=Examples(*part)) for part in parts]
        for log in watch_memory(works, idle_optimizer(optimizer, whole.model, foreach=False)):
            yield partial(step_figure, log)

    return RunWidget(
        run,
        device,
        microbatches=option_slider("Micro-batches", [1, 2, 4, 8, 16], 1),
        blocks=slider("Blocks recomputed", BLOCKS, 0, BLOCKS),
        segment=option_slider("Blocks in a segment", [1, 2, 4, 8], 2),
        **step_controls(device),
    )
