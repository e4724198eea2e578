"""Train many runs: batched where that can be done, and otherwise one by one through `Pipeline`."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby, islice

import torch
from torch import nn

from mini_lib.course.arguments import require_integers
from mini_lib.course.data import IGNORED_TARGET
from mini_lib.course.device import pick_device, sized
from mini_lib.course.ensemble import Ensemble
from mini_lib.course.experiment import PipelineRun, Progress
from mini_lib.course.settings import Settings
from mini_lib.course.stack import shared_by
from mini_lib.course.tasks import Task, fashion_task

MOST_IN_ENSEMBLE = 32  # More than this gains nothing, since the stacks outgrow the processor's cache.
MOST_ON_A_GPU = 256


def sweep(runs: Iterable[Settings], task: Task | None = None) -> list[Progress]:
    """Train every run, and score it once, at the end. The results are in the order of `runs`.

    >>> slow, fast = sweep([Settings(rate=1e-5, steps=20), Settings(rate=0.01, steps=20)])
    >>> slow.accuracy < fast.accuracy
    True
    """
    dispatcher, results = _Dispatcher(runs, task), []
    for trainer in dispatcher.trainers():  # one at a time, so that memory does not grow with the runs
        deque(trainer.train_until(max(run.steps for run in dispatcher.runs)), maxlen=0)
        results += trainer.progress
    return dispatcher.in_order(results)


def race_in_steps(
    runs: Iterable[Settings], pauses: Iterable[int], task: Task | None = None
) -> Iterator[list[Progress] | None]:
    """Train the runs side by side, and yield them all, scored, at each number of updates in `pauses`.

    It also yields None after each update, so that the caller can stop it at once. A run that has diverged ends at
    the pause where that was found.
    """
    dispatcher = _Dispatcher(runs, task)
    trainers = list(dispatcher.trainers())
    try:
        for pause in pauses:
            require_integers(1, pauses=pause)
            for trainer in trainers:
                yield from trainer.train_until(pause)
            yield dispatcher.in_order(run for trainer in trainers for run in trainer.progress)
    finally:
        for trainer in trainers:
            if isinstance(trainer, PipelineRun):
                trainer.abandon()


class _Dispatcher:
    """Decides which runs are batched into ensembles, and which go through `Pipeline`."""

    def __init__(self, runs: Iterable[Settings], task: Task | None) -> None:
        self.runs, self.task = list(runs), task or fashion_task(device=pick_device())
        can_batch, layers = cache(partial(_can_batch, self.task)), self.task.layers
        self.batched: dict[Settings, Settings] = {}  # from a run to the simplest one with the same result
        for run in self.runs:
            run.layers_per_stage(layers)
            if run.built_in and can_batch(run.microbatches):
                undelayed = dataclasses.replace(run, method="synchronous", stages=1, microbatches=1)
                self.batched[run] = undelayed if run.does.flush or run.stages == 1 else run

    def trainers(self) -> Iterator[Ensemble | PipelineRun]:
        """Yield the ensembles and the pipelines that between them train every run."""
        most = sized(MOST_IN_ENSEMBLE, gpu=MOST_ON_A_GPU, device=self.task.device)
        members = sorted(
            dict.fromkeys(self.batched.values()), key=lambda run: (_ensemble_key(run), str(shared_by(run)))
        )
        for _, compatible in groupby(members, _ensemble_key):
            while group := list(islice(compatible, most)):
                yield Ensemble(group, self.task)
        for run in dict.fromkeys(self.runs):
            if run not in self.batched:
                yield PipelineRun(run, self.task)

    def in_order(self, results: Iterable[Progress]) -> list[Progress]:
        """The trainers' results, in the order of the runs and under each run's own settings."""
        trained = {result.settings: result for result in results}
        return [dataclasses.replace(trained[self.batched.get(run, run)], settings=run) for run in self.runs]


def _ensemble_key(run: Settings) -> tuple[int, int, int]:
    """What an ensemble's members must share. With several micro-batches, the stages decide which are delayed."""
    return run.steps, run.microbatches, run.stages if run.microbatches > 1 else 1


def _can_batch(task: Task, microbatches: int) -> bool:
    """Whether an `Ensemble` gives the same result as `Pipeline` on this task.

    It does not if the model has buffers, or frozen or tied weights. Nor does it if a trial update fails, as it
    does for dropout, which vmap refuses, and for a weight that gets no gradient.
    """
    model = task.model(0)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    with_repeats = list(model.named_parameters(remove_duplicate=False))
    if list(model.buffers()) or len(trainable) < len(with_repeats):  # a weight is frozen, or tied
        return False
    if type(model).forward is not nn.Sequential.forward:  # an ensemble runs the layers one after another
        return False
    try:
        next(Ensemble([Settings("sgd", "stale", 1, microbatches=microbatches)], task).train_until(1))
        return microbatches == 1 or _is_mean_over_samples(task, model, microbatches)
    except (RuntimeError, TypeError, ValueError):
        return False


@torch.no_grad()
def _is_mean_over_samples(task: Task, model: nn.Sequential, microbatches: int) -> bool:
    """Whether running a whole batch at once equals running its micro-batches and averaging their losses by size.

    An ensemble relies on that. It is tested on the first batch.
    """
    x, targets = task.batches(1, 0)[0]
    # Ignored targets would give each seed's micro-batches different loss weights.
    if microbatches > len(targets) or IGNORED_TARGET in targets:
        return False
    for layer in model:
        if not isinstance(x, torch.Tensor) or len(x) != len(targets):
            return False
        in_parts = torch.cat([layer(part.clone()) for part in x.tensor_split(microbatches)])
        x = layer(x)
        if in_parts.shape != x.shape or not torch.allclose(in_parts, x, rtol=1e-3, atol=1e-4):
            return False  # the layer mixes samples
    parts = zip(x.tensor_split(microbatches), targets.tensor_split(microbatches), strict=True)
    weighted = sum(len(output) * task.loss_fn(output, target).item() for output, target in parts) / len(x)
    return math.isclose(weighted, task.loss_fn(x, targets), rel_tol=1e-5)
