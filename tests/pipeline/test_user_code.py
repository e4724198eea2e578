"""Ordinary code in a loader, a callback, a layer or a loss has the effect that it has in a plain loop."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from mini_lib import Pipeline
from tests.pipeline.plain import Lambda, assert_close, assert_equals_plain, data, mlp, sgd, train_plain

BACKENDS = pytest.mark.parametrize("backend", ["local", "shm"])
SPLITS = pytest.mark.parametrize(("microbatches", "replicas"), [(1, 1), (4, 1), (2, 2)])


@BACKENDS
def test_a_loader_that_calls_the_pipeline_is_refused_and_costs_no_update(backend, tmp_path):
    model, batches = mlp(2), data()
    plain = copy.deepcopy(model)
    optimizer = sgd(plain.parameters())

    def epoch_and_then(call):
        yield from batches
        call()

    with Pipeline(model, 2, F.cross_entropy, sgd, backend=backend) as pipe:
        calls = [
            lambda: pipe.save(tmp_path / "run.pt"),
            lambda: pipe.export(tmp_path / "export"),
            lambda: pipe.evaluate(batches),
            lambda: list(pipe.infer(batches)),
            pipe.close,
        ]
        if backend == "shm":  # on "local" the optimizers are the very ones that do the work
            calls.append(lambda: pipe.set_rate(0.5))
        for call in calls:
            with pytest.raises(RuntimeError, match="in a callback"):
                pipe.fit(epoch_and_then(call))
            train_plain(plain, batches, optimizer=lambda _: optimizer)
            assert_close(model, plain)
    assert pipe.updates == len(calls) * len(batches) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble", "async"])
def test_backward_passes_in_a_loader_and_a_callback_change_no_update(schedule):
    model, batches = mlp(3), data([6] * 5)
    undisturbed = Pipeline(copy.deepcopy(model), 3, F.cross_entropy, sgd, None, schedule, 3)

    def saliency(_=None):
        model(torch.ones(1, 5, dtype=torch.float64)).sum().backward()

    def loader():
        for batch in batches:
            model.zero_grad()
            saliency()
            yield batch

    Pipeline(model, 3, F.cross_entropy, sgd, None, schedule, 3).fit(loader(), callback=saliency)
    undisturbed.fit(batches)
    assert_close(model, undisturbed.model, 0)


class KeepsAPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.middle, self.decoder = mlp(3)
        self.penalty = 0

    def forward(self, x):
        code = self.encoder(x)
        self.penalty = code.square().mean().sqrt()
        return self.decoder(self.middle(code))


@pytest.mark.parametrize(
    ("stages", "microbatches", "backend"), [(1, 1, "local"), (3, 1, "local"), (3, 3, "local"), (2, 2, "shm")]
)
def test_a_loss_can_read_what_the_forward_has_left_in_an_attribute(stages, microbatches, backend):
    def loss_of(model):
        return lambda output, target: F.cross_entropy(output, target) + model.penalty

    model, batches = KeepsAPenalty(), data([6, 6, 6])
    plain = copy.deepcopy(model)
    expected = train_plain(plain, batches, loss_of(plain))
    options = {"microbatches": microbatches, "sample": batches[0][0], "backend": backend}
    with Pipeline(model, stages, loss_of(model), sgd, **options) as pipe:
        assert pipe.evaluate(batches[:1]) == pytest.approx(expected[0], rel=1e-9)
        assert_close(pipe.fit(batches).losses, expected)
    assert_close(model, plain)
    assert model.penalty == 0


class KeepsSampleWeights(KeepsAPenalty):
    def forward(self, x):
        self.penalty = x.square().sum(1)  # it needs no gradient
        return self.decoder(self.middle(self.encoder(x)))


@SPLITS
def test_a_loss_can_read_an_attribute_without_a_gradient(microbatches, replicas):
    def loss_of(model):
        return lambda output, target: (
            F.cross_entropy(output, target, reduction="none") * model.penalty
        ).mean()

    model, batches = KeepsSampleWeights(), data([8, 8])
    plain = copy.deepcopy(model)
    options = {"microbatches": microbatches, "replicas": replicas, "sample": batches[0][0]}
    losses = Pipeline(model, 2, loss_of(model), sgd, **options).fit(batches).losses
    assert_close(losses, train_plain(plain, batches, loss_of(plain)))
    assert_close(model, plain)


def test_a_layer_may_have_an_attribute_that_contains_itself():
    model, tree = mlp(2), {}
    model[1].tree = tree["parent"] = tree
    assert_equals_plain(model, 2, data([8]), lambda *pair: F.cross_entropy(*pair).sqrt(), microbatches=2)


def test_what_a_loss_writes_to_the_model_is_kept():
    def loss_of(model):
        def loss_fn(output, target):
            model.steps += 1
            model.history.append(len(target))
            return F.cross_entropy(output, target) + model.steps * model.penalty

        return loss_fn

    model, batches = KeepsAPenalty(), data([6, 5, 4])
    model.steps, model.history = 0, []
    plain = copy.deepcopy(model)
    losses = Pipeline(model, 3, loss_of(model), sgd, microbatches=1, sample=batches[0][0]).fit(batches).losses
    assert_close(losses, train_plain(plain, batches, loss_of(plain)))
    assert (model.steps, model.history, model.penalty) == (3, [6, 5, 4], 0)


def test_a_tensor_that_is_only_logged_costs_no_cut():
    class Logs(KeepsAPenalty):
        def forward(self, x):
            code = self.encoder(x)
            self.seen = code.detach()
            return self.decoder(self.middle(code).add(code.mul_(2)))

    model, batches = Logs(), data()
    assert len(Pipeline(model, 3, F.cross_entropy, sgd, sample=batches[0][0]).layers) == 3


def test_a_metric_alone_does_not_need_a_target_that_suits_the_loss():
    model, [(inputs, target)] = mlp(2), data([6])
    pipe = Pipeline(model, 2, nn.CrossEntropyLoss(torch.ones(5).double()), sgd)
    score = pipe.evaluate([(inputs, {"label": target})], lambda output, _: output.mean())
    assert score == pytest.approx(model(inputs).mean().item())


@pytest.mark.parametrize("stages", [1, 2])
def test_each_inference_draws_its_own_random_numbers_and_a_program_repeats_them(stages):
    def draws():
        model = nn.Sequential(*mlp(1), Lambda(torch.randn_like))
        pipe, batch = Pipeline(model, stages, F.cross_entropy, sgd), data([1])[0]
        return [output[0, 0].item() for count in (5, 1, 1) for output in pipe.infer([batch] * count)]

    assert len(set(draws())) == 7 and draws() == draws()


def ignoring_the_rest(output, target):
    target = target.clone()
    target[6:] = -100
    return F.cross_entropy(output, target)


@SPLITS
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda output, target: F.cross_entropy(output[:4], target[:4]),
        lambda output, target: F.cross_entropy(output[:12, :], target[:12]),
        lambda output, target: F.cross_entropy(output[-4:], target[-4:]),
        lambda output, target: F.cross_entropy(output.narrow(0, 0, 1), target.narrow(0, 0, 1)),
        lambda output, target: F.cross_entropy(output.split(8)[0], target.split(8)[0]),
        ignoring_the_rest,
    ],
)
def test_a_loss_on_a_fixed_part_of_the_batch(loss_fn, microbatches, replicas):
    assert_equals_plain(mlp(2), 2, data([16, 16]), loss_fn, microbatches=microbatches, replicas=replicas)


def test_count_len_counts_the_samples_of_a_dict():
    batches = [(inputs, {"label": target}) for inputs, target in data([7, 5])]

    def loss_fn(output, target):
        return F.cross_entropy(output, target["label"])

    assert_equals_plain(mlp(2), 2, batches, loss_fn, microbatches=3, count=len)


def test_a_loss_with_class_weights_and_smoothing_is_weighed_alike_beside_metrics():
    model, batches = mlp(2), data()
    loss_fn = nn.CrossEntropyLoss(torch.arange(1.0, 6.0).double(), label_smoothing=0.1)
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    scores = Pipeline(model, 2, loss_fn, sgd).evaluate(batches, {"mean": lambda output, _: output.mean()})
    assert scores["loss"] == pytest.approx(loss_fn(model(inputs), targets).item(), rel=1e-9)


def test_pythons_random_numbers_are_not_drawn_anew_between_a_preview_and_its_pass():
    draws = []

    def jitter(x):
        draws.append(random.uniform(0.5, 3))
        return x * draws[-1]

    def loss_fn(output, target):
        return F.cross_entropy(output, target).sqrt()

    model, batches = nn.Sequential(*mlp(1), Lambda(jitter), *mlp(1)), data([8])
    plain = copy.deepcopy(model)
    Pipeline(model, [2, 1], loss_fn, sgd, microbatches=2).fit(batches)
    plain[1].function = lambda x: x * draws[-1]
    train_plain(plain, batches, loss_fn)
    assert_close(model, plain)


class Remembers(nn.Module):
    def __init__(self, update, persistent=True):
        super().__init__()
        self.update = update
        self.register_buffer("state", torch.zeros((), dtype=torch.int64), persistent)

    def forward(self, x):
        self.state = self.update(self.state)
        return x


@pytest.mark.parametrize("update", [lambda state: state + 1, lambda state: state.add_(1)])
def test_a_buffer_that_two_stages_write_to_is_refused(update):
    def model_with(layer):
        return nn.Sequential(*mlp(1), layer, *mlp(1), layer)

    pipe = Pipeline(model_with(Remembers(update)), [2, 2], F.cross_entropy, sgd)
    with pytest.raises(ValueError, match=r"buffer '1\.state', which another stage"):
        pipe.fit(data())
    assert pipe.updates == 0
    for harmless in (Remembers(lambda state: state), Remembers(update, persistent=False)):
        assert_equals_plain(model_with(harmless), [2, 2], data())


class TakesTwo(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(2)

    def forward(self, x, scale):
        return self.second(self.first(x * scale))


def test_a_data_loader_may_turn_the_models_arguments_into_a_list():
    model, [(inputs, target)] = TakesTwo(), data([6])
    loader = DataLoader([((x, x + 1), label) for x, label in zip(inputs, target, strict=True)], 6)
    expected = model(inputs, inputs + 1).detach()
    pipe = Pipeline(model, 2, F.cross_entropy, sgd, microbatches=2, sample=(inputs, inputs))
    assert_close(next(pipe.infer(loader)), expected)
    assert pipe.check(next(iter(loader)))
    assert_close(pipe.fit(loader).losses, [F.cross_entropy(expected, target).item()])


@pytest.mark.parametrize("options", [{"replicas": 2}, {"balance": "time", "sample": data()[0][0]}])
def test_a_pruned_layer_can_be_copied(options):
    model, batches = mlp(2), data()
    plain = copy.deepcopy(model)
    for twin in (model, plain):
        prune.l1_unstructured(twin[0][0], "weight", 0.5)
    assert_close(
        Pipeline(model, 2, F.cross_entropy, sgd, **options).fit(batches).losses, train_plain(plain, batches)
    )
    assert_close(model, plain)
