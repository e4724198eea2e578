"""The figures of the tour."""

import math

from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import plot_timelines, step_figure
from mini_lib.chapters.common.running_table import BUDGET
from mini_lib.course.data import CLASSES, Examples
from mini_lib.course.schedules import simulate_workers
from mini_lib.memory import MemoryLog
from mini_lib.viz.style import GREY, new_figure


def budget_figure(log: MemoryLog) -> Figure:
    """Plot the memory of one training step against the running example's budget."""
    return step_figure(log, f"One step needs {log.peak / BUDGET:.1f} times the budget")


def classes_figure(examples: Examples) -> Figure:
    """Show the first image of each class. The images are square, and may have been flattened."""
    figure, panels = new_figure(1, len(CLASSES), size=(9, 1.2))
    for label, axes in enumerate(panels):
        image = examples.inputs[examples.targets == label][0].numpy(force=True)
        axes.imshow(image.reshape(math.isqrt(image.size), -1), cmap="gray_r")
        axes.set_title(CLASSES[label], size=10)
        axes.set_axis_off()
    return figure


def bubble_figure() -> Figure:
    """Simulate the same work with and without a wait after each batch, and mark the idle time."""
    timelines = {}
    for name, title in [
        ("1f1b", "Synchronous: the stages wait after every batch"),
        ("async", "Asynchronous: they do not"),
    ]:
        timeline = simulate_workers(name, workers=4, microbatches=4, batches=3)
        timelines[f"{title}, and are idle for {timeline.bubble:.0%} of the time"] = timeline.events
    figure = plot_timelines(timelines, panel_height=1.7, label=None)
    # The last stage's two waits between batches are centred on these times.
    for middle in (19.5, 40.5):
        figure.axes[0].text(middle, 3, "bubble", color=GREY, ha="center", va="center")
    for axes in figure.axes:
        axes.set_ylabel("stage")
    return figure
