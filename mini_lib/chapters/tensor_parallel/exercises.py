"""Checkers for the exercises on tensor parallelism."""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mini_lib.course.exercise import checker, require, require_close


@checker
def check_partial_output(partial_output: Callable[[Tensor, nn.Linear, nn.Linear, int, int], Tensor]) -> str:
    """Check that the ranks' terms add up to the MLP's output, and that no rank computes too many features."""
    for hidden, ranks in [(12, 2), (12, 3), (14, 4), (12, 5)]:
        first, second, x = nn.Linear(5, hidden), nn.Linear(hidden, 6), torch.randn(7, 5)
        with FlopCounterMode(display=False) as whole:
            expected = second(first(x).relu())
        case, most = f"With {hidden} hidden features on {ranks} ranks,", math.ceil(hidden / ranks)
        total = torch.zeros_like(expected)
        for rank in range(ranks):
            with FlopCounterMode(display=False) as own:
                term = torch.as_tensor(partial_output(x, first, second, rank, ranks))
            require(term.shape == total.shape, f"Each term should have the shape {tuple(total.shape)}.")
            features = hidden * own.get_total_flops() / whole.get_total_flops()
            require(
                features <= most,
                f"{case} rank {rank} does the arithmetic of {features:.3g} of them, and the limit is {most}.",
            )
            total += term
        require(
            not torch.allclose(total, expected + (ranks - 1) * second.bias, atol=1e-5),
            f"The second layer's bias has been added {ranks} times.",
        )
        hint = "Each hidden feature belongs to one rank, the same in both layers, and both biases count."
        require_close(total, expected, f"{case} the sum", tolerance=1e-5, hint=hint)
    return "The terms add up to the whole MLP, and no rank does more than its part."


@checker
def check_whole_norm(whole_norm: Callable[[Sequence[Sequence[Tensor]], Sequence[bool]], Tensor]) -> str:
    """Compare the answer with the norm of the unsplit gradients, which have several shapes."""
    for ranks, split in [(2, [True, True, True, False]), (4, [False, True, False, True])]:
        gradients = [torch.randn(shape) for shape in [(8, 3), (8,), (4, 5, 2), (4,)]]
        by_rank = [
            [
                (whole.chunk(ranks)[rank] if is_split else whole).clone()
                for whole, is_split in zip(gradients, split, strict=True)
            ]
            for rank in range(ranks)
        ]
        answer = torch.as_tensor(whole_norm(by_rank, split)).squeeze()
        hint = "Squares add up, and norms do not. Every slice counts, and a copied gradient counts once."
        expected = nn.utils.get_total_norm(gradients)
        require_close(answer, expected, f"The norm over {ranks} ranks", tolerance=1e-5, hint=hint)
    return "That is the plain model's norm, so clipping by it will match too."


@checker
def check_groups(groups: Callable[[int, int, int], Sequence[Sequence[Sequence[int]]]]) -> str:
    """Check the tensor, pipeline and data-parallel groups. Any consistent numbering is accepted.

    A rank's places in its tensor group and in its pipeline say which weights it holds.
    """
    for sizes in [(1, 2, 2), (2, 3, 2), (4, 2, 3), (8, 3, 2)]:
        case, ranks = "With tensor={}, stages={} and replicas={},".format(*sizes), range(math.prod(sizes))
        answer = [[tuple(map(int, group)) for group in kind] for kind in groups(*sizes)]
        require(
            len(answer) == 3,
            "Return three lists: the tensor groups, the pipelines and the data-parallel groups.",
        )
        for name, kind, size in zip(
            ("tensor group", "pipeline", "data-parallel group"), answer, sizes, strict=True
        ):
            fits = sorted(chain(*kind)) == list(ranks) and all(len(group) == size for group in kind)
            require(
                fits, f"{case} each of the {len(ranks)} ranks should be in exactly one {name}, of {size}."
            )
        tensors, pipelines, averaging = answer
        part, stage = ({rank: group.index(rank) for group in kind for rank in group} for kind in answer[:2])
        pipeline_of = {rank: pipeline for pipeline in pipelines for rank in pipeline}
        for group in tensors:
            require(min(group) // 8 == max(group) // 8, f"{case} the tensor group {group} spans two nodes.")
            require(
                len({stage[rank] for rank in group}) == 1, f"{case} the tensor group {group} spans stages."
            )
            onward = zip(*(pipeline_of[rank] for rank in group), strict=True)
            require(
                all(receivers in tensors for receivers in onward),
                f"{case} {group} should send to one tensor group, each rank to the rank in the same place.",
            )
        for group in averaging:
            held = sorted({(stage[rank], part[rank]) for rank in group})
            require(len(held) == 1, f"{case} {group} averages different weights: (stage, slice) = {held}.")
    return "Every average is over the same weights, and the groups that communicate most stay within a node."
