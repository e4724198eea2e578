"""The versions of a stage's weights, and how its layers run on one of them (chapter 6).

The optimizer knows only the live parameters. An older or a predicted version is a set of copies, which take
the parameters' places in the layers for the length of a pass:

    with weights.using(copies):
        output = layers(inputs)          # autograd will leave its gradients on the copies
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ByParameter = dict[Tensor, Tensor]  # a copy or a gradient for each of some parameters


class Gap(NamedTuple):
    """The root mean square of a move of the weights. It stays on the device until `float` is called on it."""

    norms: Sequence[Tensor]
    elements: int

    def __float__(self) -> float:
        return math.hypot(*map(Tensor.item, self.norms)) / math.sqrt(self.elements)


class Weights:
    def __init__(self, layers: nn.Module, borrowed_names: Collection[str]) -> None:
        self.named = dict(layers.named_parameters())
        self.owned = {name: p for name, p in self.named.items() if name not in borrowed_names}
        self.trainable: list[Tensor] = [p for p in self.owned.values() if p.requires_grad]
        self.borrowed: ByParameter = {}  # tied weights, as the stages that own them last sent them
        self._elements = sum(parameter.numel() for parameter in self.trainable)
        self._slots: list[tuple[Any, str, Tensor]] = [
            (module._parameters, name, parameter)
            for module in layers.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def copy(self, predicted: Mapping[Tensor, Tensor]) -> ByParameter:
        """A version that later updates leave alone, with predicted values where there are any."""
        return {p: stand_in(p, predicted[p] if p in predicted else p.data.clone()) for p in self.trainable}

    def aliases(self) -> ByParameter:
        """The live weights, hidden from autograd's version check: a backward will see their newest values."""
        return {parameter: stand_in(parameter, parameter.data) for parameter in self.trainable}

    @contextmanager
    def using(self, copies: ByParameter) -> Iterator[None]:
        """The swap that `torch.func.functional_call` makes, for a backward pass as well as a forward."""
        slots = self._slots if copies else []
        try:
            for held, name, parameter in slots:
                held[name] = copies.get(parameter, parameter)
            yield
        finally:
            for held, name, parameter in slots:
                held[name] = parameter

    @contextmanager
    def overwritten(self, values: ByParameter) -> Iterator[None]:
        """Write `values` into the live weights' own memory for a while, so that their aliases see them."""
        kept = {parameter: parameter.detach().clone() for parameter in values}
        try:
            for parameter, value in values.items():
                parameter.data.copy_(value.detach())
            yield
        finally:
            for parameter, value in kept.items():
                parameter.data.copy_(value)

    def gap(self, copies: ByParameter) -> Gap:
        """How far the live weights are from `copies`."""
        return Gap([torch.dist(live.data, old.data) for live, old in copies.items()], self._elements)


def stand_in(parameter: Tensor, value: Tensor) -> Tensor:
    """Make `value` a leaf that takes gradients as `parameter` does, through its hooks."""
    if value.requires_grad_(parameter.requires_grad).requires_grad and parameter._backward_hooks:
        for hook in parameter._backward_hooks.values():
            value.register_hook(hook)
    return value


def read_tensors(layers: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer by name, those that a `state_dict` leaves out included."""
    return {**dict(layers.named_parameters()), **dict(layers.named_buffers())}


@torch.no_grad()
def write_tensors(layers: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        path, _, attribute = name.rpartition(".")
        module = layers.get_submodule(path)
        held = getattr(module, attribute)
        if held is None or held.shape != value.shape:  # a buffer that is a cache may be born, or grow
            setattr(module, attribute, value.to(value.device if held is None else held.device, copy=True))
        elif held is not value:
            held.copy_(value)
