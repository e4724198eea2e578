"""Tensor parallelism: each rank holds a slice of a linear layer, and all of them work on the same samples."""

from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_lib.sharding.collectives import Group, add_up, agree, group_size, join_parts, own_part
from mini_lib.sharding.shard import LayerWithShards, Partition, take_shard


class ColumnParallelLinear(LayerWithShards):
    """This rank's part of the outputs of `linear`, or with `gather_output` all of them."""

    def __init__(self, linear: nn.Linear, group: Group = None, *, gather_output: bool = False) -> None:
        super().__init__()
        partition = _plan(linear, "column", "out_features", group)
        self.group, self.gather_output = group, gather_output
        self.weight = take_shard(linear.weight, partition)
        self.bias = None if linear.bias is None else take_shard(linear.bias, partition)

    def forward(self, x: Tensor) -> Tensor:
        # Every rank uses all of x, so each finds only one term of its gradient.
        y = F.linear(_Exchange.apply(x, Tensor.detach, partial(add_up, self.group)), self.weight, self.bias)
        if self.gather_output:
            return _Exchange.apply(y, partial(join_parts, self.group), partial(own_part, self.group))
        return y


class RowParallelLinear(LayerWithShards):
    """All the outputs of `linear`, from this rank's part of its inputs: what a column-parallel layer returns."""

    def __init__(self, linear: nn.Linear, group: Group = None) -> None:
        super().__init__()
        partition = _plan(linear, "row", "in_features", group)
        self.group, self.weight, bias = group, take_shard(linear.weight, partition), linear.bias
        self.bias = None if bias is None else nn.Parameter(agree(group, bias), bias.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.weight.shape[1]:
            raise ValueError(
                f"x must be this rank's {self.weight.shape[1]} features, not {x.shape[-1]}. "
                "Feed it from a ColumnParallelLinear without gather_output."
            )
        y = _Exchange.apply(F.linear(x, self.weight), partial(add_up, self.group), Tensor.detach)
        return y if self.bias is None else y + self.bias.to(y.dtype)  # after the sum, so that it counts once


class _Exchange(torch.autograd.Function):
    """Applies `there` on the way forward, and `back` to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Any, back: Any) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _plan(linear: nn.Linear, mode: Literal["column", "row"], side: str, group: Group) -> Partition:
    if not isinstance(linear, nn.Linear) or type(linear.weight) is not nn.Parameter:
        raise TypeError(f"linear must be a torch.nn.Linear, and not sharded; got {type(linear).__name__}.")
    has_own_forward = getattr(linear.forward, "__func__", None) is not nn.Linear.forward
    if has_own_forward or linear._forward_pre_hooks or linear._forward_hooks:
        raise TypeError(
            "linear has its own forward or forward hooks, which the parallel layer would not run. "
            "Pass a plain torch.nn.Linear, or use shard_parameters or torch's parallelize_module."
        )
    features, ranks = getattr(linear, side), group_size(group)
    if features % ranks:
        raise ValueError(
            f"linear has {side}={features}, which {ranks} ranks cannot share equally. "
            f"Make it a multiple of {ranks}, or use a group whose size divides {features}."
        )
    return Partition(mode, ranks, group)
