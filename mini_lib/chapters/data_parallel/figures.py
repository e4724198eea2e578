"""The chapter's widget, which works out ZeRO's formulas for a large model. It measures nothing."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import mark_limit, plot_bars
from mini_lib.viz.controls import option_slider
from mini_lib.viz.widget import Widget

METHODS = ["no sharding", "ZeRO-1", "ZeRO-2", "ZeRO-3"]
GPU_MEMORY = 80  # GB
FLOPS_PER_SECOND = 150e12
TOKENS = 4096  # in a micro-batch


def zero_figure(billions: float, replicas: int, microbatches: int, bandwidth: float) -> Figure:
    """Plot each method's model state and time per update, in mixed precision. `bandwidth` is in GB/s."""
    computing = 6e9 * billions * TOKENS * microbatches / FLOPS_PER_SECOND
    one_collective = 2 * billions * (replicas - 1) / replicas / bandwidth
    memory, time = [], []
    sizes = {"parameters": 2 * billions, "gradients": 2 * billions, "optimizer state": 12 * billions}
    # Each stage of ZeRO shards one more kind of tensor.
    for sharded, collectives in [
        (None, 2),
        ("optimizer state", 2),
        ("gradients", microbatches + 1),
        ("parameters", 3 * microbatches),
    ]:
        if sharded:
            sizes[sharded] /= replicas
        memory.append(dict(sizes))
        time.append({"computing": computing, "communicating": collectives * one_collective})

    # No stage communicates less than the one before, so the first that fits is the fastest.
    fitting = [method for method, bar in zip(METHODS, memory, strict=True) if sum(bar.values()) <= GPU_MEMORY]
    verdict = f"the fastest choice that fits is {fitting[0]}" if fitting else "nothing fits"
    panels = {"Model state on each GPU (GB)": memory, "Time of one update (s)": time}
    figure = plot_bars(f"Calculated: {verdict}", METHODS, panels)
    mark_limit(figure.axes[0], GPU_MEMORY, f"limit: {GPU_MEMORY} GB")
    figure.axes[0].set_xlim(0, 1.35 * max(GPU_MEMORY, 16 * billions))
    return figure


def zero_widget() -> Widget:
    """Make a widget that compares plain data parallelism with ZeRO's three stages."""
    return Widget(
        zero_figure,
        billions=option_slider("Parameters (billions)", [1, 3, 7.5, 13, 30, 70, 175], 7.5),
        replicas=option_slider("Replicas", [2, 4, 8, 16, 64, 256, 1024], 64),
        microbatches=option_slider("Micro-batches per replica", [1, 2, 4, 8, 16], 4),
        bandwidth=option_slider("Bandwidth (GB/s)", [1, 3, 10, 25, 100, 300], 25),
    )
