"""BatchNorm that treats one batch as if it had been scattered over several GPUs (chapter 11).

input (gpus * samples, C, ...)      weight and bias (C)      running mean and variance (gpus, C)
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mini_lib.batchnorm.layers import find_batchnorm
from mini_lib.checks import check_count
from mini_lib.tree import map_tensors

MOST_GPUS = 2**14  # each has a row of statistics in every layer


class SimulatedBatchNorm(_BatchNorm):
    """BatchNorm with one weight and bias, and running statistics for each GPU. `simulate_batchnorm` makes it."""

    gpus: int
    pool: bool
    plain_class: type[_BatchNorm]

    def forward(self, input: Tensor) -> Tensor:
        self.plain_class._check_input_dim(self, input)
        if not self.training:
            # Without running statistics torch uses the batch's: the whole batch's, so order does not matter.
            mean, var = self.evaluation_statistics()
            return F.batch_norm(input, mean, var, self.weight, self.bias, mean is None, 0.0, self.eps)
        self._check_size(input)
        mean, var, momentum = None, None, 0.0
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            mean, var = self.running_mean, self.running_var
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        normalise = self._in_one_call if len(input) % self.gpus == 0 else self._part_by_part
        return normalise(input, mean, var, momentum)

    def _in_one_call(self, batch: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float) -> Tensor:
        # BatchNorm keeps channels apart, so give each GPU its own: (gpus * samples, C) -> (samples, gpus * C).
        wide = batch.unflatten(0, (self.gpus, -1)).transpose(0, 1).flatten(1, 2)
        mean, var = (None if statistic is None else statistic.view(-1) for statistic in (mean, var))
        weight, bias = (
            None if parameter is None else parameter.repeat(self.gpus)
            for parameter in (self.weight, self.bias)
        )
        wide = F.batch_norm(wide, mean, var, weight, bias, True, momentum, self.eps)
        return wide.unflatten(1, (self.gpus, -1)).transpose(0, 1).flatten(0, 1)

    def _part_by_part(
        self, batch: Tensor, mean: Tensor | None, var: Tensor | None, momentum: float
    ) -> Tensor:
        parts = []
        for gpu, part in enumerate(batch.tensor_split(self.gpus)):
            own_mean, own_var = (None if statistic is None else statistic[gpu] for statistic in (mean, var))
            parts.append(
                F.batch_norm(part, own_mean, own_var, self.weight, self.bias, True, momentum, self.eps)
            )
        return torch.cat(parts)

    def evaluation_statistics(self) -> tuple[Tensor | None, Tensor | None]:
        """The mean and variance that evaluation uses: GPU 0's, or those of all GPUs' data together."""
        mean, var = self.running_mean, self.running_var
        if mean is None or var is None:
            return None, None
        if self.pool:
            return mean.mean(0), var.mean(0) + mean.var(0, correction=0)  # within GPUs + between them
        return mean[0], var[0]

    def _check_size(self, batch: Tensor) -> None:
        samples, channels, *positions = batch.shape
        if channels != self.num_features:
            raise ValueError(f"this BatchNorm has {self.num_features} channels, but its input has {channels}")
        needed = self.gpus * (1 if math.prod(positions) > 1 else 2)
        if samples < needed:
            raise ValueError(
                f"a batch of {samples} samples is too small for gpus={self.gpus}: each GPU needs two values per "
                f"channel, which takes {needed} samples. Simulate fewer GPUs, or use larger batches "
                "(drop_last=True drops a short last one)"
            )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gpus={self.gpus}, pool={self.pool}"


def simulate_batchnorm(module: nn.Module, gpus: int, *, pool: bool = False) -> nn.Module:
    """Make the BatchNorm layers of `module` train as they would on `gpus` data-parallel replicas.

    Each replica takes a run of consecutive samples. Evaluation uses replica 0's running statistics, as DDP
    does, or with `pool` those of all. Layers are replaced within `module` and keep their `Parameter`s, so
    an optimizer keeps working. `SyncBatchNorm` stays, since it sees the whole batch on any number of GPUs.

    >>> layer = simulate_batchnorm(nn.BatchNorm1d(1, affine=False), gpus=2)
    >>> layer(torch.tensor([[0.0], [2.0], [10.0], [30.0]])).round().flatten()
    tensor([-1.,  1., -1.,  1.])
    """
    check_count("gpus", gpus, most=MOST_GPUS)
    simulated = {}
    for name, layer in find_batchnorm(module).items():
        if isinstance(layer, nn.SyncBatchNorm):
            continue
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"module's layer {name!r} is lazy: run one batch through the model first")
        if type(layer).forward not in (_BatchNorm.forward, SimulatedBatchNorm.forward):
            raise ValueError(f"module's layer {name!r} has a forward of its own: use torch's BatchNorm there")
        copied = simulated[layer] = _plain_copy(name, layer)
        copied.gpus, copied.pool, copied.plain_class = gpus, pool, type(copied)
        copied.__class__ = SimulatedBatchNorm
        # Each GPU starts from the plain statistics, unless it already has its own.
        source = layer if isinstance(layer, SimulatedBatchNorm) and layer.gpus == gpus else copied
        copied.running_mean, copied.running_var = map_tensors(
            lambda statistic: statistic.expand(gpus, -1).clone(), (source.running_mean, source.running_var)
        )
    return _replace_layers(module, simulated)


def restore_batchnorm(module: nn.Module) -> nn.Module:
    """Undo `simulate_batchnorm`. Each layer keeps the statistics that it evaluated with."""
    restored = {
        layer: _plain_copy(name, layer)
        for name, layer in find_batchnorm(module).items()
        if isinstance(layer, SimulatedBatchNorm)
    }
    return _replace_layers(module, restored)


def _plain_copy(name: str, layer: _BatchNorm) -> Any:
    """Copy `layer`, and undo any simulation in the copy. It shares the parameters and hooks, but not the buffers."""
    if "forward" in vars(layer):
        raise ValueError(f"module's layer {name!r} has a wrapped forward: convert first, and wrap afterwards")
    copied: Any = copy.copy(layer)
    copied._parameters, copied._buffers = dict(layer._parameters), map_tensors(torch.clone, layer._buffers)
    if isinstance(layer, SimulatedBatchNorm):
        copied.running_mean, copied.running_var = map_tensors(torch.clone, layer.evaluation_statistics())
        copied.__class__ = layer.plain_class
        del copied.gpus, copied.pool, copied.plain_class
    return copied


def _replace_layers(module: nn.Module, replacements: dict[Any, nn.Module]) -> nn.Module:
    """Put each new layer wherever its old one is. They are all made first, so that a refusal changes nothing."""
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if name and layer in replacements:
            module.set_submodule(name, replacements[layer])
    return replacements.get(module, module)
