"""One stage of many runs at once: their weights are stacked, and one real optimizer steps them all.

The built-in optimizers and staleness mitigations treat each element separately (Muon, each matrix), so a stack of
runs gets the steps that each run would get alone. But one optimizer has only one learning rate. So each run's
weights are stored divided by its own, and the optimizer steps them with a learning rate of 1:

    w -= lr * u    is the same as    (w / lr) -= 1 * u
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mini_lib.course.experiment import make_optimizer, make_scheduler
from mini_lib.course.settings import Settings
from mini_lib.lean import lean_step
from mini_lib.optim import Muon, Remedy, WeightPredictor
from mini_lib.optim.remedy import add_gradient
from mini_lib.schedule import Kind, make_schedule

Weights = dict[str, Tensor]  # by their names in the model


def unit_of(run: Settings) -> float:
    """What a run's weights are stored divided by. For AdamW it is 1, since its step depends on the weights."""
    return 1.0 if run.optimizer == "adamw" else run.rate


def shared_by(run: Settings) -> Settings:
    """The settings of the stack that `run` joins. Runs that differ only in seed and learning rate share one."""
    return replace(run, seed=0, rate=run.rate / unit_of(run))


class StackedMuon(Muon):
    _stacked = 1


class Part(NamedTuple):
    """The micro-batches of a batch that have the same delay, and so ran their forwards on the same weights."""

    sizes: list[int]  # the number of samples in each of them
    delay: int
    weights: Weights  # a stashed copy, or at delay 0 the live weights


class Stack:
    """One stage of an asynchronous pipeline with weight stashing, for many runs. Dimension 0 indexes the runs.

    `members` says which of an ensemble's runs these are, and `sizes` has the samples in each micro-batch.
    """

    def __init__(
        self, weights: Weights, shared: Settings, stage: int, members: slice, sizes: list[int]
    ) -> None:
        self.weights, self.stage, self.members, self.sizes = weights, stage, members, sizes
        stream = make_schedule("async", shared.stages, len(sizes)).unroll(stage)
        self.instructions = chain.from_iterable(map(stream.add_batch, repeat(len(sizes))))
        if stage == shared.stages - 1:  # the last stage has no delay to mitigate
            shared = replace(shared, method="stale")
        if shared.optimizer == "muon":
            shared = replace(shared, optimizer=lambda params, lr, momentum: StackedMuon(params, lr, momentum))
        self.optimizer = make_optimizer(shared, weights.values())
        self.scheduler = make_scheduler(shared, self.optimizer)
        self.predictor = WeightPredictor(self.optimizer, self.scheduler) if shared.does.predict else None
        self.stashes: dict[tuple[int, int], Weights] = {}  # by (batch, delay)
        self.parts = self._advance_to_step()  # of the coming batch

    def update(self, versions: Sequence[dict[str, Any]]) -> None:
        """Accumulate each part's gradients, and step. They are in the `.grad` of that part's version."""
        for part, version in zip(self.parts, versions, strict=False):  # another stage may have more parts
            correcting: AbstractContextManager[None] = nullcontext()
            if part.delay and isinstance(self.optimizer, Remedy):
                loss_weight = sum(part.sizes) / sum(self.sizes)
                correcting = self.optimizer.stale(part.weights.values(), delay=part.delay, share=loss_weight)
            with correcting:
                for name, weight in self.weights.items():
                    add_gradient(weight, version[name].grad[self.members])
        if self.predictor:
            self.predictor.step()
        else:
            lean_step(self.optimizer)
        self.scheduler.step()
        for weight in self.weights.values():
            weight.grad = None
        self.parts = self._advance_to_step()

    def gaps(self) -> Tensor:
        """For each run, the root mean square of its weights' move since a forward, as a mean over the batch."""
        gaps = []
        for part in self.parts:
            moves = [(self.weights[name] - old).flatten(1) for name, old in part.weights.items()]
            gaps += [torch.cat(moves, 1).square().mean(1).sqrt()] * len(part.sizes)
        return torch.stack(gaps).mean(0)

    def _advance_to_step(self) -> list[Part]:
        """Follow the schedule up to the next step, stashing for each delayed forward. Returns that batch's parts."""
        backwards = defaultdict(list)
        for instruction in self.instructions:
            key = instruction.batch, instruction.delay
            if instruction.kind == Kind.STEP:
                break
            if instruction.kind == Kind.BACKWARD:
                backwards[key].append(self.sizes[instruction.position])
            elif instruction.delay and key not in self.stashes:
                self.stashes[key] = self._stash(instruction.delay)
        return [
            Part(sizes, delay, self.stashes.pop((batch, delay), self.weights))
            for (batch, delay), sizes in backwards.items()
        ]

    def _stash(self, delay: int) -> Weights:
        if self.predictor:
            predicted = self.predictor.predict(delay)
            return {name: predicted[weight] for name, weight in self.weights.items()}
        return {name: weight.clone() for name, weight in self.weights.items()}
