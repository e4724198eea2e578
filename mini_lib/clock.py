"""A clock for timing work on any device."""

from time import perf_counter

import torch


def now(*devices: torch.device) -> float:
    """The time in seconds, once these devices have finished all that was launched on them."""
    for device in set(devices):
        if device.type not in ("cpu", "meta"):
            torch.get_device_module(device).synchronize(*[] if device.type == "mps" else [device])
    return perf_counter()
