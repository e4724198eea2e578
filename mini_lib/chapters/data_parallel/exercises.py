"""Checkers for the exercises on data parallelism."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mini_lib.course.exercise import as_number, checker, require, require_close

AllReduce = Callable[[Tensor], Tensor]


@checker
def check_fewest_replicas(fewest_replicas: Callable[[int, int, int], int | None]) -> str:
    """Compare with the formulas for mixed precision, on random budgets and on some that are met exactly."""
    parameters = 2**20
    for budget in [
        *(parameters * size for size in (2, 4, 5, 16, 20)),
        *torch.randint(10**5, 2**24, (20,)).tolist(),
    ]:
        for stage, (whole, sharded) in enumerate([(4, 12), (2, 14), (0, 16)], start=1):
            room = budget - whole * parameters
            expected = -(-sharded * parameters // room) if room > 0 else None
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
    """Run the answer on each rank once to collect its message, and once more to hand it the sum."""
    for ranks, shapes in [(2, [(2, 3), (4,)]), (3, [(4, 5), (), (2, 1, 2)]), (4, [(3,), (5, 2)])]:
        by_rank = [[torch.randn(shape) for shape in shapes] for _ in range(ranks)]
        total = sum(_message_of(average_bucket, gradients, ranks) for gradients in by_rank)
        means = [torch.stack(versions).mean(0) for versions in zip(*by_rank, strict=True)]
        answer = list(average_bucket(by_rank[0], lambda _, total=total: total, ranks))  # type: ignore[misc]
        require(len(answer) == len(means), f"Return {len(means)} tensors, one for each gradient.")
        for index, (got, mean) in enumerate(zip(answer, means, strict=True)):
            hint = "all_reduce returns the sum as a new tensor, and the task asks for the mean."
            require_close(got, mean, f"Gradient {index} on {ranks} ranks", tolerance=1e-5, hint=hint)
    return "One all-reduce averages all the gradients, so its latency is paid once."


def _message_of(
    average_bucket: Callable[..., Iterable[Tensor]], gradients: list[Tensor], ranks: int
) -> Tensor:
    """Return what the answer hands to `all_reduce`, which must be one tensor that the ring can slice."""
    messages = []

    def all_reduce(message: Tensor) -> Tensor:
        messages.append(message.clone())
        return message.clone()

    list(average_bucket([gradient.clone() for gradient in gradients], all_reduce, ranks))
    require(len(messages) == 1, f"all_reduce should be called once, and was called {len(messages)} times.")
    length = len(messages[0])
    require(length % ranks == 0, f"A message of length {length} has no {ranks} equal slices. Pad it.")
    return messages[0]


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
