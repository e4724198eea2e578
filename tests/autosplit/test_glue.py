"""Whatever a forward does between its modules, the result is plain PyTorch's, or the model is refused."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mini_lib import Pipeline, Whole, enable_autocast, enable_checkpointing
from mini_lib.schedule.named import stages_for
from tests.autosplit import zoo
from tests.pipeline.plain import SYNCHRONOUS, assert_close, assert_equals_plain, data, sgd


class Net(nn.Module):
    """Four blocks, with `glue(net, x)` for a forward."""

    def __init__(self, glue, block=lambda: nn.Linear(5, 5)):
        super().__init__()
        self.blocks, self.glue = nn.ModuleList(block() for _ in range(4)), glue
        self.gain = nn.Parameter(torch.randn(5))
        self.register_buffer("mean", torch.zeros(5))
        self.cache, self.calls, self.seen = None, 0, []
        self.total = torch.zeros(())
        self.double()

    def forward(self, x, *others, **options):
        return self.glue(self, x, *others, **options)


class Keeper(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)

    def forward(self, x, stack=None):
        self.given, self.made = x, super().forward(x).tanh()
        if stack is not None:
            stack.append(x)
        return 2 * self.made


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def chain(net, x):
    for block in net.blocks:
        x = block(x).tanh()
    return x


def each(step):
    def glue(net, x):
        for block in net.blocks:
            x = step(net, block, x)
        return x

    return glue


def accumulating(net, x):
    total = torch.zeros(len(x), 5, dtype=x.dtype)
    for index, block in enumerate(net.blocks):
        x = block(x)
        total[:, index] += x.sum(1)
        x.mul_(0.5)
    return total


def caching(net, x):
    if net.cache is None or len(net.cache) != len(x):
        net.cache = torch.ones(len(x), 1, dtype=x.dtype).sin()
    return each(lambda net, block, x: block(x * net.cache))(net, x)


def stacking(net, x):
    for block in net.blocks[:2]:
        net.seen.append(x := block(x))
    x = net.blocks[3](net.blocks[2](x) + net.seen[1]) + net.seen[0]
    net.seen.clear()
    return x


def running_mean(net, x):
    x = net.blocks[0](x - net.mean)
    net.mean = 0.9 * net.mean + 0.1 * x.detach().mean(0)
    return net.blocks[3](net.blocks[2](net.blocks[1](x)))


def only_in_training(net, x):
    x = net.blocks[0](x)
    x = x + net.blocks[1](x) if net.training else x
    return net.blocks[3](net.blocks[2](x))


FINE = {
    "a weight in the glue of every stage": each(lambda net, block, x: block(x) * net.gain),
    "a block's weight used by hand": lambda net, x: F.linear(chain(net, x), net.blocks[0].weight),
    "the input used at the end": lambda net, x: chain(net, x) + x,
    "every block twice": lambda net, x: chain(net, chain(net, x)),
    "a branch on a value": each(lambda net, block, x: -y if (y := block(x)).isnan().any() else y),
    "a choice by an activation": each(lambda net, block, x: block(x).gather(1, x.argsort(1))),
    "a checkpoint for each block": each(lambda net, block, x: checkpoint(block, x, use_reentrant=False)),
    "no gradient": each(lambda net, block, x: block(x) + torch.no_grad()(torch.sin)(x)),
    "a Function at the end": lambda net, x: Reversed.apply(chain(net, x)),
    "a Function before a block": lambda net, x: chain(net, net.blocks[0](Reversed.apply(x * net.gain))),
    "a forward called by hand": lambda net, x: chain(net, net.blocks[3].forward(x)),
    **{glue.__name__: glue for glue in (accumulating, caching, stacking, only_in_training)},
}


@pytest.mark.parametrize("name", FINE)
@pytest.mark.parametrize(
    "options", [{"schedule": "zero-bubble"}, {"schedule": "gpipe", "recompute": True}], ids=str
)
def test_equal(name, options):
    net, batches = Net(FINE[name]), data()
    assert_equals_plain(net, 4, batches, sample=batches[0][0], microbatches=3, **options)
    pipe, x = Pipeline(net, 4, F.cross_entropy, sgd, sample=batches[0][0]), batches[2][0]
    assert_close(list(pipe.infer([x, (x,), (x, None)] * 2)), [copy.copy(net).eval()(x).detach()] * 6)


def test_a_buffer_that_the_glue_replaces_moves_once():
    assert_equals_plain(Net(running_mean), 4, data(), sample=data()[0][0], schedule="1f1b")


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    """Each step takes earlier values, and may write in place. So there are skips, dead ends and aliases."""
    draw = random.Random(seed)
    program = [(draw.choice([0, 0, 0, *range(1, 9)]), draw.random(), draw.random()) for _ in range(14)]

    def glue(net, x):
        values = [net.blocks[0](x)]
        for step, (kind, *places) in enumerate(program):
            a, b = (values[int(place**0.3 * len(values))] for place in places)
            steps = [
                lambda a, b, step=step: net.blocks[step % 4](a.clone()),
                lambda a, b: a + b,
                lambda a, b: a.view(-1, 5),
                lambda a, b: a.add_(1),
                lambda a, b: a.clone() * net.gain,
                lambda a, b: a.detach(),
                lambda a, b: a.contiguous(),
                lambda a, b: torch.cat(a.split([2, 3], 1)[::-1], 1),
                lambda a, b: a.masked_fill(b > 0, 0.5),
            ]
            values.append(steps[kind](a, b))
        return net.blocks[3](values[-1] + values[len(values) // 2] + values[0]) / 4

    net, batches = Net(glue), data()
    layers = len(Pipeline(net, 1, F.cross_entropy, sgd, sample=batches[0][0]).layers)
    schedule = draw.choice([name for name in SYNCHRONOUS if stages_for(name, 1) == 1])
    options = {"schedule": schedule, "microbatches": draw.randint(1, 3), "recompute": draw.random() < 0.5}
    assert_equals_plain(net, layers, batches, sample=batches[0][0], **options)


def shuffled(net, x):
    for index in torch.randperm(4).tolist():
        x = net.blocks[index](x)
    return x


def counting(net, x):
    net.calls += 1
    return chain(net, x) / net.calls


def carrying(net, x):
    net.cache = chain(net, x if net.cache is None else x + net.cache.mean()).detach()
    return chain(net, x)


def sharing_a_list(net, x):
    stack = []
    return each(lambda net, block, x: block(x, stack))(net, x) + stack[0]


def masking_in_place(net, x):
    mask = torch.zeros(x.shape, dtype=torch.bool)
    mask |= x > 0
    return chain(net, x) * mask


def writing_to_a_view(net, x):
    x = x * net.gain
    left, y = x[:, :2], chain(net, x + 0)
    x += y
    return y + left.sum(1, keepdim=True)


def sharing_a_buffer(net, x):
    return each(lambda net, block, x: block(x) + net.mean.add_(1))(net, x)


def remembering(net, x):
    y = chain(net, x + sum(each.mean() for each in net.seen[-1:]))
    net.seen = [y.detach()]
    return y


def scaled_by_the_first_batch(net, x):
    net.cache = x.std() if net.cache is None else net.cache
    return chain(net, x / net.cache)


def preparing_its_weights(net, x):
    if not net.training and not net.calls:
        net.blocks[2].weight.data /= 4
        net.calls = 1
    return chain(net, x)


def hooking_late(net, x):
    y = chain(net, x := x * net.gain)
    x.register_hook(torch.neg)
    return y


REFUSED = {
    "order of the model's calls varies": shuffled,
    r"After 'blocks.0'.*Python's or numpy's.*torch.rand": each(
        lambda net, block, x: block(x) * random.random()
    ),
    r"At its start.*Python's or numpy's": lambda net, x: chain(net, x * np.random.rand()),
    "attribute 'calls' changes.*Make it a buffer": counting,
    "attribute 'cache' changes": carrying,
    "'blocks.0' has not returned": lambda net, x: chain(net, x) + net.blocks[0].made,
    "'blocks.1' has not returned": lambda net, x: chain(net, x) + net.blocks[1].given,
    "'blocks.0' (changes a list|has not returned)": sharing_a_list,
    "a mask or a count into which it has written": masking_in_place,
    "Two views of one tensor": writing_to_a_view,
    "Several calls use the buffer 'mean'": sharing_a_buffer,
    "autograd.Function": each(lambda net, block, x: Reversed.apply(block(x))),
    "use_reentrant=False": each(
        lambda net, block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True)
    ),
    "checkpointed together": lambda net, x: checkpoint(chain, net, x, use_reentrant=False),
    "may leave out 'blocks.0'": each(lambda net, block, x: x if torch.rand(()) < 0.01 else block(x)),
    "attribute 'seen' changes": remembering,
    "attribute 'total' changes": lambda net, x: chain(net, x) / net.total.add_(1),
    "attribute 'cache' changes from": scaled_by_the_first_batch,
    "attribute 'calls' changes from": preparing_its_weights,
    "hooks an older tensor": hooking_late,
    "calls no module": lambda net, x: x * net.gain,
    "fails on sample": lambda net, x: chain(net, x[:, :2]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_with_the_place_and_the_mend(message):
    net = Net(REFUSED[message], Keeper)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match=message):
        Pipeline(net, 4, F.cross_entropy, sgd, sample=data()[0][0])
    assert_close(net.state_dict(), before, 0)
    assert (net.calls, net.cache, net.training, net.total) == (0, None, True, 0)


def test_what_the_sample_did_not_show_is_an_error_in_the_run():
    generator = np.random.default_rng(0)
    forwards = {
        "uses 'gain', which is on another": lambda net, x: chain(net, x * net.gain if len(x) == 3 else x),
        "on another stage": lambda net, x: chain(net, x) + (x if len(x) == 3 else 0),
        "order of the model's calls varies": lambda net, x: chain(
            net, net.blocks[2](x) if len(x) == 3 else x
        ),
        "does not do in this stage what it did": lambda net, x: chain(net, x * generator.random()),
    }
    for message, glue in forwards.items():
        with pytest.raises(ValueError, match=message):
            Pipeline(Net(glue), 4, F.cross_entropy, sgd, schedule="1f1b", sample=data()[0][0]).fit(data())


def test_random_numbers_between_modules_are_drawn_once():
    def glue(net, x):
        noise, order = torch.randn_like(x), torch.randperm(5)
        return (
            chain(net, x)[:, order][:, order.argsort()]
            + (noise + 1)
            - net.blocks[3](0 * x + noise).mul(0)
            - noise
        )

    assert_equals_plain(Net(glue), 5, data(), sample=data()[0][0], schedule="1f1b", microbatches=2)


def test_a_layer_that_merges_its_weights_for_evaluation_gets_them_back():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += (self.training - mode) * 0.5
            return super().train(mode)

    net = Net(chain, lambda: Merging(5, 5))
    before = copy.deepcopy(net)
    Pipeline(net, 2, F.cross_entropy, sgd, sample=data()[0][0]).evaluate(data())
    assert_close(net, before)


def test_wrappers_on_the_whole_model():
    net, x = Net(chain).float(), torch.randn(4, 5)
    enable_autocast(net, dtype=torch.bfloat16)
    assert torch.equal(next(Pipeline(net, 4, F.mse_loss, sgd, sample=x).infer([x])), net(x))
    enable_checkpointing(net)
    with pytest.raises(ValueError, match="recompute=True"):
        Pipeline(net, 4, F.mse_loss, sgd, sample=x)
    with pytest.raises(ValueError, match="Compile each of its blocks"):
        Pipeline(torch.compile(Net(chain)), 4, F.mse_loss, sgd, sample=x.double())


def test_a_blocks_hook_runs_once_and_one_that_feeds_the_model_works():
    net, batches, seen = Net(chain), data(), []
    pipe = Pipeline(net, 4, F.cross_entropy, sgd, schedule="1f1b", sample=batches[0][0])
    net.blocks[0].register_forward_hook(lambda module, args, output: seen.append(len(output.tolist())))
    pipe.fit(batches)
    assert seen == [10, 10, 3]

    features = {}
    net = Net(lambda net, x: chain(net, x) + features["first"])
    net.blocks[0].register_forward_hook(lambda module, args, output: features.update(first=output))
    assert_equals_plain(net, 4, batches, sample=batches[0][0], schedule="gpipe", microbatches=2)


def test_arguments_by_place_and_by_keyword():
    net = Net(lambda net, x, shift, scale=1: chain(net, x + shift) * scale)
    x, shift, target = torch.randn(6, 5).double(), torch.randn(5).double(), torch.randint(5, (6,))
    for inputs in ((x, Whole(shift), 2), {"scale": 2, "x": x, "shift": Whole(shift)}):
        net.glue = lambda net, x, shift, scale: chain(net, x + shift) * scale
        pipe = Pipeline(net, 3, F.cross_entropy, sgd, None, "1f1b", 2, sample=inputs)
        assert pipe.evaluate([(inputs, target)]) == pytest.approx(
            F.cross_entropy(net(x, shift, 2), target).item()
        )
        assert pipe.check((inputs, target))
        assert_close(list(pipe.infer([inputs, (inputs, target)])), [net(x, shift, 2).detach()] * 2)


LOSSES = {
    "sum": lambda y, target, mask: F.mse_loss(y, target, reduction="sum") / 50,
    "masked": lambda y, target, mask: ((y - target).square() * mask).sum() / mask.sum().clamp(min=1),
    "weighted l1": lambda y, target, mask: F.l1_loss(y, target, weight=mask + 0.5 * torch.ones_like(y)),
    "two terms": lambda y, target, mask: {
        "loss": y.square().mean() + F.cross_entropy(y, mask[:, 0] * 101 - 100)
    },
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_models_own_loss_is_the_whole_batchs(name):
    net = Net(lambda net, x, target, mask: LOSSES[name](chain(net, x), target, mask))
    batches = [(x, x.flip(1), (x > 0).long()) for x, _ in data([9, 10, 7])]
    plain = copy.deepcopy(net)
    plain.register_forward_hook(
        lambda module, args, output: output["loss"] if name == "two terms" else output
    )
    pipe = Pipeline(net, 3, None, sgd, None, "1f1b", 3, sample=batches[0], replicas=2)
    assert_close(pipe.fit(map(list, batches)).losses, zoo.train_plain(plain, batches, sgd))
    assert_close(net, plain)


def test_a_loss_that_only_training_returns():
    net = Net(lambda net, x: chain(net, x).square().sum() / 9 if net.training else chain(net, x))
    plain, batches = copy.deepcopy(net), [(x,) for x, _ in data()]
    pipe = Pipeline(net, 3, None, sgd, None, "1f1b", 3, sample=batches[0])
    assert_close(pipe.fit(batches).losses, zoo.train_plain(plain, batches, sgd))


def test_an_own_loss_that_is_missing_or_compares_rows():
    x = data()[0][0]
    with pytest.raises(ValueError, match=r"must return one loss.*Put the labels"):
        Pipeline(Net(chain), 2, None, sgd, sample=x)
    contrastive = Net(lambda net, x: F.cross_entropy(chain(net, x) @ x.T, torch.arange(len(x))))
    pipe = Pipeline(contrastive, 2, None, sgd, None, "1f1b", 2, sample=x)
    assert pipe.check(x) and "in one piece" in str(pipe)
    counted = Pipeline(contrastive, 2, None, sgd, None, "1f1b", 2, sample=x, count=len)
    with pytest.warns(UserWarning, match="not a mean over what count= counts"):
        assert not counted.check(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_scripted_block():
    net, batch = Net(chain), data()[0]
    net.blocks[1] = torch.jit.script(net.blocks[1])
    before = copy.deepcopy(net.state_dict())
    assert Pipeline(net, 4, F.cross_entropy, sgd, sample=batch[0]).check(batch)
    assert_close(net.state_dict(), before, 0)
