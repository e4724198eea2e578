"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import ACTIVATIONS, BACKWARD, FORWARD, WEIGHTS, Diagram


def boundary() -> Figure:
    """Draw the two autograd graphs on either side of a stage boundary."""
    sheet = Diagram(27)
    for x, name, first, last, call in [
        (20, "stage 0", "$x$", "$y$", "y.backward(gradient)"),
        (80, "stage 1", "$y$", r"$\ell$", "loss.backward()"),
    ]:
        sheet.say(x, 2.5, f"{name}, with a graph of its own")
        sheet.box(x, 15, 37, 20, colour=None)
        inputs, outputs = sheet.row(x - 14, 11, 5, 6, [first, last], [ACTIVATIONS], gap=23)
        layers = sheet.box(x, 11, 13, 6, "layers", WEIGHTS)
        sheet.link([inputs, layers, outputs], FORWARD)
        sheet.link([(x + 14, 21), (x - 14, 21)], BACKWARD, call, font="monospace")
    sheet.link([(39, 11), (61, 11)], FORWARD, "y.detach()", font="monospace")
    sheet.link([(61, 21), (39, 21)], BACKWARD, r"$\partial \ell / \partial y$, from .grad")
    return sheet.figure
