"""Checkers for the exercises on schedules."""

import random
from collections.abc import Callable, Iterable
from typing import Any

from mini_lib.chapters.common.checking import read_schedule, require_within_limits
from mini_lib.course.exercise import checker, require
from mini_lib.schedule import Costs, DeadlockError, make_schedule, simulate


@checker
def check_cycle(cycle: Callable[[list[list[str]]], Iterable[int]]) -> str:
    """Compare the answer with the library's, on schedules with random warm-ups and a few adjacent actions swapped."""
    generator = random.Random(0)
    for trial in range(200):
        # The schedules grow, so that a wrong answer is shown the smallest on which it fails.
        workers, microbatches = 2 + trial // 50, 3 if trial < 100 else 20
        lines = str(make_schedule("1f1b", workers, microbatches)).splitlines()
        schedule = [line.split() for line in (generator.choices(lines, k=workers) if trial % 2 else lines)]
        for actions in generator.choices(schedule, k=trial % 5):
            place = generator.randrange(len(actions) - 1)
            actions.insert(place, actions.pop(place + 1))
        lines = list(map(" ".join, schedule))
        try:
            make_schedule(lines)
            expected, why = [], "That schedule runs."
        except DeadlockError as error:
            expected, why = list(error.cycle), str(error).partition(" Move")[0]
        answer = sorted(set(map(int, cycle(schedule))))
        require(answer == expected, f"For {lines} it finds {answer}, and not {expected}. {why}")
    return "In 200 schedules, it tells the workers that cause a deadlock from those that only wait for them."


@checker
def check_tight_memory(lines: Any) -> str:
    """Check a schedule that may hold the activations of only two micro-batches on each worker."""
    return _check_schedule(lines, microbatches=4, costs=Costs(), max_time=22, max_held=2)


@checker
def check_slow_link(lines: Any) -> str:
    """Check a schedule for links on which a transfer takes as long as a forward pass."""
    return _check_schedule(lines, microbatches=8, costs=Costs(transfer=1), max_time=34, max_held=5)


def _check_schedule(lines: Any, microbatches: int, costs: Costs, max_time: int, max_held: int) -> str:
    schedule = read_schedule(lines)
    require(
        (schedule.workers, schedule.stages, schedule.microbatches) == (3, 3, microbatches),
        f"The task has 3 workers with a stage each, and {microbatches} micro-batches. Your schedule has "
        f"N = {schedule.workers}, S = {schedule.stages} and M = {schedule.microbatches}.",
    )
    require(not schedule.splits, "Use only F and B here.")
    return require_within_limits(simulate(schedule, costs=costs), max_time, max_held)
