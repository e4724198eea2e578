"""The strip under a picture that says how it was made. It is added to the pixels, so no layout has to move."""

import functools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

FONT_SIZE, LINE_HEIGHT, MARGIN = 12, 16, 6  # in pixels
INK, PAPER = "#444444", "#F4F4F4"
SEPARATOR = "  \N{MIDDLE DOT}  "
MOST_LINES = 12


def with_caption(picture: Image.Image, phrases: Sequence[str]) -> Image.Image:
    """The picture above its phrases, as many to a line as fit."""
    lines = list(_lines(phrases, picture.width - 2 * MARGIN))
    if not lines:
        return picture
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 1 :] = ["\N{HORIZONTAL ELLIPSIS}"]
    whole = Image.new("RGB", (picture.width, picture.height + LINE_HEIGHT * len(lines) + MARGIN), PAPER)
    whole.paste(picture)
    pen = ImageDraw.Draw(whole)
    for number, line in enumerate(lines):
        pen.text((MARGIN, picture.height + MARGIN // 2 + number * LINE_HEIGHT), line, INK, _font())
    return whole


def _lines(phrases: Sequence[str], width: int) -> Iterator[str]:
    line, used = "", 0.0
    for phrase in phrases:
        for piece in _pieces(phrase, width):
            if line and used + _width(SEPARATOR + piece) > width:
                yield line
                line, used = "", 0.0
            added = SEPARATOR + piece if line else piece
            line, used = line + added, used + _width(added)
    if line:
        yield line


def _pieces(phrase: str, width: int) -> list[str]:
    """The phrase, cut only if it is wider than a line."""
    characters = max(len(phrase), 1)
    while characters > 1 and any(_width(piece) > width for piece in textwrap.wrap(phrase, characters)):
        characters = characters * 9 // 10
    return textwrap.wrap(phrase, characters)


@functools.lru_cache(maxsize=1024)
def _width(text: str) -> float:
    return _font().getlength(text)


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(str(path), FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
