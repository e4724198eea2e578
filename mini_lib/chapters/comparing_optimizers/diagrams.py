"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import BACKWARD, FORWARD, Diagram


def fair_comparison() -> Figure:
    """Draw the steps that every side of a comparison goes through."""
    sheet = Diagram(20)
    steps = [
        "the same number of trials,\nscored on held-out samples",
        "the best trial on new seeds,\nscored on the test set",
    ]
    verdict = sheet.box(92, 10, 14, 10, "Is the lead\nlarger than\nthe noise?")
    for y, name in [(5, "method A"), (15, "method B")]:
        sheet.title(1, y, name)
        sheet.link([*sheet.row(29, y, 29, 8, steps, [FORWARD, BACKWARD], gap=5), verdict])
    return sheet.figure
