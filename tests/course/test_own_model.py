from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mini_lib.course.own_model import TEMPERATURE, TOP_TOKENS, Job, Size


class Digits:
    def __call__(self, text, verbose):
        return {"input_ids": list(map(int, text))}

    def decode(self, tokens):
        return tokens


def job_on(text, sampled=5):
    size = Size(batch_size=4, context=32, sampled=sampled)
    return Job(text, nn.Identity(), Digits(), size)


def sample(logits, length):
    """Continue the prompt 1, 0 with a pipeline that always gives these logits."""

    def infer(batches):
        [tokens] = batches
        assert tokens.shape[1] <= 32
        return [SimpleNamespace(logits=logits.expand(*tokens.shape, -1))]

    return job_on("0" * 400, length).sample(SimpleNamespace(infer=infer), "10")


def test_training_never_sees_the_held_out_tenth():
    job = job_on("0" * 900 + "1" * 100)
    assert not any(targets.any() for _, targets in job.batches(200))
    assert all(inputs.all() for inputs, _ in job.held_out())


@pytest.mark.parametrize("length", [5, 329])
def test_a_text_too_short_to_hold_some_out_is_refused(length):
    with pytest.raises(ValueError, match=r"too short.*at least 330"):
        job_on("0" * length)


def test_tokens_are_drawn_as_often_as_the_scores_and_the_temperature_say():
    drawn = sample(TEMPERATURE * torch.tensor([1.0, 4.0]).log(), 2000)
    assert sum(drawn) / len(drawn) == pytest.approx(4 / 5, abs=0.03)


def test_sampling_outgrows_the_context_keeps_to_likely_tokens_and_leaves_no_trace():
    state = torch.get_rng_state()
    first, again = (sample(-torch.arange(1000) / 1000, 50) for _ in range(2))
    assert (first[:2], len(first)) == ([1, 0], 52)
    assert first == again and max(first) < TOP_TOKENS
    assert torch.equal(torch.get_rng_state(), state)


def test_a_diverged_model_says_so():
    with pytest.raises(ValueError, match="diverged"):
        sample(torch.full((2,), torch.nan), 1)
