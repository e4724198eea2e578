"""A worker's part of a trace."""

from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from mini_lib.memory import MemoryLog
from mini_lib.pipeline.event_clock import EventClock
from mini_lib.schedule import Action, Event

MOST_UNREAD = 1000
STAGE, START, END, GAP = map(Event._fields.index, ("stage", "start", "end", "gap"))


class Report(NamedTuple):
    """What a worker has done since its last report."""

    version: int
    rows: list[Any]
    losses: dict[int, float]  # by batch
    memory: dict[int, MemoryLog]


class Recorder:
    """Reading a tensor waits for its accelerator, so there that is done seldom, in bulk."""

    def __init__(
        self, worker: int, replica: int, clock: float, devices: Mapping[int, torch.device], cuda_events: bool
    ) -> None:
        self._worker, self._replica, self._clock = worker, replica, clock
        self._on_accelerator = any(device.type != "cpu" for device in devices.values())
        self._event_clocks = {  # by stage
            stage: EventClock(device, clock)
            for stage, device in devices.items()
            if cuda_events and device.type == "cuda"
        }
        self._rows: list[list[Any]] = []  # the fields of each event
        self._losses: list[list[Any]] = []  # batch, share, loss
        self._unread: list[tuple[list[Any], int]] = []
        self._untimed: deque[list[Any]] = deque()  # the rows whose start and end are still CUDA events

    def now(self, stage: int) -> Any:
        """The time in seconds, or a CUDA event that will tell it."""
        if stage in self._event_clocks:
            return self._event_clocks[stage].mark()
        return perf_counter() - self._clock

    def add(
        self,
        action: Action,
        start: Any,
        version: int,
        delay: int = 0,
        sent: Sequence[Tensor | None] = (),
        gap: SupportsFloat | None = None,
        skipped: bool = False,
    ) -> None:
        """An action that ends now."""
        end, size = self.now(action.stage), 0
        for tensor in sent:
            size += 0 if tensor is None else tensor.numel() * tensor.itemsize
        row = [*action, self._worker, start, end, version, delay, gap, size, self._replica, skipped]
        self._rows.append(row)
        if action.stage in self._event_clocks:
            self._untimed.append(row)
            if len(self._untimed) > MOST_UNREAD:
                self._read_times(wait=False)
        if gap is not None:
            self._read_soon(row, GAP)

    def add_loss(self, batch: int, loss: Tensor, share: float) -> None:
        self._losses.append([batch, share, loss.clone()])  # it may be a view of a large buffer
        self._read_soon(self._losses[-1], 2)

    def report(self, version: int, memory: dict[int, MemoryLog]) -> Report:
        self._read()
        self._read_times(wait=True)
        losses: dict[int, float] = {}
        for batch, share, loss in self._losses:
            losses[batch] = losses.get(batch, 0.0) + share * loss
        report = Report(version, self._rows, losses, memory)
        self._rows, self._losses = [], []
        return report

    def _read_soon(self, row: list[Any], column: int) -> None:
        if not self._on_accelerator:
            row[column] = float(row[column])
            return
        self._unread.append((row, column))
        if len(self._unread) > MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        for row, column in self._unread:
            row[column] = float(row[column])
        self._unread.clear()

    def _read_times(self, wait: bool) -> None:
        while self._untimed and (wait or self._untimed[0][END].query()):
            row = self._untimed.popleft()
            row[START], row[END] = map(self._event_clocks[row[STAGE]].read, (row[START], row[END]))
