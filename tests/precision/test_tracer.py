import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.memory import enable_checkpointing
from mini_lib.precision import enable_autocast, enable_float32, trace_ops

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args, **kwargs):
        return self.fn(*args, **kwargs)


def relative(actual, reference):
    return pytest.approx(((actual.double() - reference.double()).norm() / reference.double().norm()).item())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_modules_dtypes_and_errors(dtype):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.SiLU(inplace=True))), torch.randn(2, 4, 8)
    hidden = F.linear(x.to(dtype), model[0].weight.to(dtype), model[0].bias.to(dtype))
    with torch.autocast("cpu", dtype):
        first, second = trace_ops(model, x)
    assert (first.name, first.module, first.inputs, first.outputs) == ("linear", "0", (FP32,) * 3, (dtype,))
    assert (second.name, second.module, second.inputs, second.outputs) == ("silu", "1.0", (dtype,), (dtype,))
    assert first.error == relative(hidden, model[0](x))
    assert second.error == relative(F.silu(hidden), F.silu(hidden.float()))


def test_wrapped_modules_are_traced_and_stay_wrapped():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    handle = enable_autocast(model, dtype=BF16)
    enable_float32(model[1])
    linears = [op for op in trace_ops(model, x) if op.name == "linear"]
    assert [(op.outputs, op.error > 0) for op in linears] == [((BF16,), True), ((FP32,), False)]
    assert model(x).dtype == BF16
    handle.remove()
    assert model(x).dtype == FP32


def test_tracing_leaves_nothing_behind():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)
    before = copy.deepcopy([x, model.state_dict(), torch.get_rng_state()])
    with torch.autocast("cpu", BF16):
        ops = trace_ops(model, x)
        torch.testing.assert_close([x, model.state_dict(), torch.get_rng_state()], before, rtol=0, atol=0)
        model(x).sum().backward()
    assert model[1].weight.grad is not None
    assert (ops[-1].name, ops[-1].error) == ("dropout", None)
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (lambda x: x.masked_fill(x > 0, -math.inf), 0),
        (lambda x: x[1:].as_strided((2,), (3,), 5), 0),
        (lambda x: x.max(dim=0), 0),
        (lambda x: x[:0] * 2, 0),
        (lambda x: x.to_sparse() * 2, 0),
        (lambda x: x.argmax(), None),
        (torch.empty_like, None),
        (lambda x: (x + 20).exp(), math.inf),
    ],
)
def test_awkward_results(fn, error):
    assert trace_ops(Apply(fn), x=torch.randn(4, 4, dtype=FP16))[-1].error == error


@pytest.mark.parametrize(
    "cast", [lambda x: x.half(), lambda x: x.to(FP16), lambda x: x.to("cpu", dtype=FP16)]
)
def test_a_cast_down_is_charged_with_its_rounding(cast):
    x = torch.randn(16)
    assert trace_ops(Apply(cast), x)[0].error == relative(x.half(), x)


def test_half_precision_hidden_inside_an_op_counts():
    layer, x = nn.GRU(4, 4), torch.randn(3, 2, 4)
    with torch.autocast("cpu", BF16):
        op, mixed = trace_ops(layer, x)[-1], layer(x)
    assert op.error > 0
    assert op.error == relative(torch.cat(mixed), torch.cat(layer(x)))


def test_the_reference_is_computed_without_cudnn_and_its_tf32():
    seen = []

    def op(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(op, (x,), x)
        seen.append(torch.backends.cudnn.enabled)
        return x + 1

    trace_ops(Apply(op), torch.ones(1))
    assert seen == [True, False] and torch.backends.cudnn.enabled


def test_a_function_is_refused():
    with pytest.raises(TypeError, match="module must be"):
        trace_ops(torch.relu, torch.ones(1))


def test_a_torch_transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.autocast("cpu", BF16):
        errors = {op.module: op.error for op in trace_ops(layer, torch.randn(2, 5, 8)) if op.error}
    assert {"self_attn", "linear1", "linear2"} <= set(errors)
    assert max(errors.values()) < 4 * torch.finfo(BF16).eps


def test_tensors_without_values_have_no_error():
    (op,) = trace_ops(nn.Linear(2, 2, device="meta", dtype=FP16), torch.ones(2, device="meta", dtype=FP16))
    assert (op.outputs, op.error) == ((FP16,), None)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_forward_that_raises_is_unwrapped(error):
    def fail(x):
        raise error

    model = nn.Sequential(Apply(fail))
    with pytest.raises(error):
        trace_ops(model, torch.ones(1))
    assert "forward" not in vars(model[0]) and not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_checkpointed_module_is_traced_like_a_plain_one():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(2, 4)
    enable_checkpointing(model)
    enable_checkpointing(model[0])
    assert [(op.module, op.name) for op in trace_ops(model, x)] == [("0", "linear"), ("1", "gelu")]
