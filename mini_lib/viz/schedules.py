"""Plot simulated schedules, each beside the activations that its workers hold."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mini_lib.course.schedules import activations_held, longest_delay
from mini_lib.schedule import Event, Kind, Timeline
from mini_lib.viz.bars import draw_stacks
from mini_lib.viz.series import rows_of
from mini_lib.viz.style import ACTION_COLOURS, INDIGO, MEMORY_COLOURS, literal, new_figure
from mini_lib.viz.timeline import action_legend, draw_timeline, event_columns

MOST_BOXES, ENLARGED_BOXES = 300, 48  # across a panel


def plot_schedules(timelines: Mapping[str, Timeline]) -> Figure:
    """Timelines under their names, on one scale, each beside the activations that its workers hold.

    If a lone timeline's boxes are too thin to tell apart, a stretch of it is enlarged underneath.
    """
    if not timelines:
        raise ValueError('timelines is empty. Pass at least one, as in {"GPipe": simulate(schedule)}.')
    longest = max(timeline.duration for timeline in timelines.values())
    held = {name: activations_held(timeline) for name, timeline in timelines.items()}
    events = [event for timeline in timelines.values() for event in timeline.events]
    passes = (event.end - event.start for event in events if event.kind == Kind.FORWARD)
    shortest = min(filter(None, passes), default=longest)
    enlarged = len(timelines) == 1 and longest > MOST_BOXES * shortest

    rows = len(timelines) + enlarged
    panel = min(0.2 + 0.28 * max(map(len, held.values())), 3.2)  # in inches
    gap, top, bottom = 0.82 if enlarged else 0.62, 0.65, 0.55
    figure, axes = new_figure(
        rows,
        2,
        size=(9, rows * (panel + gap) - gap + top + bottom),
        margins=(0.6, 0.1, bottom, top),
        spacing=(0.04, gap / panel),
        grid=False,
        squeeze=False,
        width_ratios=[7, 1],
    )
    for (left, right), (name, timeline) in zip(axes, timelines.items(), strict=False):
        draw_timeline(left, timeline.events)
        left.set(xlim=(0, longest * 1.005), xlabel="")
        left.set_title(f"{literal(name)}: {_summary(timeline)}", loc="left", fontsize=11)
        _draw_held(right, held[name], max(map(max, held.values())))
    left.set_xlabel("time (simulated)")
    axes[0, 1].set_xlabel("activations held\n(micro-batches)", fontsize=9)  # Pin finds the axis by its label
    axes[0, 1].xaxis.set_label_position("top")  # underneath, the timeline's last tick would run into it
    if enlarged:
        _draw_enlarged(left, axes[-1, 0], events, ENLARGED_BOXES * shortest)
        axes[-1, 1].remove()
    handles = action_legend(events)
    if any(event.stage != event.worker for event in events):
        handles.append(Patch(color=ACTION_COLOURS["forward"], alpha=0.5, label="paler: a later stage"))
    figure.legend(handles=handles, loc="upper center", ncols=5, frameon=False, borderaxespad=0.1)
    figure.numbers = lambda: [
        {"schedule": name, **row}
        for name, timeline in timelines.items()
        for row in rows_of(event_columns(timeline.events, scale=1.0, unit="simulated"))
    ]
    return figure


def _summary(timeline: Timeline) -> str:
    delay = longest_delay(timeline)
    summary = f"time {timeline.duration:g}, bubble {timeline.bubble:.0%}"
    return f"{summary}, delay up to {delay}" if delay else summary


def _draw_enlarged(whole: Axes, axes: Axes, events: list[Event], width: float) -> None:
    """Enlarge the stretch in which the first gradient comes back, since schedules differ most there."""
    back = min(event.start for event in events if event.kind == Kind.BACKWARD and event.stage == 0)
    start = max(0, back - width / 2)
    end = start + width
    # The updates give a row to a worker that is idle all this while.
    draw_timeline(
        axes,
        [event for event in events if event.kind == Kind.STEP or (start < event.end and event.start < end)],
    )
    axes.set(xlim=(start, end), xlabel=f"time from {start:g} to {end:g} (simulated)")
    axes.set_title("The framed stretch, enlarged", loc="left", fontsize=11)
    whole.axvspan(start, end, fill=False, edgecolor=INDIGO, linewidth=1.5, zorder=4)


def _draw_held(axes: Axes, held: list[float], most: float) -> None:
    """Draw a bar for the activations that each worker holds."""
    bars = {}
    for worker, count in enumerate(held):
        bars[worker] = {"activations": count}
        axes.text(count + 0.05 * most, worker, f"{count:g}", va="center_baseline", fontsize=9)
    draw_stacks(axes, bars, MEMORY_COLOURS, "micro-batches")
    axes.set(xlim=(0, 1.45 * most), ylim=(len(held) - 0.5, -0.5), xticks=[], yticks=[])
    axes.spines["bottom"].set_visible(False)
