"""Forward passes that leave a model as it was, and that need none of its weights' values."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.devices import ForkedRng
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.autosplit.attribute_writes import restoring_attributes
from mini_lib.precision.dtypes import HALF_DTYPES
from mini_lib.tree import map_tensors

RANDOM_ELEMENTS = 2**16


@contextmanager
def probing(model: nn.Module, sample: Any) -> Iterator[Any]:
    """Yields `sample` on the model's device. The weights are substituted, since a pass may write to them."""
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
    with ExitStack() as undo:
        undo.enter_context(ModuleState(model).restored())
        undo.enter_context(restoring_attributes(model, model.modules()))
        undo.enter_context(ForkedRng([device]))
        undo.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and the import takes seconds
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        substitutes = _substitutes(model, device)
        for module in model.modules():
            for table in (module._parameters, module._buffers, vars(module)):
                for key, value in table.items():
                    if isinstance(value, Tensor) and value in substitutes:
                        table[key] = substitutes[value]
        yield map_tensors(lambda tensor: tensor.detach().to(device, copy=True), sample)


def autocast_if_needed(model: nn.Module, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """A model with 16-bit weights may run only under autocast, if its inputs or some of its layers are float32."""
    weights = [weight for weight in model.parameters() if weight.dtype in HALF_DTYPES]
    if dtype not in HALF_DTYPES or not weights:
        return nullcontext()
    return torch.autocast("cpu" if weights[0].is_meta else weights[0].device.type, dtype, cache_enabled=False)


def _substitutes(model: nn.Module, device: torch.device) -> dict[Tensor, Any]:
    """A substitute for each weight, each buffer on the meta device, and each tensor in a plain attribute.

    The weights take almost no memory, since all those of one dtype are views of one block.
    """
    found: dict[Tensor, Any] = {}
    largest = max(map(torch.numel, model.parameters()), default=0)
    block_of = cache(partial(_nearly_zeros, largest + RANDOM_ELEMENTS, device))
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.layout == torch.strided:
            values = block_of(weight.dtype).data[: weight.numel()].view(weight.shape)
            found[weight] = nn.Parameter(values, weight.requires_grad)
            vars(found[weight]).update(vars(weight))
    found |= {buffer: torch.zeros_like(buffer, device=device) for buffer in model.buffers() if buffer.is_meta}
    for module in model.modules():
        found |= {value: value.clone() for value in vars(module).values() if type(value) is Tensor}
    return found


def _nearly_zeros(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A few random numbers, and then zeros, which the CPU does not store."""
    if device.type == "cpu":
        block = torch.frombuffer(mmap.mmap(-1, size * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)
    else:
        block = torch.zeros(size, dtype=dtype, device=device)
    generator = torch.Generator().manual_seed(0)
    block[:RANDOM_ELEMENTS] = torch.rand(RANDOM_ELEMENTS, generator=generator) / 5 - 0.1
    return block
