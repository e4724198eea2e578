"""Train any model stale, and note each stage's gap and Gap-Aware's penalty for it."""

import contextlib
import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mini_lib.course.data import Batches, Examples
from mini_lib.course.experiment import make_optimizer, make_pipeline
from mini_lib.course.readers_model import call
from mini_lib.course.settings import Settings
from mini_lib.course.tasks import Task
from mini_lib.optim import GapAware
from mini_lib.optim.remedy import Staleness
from mini_lib.pipeline import Trace

Penalties = Sequence[dict[int, float]]  # for each stage, the mean of G by update, wherever there was a delay


def follow_gaps(
    settings: Settings, task: Task, gap_aware: bool, max_delay: int | None = None
) -> Generator[tuple[Trace, Penalties], None, None]:
    """Yield a stale run as it grows. G is worked out either way, and with `gap_aware` it is also applied."""
    model = task.model(settings.seed)
    sizes = settings.layers_per_stage(len(model))
    layers, owner = iter(model), dict[Tensor, int]()
    for stage, size in enumerate(sizes):
        owner = {weight: stage for _ in range(size) for weight in next(layers).parameters()} | owner
    penalties: Penalties = [{} for _ in sizes]

    def optimizer(params: list[Tensor]) -> Optimizer:
        return _Watched(make_optimizer(settings, params), penalties[owner[params[0]]], gap_aware)

    pipe = make_pipeline(settings, model, task.loss_fn, optimizer=optimizer, max_delay=max_delay)
    with contextlib.closing(pipe.iter_fit(task.batches(settings.steps, settings.seed), every=5)) as traces:
        for trace in traces:
            yield trace, penalties
            if trace.diverged:
                return


class _Watched(GapAware):
    def __init__(self, optimizer: Optimizer, penalties: dict[int, float], applies: bool) -> None:
        super().__init__(optimizer)
        self.means, self.applies = penalties, applies

    def _inverse_penalties(self, staleness: Staleness) -> Iterator[Any]:
        groups = list(super()._inverse_penalties(staleness))
        if inverses := [inverse.flatten() for _, _, of_group in groups for inverse in of_group]:
            self.means[self.histories[0].updates] = torch.cat(inverses).reciprocal().mean().item()
        if self.applies:
            yield from groups


def task_of(model: nn.Module, inputs: Any, target: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Task:
    """Any model on one batch, as layers that train as the model would if it could be cut between its modules.

    The last layer runs the whole model, and the others only hold weights. A `Pipeline` gives a weight that two
    stages share the delay of the earlier one, so each is just as stale as it would be behind a real cut.
    """
    if not (weights := _weights_by_module(model, inputs)):
        raise ValueError("model has no trainable parameters, so nothing in it can be stale.")
    layers, batch = nn.Sequential(*map(_Holder, weights[:-1]), _Whole(model)), Examples(inputs, target)
    return Task(
        model=lambda _seed: copy.deepcopy(layers),
        batches=lambda steps, _seed: Batches(lambda _step: batch, range(steps)),
        loss_fn=loss_fn,
        scored=batch,
    )


def _weights_by_module(model: nn.Module, inputs: Any) -> list[list[nn.Parameter]]:
    """The trainable weights of each module that has any, in the order in which a forward pass reaches them."""
    called: dict[nn.Module, int] = {}

    def note(module: nn.Module, _inputs: object) -> None:
        called.setdefault(module, len(called))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note))
        call(model, inputs)
    turn = 0  # a module that is read but never called goes with the one before it
    turns = {module: (turn := called.get(module, turn)) for module in model.modules()}
    owner: dict[nn.Parameter, nn.Module] = {}
    for module in sorted(turns, key=turns.__getitem__):
        owner |= {w: module for w in module.parameters(recurse=False) if w.requires_grad and w not in owner}
    return [[w for w in owner if owner[w] is module] for module in dict.fromkeys(owner.values())]


class _Holder(nn.Identity):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)


class _Whole(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> Any:
        return call(self.model, inputs)
