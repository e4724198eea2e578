"""Facts about the whole model, from a rank that holds part of it. Parts add up; copies count once.

A DTensor knows about its other parts. The weight of a parallel linear layer is a plain tensor with a `partition`.
"""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mini_lib.sharding.collectives import add_up, join_parts
from mini_lib.sharding.shard import partition_of
from mini_lib.tree import map_tensors


def count_parameters(module: nn.Module) -> int:
    """The size of the model before it was cut.

    >>> count_parameters(nn.Linear(3, 2))
    8
    """
    count = 0
    for parameter in module.parameters():
        partition = partition_of(parameter)
        count += parameter.numel() * (partition.partitions if partition else 1)
    return count


def gradient_norm(module: nn.Module) -> Tensor:
    """The 2-norm of the whole gradient, for `torch.nn.utils.clip_grads_with_norm_`. Every rank must call it."""
    total = torch.zeros(())
    for parameter in module.parameters():
        gradient = parameter.grad
        if gradient is not None:
            square = _full(gradient.to(torch.promote_types(gradient.dtype, torch.float32)).norm()).square()
            partition = partition_of(parameter)
            total = total + (add_up(partition.group, square) if partition else square)
    return total.sqrt()


def full_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """A `state_dict` that the model as it was before the cut can load. Every rank must call it."""
    return map_tensors(_full, module.state_dict(keep_vars=True))  # a detached weight would lose its partition


def _full(tensor: Tensor) -> Tensor:
    """Join the ranks' parts of `tensor` into a new plain tensor. One that is not split is only detached."""
    partition = partition_of(tensor)
    if partition:
        return join_parts(partition.group, tensor, partition.dim)
    tensor = tensor.detach()
    return tensor.full_tensor().clone() if isinstance(tensor, DTensor) else tensor
