"""The figures and the widget of the chapter on fine-tuning."""

import contextlib
import math
import re
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from matplotlib.figure import Figure

from mini_lib.chapters.common.plotting import (
    ROOM_FOR_TOTALS,
    Bar,
    draw_bars,
    mark_limit,
    parts_legend,
    plot_bars,
)
from mini_lib.chapters.common.running_table import MIB
from mini_lib.planner import Plan, Profile, pick_plan
from mini_lib.viz.controls import choice, option_slider, slider
from mini_lib.viz.style import INK, literal, new_figure, ran_on
from mini_lib.viz.widget import Widget

MAX_DEVICES = 4
SCHEDULES = {"1F1B": "1f1b", "GPipe": "gpipe", "zero bubble": "zero-bubble", "asynchronous": "async"}


def short_names(profile: Profile) -> list[str]:
    """Name each layer by the end of its module's path, such as "wte" or "h.3". Mark the users of a tied weight."""
    names = []
    for layer in profile.layers:
        ending = re.findall(r"\w+(?:\.\d+)*", layer.name)[-1]
        is_tied = any(len(weight.users) > 1 for weight in layer.weights)
        names.append(literal(f"{ending} (tied)" if is_tied else ending))
    return names


def plot_profile(profile: Profile) -> Figure:
    """Plot each layer's time and memory, in the first setting that was profiled."""
    times: list[Bar] = []
    sizes = []
    for index, layer in enumerate(profile.layers):
        passes = layer.passes[profile.settings[0]]
        seconds = passes.forward_seconds + passes.backward_seconds + layer.update.seconds
        times.append({"computing": 1000 * seconds})
        own = sum(weight.size for weight in layer.weights if weight.users[0] == index)
        sizes.append(
            {
                "parameters": own,
                "tied copy": sum(weight.size for weight in layer.weights) - own,
                "gradients": sum(weight.gradient for weight in layer.weights),
                "optimizer state": layer.update.state,
                "activations": passes.saved,
            }
        )
    panels = {"time of a training step (ms)": times, "memory (MiB)": _in_mebibytes(sizes)}
    figure = plot_bars("A layer's memory does not predict its time", short_names(profile), panels)
    return ran_on(figure, profile.device)


@lru_cache(maxsize=32)  # every redraw shows them all
def fastest_plans(profile: Profile, workers: int, schedule: str) -> list[Plan]:
    """The planner's choices as the budget falls, from no limit until nothing fits."""
    plans, budget = [], math.inf
    with contextlib.suppress(ValueError):
        while True:
            plans.append(pick_plan(profile, workers, budget, schedules=[schedule]))
            budget = max(plans[-1].peaks) - 1
    return plans


def plot_plan(profile: Profile, workers: int, budget: float, schedule: str) -> Figure:
    """Plot the fastest plan within `budget` MiB among those for all other budgets, and its devices' memory."""
    plan = pick_plan(profile, workers, budget * MIB, schedules=[schedule])
    figure, (times, memory) = new_figure(
        2, size=(9, 5.6), margins=(1.9, 0.2, 0.9, 1.0), spacing=(0, 0.2), sharex=True
    )
    right = ROOM_FOR_TOTALS * _on_one_device(profile)
    for count in range(1, min(MAX_DEVICES, len(profile.layers)) + 1):
        points = [_point_of(other) for other in fastest_plans(profile, count, schedule)]
        need, milliseconds = points[0]
        points.insert(0, (max(right, need), milliseconds))  # the fastest plan holds for all larger budgets
        label = f"{count} device{'s' * (count > 1)}"
        times.step(*zip(*points, strict=True), linewidth=3 if count == workers else 1, label=label)
    times.plot(*_point_of(plan), "o", color=INK, gid="the chosen plan")
    times.set(ylabel="simulated time\nof a step (ms)", ylim=(0, None))
    times.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)

    names = short_names(profile)
    spans = pairwise([0, *accumulate(plan.arguments["stages"])])
    labels = ["\nto ".join(dict.fromkeys([names[start], names[end - 1]])) for start, end in spans]
    draw_bars(memory, labels, _in_mebibytes(plan.memory), "memory per device (MiB)")
    parts_legend(figure, plan.memory)
    mark_limit(times, budget, "")
    mark_limit(memory, budget, "budget")
    memory.set_xlim(0, right)
    chosen = "microbatches={microbatches}, recompute={recompute}".format(**plan.arguments)
    figure.suptitle(f"The dot is the fastest plan found within the budget\n{chosen}")
    return ran_on(figure, profile.device)


def plan_widget(profile: Profile) -> Widget:
    """Make a widget that picks the fastest plan within a budget. It opens at the chapter's own settings."""
    whole, most = _on_one_device(profile), min(MAX_DEVICES, len(profile.layers))
    budgets = {percent: float(f"{whole * percent / 100:.3g}") for percent in range(20, 125, 5)}
    return Widget(
        partial(plot_plan, profile),
        workers=slider("Devices", min(2, most), 1, most),
        budget=option_slider("Budget (MiB per device)", list(budgets.values()), budgets[85]),
        schedule=choice("Schedule", SCHEDULES),
    )


def _on_one_device(profile: Profile) -> float:
    """The MiB that the fastest plan for one device needs."""
    return fastest_plans(profile, 1, "1f1b")[0].peaks[0] / MIB


def _point_of(plan: Plan) -> tuple[float, float]:
    """The MiB on a plan's fullest device, and the milliseconds of its step."""
    return max(plan.peaks) / MIB, 1000 * plan.seconds


def _in_mebibytes(bars: Iterable[Bar]) -> list[Bar]:
    return [{kind: size / MIB for kind, size in bar.items()} for bar in bars]
