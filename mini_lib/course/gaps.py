"""Follow one stage through asynchronous training, and compare each of its stale gradients with a fresh one.

With weight stashing, a pipeline computes the gradient of a model in which each stage has the weights of some
updates ago. This loop does just that, and can therefore also compute the gradient at the newest weights.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mini_lib.course.data import Examples
from mini_lib.course.experiment import make_optimizer, make_scheduler, stage_of_weights
from mini_lib.course.settings import Settings
from mini_lib.course.tasks import Task
from mini_lib.devices import ForkedRng
from mini_lib.optim import GapAware
from mini_lib.schedule import Kind, make_schedule, simulate
from mini_lib.tree import map_tensors


class Observation(NamedTuple):
    """One update, as the stage that is followed sees it."""

    loss: float
    delay: int
    gap: float  # the root mean square of (weights now - weights at forward)
    penalty: float  # the mean of Gap-Aware's G, whether or not it is applied
    cosine: float  # between the stale gradient, before any penalty, and the fresh one for the same batch


def follow_stage(
    settings: Settings, task: Task, stage: int = 0, gap_aware: bool = False, max_delay: int | None = None
) -> Iterator[Observation]:
    """Train on whole batches under "async", and yield what `stage` sees at each update, until the run diverges."""
    model = task.model(settings.seed)
    owners = stage_of_weights(settings, model)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    followed = [name for name, weight in weights.items() if owners[weight] == stage]
    if not followed:
        raise ValueError(
            f"Follow a stage from 0 to {settings.stages - 1} that has weights, and not stage {stage}."
        )
    positions = [list(weights).index(name) for name in followed]
    events = simulate(make_schedule("async", settings.stages, 1, max_delay), settings.steps).events
    delays = {(event.stage, event.batch): event.delay for event in events if event.kind == Kind.BACKWARD}
    optimizer = GapAware(make_optimizer(settings, weights.values()))
    scheduler = make_scheduler(settings, optimizer)
    versions: deque[dict[str, Tensor]] = deque(maxlen=settings.stages)  # the newest comes first

    for update, batch in enumerate(task.batches(settings.steps, settings.seed)):
        versions.appendleft(
            {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
        )
        old = {name: versions[delays[owners[weight], update]][name] for name, weight in weights.items()}
        with ForkedRng([task.device]):  # so that both passes draw the same dropout masks
            _, fresh = _gradients(model, versions[0], task, batch)
        loss, stale = _gradients(model, old, task, batch)

        gaps = [(weights[name] - old[name]).detach().abs() for name in followed]
        history = optimizer.histories.get(0)
        penalty = _joined(history.inverse_penalties(positions, gaps)).reciprocal().mean() if history else 1
        cosine = torch.cosine_similarity(
            _joined(stale[name] for name in followed),
            _joined(fresh[name] for name in followed),
            dim=0,
            eps=1e-30,
        )
        gap = _joined(gaps).square().mean().sqrt()
        yield Observation(loss, delays[stage, update], float(gap), float(penalty), float(cosine))
        if not math.isfinite(loss):
            return

        optimizer.zero_grad()
        with optimizer.stale(old.values()) if gap_aware else contextlib.nullcontext():
            for name, weight in weights.items():
                weight.grad = stale[name]
        optimizer.step()
        scheduler.step()


@torch.enable_grad()
def _gradients(
    model: nn.Module, weights: dict[str, Tensor], task: Task, batch: Examples
) -> tuple[float, dict[str, Tensor]]:
    """The loss of `model` with these weights in place of its own, and the gradient of each weight."""
    inputs = map_tensors(torch.clone, batch.inputs)  # a model may work in place
    loss = task.loss_fn(torch.func.functional_call(model, weights, (inputs,)), batch.targets)
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return loss.item(), {name: gradient.to_dense() for name, gradient in zip(weights, gradients, strict=True)}


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).float()
