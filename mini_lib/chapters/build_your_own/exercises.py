"""Checkers for the steps of building an engine.

Each takes the notebook's `globals()`, and runs one step on top of the reader's own earlier ones.
"""

import copy
import math
from collections.abc import Generator
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.chapters.build_your_own.experiments import (
    EXACT,
    PROCESSES,
    MakeActions,
    Parts,
    Send,
    all_reduce_traffic,
    error_of,
    on_processes,
    recomputed_fraction,
    sgd,
    timeline_of,
)
from mini_lib.chapters.common.checking import random_doubles, require_same_gradients, small_mlp
from mini_lib.course.exercise import WrongAnswer, checker, require, require_close
from mini_lib.course.ranks import Ranks
from mini_lib.memory import MemoryMeter

RECOMPUTED = 0.5  # the most activations that a recomputing stage may hold, as a fraction of the plain peak


@checker
def check_stage(parts: Parts) -> str:
    """Check the reader's `Stage` against the same layers with no pipeline."""
    _try_stage(parts["Stage"])
    return "Three micro-batches were in flight at once, and the update is that of plain PyTorch."


@checker
def check_synchronous_actions(parts: Parts) -> str:
    """Check that the schedule is synchronous, and has the time and the memory of 1F1B."""
    _try_schedule(parts["synchronous_actions"], flush=True)
    return "The schedule is as fast as GPipe, and no worker holds more micro-batches than 1F1B needs."


@checker
def check_take_turns(parts: Parts) -> str:
    """Run three small programs on the reader's runner: an exchange, a relay and a deadlock."""
    take_turns, start = parts["take_turns"], torch.randn(2, 3)

    def relay(rank: int, send: Send) -> Generator[int, Tensor, Tensor]:
        count = (yield rank + 1) + 1 if rank < 19 else start
        if rank:
            send(rank - 1, count)
        return count

    def stuck(rank: int, _send: Send) -> Generator[int, Tensor, None]:
        if rank < 2:
            yield 1 - rank

    _try_exchange(take_turns)
    results = take_turns(relay, 20)
    for rank in range(20):
        what = f"When a tensor is passed back from the last of 20 ranks, the result of rank {rank}"
        require_close(results[rank], start + 19 - rank, what, hint="List the results by rank.")
    try:
        take_turns(stuck, 3)
    except RuntimeError:
        return "Messages arrive in order and as they were sent, and a deadlock raises an error."
    raise WrongAnswer(
        "Two ranks of three wait for each other, and it returns all the same. Raise a RuntimeError."
    )


@checker
def check_train(parts: Parts) -> str:
    """Check that the reader's pipeline follows any schedule, and ends on the same weights as plain PyTorch."""
    for stages, microbatches, hint in [
        (2, 1, "Each stage needs its gradient before its update."),
        (
            4,
            2,
            "The micro-batches' gradients add up, so each loss needs a weight, its fraction of the batch.",
        ),
        (3, 6, "These micro-batches differ in size, and so do the batches."),
    ]:
        case = f"On {stages} stages with {microbatches} micro-batches"
        _require_exact(error_of(parts, stages, microbatches), case, hint)
    _require_exact(
        error_of(parts, 3, 2, accumulate=True),
        "When all the forward passes of the run come first, and there is one update at the end",
        "Do just what `make_actions` lists, and find a micro-batch's data from its number alone.",
    )
    return (
        "That is a pipeline. It follows the schedule that it is given, and ends on plain PyTorch's weights."
    )


@checker
def check_recomputing(parts: Parts) -> str:
    """Check that the recomputing stage gives the same gradients, and holds fewer activations."""
    _try_stage(
        parts["RecomputingStage"],
        nn.Dropout,
        "The recomputation must draw the same random numbers as the forward pass.",
    )
    _require_exact(error_of(parts, 3, 4, "RecomputingStage"), "In your pipeline")
    fraction = recomputed_fraction(parts)
    result = f"The activations peak at {fraction:.0%} of those without recomputation."
    require(fraction <= RECOMPUTED, f"{result} The limit is {RECOMPUTED:.0%}. Does it still keep a graph?")
    return result


