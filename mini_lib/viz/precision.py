"""Plot the dtype and the error of each op under autocast, for chapter 02 and for the reader's own model."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import nn

from mini_lib.course.device import Device, pick_device
from mini_lib.course.policies import Policies, Row, compare_policies, few_rows, one_by_one, worst_error
from mini_lib.course.precision import FORMATS
from mini_lib.course.readers_step import LossFn, training_copy
from mini_lib.precision import TracedOp, best_half_dtype, native_half_dtypes
from mini_lib.viz.bars import corners_of
from mini_lib.viz.controls import Control, choice
from mini_lib.viz.series import add_series
from mini_lib.viz.style import CourseFigure, Rows, dtype_colour, literal, new_figure
from mini_lib.viz.widget import Widget

LONGEST_LABEL = 46
CUDNN_OPS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def policy_figure(policies: Policies) -> CourseFigure:
    """Plot a row for each op: the dtype of its result on the CPU and on CUDA, and the error that it adds."""
    rows = few_rows(policies)
    labels = [_label(row) for row in rows]
    columns = {"CPU": [row.cpu for row in rows], policies.accelerator: [row.cuda for row in rows]}
    measured = list(columns)[: 1 + policies.cuda_measured]
    height = max(len(rows), 1)
    room_for_labels = 0.3 + 0.062 * max(map(len, labels), default=0)  # inches
    figure, (table, *panels) = new_figure(
        1,
        1 + len(measured),
        size=(8, 0.9 + 0.21 * height),
        margins=(room_for_labels, 0.1, 0.35, 0.5),
        spacing=(0.08, 0),
        width_ratios=None if policies.cuda_measured else (2, 3),
    )
    for axes in figure.axes:  # the bars carry their values, and ticks are slow to draw
        axes.set_axis_off()
        axes.set_ylim(height - 0.5, -0.5)
    for y, label in enumerate(labels):
        table.text(-0.05, y, label, ha="right", va="center", fontsize=8)
    for left, (name, column) in enumerate(columns.items()):
        heading = f"{name}\n({'measured' if name in measured else 'traced'})"
        table.text(left + 0.48, -0.6, heading, ha="center", va="bottom", fontsize=8)
        _draw_dtypes(table, column, left, [0.96] * len(rows))
    table.set_xlim(0, 2)
    ops = policies.cpu + policies.cuda
    widest = max([0.003, *(op.error for op in ops if op.error and op.error < math.inf)])
    for axes, name in zip(panels, measured, strict=True):
        _draw_errors(axes, columns[name], 100 * widest)
        axes.text(0, -0.6, f"Error of the operation\non {name}", va="bottom", fontsize=8)
    handles = [Patch(color=dtype_colour(dtype), label=dtype) for dtype in _dtypes(ops)]
    figure.legend(handles=handles, loc="lower center", ncols=4, frameon=False, fontsize=9, borderpad=0)
    figure.notes = _policy_notes(policies, rows)
    figure.numbers = functools.partial(_policy_numbers, policies)
    return figure


def _label(row: Row) -> str:
    label, count = row.label.replace(".branch", ""), max(len(row.cpu), len(row.cuda))
    if count > 1:
        label += f" \N{MULTIPLICATION SIGN}{count}"
    return literal(label if len(label) <= LONGEST_LABEL else f"…{label[1 - LONGEST_LABEL :]}")


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtypes(ops: Sequence[TracedOp]) -> list[str]:
    return sorted({_name_of(op.outputs[0]) for op in ops})


def _draw_dtypes(axes: Axes, column: list[list[TracedOp]], left: float, widths: list[float]) -> None:
    """Draw a box of the given width in each row, divided equally between the dtypes of that row's ops."""
    boxes, names, errors = [], [], []
    for y, ops in enumerate(column):
        dtypes, error = _dtypes(ops), worst_error(ops)
        for start, end in pairwise(np.linspace(left, left + widths[y], len(dtypes) + 1)):
            boxes.append((start, y - 0.43, end, y + 0.43))
            errors.append("none" if error is None else 100 * error)
        names += dtypes
    axes.add_collection(PolyCollection(corners_of(boxes), facecolors=list(map(dtype_colour, names))))
    add_series(axes, boxes, {"series": names, "error (%)": errors})


def _draw_errors(axes: Axes, column: list[list[TracedOp]], widest: float) -> None:
    """Draw a bar for each row's worst error, in percent. One that is not finite is `widest` long."""
    lengths = []
    for y, ops in enumerate(column):
        error = worst_error(ops)
        lengths.append(min(100 * (error or 0), widest))
        if ops:
            axes.text(lengths[y], y, f" {_error_text(error)}", va="center", fontsize=8)
    _draw_dtypes(axes, column, 0, lengths)
    axes.set_xlim(0, 1.5 * widest)


def _error_text(error: float | None) -> str:
    if error is None:
        return "random"
    if error == math.inf:
        return "not finite"
    return f"{100 * error:#.2g}%" if error > 1e-6 else ""  # less is float32's own rounding


def _policy_notes(policies: Policies, rows: list[Row]) -> list[str]:
    notes = list(policies.failures)
    if not rows:
        notes.append("No operation here computes a floating-point result.")
    if any(len(row.cpu) > 1 for row in rows):
        notes.append(
            f"{len(policies.cpu)} operations share these lines. A line shows all its dtypes, and its worst error."
        )
    if not policies.cuda_measured and any(op.name in CUDNN_OPS for op in policies.cuda):
        notes.append("The trace cannot see into cuDNN, which runs a recurrent layer in half precision.")
    return notes


def _policy_numbers(policies: Policies) -> Rows:
    return [
        {
            "module": op.module,
            "op": op.name,
            "device": device,
            "how": "measured" if device == "CPU" or policies.cuda_measured else "traced",
            "dtype": _name_of(op.outputs[0]),
            "error (%)": None if op.error is None else 100 * op.error,
        }
        for row in one_by_one(policies)
        for device, ops in (("CPU", row.cpu), (policies.accelerator, row.cuda))
        for op in ops
    ]


def dtype_view(
    model: nn.Module, batch: Any, loss_fn: LossFn = F.cross_entropy, *, device: Device = None
) -> Widget:
    """The dtype and the error of each op in any model's forward pass and loss, under autocast.

    `batch` is (inputs, target), and the loss is `loss_fn(output, target)`. The work is done on a copy.
    """
    device = pick_device(device)
    work, _ = training_copy(model, batch, loss_fn, device)
    inputs, target = work.batch

    @functools.cache
    def trace(dtype: torch.dtype) -> Policies:
        return compare_policies(work.model, inputs, dtype, device, (work.loss_fn, target))

    parts = {"(the whole model)": ""} | {name: name for name in trace(best_half_dtype(device)).parts()}
    return show_policies(
        lambda dtype, part: trace(dtype).inside(part), device, part=choice("Look inside", parts)
    )


def show_policies(trace: Callable[..., Policies], device: torch.device, **controls: Control) -> Widget:
    """A widget that plots `trace(dtype, **settings)`, with a menu for the dtype beside `controls`."""

    def draw(dtype: str, **settings: str) -> Figure:
        figure = policy_figure(trace(FORMATS[dtype], **settings))
        if device.type == "cuda" and FORMATS[dtype] not in native_half_dtypes(device):
            note = f"This GPU only emulates {dtype}, so it would not train faster in it."
            figure.notes = [*figure.notes, note]
        return figure

    menu = choice("Autocast to", list(FORMATS), _name_of(best_half_dtype(device)))
    return Widget(draw, device, **controls, dtype=menu)
