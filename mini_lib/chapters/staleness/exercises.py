"""Checkers for the exercises on staleness."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from mini_lib.chapters.common.checking import (
    random_doubles,
    require_same_gradients,
    require_same_state,
    small_mlp,
    weights_of,
)
from mini_lib.chapters.staleness.experiments import descend
from mini_lib.course.exercise import as_number, checker, require, require_close
from mini_lib.memory import MemoryMeter
from mini_lib.pipeline import Pipeline
from mini_lib.schedule import Kind, make_schedule, simulate


@checker
def check_versions(versions: Callable[[], Any]) -> str:
    """Take the reader's store of weight versions through stage 0's actions under "async".

    Each update adds 1 to a random weight, so a wrong version shows at once.
    """
    for microbatches in (1, 3):
        events = simulate(make_schedule("async", 5, microbatches), batches=6).events
        start = random_doubles(1000)
        store, weight, in_flight = versions(), start.clone(), {}
        with MemoryMeter(lambda: {"parameters": [weight]}) as meter:  # noqa: B023
            for event in events:
                if event.stage != 0:
                    continue
                number = event.microbatch
                if event.kind == Kind.FORWARD:
                    in_flight[number] = event.version
                    store.keep(number, event.version, weight)
                elif event.kind == Kind.BACKWARD:
                    what, hint = f"The version that micro-batch {number} gets back", "Updates work in place."
                    require_close(store.take(number), start + in_flight.pop(number), what, hint=hint)
                else:
                    weight += 1
                copies = meter.log().by_kind["activations"][-1] // weight.nbytes
                needed = len(set(in_flight.values()))
                require(
                    copies <= needed,
                    f"It holds too many copies: {copies}, when the number of versions in flight is {needed}.",
                )
    return "One copy for each version in flight, and none a moment longer."


@checker
def check_late_backward(
    forward_now: Callable[[nn.Module, Tensor], tuple[Tensor, Callable[..., Tensor]]],
) -> str:
    """Update the weights between the forward and the backward, and check the gradients that result."""
    layers = small_mlp()
    x, gradient = random_doubles(5, 3), random_doubles(5, 2)
    old, leaf = copy.deepcopy(layers), x.clone().requires_grad_()
    expected = old(leaf)
    expected.backward(gradient)
    output, backward = forward_now(layers, x)
    require_close(output, expected, "The output")
    for weight in layers.parameters():
        weight.grad = torch.ones_like(weight)  # as from another micro-batch, and for the update
    torch.optim.SGD(layers.parameters(), lr=0.5).step()
    layers[0].zero_grad()  # as after an update, so an answer meets both a gradient and None
    forward_now(layers, torch.randn_like(x))  # a later micro-batch, on the new weights
    new, hint = copy.deepcopy(layers), "It must be that of the weights which the forward used."
    require_close(backward(gradient), leaf.grad, "The input's gradient", hint=hint)
    require_same_state(layers, new, "The backward has undone the update of {}.")
    weights_of(old[2]).sum().backward()  # adds the ones that the last layer's .grad had before
    require_same_gradients(layers, old, f"{hint} Add it to what is there.")
    return "The gradient is late, but it is the true gradient of the old weights."


@checker
def check_most_stages(most_stages: Callable[[float, float], int]) -> str:
    """Check that descent converges with the answer's number of stages, and diverges with one more."""
    cases = [(0.3, 1.0), (0.51, 2.0), (1.5, 1.0)]
    for depth in torch.randint(2, 16, (4,)).tolist():
        curvature = torch.randint(1, 40, ()).item() / 4
        lr_between_edges = 2 * math.sin(math.pi / (4 * depth)) / curvature
        cases.append((round(lr_between_edges, 4), curvature))
    for lr, curvature in cases:
        stages = most_stages(lr, curvature)
        said = f"most_stages({lr}, {curvature}) is {stages!r}"
        stages = int(as_number(stages, said, whole=True))
        require(_converges(curvature, lr, stages - 1), f"{said}, where a run on stage 0 blows up.")
        require(not _converges(curvature, lr, stages), f"{said}, but one more stage still converges.")
    return "Each of those converges, and blows up with one stage more."


@checker
def check_2bw(train_2bw: Callable[..., Any]) -> str:
    """Compare the weights that the reader's loop trains with those of the library's "2bw"."""
    model, batches = small_mlp(), [(random_doubles(4, 3), random_doubles(4, 2)) for _ in range(5)]
    sgd = partial(torch.optim.SGD, lr=0.3, momentum=0.5)
    expected = {}
    for schedule in ("1f1b", "2bw"):
        pipe = Pipeline(copy.deepcopy(model), 2, mse_loss, sgd, schedule=schedule, microbatches=2)
        pipe.fit(batches)
        expected[schedule] = weights_of(pipe.model)
    train_2bw(model, batches, mse_loss, sgd(model.parameters()))
    weights = weights_of(model)
    require(
        not torch.allclose(weights, expected["1f1b"]),
        "That is synchronous training. Is the older version a copy, and is it taken before the step?",
    )
    require_close(
        weights, expected["2bw"], "The model's weight vector", hint="Batch t must run on version t - 1."
    )
    return 'The same weights as Pipeline(schedule="2bw").'


def _converges(curvature: float, lr: float, delay: int) -> bool:
    return all(abs(weight) < 1 for weight in descend(curvature, lr, delay, steps=5000)[-200:])
