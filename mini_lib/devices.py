"""What differs from one kind of device to another: copying to it, timing it, and its random generator."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import cache
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


@cache
def check_usable(device: torch.device) -> None:
    """Raise unless torch can launch a kernel on `device`. A GPU may be listed as available and still fail."""
    try:
        torch.ones(1, device=device)
        now(device)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"torch cannot run a kernel on {device} ({reason}). The GPU may be full or taken, or this build of "
            "torch may not support it. To use the CPU, set MINI_LIB_DEVICE=cpu for the course, or give a "
            'Pipeline devices="cpu".'
        ) from error


@cache
def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64. Apple's GPUs cannot."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without holding up the work that is queued on a GPU."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or tensor.is_sparse:
        return tensor.to(device)
    arriving, computing = _side_stream(device), torch.cuda.current_stream(device)
    leaving = _side_stream(tensor.device) if tensor.is_cuda else arriving
    if tensor.is_cuda:
        leaving.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(leaving)  # or the allocator may reuse its memory in mid-copy
    with torch.cuda.stream(leaving), torch.cuda.stream(arriving):
        copy = tensor.to(device, non_blocking=True)
    computing.wait_stream(arriving)
    copy.record_stream(computing)
    return copy


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def now(*devices: torch.device) -> float:
    """Wait until these devices have finished their queued work, and return the time in seconds."""
    for device in filter(is_accelerator, set(devices)):
        torch.get_device_module(device).synchronize(*[] if device.type == "mps" else [device])
    return perf_counter()


class HostClock:
    """Times work on the host, in seconds since `zero`. Like `CudaClock`, it takes a mark now and reads it later."""

    mark = staticmethod(perf_counter)

    def __init__(self, zero: float) -> None:
        self._zero = zero

    def read(self, mark: float) -> float:
        return mark - self._zero


class CudaClock:
    """Times a GPU's work without waiting for it, in seconds since `zero`, a time on the host's clock.

    A launch returns at once, so the host's clock times only the launch. A CUDA event queues behind the work,
    and the GPU stamps it with the time when it gets there.
    """

    def __init__(self, device: torch.device, zero: float) -> None:
        self._device = device
        self._last = self.mark()
        self._last.synchronize()  # sets the two clocks against each other
        self._seconds = perf_counter() - zero

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def read(self, event: Any) -> float:
        """An event's time. Read them in order: each is timed from the last, since CUDA gives only a float32."""
        event.synchronize()
        self._seconds += self._last.elapsed_time(event) / 1000
        self._last = event
        return self._seconds


def reseed(device: torch.device, seed: int) -> None:
    """Seed the generators that work on `device` draws from. `torch.manual_seed` would seed every device's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif is_accelerator(device):
        torch.get_device_module(device).manual_seed(seed)


def other_generators() -> bytes:
    """The states of Python's and numpy's random generators, which `reseed` leaves alone."""
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))


class ForkedRng:
    """`torch.random.fork_rng` for any devices: after the `with`, the random generators are as they were before it."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._accelerators = list(filter(is_accelerator, set(devices)))

    def _present_states(self) -> list[Tensor]:
        states = [torch.get_device_module(device).get_rng_state(device) for device in self._accelerators]
        return [torch.get_rng_state(), *states]

    def remember(self) -> None:
        """Save the generators' present states."""
        self._states = self._present_states()

    def restore(self) -> None:
        """Put the generators back in the states that were last saved."""
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._accelerators, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def __enter__(self) -> Self:
        self.remember()
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def has_moved(self) -> bool:
        """Whether a random number has been drawn since the states were last saved."""
        return not all(map(torch.equal, self._present_states(), self._states))

    def outside(self, function: Callable[[], Any]) -> Any:
        """Call `function` as if outside the `with`, so that a DataLoader shuffles as it would with no pipeline."""
        self.restore()
        try:
            return function()
        finally:
            self.remember()
