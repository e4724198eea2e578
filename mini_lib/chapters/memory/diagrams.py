"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import ACTIVATIONS, WEIGHTS, Diagram


def recomputation() -> Figure:
    """Draw which activations are held without recomputation, with it, and while a block runs again."""
    sheet = Diagram(
        30,
        "Filled boxes are activations in memory. A block's input (in) is enough to compute the others again.",
    )
    sheet.row(37.5, 3, 23, 4, ["block 0", "block 1", "block 2"], [WEIGHTS], gap=2)
    for y, moment, held_blocks in [
        (9.5, "No recomputation", [0, 1, 2]),
        (15.5, "Only inputs kept", []),
        (21.5, "Recomputing block 2", [2]),
    ]:
        sheet.title(1, y, moment)
        for block in range(3):
            x = 28.8 + 25 * block
            sheet.box(x, y, 4, 4, "in", ACTIVATIONS)
            sheet.row(x + 5.8, y, 4, 4, [""] * 3, [ACTIVATIONS if block in held_blocks else None], gap=1.8)
    return sheet.figure
