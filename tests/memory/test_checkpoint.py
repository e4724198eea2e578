import copy
import io
import pickle
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations

from mini_lib.memory import CheckpointedModule, enable_checkpointing
from mini_lib.precision import enable_autocast
from mini_lib.wrapping import wrappers_of


class Probe(nn.Module):
    """Counts its forwards in a list, which a replay cannot roll back."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return self.linear(x).tanh()


class Counter(nn.Module):
    """Its output depends on a buffer that it replaces and on an attribute that it counts up."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.count = 0

    def forward(self, x):
        self.scale = self.scale * 1.1
        self.count += 1
        return (x * self.scale).sin() * (x + self.count).cos()


class Residual(nn.Sequential):
    def forward(self, x):
        return self[0](x) + x  # sees whatever the branch did to x in place


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Attend(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Slope(nn.Linear):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x).sin().sum(), x, create_graph=True)[0]


# Each maps (rows, 6, 6) to the same shape.
LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(6),
    "cumulative batch norm": lambda: nn.BatchNorm1d(6, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
    "dropout": nn.Dropout,
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 6)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "counter": Counter,
    "in place": lambda: nn.Sequential(nn.LeakyReLU(0.3, inplace=True), nn.Linear(6, 6)),
    "in place in a branch": lambda: Residual(nn.Sequential(nn.LeakyReLU(0.3, inplace=True), nn.Linear(6, 6))),
    "recurrent": lambda: Recurrent(6, 6),
    "attention": lambda: Attend(6, 2, dropout=0.2),
    "gradient inside": lambda: Slope(6, 6),
}


def build(names, seed=0):
    torch.manual_seed(seed)
    block = nn.Sequential(*(nn.Sequential(LAYERS[name](), nn.Linear(6, 6)) for name in names))
    return nn.Sequential(nn.Linear(6, 6), block).double()


