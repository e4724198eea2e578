"""Recomputation (chapter 1): run a forward that keeps no activations, and later repeat it exactly.

Repeating a forward needs the module as it was, which `ModuleState` keeps. Both `enable_checkpointing` and a
pipeline's stages are built on this file.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# A layer, with its attributes, its parameters and its buffers.
_Layer = tuple[nn.Module, dict[str, Any], dict[str, Any], dict[str, Any]]


def without_activations(
    forward: Callable[[], Any], replay: Callable[[], Any], devices: Iterable[torch.device]
) -> Any:
    """Call `forward` without saving activations. When the backward pass needs them, it calls `replay`."""
    first = [forward]  # popped, so that the graph does not keep the forward's inputs alive

    def run(*_: Tensor) -> Any:
        return first.pop()() if first else replay()

    # torch replays the random numbers and autocast state of those devices that its arguments are on.
    return checkpoint(run, *(torch.empty(0, device=device) for device in devices), use_reentrant=False)


class ModuleState:
    """A module's attributes, parameters and buffers at one moment. Only the buffers are copied.

    By the time of the replay the forward has moved the buffers, and the module may have been put in
    `eval()` or, if it ran under `torch.func.functional_call`, have been given its own weights back.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = _read(module.modules())
        self._copies = {buffer: buffer.clone() for buffer in module.buffers()}

    def put_back(self) -> None:
        """Return the module to the saved state, permanently."""
        _write(self._layers, {})
        for buffer, copy in self._copies.items():
            buffer.data.copy_(copy)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the module in the saved state for the length of the block, with throw-away copies of its buffers."""
        present = _read(layer for layer, *_ in self._layers)
        try:
            _write(self._layers, {buffer: copy.clone() for buffer, copy in self._copies.items()})
            yield
        finally:
            _write(present, {})


def _read(layers: Iterable[nn.Module]) -> list[_Layer]:
    return [
        (layer, dict(vars(layer)), dict(layer._parameters.items()), dict(layer._buffers.items()))
        for layer in layers
    ]


def _write(layers: list[_Layer], substitutes: dict[Tensor, Tensor]) -> None:
    """Set each layer's attributes, parameters and buffers. A buffer in `substitutes` is replaced."""
    for layer, attributes, parameters, buffers in layers:
        object.__setattr__(layer, "__dict__", dict(attributes))  # a module's own setattr is slow
        for name, parameter in parameters.items():
            layer._parameters[name] = parameter
        for name, buffer in buffers.items():
            layer._buffers[name] = substitutes.get(buffer, buffer)
