"""Read the counts of torch's own allocators, to check the meter against (chapter 1)."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

Reading = tuple[int, int]  # bytes allocated to tensors, and bytes reserved from the device


def allocator_of(device: torch.device) -> Callable[[], Reading] | None:
    """A function that reads this process's caching allocator on `device`, or None if no count is kept there.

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


def reference_peak(work: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """Run `work()`, and return the most bytes that it held on `device` beyond those held at its start.

    Unlike the meter, this sees the scratch space inside an op, and knows no kinds. On the CPU it cannot see
    `work` free what was allocated earlier, so let a training step end with `zero_grad()`, not begin with it.

    >>> reference_peak(lambda: torch.empty(1000))
    4000
    """
    device = torch.device(device)
    gc.collect()  # so that older garbage is not freed in the middle of the work
    if device.type == "cuda":
        # The bytes asked for, before the allocator rounds them up to the size of a block.
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
    if device.type != "cpu":
        raise ValueError(f"device must be the CPU or a CUDA device, not {str(device)!r}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line as it starts and stops
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    results: Any = profile.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    # An allocation has a positive number of bytes, a release a negative one, and any other event has none.
    changes = [event.nbytes() for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
    return max(accumulate(changes, initial=0))
