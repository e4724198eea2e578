"""Keep a checkpointed forward's inputs for its replay, even if the forward overwrites them in place (chapter 1)."""

from typing import Any

import torch
from torch import Tensor


class KeptInput:
    """One input of a forward that is about to run. It starts as a copy, in host memory if `offload` is set."""

    def __init__(self, tensor: Tensor, offload: bool) -> None:
        self._device, self._needs_grad = tensor.device, tensor.requires_grad
        # The version counts writes in place. None marks a tensor whose copy is kept in any case.
        self._version = None if offload or tensor.is_inference() else tensor._version
        self._copy: Any = _copy(tensor.detach(), torch.device("cpu") if offload else tensor.device)
        self._is_copy = True
        self._saved: SavedTensors | None = None

    def settle(self, tensor: Tensor) -> None:
        """Call this after the forward. If that has not overwritten `tensor`, it is kept in place of its copy."""
        self._is_copy = self._version is None or self._version != tensor._version
        self._saved = SavedTensors(self._copy if self._is_copy else tensor)
        self._copy = None

    def restore(self) -> Tensor:
        """Return the input as it was before the forward. The replay may overwrite it as the forward did."""
        # A forward that calls autograd itself is replayed before it ends, and so before `settle`.
        kept = self._saved.unpack()[0] if self._saved else self._copy
        tensor = kept.detach().requires_grad_(self._needs_grad)
        return _copy(tensor, self._device) if self._is_copy else tensor


class SavedTensors:
    """Hands tensors to autograd, so that its version check and an enclosing checkpoint both see them."""

    def __init__(self, *tensors: Tensor) -> None:
        self._output = _Save.apply(torch.empty(0, requires_grad=True), *map(Tensor.detach, tensors))

    def unpack(self) -> tuple[Tensor, ...]:
        """Return the tensors. Autograd raises an error if one of them has been changed in place."""
        return self._output.grad_fn.saved_tensors


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, empty: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return empty.clone()


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides, since torch picks its kernels, and what they save, by the strides."""
    # A copy from CUDA that does not block lands in pinned memory.
    non_blocking = "cuda" in (tensor.device.type, device.type)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.to(device, non_blocking=non_blocking, copy=True)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided([span], [1]).to(device, non_blocking=non_blocking, copy=True)
    return flat.as_strided(tensor.shape, tensor.stride())
