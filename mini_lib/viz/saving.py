"""Write results to a PNG and to CSV files that stand alone. docs/widgets.md describes the format."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from PIL import Image

from mini_lib.viz.result import Result, headings_of
from mini_lib.viz.style import Rows

CSV_VERSION = 1
# What a spreadsheet would run as a formula, and the apostrophe that stops it from doing so.
FORMULA = re.compile(r"\s*[=+\-@']|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?%?")


def save_results(stem: Path, results: Mapping[str, Result], pictures: Sequence[bytes]) -> list[Path]:
    """Write the named results to `stem`-1.png and so on, with the first number that is free."""
    files = {".png": _stacked(pictures), ".csv": _csv(results, "numbers")}
    if any(result.table for result in results.values()):
        files["-table.csv"] = _csv(results, "table")
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        name = f"{stem.name}-{next(numbers)}"
        with contextlib.suppress(FileExistsError):
            return _create({stem.parent / (name + ending): content for ending, content in files.items()})


def _create(files: Mapping[Path, bytes]) -> list[Path]:
    """Make all the files, or none."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()
    return list(files)


def _stacked(pictures: Sequence[bytes]) -> bytes:
    images = [Image.open(io.BytesIO(picture)) for picture in pictures]
    *tops, height = itertools.accumulate((image.height for image in images), initial=0)
    whole, png = Image.new("RGB", (max(image.width for image in images), height), "white"), io.BytesIO()
    for image, top in zip(images, tops, strict=True):
        whole.paste(image, (0, top))
    whole.save(png, "png")
    return png.getvalue()


def _csv(results: Mapping[str, Result], part: str) -> bytes:
    """Every row ends with where it came from, so that files can be joined and rows filtered."""
    data: list[Mapping[str, object]] = []
    origins: list[Mapping[str, object]] = []
    for name, result in results.items():
        rows = result.table if part == "table" else numbers_of(result.figure) or result.table
        origin = {
            "[format]": CSV_VERSION,
            "[result]": name,
            "[state]": result.state,
            "[device]": getattr(result.figure, "device", ""),
            **{f"[setting] {label}": "; ".join(items) for label, items in result.settings.items()},
        }
        for number, row in enumerate(rows or [{}]):
            data.append(row)
            origins.append(origin | {"[notes]": "" if number else " ".join(result.notes)})
    text, headings = io.StringIO(), headings_of(data) + headings_of(origins)
    writer = csv.writer(text)
    writer.writerow(map(_cell, headings))
    for row, source in zip(data, origins, strict=True):
        writer.writerow(_cell(source.get(heading, row.get(heading))) for heading in headings)
    return text.getvalue().encode("utf-8-sig", "replace")  # without the mark, Excel guesses another encoding


def _cell(value: Any) -> object:
    """A number as it is, and text so that it stays text.

    >>> [_cell(value) for value in (-1.5, "-1.5", "=1+1", np.float32(0.5), None)]
    [-1.5, '-1.5', "'=1+1", 0.5, '']
    """
    plain = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or torch
    if isinstance(plain, int | float):
        return plain
    text = "" if plain is None else str(plain)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def numbers_of(figure: Figure) -> Rows:
    """The rows that the figure gives, or else those of its lines, bars, images and timelines."""
    if numbers := getattr(figure, "numbers", None):
        return numbers()
    return [
        {"panel": axes.get_title() or axes.get_title("left") or number, **row}
        for number, axes in enumerate(figure.axes)
        for row in _drawn(axes)
    ]


def _drawn(axes: Axes) -> Iterator[Mapping[str, object]]:
    across, up = axes.get_xlabel() or "x", axes.get_ylabel() or "y"
    if across == up:
        across, up = f"{across} (x)", f"{up} (y)"
    for number, line in enumerate(axes.lines):
        if line.get_transform() is axes.transData:  # which a reference line's is not
            series = _name(line, f"line {number}")
            yield from ({"series": series, across: x, up: y} for x, y in np.asarray(line.get_xydata()))
    for number, bars in enumerate(each for each in axes.containers if isinstance(each, BarContainer)):
        for bar, length in zip(bars, np.asarray(bars.datavalues), strict=True):
            x, y = bar.get_center()
            x, y = (x, length) if bars.orientation == "vertical" else (length, y)
            yield {"series": _name(bars, f"bars {number}"), across: x, up: y}
    for image in axes.images:
        values: np.ndarray = np.ma.filled(np.ma.asarray(image.get_array(), float), np.nan)
        for row, column in np.ndindex(values.shape[:2]):
            yield {"series": "image", "row": row, "column": column, "value": values[row, column]}
    for collection in axes.collections:
        yield from getattr(collection, "numbers", list)()


def _name(artist: Any, otherwise: str) -> str:
    """The label as it was before `style.literal`. matplotlib's own start with an underscore."""
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label.lstrip("\N{ZERO WIDTH SPACE}").replace(r"\$", "$")
