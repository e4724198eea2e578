"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import Diagram
from mini_lib.viz.style import GREY, INDIGO, INK, VERMILION


def batchnorm() -> Figure:
    """Draw which samples share BatchNorm's statistics, in a whole batch and in a split one."""
    sheet = Diagram(24)
    for left, name, size, statistics in [
        (3, "A batch on one device", 8, [r"$\mu,\ \sigma^2$"]),
        (55, "The same batch on two replicas", 4, [r"$\mu_0,\ \sigma^2_0$", r"$\mu_1,\ \sigma^2_1$"]),
    ]:
        sheet.title(left, 2.5, name)
        samples = sheet.row(left + 2.6, 8, 4.2, 5, range(8), [VERMILION] + [GREY] * 7, gap=1)
        for index, sample in enumerate(samples):
            sheet.arrow((sample.x, 10.5), (sample.x, 15), INK if index < size else GREY, style="<|-|>")
        sheet.row(left + 2.6 * size, 17.2, 5.2 * size - 1, 4.4, statistics, [INDIGO], gap=1)
        sheet.say(left + 20.7, 22, f"Sample 0's output depends on samples 0 to {size - 1}.")
    return sheet.figure
