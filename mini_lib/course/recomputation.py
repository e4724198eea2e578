"""Measure what a training step holds in memory, with some of the model's blocks recomputed or with none."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mini_lib.course.data import Examples
from mini_lib.memory import MemoryLog, MemoryMeter, enable_checkpointing
from mini_lib.memory.allocator import empty_cache
from mini_lib.optim.remedy import parameters_of
from mini_lib.pipeline.autosplit.tape import call_model


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model with one batch to train it on. The course's are a Sequential of a stem, equal blocks and a head."""

    model: nn.Module
    batch: Examples
    loss_fn: Callable[[Any, Any], Tensor]

    def loss(self) -> Tensor:
        return self.loss_fn(call_model(self.model, self.batch.inputs), self.batch.targets)

    def backward(self) -> None:
        """One forward and one backward pass."""
        self.loss().backward()


class Plan(NamedTuple):
    """Recompute the first `blocks` blocks, in segments of `segment` blocks that each keep one input."""

    blocks: int = 0
    segment: int = 1
    offload: bool = False

    def apply(self, work: Workload) -> Workload:
        """`work` under this plan. The two share their layers, and `work` itself stays as it was."""
        stem, *body, head = work.model.children()
        chosen, rest = body[: self.blocks], body[self.blocks :]
        segments = [nn.Sequential(*chosen[i : i + self.segment]) for i in range(0, len(chosen), self.segment)]
        for segment in segments:
            enable_checkpointing(segment, self.offload)
        return dataclasses.replace(work, model=nn.Sequential(stem, *segments, *rest, head))


def measure_memory(work: Workload, optimizer: torch.optim.Optimizer | None = None) -> MemoryLog:
    """Measure the memory of a forward, a backward and, given an optimizer, an update."""
    with MemoryMeter.of(work.model, optimizer) as meter:
        work.backward()
        if optimizer is not None:
            optimizer.step()
        work.model.zero_grad()
    return meter.log()


def watch_memory(microbatches: Sequence[Workload], optimizer: torch.optim.Optimizer) -> Iterator[MemoryLog]:
    """Measure one update from these micro-batches of one model. Yields the log after each forward, and at the end.

    The time that the caller takes to draw a log is left out of the later ones.
    """
    model, pauses = microbatches[0].model, list[tuple[float, float]]()
    meter = MemoryMeter.of(model, optimizer)

    def log() -> MemoryLog:
        measured = meter.log()
        times = np.array(measured.times)
        waited = sum(np.clip(times, start, end) - start for start, end in pauses)
        return dataclasses.replace(measured, times=(times - waited).tolist())

    empty_cache(next(model.parameters()).device)  # or the reserved bytes would be those of an earlier step
    for work in microbatches:
        with meter:
            loss = work.loss()
        start = time.perf_counter()
        yield log()
        pauses.append((start, time.perf_counter()))
        with meter:
            loss.backward()
            del loss
    with meter:
        optimizer.step()
        optimizer.zero_grad()
    yield log()


def make_state(optimizer: torch.optim.Optimizer) -> None:
    """Make the optimizer allocate its state, by taking one step on gradients of zero."""
    for parameter in parameters_of(optimizer):
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
