"""A sketch of the chapter's idea. It shows no measurement."""

from matplotlib.figure import Figure

from mini_lib.chapters.common.diagram import WEIGHTS, Diagram
from mini_lib.viz.style import GREEN, PINK


def engine() -> Figure:
    """Draw the parts of the engine, numbered by the step that writes each."""
    sheet = Diagram(33)
    train = sheet.box(50, 4, 40, 5.5, "4  train")
    stages = ["1  Stage", "5  RecomputingStage", "6  StashingStage", "7  GapAwareStage"]
    for x, job, parts, colour in [
        (17, "Schedules: the order", ["2  synchronous_actions", "6  asynchronous_actions"], PINK),
        (50, "Stages: the arithmetic", stages, WEIGHTS),
        (83, "Runners: the messages", ["3  take_turns", "8  serve"], GREEN),
    ]:
        sheet.say(x, 13, job, weight="bold")
        sheet.link([(x, 11), train], colour)
        for line, part in enumerate(parts):
            sheet.box(x, 17 + 4.5 * line, 26, 3.8, part, colour)
    sheet.link([(85, 11), sheet.box(85, 4, 22, 5.5, "9  ring_all_reduce")], GREEN)
    return sheet.figure
