"""Time a GPU's work without waiting for it.

A launch returns at once, so the host's clock times only the launch. A CUDA event queues behind the work, and the
GPU stamps it with the time when it gets there.
"""

from time import perf_counter
from typing import Any

import torch


class EventClock:
    """Turns one GPU's events into seconds since `zero`, a time on the host's clock."""

    def __init__(self, device: torch.device, zero: float) -> None:
        self._device = device
        self._last = self.mark()
        self._last.synchronize()  # the one wait, which sets the two clocks against each other
        self._seconds = perf_counter() - zero

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def read(self, event: Any) -> float:
        """Read events in their order. Each is timed from the one before, since CUDA gives a float32."""
        event.synchronize()
        self._seconds += self._last.elapsed_time(event) / 1000
        self._last = event
        return self._seconds
