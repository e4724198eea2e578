"""Checkers for the exercises on schedules without a bubble."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from mini_lib.chapters.common.checking import (
    random_doubles,
    read_schedule,
    require_same_gradients,
    require_within_limits,
    small_mlp,
)
from mini_lib.course.exercise import checker, require, require_close
from mini_lib.schedule import simulate

LINEAR_LAYERS = 3


class ProductCounter(TorchDispatchMode):
    """Counts matrix products. The module hooks of torch's `FlopCounterMode` refuse `autograd.grad` for a leaf."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += operation.overloadpacket in flop_registry
        return operation(*args, **kwargs or {})


@checker
def check_split(backward_in_two: Callable[..., Any]) -> str:
    """Check both parts of a split backward pass, with two micro-batches in flight: their gradients and their work."""
    stage = nn.Sequential(nn.Linear(6, 3, bias=False), nn.LayerNorm(3), nn.GELU(), *small_mlp()).double()
    plain, deferred = copy.deepcopy(stage), []
    for samples in (5, 3):
        x, gradient = random_doubles(samples, 6, requires_grad=True), random_doubles(samples, 2)
        with ProductCounter() as first:
            answer = backward_in_two(stage, copy.deepcopy(x), gradient)
        require(
            isinstance(answer, Sequence) and len(answer) == 2 and callable(answer[1]),
            "Return a pair: the input's gradient, and a function that computes those of the weights.",
        )
        plain(x).backward(gradient)
        require_close(answer[0], x.grad, "The input's gradient")
        require(
            all(weight.grad is None for weight in stage.parameters()) and first.count <= 2 * LINEAR_LAYERS,
            "The first part already computes weight gradients, or repeats work, while the stage before waits.",
        )
        deferred.append(answer[1])
    with ProductCounter() as second:
        for finish in deferred:
            finish()
    require_same_gradients(stage, plain, "Each micro-batch must keep its own tensors, and add to `.grad`.")
    require(
        second.count <= len(deferred) * LINEAR_LAYERS,
        "The second part computes activations or their gradients again. One product for each Linear is enough: "
        "start from its kept gradient, and ask autograd only for its own weights.",
    )
    return "Both parts are right, and together they do no more matrix products than a whole backward pass."


@checker
def check_v(lines: str | Sequence[str]) -> str:
    """Check a V-shaped schedule for two workers against its limits on time and memory."""
    schedule = read_schedule(lines)
    places = list(schedule.worker_of.values())
    require(places == [0, 1, 1, 0], f"The stages of a V are on workers [0, 1, 1, 0]. Yours are on {places}.")
    require(
        schedule.microbatches == 3, f"The task has 3 micro-batches, and yours has {schedule.microbatches}."
    )
    result = require_within_limits(simulate(schedule), max_time=19, max_held=4)
    return f"{result} Nothing can be faster: worker 1 has 18 units of work, and cannot start before 1."
