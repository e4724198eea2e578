"""The ranked table of a contest, and what may be concluded from it."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance

from mini_lib.course.contender import Standing
from mini_lib.course.experiment import Progress
from mini_lib.course.names import method_name, optimizer_name
from mini_lib.course.recipe import pipeline_times
from mini_lib.course.tuning import TRIALS, best_rate

# Student's t at 95%, two-sided, from 1 degree of freedom up. The last serves for more, and errs towards "noise".
T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179)


def within_noise(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the seeds' spread could explain the difference of the means, by Welch's t-test at 95%.

    >>> within_noise([80, 82, 84], [79, 81, 83]), within_noise([80, 82, 84], [70, 71, 72])
    (True, False)
    """
    if min(len(first), len(second)) < 2:
        return True
    one, other = variance(first) / len(first), variance(second) / len(second)
    spread = one**2 / (len(first) - 1) + other**2 / (len(second) - 1)
    freedom = round((one + other) ** 2 / spread, 6) if spread else 1
    t = T_95[min(int(freedom), len(T_95)) - 1]
    return abs(fmean(first) - fmean(second)) <= t * math.sqrt(one + other)


def times_of(run: Progress, steps: Sequence[int]) -> list[float]:
    """Pipeline time in one unit for every depth: an eighth of the model's work on a batch."""
    return [time * 8 / run.settings.stages for time in pipeline_times(run.settings, steps)]


def ranked_table(standings: Sequence[Standing]) -> list[dict[str, object]]:
    """The best first. There are no ranks until all have finished, and none for a contender that cannot run."""
    ranked, rows = _ranked(standings), []
    for standing in [*ranked, *(each for each in standings if each not in ranked)]:
        contender, runs = standing.contender, standing.runs
        row: dict[str, object] = dict.fromkeys(["rank", "contender", "accuracy (%)", "SD", "within noise of"])
        if standing in ranked:
            scores = _scores(standing)
            row["rank"], row["accuracy (%)"] = _rank(standing, ranked), f"{fmean(scores):.1f}"
            row["SD"] = f"{stdev(scores):.1f}" if len(scores) > 1 else None
            row["within noise of"] = ", ".join(
                f"#{_rank(each, ranked)}" for each in _level_with(standing, ranked)
            )
        row |= {"contender": standing.name, **settings_of(standing)}
        if contender.rate is None:
            row["rate"] = (
                f"{runs[0].settings.rate:g}, tuned" if runs else f"tried {len(standing.trials)} of {TRIALS}"
            )
        row["pipeline time"] = round(times_of(runs[0], [runs[0].settings.steps])[0]) if runs else None
        rows.append(row)
    return rows


def settings_of(standing: Standing) -> dict[str, object]:
    contender = standing.contender
    return {
        "optimizer": optimizer_name(contender.optimizer),
        "remedy": method_name(contender.remedy),
        "rate": standing.runs[0].settings.rate if standing.runs else contender.rate,
        "momentum": "its own" if callable(contender.optimizer) else contender.momentum,
        "stages": contender.stages,
        "micro-batches": contender.microbatches,
    }


def conclusions(standings: Sequence[Standing]) -> list[str]:
    """Who won, who could not run, and why the comparison may be unfair."""
    ranked = _ranked(standings)
    notes = [_verdict(ranked)] if ranked else []
    for each in standings:
        if each.problem:
            notes.append(f"{_quoted(each)} is out of the race: {each.problem}")
        elif diverged := _diverged(each):
            seeds = f"{diverged} of {len(each.runs)} seeds"
            notes.append(f"{_quoted(each)} diverged on {seeds}, and scores 0 there. Try a lower rate.")
        if each.runs and each.trials and best_rate(each.trials) in (min(each.trials), max(each.trials)):
            notes.append(
                f"{_quoted(each)} did best at an end of the rates tried. A rate beyond may be better."
            )
    if any(each.trials for each in ranked):
        notes.append(f"Each tuned rate is the best of {TRIALS}, on training rows that were held out.")
    if len(ranked) > 1 and any(each.contender.rate is not None for each in ranked):
        notes.append(
            "A rate that is typed in may favour one contender. Press Tune rates for a fair comparison."
        )
    return notes


def _verdict(ranked: Sequence[Standing]) -> str:
    best, seeds = ranked[0], len(ranked[0].runs)
    if _diverged(best):
        return "Nobody wins, since the best diverged too."
    if len(ranked) == 1:
        return f"{_quoted(best)} ends at {fmean(_scores(best)):.1f}%."
    lead = f"{fmean(_scores(best)) - fmean(_scores(ranked[1])):.1f} points"
    if seeds == 1:
        return f"{_quoted(best)} leads by {lead}, but one seed cannot tell that from noise. Use more."
    if level := _level_with(best, ranked):
        others = " and of ".join(map(_quoted, level))
        return f"No clear winner: {_quoted(best)} is first, but within the noise of {others}."
    if _diverged(ranked[1]):
        return f"{_quoted(best)} wins, and the next best diverged."
    return f"{_quoted(best)} wins by {lead}, which is beyond the noise of {seeds} seeds."


def _quoted(standing: Standing) -> str:
    return f'"{standing.name}"'  # since a name may have a comma in it


def _ranked(standings: Sequence[Standing]) -> list[Standing]:
    running = [each for each in standings if not each.problem]
    done = all(each.finished for each in running)
    return sorted(running, key=lambda each: -fmean(_scores(each))) if done else []


def _rank(standing: Standing, ranked: Sequence[Standing]) -> int:
    return 1 + ranked.index(standing)


def _level_with(standing: Standing, ranked: Sequence[Standing]) -> list[Standing]:
    """A diverged seed's 0 is no noise, and would make a spread wide enough to hide any difference."""
    others = [
        each for each in ranked if each is not standing and not _diverged(each) and not _diverged(standing)
    ]
    return [each for each in others if within_noise(_scores(each), _scores(standing))]


def _diverged(standing: Standing) -> int:
    return sum(run.diverged for run in standing.runs)


def _scores(standing: Standing) -> list[float]:
    return [100 * run.accuracy for run in standing.runs]
