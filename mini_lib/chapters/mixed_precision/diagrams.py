"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import Diagram
from mini_lib.viz.style import BLUE, WINE


def float_bits() -> Figure:
    """Draw the sign, exponent and fraction bits of three floating-point formats."""
    sheet = Diagram(25)
    for y, name, exponent, fraction in [
        (5.5, "float32", 8, 23),
        (13.5, "float16", 5, 10),
        (21.5, "bfloat16", 8, 7),
    ]:
        sheet.title(1, y, name)
        sheet.box(13.5, y, 2.3, 3.4, "±")
        colours = [WINE] * exponent + [BLUE] * fraction
        bits = sheet.row(16.2, y, 2.3, 3.4, [""] * len(colours), colours)
        sheet.say(15, y - 3.3, f"{exponent} exponent bits", WINE, ha="left")
        sheet.say(bits[-1].x, y - 3.3, f"{fraction} fraction bits", BLUE, ha="right")
    return sheet.figure
