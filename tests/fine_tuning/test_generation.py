"""`pipe.generate` gives the tokens that `model.generate` gives."""

import pytest
import torch
import torch.nn.functional as F

from mini_lib import Pipeline
from tests.autosplit import zoo
from tests.fine_tuning.test_reading import marian, on_meta
from tests.pipeline.plain import mlp, sgd

pytestmark = pytest.mark.slow  # importing transformers takes seconds
STRATEGIES = [
    {},
    {"do_sample": True, "top_k": 9, "num_return_sequences": 2},
    {"num_beams": 3, "repetition_penalty": 1.5},
]


def lively(model):
    """Small random weights would repeat one token, whatever the prompt."""
    for weight in model.parameters():
        if weight.dim() > 1 and weight.requires_grad:
            weight.data.normal_(0, 0.5)
    return model


def assert_generates_as(pipe, plain):
    prompt = torch.randint(3, zoo.VOCABULARY, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    for strategy in STRATEGIES:
        found = []
        for generator in (pipe, plain.eval()):
            torch.manual_seed(3)
            found.append(
                generator.generate(
                    input_ids=prompt, attention_mask=mask, max_new_tokens=6, pad_token_id=0, **strategy
                )
            )
        assert torch.equal(*found), strategy


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "t5", "lora"])
def test_greedy_sampling_and_beams_on_padded_prompts(name):
    build, make = zoo.ZOO[name]
    model = lively(build())
    assert_generates_as(Pipeline(model, 3, None, sgd, sample=make(2, 4)), model)


@pytest.mark.parametrize(("build", "make"), [(zoo.qwen2, zoo.tokens), (marian, zoo.translations)])
def test_where_only_the_workers_hold_the_model(build, make, tmp_path):
    (plain := lively(build())).save_pretrained(tmp_path)
    with Pipeline(on_meta(build), 2, None, sgd, sample=make(2, 4), weights=tmp_path, backend="shm") as pipe:
        assert_generates_as(pipe, plain)


def test_at_a_pause_of_a_model_that_was_traced_on_token_ids_alone():
    model, batches = lively(zoo.llama()), [zoo.pairs_of_tokens(4, 6) for _ in range(3)]

    def loss_fn(output, labels):
        return F.cross_entropy(output.logits.transpose(1, 2), labels)

    with Pipeline(model, 2, loss_fn, sgd, sample=batches[0][0], backend="shm") as pipe:
        pipe.fit(batches, every=2, callback=lambda trace: assert_generates_as(pipe, model))
        assert pipe.updates == 3


def test_the_generation_settings_of_a_peft_model_apply():
    from transformers import GenerationConfig

    model, prompt = lively(zoo.lora()), torch.tensor([[3, 4, 5]])
    pipe = Pipeline(model, 2, None, sgd, sample=zoo.tokens(2, 4))
    model.generation_config = GenerationConfig(min_new_tokens=3, max_new_tokens=3)
    assert pipe.generate(prompt).tolist() == model.generate(input_ids=prompt).tolist()


def test_a_prompt_with_an_image():
    import transformers

    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **zoo.ENCODER)
    configs = {"vision_config": vision, "text_config": transformers.LlamaConfig(**zoo.DECODER)}
    options = {"image_token_index": 30, "vision_feature_layer": -1}
    model = lively(zoo.hugging_face("LlavaForConditionalGeneration", "LlavaConfig", **configs | options))
    prompt = {
        "input_ids": torch.tensor([[3, 30, 30, 30, 30, 4], [5, 30, 30, 30, 30, 6]]),
        "pixel_values": torch.randn(2, 3, 8, 8),
    }
    pipe = Pipeline(model, 3, None, sgd, sample=prompt | {"labels": prompt["input_ids"]})
    options = {"max_new_tokens": 5, "suppress_tokens": [30]}
    assert torch.equal(pipe.generate(**prompt, **options), model.eval().generate(**prompt, **options))


def test_other_inputs_work_and_an_option_that_needs_a_cache_is_refused():
    model, prompt = lively(zoo.llama()), torch.tensor([[3, 4, 5]])
    pipe = Pipeline(model, 2, None, sgd, sample=zoo.tokens(2, 4))
    assert torch.equal(pipe.generate(inputs=prompt, max_length=7), model.generate(prompt, max_length=7))
    with pytest.raises(ValueError, match="guidance_scale needs a key-value cache"):
        pipe.generate(prompt, 4, guidance_scale=2.0)


def test_another_model_is_refused():
    with pytest.raises(TypeError, match=r"Sequential is none.*pipe.infer"):
        Pipeline(mlp(), 2, F.cross_entropy, sgd).generate(torch.ones(1, 5))
