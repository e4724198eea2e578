"""A checkpoint holds only a checksum of each frozen weight that is still as `weights=` gave it.

With LoRA that is nearly the whole model. The checksum shows whether a run is being continued on the same base.
"""

import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from mini_lib.pipeline.checkpoint.tensor_files import Sources


def checksums_of_unchanged(weights: Mapping[str, Tensor], base: Sources) -> dict[str, int]:
    """The checksum of each weight that its file holds at this moment. Any other has to be saved."""
    unchanged = set()
    for name in weights.keys() & base.keys():
        with suppress(ValueError):  # the file has gone
            if torch.equal(weights[name].cpu(), base[name].read().to(weights[name].dtype)):
                unchanged.add(name)
    return checksums(weights, unchanged)


def checksums(weights: Mapping[str, Tensor], names: Collection[str]) -> dict[str, int]:
    return {name: _checksum(weight) for name, weight in weights.items() if name in names}


def _checksum(tensor: Tensor) -> int:
    values = tensor.detach().cpu().contiguous().resolve_conj()
    # Unlike `flatten`, this also gives an expanded tensor of one value the stride 1, which `view` requires.
    return zlib.crc32(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data)
