"""The chapter's widget, which works out ZeRO's formulas for a large model. It measures nothing."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import GB, ROOM_FOR_TOTALS, mark_limit, plot_bars
from mini_lib.viz.controls import option_slider
from mini_lib.viz.widget import Widget

METHODS = ["no sharding", "ZeRO-1", "ZeRO-2", "ZeRO-3"]
GPU_MEMORY = 80  # GB
FLOPS_PER_SECOND = 150e12
TOKENS = 4096  # in a micro-batch


def zero_figure(billions: float, replicas: int, microbatches: int, bandwidth: float) -> Figure:
    """Plot each method's model state and time per update, in mixed precision. `bandwidth` is in GB/s."""
    parameters = billions * 1e9
    computing = 6 * parameters * TOKENS * microbatches / FLOPS_PER_SECOND
    one_collective = 2 * parameters * (replicas - 1) / replicas / (bandwidth * GB)
    memory, time = [], []
    for stage, collectives in enumerate([2, 2, microbatches + 1, 3 * microbatches]):
        memory.append(
            {
                "parameters": 2 * billions / (replicas if stage >= 3 else 1),
                "gradients": 2 * billions / (replicas if stage >= 2 else 1),
                "optimizer state": 12 * billions / (replicas if stage >= 1 else 1),
            }
        )
        time.append({"computing": computing, "communicating": collectives * one_collective})

    # No stage communicates less than the one before, so the first that fits is the fastest.
    fitting = [method for method, bar in zip(METHODS, memory, strict=True) if sum(bar.values()) <= GPU_MEMORY]
    verdict = f"the fastest choice that fits is {fitting[0]}" if fitting else "nothing fits"
    panels = {"Model state on each GPU (GB)": memory, "Time of one update (s)": time}
    figure = plot_bars(f"Calculated: {verdict}", METHODS, panels)
    mark_limit(figure.axes[0], GPU_MEMORY, f"limit: {GPU_MEMORY} GB")
    figure.axes[0].set_xlim(0, ROOM_FOR_TOTALS * max(GPU_MEMORY, sum(memory[0].values())))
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
