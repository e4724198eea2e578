"""Plot the memory of a training step over time and by kind, for chapter 01 and for the reader's own model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import nn

from mini_lib.course.device import Device, pick_device
from mini_lib.course.readers_step import LossFn, by_class, choose, likely_blocks, recomputing, training_copy
from mini_lib.course.recomputation import make_state, watch_memory
from mini_lib.memory import MemoryLog
from mini_lib.viz.controls import Control, choice, multi_choice, text, toggle
from mini_lib.viz.series import add_series, rows_of
from mini_lib.viz.style import (
    INK,
    MEMORY_COLOURS,
    WINE,
    CourseFigure,
    Rows,
    literal,
    new_figure,
)
from mini_lib.viz.widget import Drawing, RunWidget

MIB = 2**20
UNITS = {"MiB": MIB, "KiB": 2**10, "bytes": 1}
OPTIMIZERS = {"Adam": torch.optim.Adam, "SGD": torch.optim.SGD}
ALLOCATOR_STYLES: dict[str, dict[str, Any]] = {
    "allocated": {"color": INK, "linewidth": 1},
    "reserved": {"color": WINE, "linewidth": 1.5, "linestyle": "--"},
}
# What changes least goes at the bottom.
STACKING_ORDER = ["parameters", "optimizer state", "stashed weights", "gradients", "activations"]


def plot_memory(logs: Mapping[str, MemoryLog | None]) -> CourseFigure:
    """One panel of bytes over time for each titled log, all on the same scales. None leaves one empty.

    Each log's time starts from zero. Lines show an allocator's bytes.
    """
    figure, _ = new_figure(
        1,
        len(logs),
        size=(8, 3.2),
        margins=(0.75, 0.2, 0.55, 0.7),
        spacing=(0.1, 0),
        sharex=True,
        sharey=True,
    )
    unit = _unit(logs)
    for axes, (title, log) in zip(figure.axes, logs.items(), strict=True):
        if log:
            _draw_log(axes, log, unit)
            title += f": peak {log.peak / UNITS[unit]:.1f} {unit}"
        else:
            axes.update_datalim([(0, 0), (1, 1)])  # round limits, if all the panels are empty
        axes.set_title(literal(title), fontsize=11)
    for axes in figure.axes:
        axes.set(xlabel="time under the meter (ms)", xlim=(0, None))
        axes.set(ylabel=f"memory ({unit})", ylim=(0, None))
        axes.label_outer()
    _add_legend(figure, [log for log in logs.values() if log])
    figure.numbers = lambda: [row for title, log in logs.items() if log for row in _samples(title, log)]
    return figure


def _add_legend(figure: Figure, logs: Sequence[MemoryLog]) -> None:
    """Name all that any of the logs has, or every kind of memory if nothing has been measured yet."""
    kinds = [kind for kind in STACKING_ORDER if any(log.peak_of(kind) for log in logs)] or STACKING_ORDER
    handles: list[Any] = [Patch(color=MEMORY_COLOURS[kind], label=kind) for kind in kinds]
    if any(log.allocated for log in logs):
        handles += [Line2D([], [], label=name, **style) for name, style in ALLOCATOR_STYLES.items()]
    figure.legend(
        handles=handles, loc="upper center", ncols=7, frameon=False, columnspacing=1, handlelength=1.4
    )


def _unit(logs: Mapping[str, MemoryLog | None]) -> str:
    """The largest unit in which every peak is at least 1."""
    lowest = min((log.peak for log in logs.values() if log), default=MIB)
    return next((name for name, size in UNITS.items() if size <= lowest), "bytes")


def _milliseconds(log: MemoryLog) -> np.ndarray:
    return 1000 * np.subtract(log.times, log.times[0])


def _allocator_lines(log: MemoryLog) -> dict[str, Sequence[int]]:
    return {"allocated": log.allocated, "reserved": log.reserved} if log.allocated else {}


def _samples(title: str, log: MemoryLog) -> Rows:
    """The rows that Save writes for one log."""
    sizes = {f"{name} (bytes)": series for name, series in {**log.by_kind, **_allocator_lines(log)}.items()}
    return rows_of({"panel": [title] * len(log.times), "time (ms)": _milliseconds(log).tolist(), **sizes})


def _draw_log(axes: Axes, log: MemoryLog, unit: str) -> None:
    """Stack the kinds of memory that a log has, and draw an allocator's bytes over them."""
    times = _milliseconds(log)
    kinds = list(filter(log.peak_of, STACKING_ORDER)) or STACKING_ORDER
    sizes = {f"{kind} ({unit})": np.divide(log.by_kind[kind], UNITS[unit]) for kind in kinds}
    colours = [MEMORY_COLOURS[kind] for kind in kinds]
    axes.stackplot(times, *sizes.values(), colors=colours, step="post", linewidth=0)
    for name, series in _allocator_lines(log).items():
        axes.step(times, np.divide(series, UNITS[unit]), where="post", **ALLOCATOR_STYLES[name])
    # Each sample holds until the next.
    boxes = np.column_stack([times, 0 * times, [*times[1:], times[-1]], sum(sizes.values())])
    add_series(axes, boxes, {"time (ms)": times, **sizes})


