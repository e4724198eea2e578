"""The figure and the widget for the chapter on partitions."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from matplotlib.figure import Figure
from torch import Tensor, nn

from mini_lib.chapters.common.plotting import ROOM_FOR_TOTALS, plot_bars
from mini_lib.chapters.partitions.experiments import Cost, layers_of_stages, measure_layers, stage_costs
from mini_lib.course.device import Device, pick_device
from mini_lib.viz.controls import choice, slider
from mini_lib.viz.widget import Widget

KIB = 1024


def plot_stages(layers: Sequence[Cost], stages: Sequence[int]) -> Figure:
    """Plot each stage's time, weights and output, where `stages` gives the number of layers in each."""
    costs = stage_costs(layers, stages)
    names = [
        f"stage {stage}: "
        + (f"layer {own.start}" if stages[stage] == 1 else f"layers {own.start} to {own.stop - 1}")
        for stage, own in enumerate(layers_of_stages(stages))
    ]
    seconds = [cost.seconds for cost in costs]
    figure = plot_bars(
        f"The slowest stage allows at most {sum(seconds) / max(seconds):.1f} times the speed of one device",
        names,
        {
            "forward and backward time (ms)": [{"computing": 1000 * time} for time in seconds],
            "weights (KiB)": [{"parameters": cost.weight_bytes / KIB} for cost in costs],
            "sent to the next stage (KiB)": [{"activations": cost.output_bytes / KIB} for cost in costs],
        },
    )
    # The scale is that of the widest output of any layer, so that a small message looks small.
    figure.axes[-1].set_xlim(0, ROOM_FOR_TOTALS * max(layer.output_bytes for layer in layers) / KIB)
    for axes in figure.axes:
        axes.set_xticks([])  # each bar has its number, and ticks would slow the widget down
    figure.numbers = lambda: [
        {"stage": name, **cost._asdict()} for name, cost in zip(names, costs, strict=True)
    ]
    return figure


def cuts_widget(models: Mapping[str, tuple[nn.Sequential, Tensor]], device: Device = None) -> Widget:
    """Make a widget that splits a model into stages. `models` gives each name a model and one micro-batch.

    The layers are measured once, here, so that moving a slider only has to add up their costs.
    """
    profiles = {name: measure_layers(*model_and_inputs) for name, model_and_inputs in models.items()}
    last = max(map(len, profiles.values())) - 1

    def draw(model: str, **cuts: int) -> Figure:
        layers = profiles[model]
        edges = sorted({0, len(layers), *(cut for cut in cuts.values() if cut < len(layers))})
        return plot_stages(layers, [end - start for start, end in pairwise(edges)])

    return Widget(
        draw,
        pick_device(device),
        model=choice("Model", list(profiles)),
        first=slider("Cut before layer (0: no cut)", last // 2, 0, last),
        second=slider("Second cut before layer", 0, 0, last),
        third=slider("Third cut before layer", 0, 0, last),
    )
