"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import BACKWARD, FORWARD, WEIGHTS, Diagram
from mini_lib.viz.style import GREY


def staleness() -> Figure:
    """Draw a gradient that is computed on one version of the weights and applied to a later one."""
    sheet = Diagram(
        29,
        "One stage's weights, and one batch. Its gradient is measured on version 0, and applied to version 3.",
    )
    versions = sheet.row(10, 6, 12, 6, [f"version {version}" for version in range(5)], [WEIGHTS], gap=8)
    passes = sheet.row(10, 20, 12, 6, ["forward", "backward"], [FORWARD, BACKWARD], gap=48)
    sheet.link(versions, words="update")
    sheet.link([versions[0], passes[0]], FORWARD)
    sheet.link(passes, GREY, "to the last stage and back, while 3 updates pass")
    sheet.arrow((76, 20), (80, 6.5), BACKWARD, bend=0.35)
    sheet.say(91, 18, "its gradient\njoins this update")
    return sheet.figure
