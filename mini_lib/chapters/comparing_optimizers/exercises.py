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
    for case in [(0, 0.09, 0.9, 8), (1, 0.14, 0.5, 13), (2, 0.06, 0.0, 11), (4, 0.11, 0.9, 15)]:
        delay, lr, momentum, steps = case
        model = nn.Sequential(nn.Linear(1, 1, bias=False), *(nn.Identity() for _ in range(delay)))
        weight = nn.init.ones_(next(model.parameters()))
        sgd = functools.partial(torch.optim.SGD, lr=lr, momentum=momentum)
        pipe = Pipeline(
            model, delay + 1, lambda w, zero: F.mse_loss(w, zero) / 2, sgd, predict=True, schedule="async"
        )
        pipe.fit([(torch.ones(1, 1), torch.zeros(1, 1))] * steps)
        hint = "Each gradient is computed at the prediction that was made `delay` updates earlier."
        found = descend(*case)
        found = found.squeeze() if hasattr(found, "squeeze") else found  # an array of one number will do
        require_close(found, weight.item(), f"descend_predicting{case}", tolerance=1e-5, hint=hint)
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
