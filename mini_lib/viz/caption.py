"""The caption under a picture, which says how it was made. It is added as pixels, so the figure's layout is kept."""

import functools
import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

FONT_FILE = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
FONT = ImageFont.truetype(str(FONT_FILE), 12, layout_engine=ImageFont.Layout.BASIC)
LINE_HEIGHT, MARGIN = 16, 6  # in pixels
INK, PAPER = "#444444", "#F4F4F4"
SEPARATOR = "  \N{MIDDLE DOT}  "
MOST_LINES = 12


def with_caption(picture: Image.Image, phrases: Sequence[str]) -> Image.Image:
    """Return the picture with a strip below it that holds the phrases, as many to a line as fit."""
    lines = _lines(phrases, picture.width - 2 * MARGIN)
    if not lines:
        return picture
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 1 :] = ["\N{HORIZONTAL ELLIPSIS}"]
    whole = ImageOps.expand(picture, (0, 0, 0, LINE_HEIGHT * len(lines) + MARGIN), PAPER)
    for number, line in enumerate(lines):
        corner = MARGIN, picture.height + MARGIN // 2 + number * LINE_HEIGHT
        ImageDraw.Draw(whole).text(corner, line, INK, FONT)
    return whole


def _lines(phrases: Sequence[str], width: int) -> list[str]:
    """Fill lines of `width` pixels with the phrases."""
    lines: list[str] = []
    for phrase in phrases:
        for piece in _pieces(phrase, width):
            if lines and _width(lines[-1] + SEPARATOR + piece) <= width:
                lines[-1] += SEPARATOR + piece
            else:
                lines.append(piece)
    return lines


def _pieces(phrase: str, width: int) -> list[str]:
    """Wrap a phrase that is wider than a line. Any other is returned as one piece."""
    characters = max(len(phrase), 1)
    while characters > 1 and any(_width(piece) > width for piece in textwrap.wrap(phrase, characters)):
        characters = characters * 9 // 10
    return textwrap.wrap(phrase, characters)


@functools.lru_cache(maxsize=1024)
def _width(text: str) -> float:
    return FONT.getlength(text)
