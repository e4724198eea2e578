"""What a run leaves behind: plain records, which are all that plots read."""

import json
import math
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from mini_lib.memory import MemoryLog
from mini_lib.pipeline.recorder import Report
from mini_lib.schedule import Event, Kind, Timeline

CHROME_FORMAT_VERSION = 1


@dataclass(repr=False)
class Trace:
    """One `fit`: a loss for each batch, and an event for each action, timed in seconds from its start."""

    losses: list[float] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # each worker's are in order
    memory: dict[int, MemoryLog] = field(default_factory=dict)  # by stage, from `fit(memory=True)`
    devices: list[torch.device] = field(default_factory=list)  # of each stage, replica by replica
    cuda_events: bool = False  # whether a GPU's times are those of its work, and not of the launches

    @property
    def diverged(self) -> bool:
        """Whether a loss was NaN or infinite."""
        return not all(map(math.isfinite, self.losses))

    @property
    def timeline(self) -> Timeline:
        """Of replica 0."""
        return Timeline([event for event in self.events if event.replica == 0])

    @property
    def skipped(self) -> list[tuple[int, int]]:
        """The (batch, stage) of each update that a float16 overflow cancelled."""
        return sorted({(event.batch, event.stage) for event in self.events if event.skipped})

    def select(self, kind: Kind | str, stage: int, replica: int = 0) -> list[Event]:
        """One stage's events of one kind, in the order in which they ran."""
        wanted = (Kind(kind), stage, replica)
        return [event for event in self.events if (event.kind, event.stage, event.replica) == wanted]

    def delays(self, stage: int) -> list[int]:
        """The delay of each micro-batch."""
        return [event.delay for event in self.select(Kind.BACKWARD, stage)]

    def gaps(self, stage: int) -> list[float | None]:
        """The gap of each micro-batch. It is None where no copy of the forward's weights was kept."""
        return [event.gap for event in self.select(Kind.BACKWARD, stage)]

    def plot(self) -> Any:
        """A matplotlib figure of the loss, the timeline, the gaps and any memory that was metered."""
        from mini_lib.viz.trace import plot_trace  # here, so that training needs no matplotlib

        return plot_trace(self)

    def export_chrome_trace(self, path: str | PathLike[str]) -> None:
        """Write the events in Chrome's trace format, which Perfetto opens."""
        threads = sorted({(event.replica, event.worker) for event in self.events})
        names = [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": replica,
                "tid": worker,
                "args": {"name": f"worker {worker}"},
            }
            for replica, worker in threads
        ]
        spans = [_chrome_span(event) for event in self.events]
        document = {
            "traceEvents": names + spans,
            "otherData": {"mini_lib_trace_version": CHROME_FORMAT_VERSION},
        }
        Path(path).write_text(json.dumps(document, allow_nan=False), encoding="utf-8")

    def _add(self, reports: list[Report]) -> None:
        """Join what the workers report at one weight version."""
        for batch in range(len(self.losses), reports[0].version):
            self.losses.append(sum(report.losses.get(batch, 0.0) for report in reports))
        for report in reports:
            self.events += map(Event._make, report.rows)
            self.memory |= report.memory

    def __repr__(self) -> str:
        last = f", last loss {self.losses[-1]:.4g}" if self.losses else ""
        return f"<Trace of {len(self.losses)} batches{last}{', diverged' if self.diverged else ''}>"


def _chrome_span(event: Event) -> dict[str, Any]:
    details = {name: getattr(event, name) for name in ("stage", "batch", "version", "delay", "bytes")}
    if event.gap is not None and math.isfinite(event.gap):  # JSON has no NaN
        details["gap"] = event.gap
    return {
        "ph": "X",
        "name": f"{event.kind} {event.batch if event.kind == Kind.STEP else event.microbatch}",
        "cat": str(event.kind),
        "pid": event.replica,
        "tid": event.worker,
        "ts": event.start * 1e6,
        "dur": (event.end - event.start) * 1e6,
        "args": details,
    }
