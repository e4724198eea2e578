"""Measure a model layer by layer, and tabulate every stage that a cut could make."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.checks import check_callable, check_choice, check_count
from mini_lib.devices import ForkedRng
from mini_lib.pipeline.autosplit.stage_module import copy_of
from mini_lib.pipeline.backends.placement import where_they_are
from mini_lib.pipeline.batches.microbatch import Microbatch, as_pair, split_batch
from mini_lib.pipeline.engine.master_weights import half_precision
from mini_lib.pipeline.layout import Layout, check_model
from mini_lib.pipeline.loss.objective import Objective
from mini_lib.pipeline.optimizers import MakeOptimizer
from mini_lib.planner.layers import Flow, measure_passes, measure_update
from mini_lib.planner.parts import Layer, Parts, Setting, Weight, grow_stage
from mini_lib.precision import native_half_dtypes
from mini_lib.precision.dtypes import HALF_DTYPES
from mini_lib.tree import map_tensors

MOST_LAYERS, MOST_MICROBATCHES = 1024, 1024  # the work grows at least with the square of each


class Profile:
    """What `profile_model` measured. The loss counts as a part of the last layer."""

    def __init__(
        self, layers: list[Layer], device: torch.device | str = "cpu", master_weights: bool = True
    ) -> None:
        self.layers = layers
        self.device = torch.device(device)  # where they were measured
        self.master_weights = master_weights
        self.settings = list(layers[0].passes)
        # tables[setting][:, start, end] has the sizes of the `Parts` of a stage of the layers start to end - 1.
        self.tables = {setting: _tabulate(layers, setting) for setting in self.settings}

    def __repr__(self) -> str:
        return f"<Profile of {len(self.layers)} layers in {len(self.settings)} settings>"


def profile_model(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    optimizer: MakeOptimizer,
    *,
    microbatches: Sequence[int] = (1, 2, 4, 8),
    dtypes: Sequence[torch.dtype | None] | None = None,
    device: torch.device | str | None = None,
    master_weights: bool = True,
) -> Profile:
    """Measure each layer's time and memory on one (inputs, target), for each micro-batch count and dtype.

    It runs on a copy of one layer at a time, so the model stays as it is and need not fit on `device`.
    `dtypes` are for autocast: by default None, which is off, and the device's best native 16-bit format.
    `master_weights` is as for `Pipeline`, and matters only if the model trains 16-bit weights.
    """
    check_model(model)
    if loss_fn is None:
        batch = as_pair(batch)
    else:
        check_callable("loss_fn", loss_fn, "torch.nn.functional.cross_entropy")
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise ValueError(f"batch must be one pair (inputs, target); got a {type(batch).__name__}.")
    check_choice("master_weights", master_weights, (True, False))
    check_callable("optimizer", optimizer, "lambda params: torch.optim.SGD(params, lr=0.1)")
    firsts = _first_microbatches(batch, microbatches)
    layout = Layout(model, batch[0], has_own_loss=loss_fn is None)
    if len(layout) > MOST_LAYERS:
        raise ValueError(
            f"model has {len(layout):,} layers, and the planner takes {MOST_LAYERS:,}. Group them into blocks."
        )
    modules = layout.layers()
    try:
        where = torch.empty(0, device=device or where_they_are(modules)[0]).device  # with its index
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f'device={device!r} cannot be used here ({error}). Try "cpu".') from None
    firsts = map_tensors(lambda tensor: tensor.detach().to(where), firsts)
    if dtypes is None:
        dtypes = [None, *(native_half_dtypes(where)[:1] if where.type in ("cpu", "cuda") else ())]
    flows = {}
    for count, dtype in product(firsts, _options("dtypes", dtypes)):
        check_choice("dtypes entry", dtype, (None, *HALF_DTYPES))
        flows[count, dtype] = Flow(firsts[count].inputs)

    layers, weights = [], _weights_of(modules, master_weights)
    with ForkedRng([where]), torch.enable_grad():
        for index, module in enumerate(modules):
            copied, passes = copy_of(module, where), {}
            used = [weights[parameter] for parameter in module.parameters()]
            if master_weights:
                for parameter in half_precision(copied.parameters()):
                    parameter.grad_dtype = torch.float32
            for (count, dtype), flow in flows.items():
                loss = Objective(loss_fn, firsts[count].target) if module is modules[-1] else None
                forward = partial(_forward, copied, loss, dtype, where)
                passes[count, dtype], flows[count, dtype] = measure_passes(copied, forward, flow, where)
            owned = [
                parameter
                for parameter, weight in zip(copied.parameters(), used, strict=True)
                if weight.users[0] == index and parameter.requires_grad
            ]
            update = measure_update(owned, optimizer, where, master_weights)
            title = layout.title(index, index + 1)
            name = f"layer {index} ({title if layout.route else type(model.get_submodule(title)).__name__})"
            buffers = sum(buffer.nbytes for buffer in copied.buffers())
            layers.append(Layer(name, used, buffers, update, passes))
    return Profile(layers, where, master_weights)


def _weights_of(modules: list[nn.Module], master_weights: bool) -> dict[Tensor, Weight]:
    """Describe each parameter of these layers."""
    weights: dict[Tensor, Weight] = {}
    for index, module in enumerate(modules):
        for parameter in module.parameters():
            # With master weights, a pipeline sums the gradients of 16-bit weights in float32.
            itemsize = max(parameter.itemsize, 4) if master_weights else parameter.itemsize
            gradient = parameter.numel() * itemsize if parameter.requires_grad else 0
            weights.setdefault(parameter, Weight(parameter.nbytes, gradient, users=[])).users.append(index)
    return weights


def _first_microbatches(batch: Any, counts: Sequence[int]) -> dict[int, Microbatch]:
    """The first micro-batch, which is the largest, for each number of micro-batches."""
    firsts = {}
    for count in _options("microbatches", counts):
        check_count("Each entry of microbatches", count, most=MOST_MICROBATCHES)
        [parts] = split_batch(batch, count, replicas=1, count=None).replicas  # fewer, if samples run out
        firsts[len(parts)] = parts[0]
    return firsts


def _options(name: str, options: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(options, Sequence) or not options:
        raise ValueError(f"{name} must be a list of one or more options to try; got {options!r}.")
    return options


def _forward(
    layer: nn.Module, loss: Objective | None, dtype: torch.dtype | None, device: torch.device, inputs: Any
) -> Any:
    with torch.autocast(device.type, dtype) if dtype else nullcontext():
        return loss.score(layer, inputs, device) if loss else layer(inputs)


def _tabulate(layers: list[Layer], setting: Setting) -> Tensor:
    cuts = len(layers) + 1
    table = torch.zeros(len(fields(Parts)), cuts, cuts, dtype=torch.float64, device="cpu")
    for start in range(len(layers)):
        table[:, start, start + 1 :] = table.new_tensor(list(grow_stage(layers, start, setting))).T
    return table
