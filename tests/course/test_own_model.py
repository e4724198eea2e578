"""The claims and the exercises of the last chapter, on the built-in transformer and on a tiny GPT-2."""

import dataclasses
import sys

import pytest
import torch

from mini_lib.course import gpt2, own_model
from mini_lib.course.own_model import Size, prepare
from mini_lib.course.text import next_token_loss, python_help_text
from mini_lib.planner import predict_plan, profile_model
from tests.chapters import ROOT, cells_of, exercises
from tests.course.test_gpt2 import tiny_gpt2

CHAPTER = "10_your_own_model"
SMALL = Size(rows=4, context=8, steps=6, lr=3e-3, sampled=5)


class ByteTokenizer:
    def __call__(self, text, verbose):
        return {"input_ids": list(text.encode())}

    def decode(self, tokens):
        return bytes(token % 256 for token in tokens).decode(errors="replace")


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def run_chapter(monkeypatch, capsys, text_file=""):
    monkeypatch.setattr(own_model, "prepare", lambda *given: dataclasses.replace(prepare(*given), size=SMALL))
    namespace = {"__name__": "__main__"}
    for cell in cells_of(ROOT / "notebooks" / f"{CHAPTER}.ipynb"):
        if cell["cell_type"] == "code":
            exec(cell["source"].replace('TEXT_FILE = ""', f"TEXT_FILE = {text_file!r}"), namespace)
    printed = capsys.readouterr()
    assert not printed.err
    return namespace, printed.out


def assert_claims(namespace, printed):
    assert float(printed.partition("largest error: ")[2].split()[0]) > 0.01
    assert printed.count("equal: True") == 2 and "No plan fits" in printed
    before, *after = (float(part.split()[0]) for part in printed.split("held-out loss ")[1:])
    assert len(after) == 2 and max(after) < before
    assert max(namespace["stale_trace"].delays(0)) == 1 and namespace["difference"] == 0
    for prefix in ("", "stale_"):
        logs = namespace[f"{prefix}trace"].memory
        assert namespace[f"{prefix}plan"].peaks == pytest.approx([logs[0].peak, logs[1].peak], rel=0.15)


@pytest.mark.slow
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the chapter would take the GPU, where sums vary in order"
)
def test_without_transformers_the_chapter_says_so_and_runs_on_the_readers_file(
    no_transformers, monkeypatch, capsys, tmp_path
):
    file = tmp_path / "mon résumé.txt"
    file.write_text("Le café est prêt.\r\n" * 100, encoding="utf-16")
    namespace, printed = run_chapter(monkeypatch, capsys, str(file))
    assert "transformers is not installed" in printed and "built-in transformer stands in" in printed
    assert namespace["job"].decode(namespace["job"].tokens[:7]) == "Le café"
    assert_claims(namespace, printed)


@pytest.mark.slow
def test_a_tied_embedding_takes_two_stages_past_the_rule_of_thumb_and_sets_the_floor(monkeypatch):
    # distilgpt2's proportions: the embedding is a little under half of the weights.
    monkeypatch.setattr(
        gpt2, "load_gpt2", lambda name: (tiny_gpt2(vocab_size=2100, n_embd=32, n_layer=6), ByteTokenizer())
    )
    job = dataclasses.replace(prepare(python_help_text()[:2000]), size=SMALL._replace(rows=1, context=2))
    assert not job.note and isinstance(job.sample(job.model), str)
    profile = profile_model(job.model, job.batches()[0], next_token_loss, job.optimizer, dtypes=[None])
    whole = predict_plan(profile, [8], "1f1b").peaks[0]
    rule = 16 * sum(parameter.numel() for parameter in job.model.parameters())
    assert whole > rule
    for cut in range(1, 8):
        peaks = predict_plan(profile, [cut, 8 - cut], "1f1b").peaks
        assert 16 * 2100 * 32 < peaks[0] < whole and sum(peaks) > 1.2 * rule


def test_training_never_sees_the_held_out_tenth_and_leaves_the_jobs_model_alone(no_transformers):
    job = dataclasses.replace(prepare("a" * 900 + "b" * 100), size=SMALL)
    assert not any(targets.any() for _, targets in job.batches(200))
    assert all(inputs.all() for inputs, _ in job.held_out())
    before = [parameter.clone() for parameter in job.model.parameters()]
    job.pipeline(stages=2).fit(job.batches(1))
    assert all(map(torch.equal, before, job.model.parameters()))


def test_the_batches_are_on_the_models_device(no_transformers):
    job = prepare("ab" * 500, device="meta")
    assert all(t.is_meta for t in (*job.model.parameters(), *job.batches()[0], *job.held_out()[0]))


@pytest.mark.parametrize("length", [5, 329])
def test_a_text_too_short_to_hold_some_out_is_refused(no_transformers, length):
    with pytest.raises(ValueError, match=r"too short.*at least 330"):
        prepare("a" * length)


SKIP_IN_AN_ATTRIBUTE = """
def to_layers(net):
    kept = {}
    def stem(module, x):
        kept["skip"] = module(x)
        return kept["skip"]
    blocks = [Step(each, lambda block, x: block(x).tanh()) for each in net.blocks]
    return nn.Sequential(Step(net.stem, stem), *blocks, Step(net.head, lambda head, x: head(x + kept["skip"])))
"""


@pytest.mark.parametrize(
    ("name", "answer", "words"),
    [
        ("check_layers", "def to_layers(net): return nn.Sequential(net)", "several"),
        (
            "check_layers",
            "def to_layers(net): return nn.Sequential(net.stem, *net.blocks, net.head)",
            "pass it on",
        ),
        (
            "check_layers",
            "def to_layers(net): return nn.Sequential(*copy.deepcopy(net).children())",
            "own parameters",
        ),
        ("check_layers", SKIP_IN_AN_ATTRIBUTE, "stages"),
        ("check_layers", ("pair[0] + pair[1]", "pair[0] + pair[1].detach()"), "gradient of stem"),
        ("check_cuts", "def leanest_cuts(profile): return [4, 4, 4]", "budget is"),
        ("check_cuts", "def leanest_cuts(profile): return [6, 6]", "three numbers"),
        ("check_resume", ("pipe.fit(batches[pipe.updates :])", "pipe.fit(batches)"), "ends at update 10"),
        ("check_resume", ("[pipe.updates :]", "[: len(batches) - pipe.updates]"), "weights differ"),
        ("check_resume", ("if path.exists()", "if True"), "no file yet"),
        ("check_resume", ("if path.exists()", "if False"), "Load the file"),
        ("check_resume", ("pipe.updates < len(batches)", "True"), "nothing is left"),
    ],
)
def test_a_wrong_answer_is_told_why(name, answer, words):
    exercise = exercises(CHAPTER)[name]
    verdict = exercise.attempt(answer) if isinstance(answer, str) else exercise.attempt_changed(*answer)
    assert verdict.status == "wrong" and words in verdict.message, verdict
