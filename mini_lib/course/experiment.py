"""Build a `Pipeline` from `Settings`, and train it with pauses in which it is scored."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mini_lib.course.device import pick_device
from mini_lib.course.settings import OPTIMIZERS, Settings, asked_for, lr_factor
from mini_lib.course.tasks import Task, fashion_task
from mini_lib.pipeline import Pipeline, Trace
from mini_lib.schedule import Kind


@dataclasses.dataclass(frozen=True)
class Progress:
    """A training run so far. `losses` has an entry for every update, and the other series one for each of `steps`."""

    settings: Settings
    losses: tuple[float, ...] = ()
    steps: tuple[int, ...] = ()
    accuracies: tuple[float, ...] = ()  # from 0 to 1
    # On stage 0, the stalest: the root mean square of (now - at forward), averaged over the micro-batches.
    gaps: tuple[float, ...] = ()
    scored_losses: tuple[float, ...] = ()  # on the same samples as `accuracies`
    error: str = ""  # in a comparison, what the run raised

    @property
    def diverged(self) -> bool:
        return not all(map(math.isfinite, self.losses + self.scored_losses))

    @property
    def finished(self) -> bool:
        return len(self.losses) >= self.settings.steps or self.diverged or bool(self.error)

    @property
    def accuracy(self) -> float:
        """The latest accuracy, or 0 if the run has diverged."""
        return 0.0 if self.diverged or not self.accuracies else self.accuracies[-1]

    @property
    def loss(self) -> float:
        """The latest loss on the scored samples, or infinity if the run has diverged."""
        return math.inf if self.diverged or not self.scored_losses else self.scored_losses[-1]

    def extended(
        self, losses: Iterable[float], accuracy: float, gap: float, scored_loss: float
    ) -> "Progress":
        """This run after some more updates, which had these `losses`."""
        so_far = (*self.losses, *losses)
        return dataclasses.replace(
            self,
            losses=so_far,
            steps=(*self.steps, len(so_far)),
            accuracies=(*self.accuracies, accuracy),
            gaps=(*self.gaps, gap),
            scored_losses=(*self.scored_losses, scored_loss),
        )


def make_optimizer(settings: Settings, params: Iterable[Tensor], stage: int = 0, **options: Any) -> Optimizer:
    """Make the optimizer that `settings` names, wrapped in its method. `options` go to the inner optimizer."""
    make: Any = settings.optimizer
    arguments: dict[str, Any] = {"momentum": settings.momentum}
    if callable(make):
        stages_ahead = 0 if settings.does.flush else settings.stages - 1 - stage
        arguments.update(stage=stage, delay=math.ceil(stages_ahead / settings.microbatches))
        arguments = {name: arguments[name] for name in asked_for(make)}
    else:
        if "adam" in make:
            arguments = {"betas": (float(settings.momentum), 0.999)}
        make = OPTIMIZERS[make]
    optimizer = make(params, options.pop("lr", settings.rate), **arguments | options)
    return settings.does.wrap(optimizer) if settings.does.wrap else optimizer


def make_scheduler(settings: Settings, optimizer: Optimizer) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: lr_factor(step, settings.steps))


def stage_of_weights(settings: Settings, model: nn.Sequential) -> dict[Tensor, int]:
    """The stage of each weight. A tied weight belongs to the first stage that has it."""
    owners: dict[Tensor, int] = {}
    for stage, layers in enumerate(settings.split(model)):
        for weight in layers.parameters():
            owners.setdefault(weight, stage)
    return owners


def make_pipeline(
    settings: Settings,
    model: nn.Module,
    loss_fn: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    *,
    optimizer_options: Mapping[str, Any] | None = None,
    **pipeline_options: Any,
) -> Pipeline:
    """A `Pipeline` that trains `model` as `settings` says. `pipeline_options` add to that, or overrule it."""
    stages: Any = settings.stages
    owners: dict[Tensor, int] = {}
    if isinstance(model, nn.Sequential):
        stages = settings.layers_per_stage(len(model))
        owners = stage_of_weights(settings, model)

    def optimizer(params: list[Tensor]) -> Optimizer:
        return make_optimizer(settings, params, owners.get(params[0], 0), **(optimizer_options or {}))

    arguments: dict[str, Any] = {
        "stages": stages,
        "loss_fn": loss_fn,
        "optimizer": optimizer,
        "lr_scheduler": lambda optimizer: make_scheduler(settings, optimizer),
        "schedule": "1f1b" if settings.does.flush else "async",
        "microbatches": settings.microbatches,
        "predict": settings.does.predict,
        "seed": settings.seed,
    }
    return Pipeline(model, **(arguments | pipeline_options))


class PipelineRun:
    """One run through a real `Pipeline`, which can pause after each `every` updates. `Ensemble` has the same form."""

    def __init__(self, settings: Settings, task: Task, every: int = 1, **options: Any) -> None:
        self.task, self.progress = task, [Progress(settings)]
        self.pipe = make_pipeline(settings, task.model(settings.seed), task.loss_fn, **options)
        self.traces = self.pipe.iter_fit(task.batches(settings.steps, settings.seed), every=every)

    def train_until(self, step: int) -> Iterator[None]:
        """Train until `step` updates are done, or all of them, and score the model. Yields at each pause."""
        (run,), trace = self.progress, None
        while not run.diverged and self.pipe.updates < min(step, run.settings.steps):
            trace = next(self.traces)
            yield
        if trace:
            accuracy, loss = self.task.score(self.pipe.infer((x, None) for x in self.task.scored_inputs()))
            self.progress = [run.extended(trace.losses[len(run.losses) :], accuracy, _last_gap(trace), loss)]

    def abandon(self) -> None:
        """End the run early. That finishes the batches in flight, whose errors no longer matter."""
        with contextlib.suppress(Exception):
            self.traces.close()


def train(settings: Settings, task: Task | None = None, every: int = 25, **options: Any) -> Progress:
    """Train through a `Pipeline`, and score the model after each `every` updates and after the last.

    A run that diverges ends early. The task is Fashion-MNIST unless another is given, and `options` go to
    `make_pipeline`.

    >>> train(Settings(method="synchronous", steps=30)).steps
    (25, 30)
    """
    run = PipelineRun(settings, task or fashion_task(device=pick_device()), every, **options)
    with run.pipe, contextlib.closing(run.traces):
        while list(run.train_until(run.pipe.updates + every)):  # it yields nothing once the run has ended
            pass
    return run.progress[0]


def _last_gap(trace: Trace) -> float:
    """The mean gap on stage 0, over the micro-batches of the latest update."""
    # A long run is scored many times, so this reads only the end of the trace.
    backwards = (
        event
        for event in reversed(trace.events)
        if (event.kind, event.stage, event.replica) == (Kind.BACKWARD, 0, 0)
    )
    _, latest = next(groupby(backwards, attrgetter("batch")))
    return statistics.fmean(event.gap or 0.0 for event in latest)
