"""Parameters that are one rank's part of a larger one, and know it.

`shard_parameters` makes DTensors, which torch understands. A parallel linear layer computes on its part directly,
so its weight is a `Shard`: a plain parameter with a note of how it was split.
"""

from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from mini_lib.sharding.collectives import Group, agree, dense_copy, own_part


class Partition(NamedTuple):
    mode: Literal["column", "row", "flat"]
    partitions: int
    group: Group

    @property
    def dim(self) -> int:
        """torch stores the matrix of y = xA transposed, so A's columns lie along dimension 0."""
        return 1 if self.mode == "row" else 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Partition":
        return self  # a process group cannot be copied


class Shard(nn.Parameter):
    partition: Partition

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shard":
        twin = super().__deepcopy__(memo)
        twin.partition = self.partition  # a plain Parameter's copy forgets its attributes
        return twin


class LayerWithShards(nn.Module):
    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """A parameter that takes a shard's place, as under `load_state_dict(assign=True)`, is a shard too."""
        former = self._parameters.get(name)
        if isinstance(former, Shard) and type(param) is nn.Parameter:
            param.__class__ = Shard
            vars(param)["partition"] = former.partition
        super().register_parameter(name, param)


def take_shard(whole: Tensor, partition: Partition) -> Shard:
    group = partition.group
    shard = Shard(own_part(group, agree(group, whole), partition.dim), whole.requires_grad)
    shard.partition = partition
    return shard


def distribute(whole: Tensor, group: Group) -> dtensor.DTensor:
    """Split the first rank's `whole` along dimension 0, as a DTensor. A scalar becomes a vector of length 1.

    A scalar is not copied to every rank instead, because GradScaler would then miss other ranks' overflows.
    """
    mesh = DeviceMesh.from_group(group or dist.distributed_c10d._get_default_group(), whole.device.type)
    return dtensor.distribute_tensor(torch.atleast_1d(dense_copy(whole)), mesh, [dtensor.Shard(0)])


def partition_of(tensor: Tensor) -> Partition | None:
    """Return how a parallel linear layer has split `tensor`, or None if it has not."""
    return None if isinstance(tensor, dtensor.DTensor) else getattr(tensor, "partition", None)
