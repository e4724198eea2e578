"""Tune contenders on equal budgets and race them over seeds, with no run trained twice."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence

from mini_lib.course.contender import Contender, Standing, names_of
from mini_lib.course.device import sized
from mini_lib.course.experiment import Progress
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import race_in_steps
from mini_lib.course.tasks import Task
from mini_lib.course.tuning import FIRST_RATES, best_rate, next_rates, ranking

# The shares of a run at which it is scored. The first gives the reader something to see at once.
SCORED_AT = (0.005, 0.05, 0.1, 0.15, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1)
FIRST_TUNING_SEED = 100  # beyond those of any race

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
            contender.settings(self.steps, rate).layers_per_stage(self.layers)
        except ValueError as error:
            return str(error)
        if contender.microbatches > self.rows:
            return f"micro-batches must be at most the {self.rows} rows of a batch, not {contender.microbatches}."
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
            yield from self._race(trials, [self.steps], self.make_task(tuning=True), self._note_trials)
        to_do = {}
        for each in entrants:
            done = self._runs[each] = {seed: run for seed, run in self._runs[each].items() if run.finished}
            if each not in self._failures and (rate := self._rate(each)):
                to_do[each] = [
                    each.settings(self.steps, rate, seed) for seed in range(seeds) if seed not in done
                ]
        yield from self._race(to_do, pauses_of(self.steps), self.task, self._note_runs)

    def _note_trials(self, entrant: Contender, runs: list[Progress]) -> None:
        self._trials[entrant] |= {settings.rate: mean for settings, mean in ranking(runs).items()}

    def _note_runs(self, entrant: Contender, runs: list[Progress]) -> None:
        self._runs[entrant] |= {run.settings.seed: run for run in runs}

    def _race(
        self,
        runs: Mapping[Contender, list[Settings]],
        pauses: Sequence[int],
        task: Task,
        note: Callable[[Contender, list[Progress]], None],
    ) -> Work:
        """The built-in contenders share a heat. Each that has the reader's code runs alone, so it fails alone."""
        heats: dict[Contender | None, list[Contender]] = defaultdict(list)
        for entrant, own in runs.items():
            if own:
                heats[None if own[0].built_in else entrant].append(entrant)
        races = [
            (heat, race_in_steps([run for entrant in heat for run in runs[entrant]], pauses, task))
            for heat in heats.values()
        ]
        for _ in pauses:
            for heat, race in races:
                try:
                    while (scored := next(race, [])) is None:
                        yield False
                except Exception as error:
                    self._failures |= dict.fromkeys(heat, f"{type(error).__name__}: {error}")
                    scored = []
                for entrant in heat if scored else ():
                    note(entrant, [run for run in scored if run.settings in runs[entrant]])
                yield True
