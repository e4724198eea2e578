"""`Pipeline.check`: one batch through the pipeline, and through the plain model, for the same gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from mini_lib.devices import ForkedRng
from mini_lib.interrupts import uninterrupted
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.autosplit.attribute_writes import restoring_attributes
from mini_lib.pipeline.autosplit.tape import call_model
from mini_lib.pipeline.batches.cutting import joined, unmarked
from mini_lib.pipeline.batches.microbatch import Microbatch
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.layer_state import read_state, write_state
from mini_lib.pipeline.layout import Layout
from mini_lib.pipeline.loss.objective import own_loss
from mini_lib.tree import map_tensors, tensors_in

TOLERANCES = {8: 1e-7, 4: 2e-3, 2: 1e-1}  # on a gradient's relative error, by the bytes of the coarsest dtype
Outcome = tuple[float, dict[str, Tensor]]  # a loss, and the gradients by name


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true if the pipeline agrees with the plain model. Print it for the rest."""

    agrees: bool
    parameter: str | None  # the first whose gradient differs
    message: str

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        return self.message


def check(
    layout: Layout, config: Config, batch: Any, parts: list[Microbatch], run: Callable[[], Outcome]
) -> Verdict:
    """Compare the plain model on `batch` with `run`, which takes its micro-batches, `parts`, through the pipeline.

    Random layers cannot agree, so they are switched off: first the known ones, and if that is not enough, all.
    """
    model, plain = layout.model, _Plain(layout, config)
    for allow in (_allow_for_known_layers, _allow_for_all):
        with _untouched(model):
            allowance = allow(model)
            with _untouched(model) as rng:
                expected = plain.outcome(batch)
                if rng.has_moved():
                    continue
            with _untouched(model):
                found = run()
            parameter, difference = _first_difference(found, expected, plain.tolerance)
            if not difference:
                same = f"The loss and all {len(expected[1])} gradients equal the plain model's."
                return Verdict(True, None, same + allowance)
            cause = plain.likely_cause(batch, parts)
            return Verdict(False, parameter, f"{difference} The likely cause: {cause}{allowance}")
    return Verdict(
        False,
        None,
        "Nothing could be compared: the model or loss_fn draws random numbers even in evaluation mode, and "
        "micro-batches draw others than a whole batch does. Switch that off for the check.",
    )


def _allow_for_known_layers(model: nn.Module) -> str:
    """Dropout draws other masks for micro-batches, and BatchNorm finds other statistics in them."""
    kinds = set()
    for layer in model.modules():
        if layer.training and isinstance(layer, (_DropoutNd, _BatchNorm)):
            layer.training = False
            kinds.add("BatchNorm" if isinstance(layer, _BatchNorm) else "dropout")
        elif layer.training and isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)) and layer.dropout:
            layer.dropout = 0.0
            kinds.add("dropout")
    names = " and ".join(sorted(kinds))
    return (
        names
        and f" This is with {names} in evaluation mode, since in training a split batch gives other results."
    )


def _allow_for_all(model: nn.Module) -> str:
    _allow_for_known_layers(model)
    for layer in model.modules():
        layer.training = isinstance(layer, nn.RNNBase)  # cuDNN has no backward in evaluation mode
    return " This is with the whole model in evaluation mode, since it draws random numbers in training."


@contextmanager
def _untouched(model: nn.Module) -> Iterator[ForkedRng]:
    """Restore the model's weights, gradients, buffers, devices and modes afterwards, and the random generators."""
    state = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), read_state(model))
    held = {parameter: (parameter.data, parameter.grad) for parameter in model.parameters()}
    try:
        devices = [data.device for data, _ in held.values()]
        with ModuleState(model).restored(), restoring_attributes(model, []), ForkedRng(devices) as rng:
            model.zero_grad()
            yield rng
    finally:
        with uninterrupted():
            for parameter, (data, gradient) in held.items():
                parameter.grad, parameter.data = None, data
                parameter.grad = gradient
            write_state(model, state)


class _Plain:
    """The model in one piece, as the user's own loop would run it. If it spans devices, that is on the CPU."""

    def __init__(self, layout: Layout, config: Config) -> None:
        self.layout, self.config = layout, config
        self.model = model = layout.model
        self.loss_fn = config.loss_fn or (lambda output, _: own_loss(output))
        devices = {parameter.device for parameter in model.parameters()}
        self.device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        sizes = [weight.dtype.to_real().itemsize for weight in model.parameters() if weight.requires_grad]
        self.tolerance = TOLERANCES[2 if config.autocast else min(sizes, default=4)]
        if self.tolerance == TOLERANCES[4] and any(device.type == "cuda" for device in config.devices):
            self.tolerance *= 10  # convolutions round to TensorFloat-32

    def outcome(self, batch: Any) -> Outcome:
        self.model.to(self.device).zero_grad()
        inputs, target = map(self._here, batch)
        with self._running():
            loss = self.loss_fn(call_model(self.model, inputs), target)
        loss.backward()
        named = self.model.named_parameters()
        return float(loss.detach()), {name: weight.grad for name, weight in named if weight.grad is not None}

    def likely_cause(self, batch: Any, parts: list[Microbatch]) -> str:
        parts = [part for part in parts if part.samples]
        if len(parts) > 1 and (name := self._first_to_mix_samples(batch[0], parts)):
            return (
                f"the layer {name!r} gives a sample another output in a micro-batch than in the whole batch. It may "
                "have time on dimension 0, compare samples, or be handed a value that should be marked Whole."
            )
        return (
            "the loss is not a mean over what count= counts, if you have passed that. Or something reaches across a "
            "cut by another way than a stage's output: a gradient penalty, a closure, an attribute or a global "
            "variable. Put both ends in one stage."
        )

    def _first_to_mix_samples(self, inputs: Any, parts: list[Microbatch]) -> str | None:
        with _untouched(self.model), self._running():
            self.model.to(self.device)
            whole, pieces = self._here(inputs), [self._here(part.inputs) for part in parts]
            for index, layer in enumerate(self.layout.layers()):
                whole, pieces = layer(whole), [layer(piece) for piece in pieces]
                together = tensors_in(joined(pieces, [part.samples for part in parts]))
                for ours, theirs in zip(together, tensors_in(whole), strict=False):
                    comparable = ours.dim() and ours.shape == theirs.shape and ours.is_floating_point()
                    if comparable and _relative_error(ours, theirs, 0) > self.tolerance:
                        return self.layout.title(index, index + 1)
        return None

    def _here(self, value: Any) -> Any:
        return map_tensors(lambda tensor: tensor.detach().to(self.device, copy=True), unmarked(value))

    @contextmanager
    def _running(self) -> Iterator[None]:
        dtype = self.config.autocast
        with torch.enable_grad(), torch.autocast(self.device.type, dtype) if dtype else nullcontext():
            yield


def _first_difference(found: Outcome, expected: Outcome, tolerance: float) -> tuple[str | None, str | None]:
    """The first parameter whose gradient differs, and a sentence about that or about the loss. None if all agree."""
    (loss, gradients), (plain_loss, plain) = found, expected
    if not math.isfinite(plain_loss):
        raise ValueError(f"The plain model's loss is {plain_loss} on this batch. Check on another.")
    # A gradient that should be zero is all rounding, so each is also held against the largest.
    floor = 1e-2 * max((float(gradient.to_dense().norm()) for gradient in plain.values()), default=0)
    for name in {**plain, **gradients}:
        ours, theirs = gradients.get(name, torch.zeros(())), plain.get(name, torch.zeros(()))
        error = _relative_error(ours, theirs, floor)
        if not error <= tolerance:  # which is true of NaN too
            return name, f"The gradient of {name!r} differs from the plain model's by {error:.2%}."
    if not math.isclose(loss, plain_loss, rel_tol=tolerance, abs_tol=1e-7):
        return None, f"The loss is {loss:.6g}, and the plain model's is {plain_loss:.6g}."
    return None, None


def _relative_error(ours: Tensor, theirs: Tensor, floor: float) -> float:
    ours, theirs = (tensor.detach().to_dense().cpu() for tensor in (ours, theirs))
    return float((ours - theirs).norm()) / max(float(theirs.norm()), floor, 1e-30)
