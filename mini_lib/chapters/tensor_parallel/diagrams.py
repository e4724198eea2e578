"""A sketch of the chapter's main idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import Diagram
from mini_lib.viz.style import AXIS_COLOURS, BLUE, PINK


def tensor_split() -> Figure:
    """Draw an MLP whose two matrices are split across two ranks."""
    sheet = Diagram(27)
    sheet.title(1, 2, "An MLP on two ranks needs one all-reduce. Rank 0 is blue, and rank 1 is pink.")
    sheet.box(5, 13, 7, 7, "$x$")
    output = sheet.box(95, 13, 7, 7, "$y$")
    sheet.row(18.5, 13, 7, 7, ["$A_0$", "$A_1$"], [BLUE, PINK])
    sheet.link([(30, 13), (37, 13)], words="$f$")
    sheet.row(41.3, 13, 7, 7, ["$z_0$", "$z_1$"], [BLUE, PINK])
    for y, labels, colour in [(9.3, ["$A'_0$", "$z_0A'_0$"], BLUE), (16.7, ["$A'_1$", "$z_1A'_1$"], PINK)]:
        matrix, term = sheet.row(61, y, 8, 7, labels, [colour], gap=7)
        sheet.link([matrix, term], colour)
        sheet.link([term, output], AXIS_COLOURS["tensor"])
    for x in (11.7, 54.6):
        sheet.say(x, 13, "\N{MULTIPLICATION SIGN}", size=14)
    captions = {
        5: "on both",
        22: "split by columns",
        45: "nothing is sent",
        61: "split by rows",
        87: "all-reduce",
    }
    for x, words in captions.items():
        sheet.say(x, 24, words)
    return sheet.figure
