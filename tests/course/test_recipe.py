import dataclasses
import math
import random
import re
from pathlib import Path
from statistics import fmean, median

import pytest
import torch

from benchmarks import accuracy
from benchmarks.accuracy import FASHION, TEXT, TRIALS
from benchmarks.hill_climbing import MOMENTA, climb
from benchmarks.resumable import add_run
from mini_lib.course.ledger import STUDIES, read_runs, recorded_study
from mini_lib.course.recipe import pipeline_times
from mini_lib.course.settings import Settings
from mini_lib.course.sweep import sweep
from mini_lib.schedule import make_schedule, simulate

CPU = torch.device("cpu")
PAGE = (Path(__file__).parents[2] / "docs/recipe.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 1), (8, 1), (8, 2), (8, 8), (5, 3), (3, 16)])
def test_the_clock_agrees_with_a_simulation_of_the_whole_run(stages, microbatches):
    settings = Settings(method="stale", stages=stages)
    timeline = simulate(make_schedule("async", stages, microbatches), batches=12)
    times = pipeline_times(dataclasses.replace(settings, microbatches=microbatches), [12])
    assert times == pytest.approx([timeline.duration / (3 * microbatches)])


def test_the_default_opponent_idles_only_for_its_opening_skew():
    assert pipeline_times(Settings(method="synchronous", microbatches=8), [1]) == [(24 + 3.5) / 24]


@pytest.mark.parametrize("seed", range(10))
def test_a_climb_finds_the_bottom_of_a_bowl_and_spends_exactly_its_budget(seed):
    pick, asked = random.Random(seed).choice, []
    best = Settings(
        "muon", pick(["stale", "error-feedback"]), 8, pick([0.00063, 0.01, 0.25]), pick([0, 0.8, 0.995])
    )

    def losses_of(wanted):
        asked.extend(wanted)
        return [
            abs(math.log(each.rate / best.rate))
            + abs(MOMENTA.index(each.momentum) - MOMENTA.index(best.momentum))
            + (each.method != best.method)
            for each in wanted
        ]

    assert next(iter(climb(Settings("muon", "prediction", rate=0.01), losses_of, 70))) == best
    assert len(asked) == len(set(asked)) == 70


def test_a_ledger_of_version_1_opens_and_is_written_the_same(tmp_path):
    stored, again = Path(__file__).with_name("ledger_v1.jsonl"), tmp_path / "again.jsonl"
    (run,) = read_runs(stored, "Toy")
    assert run.settings == Settings("muon", "prediction", 4, 0.01, 0.8, 20, 3, 2) and not read_runs(
        stored, "Other"
    )
    assert (run.steps, run.accuracies, run.scored_losses) == ((10, 20), (0.5, 0.75), (1.25, math.inf))
    add_run(again, "Toy", run)
    assert again.read_text() == stored.read_text()
    again.write_text(stored.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(ValueError, match="newer mini_lib"):
        read_runs(again, "Toy")


@pytest.fixture
def from_the_record(monkeypatch):
    """The benchmark reads the shipped runs, and fails if it asks for any other."""
    monkeypatch.setattr(accuracy, "LEDGER", STUDIES / "accuracy.jsonl")
    monkeypatch.setattr(accuracy, "race_in_steps", None)


@pytest.mark.parametrize("study", [FASHION, TEXT], ids=lambda study: study.name)
def test_each_side_had_the_same_budget_and_no_winner_is_on_an_edge(study, from_the_record):
    for start in study.starts():
        trials = study.tune(start, CPU)
        winner = next(iter(trials))
        assert len(trials) == TRIALS
        for own, other in [("rate", "momentum"), ("momentum", "rate")]:
            line = [
                getattr(each, own)
                for each in trials
                if (each.method, getattr(each, other)) == (winner.method, getattr(winner, other))
            ]
            assert min(line) < getattr(winner, own) < max(line)


@pytest.mark.slow
@pytest.mark.parametrize("study", [FASHION, TEXT], ids=lambda study: study.name)
def test_the_page_gives_the_recorded_figures(study, from_the_record):
    section = next(part for part in PAGE.split("\n## ") if study.name.lower() in part.splitlines()[0].lower())
    formats = {
        "test loss": (fmean, ".3f"),
        "test accuracy": (fmean, ".1f"),
        "over synchronous": (median, ".2f"),
    }
    figures = [
        f"{average(row.samples):{digits}} ({min(row.samples):{digits}} to {max(row.samples):{digits}})"
        for row in accuracy.rows_of(study, CPU)
        for ending, (average, digits) in formats.items()
        if row.what.endswith(ending)
    ]
    assert re.findall(r"(?<=\| )[\d.]+ \([\d.]+ to [\d.]+\)", section) == figures


def test_the_pages_example_has_the_winners_settings(from_the_record):
    winner = next(iter(FASHION.tune(FASHION.starts()[1], CPU)))
    assert f"Muon(params, lr={winner.rate}, momentum={winner.momentum})" in PAGE
    assert ("predict=True" in PAGE) == winner.does.predict


@pytest.mark.slow
@pytest.mark.long
def test_a_recorded_run_can_be_trained_again():
    settings = Settings("muon", "prediction", rate=0.01, momentum=0.8, microbatches=8)
    (run,) = sweep([settings], FASHION.task(tuning=True))
    (kept,) = (
        run for run in recorded_study("accuracy", "Fashion-MNIST, held out") if run.settings == settings
    )
    assert (run.loss, run.accuracy) == pytest.approx((kept.loss, kept.accuracy), abs=0.015)
