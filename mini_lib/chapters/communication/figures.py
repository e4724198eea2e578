"""The widget of the chapter on communication."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import plot_timelines
from mini_lib.chapters.communication.experiments import LAYERS, WORKERS, median_run, timed_steps
from mini_lib.course.device import Device, pick_device, sized
from mini_lib.schedule import Costs, Event, Timeline, make_schedule, simulate
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.widget import Drawing, RunWidget

WIDTHS, WIDTHS_ON_GPU = [16, 64, 128, 256, 384, 512], [16, 128, 256, 512, 1024, 2048]
SCHEDULES = {"Sequential": "sequential", "GPipe": "gpipe", "1F1B": "1f1b"}
TITLES = (
    "Measured in one process, where the stages take turns",
    "Simulated for two processes, with free messages",
    "Measured on two processes, where each arrow is a message",
)


def plot_comparison(*timelines: Timeline) -> Figure:
    """Draw the timelines that `TITLES` names, as far as they are known yet, on one scale."""
    panels = {}
    for title, timeline in zip_longest(TITLES, timelines):
        result = f"{1000 * timeline.duration:.0f} ms, bubble {timeline.bubble:.0%}" if timeline else "not yet"
        panels[f"{title}: {result}"] = timeline.events if timeline else []
    figure = plot_timelines(panels, panel_height=1.3, scale=1000, unit="ms")
    if len(timelines) == len(TITLES):
        _draw_messages(figure.axes[-1], timelines[-1].events)
    return figure


def _draw_messages(axes: Axes, events: Sequence[Event]) -> None:
    """Draw an arrow from the end of each action that sends a message to the start of the one that uses it."""
    starts = {(event.kind, event.microbatch, event.stage): 1000 * event.start for event in events}
    for sender in events:
        if sender.bytes:
            start = starts[sender.kind, sender.microbatch, 1 - sender.stage]
            height = 0.8 if sender.stage else 0.2
            tail, head = (1000 * sender.end, height), (start, 1 - height)
            axes.annotate("", head, tail, arrowprops={"arrowstyle": "-|>"})


def run_comparison(
    backend: str, schedule: str, microbatches: int, width: int, first_layers: int, device: torch.device
) -> Iterator[Drawing | None]:
    """Time a step in this process and then on two others, and yield a drawing after each measurement."""
    yield plot_comparison
    runs: dict[str, list[Timeline]] = {"local": [], backend: []}
    for name in runs:
        with closing(timed_steps(name, schedule, microbatches, width, first_layers, device)) as steps:
            for timeline in steps:
                if timeline is None:  # the processes are still starting
                    yield None
                    continue
                runs[name].append(timeline)
                in_one, *on_two = map(median_run, filter(None, runs.values()))
                costs = Costs.measured(in_one.events)
                simulated = simulate(make_schedule(schedule, WORKERS, microbatches), costs=costs)
                yield partial(plot_comparison, in_one, simulated, *on_two)


def processes_widget(device: Device = None) -> RunWidget:
    """Make a widget that compares a pipeline on two real processes with its simulation."""
    device = pick_device(device)
    widths = sized(WIDTHS, gpu=WIDTHS_ON_GPU, device=device)
    widget = RunWidget(
        partial(run_comparison, device=device),
        device,
        backend=choice("Backend", ["shm", "gloo"]),
        schedule=choice("Schedule", SCHEDULES, "1f1b"),
        microbatches=slider("Micro-batches in a batch", 4, 1, 8),
        width=option_slider("Width of the layers", widths, sized(widths[-2], rehearsal=widths[0])),
        first_layers=slider(f"Layers in stage 0, of {LAYERS}", LAYERS // 2, 1, LAYERS - 1),
    )
    widget.remembers = False  # a timing is worth taking again
    return widget
