"""Compare staleness mitigations: the widget of chapter 9, and its curves for runs of your own."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from mini_lib.course.contender import Contender, ContenderResult, names_of
from mini_lib.course.device import Device
from mini_lib.course.experiment import Progress
from mini_lib.course.metrics import ACCURACY, LOSS
from mini_lib.course.settings import Settings
from mini_lib.course.tasks import Task
from mini_lib.viz.contest import ContestWidget
from mini_lib.viz.curves import curves_figure

# With the learning rates and the momenta that the widget's own tuning picks on Fashion-MNIST.
SGD_THREE_WAYS = (
    Contender("sgd", "synchronous", rate=0.08, momentum=0.7, microbatches=8),
    Contender("sgd", "stale", rate=0.08, momentum=0),
    Contender("sgd", "gap-aware", rate=0.32, momentum=0),
)


def remedies_widget(
    contenders: Sequence[Contender] | None = None, device: Device = None, *, task: Task | None = None
) -> ContestWidget:
    """A widget that trains and compares these configurations. The reader can edit them and add others.

    It offers the course's two tasks, unless it is given one from `make_task`. By default it compares synchronous,
    stale and Gap-Aware SGD.
    """
    if contenders is None:
        contenders = SGD_THREE_WAYS
        if task:
            contenders = [Contender("sgd", usual.remedy, stages=min(8, task.layers)) for usual in contenders]
    return ContestWidget(contenders, device, task)


def comparison_figure(runs: Sequence[Progress], microbatches: int = 8) -> Figure:
    """The widget's curves, for runs from `train` or `sweep`. Synchronous ones are timed with `microbatches`.

    Runs that differ only in their seed share a line. A seed that comes a second time starts another line.
    """
    if not runs:
        raise ValueError("runs is empty. Pass what `train` or `sweep` returned.")
    seen: Counter[Settings] = Counter()
    groups: dict[tuple[Settings, int], list[Progress]] = defaultdict(list)
    for run in runs:
        settings = run.settings
        if settings.method == "synchronous":  # micro-batches change its time, and not its result
            run = replace(run, settings=replace(settings, microbatches=microbatches))
        seen[settings] += 1
        groups[replace(settings, seed=0), seen[settings]].append(run)
    contenders = [
        Contender(
            shared.optimizer, shared.method, shared.rate, shared.momentum, shared.stages, shared.microbatches
        )
        for shared, _ in groups
    ]
    metric = LOSS if any(math.isnan(accuracy) for run in runs for accuracy in run.accuracies) else ACCURACY
    results = [
        ContenderResult(contender, name, seeds, metric=metric)
        for contender, name, seeds in zip(contenders, names_of(contenders), groups.values(), strict=True)
    ]
    return curves_figure(results, max(run.settings.steps for run in runs))
