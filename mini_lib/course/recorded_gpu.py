"""The figures that were recorded on a real GPU, and tables that set the reader's own beside them."""

import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from statistics import median

from mini_lib.course.device import Device, device_name, pick_device
from mini_lib.course.measurements import MEASUREMENTS, Measurement

# `scripts/record_gpu.py` checks this file, and puts it here.
RECORDED = Path(__file__).with_name("recorded_gpu.json")


def compare_with_recorded(name: str, device: Device = None) -> None:
    """Take one of the `MEASUREMENTS` on this device, and print it beside a real GPU's, if that has been recorded."""
    device = pick_device(device)
    columns = {f"{device_name(device)} (here)": MEASUREMENTS[name](device)}
    if RECORDED.exists():
        record = json.loads(RECORDED.read_bytes())
        if name in record["measurements"]:
            columns[f"{record['card']} (recorded)"] = Measurement(**record["measurements"][name])
    for heading, measurement in columns.items():
        print(f"{heading}: {measurement.setup}.")
    print(f"\n{table(columns)}")


def table(columns: Mapping[str, Measurement]) -> str:
    """A Markdown table with a column for each measurement, padded so that it also reads well as plain text.

    >>> print(table({"CPU": Measurement("", {"Step (ms)": [2.0, 5.0, 3.0], "sum": "float16"})}))
    | Figure    | CPU        |
    | --------- | ---------- |
    | Step (ms) | 3 (2 to 5) |
    | sum       | float16    |
    """
    by_column = [measurement.figures for measurement in columns.values()]
    lines = [["Figure", *columns]]
    for label in dict.fromkeys(chain(*by_column)):
        lines.append([label, *(_cell(figures.get(label, "")) for figures in by_column)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(figure: str | list[float]) -> str:
    """Format a figure: a word as it is, and numbers as their median with their range."""
    if isinstance(figure, str):
        return figure
    spread = f" ({_number(min(figure))} to {_number(max(figure))})" if len(figure) > 1 else ""
    return _number(median(figure)) + spread


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
