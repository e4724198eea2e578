"""Checkers for the exercises on mixed precision."""

import math
from collections.abc import Callable
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_lib.chapters.common.checking import Applies, weights_of
from mini_lib.course.exercise import checker, require, require_close
from mini_lib.tree import tensors_in


@checker
def check_compensated_step(step: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> str:
    """Check that 500 updates, each too small for bfloat16, add up without using a wider format."""
    start = (torch.randn(32).sign() * (1 + 20 * torch.rand(32))).bfloat16()
    updates = (start * torch.randn(32).sign() * (0.5 + torch.rand(500, 32)) / 1000).bfloat16()
    weight, carry = start.clone(), torch.zeros_like(start)
    for update in updates:
        with _OnlyBfloat16():
            answer = step(weight, carry, update.clone())
        require(isinstance(answer, (tuple, list)) and len(answer) == 2, "Return a pair: (weight, carry).")
        weight, carry = answer
    require(not torch.equal(weight, start), "The weights have not moved: every update was rounded away.")
    expected = start.double() + updates.double().sum(0)
    hint = "The carry is what should have been added and was not."
    require_close(weight, expected, "After 500 steps, the weight", tolerance=0.02, hint=hint)
    return "500 steps, each too small for bfloat16, have added up."


class _OnlyBfloat16(TorchDispatchMode):
    """Rejects any operation inside its `with` block whose result is in another floating-point format."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in filter(Tensor.is_floating_point, tensors_in(result)):
            require(tensor.dtype == torch.bfloat16, f"It computes in {tensor.dtype}. Keep to bfloat16.")
        return result


# For each case of a scaled step: the sizes of the gradients of a matrix and of a bias, and a hint.
STEP_CASES = [
    (
        "a gradient shorter than 1",
        0.01,
        0.01,
        "Clipping should leave it alone. Is it the true one, unscaled?",
    ),
    ("a long gradient", 2, 5, "Clip the norm of all the weights together, and clear any .grad that you use."),
    ("an overflow in the last weight", 1, 1e3, "No weight may move then. It overflows only under the scale."),
    ("an overflow in the first weight", 1e3, 1, "No weight may move then."),
    ("a NaN", 1, math.nan, "No weight may move then."),
    ("a finite gradient after an overflow", 0.01, 0.01, "Is something left in .grad?"),
]


@checker
def check_scaled_step(scaled_step: Callable[[list[Tensor], Tensor, float], float]) -> str:
    """Compare steps under several loss scales with unscaled steps that torch has clipped."""
    layer = nn.Linear(4, 3)
    for (case, of_matrix, of_bias, hint), scale in zip(STEP_CASES, cycle([1024.0, 256.0, 4096.0])):
        gradient = torch.cat([of_matrix * torch.randn(12), of_bias * torch.randn(3)]).half()
        expected, finite = weights_of(layer), (scale * gradient).isfinite().all()
        if finite:
            expected = expected - 0.1 * gradient.float() / gradient.float().norm().clamp(min=1)
        loss = (weights_of(layer).half() * gradient).float().sum()
        next_scale = scaled_step(list(layer.parameters()), loss, scale)
        require_close(weights_of(layer), expected, f"With {case}, a weight", tolerance=1e-5, hint=hint)
        require_close(next_scale, scale if finite else scale / 2, f"With {case}, the next scale")
    return "It unscales, checks and clips, in that order."


# Layers that fail in float16 on inputs of about 1, and how each fails.
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "whose exponentials overflow and leave NaN": lambda x: (x + 20).exp() / (x + 20).exp().mean(),
    "which returns zeros, with no infinity to be seen": lambda x: x / (1e4 * x).square().mean().sqrt() * 1e4,
    "which loses small values beside a large one": lambda x: (x + 4096) - 4096,
}


@checker
def check_culprit(culprit: Callable[[nn.Sequential, Tensor], int | None]) -> str:
    """Hide each faulty layer at several places in a small model, and check that the answer blames it alone."""

    def blamed(place: int, function: Callable[[Tensor], Tensor]) -> int | None:
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).insert(
            place, Applies(function)
        )
        before = weights_of(model)
        answer = culprit(model, torch.randn(8, 16))
        unchanged = weights_of(model).float().equal(before)
        require(unchanged, "The model's own weights have been rounded: half() works in place. Use a copy.")
        return answer

    for (fault, function), place in product(FAULTS.items(), (2, 0, 3, 1)):
        answer = blamed(place, function)
        require(answer == place, f"It returns {answer!r:.40} where the culprit is layer {place}, {fault}.")
    answer = blamed(3, lambda x: 1000 * x)
    require(
        answer is None,
        f"It blames layer {answer} of a healthy model with large outputs. Use a relative error.",
    )
    return "It finds an overflow, and two faults that leave no infinity behind."
