"""A sketch of the chapter's main idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import Diagram
from mini_lib.viz.style import GREEN, GREY, SKY


def ring() -> Figure:
    """Draw what three ranks hold after each round of a ring all-reduce."""
    sheet = Diagram(30, "Blue: a partial sum that has just arrived. Green: a finished sum.")
    sheet.title(1, 2, "Each rank sends one slice to the rank below it, and the last rank to the first")
    sheet.say(45, 7, "reduce-scatter: add what arrives")
    sheet.say(82, 7, "all-gather: keep what arrives")
    held = [[1, 2, 3], [10, 20, 30], [100, 200, 300]]
    for panel, heading in enumerate(["at the start", "round 0", "round 1", "round 0", "round 1"]):
        left = 11.5 + 18.6 * panel
        sheet.say(left + 5.3, 10.5, heading)
        for rank, slices in enumerate(held):
            for index, value in enumerate(slices):
                arrived = panel and index == (rank - panel - 1) % 3
                colour = GREEN if value in (111, 222, 333) else SKY if arrived else GREY
                sheet.box(left + 5.3 * index, 14.5 + 4.5 * rank, 5, 3.8, str(value), colour)
        for rank in range(3):
            index = (rank - panel - 2) % 3
            held[rank][index] = held[rank - 1][index] + (held[rank][index] if panel < 2 else 0)
    for rank in range(3):
        sheet.say(4, 14.5 + 4.5 * rank, f"rank {rank}")
    return sheet.figure
