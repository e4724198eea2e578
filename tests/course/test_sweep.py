import dataclasses
import functools
import itertools
import random

import pytest
import torch
from torch import nn

from mini_lib.course.data import Examples, batches
from mini_lib.course.experiment import train
from mini_lib.course.models import residual_mlp, seeded
from mini_lib.course.settings import METHODS, OPTIMIZERS, Settings
from mini_lib.course.sweep import MOST_IN_ENSEMBLE, sweep
from mini_lib.course.tasks import fashion_task, text_task
from mini_lib.optim import Remedy
from tests.course.racing import race


@pytest.fixture
def task():
    """Narrow, to be quick. NAdam keeps a running product in the default dtype, so that is float64 too."""
    full = fashion_task(dtype=torch.float64)
    torch.set_default_dtype(torch.float64)
    yield dataclasses.replace(
        full,
        model=lambda seed: residual_mlp(width=12, seed=seed),
        scored=Examples(full.scored.inputs[:200], full.scored.targets[:200]),
    )
    torch.set_default_dtype(torch.float32)


def assert_same(run, expected):
    assert (run.settings, run.steps) == (expected.settings, expected.steps)
    assert run.accuracies == pytest.approx(expected.accuracies, abs=1e-6)  # far less than one sample
    assert run.losses == pytest.approx(expected.losses, abs=1e-9), run.settings
    assert run.scored_losses == pytest.approx(expected.scored_losses, abs=1e-9), run.settings
    assert run.gaps == pytest.approx(expected.gaps, abs=1e-9), run.settings


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_method_equals_pipeline(task, optimizer):
    runs = [
        Settings(optimizer, method, stages, rate, momentum=0.8, steps=10, seed=seed)
        for method in METHODS
        for stages, rate, seed in [(5, 0.02, 0), (5, 0.004, 1), (2, 0.005, 1)]
    ]
    *_, raced = race(runs, [6, 10], task)
    for run in raced:
        assert_same(run, train(run.settings, task, every=6))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_lone_run_equals_pipeline_through_warm_up(task, method):
    settings = Settings(method=method, stages=8, steps=40)
    assert_same(sweep([settings], task)[0], train(settings, task, every=40))


@pytest.fixture
def only_batched(monkeypatch):
    monkeypatch.setattr("mini_lib.course.sweep.PipelineRun", None)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_microbatches_are_batched_and_equal_pipeline(task, method, only_batched):
    draw = random.Random(method)
    runs = [
        Settings(optimizer, method, stages, rate, steps=5, seed=seed, microbatches=microbatches)
        for optimizer, microbatches, stages in zip(
            draw.sample(list(OPTIMIZERS), 2), (3, 5), (8, 4), strict=True
        )
        for seed, rate in enumerate((0.02, 0.003))
    ]
    for run in sweep(runs, task):
        assert_same(run, train(run.settings, task))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_the_transformer_is_batched_and_equals_pipeline(task, only_batched):
    text, settings = text_task(width=8), Settings("muon", "prediction", 3, 0.01, steps=4, microbatches=2)
    assert_same(sweep([settings], text)[0], train(settings, text))


class ByNorm(Remedy):
    def correct(self, gradient, weight, forward_weight, delay):
        return gradient / (1 + (weight - forward_weight).norm())


def test_the_readers_own_race_beside_the_built_in_ones(task):
    own = Settings(lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9), steps=10)
    runs = [
        own,
        Settings(steps=10),
        Settings(method=ByNorm, steps=10),
        Settings(torch.optim.Adagrad, steps=10),
    ]
    *_, raced = race(runs, [6, 10], task)
    assert raced[0].losses == pytest.approx(raced[1].losses, abs=1e-9)
    for settings, run in zip(runs, raced, strict=True):
        assert_same(run, train(settings, task, every=6))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def tied():
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    second.weight = first.weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout,
        lambda: nn.BatchNorm1d(12),
        lambda: nn.BatchNorm1d(12, track_running_stats=False),
        lambda: nn.Softmax(0),
        lambda: nn.Linear(12, 12).requires_grad_(False),
        lambda: Branching(12, 12),
        tied,
        lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 12)),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    ],
)
def test_any_model_gets_pipelines_result(task, layer):
    def model(seed):
        with seeded(seed):
            return nn.Sequential(nn.Identity(), nn.Linear(196, 12), layer(), nn.Linear(12, 10))

    odd = dataclasses.replace(task, model=model)
    runs = [
        Settings("muon", method, 4, 0.01, steps=4, microbatches=2) for method in ("synchronous", "gap-aware")
    ]
    for run in sweep(runs, odd):
        assert_same(run, train(run.settings, odd))


class Doubling(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_sequential_with_a_forward_of_its_own_is_refused_as_by_pipeline(task):
    """An ensemble would run that forward once for each stage."""
    odd = dataclasses.replace(task, model=lambda seed: Doubling(nn.Linear(196, 12), nn.Linear(12, 10)))
    with pytest.raises(TypeError, match="Doubling"):
        sweep([Settings(stages=2, steps=3)], odd)


def test_ignored_targets_and_more_microbatches_than_samples_get_pipelines_result(task):
    inputs, labels = task.scored
    for targets, microbatches in [(labels.where(labels > 2, -100), 3), (labels, 9)]:
        odd = dataclasses.replace(task, batches=functools.partial(batches, inputs, targets, 8))
        runs = [Settings(stages=4, steps=3, seed=seed, microbatches=microbatches) for seed in range(2)]
        for run in sweep(runs, odd):
            assert_same(run, train(run.settings, odd))


def test_a_loss_that_is_no_mean_over_samples_gets_pipelines_result(task):
    summed = dataclasses.replace(task, loss_fn=nn.CrossEntropyLoss(reduction="sum"))
    runs = [Settings(stages=4, steps=3, rate=1e-4, microbatches=3, seed=seed) for seed in range(2)]
    for run in sweep(runs, summed):
        assert_same(run, train(run.settings, summed))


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
    with pytest.raises(ValueError, match="stages must be at most"):
        sweep([Settings(stages=9)], task)
    with pytest.raises(ValueError, match="pauses"):
        next(race([Settings()], [0], task))
