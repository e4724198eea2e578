"""Sketches of the chapter's ideas. They show no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import ACTIVATIONS, FORWARD, WEIGHTS, Diagram


def lora() -> Figure:
    """Draw a frozen linear layer with its adapter."""
    sheet = Diagram(25)
    source = sheet.box(8, 12, 14, 5, "input $x$", ACTIVATIONS)
    result = sheet.box(92, 12, 14, 5, "add, to get $y$", ACTIVATIONS)
    frozen = sheet.box(50, 6, 44, 9, "the pretrained matrix $A$: frozen")
    down, up = sheet.row(36, 19, 16, 7, ["$A_{down}$: trained", "$A_{up}$: trained"], [WEIGHTS], gap=12)
    sheet.link([source, frozen, result], FORWARD)
    sheet.link([source, down, up, result], FORWARD)
    sheet.say(50, 16.5, "$r$ features")
    return sheet.figure


def tape() -> Figure:
    """Draw how a later stage plays back what an earlier one recorded."""
    sheet = Diagram(26)
    for x, name in [(27, "embed"), (56, "encoder"), (85, "head")]:
        sheet.say(x, 2.5, name, family="monospace")
    sheet.say(6, 8, "stage 0")
    embed, encoder, _ = sheet.row(27, 8, 19, 6, ["runs", "stops here", ""], [WEIGHTS, None, None], gap=10)
    sheet.link([(11.5, 8), embed, encoder], FORWARD)
    sheet.say(6, 22, "stage 1")
    later = sheet.row(27, 22, 19, 6, ["played back", "runs", "runs"], [None, WEIGHTS, WEIGHTS], gap=10)
    sheet.link([(11.5, 22), *later], FORWARD)
    sheet.link([embed, later[0]], ACTIVATIONS)
    sheet.say(28.5, 15, "the tape, with embed's result", ha="left")
    return sheet.figure
