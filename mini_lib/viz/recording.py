"""Turn a run into the table of boxes that the explorer draws.

Everything that depends on a pipeline's rules is worked out here, so the browser only has to compare times.
docs/explorer.md describes the format.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from mini_lib.pipeline import Trace
from mini_lib.schedule import Action, DeadlockError, Event, Kind, Timeline
from mini_lib.schedule.timeline import needs
from mini_lib.viz.trace import device_names, meter_times

VERSION = 1
MOST_BOXES = 10_000  # that start in one window
# The fields of `Event` and `Box` that the JSON has. A flag that is never set is left out.
COLUMNS = ("kind", "microbatch", "stage", "batch", "worker", "version", "delay", "source", "gap", "held")
TIMES = ("start", "end", "idle", "taken", "until")
FLAGS = ("stuck", "stashed", "in_cycle", "skipped", "bytes")

Run = Trace | Timeline | DeadlockError


@dataclass(eq=False)
class Box:
    """An event, with how it relates to the others. A flag is 0 or 1, as in the JSON."""

    event: Event
    stuck: int = 0  # whether a deadlock kept it from running
    idle: float = 0.0  # how long its worker was idle before it
    source: "Box | None" = None  # the box whose message it receives or, if it is stuck, waits for
    taken: float | None = None  # when its own message is used
    until: float | None = None  # of a forward: when its activations are released
    stashed: int = 0  # of a forward: whether a copy of its weights stays until then
    in_cycle: int = 0  # whether it is part of a deadlock's cycle of waits
    held: list[int] | None = None  # the stage's bytes after it: activations, stashed weights, and all kinds


@dataclass
class Recording:
    """The boxes of replica 0 that lie in a window of time, in order of their start."""

    boxes: list[Box]
    start: float
    end: float
    measured: bool
    notes: list[str]
    whole: bool  # whether the window covers the entire run

    @property
    def events(self) -> list[Event]:
        return [box.event for box in self.boxes if not box.stuck]

    def as_json(self, scale: float) -> dict[str, Any]:
        """The form that the scripts read, with times multiplied by `scale`."""
        position: dict[Box | None, int] = {box: number for number, box in enumerate(self.boxes)}
        rows = [box.event._asdict() | vars(box) for box in self.boxes]
        columns = {name: [row[name] for row in rows] for name in (*COLUMNS, *TIMES, *FLAGS)}
        for name in TIMES:
            columns[name] = [_short(time, scale) for time in columns[name]]
        columns["kind"] = list(map(list(Kind).index, columns["kind"]))
        columns["source"] = list(map(position.get, columns["source"]))
        # As text, since JSON has no NaN.
        columns["gap"] = [None if gap is None else f"{gap:.3g}" for gap in columns["gap"]]
        return {
            "window": [_short(self.start, scale), _short(self.end, scale)],
            "measured": self.measured,
            "notes": self.notes,
            "boxes": {name: column for name, column in columns.items() if name not in FLAGS or any(column)},
        }


def record(run: Run, first_batch: int = 0) -> Recording:
    """Record the stretch of a run that begins with `first_batch`.

    >>> from mini_lib.schedule import make_schedule, simulate
    >>> first, *_ = record(simulate(make_schedule("1f1b", stages=4))).boxes
    >>> first.taken, first.until
    (1.0, 12.0)
    """
    if not isinstance(run, Run):
        raise TypeError(
            f"Cannot explore a {type(run).__name__}. Pass what pipe.fit or simulate returns, or a DeadlockError."
        )
    measured = any(event.gap is not None for event in run.events)
    boxes = _boxes_of(run, measured)
    batches = 1 + max(box.event.batch for box in boxes)
    if first_batch >= batches:
        raise ValueError(f"first_batch is {first_batch}, but the last batch is number {batches - 1}.")
    first = next(number for number, box in enumerate(boxes) if box.event.batch >= first_batch)
    before, inside, after = boxes[:first], boxes[first : first + MOST_BOXES], boxes[first + MOST_BOXES :]
    start = inside[0].event.start
    end = after[0].event.start if after and not after[0].stuck else max(box.event.end for box in inside)
    notes = list(_notes(run, measured))
    if before or after:
        notes.append(
            f"This is a window: batches {first_batch} to {max(box.event.batch for box in inside)} "
            f"of {batches:,}. Pass first_batch= to see another."
        )
    # What began earlier stays if it still bears on what a stage holds.
    latest = set({box.event.stage: box for box in before}.values())  # each stage's last one
    shown = [box for box in before if box in latest or max(box.taken or 0, box.until or 0) >= start] + inside
    if isinstance(run, Trace):
        _read_meters(shown, run)
    return Recording(shown, start, end, measured, notes, whole=not (before or after))


def _boxes_of(run: Run, measured: bool) -> list[Box]:
    """The boxes of replica 0 in order of their start, and then any that a deadlock has kept from running."""
    ran = [Box(event) for event in sorted(run.events, key=attrgetter("start")) if event.replica == 0]
    stuck = [Box(event, stuck=1) for event in getattr(run, "left", ()) if event.kind != Kind.STEP]
    by_action = {Action(*box.event[:3]): box for box in ran + stuck}
    if not by_action:
        raise ValueError("The run has no events. Train on at least one batch.")
    _link(ran, by_action, measured)
    if isinstance(run, DeadlockError):
        for action, need in run.waits:
            box = by_action[action]
            box.source, box.in_cycle = by_action[need], int(box.event.worker in run.cycle)
    return ran + stuck


def _link(boxes: Sequence[Box], by_action: Mapping[Action, Box], measured: bool) -> None:
    """Fill in how each box that has run relates to the others: its idle time, its messages and its activations."""
    stages = 1 + max(action.stage for action in by_action)
    free_since: dict[int, float] = {}  # for each worker
    for box in boxes:
        event = box.event
        box.idle = max(0.0, event.start - free_since.get(event.worker, boxes[0].event.start))
        free_since[event.worker] = event.end
        for need in needs(Action(*event[:3]), stages):
            if need.stage != event.stage and need in by_action:
                box.source = by_action[need]
                box.source.taken = event.start
        forward = by_action.get(Action(Kind.FORWARD, event.microbatch, event.stage))
        if forward and event.kind == Kind.BACKWARD:
            release = by_action.get(Action(Kind.WEIGHT, event.microbatch, event.stage), box)
            forward.until = None if release.stuck else release.event.end
            # A real run knows the gap only where it has kept a copy of the weights.
            forward.stashed = int(event.delay > 0 and (event.gap is not None or not measured))


def _read_meters(boxes: Sequence[Box], trace: Trace) -> None:
    """Fill in the bytes that each box's stage held once the box had ended."""
    times = {stage: meter_times(trace, stage) for stage in trace.memory}
    for box in boxes:
        stage = box.event.stage
        if stage in times:
            moment = bisect_right(times[stage], box.event.end) - 1
            sizes = {kind: series[moment] for kind, series in trace.memory[stage].by_kind.items()}
            box.held = [sizes["activations"], sizes["stashed weights"], sum(sizes.values())]


def _notes(run: Run, measured: bool) -> Iterator[str]:
    if isinstance(run, DeadlockError):
        yield "It deadlocks. Dashed boxes never run, and red arrows are the cycle of waits."
    if isinstance(run, Trace) and run.devices:
        yield f"Measured on {device_names(run)}."
        if any(device.type == "cuda" for device in run.devices) and not run.cuda_events:
            yield "These are the times of the launches. Use fit(cuda_events=True) for those of the work."
    else:
        yield "Measured." if measured else "Simulated."
    if any(event.replica for event in run.events):
        yield "Replica 0 is shown."


def _short(time: float | None, scale: float) -> float | None:
    """Scale a time, and round it to ten digits, which keeps the JSON small."""
    if time is None:
        return None
    rounded = float(f"{time * scale:.10g}")
    return int(rounded) if rounded.is_integer() else rounded
