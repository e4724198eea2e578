"""The cost model against published runs."""

from dataclasses import replace

import pytest

from mini_lib.course.cost_model import predict
from mini_lib.course.published import A100, FITTED, RUNS, fit

GIB = 2**30


@pytest.mark.parametrize("name", [name for name in RUNS if name not in FITTED])
def test_a_run_that_was_left_out_of_the_fit_is_predicted_and_fits(name):
    assert abs(RUNS[name].error) < 0.1  # the target is 15%, and the chapter says 10%
    assert RUNS[name].prediction.fits


def test_only_the_smallest_runs_are_fitted_and_they_alone_give_the_efficiency():
    assert FITTED == ["Korthikanti 22B, full", "Korthikanti 22B, selective", "Llama 3, 8K GPUs"]
    for names in (FITTED[:2], FITTED[2:]):
        alike = [run for run in RUNS.values() if run.cluster == RUNS[names[0]].cluster]
        fewest = min(run.strategy.gpus for run in alike)
        assert [run.name for run in alike if run.strategy.gpus == fewest] == names
        halved = [replace(RUNS[name], seconds=2 * RUNS[name].seconds) for name in names]
        assert fit(halved).efficiency == pytest.approx(halved[0].cluster.efficiency / 2)


def test_megatrons_times_are_those_of_its_own_formula_for_flops():
    n, s, blocks, h, vocabulary = 1792, 2048, 60, 10240, 51200
    flops = 96 * n * s * blocks * h**2 * (1 + s / (6 * h) + vocabulary / (16 * blocks * h))
    assert RUNS["Megatron 76B"].seconds == pytest.approx(flops / (1024 * 140e12))


@pytest.mark.parametrize(
    ("size", "mfu", "plain", "both", "state"),
    [
        ("22B", 0.415, 59.25, 9.5625, 45.5625),
        ("175B", 0.514, 66.84375, 12.3515625, 45.5625),
        ("530B", 0.560, 114.0234375, 23.076171875, 31.640625),
        ("1T", 0.563, 131.25, 26.5625, 32.958984375),
    ],
)
def test_korthikantis_mfu_and_memory(size, mfu, plain, both, state):
    run = RUNS[f"Korthikanti {size}, selective"]
    assert run.mfu == pytest.approx(mfu, abs=0.003)
    blocks = replace(run.model, vocabulary=0)  # the paper's figure leaves out the embedding
    neither = replace(run.strategy, recompute="none", sequence_parallel=False)
    without, with_both = (predict(blocks, run.batch_size, each, A100) for each in (neither, run.strategy))
    assert without.memory["activations"] == pytest.approx(plain * GIB)
    assert without.total_memory - plain * GIB == pytest.approx(state * GIB, rel=1e-3)
    # It also leaves out the scores of the one block that is being recomputed.
    scores = 5 * blocks.heads * 2048**2 * run.strategy.microbatch_size / 8
    assert with_both.memory["activations"] == pytest.approx(both * GIB + scores)
