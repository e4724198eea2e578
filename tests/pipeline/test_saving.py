import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from mini_lib import GapAware, Pipeline
from mini_lib.tree import map_leaves
from tests.pipeline.plain import assert_close, data, mlp, noisy_model, sgd


def everything(model=None, **options):
    defaults = {
        "stages": [2, 3, 2],
        "loss_fn": F.cross_entropy,
        "optimizer": lambda parameters: GapAware(optim.AdamW(parameters, lr=0.01)),
        "lr_scheduler": partial(optim.lr_scheduler.MultiStepLR, milestones=[2, 6]),
        "schedule": "async",
        "microbatches": 2,
        "predict": True,
        "clip_norm": 0.5,
    }
    return Pipeline(noisy_model() if model is None else model, **defaults | options)


@pytest.mark.parametrize(
    "options", [{}, {"schedule": "zero-bubble"}, {"replicas": 2}, {"autocast": torch.float16}], ids=str
)
def test_a_loaded_run_goes_on_bit_for_bit(tmp_path, options):
    x, y = data([40])[0]
    loader = DataLoader(TensorDataset(x.float(), y), batch_size=8, shuffle=True)
    first = everything(noisy_model().float(), seed=7, **options)
    first.fit(loader)
    first.save(tmp_path / "my run é.pt", extra={"epoch": 1})
    expected = first.fit(loader)

    second = everything(noisy_model().float(), **options)
    assert second.load(tmp_path / "my run é.pt") == {"epoch": 1}
    assert second.fit(loader).losses == expected.losses
    assert_close(second.model, first.model, 0)
    assert second.updates == 10


@pytest.mark.parametrize("stages", [[7], [1, 1, 5], [2, 1, 3, 1], [2, 3, 2]], ids=str)
@pytest.mark.parametrize("scheduler", ["MultiStepLR", "OneCycleLR"])
def test_a_run_goes_on_with_other_cuts(tmp_path, stages, scheduler):
    """Against plain PyTorch that never stops, with a rate for each of two groups and a tied weight."""

    def adamw(weights):
        groups = [{"params": [w for w in weights if w.dim() == dim], "lr": 0.01 * dim} for dim in (2, 1)]
        return optim.AdamW([group for group in groups if group["params"] or scheduler == "OneCycleLR"])

    options = (
        {"milestones": [2, 4]} if scheduler == "MultiStepLR" else {"max_lr": [0.1, 0.2], "total_steps": 9}
    )
    schedule, batches = partial(getattr(optim.lr_scheduler, scheduler), **options), data([8] * 6)
    plain = noisy_model()
    plain[1].p = plain[4].p = 0
    model, optimizer = copy.deepcopy(plain), adamw(list(plain.parameters()))
    first = Pipeline(copy.deepcopy(model), [2, 3, 2], F.cross_entropy, adamw, schedule, "1f1b")
    rates = schedule(optimizer)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        optimizer.step()
        rates.step()
    first.fit(batches[:3])
    first.save(tmp_path / "run.pt")
    second = Pipeline(model, stages, F.cross_entropy, adamw, schedule, "gpipe")
    second.load(tmp_path / "run.pt")
    second.fit(batches[3:])
    assert_close(model, plain, 1e-7)


def test_remedies_keep_their_state_by_name_on_other_cuts(tmp_path):
    def by_name(path):
        stages = [stage for stage in torch.load(path)["stages"] if "optimizer" in stage]
        histories = [stage["optimizer"]["gap_aware"]["histories"][0]["mean_squares"] for stage in stages]
        kinds = histories, [stage["predictor"]["steps"] for stage in stages]
        return [{name: value for own in kind for name, value in own.items()} for kind in kinds]

    first, second = everything(), everything(stages=[1, 2, 2, 1, 1])
    first.fit(data([8] * 4))
    first.save(tmp_path / "first.pt")
    second.load(tmp_path / "first.pt")
    second.save(tmp_path / "second.pt")
    assert_close(by_name(tmp_path / "second.pt"), by_name(tmp_path / "first.pt"), 0)
    assert by_name(tmp_path / "first.pt")[0].keys() == dict(first.model.named_parameters()).keys()
    assert torch.load(tmp_path / "second.pt")["setup"]["stages"] == [1, 2, 2, 1, 1]


def test_stages_with_other_rates_are_not_merged(tmp_path):
    first = everything(lr_scheduler=None)
    first.optimizers[1].param_groups[0]["lr"] = 0.5
    first.save(tmp_path / "run.pt")
    with pytest.raises(ValueError, match="Use its own stages"):
        everything(lr_scheduler=None, stages=1).load(tmp_path / "run.pt")


@pytest.mark.parametrize("name", ["pipeline_v3.pt", "pipeline_v3_by_stage.pt"])
def test_a_version_3_file_loads_whole_on_other_cuts(name):
    """Each is the version 1 file, saved again: whole, and by workers that alone held the model."""
    (model, batches), (expected, _) = version_1_run(), version_1_run()
    pipe, older = version_1_pipeline(model, [1, 2]), version_1_pipeline(expected)
    assert pipe.load(Path(__file__).with_name(name)) == older.load(Path(__file__).with_name("pipeline_v1.pt"))
    assert_close(pipe.fit(batches).losses, older.fit(batches).losses)
    assert_close(model, expected)


