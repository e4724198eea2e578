"""The numbers behind a figure's curves, bars and cells. Save writes them, and the pointer reads them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import BarContainer
from matplotlib.image import AxesImage
from matplotlib.ticker import FixedLocator, FuncFormatter
from numpy.typing import ArrayLike


class Series(NamedTuple):
    """A set of marks. Each has a box (left, bottom, right, top) in the axes' units, and an entry in each column."""

    boxes: np.ndarray
    columns: Mapping[str, Sequence[Any] | np.ndarray]


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, object]]:
    """Turn a table's columns into its rows.

    >>> rows_of({"x": [1, 2], "y": [3, 4]})
    [{'x': 1, 'y': 3}, {'x': 2, 'y': 4}]
    """
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def add_series(axes: Axes, boxes: ArrayLike, columns: Mapping[str, Any]) -> None:
    """Attach numbers to shapes from which they cannot be read back, such as those of a collection."""
    vars(axes).setdefault("series", []).append(Series(np.reshape(boxes, (-1, 4)), columns))


def series_of(axes: Axes) -> Iterator[Series]:
    """Yield the series of a panel's lines, bars and images, and those that `add_series` has attached."""
    across, up = axis_labels(axes)
    for number, line in enumerate(axes.lines):
        if line.get_transform() is axes.transData:  # this leaves out reference lines
            x, y = np.transpose(line.get_xydata())
            name = name_of(line, line.get_gid() or f"line {number}")  # a gid names it outside the legend
            yield _named(name, [x, y, x, y], {across: x, up: y})
    bar_groups = [container for container in axes.containers if isinstance(container, BarContainer)]
    for number, bars in enumerate(bar_groups):
        edges = np.reshape([bar.get_bbox().extents for bar in bars], (-1, 4)).T
        x, y = (edges[:2] + edges[2:]) / 2
        columns = {across: x, up: y}
        columns[up if bars.orientation == "vertical" else across] = np.asarray(bars.datavalues)
        yield _named(name_of(bars, f"bars {number}"), edges, columns)
    for image in axes.images:
        if axes.axison and len(image.get_shape()) == 2:  # any other is a photograph
            yield _cells(image)
    yield from getattr(axes, "series", ())


def _cells(image: AxesImage) -> Series:
    """The series of a heat map, with a mark for each cell."""
    values: np.ndarray = np.ma.asarray(image.get_array(), float).filled(np.nan)
    height, width = values.shape
    rows, columns = np.indices(values.shape).reshape(2, -1)
    left, right, start, end = image.get_extent()
    if image.origin == "upper":
        start, end = end, start
    xs, ys = np.linspace(left, right, width + 1), np.linspace(start, end, height + 1)
    edges = [xs[columns], ys[rows], xs[columns + 1], ys[rows + 1]]
    return _named("image", edges, {"row": rows, "column": columns, "value": values.ravel()})


def _named(name: str, edges: ArrayLike, columns: Mapping[str, Any]) -> Series:
    """A series whose marks all have one name. `edges` holds their left, bottom, right and top edges."""
    boxes = np.transpose(edges)
    return Series(boxes, {"series": [name] * len(boxes), **columns})


def axis_labels(axes: Axes) -> tuple[str, str]:
    """Two different labels for a panel's x and y axes. Of panels that share an axis, often only one labels it."""
    x_labels = map(Axes.get_xlabel, [axes, *axes.get_shared_x_axes().get_siblings(axes)])
    y_labels = map(Axes.get_ylabel, [axes, *axes.get_shared_y_axes().get_siblings(axes)])
    across, up = plain(next(filter(None, x_labels), "x")), plain(next(filter(None, y_labels), "y"))
    return (f"{across} (x)", f"{up} (y)") if across == up else (across, up)


def tick_names(axis: Axis) -> dict[float, str]:
    """The labels of an axis's ticks by their position, if they were named by hand."""
    locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
    if isinstance(locator, FixedLocator) and isinstance(formatter, FuncFormatter):
        return {position: plain(formatter(position)) for position in locator()}
    return {}


def name_of(artist: Artist | BarContainer, otherwise: str) -> str:
    """The label of a line or of some bars, or `otherwise` if it has none. matplotlib's own start with "_"."""
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else plain(label)


def plain(label: object) -> str:
    """Undo `style.literal`."""
    return str(label).lstrip("\N{ZERO WIDTH SPACE}").replace(r"\$", "$")


def as_text(value: Any) -> str:
    """Format a value for a table or for the pointer.

    >>> [as_text(value) for value in (1 / 3, 12345.6, 12345, None)]
    ['0.3333', '12,346', '12345', '']
    """
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1e3 <= abs(float(value)) < 1e12 else f"{value:.4g}"
    return "" if value is None else str(value)
