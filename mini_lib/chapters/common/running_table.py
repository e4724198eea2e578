"""The table of memory and time to which the chapters add their lines.

Each chapter runs alone, so it reads the lines of earlier chapters from the outputs that are stored in the course's
own notebooks. The cell that measured a line is therefore its only source.
"""

import html
import json
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from mini_lib.course.files import shipped_folder

MIB = 2**20
BUDGET = 80 * MIB  # for each device
LINES = "application/vnd.mini-lib.lines.v1+json"  # the part of a cell's output that later chapters read
CAPTION = (
    f"The running example, with a budget of {BUDGET // MIB} MiB for each device. Step times are relative to the "
    "plain step on the same machine: the median of several rounds, and their range."
)
HEADINGS = ("Chapter", "Technique", "Devices", "Peak per device", "Fits", "Step time", "Measured")


class Line(NamedTuple):
    """What one way to train the running example costs."""

    technique: str
    devices: int
    peak: int  # bytes, on the fullest device
    # In each round, the time of an update over that of the tour's plain step on one device
    times: list[float]
    hardware: str


class RunningTable:
    """A chapter's new lines, under the recorded lines of the chapters before it."""

    def __init__(self, chapter: int, lines: list[Line]) -> None:
        self.chapter, self.lines = chapter, lines
        self.rows = [
            HEADINGS,
            *(_cells_of(earlier, line, "recorded") for earlier, line in recorded_lines(before=chapter)),
            *(_cells_of(chapter, line, "in this run") for line in lines),
        ]

    def __repr__(self) -> str:
        return "\n".join(" | ".join(row) for row in self.rows)

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        table = f'<table><caption style="text-align: left">{CAPTION}</caption>'
        for row in self.rows:
            weight = "bold" if row is HEADINGS or row[0] == str(self.chapter) else "normal"
            cells = "".join(f'<td style="text-align: left">{html.escape(cell)}</td>' for cell in row)
            table += f'<tr style="font-weight: {weight}">{cells}</tr>'
        return {"text/html": f"{table}</table>", LINES: {"lines": [line._asdict() for line in self.lines]}}


def _cells_of(chapter: int, line: Line, when: str) -> tuple[str, ...]:
    """One row of the table, in the order of `HEADINGS`."""
    return (
        str(chapter),
        line.technique,
        str(line.devices),
        f"{line.peak / MIB:.1f} MiB",
        "yes" if line.peak <= BUDGET else "no",
        f"{median(line.times):.2f} ({min(line.times):.2f} to {max(line.times):.2f})",
        f"{when}, {line.hardware}",
    )


def recorded_lines(before: int) -> Iterator[tuple[int, Line]]:
    """The lines that are stored in the chapters before this one, each with its chapter's number."""
    for path in sorted(shipped_folder("notebooks").glob("[0-9][0-9]_*.ipynb")):
        chapter = int(path.name[:2])
        if chapter < before:
            for cell in json.loads(path.read_bytes())["cells"]:
                for output in cell.get("outputs", ()):
                    for line in output.get("data", {}).get(LINES, {}).get("lines", ()):
                        yield chapter, Line(**line)
