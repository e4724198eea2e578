"""The figure that a `Trace` draws of itself. It needs no ipywidgets."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mini_lib.course.device import device_name
from mini_lib.memory import KINDS
from mini_lib.pipeline import Trace
from mini_lib.viz.style import GREY, INK, MEMORY_COLOURS, VERMILION, new_figure
from mini_lib.viz.timeline import action_legend, draw_timeline

MIB = 2**20
MOST_BOXES = 120  # of the timeline, unless one batch has more
MOST_POINTS = 1000  # of a memory curve
MOST_NAMED_STAGES = 4
FAR = 1e30  # a log axis overflows well before a float does


@matplotlib.rc_context(
    {"axes.titlelocation": "left", "axes.titlesize": 11, "legend.fontsize": 8, "legend.frameon": False}
)
def plot_trace(trace: Trace) -> Figure:
    """The loss and the gaps, the timeline of the last batches, and memory if it was metered."""
    workers = len({(event.replica, event.worker) for event in trace.events})
    heights = [2.4, 1.2 + 0.2 * min(workers, 16)]
    if trace.memory:
        heights.append(2.4)
    figure, panels = new_figure(len(heights), 2, size=(9, sum(heights)), height_ratios=heights)
    loss, gap, timeline, spare, *memory = panels.flat
    spare.remove()
    timeline.set_subplotspec(timeline.get_gridspec()[1, :])
    _draw_losses(loss, trace.losses)
    _draw_gaps(gap, trace)
    _draw_last_batches(timeline, trace)
    if trace.memory:
        _draw_memory(trace, *memory)
    figure.device = device_names(trace)
    return figure


def device_names(trace: Trace) -> str:
    """The kinds of device that the stages ran on, as in "Tesla T4 and CPU"."""
    return " and ".join(dict.fromkeys(map(device_name, trace.devices)))


def meter_times(trace: Trace, stage: int) -> np.ndarray:
    """The times of a stage's memory log, on the trace's clock. The meter's starts with the stage's first action."""
    starts = (event.start for event in trace.events if event.stage == stage and event.replica == 0)
    began = next(starts, 0.0)
    times = np.array(trace.memory[stage].times)
    return began + (times - times[0])


def _draw_losses(axes: Axes, losses: Sequence[float]) -> None:
    axes.set(title="Loss", ylabel="training loss")
    _draw_by_batch(axes, dict(enumerate(losses)), color=INK)
    _fit_by_batch(axes)
    lost = np.flatnonzero(~np.isfinite(losses))
    if len(lost):
        axes.axvline(lost[0], color=VERMILION, linestyle="--")
        axes.set_title(f"Loss: diverged at batch {lost[0]}", color=VERMILION)
    if not losses:
        _say(axes, "Nothing has been trained.")


def _draw_gaps(axes: Axes, trace: Trace) -> None:
    """Plot each stale stage's mean gap in each batch, over its micro-batches and replicas."""
    axes.set(title="Gap", ylabel="weights' move (RMS)")
    gaps: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))  # by stage and batch
    for event in trace.events:
        if event.gap is not None:
            gaps[event.stage][event.batch].append(event.gap)
    stale = {event.stage for event in trace.events if event.delay and event.gap is not None}
    for stage, style in _stage_styles(trace, stale).items():
        means = {batch: sum(sizes) / len(sizes) for batch, sizes in gaps[stage].items()}
        _draw_by_batch(axes, means, **style)
    _fit_by_batch(axes)
    if stale:
        axes.legend(frameon=True, edgecolor="none", fontsize=9)
    elif any(event.delay for event in trace.events):
        _say(axes, "Not measured: no copy of a\nforward's weights was kept.")
    else:
        _say(axes, "None: no gradient was stale.")


def _draw_by_batch(axes: Axes, values: Mapping[int, float], **style: Any) -> None:
    shown = np.ma.masked_invalid(list(values.values())).clip(-FAR, FAR)
    axes.plot(list(values), shown, marker="." if len(values) <= 30 else "", linewidth=1, **style)


def _fit_by_batch(axes: Axes) -> None:
    """Choose the axes' scales and ticks, once all their curves are drawn."""
    axes.set_xlabel("batch")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    if axes.dataLim.ymin >= 0 and axes.dataLim.ymax > 1000 * axes.dataLim.minposy:  # as when a run blows up
        axes.set_yscale("log", nonpositive="mask")
    else:
        axes.yaxis.set_major_formatter("{x:g}")  # a shared power of ten would lie on the title


def _draw_last_batches(axes: Axes, trace: Trace) -> None:
    events, batches = trace.events, len(trace.losses)
    first = max(0, batches - max(1, MOST_BOXES * batches // max(len(events), 1)))
    # By time, since under "async" older batches are still on their way then.
    since = min((event.start for event in events if event.batch >= first), default=0.0)
    shown = [event for event in events if event.start >= since]
    draw_timeline(axes, shown, scale=1000, unit="ms")
    title = f"Timeline, from batch {first} on" if first else "Timeline"
    if any(device.type == "cuda" for device in trace.devices):
        title += " (CUDA events)" if trace.cuda_events else " (launches only)"
    axes.set_title(title)
    if shown:
        handles = action_legend(shown)
        axes.legend(
            handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderpad=0, fontsize=9
        )
    else:
        _say(axes, "No action has run.")


def _draw_memory(trace: Trace, by_time: Axes, by_kind: Axes) -> None:
    """Plot each stage's memory over time, and what it held at its peak."""
    peaks = []
    for stage, style in _stage_styles(trace, trace.memory).items():
        log, times = trace.memory[stage], meter_times(trace, stage)
        starts = np.arange(0, len(times), 1 + len(times) // MOST_POINTS)
        held = np.maximum.reduceat(log.total, starts) / MIB
        by_time.step(1000 * times[starts], held, where="post", linewidth=1, **style)
        moment = np.argmax(log.total)
        peaks.append([log.by_kind[kind][moment] / MIB for kind in KINDS])
    below = np.zeros(len(peaks))
    for kind, sizes in zip(KINDS, np.transpose(peaks), strict=True):
        if sizes.any():
            by_kind.bar(sorted(trace.memory), sizes, bottom=below, color=MEMORY_COLOURS[kind], label=kind)
        below += sizes
    by_time.set(title="Memory", xlabel="time (ms)")
    by_kind.set(title="Each stage at its peak", xlabel="stage")
    by_kind.locator_params("x", nbins=8, integer=True, min_n_ticks=1)
    for axes in (by_time, by_kind):
        axes.set(ylabel="memory (MiB)", ylim=(0, 1.5 * below.max() or 1))
        axes.legend(loc="upper center", ncols=2, borderpad=0, labelspacing=0.2)


def _stage_styles(trace: Trace, stages: Collection[int]) -> dict[int, dict[str, Any]]:
    """Each stage's colour, from dark to light, and its label. Of many stages, only the first and the last get one."""
    styles, last = {}, max((event.stage for event in trace.events), default=0)
    for stage in sorted(stages):
        is_named = len(stages) <= MOST_NAMED_STAGES or stage in (min(stages), max(stages))
        colour = matplotlib.colormaps["viridis"](0.85 * stage / (last or 1))
        styles[stage] = {"color": colour, "label": f"stage {stage}" if is_named else None}
    return styles


def _say(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, color=GREY, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
