"""Tune a synchronous and an asynchronous 8-stage pipeline on equal budgets, then compare them on test data."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from statistics import fmean

import torch

from benchmarks.harness import Row, ratios
from mini_lib.course.experiment import Progress, train
from mini_lib.course.recipe import BEST_ASYNCHRONOUS, time_to_reach, with_microbatches
from mini_lib.course.settings import METHODS, Settings
from mini_lib.course.sweep import sweep
from mini_lib.course.tasks import Task, fashion_task, text_task
from mini_lib.course.tuning import over_seeds, ranking

MICROBATCHES = 8
TEST_SEEDS = range(10, 15)  # none of which tuning uses


def fashion_candidates(synchronous: bool) -> Iterator[Settings]:
    """72 for each optimizer. With no remedy to choose, the synchronous side gets a finer grid."""
    for optimizer, lowest in {"sgd": 0.03, "adam": 0.0005, "nadam": 0.0005, "muon": 0.0025}.items():
        methods = [name for name, method in METHODS.items() if method.flush == synchronous]
        momenta = [0.9, 0.99] if optimizer == "nadam" else [0.5, 0.9]
        if synchronous:
            momenta = [0.5, 0.7, 0.8, 0.9, 0.95, 0.99]
        for method, momentum, rung in itertools.product(
            methods, momenta, range(0, 12, 1 if synchronous else 2)
        ):
            # Momentum lengthens SGD's step by 1 / (1 - momentum).
            rate = lowest * 2 ** (rung / 2) * (1 - momentum if optimizer == "sgd" else 1)
            yield Settings(optimizer, method, rate=float(f"{rate:.2g}"), momentum=momentum)


def text_candidates(synchronous: bool) -> Iterator[Settings]:
    """9 for each optimizer: three rates, by three momenta or by three remedies."""
    for optimizer, lowest, usual in [("adam", 0.002, 0.9), ("nadam", 0.002, 0.99), ("muon", 0.007, 0.9)]:
        methods = ["synchronous"] if synchronous else ["stale", "gap-aware-update", "prediction"]
        momenta = [0.7, 0.9, 0.95] if synchronous else [usual]
        for method, momentum, rung in itertools.product(methods, momenta, range(3)):
            yield Settings(optimizer, method, rate=round(lowest * 3**rung, 4), momentum=momentum, steps=300)


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    task: Callable[..., Task]
    candidates: Callable[[bool], Iterator[Settings]]
    finalists: int  # the best candidates on seed 0, which are tried again
    further_seeds: range
    every: int  # updates between scorings of a final run
    recipe: Settings | None = None  # is held to the targets; else the winner of the search is reported


FASHION = Study(
    "Fashion-MNIST", fashion_task, fashion_candidates, 8, range(1, 5), 10, recipe=BEST_ASYNCHRONOUS
)
TEXT = Study("Transformer", text_task, text_candidates, 3, range(1, 3), 20)


def run(device: torch.device) -> list[Row]:
    return [row for study in (FASHION, TEXT) for row in rows_of(study, device)]


def rows_of(study: Study, device: torch.device) -> Iterator[Row]:
    winners = []
    for synchronous in (True, False):
        first_round, final_round = tune(study, synchronous, device)
        winners.append(next(iter(final_round.items())))
        for settings in best_of_each_kind(first_round):
            yield Row(f"{study.name}, held out: {describe(settings)}", [100 * first_round[settings]], "%")
    (flushing, held_out), (winner, _) = winners
    unflushed = study.recipe or winner
    target = math.floor(100 * held_out - 2) / 100

    task = study.task(device=device)

    def tested(settings: Settings) -> list[Progress]:
        return [train(seeded, task, study.every) for seeded in over_seeds([settings], TEST_SEEDS)]

    baseline = [with_microbatches(run, MICROBATCHES) for run in tested(flushing)]
    yield from summarize(study, baseline, target)
    recipe = dataclasses.replace(unflushed, microbatches=MICROBATCHES)
    # A delay of 1 is nearer to none than to 7, so the synchronous rate and momentum may suit it better.
    borrowed = dataclasses.replace(recipe, rate=flushing.rate, momentum=flushing.momentum)
    cut_winner = dataclasses.replace(winner, microbatches=MICROBATCHES)
    for settings in dict.fromkeys([unflushed, recipe, borrowed, cut_winner]):
        runs = tested(settings)
        yield from summarize(study, runs, target)
        yield from compare(study, runs, baseline, target, study.recipe is not None and settings == recipe)


def tune(study: Study, synchronous: bool, device: torch.device) -> list[dict[Settings, float]]:
    """Held-out accuracies, the best first: of all candidates on one seed, then of the finalists on more."""
    task = study.task(tuning=True, device=device)
    first_round = ranking(sweep(study.candidates(synchronous), task))
    finalists = list(first_round)[: study.finalists]
    return [first_round, ranking(sweep(over_seeds(finalists, study.further_seeds), task))]


def best_of_each_kind(ranked: dict[Settings, float]) -> list[Settings]:
    best: dict[object, Settings] = {}
    for settings in ranked:
        best.setdefault((settings.optimizer, settings.method), settings)
    return list(best.values())


def summarize(study: Study, runs: list[Progress], target: float) -> Iterator[Row]:
    name = f"{study.name}, test: {describe(runs[0].settings)}"
    yield Row(name, [100 * run.accuracy for run in runs], "%")
    yield Row(f"{name}: pipeline time to {target:.0%}", [time_to_reach(run, target) for run in runs], "units")


def compare(
    study: Study, runs: list[Progress], baseline: list[Progress], target: float, is_recipe: bool
) -> Iterator[Row]:
    name = f"{study.name}, test: {describe(runs[0].settings)}"
    shortfall = 100 * (fmean(run.accuracy for run in baseline) - fmean(run.accuracy for run in runs))
    yield Row(f"{name}: mean below synchronous", [shortfall], "points", at_most=1 if is_recipe else None)
    for flushing in ("zero-bubble", "1f1b"):
        times = [[time_to_reach(run, target, flushing) for run in side] for side in (runs, baseline)]
        yield Row(
            f"{name}: time to {target:.0%} beside {flushing}",
            ratios(*times),
            at_most=1 if is_recipe else None,
        )


def describe(settings: Settings) -> str:
    cut = f", {settings.microbatches} micro-batches" if settings.microbatches > 1 else ""
    return f"{settings.optimizer}, {settings.method}, rate {settings.rate:g}, momentum {settings.momentum:g}{cut}"
