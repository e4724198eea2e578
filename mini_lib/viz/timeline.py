"""Events as a picture: a row for each worker, and a box for each action."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath, text_to_path
from matplotlib.transforms import Affine2D

from mini_lib.checks import check_choice
from mini_lib.schedule import Event, Kind
from mini_lib.viz.bars import corners_of
from mini_lib.viz.series import add_series
from mini_lib.viz.style import ACTION_COLOURS, INK, literal

BOX_HEIGHT = 0.84  # of a row
SMALLEST_LABEL, LARGEST_LABEL = 6, 9  # in points: a label takes the largest size that fits, or is left out
MOST_ROW_NUMBERS = 8
LEGEND_NAMES: dict[str, str] = {Kind.WEIGHT: "weight gradient", Kind.STEP: "update"}
SAVED_FIELDS = ("replica", "worker", "stage", "batch", "microbatch", "version", "delay")

Label = Literal["microbatch", "version"] | Callable[[Event], object] | None


def draw_timeline(
    axes: Axes,
    events: Sequence[Event],
    *,
    label: Label = "microbatch",
    scale: float = 1.0,
    unit: str | None = None,
) -> None:
    """Draw simulated or measured events, with worker 0 on top and times multiplied by `scale`.

    `label` is "microbatch", "version" (of the stage's newest weights), a function of the event, or None.
    Where a worker runs several stages, all but its first are paler. An update is a dark bar.

    >>> from mini_lib.schedule import make_schedule, simulate
    >>> from mini_lib.viz.style import new_figure
    >>> figure, axes = new_figure()
    >>> events = simulate(make_schedule("1f1b", stages=4, microbatches=8)).events
    >>> draw_timeline(axes, events, unit="forward passes")
    >>> legend = figure.legend(handles=action_legend(events), loc="outside upper center", ncols=4)
    """
    if label is not None and not callable(label):
        check_choice("label", label, ("microbatch", "version"))
        label = attrgetter(label)
    workers = sorted({(event.replica, event.worker) for event in events})
    _number_rows(axes, workers)
    axes.set_xlabel("time" if unit is None else literal(f"time ({unit})"))
    axes.grid(False)
    if not events:
        return
    row_of = {worker: row for row, worker in enumerate(workers)}
    boxes, texts, updates, by_colour = [], [], [], defaultdict(list)
    for number, event in enumerate(events):
        row, end = row_of[event.replica, event.worker], event.end * scale
        boxes.append((event.start * scale, row - BOX_HEIGHT / 2, end, row + BOX_HEIGHT / 2))
        texts.append(str(label(event)) if label and event.kind != Kind.STEP else "")
        opacity = 1 if event.stage == event.worker or event.kind == Kind.STEP else 0.5
        by_colour[ACTION_COLOURS[event.kind], opacity].append(number)
        if event.kind == Kind.STEP:  # it may take no time at all, so it gets a line as well as a box
            updates.append([(end, row - 0.5), (end, row + 0.5)])
    drawn = _Boxes(axes, corners_of(boxes), texts, by_colour)
    lines = LineCollection(updates, colors=ACTION_COLOURS["step"], linewidths=1.2)
    for collection in (drawn, drawn.labels, lines):
        axes.add_collection(collection, autolim=False)
    add_series(axes, boxes, event_columns(events, scale, unit))
    first, last = min(event.start for event in events) * scale, max(event.end for event in events) * scale
    axes.set_xlim(first, last + ((last - first) * 0.005 or 1))


def event_columns(events: Sequence[Event], scale: float, unit: str | None) -> dict[str, list[object]]:
    """The columns that Save writes, and that the pointer reads, for these events."""
    suffix = "" if unit is None else f" ({unit})"
    return {
        "action": [event.kind for event in events],
        **{name: list(map(attrgetter(name), events)) for name in SAVED_FIELDS},
        **{name + suffix: [getattr(event, name) * scale for event in events] for name in ("start", "end")},
    }


def action_legend(events: Sequence[Event]) -> list[Patch]:
    """Handles for `legend`: one for each kind of action among the events."""
    kinds = {event.kind for event in events}
    return [
        Patch(color=ACTION_COLOURS[kind], label=LEGEND_NAMES.get(kind, kind))
        for kind in Kind
        if kind in kinds
    ]


def _number_rows(axes: Axes, workers: list[tuple[int, int]]) -> None:
    """Give each (replica, worker) a row, from the top down."""
    replicated = any(replica for replica, _ in workers)
    names = [f"{replica}, {worker}" if replicated else str(worker) for replica, worker in workers]
    rows = max(len(workers), 1)
    stride = math.ceil(rows / MOST_ROW_NUMBERS)
    axes.set_yticks(range(0, len(names), stride), names[::stride])
    axes.set(ylabel="replica, worker" if replicated else "worker", ylim=(rows - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)


class _Boxes(PathCollection):
    """Boxes, and the `labels` that go in them. `by_colour` lists each colour's boxes by number.

    The boxes of a colour are one path, so thin ones have no seams between them. The labels are outlines, which draw
    far faster than a `Text` for each. What fits is decided at each drawing, since the limits may change until then.
    """

    def __init__(
        self, axes: Axes, corners: np.ndarray, texts: list[str], by_colour: Mapping[Any, list[int]]
    ) -> None:
        self._corners, self._groups = corners, by_colour.values()
        paths = [Path.make_compound_path_from_polys(corners[group]) for group in self._groups]
        super().__init__(paths, facecolors=list(by_colour), edgecolors="white")
        outlines, self._text_widths = zip(*map(_outline, texts), strict=True)
        self.labels = PathCollection(
            outlines,
            offsets=corners.mean(1),
            offset_transform=axes.transData,
            transform=Affine2D(),
            facecolors=INK,
            linewidths=0,
            zorder=3,
        )

    def draw(self, renderer: RendererBase) -> None:
        pixels = self.get_transform().transform(self._corners.reshape(-1, 2)).reshape(-1, 4, 2)
        widths, heights = np.ptp(pixels, axis=1).T / renderer.points_to_pixels(1)
        # White edges would hide thin boxes. Snapping to whole pixels is crisp, but drops boxes thinner than one.
        edges = [0.72 if np.median(widths[group]) > 2.5 else 0 for group in self._groups]
        self.set(linewidth=edges, snap=any(edges))
        sizes = np.floor(np.minimum((widths - 3) / self._text_widths, heights)).clip(max=LARGEST_LABEL)
        fits = sizes >= SMALLEST_LABEL
        self.labels.set(sizes=fits * sizes**2, visible=fits.any())
        super().draw(renderer)


@functools.lru_cache(maxsize=1024)
def _outline(text: str) -> tuple[Path, float]:
    """The text at a size of one point, centred, and its width."""
    if not text.strip():  # it has no outline, and is given a width that fits nowhere
        return Path([(0, 0)]), math.inf
    width, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(size=1), False)
    return TextPath((-width / 2, -0.365), literal(text), size=1), width
