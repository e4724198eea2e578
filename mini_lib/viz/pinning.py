"""Draw a pinned result and the latest on the same scales, and leave both figures as they were.

Each function that changes a figure tells an `ExitStack`, called `undo`, how to change it back.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, Ticker
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from mini_lib.viz.result import Result
from mini_lib.viz.series import name_of, tick_names
from mini_lib.viz.style import to_png

MOST_FAINT_LINES = 8  # in a panel; more would hide the latest


def draw_together(latest: Result, pinned: Result) -> tuple[bytes, bytes]:
    """The PNGs of both results, on shared scales. The latest one also shows the pinned curves, faintly."""
    old, new = _quantities(pinned.figure), _quantities(latest.figure)
    with ExitStack() as undo:
        for shared in set(old.values()).intersection(new.values()):
            _share_limits([axis for axis, quantity in (old | new).items() if quantity == shared], undo)
        note = []
        for source, target in zip(pinned.figure.axes, latest.figure.axes, strict=False):
            for images in zip(source.images, target.images, strict=False):
                _share_colours(*images, undo)
            if old[source.xaxis] == new[target.xaxis] and old[source.yaxis] == new[target.yaxis]:
                for line in _curves_to_copy(source, target):
                    undo.callback(_draw_faintly(line, target).remove)
                    note = ["Faint: the pinned result"]
        return to_png(latest.figure, latest.caption + note), to_png(
            pinned.figure, ["PINNED", *pinned.caption]
        )


def _quantities(figure: Figure) -> dict[Axis, object]:
    """For each axis of the figure, a key that is equal for all axes on which a position means the same."""
    every_axis = [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)]
    # In a grid only the outer panels are labelled. The inner ones have the same limits.
    labels: dict[object, object] = {
        _range(axis): axis.get_label_text() for axis in every_axis if axis.get_label_text()
    }
    quantities: dict[Axis, object] = {}
    for position, axis in enumerate(every_axis):
        # With no label to go by, only the same position in the same layout is the same quantity.
        label = axis.get_label_text() or labels.get(_range(axis), (position, len(every_axis)))
        # An axis that runs downwards lists items, such as workers. A colour bar follows its image.
        if axis.get_inverted() or axis.axes.get_label() == "<colorbar>":
            quantities[axis] = axis
        else:
            quantities[axis] = type(axis), axis.get_scale(), label, *tick_names(axis).items()
    return quantities


def _range(axis: Axis) -> object:
    return type(axis), *axis.get_view_interval()


def _share_limits(group: list[Axis], undo: ExitStack) -> None:
    """Widen each axis to the limits that cover them all."""
    limits = np.array([axis.get_view_interval() for axis in group])
    # Ticks that were chosen for a short range would crowd into a corner of a long one.
    ticks = group[np.diff(limits).argmax()].major
    for axis, (low, high) in zip(group, limits, strict=True):
        undo.callback(_set_view, axis, low, high, axis.major)
        _set_view(axis, limits.min(), limits.max(), ticks)


def _set_view(axis: Axis, low: float, high: float, ticks: Ticker) -> None:
    axis.set_view_interval(low, high, ignore=True)
    axis.major = ticks


def _share_colours(first: AxesImage, second: AxesImage, undo: ExitStack) -> None:
    """Give two heat maps the colour range that covers them both, unless only one is logarithmic."""
    limits = first.get_clim() + second.get_clim()
    if type(first.norm) is type(second.norm) and None not in limits:
        for image in (first, second):
            undo.callback(image.set_clim, image.get_clim())
            image.set_clim(min(limits), max(limits))


def _curves_to_copy(source: Axes, target: Axes) -> Iterator[Line2D]:
    """The curves of a pinned panel that the latest one does not have too."""
    curves, drawn = _curves(source), [line.get_xydata() for line in _curves(target)]
    if len(curves) <= MOST_FAINT_LINES:
        for line in curves:
            if not any(np.array_equal(line.get_xydata(), points, equal_nan=True) for points in drawn):
                yield line


def _curves(axes: Axes) -> list[Line2D]:
    """A panel's main lines: not the reference lines, and not those that are faint already."""
    return [line for line in axes.lines if line.get_transform() is axes.transData and not line.get_alpha()]


def _draw_faintly(line: Line2D, axes: Axes) -> Artist:
    """Add a faint copy of a pinned curve to `axes`, and return it."""
    faint = Line2D(*line.get_data(), zorder=1.5, markevery=line.get_markevery())
    faint.update_from(line)
    label = f"{name_of(line, line.get_gid() or 'curve')} (pinned)"
    faint.set(transform=axes.transData, clip_path=axes.patch, alpha=0.25, label=label)
    return axes.add_artist(faint)
