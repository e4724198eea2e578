"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import ACTIVATIONS, Diagram


def ranks() -> Figure:
    """Draw a tensor being sent from one process into a buffer of another."""
    sheet = Diagram(27)
    for x, name, tensor, colour, call in [
        (17, "rank 0", "a tensor of shape (4, 2)", ACTIVATIONS, "send(tensor, dst=1)"),
        (83, "rank 1", "a buffer, made beforehand", None, "recv(buffer, src=0)"),
    ]:
        sheet.say(x, 2.5, f"{name}: a process and its memory")
        sheet.box(x, 15, 31, 20, colour=None)
        sheet.box(x, 10, 26, 6, tensor, colour)
        sheet.say(x, 19.5, call, family="monospace")
    sheet.row(39.5, 10, 2.6, 3, [""] * 8, [ACTIVATIONS])
    sheet.arrow((33, 14), (67, 14))
    sheet.say(50, 19.5, "the wire: bytes, in order,\nand nothing else")
    return sheet.figure
