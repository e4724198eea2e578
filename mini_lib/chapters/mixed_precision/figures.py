"""The figures and widgets of the chapter on mixed precision."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mini_lib.chapters.mixed_precision.experiments import (
    MICROBATCH_POWERS,
    MODELS,
    SCALE_POWERS,
    GradientStudy,
    example,
    study_gradients,
)
from mini_lib.course.device import Device, pick_device
from mini_lib.course.policies import compare_policies
from mini_lib.course.precision import FORMATS
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.precision import show_policies
from mini_lib.viz.series import add_series
from mini_lib.viz.style import GREY, INK, VERMILION, dtype_colour, new_figure, pin_labels
from mini_lib.viz.widget import Widget

# float16 rounds to zero whatever is at most half of its smallest number, 2 ** -24.
FLOAT16_LOW, FLOAT16_NORMAL, FLOAT16_HIGH = -25, -14, math.log2(65520)
SMALLEST_SHOWN, LARGEST_SHOWN = -48, 42  # the ends of the histogram, as powers of two
OVERFLOW_HEIGHT = 140  # where the crosses go, above the error of 100%


def policy_widget(device: Device = None) -> Widget:
    """Make a widget that shows each operation's dtype and error under autocast, for three small models."""
    device = pick_device(device)
    traces = {
        (name, dtype): compare_policies(*example(name), dtype, device)
        for name in MODELS
        for dtype in FORMATS.values()
    }
    return show_policies(lambda dtype, model: traces[model, dtype], device, model=choice("Model", MODELS))


def scaling_figure(study: GradientStudy, scale_power: int, microbatch_power: int) -> Figure:
    """Plot the scaled gradients against float16's range, and the resulting error at each loss scale."""
    figure, (left, right) = new_figure(
        1, 2, size=(8, 3.6), margins=(0.65, 0.15, 0.55, 0.4), grid=False, width_ratios=(3, 2)
    )
    _draw_sizes(left, study.log2_sizes.numpy() + scale_power - microbatch_power)
    _draw_errors(right, study, scale_power, microbatch_power)
    for axes in figure.axes:
        pin_labels(axes, left=0.38)
    return figure


def _draw_sizes(axes: Axes, sizes: np.ndarray) -> None:
    """Draw a histogram of the gradients' log2 `sizes`, over the range that float16 can hold."""
    # The subnormal numbers have fewer digits. They lie under only one of the two bands, and so are paler.
    for low in (FLOAT16_LOW, FLOAT16_NORMAL):
        axes.axvspan(low, FLOAT16_HIGH, color=dtype_colour("float16"), alpha=0.13, linewidth=0)
    counts, edges = np.histogram(sizes, range(SMALLEST_SHOWN, LARGEST_SHOWN + 1))
    percents = 100 * counts / len(sizes)
    top = percents.max()
    axes.stairs(percents, edges, fill=True, color=GREY)
    bins = np.column_stack([edges[:-1], np.zeros_like(percents), edges[1:], percents])
    add_series(axes, bins, {"log2 from": edges[:-1], "log2 to": edges[1:], "gradients (%)": percents})
    axes.text((FLOAT16_LOW + FLOAT16_HIGH) / 2, 1.1 * top, "the range of float16", ha="center", va="center")
    # The tail is too thin to see, so mark its end.
    axes.plot(sizes.max(), 0.04 * top, "v", color=INK, gid="marker of the largest")
    axes.set(xlabel="log2 of a scaled gradient", xlim=(SMALLEST_SHOWN, LARGEST_SHOWN))
    axes.set(ylabel="gradients (%)", ylim=(0, 1.2 * top), xticks=[FLOAT16_LOW, FLOAT16_NORMAL, 0, 16])
    lost, infinite = _percentage(sizes <= FLOAT16_LOW), _percentage(sizes >= FLOAT16_HIGH)
    axes.set_title(f"In float16, {lost} become zero and {infinite} infinite", size=10)


def _draw_errors(axes: Axes, study: GradientStudy, scale_power: int, microbatch_power: int) -> None:
    """Draw each format's error in the weights' gradient by loss scale. A cross marks an overflow."""
    for name, errors in study.errors.items():
        percents = np.array([100 * errors[power - microbatch_power] for power in SCALE_POWERS])
        axes.plot(SCALE_POWERS, percents, ".-", color=dtype_colour(name), label=name)
        crosses = np.where(np.isfinite(percents), np.nan, OVERFLOW_HEIGHT)
        axes.scatter(SCALE_POWERS, crosses, s=16, color=dtype_colour(name), marker="x")
    axes.axvline(scale_power, color=INK, linewidth=1)
    axes.set(xlabel="log2 of the loss scale", ylabel="error of the weights' gradient (%)", ylim=(0.02, 200))
    axes.set_yscale("log")
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(loc="center right", frameon=False)
    error = study.errors["float16"][scale_power - microbatch_power]
    axes.set_title(f"float16 is off by {error:.2%}" if math.isfinite(error) else "float16 overflows", size=10)


def _percentage(chosen: np.ndarray) -> str:
    """Format the fraction of True entries. It is never rounded to zero, since one infinity spoils an update."""
    if not chosen.any():
        return "none"
    return f"{chosen.mean():.1%}" if chosen.mean() >= 0.001 else "<0.1%"


def scaling_widget(device: Device = None) -> Widget:
    """Make a widget for choosing a loss scale."""
    device = pick_device(device)
    counts = {f"{2**power:,}": power for power in MICROBATCH_POWERS}
    return Widget(
        partial(scaling_figure, study_gradients(device)),
        device,
        scale_power=slider("log2 of the loss scale", 0, 0, SCALE_POWERS[-1], SCALE_POWERS.step),
        microbatch_power=option_slider("Micro-batches of 256 tokens", counts, 12),
    )


def loss_figure(losses: Mapping[str, Sequence[float]]) -> Figure:
    """Plot the losses of three runs: in float32, in bfloat16 with master weights, and in bfloat16 alone."""
    figure, axes = new_figure()
    exact, mixed, half = losses.items()
    axes.plot(exact[1], label=exact[0], color=dtype_colour("float32"), linewidth=6, alpha=0.35)
    axes.plot(mixed[1], "--", label=mixed[0], color=dtype_colour("bfloat16"))
    axes.plot(half[1], label=half[0], color=VERMILION)
    axes.set(
        xlabel="update",
        ylabel="training loss",
        title="bfloat16 keeps up with float32 only with master weights",
    )
    axes.legend(frameon=False)
    return figure
