"""Compare a loss on two samples apart with the same loss on both together.

Even one call of one of torch's losses does not add up if indexing pairs one sample with another, as a loss on
preference pairs does. That depends on the shapes and not on the values, so random outputs will show it.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from mini_lib.devices import ForkedRng
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.audit import graph_of
from mini_lib.pipeline.batches.cutting import joined, resized
from mini_lib.pipeline.batches.microbatch import Microbatch
from mini_lib.pipeline.layer_state import plain_attributes
from mini_lib.pipeline.loss.objective import LossFn, target_on
from mini_lib.pipeline.loss.paths import NOT_ADDITIVE, LossPath, NeedsPathError, unsplit_because
from mini_lib.pipeline.loss.reduction import LossCall, watch
from mini_lib.tree import map_tensors, tensors_in


def try_loss(
    loss_fn: LossFn, layers: nn.Module, output: Any, own: Microbatch, other: Microbatch, device: torch.device
) -> bool:
    """Raise `NeedsPathError` unless the loss adds up. Returns False if there were no labels to try it on.

    `output` belongs to `own`, and gives the shapes. One sample of each micro-batch is tried, and then all of them.
    """

    def call_on(output: Any, target: Any) -> LossCall | None:
        return watch(loss_fn, output, map_tensors(Tensor.clone, target_on(device, target)), on_trial=True)[1]

    # If the whole batch raises the same error, the user will see it then.
    with _unobserved(loss_fn, device), torch.no_grad(), suppress(Exception):
        for samples in ([1, 1], [own.samples, other.samples]):
            outputs = [map_tensors(_random_like, resized(output, own.samples, wanted)) for wanted in samples]
            targets = [
                resized(own.target, own.samples, samples[0]),
                resized(other.target, other.samples, samples[1]),
            ]
            parts = list(map(call_on, outputs, targets))
            outputs = joined(outputs, samples)
            whole = call_on(outputs, joined(targets, samples))
            if whole is None or whole.follows_statistics or not adds_up(parts, whole):
                break
            if whole.total != 0:
                return True
        else:
            return False
    raise next_path(loss_fn, layers, output, own, device)


def next_path(
    loss_fn: LossFn, layers: nn.Module, output: Any, own: Microbatch, device: torch.device
) -> NeedsPathError:
    """The error that moves a loss that does not add up to a later path.

    The loss is run once more, because only here does it see what the forward pass has left in the layers' attributes.
    """
    loss = None
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), output)
    with _unobserved(loss_fn, device), _AttributeReads(layers) as reads, suppress(Exception):
        arguments = map_tensors(Tensor.clone, (leaves, target_on(device, own.target)))
        loss, _ = watch(loss_fn, *arguments, on_trial=True)
    check_self_contained(loss, tensors_in(leaves))
    if reads.found:
        return unsplit_because("loss_fn reads a tensor in an attribute of the model")
    return NeedsPathError(LossPath.PROBING, NOT_ADDITIVE)


class _AttributeReads(TorchFunctionMode):
    """Notices an op on a tensor in a plain attribute of the layers, which may belong to this micro-batch alone."""

    found = False

    def __init__(self, layers: nn.Module) -> None:
        self.attributes: set[Tensor] = set()
        for layer in layers.modules():
            for value in plain_attributes(layer).values():
                with suppress(RecursionError):  # a structure may contain itself, as a tree with parents does
                    self.attributes.update(tensors_in(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= not self.attributes.isdisjoint(tensors_in((args, kwargs)))
        return func(*args, **kwargs or {})


def adds_up(parts: Sequence[Any], whole: LossCall | None) -> bool:
    """Whether the parts' totals and counts add up to the whole's."""
    if whole is None or not all(parts):
        return False
    is_close = partial(math.isclose, rel_tol=1e-4)
    total, count = (
        sum(float(part.total) for part in parts),
        sum(float(part.token_count or 0) for part in parts),
    )
    return is_close(total, float(whole.total)) and is_close(count, float(whole.token_count or 0))


def check_self_contained(loss: Any, outputs: Sequence[Tensor]) -> None:
    """A loss can be computed apart from the stages only if all its gradient goes to the model's `outputs`."""
    leaves = {node.variable for node in graph_of(tensors_in(loss)) if hasattr(node, "variable")}
    if leaves - set(outputs):
        raise unsplit_because("loss_fn uses a weight, or a tensor that is not in the model's output")


def _random_like(tensor: Tensor) -> Tensor:
    """Numbers between 0 and 1 suit every loss."""
    return torch.rand_like(tensor) if tensor.is_floating_point() else tensor


@contextmanager
def _unobserved(loss_fn: LossFn, device: torch.device) -> Iterator[None]:
    """Leave no warning, and no trace in the random numbers, the meter, a recomputation or the loss's state."""
    with (
        _disable_current_modes(),
        warnings.catch_warnings(action="ignore"),  # such as those about broadcasting a single sample
        ForkedRng([device]),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ModuleState(loss_fn).restored() if isinstance(loss_fn, nn.Module) else nullcontext(),
    ):
        yield
