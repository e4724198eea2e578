"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import BACKWARD, FORWARD, WEIGHTS, Diagram


def pipeline() -> Figure:
    """Draw a model in four stages, with outputs going forward and gradients going back."""
    sheet = Diagram(
        25, "Eight layers in four stages. Outputs go right, and gradients left. Weights are never sent."
    )
    for stage, x in enumerate(range(20, 100, 20)):
        sheet.say(x, 3.5, f"device {stage}")
        sheet.box(x, 12, 14, 12, colour=None)
        sheet.row(x - 3.2, 12, 5.4, 9, [f"layer\n{2 * stage + own}" for own in (0, 1)], [WEIGHTS], gap=1)
        sheet.arrow((x + 7, 9.5), (x + 13, 9.5), FORWARD)
        sheet.arrow((x + 13, 14.5), (x + 7, 14.5), BACKWARD)
    sheet.arrow((8, 9.5), (13, 9.5), FORWARD)
    sheet.say(4.5, 9.5, "batch")
    sheet.say(96, 12, "loss")
    return sheet.figure
