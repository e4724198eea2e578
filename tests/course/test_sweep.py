import dataclasses
import itertools

import pytest
import torch

from mini_lib.course.experiment import train
from mini_lib.course.models import residual_mlp
from mini_lib.course.settings import METHODS, OPTIMIZERS, Settings
from mini_lib.course.sweep import MOST_IN_ENSEMBLE, race, sweep
from mini_lib.course.tasks import fashion_task


@pytest.fixture
def task():
    """Narrow, to be quick. NAdam keeps a running product in the default dtype, so that is float64 too."""
    full = fashion_task(dtype=torch.float64)
    torch.set_default_dtype(torch.float64)
    yield dataclasses.replace(
        full,
        model=lambda seed: residual_mlp(width=12, seed=seed),
        scored=(full.scored.inputs[:200], full.scored.targets[:200]),
    )
    torch.set_default_dtype(torch.float32)


def assert_same(run, expected):
    assert (run.settings, run.steps, run.accuracies) == (
        expected.settings,
        expected.steps,
        expected.accuracies,
    )
    assert run.losses == pytest.approx(expected.losses, abs=1e-9), run.settings
    assert run.gaps == pytest.approx(expected.gaps, abs=1e-9), run.settings


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_method_equals_pipeline(task, optimizer):
    runs = [
        Settings(optimizer, method, stages, rate, momentum=0.8, steps=10, seed=seed)
        for method in METHODS
        for stages, rate, seed in [(5, 0.02, 0), (2, 0.005, 1)]
    ]
    *_, raced = race(runs, [6, 10], task)
    for run in raced:
        assert_same(run, train(run.settings, task, every=6))


@pytest.mark.parametrize("method", METHODS)
def test_a_lone_run_equals_pipeline_through_warm_up(task, method):
    settings = Settings(method=method, stages=8, steps=40)
    assert_same(sweep([settings], task)[0], train(settings, task, every=40))


def test_on_one_stage_every_method_equals_its_own_pipeline(task):
    runs = [Settings(method=method, stages=1, steps=5) for method in METHODS]
    for settings, run in zip(runs, sweep(runs, task), strict=True):
        assert_same(run, train(settings, task))


def test_results_keep_the_order_of_runs_that_cannot_share_an_ensemble(task):
    crowd = [Settings(rate=0.001 * (1 + n), steps=3) for n in range(MOST_IN_ENSEMBLE + 1)]
    odd = [Settings("adam", steps=3), Settings(momentum=0, steps=3), Settings(stages=1, steps=5), crowd[0]]
    runs = odd + crowd
    results = sweep(iter(runs), task)
    assert [result.settings for result in results] == runs
    for result in [*results[:4], results[-1]]:
        assert_same(result, train(result.settings, task))


def test_a_diverged_member_is_marked_and_harms_no_other(task):
    calm = Settings(method="stale", steps=30)
    wild, beside = sweep([dataclasses.replace(calm, rate=1e30), calm], task)
    assert wild.diverged and wild.accuracy == 0
    assert_same(beside, train(calm, task, every=30))


def test_a_race_trains_only_as_far_as_it_is_watched(task):
    runs = [Settings(steps=10**6), Settings(steps=3)]
    *_, (long, short) = itertools.islice(race(runs, itertools.count(2, 2), task), 3)
    assert (long.steps, short.steps) == ((2, 4, 6), (2, 3))


def test_the_readers_random_numbers_and_grad_mode_do_not_matter(task):
    state = torch.get_rng_state()
    with torch.no_grad():
        quiet = sweep([Settings(steps=3)], task)
    assert quiet == sweep([Settings(steps=3)], task)
    assert torch.equal(state, torch.get_rng_state())


def test_refusals(task):
    with pytest.raises(ValueError, match="microbatches=1"):
        sweep([Settings(microbatches=2)], task)
    with pytest.raises(ValueError, match="stages must be at most"):
        sweep([Settings(stages=9)], task)
    with pytest.raises(ValueError, match="pauses"):
        next(race([Settings()], [0], task))
