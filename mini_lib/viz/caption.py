"""The caption under a picture, which says how it was made. It is added as pixels, so the figure's layout is kept."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

FONT_FILE = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
FONT = ImageFont.truetype(str(FONT_FILE), 12, layout_engine=ImageFont.Layout.BASIC)
LINE_HEIGHT, MARGIN = 16, 6  # in pixels
MOST_LINES = 12
NO_BREAK = "\N{NO-BREAK SPACE}"
SEPARATOR = "\N{NO-BREAK SPACE}\N{NO-BREAK SPACE}\N{MIDDLE DOT}  "


def with_caption(picture: Image.Image, phrases: Sequence[str]) -> Image.Image:
    """Return the picture with a strip below it that holds the phrases, as many to a line as fit."""
    if not phrases:
        return picture
    text = SEPARATOR.join(phrase.replace(" ", NO_BREAK) for phrase in phrases)
    lines = _wrap(text, picture.width - 2 * MARGIN)
    whole = ImageOps.expand(picture, (0, 0, 0, LINE_HEIGHT * len(lines) + MARGIN), "#F4F4F4")
    for number, line in enumerate(lines):
        corner = MARGIN, picture.height + MARGIN // 2 + number * LINE_HEIGHT
        ImageDraw.Draw(whole).text(corner, line, "#444444", FONT)
    return whole


def _wrap(text: str, width: int) -> list[str]:
    """Break `text` into lines of at most `width` pixels. `textwrap` counts characters, so try fewer and fewer."""
    for characters in range(2 + max(width, 0) // 5, 1, -2):
        lines = textwrap.wrap(text, characters, max_lines=MOST_LINES, placeholder="…", break_on_hyphens=False)
        if max(map(FONT.getlength, lines)) <= width:
            break
    return lines
