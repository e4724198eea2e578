"""A worker's part of a trace."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple, SupportsFloat

from torch import Tensor

from mini_lib.memory import MemoryLog
from mini_lib.schedule import Action, Event

MOST_UNREAD = 1000
GAP = Event._fields.index("gap")


class Report(NamedTuple):
    """What a worker has done since its last report."""

    version: int
    rows: list[Any]
    losses: dict[int, float]  # by batch
    memory: dict[int, MemoryLog]


class Recorder:
    """Reading a tensor waits for its accelerator, so there that is done seldom, in bulk."""

    def __init__(self, worker: int, replica: int, clock: float, on_accelerator: bool) -> None:
        self._worker, self._replica, self._clock = worker, replica, clock
        self._on_accelerator = on_accelerator
        self._rows: list[list[Any]] = []  # the fields of each event
        self._losses: list[list[Any]] = []  # batch, share, loss
        self._unread: list[tuple[list[Any], int]] = []

    def add(
        self,
        action: Action,
        began: float,
        version: int,
        delay: int = 0,
        sent: Sequence[Tensor | None] = (),
        gap: SupportsFloat | None = None,
        skipped: bool = False,
    ) -> None:
        """An action that ends now."""
        start, end, size = began - self._clock, perf_counter() - self._clock, 0
        for tensor in sent:
            size += 0 if tensor is None else tensor.numel() * tensor.itemsize
        row = [*action, self._worker, start, end, version, delay, gap, size, self._replica, skipped]
        self._rows.append(row)
        if gap is not None:
            self._read_soon(row, GAP)

    def add_loss(self, batch: int, loss: Tensor, share: float) -> None:
        self._losses.append([batch, share, loss.clone()])  # it may be a view of a large buffer
        self._read_soon(self._losses[-1], 2)

    def report(self, version: int, memory: dict[int, MemoryLog]) -> Report:
        self._read()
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
