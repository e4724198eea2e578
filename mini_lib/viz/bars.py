"""Bars that are drawn as one collection, which is much faster than a patch for each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import ArrayLike

from mini_lib.viz.series import add_series

Bars = Mapping[int, Mapping[str, float]]  # for each row that has a bar, its parts


def draw_stacks(axes: Axes, bars: Bars, colours: Mapping[str, str], label: str) -> dict[int, float]:
    """Draw stacked horizontal bars with no text, and return their lengths. `label` says what a length measures."""
    boxes, names, lengths, totals = [], [], [], dict.fromkeys(bars, 0.0)
    for row, parts in bars.items():
        for name, length in parts.items():
            boxes.append((totals[row], row - 0.35, totals[row] + length, row + 0.35))
            totals[row] += length
            names.append(name)
            lengths.append(length)
    axes.add_collection(PolyCollection(corners_of(boxes), facecolors=[colours[name] for name in names]))
    add_series(axes, boxes, {"series": names, label: lengths})
    return totals


def corners_of(boxes: ArrayLike) -> Any:
    """The four corners of each box, as a `PolyCollection` takes them. A box is (left, top, right, bottom)."""
    return np.reshape(boxes, (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def number(value: float) -> str:
    """Format a number with three significant digits, or with all its digits before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value else "0"
