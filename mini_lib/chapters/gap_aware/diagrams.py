"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import BACKWARD, FORWARD, Diagram
from mini_lib.viz.style import GREY, VERMILION


def mitigations() -> Figure:
    """Draw a stale update with no mitigation, with Gap-Aware, and with weight prediction."""
    sheet = Diagram(30)
    # Each panel has its left edge, its title, where the forward pass ran, where the step ends, and its caption.
    for left, name, forward, step_end, caption in [
        (2, "No mitigation", (4, 19), (31, 5.5), "A step that suited the old\nweights is taken in full."),
        (36, "Gap-Aware", (38, 19), (59.5, 8.2), "The wider the gap,\nthe shorter the step."),
        (70, "Prediction", (89, 13), (99, 11.8), "The forward runs where the\nweights are expected to be."),
    ]:
        now = (left + 20, 10)
        sheet.title(left, 2.5, name)
        sheet.link([(left + 2, 19), (left + 8, 14.7), (left + 14, 11.4), now], GREY)
        sheet.arrow(now, step_end, BACKWARD)
        sheet.say(left + 20, 7.5, "now")
        mark = sheet.box(*forward, 1.6, 1.6, colour=FORWARD)
        sheet.say(mark.x + 2, mark.y + 2.5, "forward")
        sheet.say(left, 26.5, caption, ha="left")
    sheet.arrow((39.5, 19), (55.5, 11), VERMILION, style="<->")
    sheet.say(50.5, 16.5, "gap", VERMILION)
    return sheet.figure
