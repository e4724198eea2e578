"""The versions of a stage's weights, and running its layers on one of them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Tensors that stand in for parameters. A parameter that is not in it stands for itself.
Version = dict[Tensor, Tensor]


def stand_in(parameter: Tensor, value: Tensor) -> Tensor:
    """Make `value` a leaf that takes gradients as `parameter` does, through its hooks."""
    if value.requires_grad_(parameter.requires_grad).requires_grad and parameter._backward_hooks:
        for hook in parameter._backward_hooks.values():
            value.register_hook(hook)
    return value


class Gap(NamedTuple):
    """The root mean square of a move of the weights. It stays on the device until `float` is called on it."""

    norms: Sequence[Tensor]
    elements: int

    def __float__(self) -> float:
        return math.hypot(*map(Tensor.item, self.norms)) / math.sqrt(self.elements)


class Weights:
    def __init__(self, layers: nn.Module, borrowed: Collection[str]) -> None:
        self.named = dict(layers.named_parameters())
        self.owned = {name: parameter for name, parameter in self.named.items() if name not in borrowed}
        self.trainable: list[Tensor] = [p for p in self.owned.values() if p.requires_grad]
        self._elements = sum(parameter.numel() for parameter in self.trainable)
        self._slots: list[tuple[Any, str, Tensor]] = [
            (module._parameters, name, parameter)
            for module in layers.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def snapshot(self, predicted: Mapping[Tensor, Tensor]) -> Version:
        """A copy that later updates leave alone, with predicted values where there are any."""
        return {p: stand_in(p, predicted[p] if p in predicted else p.data.clone()) for p in self.trainable}

    def aliases(self) -> Version:
        """The live weights, out of sight of autograd's version check: a backward will see their newest values."""
        return {parameter: stand_in(parameter, parameter.data) for parameter in self.trainable}

    @contextmanager
    def overwritten(self, version: Version) -> Iterator[None]:
        """Write `version` into the live weights for a while."""
        kept = {parameter: parameter.detach().clone() for parameter in version}
        try:
            for parameter, value in version.items():
                parameter.data.copy_(value.detach())
            yield
        finally:
            for parameter, value in kept.items():
                parameter.data.copy_(value)

    def run(self, version: Version, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` while the layers hold `version`.

        This is the swap that `torch.func.functional_call` makes, with the search for the slots done once.
        On a small stage that search takes longer than the forward pass.
        """
        if not version:
            return function(*arguments)
        try:
            for slots, name, parameter in self._slots:
                slots[name] = version.get(parameter, parameter)
            return function(*arguments)
        finally:
            for slots, name, parameter in self._slots:
                slots[name] = parameter

    def gap(self, version: Version) -> Gap:
        """How far the live weights are from `version`."""
        return Gap([torch.dist(live.data, old.data) for live, old in version.items()], self._elements)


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


class LayerState(NamedTuple):
    """What a user may change in a model between two runs, and a copy of the model must follow."""

    tensors: dict[str, Tensor]
    training: list[bool]

    @classmethod
    def of(cls, layers: nn.Module) -> "LayerState":
        return cls(read_tensors(layers), [module.training for module in layers.modules()])

    def apply(self, layers: nn.Module) -> None:
        write_tensors(layers, self.tensors)
        for module, training in zip(layers.modules(), self.training, strict=True):
            module.training = training
