import dataclasses
import math
import re
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.accuracy import FASHION, TEXT
from mini_lib.course.experiment import Progress
from mini_lib.course.names import METHOD_LABELS
from mini_lib.course.recipe import (
    BEST_ASYNCHRONOUS,
    BEST_SYNCHRONOUS,
    pipeline_times,
    time_to_reach,
    with_microbatches,
)
from mini_lib.course.settings import METHODS, Settings
from mini_lib.course.sweep import sweep
from mini_lib.course.tuning import over_seeds, ranking
from mini_lib.schedule import make_schedule, simulate

PAGE = (Path(__file__).parents[2] / "docs/recipe.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("schedule", ["async", "1f1b", "zero-bubble"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 1), (8, 1), (8, 2), (8, 8), (5, 3), (3, 16)])
def test_the_clock_agrees_with_a_simulation_of_the_whole_run(schedule, stages, microbatches):
    settings = Settings(method="stale" if schedule == "async" else "synchronous", stages=stages)
    timeline = simulate(make_schedule(schedule, stages, microbatches), batches=12)
    times = pipeline_times(dataclasses.replace(settings, microbatches=microbatches), [12], schedule)
    assert times == pytest.approx([timeline.duration / (3 * microbatches)])


def test_time_to_reach_takes_the_first_scoring_that_is_good_enough():
    run = Progress(Settings(method="synchronous", stages=4), (), (10, 20, 30), (0.5, 0.8, 0.7))
    assert time_to_reach(run, 0.7, "1f1b") == 20 * 4
    assert time_to_reach(with_microbatches(run, 3), 0.7, "1f1b") == 20 * (3 + 4 - 1) / 3
    assert time_to_reach(run, 0.9) == math.inf


def test_only_a_synchronous_run_can_be_cut_afterwards():
    with pytest.raises(ValueError, match="train it again"):
        with_microbatches(Progress(Settings(method="stale")), 8)


def test_a_ranking_averages_over_seeds_and_holds_divergence_against_a_setting():
    bold, steady = Settings(rate=1), Settings(rate=0.1)
    outcomes = [(0.1, 0.9), (math.nan, 0.9), (0.1, 0.5), (0.1, 0.7)]
    runs = [
        Progress(settings).extended([loss], accuracy, 0)
        for settings, (loss, accuracy) in zip(over_seeds([bold, steady], [3, 4]), outcomes, strict=True)
    ]
    assert list(ranking(runs).items()) == [(steady, pytest.approx(0.6)), (bold, pytest.approx(0.45))]


@pytest.mark.parametrize("study", [FASHION, TEXT], ids=lambda study: study.name)
def test_both_sides_get_as_many_distinct_tries_of_each_optimizer(study):
    synchronous, asynchronous = (
        Counter(s.optimizer for s in set(study.candidates(side))) for side in (True, False)
    )
    assert synchronous == asynchronous


def neighbours(settings):
    """The settings with half or twice the rate, or with the search's next momentum on either side."""
    grid = set(FASHION.candidates(settings.does.flush))
    assert settings in grid
    momenta = sorted({each.momentum for each in grid if each.optimizer == settings.optimizer})
    place = momenta.index(settings.momentum)
    near = [dataclasses.replace(settings, momentum=m) for m in momenta[max(0, place - 1) : place + 2]]
    near += [dataclasses.replace(settings, rate=factor * settings.rate) for factor in (0.5, 2)]
    return [each for each in near if each != settings]


def row_of(label):
    """The cells of the first row in the page that starts so."""
    return re.search(rf"^\| {re.escape(label)}(.*) \|$", PAGE, re.MULTILINE | re.IGNORECASE)[1].split(" | ")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [BEST_SYNCHRONOUS, BEST_ASYNCHRONOUS], ids=lambda recipe: recipe.method)
def test_the_search_finds_nothing_clearly_better_than_the_recipe(recipe):
    """The whole search takes half an hour. Repeat it round the recipe, and take the rest from the page's table."""
    runs = sweep(over_seeds([recipe, *neighbours(recipe)], range(2)), FASHION.task(tuning=True))
    scores = ranking(runs)
    assert scores[recipe] >= max(scores.values()) - 0.005, scores  # rounding alone moves a score by 0.003

    methods = [name for name, method in METHODS.items() if method.flush == recipe.does.flush]
    recorded = [float(cell) for method in methods for cell in row_of(f"{METHOD_LABELS[method]} | ")]
    assert 100 * runs[0].accuracy == pytest.approx(max(recorded), abs=1)


def test_the_page_gives_the_recipe():
    for label, recipe in [
        ("Synchronous: ", BEST_SYNCHRONOUS),
        ("Async, 8 micro-batches: ", BEST_ASYNCHRONOUS),
    ]:
        remedy = "" if recipe.does.flush else f", {recipe.method}"
        assert (
            row_of(label)[0].lower()
            == f"{recipe.optimizer} {recipe.rate}, momentum {recipe.momentum}{remedy}"
        )
    recipe = BEST_ASYNCHRONOUS
    assert f"{recipe.optimizer}(params, lr={recipe.rate}, momentum={recipe.momentum})" in PAGE.lower()
    assert ("predict=True" in PAGE) == recipe.does.predict


def test_the_page_gives_the_clock():
    def per_update(microbatches, schedule):
        first, second = pipeline_times(
            Settings(method="synchronous", microbatches=microbatches), [1, 2], schedule
        )
        return f"{second - first:.2f}"

    assert f"{per_update(8, 'zero-bubble')} under zero-bubble and {per_update(8, '1f1b')} under 1F1B" in PAGE
    assert f"with 32, zero-bubble takes {per_update(32, 'zero-bubble')}" in PAGE
