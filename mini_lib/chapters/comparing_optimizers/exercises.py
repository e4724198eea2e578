"""Checkers for the exercises on weight prediction and on methods of your own."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.chapters.common.checking import held_out_accuracies
from mini_lib.course.exercise import checker, require, require_close
from mini_lib.course.results import within_noise
from mini_lib.course.settings import OwnRemedy, Settings
from mini_lib.optim import Remedy
from mini_lib.pipeline import Pipeline


@checker
def check_descend_predicting(descend: Callable[..., Any]) -> str:
    """Compare the answer with a real pipeline that predicts weights, and has one weight on stage 0."""
    for delay, momentum in [(0, 0.9), (1, 0.5), (2, 0.0), (4, 0.9)]:
        lr, steps = torch.randint(5, 15, ()).item() / 100, int(torch.randint(8, 16, ()))
        model = nn.Sequential(nn.Linear(1, 1, bias=False), *(nn.Identity() for _ in range(delay))).double()
        weight, one = nn.init.ones_(model.get_parameter("0.weight")), torch.ones(1, 1, dtype=torch.float64)
        sgd = functools.partial(torch.optim.SGD, lr=lr, momentum=momentum)
        pipe = Pipeline(
            model, delay + 1, lambda w, zero: F.mse_loss(w, zero) / 2, sgd, predict=True, schedule="async"
        )
        pipe.fit([(one, 0 * one)] * steps)
        hint = "Each gradient is computed at the prediction that was made `delay` updates earlier."
        call = f"descend_predicting({delay}, {lr}, {momentum}, {steps})"
        found = descend(delay, lr, momentum, steps)
        found = found.squeeze() if hasattr(found, "squeeze") else found  # an array of one number will do
        require_close(found, weight.item(), call, tolerance=1e-5, hint=hint)
    return "Real pipelines of 1, 2, 3 and 5 stages end on the same weight."


@checker
def check_remedy(remedy: OwnRemedy) -> str:
    """Check that the reader's method beats Gap-Aware by more than the noise between seeds."""
    made = callable(remedy) and remedy(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1))
    require(isinstance(made, Remedy), "Pass a subclass of Remedy: the class itself, not an instance of it.")
    yours = held_out_accuracies(Settings("sgd", remedy), "Your method lets too much through.")
    theirs = held_out_accuracies(Settings("sgd", "gap-aware"))
    scores = f"Your three seeds average {fmean(yours):.1%}, and Gap-Aware's {fmean(theirs):.1%}."
    require(fmean(yours) > fmean(theirs), scores)
    require(not within_noise(yours, theirs), f"{scores} That lead is within the noise of the seeds.")
    return f"{scores} That lead is beyond the noise."
