"""Figures, and parts of figures, that several chapters draw."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mini_lib.chapters.common.running_table import BUDGET, MIB
from mini_lib.memory import MemoryLog
from mini_lib.schedule import Event
from mini_lib.viz.bars import draw_stacks, number
from mini_lib.viz.recomputation import plot_memory
from mini_lib.viz.series import plain
from mini_lib.viz.style import AXIS_COLOURS, GREY, INK, MEMORY_COLOURS, SKY, CourseFigure, new_figure
from mini_lib.viz.timeline import Label, action_legend, draw_timeline

GB = 1e9
ROOM_FOR_TOTALS = 1.3  # the length of an axis over that of its longest bar
HALO = {"color": "white", "pad": 2}  # keeps a number readable where a line passes behind it
PART_COLOURS = MEMORY_COLOURS | {
    "tied copy": SKY,
    "computing": GREY,
    "communicating": AXIS_COLOURS["replicas"],
    "all-reduces": AXIS_COLOURS["tensor"],
}

Bar = Mapping[str, float]  # the length of each of its parts, which are named as in `PART_COLOURS`


def add_legend(figure: Figure, handles: Iterable[Artist]) -> None:
    """Put one legend under all the panels of a figure."""
    figure.legend(
        handles=list(handles), loc="outside lower center", ncols=6, columnspacing=1.5, frameon=False
    )


def mark_limit(axes: Axes, x: float, words: str) -> None:
    """Draw a dashed vertical line at `x`, with `words` above it."""
    axes.axvline(x, color=INK, linestyle="--", linewidth=1)
    axes.text(x, 1.02, words, ha="center", va="bottom", transform=axes.get_xaxis_transform())


def draw_bars(axes: Axes, names: Sequence[str], bars: Sequence[Bar], label: str) -> None:
    """Draw a stacked horizontal bar for each name, from the top down, with its total beside it."""
    totals = draw_stacks(axes, dict(enumerate(bars)), PART_COLOURS, label)
    for row, total in totals.items():
        axes.annotate(number(total), (total, row), (4, 0), textcoords="offset points", va="center", bbox=HALO)
    longest = max(totals.values()) or 1
    axes.set(xlabel=label, xlim=(0, ROOM_FOR_TOTALS * longest), ylim=(len(bars) - 0.5, -0.5))
    axes.set_yticks(range(len(bars)), names)
    axes.locator_params("x", nbins=5)
    axes.grid(False)
    axes.spines.left.set_visible(False)  # it would hide the shortest bars
    axes.tick_params(left=False)


def parts_legend(figure: Figure, bars: Sequence[Bar]) -> None:
    """Add a legend of the parts that can be seen in any of the bars."""
    parts = {part: Patch(color=PART_COLOURS[part], label=part) for bar in bars for part in bar if bar[part]}
    add_legend(figure, parts.values())


def plot_bars(title: str, names: Sequence[str], panels: Mapping[str, Sequence[Bar]]) -> CourseFigure:
    """Plot panels of stacked bars side by side. `panels` gives each panel's label, and its bar for each name."""
    all_bars = [bar for bars in panels.values() for bar in bars]
    stacked = any(len(bar) > 1 for bar in all_bars)  # otherwise the panels' labels leave nothing for a legend
    left, bottom, top = 0.3 + 0.075 * max(map(len, names)), 0.9 if stacked else 0.55, 0.6
    # The height is the same for up to four bars, so that a widget does not jump as a slider moves.
    height = bottom + 0.3 * max(len(names), 4) + top
    figure, _ = new_figure(
        1, len(panels), size=(9, height), margins=(left, 0.25, bottom, top), spacing=(0.15, 0), sharey=True
    )
    for axes, (label, bars) in zip(figure.axes, panels.items(), strict=True):
        draw_bars(axes, names, bars, label)
    if stacked:
        parts_legend(figure, all_bars)
    figure.suptitle(title)
    figure.numbers = lambda: [
        {"panel": panel, "bar": plain(name), "series": part, label: length}
        for panel, (label, bars) in enumerate(panels.items())
        for name, bar in zip(names, bars, strict=True)
        for part, length in bar.items()
    ]
    return figure


def plot_timelines(
    timelines: Mapping[str, Sequence[Event]],
    panel_height: float,
    label: Label = "microbatch",
    scale: float = 1,
    unit: str = "forward passes, simulated",
) -> Figure:
    """Draw each titled list of events in a panel of its own, on one scale. `draw_timeline` explains the options."""
    figure, _ = new_figure(
        len(timelines), size=(9, 1 + panel_height * len(timelines)), margins=(0.6, 0.2, 0.9, 0.35)
    )
    everything = [event for events in timelines.values() for event in events]
    end = 1.005 * scale * max((event.end for event in everything), default=0.1)
    for axes, (title, events) in zip(figure.axes, timelines.items(), strict=True):
        draw_timeline(axes, events, label=label, scale=scale, unit=unit)
        axes.set_title(title, loc="left", size=11)
        axes.set_xlim(0, end)
        axes.label_outer()
    add_legend(figure, action_legend(everything))
    return figure


def step_figure(log: MemoryLog | None, title: str = "One training step of the running example") -> Figure:
    """Plot the memory of one step of the running example over time, against its budget."""
    figure = plot_memory({title: log})
    (axes,) = figure.axes
    budget = BUDGET / MIB
    axes.axhline(budget, color=INK, linestyle="--")
    axes.text(1.005, budget, "budget", va="center", transform=axes.get_yaxis_transform())
    axes.set_ylim(top=max(axes.get_ylim()[1], 1.1 * budget))
    figure.subplots_adjust(right=0.91)
    return figure
