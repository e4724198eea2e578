"""One look for every figure in the course. Nothing here touches pyplot or matplotlib's global settings."""

import functools
import io
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from mini_lib.course.device import device_name
from mini_lib.viz.caption import with_caption
from mini_lib.viz.readout import readout_script, values_chunk
from mini_lib.viz.stamps import StampingRenderer

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness, and four of Tol's.
BLUE, SKY, GREEN = "#0072B2", "#56B4E9", "#009E73"
ORANGE, VERMILION, PINK, INK = "#E69F00", "#D55E00", "#CC79A7", "#222222"
INDIGO, WINE, OLIVE, TEAL = "#332288", "#882255", "#999933", "#44AA99"
GREY, PALE = "#888888", "#E6E6E6"

PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PINK, SKY, INDIGO, WINE)
METHOD_COLOURS = {
    "synchronous": INK,
    "stale": VERMILION,
    "Gap-Aware": BLUE,
    "Gap-Aware (update)": SKY,
    "prediction": ORANGE,
    "prediction + Gap-Aware": GREEN,
    "Staleness-Aware": PINK,
    "error feedback": INDIGO,
}
ACTION_COLOURS = {"forward": SKY, "backward": ORANGE, "weight": GREEN, "step": INK}
MEMORY_COLOURS = {
    "parameters": BLUE,
    "gradients": VERMILION,
    "optimizer state": OLIVE,
    "stashed weights": PINK,
    "activations": TEAL,
}
AXIS_COLOURS = {"tensor": VERMILION, "context": OLIVE, "stages": INDIGO, "replicas": WINE}
DTYPE_COLOURS = {"float64": INDIGO, "float32": BLUE, "bfloat16": GREEN, "float16": ORANGE}
# The metadata of a picture that a dark theme should adapt.
FOR_LIGHT_THEMES = {"needs_background": "light"}
# Set while a notebook is executed for its stored pictures, when nobody is there to press Run.
RUN_AT_ONCE = "MINI_LIB_RUN_WIDGETS"

Margins = tuple[float, float, float, float]
Rows = Sequence[Mapping[str, object]]  # each from a column's heading to its value


class CourseFigure(Figure):
    """A figure that shows as a picture when it ends a cell, whichever matplotlib backend is set."""

    device = ""  # where its numbers were measured
    table: Rows = ()  # shown under the picture
    notes: Sequence[str] = ()  # sentences under the table
    numbers: Callable[[], Rows] | None = None  # all that is drawn, for saving

    def _repr_png_(self) -> bytes:
        return to_png(self)

    def _ipython_display_(self) -> None:
        # Once pyplot is in use, IPython would pass over `_repr_png_`, and the caption would be lost.
        from IPython.display import display

        display({"image/png": to_png(self), "text/plain": repr(self)}, raw=True, metadata=FOR_LIGHT_THEMES)
        if not os.environ.get(RUN_AT_ONCE):
            display({"text/html": readout_script(), "text/plain": ""}, raw=True)


def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    size: tuple[float, float] = (8, 3.4),
    margins: Margins | None = None,
    spacing: tuple[float, float] = (0.3, 0.4),
    grid: bool = True,
    **subplot_options: Any,
) -> tuple[CourseFigure, Any]:
    """A figure of `size` inches and its axes, like `plt.subplots`, with no box, few ticks and the course's colours.

    By default matplotlib makes room for every label, which doubles the time to draw. A figure that must
    follow a slider gives fixed `margins` instead: (left, right, bottom, top) in inches, with `spacing`
    (across, down) between its axes as a fraction of their size.

    >>> figure, (left, right) = new_figure(1, 2, sharey=True)
    >>> to_png(figure)[1:4]
    b'PNG'
    """
    figure = CourseFigure(size, dpi=100, facecolor="white", layout=None if margins else "constrained")
    if margins:
        (left, right, bottom, top), (width, height) = margins, size
        figure.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height, *spacing)
    FigureCanvasAgg(figure)
    axes = figure.subplots(rows, columns, subplot_kw={"axisbelow": True}, **subplot_options)
    for panel in figure.axes:
        panel.set_prop_cycle(color=PALETTE)
        panel.spines[["top", "right"]].set_visible(False)
        panel.locator_params(nbins=6, steps=[1, 2, 5, 10])  # ticks are most of the cost of drawing
        if grid:
            panel.grid(color=PALE)
    return figure, axes


def ran_on(figure: Figure, device: torch.device | str) -> Figure:
    """Record on the figure the device on which its numbers were measured. Its caption then names it."""
    vars(figure)["device"] = device_name(device)
    return figure


def pin_labels(axes: Axes, left: float) -> None:
    """Fix the positions of both axis labels, the y label `left` inches out. Automatic placement is slow."""
    box, dpi = axes.bbox, axes.figure.dpi
    axes.xaxis.set_label_coords(0.5, -0.3 * dpi / box.height)
    axes.yaxis.set_label_coords(-left * dpi / box.width, 0.5)


def to_png(figure: Figure, caption: Sequence[str] = ()) -> bytes:
    """The figure as a PNG, above its caption and its device. It is drawn once, where `savefig` would draw twice."""
    kind = StampingRenderer if caption else RendererAgg  # only a widget draws the same texts over and over
    width, height = map(round, figure.bbox.size)
    renderer = _renderer(kind, width, height, figure.dpi, threading.get_ident())
    renderer.clear()
    figure.draw(renderer)
    picture, png = Image.fromarray(np.asarray(renderer.buffer_rgba())).convert("RGB"), io.BytesIO()
    device = getattr(figure, "device", "")
    if device:
        caption = [*caption, f"Device: {device}"]
    with_caption(picture, caption).save(png, "png", compress_level=3, pnginfo=values_chunk(figure))
    return png.getvalue()


@functools.lru_cache(maxsize=8)
def _renderer(kind: type[RendererAgg], width: int, height: int, dpi: float, thread: int) -> RendererAgg:
    """matplotlib remembers the size of each text for each renderer, so using one again draws faster."""
    return kind(width, height, dpi)


def until_lost(path: ArrayLike, limit: float) -> np.ndarray:
    """Cut a path after its first point beyond `limit`. The later swings of a diverging one would fill the picture.

    >>> until_lost([1, -2, 4, -1, 8], limit=3).tolist()
    [1.0, -2.0, 4.0]
    """
    values = np.asarray(path, dtype=float)
    return values[: 1 + min(np.flatnonzero(~(abs(values) <= limit)), default=len(values))]


def dtype_colour(dtype: object) -> str:
    """The colour of a floating-point dtype, given as such or by name. Any other is grey."""
    return DTYPE_COLOURS.get(str(dtype).removeprefix("torch."), GREY)


def literal(text: object) -> str:
    r"""`text` as a label that matplotlib shows as it is, and never reads as a formula.

    >>> print(literal("from $5 to $6"))
    from \$5 to \$6
    """
    escaped = str(text).replace("$", r"\$")
    # A legend drops a label that starts with an underscore.
    return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped
