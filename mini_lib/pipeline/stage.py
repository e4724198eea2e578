"""A run of layers that does forward and backward passes, with one record for each micro-batch in flight.

A stage knows no rank and no schedule. It is told a micro-batch's delay, and chooses its weights from that:

    stash   recompute   the backward pass uses
    yes     either      the weights that the forward used, predicted ones included
    no      yes         the newest weights, with activations recomputed from the old input
    no      no          the newest weights with the old activations
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mini_lib.comm.transfer import to_device
from mini_lib.lean import NO_CONTEXT, lean_backward
from mini_lib.optim.remedy import add_gradient
from mini_lib.pipeline.plan import Plan
from mini_lib.pipeline.randomness import reseed
from mini_lib.pipeline.split_backward import split_backward
from mini_lib.pipeline.updater import Updater
from mini_lib.pipeline.weights import Gap, Version, Weights
from mini_lib.tree import Skeleton, flatten, map_tensors, tensors_in, unflatten


class Activations(NamedTuple):
    """A value as it crosses a cut: without its graph, but remembering which tensors had one."""

    tensors: list[Tensor]
    skeleton: Skeleton | None
    need_gradient: list[bool]

    @classmethod
    def of_data(cls, value: Any) -> "Activations":
        tensors, skeleton = flatten(value)
        return cls([tensor.detach() for tensor in tensors], skeleton, [False] * len(tensors))


class Objective(NamedTuple):
    """What the last stage holds its output against."""

    function: Callable[[Any, Any], Any]
    target: Any
    argument: str = "loss_fn"

    def score(self, output: Any, device: torch.device) -> Tensor:
        score = self.function(output, map_tensors(lambda tensor: to_device(tensor, device), self.target))
        score = torch.tensor(float(score), dtype=torch.float64) if isinstance(score, Real) else score
        if not isinstance(score, Tensor) or score.numel() != 1:
            got = f"shape {tuple(score.shape)}" if isinstance(score, Tensor) else f"a {type(score).__name__}"
            raise ValueError(f"{self.argument} must return a scalar, such as the mean; it returned {got}.")
        if torch.is_grad_enabled() and not score.requires_grad:
            raise ValueError("loss_fn returned a loss with no gradient. Leave out any .item() or .detach().")
        return score


@dataclass(slots=True)
class Flight:
    """All that a micro-batch's backward pass needs from its forward pass."""

    seed: int
    share: float
    delay: int
    objective: Objective | None = None
    inputs: list[Tensor] = field(default_factory=list)  # the leaves of the graph
    skeleton: Skeleton | None = None  # how the inputs are nested
    seen: Version = field(default_factory=dict)  # a copy of the forward's weights, if anything needs one
    graph_weights: Version = field(default_factory=dict)  # the weights that the backward runs on
    outputs: list[Tensor] | None = None  # those that need a gradient; None while they await a replay
    buffers: Any = None  # as they were before the forward, for a replay
    deferred: Callable[[], None] | None = None


class Stage:
    def __init__(
        self, layers: nn.Module, device: torch.device, plan: Plan, borrowed: Collection[str] = ()
    ) -> None:
        self.layers = layers
        self.device = device
        self.plan = plan
        self.weights = Weights(layers, borrowed)
        self.updater = Updater(self.weights.trainable, device, plan)
        self.borrowed: Version = {}  # tied weights, as their owners last sent them
        self.flights: dict[int, Flight] = {}
        self._snapshots: dict[int, Version] = {}  # of the current version; flights keep older ones alive

    def forward(self, microbatch: int, flight: Flight, inputs: Activations, replay: bool) -> Activations:
        """Run the layers. With `replay`, keep only the inputs, and run them again in the backward pass."""
        self.flights[microbatch] = flight
        self._take_in(flight, inputs)
        flight.seen = self.weights_for(flight.delay)
        flight.graph_weights = (flight.seen if self.plan.stash else {}) | self.borrowed
        if replay:
            flight.buffers = {name: buffer.clone() for name, buffer in self.layers.named_buffers()}
            # Unlike no_grad, this still shows which outputs need a gradient, and runs the same kernels.
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
                output = self.weights.run(flight.seen | self.borrowed, self._compute, flight)
        elif flight.delay and not self.plan.stash:
            flight.graph_weights = self.weights.aliases() | self.borrowed
            with self.weights.overwritten(flight.seen if self.plan.predict else {}):
                output = self.weights.run(flight.graph_weights, self._compute, flight)
        else:
            output = self.weights.run(flight.graph_weights, self._compute, flight)

        tensors, skeleton = flatten(output)
        if not tensors and flight.objective is None and self.weights.trainable:
            raise TypeError(
                f"A stage returned a {type(output).__name__} in which no tensor can be found, so no "
                "gradient could come back. Pass tensors across a cut, in tuples, dicts or dataclasses."
            )
        need_gradient = [tensor.requires_grad for tensor in tensors]
        flight.outputs = None if replay else list(compress(tensors, need_gradient))
        return Activations(list(map(Tensor.detach, tensors)), skeleton, need_gradient)

    def backward(
        self, microbatch: int, gradients: list[Tensor | None] | None, lent: Version, defer: bool = False
    ) -> list[Tensor | None]:
        """Add this micro-batch's weight gradients, and return those of the inputs that need one.

        `gradients` has an entry for each output that needs one, and is None on the last stage. `lent` has
        what borrowers found for this stage's tied weights. `defer` leaves the weights to `finish`.
        """
        flight = self.flights[microbatch]
        if flight.outputs is None:
            flight.outputs = [tensor for tensor in tensors_in(self._replay(flight)) if tensor.requires_grad]
        if gradients is None:
            scale = self.updater.loss_scale()  # a product may overflow float16, but a fill refuses to
            gradients = [torch.full_like(loss, flight.share) * scale for loss in flight.outputs]
        outputs, seeds = [], []
        for output, gradient in zip(flight.outputs, gradients, strict=True):
            if gradient is not None:
                outputs.append(output)
                seeds.append(to_device(gradient, self.device))
        leaves = [leaf for leaf in flight.inputs if leaf.requires_grad]

        # The weights are swapped in again because a checkpointed layer runs its forward in here.
        if defer:
            flight.deferred = self.weights.run(flight.graph_weights, split_backward, outputs, seeds, leaves)
        else:
            with self.updater.arriving(flight.seen, flight.delay, flight.share):
                self.weights.run(flight.graph_weights, lean_backward, outputs, seeds)
                self._collect_gradients(flight.graph_weights, lent)
            del self.flights[microbatch]
        return [leaf.grad for leaf in leaves]

    def finish(self, microbatch: int) -> None:
        """Compute the weight gradients that `backward` deferred."""
        flight = self.flights.pop(microbatch)
        assert flight.deferred is not None
        self.weights.run(flight.graph_weights, flight.deferred)

    def step(self, own_norm: Tensor | None, agreed_norm: Tensor | None) -> bool:
        self._snapshots.clear()
        return self.updater.step(own_norm, agreed_norm)

    def evaluate(self, flight: Flight, inputs: Activations) -> Activations:
        """A forward pass in evaluation mode that leaves nothing behind."""
        modes = {module: module.training for module in self.layers.modules()}
        self._take_in(flight, inputs)
        try:
            self.layers.eval()
            with torch.no_grad():
                return Activations.of_data(self.weights.run(self.borrowed, self._compute, flight))
        finally:
            for module, mode in modes.items():
                module.training = mode

    def weights_for(self, delay: int) -> Version:
        """The weights of a forward with this delay: a copy, or {} where the live ones will do."""
        if not delay or not (self.plan.stash or self.plan.predict or self.updater.needs_forward_weights):
            return {}
        ahead = delay if self.plan.predict else 0
        if ahead not in self._snapshots:
            self._snapshots[ahead] = self.weights.snapshot(self.updater.predict(ahead))
        return self._snapshots[ahead]

    def gap(self, microbatch: int) -> Gap | float | None:
        flight = self.flights[microbatch]
        if not flight.delay or not self.weights.trainable:
            return 0.0
        return self.weights.gap(flight.seen) if flight.seen else None

    def holdings(self) -> dict[str, list[Any]]:
        """What this stage holds between actions, for the memory meter."""
        flights = self.flights.values()
        return {
            "parameters": [*self.weights.owned.values(), *self.layers.buffers(), *self.borrowed.values()],
            "gradients": [weight.grad for weight in [*self.weights.trainable, *self.borrowed.values()]],
            "optimizer state": tensors_in(self.updater.state_dict()),
            "stashed weights": [weight for flight in flights for weight in flight.seen.values()],
            "activations": [tensor for flight in flights for tensor in flight.inputs],
        }

    def tensors(self) -> dict[str, Tensor]:
        """The parameters that this stage owns, and its buffers."""
        return {**self.weights.owned, **dict(self.layers.named_buffers())}

    def reset(self) -> None:
        """Forget all that is in flight."""
        self.flights.clear()
        self._snapshots.clear()
        self.borrowed = {}
        self.updater.zero_grad()

    def _take_in(self, flight: Flight, inputs: Activations) -> None:
        flight.skeleton = inputs.skeleton
        for tensor, needs_gradient in zip(inputs.tensors, inputs.need_gradient, strict=True):
            # Between processes a strided slice arrives dense. It must here too, for the same rounding.
            dense = tensor if tensor.is_sparse or tensor.is_contiguous() else tensor.clone()
            flight.inputs.append(to_device(dense, self.device).requires_grad_(needs_gradient))

    def _compute(self, flight: Flight, layers: Callable[[Any], Any] | None = None) -> Any:
        reseed(self.device, flight.seed)
        # A first layer that works in place must not write to a leaf, nor to what a replay will need.
        inputs = unflatten(list(map(Tensor.clone, flight.inputs)), flight.skeleton)
        with self._autocast():
            output = (layers or self.layers.forward)(inputs)
            if flight.objective is None:
                return output
            if not flight.share:  # the mean over no targets is NaN, and would spoil the batch's loss
                return None
            return flight.objective.score(output, self.device)

    def _replay(self, flight: Flight) -> Any:
        """The copied buffers take this second forward's updates, so running statistics move only once."""

        def on_copies(inputs: Any) -> Any:
            return torch.func.functional_call(self.layers, flight.buffers, (inputs,), tie_weights=False)

        return self.weights.run(flight.graph_weights, self._compute, flight, on_copies)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.plan.autocast) if self.plan.autocast else NO_CONTEXT

    def _collect_gradients(self, version: Version, lent: Version) -> None:
        """Updates land on the live weights, whichever version found the gradient."""
        for parameter, stand_in in version.items():
            if parameter not in self.borrowed:
                add_gradient(parameter, stand_in.grad)
                stand_in.grad = None
        for parameter, gradient in lent.items():
            add_gradient(parameter, gradient)
