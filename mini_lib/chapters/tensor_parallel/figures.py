"""The chapter's widget, which works out the time of a tensor-parallel block. It measures nothing."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import GB, plot_bars
from mini_lib.viz.controls import option_slider
from mini_lib.viz.widget import Widget

GROUP_SIZES = [1, 2, 4, 8, 16, 32]
NODE = 8  # GPUs
FLOPS_PER_SECOND = 150e12
TOKENS = 2048  # in a micro-batch


def group_figure(width: int, inside: float, between: float) -> Figure:
    """Plot a block's time for each size of group. The bandwidths inside and between nodes are in GB/s."""
    message = 2 * TOKENS * width  # bytes
    bars = {}
    for ranks in GROUP_SIZES:
        name, bandwidth = f"T = {ranks}", inside
        if ranks > NODE:
            name, bandwidth = f"{name}, on {ranks // NODE} nodes", min(inside, between)
        bars[name] = {
            "computing": 1000 * 72 * width**2 * TOKENS / ranks / FLOPS_PER_SECOND,
            "all-reduces": 1000 * 8 * (ranks - 1) / ranks * message / (bandwidth * GB),
        }
    fastest = min(bars, key=lambda name: sum(bars[name].values()))
    panels = {"Forward and backward pass of one block (ms)": list(bars.values())}
    return plot_bars(f"Calculated: the block is fastest with {fastest}", list(bars), panels)


def group_widget() -> Widget:
    """Make a widget that shows how large a tensor group is worth making."""
    return Widget(
        group_figure,
        width=option_slider("Width", [1024, 2048, 4096, 8192, 16384], 8192),
        inside=option_slider("Inside a node (GB/s)", [10, 25, 100, 300, 900], 300),
        between=option_slider("Between nodes (GB/s)", [3, 10, 25, 100, 300], 25),
    )
