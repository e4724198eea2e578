"""Add measured layers up into the parts of a stage, such as its weights or one micro-batch's graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mini_lib.planner.layers import Passes, Update

Setting = tuple[int, torch.dtype | None]  # micro-batches, and the dtype of autocast


class Weight(NamedTuple):
    """The bytes of one parameter and of its gradient, which are 0 if it is frozen."""

    size: int
    gradient: int
    # The indices of the layers that use it. A tied weight has several, and the first owns it.
    users: list[int]

    def used_by(self, start: int, end: int) -> bool:
        """Whether one of the layers start to end - 1 uses this weight."""
        return any(start <= user < end for user in self.users)


class Layer(NamedTuple):
    """All that was measured of one layer."""

    name: str
    weights: list[Weight]
    buffers: int
    update: Update
    passes: dict[Setting, Passes]


@dataclass
class Parts:
    """A value for each part of a stage: its size, or how many of it the stage holds, or a tensor of such numbers.

    Sizes are in bytes, except for the three times. A "borrowed" weight is tied to one of an earlier stage.
    """

    weights: Any = 0  # with the buffers
    borrowed_weights: Any = 0
    gradients: Any = 0
    borrowed_gradients: Any = 0
    largest_gradient: Any = 0
    stash: Any = 0  # a copy of the weights that train
    borrowed_stash: Any = 0
    frozen_stash: Any = 0  # a copy of the borrowed weights that do not train
    lent_stash: Any = 0  # a copy of the weights that train, and that a later stage borrows
    buffers: Any = 0  # the copy that recomputation keeps
    optimizer_state: Any = 0
    remedy_scratch: Any = 0
    penalties: Any = 0
    step: Any = 0  # the optimizer's scratch space at its peak
    scratch_kept: Any = 0  # how much of that is held for all layers at once
    # What one micro-batch leaves between actions.
    input: Any = 0
    input_gradient: Any = 0
    output: Any = 0
    graph: Any = 0
    forks: Any = 0  # the gradients that the first half of a split backward keeps for the second
    # The peaks of one micro-batch's passes.
    forward: Any = 0
    bare_forward: Any = 0  # saves nothing, because it will be recomputed
    backward: Any = 0
    accumulating_backward: Any = 0  # adds each gradient to an older one at once
    split_backward: Any = 0  # the first half
    weight_pass: Any = 0  # the second half
    forward_seconds: Any = 0
    backward_seconds: Any = 0
    step_seconds: Any = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())


def grow_stage(layers: list[Layer], start: int, setting: Setting) -> Iterator[list[float]]:
    """Yield the sizes of the `Parts` of the stage that begins at layer `start`: with one layer, then two, and so on."""
    first = layers[start].passes[setting]
    parts = Parts(input=first.input, input_gradient=first.input_gradient)
    saved = growth = 0
    fresh = accumulating = 0  # the peaks of the earlier layers' backward passes, of either sort
    for index, layer in enumerate(layers[start:], start):
        _add_weights(parts, layer, start, index)
        passes, is_later = layer.passes[setting], index > start
        split = passes.split
        saved_earlier = saved - is_later * passes.saved_twice
        saved = saved_earlier + passes.saved
        parts.graph, parts.output = saved + passes.unsaved_output, passes.output
        parts.forward_seconds += passes.forward_seconds
        parts.backward_seconds += passes.backward_seconds
        # The stage's copy of its input lives until its forward ends.
        parts.forward = max(
            parts.forward, saved_earlier + is_later * first.unsaved_input + passes.forward_peak
        )
        parts.bare_forward = max(parts.bare_forward, is_later * first.input + passes.bare_forward_peak)

        # This layer's gradients exist while the earlier layers compute theirs. If one of those shares a weight
        # with it, its gradient waits for the other, and their sum is a third.
        shared = sum(weight.gradient for weight in layer.weights if weight.used_by(start, index))
        fresh += sum(weight.gradient for weight in layer.weights) + shared
        accumulating += 2 * shared
        if not (is_later and passes.transparent):
            parts.backward = max(fresh + passes.output, saved_earlier + passes.as_last.peak)
            parts.accumulating_backward = max(
                accumulating + passes.output, saved_earlier + passes.as_last.accumulating_peak
            )
        parts.forks += split.forks
        parts.split_backward = max(parts.split_backward + split.forks, split.input_peak)
        # The deferred weight gradients are computed from the first layer on.
        parts.weight_pass = max(parts.weight_pass, growth + split.weight_peak)
        yield list(parts)

        # In the longer stages this is an inner layer: its output is freed early, and its output's gradient is
        # made inside the stage rather than received.
        fresh = max(fresh, saved_earlier + passes.as_inner.peak)
        accumulating = max(accumulating, saved_earlier + passes.as_inner.accumulating_peak)
        parts.forks += split.output_fork
        parts.split_backward = max(parts.split_backward + split.output_fork, split.input_peak + passes.output)
        growth += split.weight_growth - split.output_fork


def _add_weights(parts: Parts, layer: Layer, start: int, index: int) -> None:
    """Add the weights and the optimizer of layer `index` to the parts of the stage that begins at layer `start`."""
    for weight in layer.weights:
        trained = weight.size if weight.gradient else 0
        if weight.users[0] == index:
            parts.weights += weight.size
            parts.gradients += weight.gradient
            parts.stash += trained
            parts.lent_stash += trained  # until its last user joins the stage
        elif not weight.used_by(start, index):
            parts.borrowed_weights += weight.size
            parts.borrowed_gradients += weight.gradient
            parts.borrowed_stash += trained
            parts.frozen_stash += weight.size - trained
        if start <= weight.users[0] and weight.users[-1] == index:  # no other stage uses it after all
            parts.lent_stash -= trained
        parts.largest_gradient = max(parts.largest_gradient, weight.gradient)
    update = layer.update
    parts.weights += layer.buffers
    parts.buffers += layer.buffers
    parts.optimizer_state += update.state
    parts.remedy_scratch += update.remedy_scratch
    parts.penalties += update.penalties
    # The step peaks in one layer's update, on top of the scratch space that is kept for all the others.
    parts.step = max(parts.step + update.scratch_kept, parts.scratch_kept + update.scratch)
    parts.scratch_kept += update.scratch_kept
    parts.step_seconds += update.seconds
