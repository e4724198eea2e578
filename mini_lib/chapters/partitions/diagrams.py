"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import Diagram
from mini_lib.viz.sketch import ACTIVATIONS, BACKWARD, FORWARD, WEIGHTS


def boundary() -> Figure:
    """Draw the two autograd graphs on either side of a stage boundary."""
    sheet = Diagram(27)
    for x, name, first, last, call in [
        (20, "stage 0", "$x$", "$y$", "y.backward(gradient)"),
        (80, "stage 1", "$y$", r"$\ell$", "loss.backward()"),
    ]:
        sheet.say(x, 2.5, f"{name}, with a graph of its own")
        sheet.box(x, 15, 37, 20, colour=None)
        sheet.link(
            sheet.row(x - 13, 11, 8, 6, [first, "layers", last], [ACTIVATIONS, WEIGHTS], gap=5), FORWARD
        )
        sheet.link([(x + 14, 21), (x - 14, 21)], BACKWARD, call)
    sheet.link([(39, 11), (61, 11)], FORWARD, "y.detach()")
    sheet.link([(61, 21), (39, 21)], BACKWARD, r"$\partial \ell / \partial y$, from .grad")
    return sheet.figure
