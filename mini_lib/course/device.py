"""Where the course trains and measures, and how large its experiments are there."""

import os
from typing import TypeVar

import torch

DEVICE_VARIABLE = "MINI_LIB_DEVICE"
# Set where every chapter must run in seconds, and nobody reads the results.
REHEARSAL_VARIABLE = "MINI_LIB_REHEARSAL"

Device = torch.device | str | None  # None leaves the choice to `pick_device`
T = TypeVar("T")


def pick_device(device: Device = None) -> torch.device:
    """`device` if there is one, else what MINI_LIB_DEVICE names, else a CUDA GPU, else the CPU.

    >>> pick_device("cpu")
    device(type='cpu')
    """
    named = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    name = device or named or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device  # with its index filled in
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        source = DEVICE_VARIABLE if named and not device else "device"
        raise ValueError(
            f'{source} is {name!r}, which cannot be used here. Try "cpu" or "cuda:0".'
        ) from error


def device_name(device: torch.device | str) -> str:
    """What a figure calls the device.

    >>> device_name("cpu")
    'CPU'
    """
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "CPU" if device.type == "cpu" else str(device)


def sized(cpu: T, *, gpu: T | None = None, rehearsal: T | None = None, device: Device = None) -> T:
    """The size of an experiment on this device. On a GPU, the same wait buys a larger one."""
    if rehearsal is not None and os.environ.get(REHEARSAL_VARIABLE):
        return rehearsal
    return gpu if gpu is not None and pick_device(device).type == "cuda" else cpu