@pytest.mark.parametrize("stages", [[1, 2], [1, 1, 1], 1])
def test_a_version_1_file_loads_on_other_cuts(stages):
    (model, batches), (expected, _) = version_1_run(), version_1_run()
    for pipe in version_1_pipeline(model, stages), version_1_pipeline(expected):
        pipe.load(Path(__file__).with_name("pipeline_v1.pt"))
        pipe.fit(batches)
    assert_close(model, expected)


def test_rates_from_numpy_are_saved(tmp_path):
    import numpy as np

    pipe = everything(lr_scheduler=lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, np.cos))
    pipe.save(tmp_path / "run.pt", extra=[np.float32(0.5), True])
    assert pipe.load(tmp_path / "run.pt") == [0.5, True]


def test_a_version_1_file_loads_whole():
    """The file comes from three updates of this pipeline. Plain PyTorch makes those, and then three more."""
    model, batches = version_1_run()
    plain = copy.deepcopy(model)
    optimizer = sgd(plain.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    for x, y in batches * 2:
        optimizer.zero_grad()
        F.mse_loss(plain(x), y).backward()
        optimizer.step()
        scheduler.step()
    pipe = version_1_pipeline(model)
    assert pipe.load(Path(__file__).with_name("pipeline_v1.pt")) == {"note": "kept"}
    pipe.fit(batches)
    assert_close(model, plain)
    assert pipe.updates == 6


def version_1_run():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).double()
    nn.utils.vector_to_parameters(torch.arange(16.0).double().sin(), model.parameters())
    points = torch.arange(24.0).double().cos().reshape(3, 4, 2)
    return model, list(zip(points, points.flip(1), strict=True))


def version_1_pipeline(model, stages=(2, 1), **options):
    scheduler = partial(optim.lr_scheduler.StepLR, step_size=2)
    return Pipeline(
        model,
        stages,
        F.mse_loss,
        lambda p: GapAware(sgd(p)),
        scheduler,
        "async",
        max_delay=0,
        predict=True,
        **options,
    )


def rewrite(path, **changes):
    torch.save(torch.load(path, weights_only=True) | changes, path)


def flip_a_weight(path):
    weight = torch.load(path, weights_only=True)["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


def make_a_rate_text(path):
    stages = torch.load(path, weights_only=True)["stages"]
    groups = map_leaves(
        lambda group: group | {"lr": "0.1"}, stages, (), lambda x: isinstance(x, dict) and "lr" in x
    )
    rewrite(path, stages=groups)


def make_a_dict_a_list(path):
    stages = torch.load(path, weights_only=True)["stages"]
    stages[-1]["scheduler"] = []
    rewrite(path, stages=stages)


def break_the_last_stage(path):
    stages = torch.load(path, weights_only=True)["stages"]
    del stages[-1]["scheduler"]
    rewrite(path, stages=stages)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_text("hello"), "not from Pipeline.save"),
        (flip_a_weight, "damaged"),
        (break_the_last_stage, "damaged"),
        (lambda path: torch.save(mlp().state_dict(), path), "use model.load_state_dict"),
        (lambda path: torch.save(mlp(), path), "not from Pipeline.save"),
        (lambda path: rewrite(path, version=5), "format version 5.*Upgrade"),
        (lambda path: rewrite(path, model={}), "lacks a proper tensor 0.weight"),
        (lambda path: rewrite(path, updates="3"), "lacks a proper 'updates'"),
        (lambda path: rewrite(path, bookmark={"start": "3"}), "damaged"),
        (lambda path: rewrite(path, random=torch.zeros(3)), "damaged"),
        (make_a_dict_a_list, r"lacks a proper stages.*'scheduler'"),
        (make_a_rate_text, r"lacks a proper stages.*'lr'"),
        (lambda path: everything(noisy_model().float()).save(path), "tensor 0.weight is .*float32"),
        (
            lambda path: everything(optimizer=sgd).save(path),
            r"optimizer is SGD in the file and GapAware\(AdamW\)",
        ),
        (lambda path: everything(lr_scheduler=None).save(path), "lr_scheduler is None"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(tmp_path, spoil, message):
    path, batches, model = tmp_path / "run.pt", data([8] * 3), noisy_model()
    everything().save(path)
    spoil(path)
    pipe, untouched = everything(model), everything(copy.deepcopy(model))
    pipe.fit(batches)
    untouched.fit(batches)
    with pytest.raises(ValueError, match=message):
        pipe.load(path)
    assert pipe.fit(batches).losses == untouched.fit(batches).losses


def test_a_save_that_fails_leaves_the_older_file(tmp_path):
    pipe, path = everything(), tmp_path / "run.pt"
    pipe.save(path, extra="older")
    with pytest.raises(TypeError, match="Nothing was saved"):
        pipe.save(path, extra=path)
    with pytest.raises(FileNotFoundError, match="name of a file"):
        pipe.save(tmp_path)
    assert pipe.load(path) == "older" and os.listdir(tmp_path) == ["run.pt"]  # noqa: PTH208


def test_a_kill_in_mid_save_leaves_the_older_file(tmp_path):
    everything().save(tmp_path / "run.pt", extra="older")
    program = """
import os, sys, torch
from tests.pipeline.test_saving import everything
torch.save = lambda content, file: (file.write(b"PK half a file"), file.flush(), os._exit(9))
everything().save(sys.argv[1])
"""
    killed = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "run.pt"], cwd=Path(__file__).parents[2]
    )
    assert killed.returncode == 9
    assert everything().load(tmp_path / "run.pt") == "older"
