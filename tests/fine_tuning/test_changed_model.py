"""Checkpoints and exports stay right if the user changes the model, or builds it differently before a load."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib import Pipeline
from tests.autosplit import zoo
from tests.fine_tuning.test_lora import lora_pipeline, with_lora
from tests.fine_tuning.test_reading import assert_answers_as, on_meta
from tests.pipeline.plain import assert_close, data, mlp, sgd

pytestmark = pytest.mark.slow  # importing transformers takes seconds
CHANGED = "since this Pipeline was made"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.bfloat16(),
        lambda model: model.merge_adapter(),
        lambda model: model.merge_and_unload(),
    ],
    ids=["cast", "merge", "merge and unload"],
)
def test_a_change_that_cannot_reach_the_workers_is_refused_and_costs_no_updates(change, tmp_path):
    zoo.qwen2().save_pretrained(tmp_path / "base")
    batch = zoo.tokens(4, 6)
    with lora_pipeline(tmp_path / "base", backend="shm") as pipe:
        pipe.fit([batch] * 2)
        expected = pipe.evaluate([batch])
        change(pipe.model)
        with pytest.raises(ValueError, match=f"{CHANGED}.*pipe.save"):
            pipe.evaluate([batch])
        with pytest.raises(ValueError, match=CHANGED):
            pipe.export(tmp_path / "tuned", merge=True)
        pipe.save(tmp_path / "run.pt")
    again = lora_pipeline(tmp_path / "base")
    again.load(tmp_path / "run.pt")
    assert again.updates == 2 and again.evaluate([batch]) == pytest.approx(expected, abs=1e-6)


def test_a_model_whose_layers_were_replaced_overwrites_no_file(tmp_path):
    model, batch = with_lora(zoo.llama()), zoo.tokens(4, 6)
    pipe = Pipeline(model, 2, None, sgd, sample=batch)
    pipe.export(tmp_path / "adapter")
    pipe.save(tmp_path / "run.pt")
    before = contents(tmp_path)
    model.merge_and_unload()
    for write, name in (pipe.export, "adapter"), (pipe.save, "run.pt"):
        with pytest.raises(ValueError, match=CHANGED):
            write(tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "adapter_config.json"])
def test_an_export_replaces_no_config_that_it_did_not_write(name, tmp_path):
    pipe = Pipeline(with_lora(zoo.llama()), 2, None, sgd, sample=zoo.tokens(2, 4))
    merge = name != "adapter_config.json"
    (tmp_path / name).write_text('{"learning rate": 0.1}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        pipe.export(tmp_path, merge=merge)
    assert contents(tmp_path) == before
    # A first export that was killed before it moved its last file leaves its own config, which is no obstacle.
    pipe.export(tmp_path / "killed", merge=merge)
    main_file = (
        tmp_path / "killed" / ("model.safetensors.index.json" if merge else "adapter_model.safetensors")
    )
    main_file.unlink()
    pipe.export(tmp_path / "killed", merge=merge)
    assert main_file.exists()


@pytest.mark.parametrize("backend", ["local", "shm"])
def test_a_load_keeps_a_new_rope_scaling(backend, tmp_path):
    scaling = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 100.0}}
    batch = zoo.tokens(4, 12)
    (trained := zoo.llama(initializer_range=0.5)).save_pretrained(tmp_path / "base")
    first = Pipeline(trained, 2, None, sgd, sample=batch)
    first.fit([batch])
    first.save(tmp_path / "run.pt")
    (plain := zoo.llama(**scaling)).load_state_dict(trained.state_dict())
    assert (plain(**batch).logits - trained(**batch).logits).abs().max() > 0.01
    model = on_meta(zoo.llama, **scaling)
    with Pipeline(model, 2, None, sgd, sample=batch, weights=tmp_path / "base", backend=backend) as pipe:
        pipe.load(tmp_path / "run.pt")
        assert_answers_as(pipe, plain, batch, 1e-4)


class Warmup(nn.Module):
    """It counts its calls in a non-persistent buffer, and has constants in unusual layouts."""

    def __init__(self):
        super().__init__()
        constants = {
            "calls": torch.zeros(()),
            "expanded": torch.ones(()).expand(1),
            "transposed": torch.ones(2, 3, dtype=torch.bfloat16).T,
            "conjugated": torch.ones(2, dtype=torch.complex64).conj(),
            "empty": torch.ones(0, 2, dtype=torch.bool),
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, x):
        self.calls += 1
        return x * self.calls.item() / 10


@pytest.mark.parametrize("updates", [0, 2])
def test_a_non_persistent_buffer_that_training_changes_is_restored(updates, tmp_path):
    pipe, fresh = (Pipeline(mlp(2).append(Warmup()), 2, F.cross_entropy, sgd) for _ in range(2))
    batches = data()
    if updates:
        pipe.fit(batches[:updates])
    pipe.save(tmp_path / "run.pt")
    expected = pipe.fit(batches).losses
    for resumed in pipe, fresh:
        resumed.load(tmp_path / "run.pt")
        assert_close(resumed.fit(batches).losses, expected, 0)
