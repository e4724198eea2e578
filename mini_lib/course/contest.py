"""Tune contenders on equal budgets and race them over seeds, with no finished run trained twice."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence

from mini_lib.course.contender import Contender, Standing, names_of
from mini_lib.course.device import sized
from mini_lib.course.experiment import Progress, make_optimizer
from mini_lib.course.names import some_weights
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import race_in_steps
from mini_lib.course.tasks import Task
from mini_lib.course.tuning import FIRST_RATES, best_rate, next_rates, ranking
from mini_lib.optim.prediction import momentum_of

# The shares of a run at which it is scored. The first gives the reader something to see at once.
SCORED_AT = (0.005, 0.05, 0.1, 0.15, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1)
FIRST_TUNING_SEED = 100  # beyond those of any race

Heat = list[tuple[Contender, Settings]]  # runs that train together
Work = Generator[bool, None, None]  # yields after each update: whether there is something new to show


def pauses_of(steps: int) -> list[int]:
    return sorted({max(1, round(share * steps)) for share in SCORED_AT})


class Contest:
    """Runs of `steps` updates on `make_task()`. Rates are tuned on `make_task(tuning=True)`."""

    def __init__(self, make_task: Callable[..., Task], steps: int) -> None:
        self.make_task, self.steps, self.task = functools.cache(make_task), steps, make_task()
        self.layers, self.rows = len(self.task.model(0)), len(self.task.batches(1, 0)[0].targets)
        self.tuning_seeds = range(
            FIRST_TUNING_SEED, FIRST_TUNING_SEED + sized(1, gpu=3, device=self.task.device)
        )
        # All by `Contender.as_trained`.
        self._trials: dict[Contender, dict[float, float]] = defaultdict(dict)
        self._runs: dict[Contender, dict[int, Progress]] = defaultdict(dict)
        self._failures: dict[Contender, str] = {}
        self._paused: dict[object, Work] = {}

    def train(self, contenders: Sequence[Contender], seeds: int) -> Work:
        """Do what is still to do. Work that was broken off goes on from there, if it is still what is needed."""
        key = entrants, _ = self._entrants(contenders), seeds
        work = self._paused.get(key) or self._work(entrants, seeds)
        self._paused = {}
        for news in work:
            self._paused = {key: work}
            yield news
            self._paused = {}

    def can_resume(self, contenders: Sequence[Contender], seeds: int) -> bool:
        return (self._entrants(contenders), seeds) in self._paused

    def standings(self, contenders: Sequence[Contender], seeds: int) -> list[Standing]:
        standings = []
        for contender, name in zip(contenders, names_of(contenders), strict=True):
            if problem := self._refusal(contender) or self._failures.get(contender.as_trained(), ""):
                standings.append(Standing(contender, name, problem=problem))
                continue
            entrant, runs = contender.as_trained(), []
            for seed in range(seeds) if (rate := self._rate(entrant)) else ():
                own = contender.settings(self.steps, rate or 0, seed)
                runs.append(dataclasses.replace(self._runs[entrant].get(seed, Progress(own)), settings=own))
            standings.append(Standing(contender, name, runs, dict(self._trials[entrant])))
        return standings

    def _entrants(self, contenders: Sequence[Contender]) -> tuple[Contender, ...]:
        return tuple(dict.fromkeys(each.as_trained() for each in contenders if not self._refusal(each)))

    def _refusal(self, contender: Contender) -> str:
        try:
            rate = FIRST_RATES[0] if contender.rate is None else contender.rate
            settings = contender.settings(self.steps, rate)
            settings.layers_per_stage(self.layers)
        except ValueError as error:
            return str(error)
        if contender.microbatches > self.rows:
            return f"micro-batches must be at most the {self.rows} rows of a batch, not {contender.microbatches}."
        if settings.does.predict and _lacks_momentum(settings):
            return 'prediction follows the momentum, and finds none under "momentum" or "betas" in the optimizer.'
        return ""

    def _rate(self, entrant: Contender) -> float | None:
        trials = self._trials[entrant]
        return entrant.rate or (None if next_rates(trials) else best_rate(trials))

    def _work(self, entrants: Sequence[Contender], seeds: int) -> Work:
        self._failures.clear()  # the reader may have mended a function that the contender calls
        while untuned := [each for each in entrants if each not in self._failures and not self._rate(each)]:
            trials = {
                each: [
                    each.settings(self.steps, rate, seed)
                    for rate in next_rates(self._trials[each])
                    for seed in self.tuning_seeds
                ]
                for each in untuned
            }
            yield from self._race(trials, tuning=True)
        to_do = {}
        for each in entrants:
            done = self._runs[each] = {seed: run for seed, run in self._runs[each].items() if run.finished}
            if each not in self._failures and (rate := self._rate(each)):
                to_do[each] = [
                    each.settings(self.steps, rate, seed) for seed in range(seeds) if seed not in done
                ]
        yield from self._race(to_do, tuning=False)

    def _race(self, runs: Mapping[Contender, list[Settings]], tuning: bool) -> Work:
        """The built-in runs share a heat. The reader's code has one for each rate, so that it fails alone."""
        heats: dict[object, Heat] = defaultdict(list)
        for entrant, own in runs.items():
            for run in own:
                heats[run.built_in or (entrant, run.rate)].append((entrant, run))
        task, pauses = (
            (self.make_task(tuning=True), [self.steps]) if tuning else (self.task, pauses_of(self.steps))
        )
        races = [(heat, race_in_steps([run for _, run in heat], pauses, task)) for heat in heats.values()]
        for _ in pauses:
            for heat, race in races:
                try:
                    while (scored := next(race, [])) is None:
                        yield False
                except Exception as error:
                    self._note_failure(heat, error, tuning)
                else:
                    self._note(heat, scored, tuning)
                yield True

    def _note(self, heat: Heat, scored: list[Progress], tuning: bool) -> None:
        means = ranking(scored)
        for (entrant, _), run in zip(heat, scored, strict=False):  # a heat that has failed has no scores
            if tuning:
                self._trials[entrant][run.settings.rate] = means[dataclasses.replace(run.settings, seed=0)]
            else:
                self._runs[entrant][run.settings.seed] = run

    def _note_failure(self, heat: Heat, error: Exception, tuning: bool) -> None:
        for entrant, run in heat:
            # An SVD raises where a sum would only overflow. Code that raises at every rate does so in the race too.
            if tuning and not run.built_in:
                self._trials[entrant][run.rate] = 0.0
            else:
                self._failures[entrant] = f"{type(error).__name__}: {error}"


def _lacks_momentum(settings: Settings) -> bool:
    with contextlib.suppress(Exception):  # the run itself will say what is wrong
        return not momentum_of(make_optimizer(settings, some_weights()).param_groups[0])
    return False
