"""Checkers for the exercises on data parallelism."""

import copy
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mini_lib.course.exercise import as_number, checker, require, require_close

AllReduce = Callable[[Tensor], Tensor]


@checker
def check_fewest_replicas(fewest_replicas: Callable[[int, int, int], int | None]) -> str:
    """Compare with the formulas for mixed precision, on budgets of which some are met exactly."""
    parameters = 2**20
    for bytes_for_each in (0.1, 1.37, 2, 2.9, 4, 4.3, 5, 7.7, 13.1, 16, 20):
        budget = int(bytes_for_each * parameters)
        for stage, (whole, sharded) in enumerate([(4, 12), (2, 14), (0, 16)], start=1):
            room = budget - whole * parameters
            expected = math.ceil(sharded * parameters / room) if room > 0 else None
            answer = fewest_replicas(parameters, budget, stage)
            said = f"fewest_replicas({parameters}, {budget}, {stage}) is {answer!r}"
            require(
                (None if answer is None else as_number(answer, said)) == expected,
                f"{said}, and should be {expected}. ZeRO-{stage} keeps {whole} bytes of each parameter on every "
                f"rank, and shards {sharded}.",
            )
    return "Only ZeRO-3 can fit any model by adding replicas."


@checker
def check_average_bucket(average_bucket: Callable[[list[Tensor], AllReduce, int], Iterable[Tensor]]) -> str:
    """Run the answer as rank 0 of several groups, and check its message and its result."""
    for ranks, shapes in [(2, [(2, 3), (4,)]), (3, [(4, 5), (), (2, 1, 2)]), (4, [(3,), (5, 2)])]:
        _try_averaging(average_bucket, [torch.randn(shape) for shape in shapes], ranks)
    return "One all-reduce averages all the gradients, so its latency is paid once."


def _try_averaging(
    average_bucket: Callable[..., Iterable[Tensor]], gradients: list[Tensor], ranks: int
) -> None:
    """Run the answer on a rank that has `gradients`, in a group whose mean gradients are 7 times those."""
    lengths = []

    def all_reduce(message: Tensor) -> Tensor:
        lengths.append(len(message))
        return 7 * ranks * message

    answer = list(average_bucket(copy.deepcopy(gradients), all_reduce, ranks))
    require(len(lengths) == 1, f"all_reduce should be called once, and was called {len(lengths)} times.")
    require(lengths[0] % ranks == 0, f"A message of length {lengths[0]} has no {ranks} equal slices. Pad it.")
    require(len(answer) == len(gradients), f"Return {len(gradients)} tensors, one for each gradient.")
    hint = "all_reduce returns the sum as a new tensor, and the task asks for the mean."
    for index, own in enumerate(gradients):
        require_close(answer[index], 7 * own, f"Gradient {index} on {ranks} ranks", tolerance=1e-5, hint=hint)


@checker
def check_partners(partners: Callable[[int, int], Iterable[int]]) -> str:
    """Follow whose tensors each rank has added up. Any pairing that gives every rank the whole sum is accepted."""
    for rounds in range(1, 6):
        ranks = 2**rounds
        plans = [list(map(int, partners(rank, ranks))) for rank in range(ranks)]
        require(
            all(len(plan) == rounds for plan in plans),
            f"With {ranks} ranks, each list needs {rounds} entries.",
        )
        terms = [{rank} for rank in range(ranks)]
        for turn, partner_of in enumerate(zip(*plans, strict=True)):
            for rank, partner in enumerate(partner_of):
                said = f"With {ranks} ranks, rank {rank} picks rank {partner} in round {turn}"
                require(0 <= partner < ranks, f"{said}, and there is no such rank.")
                require(partner_of[partner] == rank, f"{said}, but that rank picks {partner_of[partner]}.")
                twice = terms[rank] & terms[partner]
                require(not twice, f"{said}, which counts the tensors of the ranks {sorted(twice)} twice.")
            terms = [terms[rank] | terms[partner] for rank, partner in enumerate(partner_of)]
    return "Every rank gets the whole sum. 1,024 ranks would need 10 rounds, where the ring needs 2,046."
