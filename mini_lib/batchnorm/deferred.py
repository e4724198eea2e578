"""Running statistics that follow the whole batch, as in GPipe (Huang et al., 2019) and torchgpipe (Kim et al., 2020).

A layer still normalises each micro-batch by itself. Its running statistics move once, when the batch is complete.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mini_lib.tree import map_tensors


class Moments(NamedTuple):
    """The statistics of one input to a BatchNorm layer, for each channel."""

    size: int
    mean: Tensor
    variance: Tensor


Seen = dict[str, list[Moments]]  # by layer, for each time that one forward calls it


@contextmanager
def deferring(module: nn.Module) -> Iterator[Seen]:
    """Record the statistics of each BatchNorm layer's inputs, and leave its running statistics unchanged."""
    seen: Seen = {}

    @torch.no_grad()
    def record(name: str, layer: _BatchNorm, args: Any, kwargs: Any, _: Any) -> None:
        x = args[0] if args else kwargs["input"]
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        seen.setdefault(name, []).append(Moments(x.numel() // x.shape[1], mean, variance))

    with ExitStack() as undo:
        for name, layer in module.named_modules():
            if isinstance(layer, _BatchNorm) and layer.training and layer.running_mean is not None:
                undo.enter_context(layer.register_forward_hook(partial(record, name), with_kwargs=True))
                undo.callback(layer._buffers.update, dict(layer._buffers))
                layer._buffers.update(map_tensors(torch.clone, layer._buffers))
        yield seen


def update_statistics(module: nn.Module, microbatches: Sequence[Seen]) -> None:
    """Update the running statistics as a single forward over all of `microbatches` would."""
    calls = defaultdict(list)
    for seen in microbatches:
        for name, moments in seen.items():
            for call, part in enumerate(moments):
                calls[name, call].append(part)
    for (name, _), parts in calls.items():
        layer: Any = module.get_submodule(name)
        parts = map_tensors(partial(Tensor.to, device=layer.running_mean.device), parts)
        size = sum(part.size for part in parts)
        mean: Any = sum(part.size * part.mean for part in parts) / size
        squares: Any = sum(part.size * (part.variance + (part.mean - mean) ** 2) for part in parts)
        layer.num_batches_tracked += 1
        momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        for running, value in ((layer.running_mean, mean), (layer.running_var, squares / (size - 1))):
            running.data.lerp_(value.to(running.dtype), momentum)
