"""Read and write all the state of some layers, including the buffers that a `state_dict` leaves out."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

TORCHS_OWN = set(vars(nn.Module()))  # the attributes that every module has
EXTRA_STATE = "_extra_state"  # a state_dict's name for what a layer's `get_extra_state` returns


def read_state(layers: nn.Module, parameters: bool = True) -> dict[str, Any]:
    """The parameters, the buffers and any extra state, by name. The tensors are not copied."""
    state: dict[str, Any] = dict(layers.named_parameters() if parameters else ())
    state.update(layers.named_buffers())
    for path, layer in layers.named_modules():
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            state[f"{path}.{EXTRA_STATE}"] = copy.deepcopy(layer.get_extra_state())
    return state


def plain_attributes(layer: nn.Module) -> dict[str, Any]:
    """The layer's attributes, apart from its parameters, buffers, children and what every module has."""
    return {name: value for name, value in vars(layer).items() if name not in TORCHS_OWN}


def detached_attributes(parts: Iterable[nn.Module]) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, which refuses a tensor with a graph, such as a pruned layer's weight."""
    values = [value for part in parts for layer in part.modules() for value in vars(layer).values()]
    return {id(value): value.detach() for value in values if isinstance(value, Tensor) and value.grad_fn}


def write_state(layers: nn.Module, state: Mapping[str, Any]) -> None:
    """Copy into the layers all or some of what `read_state` has returned."""
    for name, value in state.items():
        path, _, attribute = name.rpartition(".")
        layer = layers.get_submodule(path)
        present = getattr(layer, attribute, None)
        if attribute == EXTRA_STATE:
            layer.set_extra_state(copy.deepcopy(value))
        elif present is None or present.shape != value.shape:
            # A buffer that serves as a cache may have been created since, or may have grown.
            buffer = value.detach().to(value.device if present is None else present.device, copy=True)
            layer.register_buffer(attribute, buffer, attribute not in layer._non_persistent_buffers_set)
        elif present is not value:
            # A micro-batch in flight may have saved this tensor, so autograd must not see the write.
            present.data.copy_(value.detach())
