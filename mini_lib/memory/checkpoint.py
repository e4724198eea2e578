"""Keep a module's input in place of its activations, and recompute them in the backward pass (chapter 1)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mini_lib.memory.inputs import KeptInput, SavedTensors
from mini_lib.memory.replay import ModuleState, without_activations
from mini_lib.tree import flatten, unflatten
from mini_lib.wrapping import Handle, wrap_forward, wrappers_of


def enable_checkpointing(module: nn.Module, offload: bool = False) -> Handle:
    """Make `module` recompute its activations while it trains, until the handle's `remove()` is called.

    Outputs, gradients, buffers and random numbers stay as they were. With `offload`, the inputs wait for
    the backward pass in host memory. If it is enabled twice, the later call's setting holds.

    >>> block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    >>> handle = enable_checkpointing(block)
    >>> block(torch.randn(8, 4)).sum().backward()  # two forwards, but the batch is counted once
    >>> block[1].num_batches_tracked
    tensor(1)
    >>> handle.remove()
    """
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}")
    return wrap_forward(module, _Checkpoint(offload), innermost=True)


class CheckpointedModule(nn.Module):
    """A base class for a module that checkpoints its own forward. Write `forward` as usual.

    >>> class Block(CheckpointedModule):
    ...     def forward(self, x):
    ...         print("forward")
    ...         return x.sin().cos()
    >>> Block()(torch.ones(1, requires_grad=True)).backward()
    forward
    forward
    """

    def __init__(self, *args: Any, offload: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.checkpointing = enable_checkpointing(self, offload)


@dataclass(eq=False)
class _Checkpoint:
    """The wrapper that `enable_checkpointing` puts round a forward."""

    offload: bool

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The wrappers are hidden if another library has since put a forward of its own round them.
        latest = next((wrapper for wrapper in wrappers_of(module) if isinstance(wrapper, _Checkpoint)), self)
        if self is not latest or not (module.training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        parameters = list(module.parameters())
        held = [*parameters, *module.buffers()]
        # This forward initialises the weights, so it cannot be replayed.
        if any(map(nn.parameter.is_lazy, held)):
            return forward(*args, **kwargs)
        tensors, skeleton = flatten((args, kwargs))
        # Attention takes another path if its query *is* its key, so a tensor given twice stays one tensor.
        kept = {tensor: KeptInput(tensor, self.offload) for tensor in dict.fromkeys(tensors)}
        state, inputs = ModuleState(module), [kept[tensor] for tensor in tensors]
        weights: SavedTensors | None = None

        def replay() -> Any:
            if weights:  # a forward that calls autograd itself is replayed before they are saved
                weights.unpack()  # raises if one has changed since the forward
            restored = {kept_input: kept_input.restore() for kept_input in dict.fromkeys(inputs)}
            args, kwargs = unflatten([restored[kept_input] for kept_input in inputs], skeleton)
            with state.restored():
                return forward(*args, **kwargs)

        devices = {tensor.device for tensor in (*kept, *held)}
        output = without_activations(lambda: forward(*args, **kwargs), replay, devices)
        for tensor, kept_input in kept.items():
            kept_input.settle(tensor)
        weights = SavedTensors(*parameters)
        return output
