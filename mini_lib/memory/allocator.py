"""Read a device's caching allocator, which takes large pieces of memory and deals them out to tensors."""

from collections.abc import Callable

import torch

Reading = tuple[int, int]  # bytes allocated to tensors, and bytes reserved from the device


def allocator_of(device: torch.device) -> Callable[[], Reading] | None:
    """A function that reads this process's allocator on `device`, or None if no count is kept there.

    >>> print(allocator_of(torch.device("cpu")))
    None
    """
    # `memory_allocated` and `memory_reserved` would each flatten and sort all the statistics.
    statistics = getattr(getattr(torch, device.type, None), "memory_stats_as_nested_dict", None)
    if statistics is None:
        return None

    def read() -> Reading:
        now = statistics(device)
        return now["allocated_bytes"]["all"]["current"], now["reserved_bytes"]["all"]["current"]

    try:
        read()
    except RuntimeError:  # an allocator that was plugged in need not count
        return None
    return read


def empty_cache(device: torch.device) -> None:
    """Give back to the device what the allocator has reserved and no tensor uses."""
    if allocator_of(device):
        getattr(torch, device.type).empty_cache()
