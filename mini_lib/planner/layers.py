"""Measure one layer: its passes, and its optimizer's step. Sizes are in bytes, and times in seconds."""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from mini_lib.devices import now
from mini_lib.memory import MemoryMeter
from mini_lib.optim.remedy import Remedy
from mini_lib.pipeline.engine.master_weights import MasterWeights
from mini_lib.pipeline.engine.split_backward import split_backward
from mini_lib.pipeline.optimizers import MakeOptimizer, make_optimizer
from mini_lib.pipeline.partition import time_passes
from mini_lib.tree import map_tensors, tensors_in

MOST_TIMINGS, ENOUGH_SECONDS = 5, 0.02


class Split(NamedTuple):
    """The memory of a backward pass that is split in two. Each half is measured from what was held when it began."""

    input_peak: int  # of the first half, which computes the input's gradient
    forks: int  # the gradients that the first half keeps for the second
    output_fork: int  # the output's gradient, if the first half keeps that too
    weight_peak: int  # of the second half, which computes the weights' gradients
    weight_growth: int  # the weights' gradients, less what the second half frees


class Backward(NamedTuple):
    """The memory of a whole backward pass."""

    peak: int  # with the new gradients
    accumulating_peak: int  # the same, when each is added to an older one at once


class Passes(NamedTuple):
    """The time and memory of one micro-batch's forward and backward. The peaks leave the weights out."""

    forward_seconds: float
    backward_seconds: float
    input: int
    input_gradient: int
    output: int
    saved: int  # by autograd, for the backward pass
    saved_twice: int  # the part of that which an earlier layer saves too
    unsaved_input: int  # the part of the input that it neither saves nor hands on
    unsaved_output: int  # the part of the output that no layer so far has saved
    transparent: bool  # whether it only passes its input on, so that its backward allocates nothing
    forward_peak: int
    bare_forward_peak: int  # of a forward that saves nothing, because it will be recomputed
    as_last: Backward  # when the layer is the last of its stage
    as_inner: Backward  # when it is not
    split: Split


class Update(NamedTuple):
    """What the optimizer needs for the weights that this layer is the first to use."""

    seconds: float = 0
    state: int = 0
    scratch: int = 0  # during a step
    scratch_kept: float = 0  # the part of the scratch that is held for all layers at once
    remedy_scratch: int = 0  # while a remedy handles a stale gradient
    penalties: int = 0  # what the remedy then keeps until the step


class Flow(NamedTuple):
    """The input of a layer, and the addresses of the storages that earlier layers have saved for the backward."""

    value: Any
    saved: Container[int] = ()


def measure_passes(
    layer: nn.Module, forward: Callable[[Any], Any], flow: Flow, device: torch.device
) -> tuple[Passes, Flow]:
    """Measure `forward`, which calls `layer`, and its backward. Returns the result and the next layer's input.

    The layer is left with gradients, which `measure_update` needs.
    """
    saved: dict[int, int] = {}

    def record_saved(tensor: Tensor) -> Tensor:
        saved.update(_storages(tensor))
        return tensor.detach()

    def new_meter() -> MemoryMeter:
        layer.zero_grad()
        return MemoryMeter(lambda: {"gradients": _gradients(layer)}, device)

    with new_meter() as meter, saved_tensors_hooks(record_saved, lambda tensor: tensor):
        inputs = map_tensors(_copy, flow.value)
        output = forward(inputs)
    originals, given, outputs = tensors_in(flow.value), _storages(inputs), _storages(output)
    pairs = zip(originals, tensors_in(inputs), strict=True)
    saved_earlier = _storages(
        [copy for original, copy in pairs if _storage(original).data_ptr() in flow.saved]
    )
    del inputs, pairs
    for address in _storages([*layer.parameters(), *layer.buffers()]):
        saved.pop(address, None)
    forward_peak = meter.log().peak
    as_last = _measure_backward(layer, meter, output)

    # In an inner layer only autograd holds the output and its gradient, and it frees each as soon as it can.
    # The product stands for the next layer. The gradient of a bare sum would take no room.
    with new_meter() as meter:
        sums = [(root * 2).sum() for root in _needing_gradients(forward(map_tensors(_copy, flow.value)))]
    as_inner = _measure_backward(layer, meter, sums)

    with new_meter() as bare, saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        forward(map_tensors(_copy, flow.value))
    split = _measure_split(forward, flow.value, device)
    passes = Passes(
        *time_passes(forward, flow.value, [device], MOST_TIMINGS, ENOUGH_SECONDS),
        input=_bytes(originals),
        input_gradient=_bytes(_needing_gradients(originals)),
        output=sum(outputs.values()),
        saved=sum(saved.values()),
        saved_twice=sum(saved[address] for address in saved.keys() & saved_earlier),
        unsaved_input=sum(given[address] for address in given.keys() - saved - outputs.keys()),
        unsaved_output=sum(outputs[address] for address in outputs.keys() - saved - saved_earlier.keys()),
        transparent=not saved and _storages(_needing_gradients(output)).keys() <= given.keys(),
        forward_peak=forward_peak,
        bare_forward_peak=bare.log().peak,
        as_last=as_last,
        as_inner=as_inner,
        split=split,
    )
    return passes, Flow(map_tensors(_leaf, output), saved | saved_earlier)


