"""Score the reader's engine against targets for exactness, bubble, memory, accuracy and traffic."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn

from mini_lib.chapters.build_your_own.exercises import RECOMPUTED
from mini_lib.chapters.build_your_own.experiments import (
    EXACT,
    Parts,
    all_reduce_traffic,
    error_of,
    recomputed_fraction,
    sgd,
    timeline_of,
    train_with,
)
from mini_lib.chapters.common.training import train_plain
from mini_lib.course.data import accuracy, batches, fashion_mnist
from mini_lib.course.device import sized
from mini_lib.course.exercise import checker
from mini_lib.course.models import residual_mlp
from mini_lib.course.settings import STEPS, lr_factor

STAGES, MICROBATCHES, BATCHES = 4, 8, 10  # for the bubbles
PEAK_LR = 0.03


class Score(NamedTuple):
    """One line of the scoreboard, with the reader's result or the reason why there is none. Lower is better."""

    step: int  # the last step of the chapter that it needs
    name: str
    form: str  # the format of the numbers
    limit: float
    reference: float  # recorded from the chapter's solutions, on a CPU and with seed 0
    value: float | None = None
    problem: str = ""

    @property
    def met(self) -> bool:
        return self.value is not None and self.value <= self.limit


TARGETS = (
    Score(2, "Bubble with a flush (simulated)", ".1%", 0.28, 0.273),
    Score(4, "Largest error in a weight", ".0e", EXACT, 7e-17),
    Score(5, "Activation memory left by recomputation", ".0%", RECOMPUTED, 0.25),
    Score(6, "Bubble without a flush (simulated)", ".1%", 0.04, 0.036),
    Score(7, "Images misclassified", ".0%", 0.32, 0.25),
    Score(9, "Bytes that a rank sends, per byte of tensor", ".2f", 1.75, 1.75),
)


class _SoFar(dict[str, Any]):
    """The reader's definitions. Looking up one that is missing counts as an untouched exercise."""

    def __missing__(self, name: str) -> Any:
        raise NotImplementedError  # its cell has not been run


def scheduled_sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """Make an SGD that schedules its own learning rate, since the reader's stages have no scheduler."""
    optimizer, updates = sgd(parameters), count()
    (group,) = optimizer.param_groups
    optimizer.register_step_pre_hook(lambda *_: group.update(lr=PEAK_LR * lr_factor(next(updates), STEPS)))
    return optimizer


def scores(parts: Parts, device: torch.device, seed: int = 0) -> Iterator[Score]:
    """Measure the engine against each target in turn. One that cannot be measured does not stop the others."""
    parts = _SoFar(parts)
    training, test = fashion_mnist(device=device)
    data = batches(*training, 64, sized(STEPS, rehearsal=10), seed)

    def bubble(name: str) -> float:
        return timeline_of(parts[name](rank, STAGES, MICROBATCHES, BATCHES) for rank in range(STAGES)).bubble

    def misclassified(model: nn.Module) -> float:
        return 1 - float(accuracy(model(test.inputs), test.targets))

    def misclassified_by_gap_aware() -> float:
        model = residual_mlp(seed=seed).to(device)
        train_with(
            parts, model, data, "GapAwareStage", parts["asynchronous_actions"], make_optimizer=scheduled_sgd
        )
        return misclassified(model)

    plain = residual_mlp(seed=seed).to(device)
    train_plain(plain, scheduled_sgd(plain.parameters()), data)
    comparison = f" (plain PyTorch: {misclassified(plain):.0%})"
    measures: list[Callable[[], float]] = [
        lambda: bubble("synchronous_actions"),
        lambda: error_of(parts, STAGES, 4),
        lambda: recomputed_fraction(parts),
        lambda: bubble("asynchronous_actions"),
        misclassified_by_gap_aware,
        lambda: all_reduce_traffic(parts, 8, 64) / 64,
    ]
    for score, measure in zip(TARGETS, measures, strict=True):
        measured: list[float] = []
        verdict = _attempt(measure, measured)
        yield score._replace(
            name=score.name + comparison if score.step == 7 else score.name,
            value=measured[0] if measured else None,
            problem="" if verdict.status == "untouched" else verdict.message,
        )


@checker  # which puts what the reader's code raises into words
def _attempt(measure: Callable[[], float], measured: list[float]) -> None:
    measured.append(measure())