@checker
def check_stashing(parts: Parts) -> str:
    """Check the asynchronous schedule, and that the stage stashes one copy of each weight version."""
    _try_schedule(parts["asynchronous_actions"], flush=False)
    _try_stage(parts["StashingStage"])
    hint = "A backward pass must use the weights of its own forward pass, and a forward pass the newest."
    _try_asynchronous(parts, "StashingStage", hint)

    # For an input and an output's gradient of ones, each weight's gradient is 1.
    layer, ones = nn.Linear(100, 100, bias=False), torch.ones(1, 100)
    optimizer, start = sgd(layer.parameters()), layer.weight.detach().clone()
    stage = parts["StashingStage"](layer, optimizer)

    def doubled(gradient: Tensor, weight: Tensor, stashed: Tensor) -> Tensor:
        require(
            gradient.eq(1).all() and weight is layer.weight and stashed.equal(start),
            "Give `correct` one micro-batch's own gradient, the live parameter itself, and its stashed copy.",
        )
        return 2 * gradient

    with MemoryMeter.of(layer, optimizer) as meter:
        stage.correct = doubled
        for j in range(4):
            stage.forward(j, ones)
        for j in (0, 2):
            stage.backward(j, ones)
            stage.backward(j + 1, ones)
            require(layer.weight.grad.eq(4).all(), "Add to `.grad` what `self.correct` returns.")  # type: ignore[union-attr]
            stage.step()
        for j in range(4, 7):
            stage.forward(j, ones)
    copies = meter.log().by_kind["activations"][-1] // start.nbytes
    require(
        copies <= 1,
        f"With three micro-batches in flight on one version, it holds {copies} copies. "
        "Let them use the same copy, and let go of older versions.",
    )
    return "The pipeline fills only once, and the weights are those of the library's asynchronous pipeline."


@checker
def check_gap_aware(parts: Parts) -> str:
    """Compare the reader's Gap-Aware stage with the library's."""
    _try_asynchronous(
        parts,
        "GapAwareStage",
        "Measure how far each weight really moves, momentum included. Before the first update, G is 1.",
    )
    _try_stage(parts["GapAwareStage"])  # with no gap, it is a plain stage
    return "The weights are those of the library's GapAware. Run the scoreboard to see how well it learns."


@checker
def check_serve(parts: Parts) -> str:
    """Check that messages cross between real processes intact, and then train on those processes."""
    with Ranks(PROCESSES) as ranks:
        run = on_processes(parts["serve"], ranks)
        _try_exchange(run)
        _require_exact(error_of(parts, PROCESSES, 4, run=run), "On real processes")
    return "Your train has run on three real processes, without a change."


@checker
def check_ring(parts: Parts) -> str:
    """Check the all-reduce's sums, and that no rank sends more than a ring needs."""
    for ranks, size in [(2, 8), (5, 20), (3, 7), (4, 9), (1, 3)]:
        sent, most = all_reduce_traffic(parts, ranks, size), 2 * (ranks - 1) * math.ceil(size / ranks)
        require(sent <= most, f"On {ranks} ranks with {size} numbers, one sends {sent}. A ring needs {most}.")
    return "Every rank has the sum, and none has sent more than a ring needs."


def _require_exact(error: float, case: str, hint: str = "") -> None:
    require(error <= EXACT, f"{case}, a weight is {error:.2g} from the reference's. {hint}".strip())


def _try_asynchronous(parts: Parts, stage: str, hint: str) -> None:
    """Train asynchronously with the stage class named `stage`, on whole batches and on split ones."""
    _require_exact(error_of(parts, 4, 1, stage), "With no flush", hint)
    _require_exact(
        error_of(parts, 4, 2, stage),
        "With two micro-batches in a batch",
        "Correct each micro-batch's own gradient, and add it to the others. Only `step` makes an update.",
    )


def _try_exchange(run: Any) -> None:
    """Test a runner. Each of three ranks sends several tensors to both others, and only then receives."""
    # The second is not contiguous.
    examples = [torch.randn(3, 2), torch.randn(3, 2).T, random_doubles(()), random_doubles(2, 1, 2, 1, 1, 2)]

    def exchange(rank: int, send: Send) -> Generator[int, Tensor, list[tuple[Tensor, Tensor]]]:
        messages = list(product([(rank + 1) % PROCESSES, (rank + 2) % PROCESSES], examples))
        for other, example in messages:
            tensor = example + rank
            send(other, tensor)
            tensor.fill_(-1)
        pairs = []
        for other, example in messages:
            pairs.append((example + other, (yield other)))
        return pairs

    for pairs in run(exchange, PROCESSES):
        require(isinstance(pairs, list), "The result of a rank must be what its task returns.")
        for sent, came in pairs:
            require(
                isinstance(came, Tensor) and came.dtype == sent.dtype and came.equal(sent),
                f"{sent!r} was sent, and {came!r} came. Keep each sender's messages apart and in order, with "
                "their shapes and dtypes. Copy them too, since a sender may reuse its tensor.",
            )


