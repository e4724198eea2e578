"""Going on from the middle of an epoch."""

import copy
import random
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mini_lib import Pipeline
from mini_lib.pipeline.batches import position
from tests.pipeline.plain import assert_close, data, mlp, sgd, train_plain
from tests.pipeline.test_copies import Centre

EPOCHS, BATCHES = 3, 5


class Augmented(TensorDataset):
    def __getitem__(self, row):
        inputs, target = super().__getitem__(row)
        return inputs + 0.1 * torch.randn_like(inputs), target


def build(own_generator=False, **options):
    torch.manual_seed(1)
    generator = torch.Generator().manual_seed(2) if own_generator else None
    loader = DataLoader(Augmented(*data([4 * BATCHES])[0]), batch_size=4, shuffle=True, generator=generator)
    return Pipeline(mlp(3), 3, F.cross_entropy, sgd, **{"schedule": "1f1b"} | options), loader


@pytest.mark.parametrize(
    ("stop", "own_generator", "backend"),
    [(1, False, "local"), (7, False, "local"), (10, False, "local"), (7, True, "local"), (8, False, "shm")],
)
def test_a_shuffled_loader_goes_on_with_the_very_batches_that_were_left(
    stop, own_generator, backend, tmp_path
):
    pipe, loader = build(own_generator)
    plain = copy.deepcopy(pipe.model)
    losses = train_plain(plain, [batch for _ in range(EPOCHS) for batch in loader])

    path, (pipe, loader) = tmp_path / "run.pt", build(own_generator, backend=backend)
    with pipe:
        for epoch in range(EPOCHS):
            for _ in pipe.iter_fit(loader, copy_weights=False):
                if pipe.updates == stop:
                    pipe.save(path, {"epoch": epoch})

    pipe, loader = build(own_generator)
    torch.manual_seed(99)
    traces = [pipe.fit(loader, resume=True) for _ in range(pipe.load(path)["epoch"], EPOCHS)]
    assert_close([loss for trace in traces for loss in trace.losses], losses[stop:])
    assert_close(pipe.model, plain)


@pytest.mark.parametrize(("backend", "most_jumps"), [("local", 1000), ("shm", 1000), ("local", 1)])
def test_one_fit_over_several_epochs_resumes_though_its_callback_draws_random_numbers(
    backend, most_jumps, tmp_path, monkeypatch
):
    monkeypatch.setattr(position, "MOST_JUMPS", most_jumps)

    def run(resume):
        pipe, loader = build(backend=backend)

        def evaluate_and_save(_):
            pipe.evaluate(loader)
            if pipe.updates == 12:
                pipe.save(tmp_path / "run.pt")

        with pipe:
            if resume:
                pipe.load(tmp_path / "run.pt")
            batches = (batch for _ in range(EPOCHS) for batch in loader)
            return pipe.fit(batches, callback=evaluate_and_save, every=4, resume=resume).losses

    assert run(resume=False)[12:] == run(resume=True)
    assert 1 <= len(torch.load(tmp_path / "run.pt")["bookmark"]["jumps"]) <= most_jumps


@pytest.mark.parametrize("seed", range(20))
def test_a_resumed_fit_sees_the_same_batches_whatever_else_draws(seed, tmp_path):
    choose = random.Random(seed).choice
    schedule, own_generator, every = choose(["1f1b", "async"]), choose([False, True]), choose([1, 2, 3])
    stop, drawing = every * choose(range(1, 5)), {choose(range(EPOCHS * BATCHES)) for _ in range(8)}

    def run(resume):
        (pipe, loader), seen = build(own_generator, schedule=schedule, microbatches=1), []
        pipe.model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))

        def draw_and_save(_):
            if pipe.updates in drawing:
                torch.rand(3)
            if pipe.updates == stop:
                pipe.save(tmp_path / "run.pt")

        if resume:
            pipe.load(tmp_path / "run.pt")
        batches = loader if own_generator else (batch for _ in range(EPOCHS) for batch in loader)
        pipe.fit(batches, callback=draw_and_save, every=every, resume=resume, progress=choose([False, True]))
        return seen

    stop = min(stop, every) if own_generator else stop  # that fit has one epoch
    assert_close(run(resume=False)[stop:], run(resume=True), 0)


def test_single_samples_resume_though_python_augments_them():
    def augmented():
        return ((inputs + random.random(), target) for inputs, target in batches)

    pipe, batches = build()[0], data([1] * 4)
    with closing(pipe.iter_fit(augmented())) as run:
        next(run)
    assert len(pipe.fit(augmented(), resume=True).losses) == 3


def test_another_order_is_noticed_though_the_last_tensor_is_constant():
    batches = [(inputs, (target, torch.ones(4))) for inputs, target in data([4] * 4)]
    pipe = Pipeline(mlp(2), 2, lambda output, target: F.cross_entropy(output, target[0]), sgd)
    with closing(pipe.iter_fit(batches)) as run:
        next(run)
    with pytest.raises(ValueError, match="another first batch"):
        pipe.fit(batches[::-1], resume=True)
    assert len(pipe.fit(batches, resume=True).losses) == 3


def test_under_async_the_batches_that_were_in_the_pipe_come_again(tmp_path):
    def run(pipe, loader, **options):
        seen = []
        pipe.model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        pipe.fit(loader, callback=lambda _: pipe.updates == 2 and pipe.save(tmp_path / "run.pt"), **options)
        return seen

    whole = run(*build(schedule="async"))
    pipe, loader = build(schedule="async")
    pipe.load(tmp_path / "run.pt")
    assert_close(run(pipe, loader, resume=True), whole[2:], 0)


def test_batches_that_are_not_the_same_again_are_noticed():
    pipe, batches = build()[0], data([4] * 6)
    run = pipe.iter_fit(batches, every=3)
    next(run)
    run.close()
    with pytest.raises(ValueError, match=r"skip the 3 batches.*only 2"):
        pipe.fit(batches[:2], resume=True)
    random.Random(1).shuffle(batches)
    with pytest.raises(ValueError, match="another first batch"):
        pipe.fit(batches, resume=True)
    assert pipe.updates == 3 and len(pipe.fit(batches).losses) == 6
    assert len(pipe.fit(batches, resume=True).losses) == 6  # that fit got to its end


def stored_run():
    """What made pipeline_v2.pt, at its second update."""
    model = nn.Sequential(Centre(), nn.Linear(5, 5)).double()
    nn.utils.vector_to_parameters(torch.arange(60.0).double().sin(), model.parameters())
    rows = TensorDataset(torch.arange(100.0).double().cos().view(20, 5), torch.arange(20) % 5)
    return Pipeline(model, 2, F.cross_entropy, sgd, schedule="1f1b"), DataLoader(rows, 4, shuffle=True)


def test_a_file_of_version_2_goes_on():
    pipe, loader = stored_run()
    torch.manual_seed(5)
    losses = train_plain(copy.deepcopy(pipe.model), list(loader))
    assert pipe.load(Path(__file__).with_name("pipeline_v2.pt")) == "seed 5"
    assert_close(pipe.fit(loader, resume=True).losses, losses[2:])
