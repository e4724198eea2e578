import copy

import pytest
import torch
from torch import nn

from mini_lib.sharding import (
    ColumnParallelLinear,
    RowParallelLinear,
    count_parameters,
    full_state_dict,
    gradient_norm,
    shard_parameters,
)
from mini_lib.wrapping import wrap_forward
from tests.sharding.cases import assert_equal, data, mlp, pairs, train


def split(model, group=None):
    for block in model[:2]:
        block[0], block[2] = ColumnParallelLinear(block[0], group), RowParallelLinear(block[2], group)
    model[2][0] = ColumnParallelLinear(model[2][0], group, gather_output=True)
    return model


@pytest.mark.parametrize(
    ("bias", "shape", "in_pairs"), [(True, (8, 5), False), (False, (2, 3, 5), False), (True, (5,), True)]
)
def test_training_equals_the_plain_model(ranks, bias, shape, in_pairs):
    def on_rank(rank):
        model = split(mlp(rank, bias), pairs()) if in_pairs else copy.deepcopy(split(mlp(rank, bias)))
        model[2][2] = mlp(rank % 2 if in_pairs else 0, bias)[2][
            2
        ]  # a layer that is not split must start equal
        return train(model, data(shape=shape), gradient_norm), full_state_dict(model), count_parameters(model)

    for rank, result in enumerate(ranks.run(on_rank)):
        plain = mlp(rank % 2 if in_pairs else 0, bias)
        norms = train(plain, data(shape=shape))
        assert_equal(result, (norms, plain.state_dict(), sum(p.numel() for p in plain.parameters())))


def test_weights_that_were_assigned_from_a_state_dict_are_still_shards(ranks):
    def on_rank(rank):
        model = split(mlp(1))
        model.load_state_dict(split(mlp(0)).state_dict(), assign=True)
        model = copy.deepcopy(model)
        return train(model, data(), gradient_norm), full_state_dict(model), count_parameters(model)

    norms = train(plain := mlp(0), data())
    count = sum(weight.numel() for weight in plain.parameters())
    assert_equal(ranks.run(on_rank), [(norms, plain.state_dict(), count)] * 4)


def test_parameters_record_their_mode_and_partitions(ranks):
    def on_rank(rank):
        block = split(mlp())[0].float()
        return [(tuple(p.shape), hasattr(p, "partition") and p.partition[:2]) for p in block.parameters()]

    expected = [((3, 5), ("column", 4)), ((3,), ("column", 4)), ((5, 3), ("row", 4)), ((5,), False)]
    assert ranks.run(on_rank) == [expected] * 4


def test_frozen_weights_stay_frozen_and_an_activation_may_work_in_place(ranks):
    def build():
        torch.manual_seed(0)
        layers = nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Linear(8, 5, bias=False), nn.ReLU(inplace=True)
        layers[0].weight.requires_grad_(False)
        return nn.Sequential(*layers).double()

    def on_rank(rank):
        model = build()
        model[0], model[2] = ColumnParallelLinear(model[0]), RowParallelLinear(model[2])
        return train(model, data(), gradient_norm), full_state_dict(model)

    norms = train(plain := build(), data())
    assert_equal(ranks.run(on_rank), [(norms, plain.state_dict())] * 4)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def doubled_by(method):
    linear = nn.Linear(4, 4)
    if method == "wrapper":
        wrap_forward(linear, lambda _, forward, x: 2 * forward(x))
    elif method == "pre-hook":
        linear.register_forward_pre_hook(lambda _, args: 2 * args[0])
    else:
        linear.register_forward_hook(lambda _, args, output: 2 * output)
    return linear


def test_a_subclass_that_keeps_the_forward_is_accepted(ranks):
    linear, x = nn.MultiheadAttention(4, 1).out_proj, torch.randn(3, 4)
    results = ranks.run(lambda rank: ColumnParallelLinear(linear, gather_output=True)(x))
    torch.testing.assert_close(results, [linear(x)] * 4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ColumnParallelLinear(nn.Linear(4, 6)), "out_features=6, which 4 ranks cannot share equally"),
        (lambda: RowParallelLinear(nn.Linear(6, 4)), "in_features=6, which 4 ranks cannot share equally"),
        (lambda: RowParallelLinear(nn.Linear(8, 4))(torch.ones(8)), "this rank's 2 features, not 8"),
        (lambda: RowParallelLinear(nn.ReLU()), "linear must be a torch.nn.Linear"),
        (lambda: RowParallelLinear(shard_parameters(nn.Linear(4, 4))), "not sharded"),
        (lambda: ColumnParallelLinear(Doubled(4, 4)), "its own forward"),
        (lambda: RowParallelLinear(Doubled(4, 4)), "its own forward"),
        (lambda: ColumnParallelLinear(doubled_by("wrapper")), "its own forward"),
        (lambda: ColumnParallelLinear(doubled_by("pre-hook")), "forward hooks"),
        (lambda: ColumnParallelLinear(doubled_by("hook")), "forward hooks"),
    ],
)
def test_bad_input_is_explained(ranks, attempt, message):
    def on_rank(rank):
        with pytest.raises((ValueError, TypeError)) as caught:
            attempt()
        return str(caught.value)

    assert all(message in text for text in ranks.run(on_rank))
