"""Run the engine that the reader writes. The checkers and the scoreboard share these trials."""

import copy
import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_lib.chapters.common.checking import random_doubles, read_schedule, weights_of
from mini_lib.chapters.common.training import train_plain
from mini_lib.course.exercise import WrongAnswer, require, require_close
from mini_lib.course.models import residual_mlp
from mini_lib.course.ranks import RankError, Ranks
from mini_lib.memory import MemoryMeter
from mini_lib.optim import GapAware
from mini_lib.pipeline import Pipeline
from mini_lib.schedule import Timeline, simulate

Parts = Mapping[str, Any]  # the reader's classes and functions by name, as `globals()` has them
Action = tuple[str, int]
MakeActions = Callable[[int, int, int, int], list[Action]]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
Send = Callable[[int, Tensor], None]
RankTask = Callable[[int, Send], Generator[int, Tensor, Any]]
Runner = Callable[[RankTask, int], list[Any]]

EXACT = 1e-9  # the largest error that counts as rounding, in float64
PROCESSES = 3  # so that one rank has two neighbours
TIMEOUT = 20  # seconds without progress, after which real processes count as stuck
# The library's Gap-Aware multiplies its epsilon by the learning rate. At 0.1 that gives the exercise's 1e-9.
sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def accumulating_actions(_rank: int, _ranks: int, microbatches: int, batches: int) -> list[Action]:
    """List all the forward passes of a run, then all its backward passes, and then a single update.

    Batches overlap as they do without a flush, but a stage with no stash can follow this schedule.
    """
    return [(kind, j) for kind in "FB" for j in range(microbatches * batches)] + [("U", batches - 1)]


def train_with(
    parts: Parts,
    model: nn.Sequential,
    batches: Iterable[Any],
    stage: str,
    make_actions: MakeActions,
    microbatches: int = 1,
    run: Runner | None = None,
    make_optimizer: MakeOptimizer = sgd,
) -> None:
    """Train `model` with the reader's `train`, putting each of its layers on a stage of its own.

    `stage` names the reader's stage class. The runner `run` is by default the reader's `take_turns`.
    """
    stages = [parts[stage](layers, make_optimizer(layers.parameters())) for layers in model]
    before, calls = copy.deepcopy(model.state_dict()), []

    def on_copies(task: RankTask, ranks: int) -> list[Any]:
        """Run the tasks as processes would: only what they return comes back."""
        calls.append(task)
        results = copy.deepcopy(
            (run or parts["take_turns"])(functools.partial(_with_checked_sends, task, ranks), ranks)
        )
        model.load_state_dict(before)
        return results

    parts["train"](stages, list(batches), microbatches, make_actions, on_copies)
    require(
        len(calls) == 1,
        f"train calls `run` {len(calls)} times. Call it once, for all the batches: the end of a call is a flush.",
    )
    require(
        any(not torch.equal(now, before[name]) for name, now in model.state_dict().items()),
        "No weight has moved. A runner may work on copies, so load what the tasks return.",
    )


def _with_checked_sends(task: RankTask, ranks: int, rank: int, send: Send) -> Generator[int, Tensor, Any]:
    """Start a rank's task, with a `send` that refuses a rank which does not exist."""

    def checked(to: int, tensor: Tensor) -> None:
        require(0 <= to < ranks, f"Rank {rank} sends to rank {to}, and there is none.")
        send(to, tensor)

    return task(rank, checked)


def error_of(
    parts: Parts,
    stages: int,
    microbatches: int,
    stage: str = "Stage",
    run: Runner | None = None,
    accumulate: bool = False,
) -> float:
    """Train a small model in float64 with the reader's engine, and return the largest error in any weight.

    A stage that stashes runs without a flush, and its reference is the library's "async" pipeline. For any
    other stage the reference is plain PyTorch. With `accumulate`, all the batches make a single update.
    """
    model = residual_mlp(depth=stages, width=8, features=6).double()
    batches = [(random_doubles(size, 6), torch.randint(10, (size,))) for size in (10, 12) * stages]
    reference = copy.deepcopy(model)
    if stage in ("StashingStage", "GapAwareStage"):
        make_actions = parts["asynchronous_actions"]
        optimizer = (lambda weights: GapAware(sgd(weights))) if stage == "GapAwareStage" else sgd
        pipe = Pipeline(
            reference, stages, F.cross_entropy, optimizer, schedule="async", microbatches=microbatches
        )
        pipe.fit(batches, progress=False)
    elif accumulate:
        make_actions = accumulating_actions
        torch.autograd.backward([F.cross_entropy(reference(inputs), targets) for inputs, targets in batches])
        sgd(reference.parameters()).step()
    else:
        make_actions = parts["synchronous_actions"]
        train_plain(reference, sgd(reference.parameters()), batches)
    train_with(parts, model, batches, stage, make_actions, microbatches, run)
    return (weights_of(model) - weights_of(reference)).abs().max().item()


def timeline_of(schedule: Iterable[Iterable[Action]]) -> Timeline:
    """Simulate the reader's lists of actions, one for each rank. An update takes no time."""
    lines = [" ".join(f"{kind}{j}" for kind, j in actions if kind != "U") for actions in schedule]
    return simulate(read_schedule(lines))


def recomputed_fraction(parts: Parts) -> float:
    """Return the peak of the recomputing stage's activations, as a fraction of what plain autograd holds.

    The stage has 16 layers, and 8 micro-batches are in flight.
    """
    layers = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(10, 10), nn.Tanh())))
    stage, inputs = parts["RecomputingStage"](layers, sgd(layers.parameters())), torch.randn(8, 512, 10)
    with MemoryMeter.of(layers) as plain:
        list(map(layers, inputs.clone()))  # a copy, so that the meter counts the inputs too
    with MemoryMeter.of(layers) as meter:
        for j, x in enumerate(inputs.clone()):
            stage.forward(j, x)
        for j, gradient in enumerate(inputs):
            stage.backward(j, gradient)
    return meter.log().peak_of("activations") / plain.log().peak_of("activations")


def on_processes(serve: Callable[[RankTask, int], Any], ranks: Ranks) -> Runner:
    """Return a runner that works like `take_turns`, but runs the reader's `serve` on real processes."""

    def silent(*_: object) -> Generator[int, Tensor, None]:
        yield from ()

    # Here first, so that an unwritten step costs no processes. A written one may well fail without them.
    try:
        serve(silent, 0)
    except NotImplementedError:
        raise
    except Exception:
        pass

    def run(task: RankTask, _count: int) -> list[Any]:
        try:
            return ranks.run(functools.partial(serve, task), timeout=TIMEOUT)
        except RankError as error:
            raise WrongAnswer(str(error).partition("If the work really")[0].strip()) from None

    return run


def all_reduce_traffic(parts: Parts, ranks: int, size: int) -> float:
    """Check the sums of the reader's all-reduce, and return the most numbers that any rank sent."""
    tensors, sent = random_doubles(ranks, size), [0] * ranks

    def task(rank: int, send: Send) -> Generator[int, Tensor, Tensor]:
        def counting(to: int, tensor: Tensor) -> None:
            require(to == (rank + 1) % ranks, f"Rank {rank} of {ranks} sends to {to}, which is not the next.")
            sent[rank] += tensor.numel()
            send(to, tensor)

        return parts["ring_all_reduce"](rank, ranks, counting, tensors[rank].clone())

    for total in parts["take_turns"](task, ranks):
        require_close(
            total,
            tensors.sum(0),
            f"On {ranks} ranks with {size} numbers, the sum",
            hint="Work out the position of the slice that arrives. Add it there in the first half only.",
        )
    return max(sent)
