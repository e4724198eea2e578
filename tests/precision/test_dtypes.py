import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from mini_lib.precision import best_half_dtype, cast_all, native_half_dtypes

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str = "cat"


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda tree: tree),
        (lambda x: [1.5, (x,)], lambda tree: tree[1][0]),
        (lambda x: {x}, lambda tree: next(iter(tree))),
        (lambda x: Pair(None, x), lambda tree: tree.second),
        (Frozen, lambda tree: tree.x),
        (lambda x: defaultdict(list, x=x), lambda tree: tree["x"]),
        (lambda x: OrderedDict(x=x), lambda tree: tree["x"]),
        (lambda x: pack_sequence([x]), lambda tree: tree.data),
    ],
)
def test_containers_keep_their_type(pack, unpack):
    x = torch.randn(3)
    tree = pack(x)
    cast = cast_all(tree, torch.float32, torch.float16)
    assert type(cast) is type(tree)
    torch.testing.assert_close(unpack(cast), x.half(), rtol=0, atol=0)
    assert unpack(tree).dtype == torch.float32


@pytest.mark.parametrize("value", [1.5, 2, "cat", None, torch.arange(2), torch.ones(1, dtype=torch.float64)])
def test_all_else_is_untouched(value):
    cast = cast_all(defaultdict(list, value=value), torch.float32, torch.float16)
    assert cast["value"] is value and cast["missing"] == []


def test_gradients_flow_through_a_cast():
    x = torch.ones(2, requires_grad=True)
    (3 * cast_all([x], torch.float32, torch.bfloat16)[0]).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_dtype_given_by_name_is_refused():
    with pytest.raises(TypeError, match="from_dtype"):
        cast_all(torch.ones(1), "float32", torch.float16)


@pytest.mark.parametrize(
    ("major", "native"), [(7, (torch.float16,)), (8, (torch.bfloat16, torch.float16))], ids=["T4", "A100"]
)
def test_emulated_bfloat16_does_not_count(monkeypatch, major, native):
    """torch's own `is_bf16_supported` runs here, on a described GPU."""
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: namedtuple("Gpu", "major")(major))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert torch.cuda.is_bf16_supported()
    assert native_half_dtypes("cuda") == native
    assert best_half_dtype("cuda") == native[0]


@pytest.mark.parametrize(
    ("features", "native", "best"),
    [
        ({"avx2": True, "f16c": True, "avx512_bf16": False}, (), torch.bfloat16),
        ({"avx512_bf16": True}, (torch.bfloat16,), torch.bfloat16),
        ({"fp16_arith": True}, (torch.float16,), torch.float16),
    ],
)
def test_a_cpu_is_judged_by_its_instructions(monkeypatch, features, native, best):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert (native_half_dtypes("cpu"), best_half_dtype("cpu")) == (native, best)


def test_an_accelerator_that_cannot_be_asked_lists_none():
    assert (native_half_dtypes("mps"), best_half_dtype("mps")) == ((), torch.bfloat16)


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="device must be"):
        native_half_dtypes("meta")
