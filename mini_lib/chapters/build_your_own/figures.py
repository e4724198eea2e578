"""The widget for the chapter in which the reader builds an engine."""

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure

from mini_lib.chapters.build_your_own.experiments import Parts
from mini_lib.chapters.build_your_own.scoreboard import TARGETS, Score, scores
from mini_lib.chapters.common.diagram import Diagram
from mini_lib.course.device import Device, pick_device
from mini_lib.viz.controls import slider
from mini_lib.viz.style import GREEN, GREY, VERMILION
from mini_lib.viz.widget import Drawing, RunWidget


def plot_scores(board: Sequence[Score]) -> Figure:
    """Draw a table with a line for each target: its limit, the reference solution's score and the reader's."""
    sheet, met = Diagram(42), sum(score.met for score in board)
    sheet.title(
        2, 3, f"The reference solution meets all {len(board)} targets, and your engine meets {met} so far"
    )
    headings = {4: "Step", 54: "Target:\nat most", 70: "Reference solution\n(recorded)", 89: "Your engine"}
    for x, heading in headings.items():
        sheet.say(x, 9, heading, weight="bold")
    for line, score in enumerate(board):
        y, tick = 15 + 4.4 * line, "\N{CHECK MARK}" if score.met else "\N{BALLOT X}"
        sheet.say(4, y, str(score.step))
        sheet.say(8, y, score.name, ha="left")
        sheet.say(54, y, format(score.limit, score.form))
        sheet.box(70, y, 16, 3.4, format(score.reference, score.form), GREEN)
        if score.value is None:
            sheet.say(89, y, "failed: see below" if score.problem else "no score yet", GREY)
        else:
            sheet.box(89, y, 16, 3.4, f"{score.value:{score.form}} {tick}", GREEN if score.met else VERMILION)
    sheet.figure.notes = [f"Step {score.step}: {score.problem}" for score in board if score.problem]
    sheet.figure.numbers = lambda: [
        {"score": score.name, "at most": score.limit, "reference": score.reference, "yours": score.value}
        for score in board
    ]
    return sheet.figure


def scoreboard_widget(parts: Parts, device: Device = None) -> RunWidget:
    """Make a widget that scores the reader's engine.

    `parts` is the notebook's `globals()`, so each run uses the steps as they are at that moment.
    """
    device = pick_device(device)

    def run(seed: int) -> Iterator[Drawing]:
        board = list(TARGETS)
        yield partial(plot_scores, TARGETS)
        for line, score in enumerate(scores(parts, device, seed)):
            board[line] = score
            yield partial(plot_scores, list(board))

    widget = RunWidget(run, device, seed=slider("Seed of the training", 0, 0, 9))
    widget.remembers = False
    return widget
