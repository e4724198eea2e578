"""Compare configurations: tune each on the same budget, and train each on several seeds.

Runs are remembered for as long as Python runs, under the version of the code and data that they came from. So
no run is repeated, and a result from before an edit is never taken for one from after it.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace
from statistics import fmean

from mini_lib.course.contender import Contender, ContenderResult, names_of
from mini_lib.course.device import sized
from mini_lib.course.experiment import Progress, make_optimizer
from mini_lib.course.metrics import ACCURACY, LOSS
from mini_lib.course.names import some_weights
from mini_lib.course.readers_code import explain_error, version_of
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import race_in_steps
from mini_lib.course.tasks import Task
from mini_lib.course.tuning import FIRST_LRS, Trial, best_trial, next_trials
from mini_lib.optim.prediction import momentum_of

# The fractions of a run at which it is scored. The first gives the reader something to see at once.
SCORED_AT = (0.005, 0.05, 0.1, 0.15, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1)
FIRST_TUNING_SEED = 100  # far above the seeds that are compared, so that tuning shares none with them

Work = Generator[bool, None, None]  # yields after each update: whether there is something new to show

# By `Contest._key`. A run that raised is tried again whenever training starts.
RUNS: dict[Hashable, Progress] = {}


class Contest:
    """One comparison, of the reader's code as it is when this object is made."""

    def __init__(self, contenders: Sequence[Contender], task: Task, steps: int, seeds: int) -> None:
        self.contenders, self.task, self.steps, self.seeds = contenders, task, steps, seeds
        self.metric = ACCURACY if task.has_accuracy else LOSS
        self._tuning_seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + sized(1, gpu=3, device=task.device))
        self._layers, self._batch_size = task.layers, task.batch_size
        self._task_version = version_of(task.definition)
        self._version_of = functools.cache(version_of)
        # Two contests with the same request need the same runs.
        self.request = (
            seeds,
            [
                (contender.rate, contender.momenta, self._key(contender.settings(steps, FIRST_LRS[0])))
                for contender in contenders
                if not self._refusal(contender)
            ],
        )

    def results(self) -> list[ContenderResult]:
        """How each configuration has done so far."""
        return list(map(self._result, self.contenders, names_of(self.contenders)))

    def train(self) -> Work:
        """Do the tuning and the training that are still missing."""
        for run in self._all_runs():
            if run.error:
                RUNS.pop(self._key(run.settings), None)
        remake = functools.cache(self.task.remake)  # from the data as it is now, which is what was hashed
        while missing := [run.settings for run in self._all_runs() if not run.finished]:
            trials = [run for run in missing if run.seed in self._tuning_seeds]
            if trials:
                yield from self._train(trials, remake(tuning=True), scored_at=[1])
            else:
                yield from self._train(missing, remake(tuning=False), SCORED_AT)

    def _all_runs(self) -> list[Progress]:
        return [run for result in self.results() for run in result.all_runs]

    def _result(self, contender: Contender, name: str) -> ContenderResult:
        """Follow a configuration's search as far as its trials have run, and then look up its run for each seed.

        The reader's code may raise merely because a run has diverged, as an SVD does. So a trial that raises gets
        the lowest score, and the search continues.
        """
        result = ContenderResult(contender, name, problem=self._refusal(contender), metric=self.metric)
        if result.problem:
            return result
        while not contender.rate and (trials := next_trials(result.trials, contender.momenta)):
            by_trial = {trial: self._look_up(result, trial, self._tuning_seeds) for trial in trials}
            if not all(run.finished for run in result.all_runs):
                return result
            for trial, runs in by_trial.items():
                error = _first_error(runs)
                if error:
                    result.trials[trial], result.trial_errors[trial] = -math.inf, error
                else:
                    result.trials[trial] = self.metric.sign * fmean(map(self.metric.final, runs))
        chosen = Trial(contender.rate, contender.momenta[0]) if contender.rate else best_trial(result.trials)
        if chosen in result.trial_errors:  # the best trial has raised, so none has worked
            result.problem = result.trial_errors[chosen]
            return result
        runs = self._look_up(result, chosen, range(self.seeds))
        result.problem = _first_error(runs)
        result.runs = [] if result.problem else runs
        return result

    def _look_up(self, result: ContenderResult, trial: Trial, seeds: range) -> list[Progress]:
        """What is remembered of a configuration's run on each of these seeds. Adds them to `result.all_runs`."""
        runs = []
        for seed in seeds:
            settings = result.contender.settings(self.steps, *trial, seed)
            runs.append(replace(RUNS.get(self._key(settings), Progress(settings)), settings=settings))
        result.all_runs += tuple(runs)
        return runs

    def _key(self, run: Settings) -> Hashable:
        """All that a run's result depends on. Its seed tells whether it is a trial, scored on held-out samples."""
        # Synchronous training does not depend on how the model and the batches are cut. That need not hold for the
        # reader's own model, which may have BatchNorm, or own optimizer, which sees a stage's weights together.
        if run.does.flush and run.built_in and self.task.built_in:
            run = replace(run, stages=1, microbatches=1)
        fields = [self._version_of(field) if callable(field) else field for field in vars(run).values()]
        return self._task_version, *fields

    def _train(self, runs: list[Settings], task: Task, scored_at: Sequence[float]) -> Work:
        """Train the runs side by side, and remember their scores at these fractions of the way.

        The runs that use none of the reader's code form one group. The others get a group for each setting, so
        that an error in one stops no other.
        """
        groups: dict[object, list[Settings]] = defaultdict(list)
        for run in runs:
            groups[(run.built_in and task.built_in) or replace(run, seed=0)].append(run)
        pauses = sorted({max(1, round(fraction * self.steps)) for fraction in scored_at})
        races = [(group, race_in_steps(group, pauses, task)) for group in groups.values()]
        for _ in pauses:
            for group, race in races:
                try:
                    while (scored := next(race, [])) is None:
                        yield False
                except Exception as error:
                    message = explain_error(error) or f"{type(error).__name__}: {error}"
                    scored = [Progress(run, error=message) for run in group]
                RUNS.update({self._key(run.settings): run for run in scored})
                yield True

    def _refusal(self, contender: Contender) -> str:
        """Why this configuration cannot run, or "" if it can."""
        try:
            settings = contender.settings(
                self.steps, FIRST_LRS[0] if contender.rate is None else contender.rate
            )
            settings.layers_per_stage(self._layers)
        except ValueError as error:
            return str(error)
        if contender.microbatches > self._batch_size:
            return (
                f"micro-batches must be at most the {self._batch_size} samples of a batch, "
                f"not {contender.microbatches}."
            )
        if settings.does.predict and _lacks_momentum(settings):
            return 'prediction follows the momentum, and finds none under "momentum" or "betas" in the optimizer.'
        return ""


def _first_error(runs: Sequence[Progress]) -> str:
    return next((run.error for run in runs if run.error), "")


def _lacks_momentum(settings: Settings) -> bool:
    with contextlib.suppress(Exception):  # the run itself will say what is wrong
        return not momentum_of(make_optimizer(settings, some_weights()).param_groups[0])
    return False
