"""The expected dtypes are those of torch's "CUDA op-specific behavior" in the manual of `torch.amp`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.course.cuda_policy import cuda_policy
from mini_lib.precision import enable_float32

FP16, FP32 = torch.float16, torch.float32


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda half, full: full @ full, FP16),
        (lambda half, full: torch.einsum("ij,jk", full, half), FP16),
        (lambda half, full: F.scaled_dot_product_attention(full, full, half), FP16),
        (lambda half, full: half.rsqrt(), FP32),
        (lambda half, full: F.group_norm(half, 1), FP32),
        (lambda half, full: F.normalize(half), FP32),
        (lambda half, full: F.cross_entropy(half, torch.tensor([0, 1])), FP32),
        (lambda half, full: torch.addcmul(half, half, full), FP32),
        (lambda half, full: half.sum(dtype=FP16), FP16),
        (lambda half, full: half.exp_(), FP16),
        (lambda half, full: full.double() @ full.double(), torch.float64),
        (lambda half, full: half[:, [-1]].contiguous().tanh() if half.max() > 0 else None, FP16),
    ],
)
def test_an_op_gets_cudas_dtype_and_keeps_its_value(op, dtype):
    x = torch.rand(2, 2) + 0.5
    with cuda_policy(FP16):
        result = op(x.half(), x)
    assert result.dtype == dtype and result.is_cpu
    torch.testing.assert_close(result.double(), op(x.clone(), x).double(), rtol=5e-3, atol=0)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_model_can_leave_autocast(name):
    layer, x, inside = nn.Linear(2, 2), torch.ones(2, 2), []
    enable_float32(block := nn.Sequential(layer))
    layer.register_forward_hook(lambda *call: inside.append(call[-1].dtype))
    with cuda_policy(FP16):
        with torch.autocast(name, enabled=False):
            assert (x @ x).dtype == FP32
        assert (block(x).dtype, inside) == (FP16, [FP32])


def test_what_cuda_refuses_is_refused_and_nothing_stays_switched_on():
    with pytest.raises(RuntimeError, match="unsafe to autocast"), cuda_policy(torch.bfloat16):
        F.binary_cross_entropy(torch.rand(2), torch.ones(2))
    assert not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))
    assert torch.get_autocast_dtype("cuda") == FP16 and not torch.is_inference_mode_enabled()
