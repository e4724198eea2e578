"""Diagrams that are made of rows of boxes, with arrows that lead from one box to the next."""

from collections.abc import Iterable
from itertools import count, cycle, pairwise
from typing import NamedTuple

from mini_lib.viz.sketch import Point, Sketch
from mini_lib.viz.style import GREY, INK


class Box(NamedTuple):
    """The centre and the size of a box. A point is a very small box."""

    x: float
    y: float
    width: float = 0.1
    height: float = 0.1

    def edge_towards(self, other: "Box") -> Point:
        """Return the point at which a line from this box's centre to that of `other` leaves this box."""
        across, down = other.x - self.x, other.y - self.y
        fraction = 0.5 / max(abs(across) / self.width, abs(down) / self.height)
        return self.x + fraction * across, self.y + fraction * down


class Diagram(Sketch):
    """A sketch that has a caption at its foot, and that can join its boxes with arrows."""

    def __init__(self, height: float, caption: str = "") -> None:
        super().__init__(height)
        self.say(50, height - 2.5, caption)

    def node(
        self, x: float, y: float, width: float, height: float, words: str = "", colour: str | None = GREY
    ) -> Box:
        """Draw a box, and return it for `link`."""
        self.box(x, y, width, height, words, colour)
        return Box(x, y, width, height)

    def row(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        labels: Iterable[object],
        colours: Iterable[str | None],
        gap: float = 0.4,
    ) -> list[Box]:
        """Draw a box for each label, from (x, y) to the right. The colours repeat if there are too few."""
        return [
            self.node(centre, y, width, height, str(label), colour)
            for centre, label, colour in zip(count(x, width + gap), labels, cycle(colours))
        ]

    def link(
        self, path: Iterable[Box | Point], colour: str = INK, words: str = "", font: str = "sans-serif"
    ) -> None:
        """Draw an arrow from each box or point of `path` to the next, with `words` above each arrow."""
        for start, end in pairwise(Box(*place) for place in path):
            self.arrow(start.edge_towards(end), end.edge_towards(start), colour)
            self.say((start.x + end.x) / 2, start.y - 3, words, family=font)
