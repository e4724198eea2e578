"""Figures and widgets for the chapter on mixed precision."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mini_lib.course.precision import (
    BATCH_TOKENS,
    FORMATS,
    MODELS,
    SCALE_POWERS,
    GradientStudy,
    Policies,
    compare_policies,
    example,
)
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.style import GREY, INK, dtype_colour, literal, new_figure, pin_labels
from mini_lib.viz.widget import Widget

# float16 rounds to zero whatever is at most half of its smallest number, 2 ** -24.
FLOAT16_LOW, FLOAT16_NORMAL, FLOAT16_HIGH = -25, -14, math.log2(65520)
SIZE_LIMITS = (-48, 40)


def policy_figure(policies: Policies) -> Figure:
    """A row for each op: the dtype of its result on the CPU and on CUDA, and the error that it adds."""
    count = len(policies.cpu)
    names = [
        f"{op.module.replace('.branch', '')}:  {op.name}" if op.module else op.name for op in policies.cpu
    ]
    room_for_names = 0.25 + 0.06 * max(map(len, names))  # inches
    figure, (table, bars) = new_figure(
        1,
        2,
        size=(8, 1.3 + 0.23 * count),
        margins=(room_for_names, 0.25, 0.55, 0.5),
        spacing=(0.08, 0),
        grid=False,
        width_ratios=(2, 3),
    )
    table.set(xlim=(0, 2), ylim=(count - 0.5, -0.5))
    table.set_axis_off()
    headings = ("CPU\n(measured)", f"CUDA\n({'measured' if policies.cuda_measured else 'traced'})")
    dtypes = [[op.outputs[0] for op in ops] for ops in (policies.cpu, policies.cuda)]
    for left, (heading, column) in enumerate(zip(headings, dtypes, strict=True)):
        table.text(left + 0.48, -0.6, heading, ha="center", va="bottom", fontsize=9)
        colours = to_rgba_array([dtype_colour(dtype) for dtype in column])
        table.pcolormesh(
            [left, left + 0.96], np.arange(count + 1) - 0.5, colours[:, None], edgecolors="white"
        )
    for row, name in enumerate(names):
        table.text(-0.05, row, literal(name), ha="right", va="center", fontsize=8)
    shown = {str(dtype).removeprefix("torch."): dtype_colour(dtype) for column in dtypes for dtype in column}
    patches = [Patch(color=colour, label=name) for name, colour in sorted(shown.items())]
    table.legend(handles=patches, loc="upper right", bbox_to_anchor=(1, 0), ncols=2, frameon=False)

    errors = [100 * (op.error or 0) for op in policies.cpu]
    bars.hlines(range(count), 0, errors, colors=[dtype_colour(dtype) for dtype in dtypes[0]], linewidth=9)
    bars.set(ylim=table.get_ylim(), yticks=[], xlim=(0, max(0.4, 1.05 * max(errors))))
    bars.set_xlabel("error against float32 (%)")
    bars.set_title("The error that the op adds, on the CPU", fontsize=9)
    return figure


def policy_widget(activation: str = "gelu") -> Widget:
    examples = {name: example(name, activation) for name in MODELS}
    traces = {(m, f): compare_policies(*examples[m], FORMATS[f]) for m in MODELS for f in FORMATS}
    return Widget(
        lambda model, dtype: policy_figure(traces[model, dtype]),
        model=choice("Model", MODELS),
        dtype=choice("Autocast to", list(FORMATS), "bfloat16"),
    )


def scaling_figure(study: GradientStudy, scale_power: int, batch_tokens: int) -> Figure:
    """The scaled gradients against each format's range, and the error that the weights' gradient has."""
    figure, (left, right) = new_figure(
        1,
        2,
        size=(8, 3.6),
        margins=(0.6, 0.15, 0.55, 0.4),
        spacing=(0.25, 0),
        grid=False,
        width_ratios=(3, 2),
    )
    power = study.power(scale_power, batch_tokens)
    sizes = study.log2_sizes.numpy() + power
    counts, edges = np.histogram(sizes, bins=SIZE_LIMITS[1] - SIZE_LIMITS[0], range=SIZE_LIMITS)
    shares = 100 * counts / len(sizes)
    top = max(shares.max(), 1)
    left.stairs(shares, edges, fill=True, color=GREY, zorder=2)
    half = dtype_colour(torch.float16)
    left.axvspan(FLOAT16_LOW, FLOAT16_NORMAL, ymax=1.24 / 1.4, color=half, alpha=0.1, linewidth=0)
    left.axvspan(FLOAT16_NORMAL, FLOAT16_HIGH, ymax=1.24 / 1.4, color=half, alpha=0.25, linewidth=0)
    left.text((FLOAT16_LOW + FLOAT16_HIGH) / 2, 1.12 * top, "float16", ha="center", va="center")
    left.axhspan(1.24 * top, 1.4 * top, color=dtype_colour(torch.bfloat16), alpha=0.3, linewidth=0)
    left.text(np.mean(SIZE_LIMITS), 1.315 * top, "← bfloat16 and float32 →", ha="center", va="center")
    left.set(xlim=SIZE_LIMITS, ylim=(0, 1.4 * top), xticks=[-40, FLOAT16_LOW, FLOAT16_NORMAL, 0, 16, 32])
    left.set(xlabel="log2 of a scaled gradient's size", ylabel="share of gradients (%)")
    lost, infinite = 100 * np.mean(sizes <= FLOAT16_LOW), 100 * np.mean(sizes >= FLOAT16_HIGH)
    left.set_title(f"In float16, {lost:.1f}% become zero and {infinite:.1f}% infinite", fontsize=10)

    for name, errors in study.errors.items():
        curve = np.array([errors[study.power(each, batch_tokens)] for each in SCALE_POWERS])
        right.plot(SCALE_POWERS, np.log10(curve), ".-", color=dtype_colour(name), label=name)
        overflows = np.array(SCALE_POWERS)[~np.isfinite(curve)]
        right.plot(overflows, np.full(len(overflows), 0.15), "x", color=dtype_colour(name), markersize=4)
    right.axvline(scale_power, color=INK, linewidth=1)
    right.set_yticks([-3, -2, -1, 0], ["0.1", "1", "10", "100"])
    right.set(xlabel="log2 of the loss scale", ylabel="error of the weights' gradient (%)")
    right.set(xlim=(-1, SCALE_POWERS[-1] + 1), ylim=(-3.7, 0.3))
    error = study.errors["float16"][power]
    verdict = f"is off by {100 * error:.2f}%" if math.isfinite(error) else "overflows"
    right.set_title(f"float16 {verdict}", fontsize=10)
    right.legend(loc=(0.52, 0.62), fontsize=9)
    left.locator_params("y", nbins=3)
    for axes in (left, right):
        pin_labels(axes, left=0.38)
    return figure


def scaling_widget(study: GradientStudy) -> Widget:
    return Widget(
        lambda **settings: scaling_figure(study, **settings),
        scale_power=slider("log2 of the loss scale", 0, SCALE_POWERS[0], SCALE_POWERS[-1], SCALE_POWERS.step),
        batch_tokens=option_slider("Tokens in the whole batch", {f"{n:,}": n for n in BATCH_TOKENS}, 2**20),
    )


def loss_figure(losses: Mapping[torch.dtype, Sequence[float]]) -> Figure:
    """The loss of a run in each dtype, and how far the half-precision runs are from the float32 one."""
    figure, (left, right) = new_figure(1, 2, size=(8, 3))
    for (dtype, values), dashes in zip(losses.items(), ("-", "--", ":"), strict=False):
        left.plot(values, dashes, color=dtype_colour(dtype), label=str(dtype).removeprefix("torch."))
        if dtype != torch.float32:
            right.plot(np.subtract(values, losses[torch.float32]), dashes, color=dtype_colour(dtype))
    left.set(xlabel="update", ylabel="training loss (nats)")
    right.set(xlabel="update", ylabel="loss minus float32's (nats)")
    left.legend(frameon=False)
    return figure
