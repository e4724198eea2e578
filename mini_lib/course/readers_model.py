"""Copy and call a model and a batch that the reader brings."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.pipeline.autosplit.tape import call_model
from mini_lib.tree import map_tensors, tensors_in
from mini_lib.wrapping import wrap_forward


def copy_to(device: torch.device, model: nn.Module, batch: Any) -> tuple[nn.Module, Any, Any]:
    """Copies of the model, the inputs and the target on `device`, so that the reader's own stay as they are."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got a {type(model).__name__}.")
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise ValueError("batch must be a pair (inputs, target), each a tensor or any nesting of tensors.")

    def moved(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    model = getattr(model, "_orig_mod", model)  # the views watch eager ops, which torch.compile would hide
    # deepcopy refuses an activation that a module has kept from its last forward pass.
    kept = [value for module in model.modules() for value in vars(module).values()]
    memo = {id(tensor): moved(tensor) for tensor in tensors_in(kept) if not tensor.is_leaf}
    return copy.deepcopy(model, memo).to(device), map_tensors(moved, batch[0]), map_tensors(moved, batch[1])


class WholeModel(nn.Module):
    """Wraps a model so that it takes its inputs as one value, and returns its loss if `loss_fn` is given."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor] | None = None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, inputs: Any, target: Any = None) -> Any:
        output = call_model(self.model, inputs)
        return output if self.loss_fn is None else self.loss_fn(output, target)


def call_and_record(model: nn.Module, inputs: Any) -> tuple[Any, dict[nn.Module, int]]:
    """Call `model`. Returns its output, and the modules that ran, numbered in the order of their first call."""
    order: dict[nn.Module, int] = {}

    def record(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        order.setdefault(module, len(order))
        return forward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(wrap_forward(module, record).remove)
        return call_model(model, inputs), order


def layers_by_module(model: nn.Module, inputs: Any) -> nn.Sequential:
    """Make layers that train as `model` would, if it could be cut between any two of its modules.

    There is a layer for each module with trainable weights, in the order in which a forward pass reaches them.
    The last layer runs the whole model, and the others only hold weights. A `Pipeline` gives a weight that two
    stages share the delay of the earlier one, so each is just as stale as it would be behind a real cut.
    """
    with torch.no_grad():
        _, called = call_and_record(model, inputs)
    position, positions = 0, {}
    # A module whose weights are read, but which is never called, follows the one before it.
    for module in model.modules():
        position = positions[module] = called.get(module, position)
    unclaimed, holders = {weight for weight in model.parameters() if weight.requires_grad}, []
    for module in sorted(positions, key=positions.__getitem__):
        weights = [weight for weight in module.parameters(recurse=False) if weight in unclaimed]
        unclaimed -= set(weights)
        if weights:
            holders.append(_Holder(weights))
    if not holders:
        raise ValueError("model has no trainable parameters, so nothing in it can be stale.")
    return nn.Sequential(*holders[:-1], WholeModel(model))


class _Holder(nn.Identity):
    """A layer that holds weights, and passes its input on."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
