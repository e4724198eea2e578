"""A renderer that caches each text as an image, or stamp. Text is half the cost of a redraw, and rarely changes."""

import functools
import math
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties


class StampingRenderer(RendererAgg):
    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: Any,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        if ismath or angle:  # a figure has few of these
            super().draw_text(gc, x, y, s, prop, angle, ismath, mtext)
            return
        # A stamp moves by even numbers of pixels, since matplotlib 3.10 rounds a half to the even one.
        stamp, margin = _stamp(s, prop.copy(), tuple(gc.get_rgb()), self.dpi, x % 2, y % 2)
        self.draw_image(gc, x // 2 * 2 - margin, self.height - y // 2 * 2 - margin, stamp)


@functools.lru_cache(maxsize=512)
def _stamp(
    text: str, font: FontProperties, colour: Any, dpi: float, x: float, y: float
) -> tuple[np.ndarray, int]:
    """Render `text` with a margin around its baseline. Returns the image, bottom row first, and that margin."""
    width, _, _ = RendererAgg(1, 1, dpi).get_text_width_height_descent(text, font, False)
    margin = 2 * math.ceil(font.get_size() * dpi / 120)  # in pixels, a little more than the font's height
    sheet = RendererAgg(math.ceil(width) + 2 * margin, 2 * margin, dpi)
    pen = sheet.new_gc()
    pen.set_foreground(colour)
    sheet.draw_text(pen, margin + x, margin + y, text, font, 0)
    return np.flipud(sheet.buffer_rgba()).copy(), margin
