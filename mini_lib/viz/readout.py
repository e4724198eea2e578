"""Point at a picture to read its values. They travel inside the PNG, where static/readout.js finds them."""

import functools
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL.PngImagePlugin import PngInfo

from mini_lib.viz.series import Series, as_text, axis_labels, plain, series_of, tick_names

STATIC = Path(__file__).with_name("static")
CHUNK, VERSION = b"mlVa", 1  # docs/widgets.md describes the format
MOST_POINTS, MOST_BOXES = 200, 2000  # of one series. A longer one is thinned out.
UNNAMED = re.compile(r"(line|bars) \d+|image")


def values_chunk(figure: Figure) -> PngInfo:
    """The PNG chunk that holds a figure's values. The figure must have been drawn, so that its layout is final."""
    series = [readable for axes in figure.axes for readable in _readable(axes)]
    info, document = PngInfo(), {"version": VERSION, "series": series}
    info.add(CHUNK, zlib.compress(json.dumps(document, separators=(",", ":")).encode()))
    return info


@functools.cache
def readout_script() -> str:
    """HTML that makes every such picture in its page answer the pointer."""
    return f'<script type="module">{(STATIC / "readout.js").read_text(encoding="utf-8")}</script>'


def _readable(axes: Axes) -> Iterator[dict[str, Any]]:
    """Each series' marks that are in view, as boxes in pixels from the top left corner, and columns of text."""
    frame, height = axes.bbox.padded(2), axes.figure.bbox.height
    for series in series_of(axes):
        with np.errstate(all="ignore"):
            corners = np.sort(axes.transData.transform(series.boxes.reshape(-1, 2)).reshape(-1, 2, 2), axis=1)
        inside = (corners[:, 1] >= frame.min).all(1) & (corners[:, 0] <= frame.max).all(1)
        kept = _thinned(np.flatnonzero(inside), corners)
        if len(kept):
            left, bottom, right, top = corners[kept].clip(frame.min, frame.max).reshape(-1, 4).T
            boxes = np.column_stack([left, height - top, right, height - bottom]).round().astype(int)
            yield {"boxes": boxes.tolist(), "columns": list(_columns(axes, series, kept.tolist()))}


def _thinned(marks: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Choose which marks of a long series to keep.

    Boxes are taken at regular intervals. A curve is cut into stretches and keeps the highest and the lowest
    point of each, so that no spike is lost.
    """
    if (corners[:, 0] != corners[:, 1])[marks].any():
        return marks[:: 1 + len(marks) // (MOST_BOXES + 1)]
    if len(marks) <= MOST_POINTS:
        return marks
    heights, stretches = corners[:, 0, 1], np.array_split(marks, MOST_POINTS // 2)
    extremes = [stretch[pick(heights[stretch])] for stretch in stretches for pick in (np.argmin, np.argmax)]
    return np.unique([marks[0], *extremes, marks[-1]])


def _columns(axes: Axes, series: Series, kept: list[int]) -> Iterator[tuple[str, list[str]]]:
    """The heading and the texts of each column. They use the axes' labels, and the ticks' names if they have any."""
    across, up = axis_labels(axes)
    headings, ticks = {"series": ""}, {across: tick_names(axes.xaxis), up: tick_names(axes.yaxis)}
    if axes.images and {"row", "column", "value"} <= series.columns.keys():  # the cells of a heat map
        bar = axes.images[0].colorbar
        unit = bar and (bar.ax.get_ylabel() or bar.ax.get_xlabel())
        headings |= {"column": across, "row": up, "value": plain(unit or "value")}
    for column, cells in series.columns.items():
        heading = headings.get(column, column)
        shown = cells[kept].tolist() if isinstance(cells, np.ndarray) else [cells[mark] for mark in kept]
        names = ticks.get(heading, {})
        if column != "series" or not UNNAMED.fullmatch(shown[0]):
            yield heading, [names.get(cell) or _text(cell) for cell in shown]


def _text(cell: Any) -> str:
    """A value as the pointer shows it. A missing number, such as that of a masked cell, reads "none"."""
    return "none" if isinstance(cell, float) and math.isnan(cell) else as_text(cell)
