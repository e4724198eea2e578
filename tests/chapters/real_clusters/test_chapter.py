"""The cost model and the simulator against published runs, and chapter 13's claims."""

import pytest

from mini_lib.course.cluster import Strategy
from mini_lib.course.cost_model import predict
from mini_lib.course.published import A100, RUNS
from scripts.zero_bubble_runs import MODELS, PROFILED_RUNS
from tests.notebooks import run_cells

CHAPTER = "13_real_clusters"
GIB = 2**30
BUBBLES = [  # of 1F1B and ZB-H1, from table 5 of Qi et al., in the order of PROFILED_RUNS
    *[
        (0.2431, 0.1585),
        (0.1985, 0.1242),
        (0.1240, 0.0674),
        (0.2347, 0.1323),
        (0.1898, 0.1045),
        (0.1091, 0.0554),
    ],
    *[
        (0.2552, 0.1397),
        (0.2082, 0.1088),
        (0.1251, 0.0576),
        (0.2646, 0.1421),
        (0.2168, 0.1106),
        (0.1352, 0.0594),
    ],
]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "bubbles"), list(zip(PROFILED_RUNS, BUBBLES, strict=True)))
def test_zero_bubbles_tables_are_met_with_nothing_fitted(run, bubbles):
    plain, zero_bubble = run.timeline("1f1b"), run.timeline("zero-bubble")
    assert (plain.bubble, zero_bubble.bubble) == pytest.approx(bubbles, abs=1e-4)
    timelines = plain, run.timeline("interleaved", blocking=True), zero_bubble
    assert tuple(map(run.throughput, timelines)) == pytest.approx(run.measured, rel=0.1)


@pytest.mark.parametrize(
    ("name", "measured"), [("1.5B", (30, 40)), ("6.2B", (39, 48)), ("14.6B", (32, 39)), ("28.3B", (43, 58))]
)
def test_zero_bubbles_measured_memory_under_1f1b_and_interleaving(name, measured):
    model, gpus, size = MODELS[name]
    for chunks, gib in zip((1, (model.blocks + 2) // gpus), measured, strict=True):
        strategy = Strategy(stages=gpus, chunks=chunks, microbatch_size=size)
        plan = predict(model, 3 * gpus * size, strategy, A100)
        assert plan.total_memory == pytest.approx(gib * GIB, rel=0.07)


def test_what_the_chapter_says_of_its_cells(tmp_path, capsys):
    names = run_cells(CHAPTER, "## Plan a run", tmp_path)
    run, terms = RUNS["Megatron 76B"], names["terms"]
    assert (names["gpt"], names["n"], names["layout"]) == (run.model, run.batch_size, run.strategy)
    assert names["published"] == pytest.approx(run.seconds, abs=0.005)
    assert run.seconds / names["estimate"] == pytest.approx(3, abs=0.1)
    assert sum(terms.values()) == pytest.approx(run.seconds, rel=0.05)
    assert terms["tensor-parallel traffic"] > max(1, 3 * terms["bubble"], 100 * terms["pipeline messages"])

    table = capsys.readouterr().out.splitlines()[-5:]
    assert ["does not fit" in line for line in table] == [False, True, False, False, False]
    assert names["plan"].seconds == pytest.approx(2 / 3 * run.prediction.seconds, rel=0.05)
    assert names["plan"].total_memory < run.prediction.total_memory
    profiled = names["profiled"]
    assert profiled.error("interleaved") > 0.15 and abs(profiled.error("interleaved", blocking=True)) < 0.05


def test_the_largest_megatron_models_have_the_highest_mfu():
    by_mfu = sorted((name for name in RUNS if name.startswith("Megatron")), key=lambda name: RUNS[name].mfu)
    assert set(by_mfu[-4:]) == {"Megatron 146B", "Megatron 310B", "Megatron 530B", "Megatron 1T"}
