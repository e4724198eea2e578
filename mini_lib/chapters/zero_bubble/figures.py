"""The widget of the chapter on schedules without a bubble."""

from collections.abc import Iterator
from difflib import SequenceMatcher

import numpy as np
from matplotlib.figure import Figure

from mini_lib.chapters.common.conditions import Conditions, best_synchronous
from mini_lib.chapters.common.plotting import add_legend, mark_limit
from mini_lib.course.schedules import TITLES, activations_held
from mini_lib.schedule import Event, Timeline, make_schedule, simulate
from mini_lib.schedule.named import stages_for
from mini_lib.schedule.search import Found
from mini_lib.viz.controls import slider
from mini_lib.viz.style import BLUE, GREY, INK, VERMILION, new_figure
from mini_lib.viz.timeline import BOX_HEIGHT, action_legend, draw_timeline
from mini_lib.viz.widget import RunWidget

# Each label has its own side of its point, so that two schedules with the same result can both be read.
LABEL_OFFSETS = {
    "1f1b": (-12, 8),
    "interleaved": (7, 6),
    "zero-bubble": (7, -2),
    "zb-v": (-12, -16),
    "v-half": (-38, 6),
    "dualpipe-v": (12, -11),
    "found": (-46, -8),
}
NAMES = TITLES | {"zero-bubble": "ZB-H1", "found": "Found"}


def search_steps(
    workers: int, microbatches: int, cap: float, transfer: float, weight_share: float, split_overhead: float
) -> Iterator[Figure]:
    """Yield a plot of the named schedules, and then one that adds the best that a search finds."""
    conditions, timelines = Conditions(transfer, split_overhead=split_overhead, weight_share=weight_share), {}
    for name in list(LABEL_OFFSETS)[:-1]:
        chunks = stages_for(name, workers=1)
        schedule = make_schedule(name, chunks * workers, microbatches)
        timelines[name] = simulate(schedule, costs=conditions.costs(workers, chunks))
    yield _plot_front(timelines, microbatches, cap)

    found = best_synchronous(workers, microbatches, cap, conditions)
    figure = _plot_front(timelines | {"found": found.timeline}, microbatches, cap)
    axes = figure.add_axes((0.08, 0.14, 0.9, 0.2), frame_on=False)
    draw_timeline(axes, found.timeline.events, unit="simulated")
    for event in moved_events(found):
        axes.barh(event.worker, event.end - event.start, BOX_HEIGHT, event.start, fill=False, edgecolor=INK)
    axes.set_title(f"Found: {found.origin}. Outlined actions were moved or added.", loc="left", size=11)
    add_legend(figure, action_legend(found.timeline.events))
    yield figure


def _plot_front(timelines: dict[str, Timeline], microbatches: int, cap: float) -> Figure:
    """Plot each schedule's lost time against its memory, with the Pareto front. Leave room for a timeline below."""
    figure, axes = new_figure(size=(9, 6.4), margins=(0.72, 0.18, 3.1, 0.6))
    points = {}
    for name, timeline in timelines.items():
        points[name] = max(activations_held(timeline)), timeline.duration - 3 * microbatches
        colour = VERMILION if name == "found" else BLUE
        axes.plot(*points[name], "o", color=colour, zorder=3)
        axes.annotate(
            NAMES[name], points[name], LABEL_OFFSETS[name], textcoords="offset points", color=colour
        )
    memories, times = np.transpose(sorted(points.values()))
    axes.step(memories, np.minimum.accumulate(times), where="post", color=GREY, label="Pareto front")
    mark_limit(axes, cap, "the cap on memory")
    axes.set(xlabel="most activations that a worker holds (micro-batches)", ylabel="time lost (simulated)")
    axes.margins(0.18)
    figure.legend(loc="upper right", frameon=False)  # inside the axes, it could cover a point
    figure.suptitle("The best schedule depends on the memory that it may use")
    figure.numbers = lambda: [
        {"schedule": NAMES[name], "activations held": held, "time lost": lost}
        for name, (held, lost) in points.items()
    ]
    return figure


def moved_events(found: Found) -> Iterator[Event]:
    """Yield the actions that the search took out of the order of the named schedule from which it started."""
    start = make_schedule(found.origin.split(",")[0], found.schedule.stages, found.schedule.microbatches)
    for worker, actions in enumerate(found.schedule.actions):
        events = [event for event in found.timeline.events if event.worker == worker]
        for change, _, _, first, last in SequenceMatcher(None, start.actions[worker], actions).get_opcodes():
            if change != "equal":
                yield from events[first:last]


def search_widget() -> RunWidget:
    """Make a widget that searches for the fastest schedule under a cap on memory."""
    return RunWidget(
        search_steps,
        workers=slider("Workers", 4, 2, 8),
        microbatches=slider("Micro-batches in a batch", 8, 1, 16),
        cap=slider("Cap on activations held", 3.5, 1.0, 16.0, 0.5),
        transfer=slider("Time to send a message", 0.0, 0.0, 1.0, 0.25),
        weight_share=slider("W's fraction of a backward", 0.5, 0.1, 0.9, 0.1),
        split_overhead=slider("What a split adds to it", 0.0, 0.0, 0.5, 0.05),
    )
