"""Write results to a PNG, to SVG files and to CSV files that stand alone. docs/widgets.md describes the format."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageOps

from mini_lib.viz.result import Result, headings_of
from mini_lib.viz.series import rows_of, series_of
from mini_lib.viz.style import Rows

CSV_VERSION = 1
# What a spreadsheet would run as a formula, and the apostrophe that stops it from doing so.
FORMULA = re.compile(r"\s*[=+\-@']|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?%?")


def save_results(stem: Path, results: Mapping[str, Result], pictures: Sequence[bytes]) -> list[Path]:
    """Write the named results to `stem`-1.png and so on, with the first number that is free."""
    files = {
        ".png": _stacked(pictures),
        ".csv": _csv(results, lambda result: numbers_of(result.figure) or result.table),
    }
    if any(result.table for result in results.values()):
        files["-table.csv"] = _csv(results, lambda result: result.table)
    for name, result in results.items():
        files[".svg" if name == "latest" else f"-{name}.svg"] = _vector_figure(result)
    stem.parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        with contextlib.suppress(FileExistsError):
            return _create({Path(f"{stem}-{number}{ending}"): content for ending, content in files.items()})
        number += 1


def _create(files: Mapping[Path, bytes]) -> list[Path]:
    """Create all the files or, if one exists or cannot be written, none."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(content)
        undo.pop_all()
    return list(files)


def _stacked(pictures: Sequence[bytes]) -> bytes:
    """One PNG with the pictures one below another."""
    whole, png = Image.new("RGB", (0, 0)), io.BytesIO()
    for picture in pictures:
        image, top = Image.open(io.BytesIO(picture)), whole.height
        extra_width = max(0, image.width - whole.width)
        whole = ImageOps.expand(whole, (0, 0, extra_width, image.height), "white")
        whole.paste(image, (0, top))
    whole.save(png, "png")
    return png.getvalue()


def _vector_figure(result: Result) -> bytes:
    """The figure alone as an SVG, ready for a paper. Its caption and its device go into the file's description."""
    svg, description = io.BytesIO(), [*result.caption, getattr(result.figure, "device", "")]
    result.figure.savefig(svg, format="svg", metadata={"Description": "; ".join(filter(None, description))})
    return svg.getvalue()


def _csv(results: Mapping[str, Result], rows_from: Callable[[Result], Rows]) -> bytes:
    """A CSV file with some rows from each result.

    Every row ends with the settings that it came from, so that files can be joined and rows filtered.
    """
    bare_rows, rows = [], []
    for name, result in results.items():
        origin = {
            "[format]": CSV_VERSION,
            "[result]": name,
            "[state]": result.state,
            "[device]": getattr(result.figure, "device", ""),
            **{f"[setting] {label}": "; ".join(items) for label, items in result.settings.items()},
            "[notes]": " ".join(result.notes),
        }
        for row in rows_from(result) or [{}]:
            bare_rows.append(row)
            rows.append({**row, **origin})
            origin["[notes]"] = ""  # only the first row has them
    text, headings = io.StringIO(), headings_of(bare_rows + rows)  # the results' own columns come first
    writer = csv.writer(text)
    writer.writerow(map(_cell, headings))
    for row in rows:
        writer.writerow(_cell(row.get(heading)) for heading in headings)
    return text.getvalue().encode("utf-8-sig", "replace")  # without the mark, Excel guesses another encoding


def _cell(value: Any) -> object:
    """Format a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe in front.

    >>> import numpy as np
    >>> [_cell(value) for value in (-1.5, "-1.5", "=1+1", np.float32(0.5), None)]
    [-1.5, '-1.5', "'=1+1", 0.5, '']
    """
    plain = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or torch
    if isinstance(plain, int | float):
        return plain
    text = "" if plain is None else str(plain)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def numbers_of(figure: Figure) -> Rows:
    """The figure's own `numbers` if it has them, and otherwise those of its lines, bars, images and timelines."""
    numbers = getattr(figure, "numbers", None)
    if numbers:
        return numbers()
    return [
        {"panel": axes.get_title() or axes.get_title("left") or number, **row}
        for number, axes in enumerate(figure.axes)
        for series in series_of(axes)
        for row in rows_of(series.columns)
    ]