def _try_stage(make_stage: Any, middle: type[nn.Module] = nn.Tanh, hint: str = "") -> None:
    """Test a stage class alone, on layers that have one of the class `middle` between two linear ones.

    It runs three forwards, their backwards in another order, and a step, and then does all that again.
    """
    layers = small_mlp(middle)
    plain = copy.deepcopy(layers)
    stage, optimizer = make_stage(layers, sgd(layers.parameters())), sgd(plain.parameters())
    require(
        getattr(stage, "layers", None) is layers and hasattr(stage, "optimizer"),
        "Keep the arguments as `self.layers` and `self.optimizer`. Later steps use those names.",
    )
    for first in (0, 3):
        xs, gradients = random_doubles(3, 5, 3), random_doubles(3, 5, 2)
        leaves = [x.clone().requires_grad_() for x in xs]
        with torch.random.fork_rng(devices=[]):
            expected = list(map(plain, leaves))
        for place, x in enumerate(xs):
            output = stage.forward(first + place, x)
            require_close(output, expected[place], "The output", hint="A forward runs on the newest weights.")
            require(not output.requires_grad, "The output still has its graph, which cannot be sent.")
        generator = torch.get_rng_state()
        for place in (1, 2, 0):
            expected[place].backward(gradients[place])
            found = stage.backward(first + place, gradients[place])
            require_close(found, leaves[place].grad, "The input's gradient", hint=hint)
        require(generator.equal(torch.get_rng_state()), "A backward pass has moved the random generator.")
        require_same_gradients(layers, plain, "Gradients add up until a step clears them.")
        stage.step()
        optimizer.step()
        optimizer.zero_grad()
    with MemoryMeter.of(layers) as meter:
        for j in range(7, 67):  # enough updates for a small leak to show, and then one more micro-batch
            stage.backward(j, stage.forward(j, torch.ones(1000, 3).double()) / 1000)
            if j % 2:
                stage.step()
    left = meter.log().by_kind["activations"][-1]
    require(
        left < 10_000,
        f"With nothing in flight, the stage still holds {left:,} bytes. Let go of each finished micro-batch, and "
        "of any graph or copy of the weights from earlier updates.",
    )


def _try_schedule(make_actions: MakeActions, flush: bool, batches: int = 6) -> None:
    """Test that each worker's actions are complete and in order, and have the time and the memory of 1F1B."""
    for ranks, microbatches in [(4, 8), (5, 2), (4, 1), (1, 3)]:
        case = f"With {ranks} workers, {microbatches} micro-batches and {batches} batches,"
        schedule: list[Any] = [
            list(map(tuple, make_actions(i, ranks, microbatches, batches))) for i in range(ranks)
        ]
        total = microbatches * batches
        for rank, actions in enumerate(schedule):
            for kind, count in [("F", total), ("B", total), ("U", batches)]:
                require(
                    [action for action in actions if action[0] == kind] == [(kind, j) for j in range(count)],
                    f"{case} worker {rank} should have the actions {(kind, 0)} to {(kind, count - 1)}, in order.",
                )
            for batch in range(batches):
                last = (batch + 1) * microbatches - 1
                backward, update = ("B", last), ("U", batch)
                require(
                    (backward, update) in pairwise(actions),
                    f"{case} worker {rank} should have {update} straight after {backward}.",
                )
                require(
                    not flush or ("F", last + 1) not in actions[: actions.index(update)],
                    f"{case} worker {rank} starts a batch before the previous one's update, so it would be stale.",
                )
        timeline = timeline_of(schedule)
        time = 3 * (total + (ranks - 1) * (batches if flush else 1))
        require(
            timeline.duration <= time,
            f"{case} it takes {timeline.duration:g} units of time. The limit is {time}.",
        )
        require(
            all(held <= ranks - rank for rank, held in enumerate(timeline.held)),
            f"{case} the workers hold {timeline.held} micro-batches. Worker i needs at most {ranks} - i.",
        )