def _measure_backward(layer: nn.Module, meter: MemoryMeter, output: Any) -> Backward:
    """Measure the backward pass from `output`, with the meter that has seen its forward."""
    roots, start = _needing_gradients(output), len(meter.log().times)
    output_gradients = list(map(torch.ones_like, roots))
    with meter:
        torch.autograd.backward(roots, output_gradients)
    log = meter.log()
    peak = max(log.total[start:])
    largest = max(_storages(_gradients(layer)).values(), default=0)
    return Backward(peak, min(peak, max(log.by_kind["activations"][start:]) + largest))


def _measure_split(forward: Callable[[Any], Any], value: Any, device: torch.device) -> Split:
    """Measure the two halves of a split backward pass."""
    leaves = map_tensors(_leaf, value)
    with MemoryMeter(dict, device) as meter:
        output = forward(map_tensors(Tensor.clone, leaves))
    first, roots = len(meter.log().times) - 1, _needing_gradients(output)
    output_gradients = list(map(torch.ones_like, roots))
    watched = weakref.WeakSet(map(_storage, output_gradients))
    with meter:
        deferred = split_backward(roots, output_gradients, _needing_gradients(leaves))
        for leaf in tensors_in(leaves):
            leaf.grad = None
    second = len(meter.log().times) - 1
    del output_gradients
    output_fork = sum(storage.nbytes() for storage in watched)
    with meter:
        deferred()
    held = meter.log().total
    return Split(
        input_peak=max(held[first : second + 1]) - held[first],
        forks=held[second] - held[first],
        output_fork=output_fork,
        weight_peak=max(held[second:]) - held[second],
        weight_growth=held[-1] - held[second],
    )


def measure_update(
    weights: Sequence[Tensor], make: MakeOptimizer, device: torch.device, master_weights: bool
) -> Update:
    """Measure an optimizer's step on `weights`, which must have gradients."""
    if not weights:
        return Update()
    masters = MasterWeights(weights if master_weights else [])
    with masters.in_place():
        # Some optimizers take scratch space for one weight at a time, and others for all at once. Stepping two
        # and then four small weights tells which.
        template = max(weights, key=Tensor.dim)
        few, many = (_step([_miniature(template) for _ in range(count)], make, device) for count in (2, 4))
        per_byte = (many.scratch - few.scratch) / (2 * _miniature(template).nbytes)
        update = _step(weights, make, device)
        return update._replace(
            state=update.state + _bytes(masters.weights),
            scratch_kept=min(update.scratch, per_byte * _bytes(weights)),
        )


def _step(weights: Sequence[Tensor], make: MakeOptimizer, device: torch.device) -> Update:
    """Make an optimizer for `weights`, and measure its state, its scratch space and its time."""
    optimizer = make_optimizer(make, list(weights), list(weights))
    assert optimizer is not None
    optimizer.step()  # the first step makes the state
    remedy_scratch = MemoryMeter(dict, device)
    if isinstance(optimizer, Remedy):
        gradients, copies = [weight.grad for weight in weights], [w.detach().clone() for w in weights]
        optimizer.zero_grad()
        with remedy_scratch, optimizer.stale(copies):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
    penalties = sum(_storages(getattr(optimizer, "penalties", None)).values())
    with MemoryMeter(dict, device) as meter:
        optimizer.step()
    start = now(device)
    optimizer.step()
    seconds = now(device) - start
    state = sum(_storages(optimizer.state_dict()).values())
    return Update(seconds, state, meter.log().peak, 0, remedy_scratch.log().peak, penalties)


def _miniature(weight: Tensor) -> Tensor:
    """A small parameter with a gradient, of the same dtype, layout and number of dimensions as `weight`."""
    small = nn.Parameter(weight.new_ones([min(size, 16) for size in weight.shape]))
    sparse = weight.grad is not None and weight.grad.is_sparse
    small.grad = torch.ones_like(small).to_sparse(1) if sparse else torch.ones_like(small)
    return small


def _needing_gradients(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad]


def _gradients(layer: nn.Module) -> list[Tensor | None]:
    return [weight.grad for weight in layer.parameters()]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _copy(tensor: Tensor) -> Tensor:
    """A copy with a graph of its own, which a layer may change in place."""
    return _leaf(tensor).clone()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _storages(value: Any) -> dict[int, int]:
    """The size of each storage in a nested value, by its address, so that views count once."""
    return {storage.data_ptr(): storage.nbytes() for storage in map(_storage, tensors_in(value))}
