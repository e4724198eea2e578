"""Work out when "async" reaches a loss sooner than the best synchronous schedule.

The numbers of updates come from recorded runs, and the time of an update from the simulator.
"""

import functools
import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from mini_lib.chapters.common.conditions import IDEAL, Conditions, best_synchronous
from mini_lib.course.experiment import Progress
from mini_lib.course.ledger import recorded_study
from mini_lib.course.tuning import by_settings
from mini_lib.schedule import Costs, Schedule, make_schedule, simulate

FEWEST_SIMULATED = 48  # micro-batches, so that jitter averages out


def updates_to_hold(run: Progress, loss: float) -> float:
    """Return the update from which the run's test loss stays at or below `loss`, or infinity if there is none."""
    held = math.inf
    for step, scored in zip(run.steps, run.scored_losses, strict=True):
        held = min(held, step) if scored <= loss else math.inf
    return held


def updates_needed(stale: Sequence[Progress], synchronous: Sequence[Progress]) -> tuple[float, list[float]]:
    """Return a target loss, and by seed how many times more updates the stale run needs to reach it.

    The target is the highest loss that any full-length run ends on. `synchronous` also has shorter runs, and
    the quickest one counts, since a run that is told to end sooner lowers its learning rate sooner.
    """
    loss = max(run.loss for run in [*stale, *synchronous] if run.settings.steps == stale[0].settings.steps)

    def quickest(seed: int) -> float:
        return min(updates_to_hold(run, loss) for run in synchronous if run.settings.seed == seed)

    return loss, [updates_to_hold(run, loss) / quickest(run.settings.seed) for run in stale]


def recorded() -> list[Progress]:
    """Return the transformer's test runs from the study in docs/recipe.md."""
    return recorded_study("accuracy", "Transformer")


@functools.cache
def recorded_prices() -> dict[tuple[int, int], float]:
    """Return the price of staleness by (stages, micro-batches): how many times more updates the stale runs needed.

    Each figure is the median over the seeds of `updates_needed`.
    """
    synchronous = [run for run in recorded() if run.settings.does.flush]
    return {
        (side.stages, side.microbatches): median(updates_needed(seeds, synchronous)[1])
        for side, seeds in by_settings(recorded()).items()
        if not side.does.flush
    }


def price_at(prices: dict[tuple[int, int], float], stages: int, microbatches: int) -> float:
    """Look up the price of staleness for these stages and micro-batches.

    Where no run was recorded, interpolate between the deepest pipeline's runs, by stage 0's mean delay.

    >>> price_at({(8, 1): 3.0, (8, 7): 1.5}, stages=5, microbatches=1)
    2.25
    """
    if (stages, microbatches) in prices:
        return prices[stages, microbatches]
    deepest = max(prices)[0]
    known = sorted([(0.0, 1.0), *(((s - 1) / m, price) for (s, m), price in prices.items() if s == deepest)])
    delay = (stages - 1) / microbatches
    if delay > known[-1][0]:
        raise ValueError(
            f"No run had a mean delay above {known[-1][0]:g}. Use fewer stages, or more micro-batches."
        )
    delays, known_prices = zip(*known, strict=True)
    return float(np.interp(delay, delays, known_prices))


def time_per_update(workers: int, microbatches: int, conditions: Conditions = IDEAL) -> tuple[float, float]:
    """Return the time of an update under "async", and under the best synchronous schedule found.

    The synchronous schedule has two stages on each worker, and may hold as many activations as "async". The
    unit of time is one worker's work on a batch.

    >>> [round(time, 2) for time in time_per_update(4, 4)]
    [1.0, 1.12]
    """
    batches = math.ceil(FEWEST_SIMULATED / microbatches)

    def pace(schedule: Schedule, costs: Costs) -> float:
        # Filling and emptying the pipe take as long in a short run as in a longer one.
        short, long = (
            simulate(schedule, times * batches, costs, jitter=conditions.jitter) for times in (1, 2)
        )
        return (long.duration - short.duration) / batches / (3 * microbatches)

    best = best_synchronous(workers, microbatches, workers, conditions._replace(jitter=0.0))
    asynchronous = make_schedule("async", workers, microbatches)
    return pace(asynchronous, conditions.costs(workers, chunks=1)), pace(best.schedule, best.costs)


def time_ratio(workers: int, microbatches: int, conditions: Conditions = IDEAL) -> float:
    """Return the time that "async" takes to reach the target loss, over the synchronous time."""
    asynchronous, synchronous = time_per_update(workers, microbatches, conditions)
    return price_at(recorded_prices(), workers, microbatches) * asynchronous / synchronous
