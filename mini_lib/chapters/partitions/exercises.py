"""Checkers for the exercises on partitions."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_lib.chapters.common.checking import random_doubles, require_same_gradients, watch_passes
from mini_lib.chapters.partitions.experiments import layers_of_stages
from mini_lib.course.exercise import checker, require, require_close

# How many of each sample's five targets count, the number of micro-batches, and a hint for a wrong answer.
PADDED_BATCHES = [
    ([5] * 8, 4, "Weight each micro-batch's mean loss by its fraction of the batch. A target of 0 counts."),
    ([5] * 10, 4, "These micro-batches differ in size, so their weights must differ."),
    ([5, 5, 4, 3, 2, 2, 1, 1], 4, "The loss is a mean over the targets that are not -100. Count those."),
    ([5, 3, 0, 0, 2, 4], 3, "One micro-batch has only -100. Its mean is NaN, and so is 0 times NaN."),
]


@checker
def check_padded_backward(padded_backward: Callable[[nn.Module, Tensor, Tensor, int], Any]) -> str:
    """Compare the accumulated loss and gradients with those of one pass over the whole padded batch."""
    for lengths, parts, hint in PADDED_BATCHES:
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).double()
        plain = copy.deepcopy(model)
        tokens, targets = torch.randint(7, (2, len(lengths), 5))
        # Pad at random positions.
        targets[torch.rand(tokens.shape).argsort() >= torch.tensor(lengths)[:, None]] = -100
        expected = F.cross_entropy(plain(tokens).mT, targets)  # with the classes in dimension 1
        expected.backward()

        passes = watch_passes(model, limit=math.ceil(len(lengths) / parts))
        require_close(
            padded_backward(model, tokens, targets, parts), expected, "The returned loss", hint=hint
        )
        require(passes.count("B") > 1, "The micro-batches must each have a backward pass of their own.")
        require_same_gradients(model, plain, "Call backward on each weighted loss, and let .grad add up.")
    return "It gives the loss and the gradient of the whole batch, wherever the padding is."


@checker
def check_tie_gradients(tie_gradients: Callable[[Tensor, Tensor], Any]) -> str:
    """Give two copies of a weight random gradients, and require each to end up with their sum."""
    weight, *gradients = random_doubles(3, 7, 4)
    first, last = nn.Parameter(weight.clone()), nn.Parameter(weight.clone())
    first.grad, last.grad = map(torch.clone, gradients)
    tie_gradients(first, last)
    hint = "Each copy needs the gradient of the tied weight, which is the sum over its two uses."
    for name, own in [("first", first), ("last", last)]:
        require(own.equal(weight), f"The values of {name} have changed. Leave that to the optimizer.")
        require_close(own.grad, sum(gradients), f"{name}.grad", hint=hint)
    return "Both copies have the gradient of the tied weight, so they get the same update."


@checker
def check_best_cuts(best_cuts: Callable[[list[int], list[int], int, int], Iterable[int]]) -> str:
    """Compare the answer with an exhaustive search, on small random models."""
    generator = random.Random(0)
    for _ in range(200):
        layers, stages = generator.randint(4, 8), generator.randint(1, 4)
        times, weights = (generator.choices(range(1, 10), k=layers) for _ in range(2))
        partitions = [
            tuple(end - start for start, end in pairwise([0, *cuts, layers]))
            for cuts in combinations(range(1, layers), stages - 1)
        ]
        budget = min(_largest_stage(weights, sizes) for sizes in partitions) + generator.randint(0, 8)
        slowest = {  # for each partition that fits
            sizes: _largest_stage(times, sizes)
            for sizes in partitions
            if _largest_stage(weights, sizes) <= budget
        }
        best = min(slowest.values())

        answer = best_cuts(list(times), list(weights), stages, budget)
        sizes: Any = tuple(map(float, answer)) if isinstance(answer, Iterable) else ()
        call = f"best_cuts({times}, {weights}, {stages}, {budget}) gave {answer!r:.60}"
        require(
            sizes in partitions,
            f"{call}. It should list {stages} numbers of layers, each 1 or more, that add up to {layers}.",
        )
        require(sizes in slowest, f"{call}, where a stage's weights are over the budget.")
        require(
            slowest[sizes] == best,
            f"{call}, whose slowest stage takes {slowest[sizes]}. The best that fits takes {best}.",
        )
    return "It finds the fastest partition that fits, for each of 200 models."


def _largest_stage(costs: Sequence[int], sizes: Sequence[int]) -> int:
    """Return the highest total cost of any stage, when the stages have `sizes` layers."""
    return max(sum(costs[own]) for own in layers_of_stages(sizes))
