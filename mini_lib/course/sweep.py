"""Many runs at once, on stacked weights: the arithmetic of `Pipeline`, without its stages.

With stashing and whole batches, an asynchronous pipeline is an ordinary training loop in which each layer's
gradient is taken at the weights that the layer had `delay` updates ago. `torch.vmap` runs that loop for
many remedies, rates, depths and seeds together, so Python's cost for each step is paid once.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence

import torch
from torch import Tensor

from mini_lib.course.arguments import require_whole
from mini_lib.course.data import accuracy
from mini_lib.course.experiment import Progress
from mini_lib.course.settings import Settings
from mini_lib.course.stack import Stack
from mini_lib.course.tasks import Task, fashion_task

MOST_IN_ENSEMBLE = 32  # More than this gains nothing, since the stacks outgrow the processor's cache.


def sweep(runs: Iterable[Settings], task: Task | None = None) -> list[Progress]:
    """Train every run, and score it once, at the end. The results are in the order of `runs`.

    The task's model must draw no random numbers, keep no buffers, and have only vectors and matrices.

    >>> slow, fast = sweep([Settings(rate=1e-5, steps=20), Settings(rate=0.01, steps=20)])
    >>> slow.accuracy < fast.accuracy
    True
    """
    runs, task = list(runs), task or fashion_task()
    # One stage has no delay to remedy, so one synchronous run serves every method.
    trained = [dataclasses.replace(run, method="synchronous") if run.stages == 1 else run for run in runs]
    results: dict[Settings, Progress] = {}
    for members in _batchable(trained):
        results |= {run.settings: run for run in Ensemble(members, task).train_until(members[0].steps)}
    return [dataclasses.replace(results[same], settings=run) for run, same in zip(runs, trained, strict=True)]


def race(
    runs: Iterable[Settings], pauses: Iterable[int], task: Task | None = None
) -> Generator[list[Progress], None, None]:
    """Train the runs side by side, and yield them all, scored, at each number of updates in `pauses`."""
    runs, task = list(runs), task or fashion_task()
    ensembles = [Ensemble(members, task) for members in _batchable(runs)]
    for pause in pauses:
        require_whole(1, pauses=pause)
        results = {run.settings: run for ensemble in ensembles for run in ensemble.train_until(pause)}
        yield [results[run] for run in runs]


def _batchable(runs: Sequence[Settings]) -> list[list[Settings]]:
    """Group the distinct runs into ensembles, with those of one method together where they can be."""
    groups = defaultdict(list)
    for run in sorted(dict.fromkeys(runs), key=lambda run: run.method):
        if run.microbatches != 1:
            raise ValueError(f"A sweep needs microbatches=1, not {run.microbatches}. Use `train` for more.")
        groups[run.optimizer, run.momentum, run.steps].append(run)
    return [
        group[first : first + MOST_IN_ENSEMBLE]
        for group in groups.values()
        for first in range(0, len(group), MOST_IN_ENSEMBLE)
    ]


class Ensemble:
    """Runs that share their optimizer, momentum and steps. Dimension 0 of each tensor counts them."""

    def __init__(self, members: Sequence[Settings], task: Task) -> None:
        self.members, self.task = members, task
        self.progress = [Progress(member) for member in members]
        self.step = 0
        seeds = {member.seed for member in members}
        models = {seed: task.model(seed) for seed in seeds}
        self.model = models[members[0].seed]
        self.batches = {seed: task.batches(members[0].steps, seed) for seed in seeds}
        self.stacks: dict[str, Stack] = {}
        for index, (prefix, layer) in enumerate(self.model.named_children()):
            stages = [_stage_of_each_layer(member, len(self.model))[index] for member in members]
            for name, _ in layer.named_parameters(prefix):
                # Stored transposed, a matrix has the layout in which autograd returns its gradient.
                weights = torch.stack([models[m.seed].get_parameter(name).detach().t() for m in members])
                self.stacks[name] = Stack(weights, members, stages)

    def train_until(self, step: int) -> list[Progress]:
        """Train until `step` updates are done, or all of them, and score every member."""
        steps = min(step, self.members[0].steps) - self.step
        if steps <= 0:
            return self.progress
        losses = [self._train_step() for _ in range(steps - 1)]
        gaps = self._gaps()
        losses.append(self._train_step())
        rows, accuracies = torch.stack(losses, 1).tolist(), self._accuracies()
        self.progress = list(map(Progress.extended, self.progress, rows, accuracies, gaps))
        return self.progress

    def _forward(self, weights: dict[str, Tensor], inputs: Tensor) -> Tensor:
        return torch.func.functional_call(self.model, {name: w.t() for name, w in weights.items()}, inputs)

    @torch.enable_grad()
    def _train_step(self) -> Tensor:
        by_seed = {seed: batches[self.step] for seed, batches in self.batches.items()}
        inputs = torch.stack([by_seed[member.seed].inputs for member in self.members])
        targets = torch.stack([by_seed[member.seed].targets for member in self.members])
        weights = {
            name: stack.forward_weights(self.step).detach().requires_grad_()
            for name, stack in self.stacks.items()
        }
        losses = torch.vmap(self.task.loss_fn)(torch.vmap(self._forward)(weights, inputs), targets)
        gradients = torch.autograd.grad(losses.sum(), list(weights.values()))
        for stack, gradient in zip(self.stacks.values(), gradients, strict=True):
            stack.update(gradient, self.step)
        self.step += 1
        return losses.detach()

    def _accuracies(self) -> list[float]:
        inputs, targets = self.task.scored
        return [
            accuracy(
                self._forward({name: s.weights[member] for name, s in self.stacks.items()}, inputs), targets
            )
            for member in range(len(self.members))
        ]

    def _gaps(self) -> list[float]:
        """Each member's gap on stage 0, for the gradient of the coming step."""
        gaps = []
        for member in range(len(self.members)):
            moves = [
                (stack.weights[member] - stack.forward_weights(self.step)[member]).flatten()
                for stack in self.stacks.values()
                if stack.stages[member] == 0
            ]
            gaps.append(torch.cat(moves).square().mean().sqrt().item())
        return gaps


def _stage_of_each_layer(settings: Settings, layers: int) -> list[int]:
    return [stage for stage, count in enumerate(settings.layers_per_stage(layers)) for _ in range(count)]
