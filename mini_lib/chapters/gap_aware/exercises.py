"""Checkers for the exercises on Gap-Aware."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from mini_lib.chapters.common.checking import held_out_accuracies, random_doubles
from mini_lib.course.exercise import as_number, checker, require, require_close
from mini_lib.course.settings import Settings
from mini_lib.optim import GapAware

RESCUE_TARGET = 0.785


@checker
def check_gap_aware_sgd(make_optimizer: Callable[[Tensor, float], Any]) -> str:
    """Check the reader's Gap-Aware by hand for two updates, and then against the library's for six.

    After one update, the typical step and the gap both equal that update's length, so the penalty must be 2.
    """
    first = torch.tensor([1, -4]).double()
    weight = torch.zeros_like(first)
    answer = make_optimizer(weight, 0.1)
    remembered = answer.remember()
    answer.update(first.clone(), remembered)
    require(weight.any(), "The weight has not moved. Update it in place.")
    answer.update(torch.ones_like(first), remembered)
    penalties = 0.1 / (-0.1 * first - weight)
    require(
        not math.isclose(penalties[0], 1),
        "The gap always reads 0. Does what it remembers move with the weight?",
    )
    require(
        math.isclose(penalties[0], penalties[1], rel_tol=1e-5),
        f"Each weight has moved one of its own typical steps, yet the penalties are {penalties.tolist()}.",
    )
    require_close(
        penalties[0], 2, "After one typical step, the penalty", hint="The running mean starts at 0."
    )
    weight = random_doubles(3, 2)
    twin = weight.clone().requires_grad_()
    answer, optimizer = make_optimizer(weight, 0.3), GapAware(torch.optim.SGD([twin], lr=0.3))
    forwards = []
    for update, gradient in enumerate(random_doubles(6, 3, 2)):
        forwards.append((answer.remember(), twin.detach().clone()))
        remembered, forward_weight = forwards[max(0, update - 2)]
        answer.update(gradient.clone(), remembered)
        optimizer.zero_grad()
        with optimizer.stale([forward_weight]):
            twin.backward(gradient)
        optimizer.step()
    hint = "Two were right. Compare the t, the u and the gap of the formulas with yours."
    require_close(weight, twin, "After six updates, a weight", hint=hint)
    return "All three are fixed. None of them would have raised an error."


@checker
def check_rescue(lr: float, momentum: float) -> str:
    """Check that plain stale SGD reaches the target with this learning rate and momentum."""
    lr, momentum = as_number(lr, f"lr is {lr!r}"), as_number(momentum, f"momentum is {momentum!r}")
    settings = Settings("sgd", "stale", rate=lr, momentum=momentum)
    require(momentum >= 0.3, f"The momentum must be at least 0.3, and is {momentum}.")
    mean = fmean(held_out_accuracies(settings, "Take smaller steps."))
    result = f"The three seeds average {mean:.1%}"
    require(mean >= RESCUE_TARGET, f"{result}, and the target is {RESCUE_TARGET:.1%}.")
    return f"{result}, with no mitigation at all."
