"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import ACTIVATIONS, BACKWARD, FORWARD, Diagram


def dependencies() -> Figure:
    """Draw what each pass of one micro-batch has to wait for."""
    sheet = Diagram(
        31, "Each arrow leads from an action to one that must wait for it. Time runs to the right."
    )
    forwards, backwards = [], []
    for stage, y in enumerate((4, 13.5, 23)):
        sheet.say(6, y, f"stage {stage}")
        forwards.append(sheet.box(18 + 11 * stage, y, 7, 5, "F0", FORWARD))
        backwards.append(sheet.box(90 - 16 * stage, y, 14, 5, "B0", BACKWARD))
        sheet.link([forwards[stage], backwards[stage]], ACTIVATIONS)
    sheet.link(forwards, FORWARD)
    sheet.link(reversed(backwards), BACKWARD)
    sheet.say(52, 2, "the stage keeps the activations, and is free for other work")
    return sheet.figure
