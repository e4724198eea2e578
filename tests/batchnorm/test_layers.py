import copy

import pytest
import torch
from torch import nn

from mini_lib.batchnorm import cast_except_batchnorm, find_batchnorm, replica_buffers, simulate_batchnorm


def network():
    model = nn.Sequential(
        nn.Conv1d(2, 4, 1),
        nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.Conv1d(4, 2, 1),
    )
    model.register_buffer("positions", torch.arange(3))
    return model


def test_layers_are_found_by_dotted_name():
    for model in (network(), simulate_batchnorm(network(), 2)):
        assert find_batchnorm(model) == {"1.0": model[1][0], "2": model[2]}


def test_copying_replica_buffers_puts_replicas_in_step():
    first = network()
    second = copy.deepcopy(first)
    first(torch.randn(8, 2, 3))
    second(torch.randn(8, 2, 3))
    assert "positions" not in replica_buffers(first)
    for name, buffer in replica_buffers(second).items():
        buffer.copy_(first.get_buffer(name))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("simulated", [False, True])
def test_batchnorm_stays_in_float32_unrounded(dtype, simulated):
    model, x = network(), torch.randn(8, 2, 3)
    model = simulate_batchnorm(model, 2) if simulated else model
    expected = model(x)
    before = copy.deepcopy(model[1][0].state_dict())
    assert cast_except_batchnorm(model, dtype) is model
    torch.testing.assert_close(model[1][0].state_dict(), before, rtol=0, atol=0)
    assert (model[0].weight.dtype, model.positions.dtype) == (dtype, torch.int64)
    output = model(x.to(dtype))
    torch.testing.assert_close(output.float(), expected, rtol=0.1, atol=0.1)
    output.sum().backward()
    assert model[2].weight.grad.dtype == torch.float32


def test_a_bad_dtype_is_refused():
    with pytest.raises(ValueError, match="dtype must be"):
        cast_except_batchnorm(network(), torch.int8)


@pytest.mark.parametrize(
    "call", [replica_buffers, lambda module: cast_except_batchnorm(module, torch.float16)]
)
def test_a_class_in_place_of_a_module_is_refused(call):
    with pytest.raises(TypeError, match="module must be an instance"):
        call(nn.BatchNorm1d)
