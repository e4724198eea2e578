"""Draw diagrams of boxes, arrows and words, on a sheet that is 100 units wide. y runs downwards."""

from collections.abc import Iterable
from itertools import count, cycle, pairwise
from typing import Any, NamedTuple

from matplotlib.colors import to_rgba
from matplotlib.patches import FancyBboxPatch

from mini_lib.viz.style import ACTION_COLOURS, GREY, INK, MEMORY_COLOURS, new_figure

FORWARD, BACKWARD = ACTION_COLOURS["forward"], ACTION_COLOURS["backward"]
WEIGHTS, ACTIVATIONS = MEMORY_COLOURS["parameters"], MEMORY_COLOURS["activations"]

Point = tuple[float, float]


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


class Diagram:
    """A sheet to draw on, with a caption at its foot."""

    def __init__(self, height: float, caption: str = "") -> None:
        self.figure, self.axes = new_figure(size=(8, 0.08 * height), margins=(0, 0, 0, 0), grid=False)
        self.axes.set(xlim=(0, 100), ylim=(height, 0))
        self.axes.set_axis_off()
        self.say(50, height - 2.5, caption)

    def say(self, x: float, y: float, words: str, colour: str = INK, **style: Any) -> None:
        self.axes.text(x, y, words, color=colour, **{"ha": "center", "va": "center", "size": 9.5} | style)

    def title(self, x: float, y: float, words: str) -> None:
        self.say(x, y, words, ha="left", weight="bold")

    def box(
        self, x: float, y: float, width: float, height: float, words: str = "", colour: str | None = GREY
    ) -> Box:
        """Draw a box centred on (x, y), and return it for `link`.

        With no colour it is a dashed outline, for something absent or for a group.
        """
        look: dict[str, Any] = (
            {"fc": to_rgba(colour, 0.35), "ec": colour} if colour else {"fc": "none", "ec": GREY, "ls": "--"}
        )
        corner, rounding = (x - width / 2, y - height / 2), min(0.7, width / 4)
        self.axes.add_patch(
            FancyBboxPatch(corner, width, height, boxstyle=f"round,pad=0,rounding_size={rounding}", **look)
        )
        self.say(x, y, words)
        return Box(x, y, width, height)

    def arrow(self, start: Point, end: Point, colour: str = INK, bend: float = 0, style: str = "-|>") -> None:
        look = {"arrowstyle": style, "color": colour, "lw": 1.5, "shrinkA": 1, "shrinkB": 1}
        self.axes.annotate("", end, start, arrowprops=look | {"connectionstyle": f"arc3,rad={bend}"})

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
            self.box(centre, y, width, height, str(label), colour)
            for centre, label, colour in zip(count(x, width + gap), labels, cycle(colours))
        ]

    def link(
        self, path: Iterable[Box | Point], colour: str = INK, words: str = "", font: str = "sans-serif"
    ) -> None:
        """Draw an arrow from each box or point of `path` to the next, with `words` above each arrow."""
        for start, end in pairwise(Box(*place) for place in path):
            self.arrow(start.edge_towards(end), end.edge_towards(start), colour)
            self.say((start.x + end.x) / 2, start.y - 3, words, family=font)