def train(model):
    """Two updates with two forwards in flight for each. Returns all that they leave behind."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        losses = [model(torch.randn(4, 6, 6).double()).sin().mean() for _ in range(2)]
        for loss in losses:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), losses, torch.rand(3)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def forwards_per_step(model, probe):
    probe.calls.clear()
    model(torch.randn(2, 6)).sum().backward()
    return len(probe.calls)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("target", ["1", "1.0.0"])
def test_training_is_unchanged(name, offload, target):
    model = build([name])
    enable_checkpointing(model.get_submodule(target), offload)
    assert_same(train(model), train(build([name])))


@pytest.mark.parametrize("seed", range(20))
def test_training_is_unchanged_under_any_nest_of_checkpoints(seed):
    rng = random.Random(seed)
    names = rng.choices(list(LAYERS), k=3)
    model = build(names, seed)
    for module in rng.choices(list(model.modules()), k=8):
        enable_checkpointing(module, offload=rng.random() < 0.5)
    assert_same(train(model), train(build(names, seed)))


@pytest.mark.parametrize("name", ["batch norm", "spectral norm", "recurrent"])
def test_the_replay_uses_the_weights_that_the_forward_saw(name):
    results = []
    for checkpointed in (False, True):
        model = build([name])
        if checkpointed:
            enable_checkpointing(model[1])
        stash = {key: (2 * value).detach().requires_grad_() for key, value in model.named_parameters()}
        loss = functional_call(model, stash, torch.randn(4, 6, 6).double()).sin().sum()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)
        loss.backward()
        results.append(([weight.grad for weight in stash.values()], model.state_dict(), gradients(model)))
    assert_same(*results)


def test_eval_between_the_passes_and_a_second_backward_change_nothing():
    results = []
    for checkpointed in (False, True):
        model = build(["batch norm", "dropout", "spectral norm", "in place"])
        if checkpointed:
            enable_checkpointing(model)
        loss = model(torch.randn(4, 6, 6).double()).sin().sum()
        model.eval()
        loss.backward(retain_graph=True)
        loss.backward()
        assert not any(module.training for module in model.modules())
        results.append((gradients(model), model.state_dict()))
    assert_same(*results)


@pytest.mark.parametrize("autocast_in", ["forward", "backward"])
def test_the_replay_has_the_autocast_state_of_the_forward(autocast_in):
    plain = Probe()
    model = copy.deepcopy(plain)
    enable_checkpointing(model)
    x = torch.randn(4, 6)
    for net in (plain, model):
        with torch.autocast("cpu") if autocast_in == "forward" else nullcontext():
            loss = net(x).sum()
        with torch.autocast("cpu") if autocast_in == "backward" else nullcontext():
            loss.backward()
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("added", [(0, 1), (1, 0)])
@pytest.mark.parametrize("removed", [(0, 1), (1, 0)])
def test_it_composes_with_enable_autocast_in_any_order(added, removed):
    plain, x = Probe(), torch.randn(4, 6)
    model = copy.deepcopy(plain)
    tools = [enable_checkpointing, lambda module: enable_autocast(module, dtype=torch.bfloat16)]
    model, handles = pickle.loads(pickle.dumps((model, {index: tools[index](model) for index in added})))
    for index in removed:
        with torch.autocast("cpu", enabled=1 in handles):
            expected = plain(x)
        output = model(x)
        (output.sum() + expected.sum()).backward()
        assert_same((output, gradients(model)), (expected, gradients(plain)))
        assert len(model.calls) == (2 if 0 in handles else 1)
        model.calls.clear()
        handles.pop(index).remove()
    assert wrappers_of(model) == []


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load])
def test_a_copy_is_independent_and_still_checkpointed(duplicate):
    model = Probe()
    handle = enable_checkpointing(model)
    twin = duplicate(model)
    assert list(twin.state_dict()) == list(model.state_dict()) == ["linear.weight", "linear.bias"]
    handle.remove()
    assert forwards_per_step(twin, twin) == 2
    assert model.linear.weight.grad is None
    assert twin.linear.weight.grad is not None


@pytest.mark.parametrize("switch_off", [lambda model: model[0].train(False), lambda model: model.eval()])
def test_checkpointing_is_off_outside_training(switch_off):
    model = nn.Sequential(Probe())
    enable_checkpointing(model[0])
    switch_off(model)
    assert forwards_per_step(model, model[0]) == 1
    assert forwards_per_step(model.train(), model[0]) == 2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_wrapping_twice_and_removing_twice_are_harmless(order):
    model = Probe()
    handles = [enable_checkpointing(model), enable_checkpointing(model, offload=True)]
    for index in order:
        assert forwards_per_step(model, model) == 2
        handles[index].remove()
        handles[index].remove()
    assert forwards_per_step(model, model) == 1
    assert "forward" not in vars(model)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3)

    def forward(self, batch, *, module, forward=None):
        return {"y": (self.table(batch["ids"]) * module).sin(), "name": batch["name"], "none": forward}


@pytest.mark.parametrize("offload", [False, True])
def test_keywords_dicts_and_inputs_that_need_no_gradient(offload):
    plain = Lookup()
    model = copy.deepcopy(plain)
    enable_checkpointing(model, offload)
    for net in (plain, model):
        output = net({"ids": torch.tensor([1, 4]), "name": "cat"}, module=torch.tensor(2.0))
        assert (output["name"], output["none"]) == ("cat", None)
        output["y"].sum().backward()
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[1:, ::2], lambda x: x[:1].expand(3, 4, 6)]
)
def test_an_offloaded_input_keeps_its_strides_and_identity(view):
    seen = []

    class Pair(nn.Linear):
        def forward(self, a, b):
            seen.append((a.stride(), a is b, a.tolist()))
            return super().forward(a).sin()

    model = Pair(6, 6)
    enable_checkpointing(model, offload=True)
    x = view(torch.randn(4, 4, 6))
    model(x, b=x).sum().backward()
    assert seen == [(x.stride(), True, x.tolist())] * 2


@pytest.mark.parametrize(
    ("targets", "offload", "kept"),
    [([], False, [1, 2, 3, 4]), (["0", "1"], False, [0, 2]), (["0", "1"], True, []), (["", "1"], False, [0])],
)
def test_only_the_inputs_of_the_outermost_checkpoints_are_kept(targets, offload, kept):
    model = nn.Sequential(*(nn.Sequential(nn.Tanh(), nn.Tanh()) for _ in range(2)))
    x = torch.randn(8, requires_grad=True) + 1
    storages = [weakref.ref(x.untyped_storage())]
    for layer in (*model[0], *model[1]):
        layer.register_forward_hook(lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())))
    for target in targets:
        enable_checkpointing(model.get_submodule(target), offload)
    loss = model(x).sum()
    del x
    assert [i for i, storage in enumerate(storages) if storage() is not None] == kept
    loss.backward()
    assert all(storage() is None for storage in storages)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_change_between_the_passes_is_an_error_not_a_wrong_gradient(changed):
    model, x = Probe(), torch.randn(2, 6)
    enable_checkpointing(model)
    loss = model(x).sum()
    (x if changed == "input" else model.linear.weight).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replay_that_fails_shows_its_message_and_leaves_the_module_alone():
    model = nn.Sequential(nn.BatchNorm1d(6), Probe())
    enable_checkpointing(model)
    loss = model(torch.randn(4, 6)).sum()
    buffers = list(model.buffers())

    def refuse(*_):
        raise ValueError("no second time")

    model[1].linear.register_forward_pre_hook(refuse)
    with pytest.raises(ValueError, match="no second time"):
        loss.backward()
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))
    assert model[0].num_batches_tracked == 1


def test_lazy_layers_are_initialised_once():
    results = []
    for checkpointed in (False, True):
        model = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Dropout())
        if checkpointed:
            enable_checkpointing(model)
        torch.manual_seed(0)
        for _ in range(2):
            model(torch.randn(4, 3)).sin().sum().backward()
        results.append((gradients(model), model.state_dict()))
    assert_same(*results)


class Block(CheckpointedModule, nn.Sequential):
    pass


def test_the_subclass_form():
    block = copy.deepcopy(Block(Probe(), offload=True))
    assert list(block.state_dict()) == ["0.linear.weight", "0.linear.bias"]
    assert forwards_per_step(block, block[0]) == 2
    block.checkpointing.remove()
    assert forwards_per_step(block, block[0]) == 1


def test_bad_arguments_are_named():
    model = Probe()
    with pytest.raises(TypeError, match="offload must be True or False"):
        enable_checkpointing(model, offload="cpu")
    with pytest.raises(TypeError, match="module must be"):
        enable_checkpointing([model])
    assert wrappers_of(model) == []


def test_it_still_replays_under_another_librarys_wrapper():
    layer, calls, x = nn.Sequential(nn.Tanh()), [], torch.randn(3, requires_grad=True)
    layer[0].register_forward_pre_hook(lambda *_: calls.append(1))
    enable_checkpointing(layer)
    ours = layer.forward
    layer.forward = lambda x: ours(x)
    layer(x).sum().backward()
    assert len(calls) == 2
    torch.testing.assert_close(x.grad, 1 - x.tanh().square())