def memory_view(
    model: nn.Module, batch: Any, loss_fn: LossFn = F.cross_entropy, *, device: Device = None
) -> RunWidget:
    """The memory of a training step of any model, plain and with the modules that you choose recomputed.

    `batch` is (inputs, target), and the loss is `loss_fn(output, target)`. The work is done on a copy.
    """
    device = pick_device(device)
    work, modules = training_copy(model, batch, loss_fn, device)
    if not any(parameter.requires_grad for parameter in work.model.parameters()):
        raise ValueError("model has no parameter that requires a gradient, so there is nothing to train.")

    def run(classes: Sequence[str], names: str, optimizer: str, offload: bool = False) -> Iterator[Drawing]:
        logs: dict[str, MemoryLog | None] = {"Plain": None, "Recomputed": None}
        notes: list[str] = []
        picture = partial(_plot_steps, logs, notes)
        yield picture
        chosen = choose(modules, classes, names)
        listed = shorten(", ".join(chosen), 200) or "nothing"
        notes.append(f"Recomputed: {listed}. That is {len(chosen)} in all.")
        step_optimizer = idle_optimizer(optimizer, work.model)
        for title in logs:
            try:
                with nullcontext(work) if title == "Plain" else recomputing(work, chosen, offload) as step:
                    for log in watch_memory([step], step_optimizer):
                        logs[title] = log
                        yield picture
            except torch.OutOfMemoryError:  # this is just when recomputation is needed, so continue
                logs[title] = None
                notes.append(f"The {title.lower()} step ran out of memory.")
                yield picture
            finally:
                step_optimizer.zero_grad()

    classes = {f"{name} ({len(members)})": name for name, members in by_class(modules).items()}
    return RunWidget(
        run,
        device,
        classes=multi_choice("Recompute each", classes, likely_blocks(modules)),
        names=text("And these names, as in h.*.mlp"),
        **step_controls(device),
    )


def _plot_steps(logs: Mapping[str, MemoryLog | None], notes: Sequence[str] = ()) -> Figure:
    """`plot_memory`, with a table of each log's peaks."""
    figure, table, unit = plot_memory(dict(logs)), [], _unit(logs)
    for title, log in logs.items():
        if log:
            series = {
                "activations": log.by_kind["activations"],
                "all kinds": log.total,
                **_allocator_lines(log),
            }
            peaks = {name: max(sizes) / UNITS[unit] for name, sizes in series.items()}
            table.append({f"peak ({unit})": title, **peaks})
    if any("allocated" not in row for row in table):
        notes = [
            *notes,
            "This device has no caching allocator to read: there are no allocated or reserved bytes.",
        ]
    figure.table, figure.notes = table, list(notes)
    return figure


def idle_optimizer(name: str, model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    """An optimizer that has made its state. Its learning rate is 0, so that every run measures the same model."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = OPTIMIZERS[name](trained, lr=0, **options)
    make_state(optimizer)
    return optimizer


def step_controls(device: torch.device) -> dict[str, Control]:
    """The choice of optimizer and, on an accelerator, of offloading."""
    offload = {} if device.type == "cpu" else {"offload": toggle("Offload the kept inputs")}
    return {"optimizer": choice("Optimizer", list(OPTIMIZERS)), **offload}
