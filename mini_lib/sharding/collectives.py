"""torch's collectives as functions that return a new tensor."""

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None  # None is the whole world


def group_size(group: Group) -> int:
    if not dist.is_initialized() or dist.get_rank(group) < 0:
        raise ValueError("group must include this process. Call torch.distributed.init_process_group first.")
    return dist.get_world_size(group)


def agree(group: Group, tensor: Tensor) -> Tensor:
    """The first rank's values, since each rank may have built its model from another seed."""
    first = dense_copy(tensor)
    dist.broadcast(first, group=group, group_src=0)
    return first


def add_up(group: Group, term: Tensor) -> Tensor:
    total = dense_copy(term)
    dist.all_reduce(total, group=group)
    return total


def own_part(group: Group, whole: Tensor, dim: int = -1) -> Tensor:
    return dense_copy(whole.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)])


def join_parts(group: Group, part: Tensor, dim: int = -1) -> Tensor:
    parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part.detach().contiguous(), group)
    return torch.cat(parts, dim)


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
