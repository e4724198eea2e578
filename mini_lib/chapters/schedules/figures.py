"""The figure and the widgets of the chapter on schedules. All that they show is simulated."""

from typing import Any

from matplotlib.figure import Figure

from mini_lib.course.schedules import TITLES, simulate_workers
from mini_lib.schedule import DeadlockError, Kind, make_schedule, simulate
from mini_lib.viz.controls import choice, slider, text
from mini_lib.viz.explorer import explore
from mini_lib.viz.schedules import plot_schedules
from mini_lib.viz.style import INDIGO
from mini_lib.viz.widget import Widget

MAX_TYPED_LINES, MAX_TYPED_CHARACTERS = 16, 10_000


def no_flush_figure() -> Figure:
    """Draw eight batches with no flush, and link one forward pass of stage 0 to its backward pass."""
    timeline = simulate_workers("async", workers=4, microbatches=1, batches=8)
    forward, backward = (
        event for event in timeline.events if (event.stage, event.batch) == (0, 4) and event.kind != Kind.STEP
    )
    figure = plot_schedules({"No flush": timeline})
    axes, words = figure.axes[0], f"{backward.delay} updates between F4 and B4"
    axes.plot([forward.end, backward.start], [-0.75, -0.75], "|-", color=INDIGO, linewidth=2, clip_on=False)
    axes.text(backward.start + 0.4, -0.8, words, color=INDIGO, va="center")
    axes.set_title(
        "With no flush, the weights change while a batch is in flight", loc="left", size=11, pad=17
    )
    return figure


def draw_schedule(name: str, **settings: Any) -> Figure:
    """Draw one built-in schedule. The settings are those of `simulate_workers`."""
    return plot_schedules({TITLES[name]: simulate_workers(name, **settings)})


def draw_typed(typed: str) -> Figure:
    """Draw a schedule that the reader has typed, or its deadlock. For other mistakes, raise a `ValueError`."""
    lines = [line for line in typed.splitlines() if line.strip()]
    if len(lines) > MAX_TYPED_LINES or len(typed) > MAX_TYPED_CHARACTERS:
        raise ValueError(
            f"The widget reads at most {MAX_TYPED_LINES} lines and {MAX_TYPED_CHARACTERS:,} characters."
        )
    try:
        figure, heading = (
            plot_schedules({"Your schedule": simulate(make_schedule(lines))}),
            "The schedule was:",
        )
    except DeadlockError as error:
        figure, heading = explore(error).figure, f"{error} The schedule was:"
    # Notes are saved with the notebook and the text box is not. The caption shortens a long schedule.
    vars(figure)["notes"] = [heading, *lines]
    return figure


def schedule_widget() -> Widget:
    """Make a widget that draws any built-in schedule."""
    return Widget(
        draw_schedule,
        name=choice("Schedule", {title: name for name, title in TITLES.items()}, "1f1b"),
        workers=slider("Workers", 4, 1, 16),
        microbatches=slider("Micro-batches in a batch", 8, 1, 16),
        batches=slider("Batches", 1, 1, 8),
        transfer=slider("Time to send a message", 0.0, 0.0, 2.0, 0.25),
        slowdown=slider("Middle worker's slowdown", 1.0, 1.0, 3.0, 0.25),
    )


def typed_widget(schedule: str) -> Widget:
    """Make a widget that draws the schedule in its text box, which starts with `schedule`."""
    return Widget(
        draw_typed, typed=text("Your schedule, with a line for each worker", schedule.strip(), rows=5)
    )
