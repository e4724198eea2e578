"""Draw a pinned result and the latest on the same scales, and leave both figures as they were.

Each function that changes a figure tells an `ExitStack`, called `undo`, how to change it back.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from mini_lib.viz.result import Result
from mini_lib.viz.series import name_of, tick_names
from mini_lib.viz.style import to_png

MOST_FAINT_LINES = 8  # in a panel; more would hide the latest
FAINT = 0.25  # the opacity of a pinned curve

Scale = Axis | AxesImage  # an axis, or the range of a heat map's colours
Quantities = dict[Hashable, list[Scale]]
Limits = tuple[float, float]


class Pin:
    """A result that is kept in view, to be compared with later ones."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._png = b""
        self._drawn_on: list[Limits] | None = None

    def beside(self, latest: Result) -> tuple[bytes, bytes]:
        """Draw the latest result and the pinned one on shared scales. The latter is redrawn only if they change."""
        old, new = _quantities(self.result.figure), _quantities(latest.figure)
        shared = [key for key in old if key in new and _ticks_agree(old[key][0], new[key][0])]
        with ExitStack() as undo:
            for key in shared:
                _share_limits(old[key] + new[key], undo)
            limits = [_limits(scales[0]) for scales in old.values()]
            if limits != self._drawn_on:
                self._png = to_png(self.result.figure, ["PINNED", *self.result.caption])
                self._drawn_on = limits
            note = []
            for source, target in _matching_panels(_panels(old, shared), _panels(new, shared)):
                for line in _curves_to_copy(source, target):
                    undo.callback(_draw_faintly(line, target).remove)
                    note = ["Faint: the pinned result"]
            return to_png(latest.figure, latest.caption + note), self._png


def _quantities(figure: Figure) -> Quantities:
    """Group a figure's scales under keys that name the same quantity in another figure of the same widget.

    Scales of one name stay apart if the figure gives them different limits, as when one panel enlarges another.
    """
    ranges: dict[Hashable, list[Limits]] = defaultdict(list)
    quantities: Quantities = defaultdict(list)
    for name, scale in _named_scales(figure):
        limits = _limits(scale)
        if limits not in ranges[name]:
            ranges[name].append(limits)
        quantities[name, ranges[name].index(limits)].append(scale)
    return quantities


def _named_scales(figure: Figure) -> Iterator[tuple[Hashable, Scale]]:
    """Yield each scale that can be shared, after a name for what it measures."""
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]  # those follow their images
    every_axis = [axis for axes in panels for axis in (axes.xaxis, axes.yaxis)]
    # In a grid only the outer panels are labelled. The inner ones have the same limits.
    labels = {
        (axis.axis_name, _limits(axis)): axis.get_label_text() for axis in every_axis if axis.get_label_text()
    }
    for position, axis in enumerate(every_axis):
        label = axis.get_label_text() or labels.get((axis.axis_name, _limits(axis)))
        # An axis that runs downwards lists items, such as workers.
        if not axis.get_inverted():
            # With no label to go by, only the same position in the same layout is the same quantity.
            yield (axis.axis_name, axis.get_scale(), label or (position, len(every_axis))), axis
    for axes in panels:
        for image in axes.images:
            if image.norm.scaled():  # a colour photograph has no range
                yield type(image.norm), image


def _limits(scale: Scale) -> Limits:
    low, high = scale.get_view_interval() if isinstance(scale, Axis) else scale.get_clim()
    return low, high


def _set_limits(scale: Scale, low: float, high: float) -> None:
    if isinstance(scale, Axis):
        scale.set_view_interval(low, high, ignore=True)
    else:
        scale.set_clim(low, high)


def _ticks_agree(first: Scale, second: Scale) -> bool:
    """Whether no position has one name on the first scale and another on the second."""
    names, others = (tick_names(scale) if isinstance(scale, Axis) else {} for scale in (first, second))
    return all(names[position] == others[position] for position in names if position in others)


def _share_limits(scales: list[Scale], undo: ExitStack) -> None:
    """Widen each scale to the limits that cover them all."""
    limits = np.array([_limits(scale) for scale in scales])
    widest = scales[np.diff(limits).argmax()]
    for scale, (low, high) in zip(scales, limits, strict=True):
        if low > limits.min() or high < limits.max():
            undo.callback(_set_limits, scale, low, high)
            _set_limits(scale, limits.min(), limits.max())
            if isinstance(scale, Axis) and isinstance(widest, Axis):
                _borrow_ticks(scale, widest, undo)


def _borrow_ticks(axis: Axis, widest: Axis, undo: ExitStack) -> None:
    """Give a widened axis the ticks of the widest, if they are of its kind. Its own would crowd into a corner."""
    if type(axis.major.locator) is type(widest.major.locator):
        undo.callback(setattr, axis, "major", axis.major)
        axis.major = widest.major


def _panels(quantities: Quantities, shared: list[Hashable]) -> dict[Hashable, list[Axes]]:
    """The panels whose x and y axes are both shared, grouped by the keys of those two axes."""
    key_of = {scale: key for key in shared for scale in quantities[key]}
    panels: dict[Hashable, list[Axes]] = defaultdict(list)
    for axes in dict.fromkeys(scale.axes for scale in key_of):
        if isinstance(axes, Axes) and axes.xaxis in key_of and axes.yaxis in key_of:
            panels[key_of[axes.xaxis], key_of[axes.yaxis]].append(axes)
    return panels


def _matching_panels(
    old: dict[Hashable, list[Axes]], new: dict[Hashable, list[Axes]]
) -> Iterator[tuple[Axes, Axes]]:
    """Pair the panels that plot the same quantities. If their number has changed, nothing says which is which."""
    for key, panels in old.items():
        if len(panels) == len(new[key]):
            yield from zip(panels, new[key], strict=True)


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
    faint.set(transform=axes.transData, clip_path=axes.patch, alpha=FAINT, label=label)
    return axes.add_artist(faint)
