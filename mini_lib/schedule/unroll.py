"""A schedule, and how a worker's actions unroll into instructions as batches arrive (chapters 4 and 7).

A schedule describes one batch. A run does not know how many will come, so an `InstructionStream` is told of them one
by one. Here is stage 0 of 2, with two micro-batches to a batch:

    told of               batch 0               batch 1               no more
    InstructionStream     F0 F1 B0 B1 step      F2 F3 B2 B3 step
    AsynchronousStream    F0 F1 B0              F2 B1 step F3 B2      B3 step

In the second case F2 runs before batch 0's step. It sees version 0 of the weights, yet its gradient is applied
to version 1. That difference is its delay.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from mini_lib.schedule.actions import Action, Event, Kind, split_backwards

DIRECTIONS = {Kind.FORWARD: 1, Kind.BACKWARD: -1}  # along the stages, in which results travel


@dataclass(frozen=True)
class Schedule:
    """The order of each worker's actions, which also places the stages on workers. `make_schedule` makes one."""

    stages: int
    microbatches: int
    actions: tuple[tuple[Action, ...], ...]  # each worker's actions for a single batch
    asynchronous: bool = False  # whether the next batch enters before this one has left
    max_delay: int | None = None
    double_buffered: bool = False  # whether each batch runs on the version before the one that it updates

    @property
    def workers(self) -> int:
        return len(self.actions)

    @cached_property
    def worker_of(self) -> dict[int, int]:
        """The worker that runs each stage, in the order of the stages."""
        placed = {action.stage: worker for worker, actions in enumerate(self.actions) for action in actions}
        return dict(sorted(placed.items()))

    def stages_of(self, worker: int) -> list[int]:
        """The stages that a worker runs, in ascending order."""
        return list(self._stages_by_worker[worker])

    @cached_property
    def _stages_by_worker(self) -> list[list[int]]:
        return [sorted({action.stage for action in actions}) for actions in self.actions]

    @cached_property
    def splits(self) -> set[tuple[int, int]]:
        """The (stage, micro-batch) of each backward whose weight gradients are deferred to a W action."""
        return split_backwards(chain(*self.actions))

    def is_split(self, action: "Action | Instruction | Event") -> bool:
        """Whether the backward of this action's micro-batch, on its stage, is split in two."""
        return (action.stage, action.microbatch % self.microbatches) in self.splits

    def receiver(self, action: "Action | Instruction") -> int | None:
        """The worker that gets an action's result, if any does."""
        direction = DIRECTIONS.get(action.kind)
        return self.worker_of.get(action.stage + direction) if direction else None

    def unroll(self, worker: int, first_batch: int = 0) -> "InstructionStream":
        """Start turning a worker's actions into the instructions of a run."""
        return (AsynchronousStream if self.asynchronous else InstructionStream)(self, worker, first_batch)

    def __str__(self) -> str:
        """Each worker's actions as a line that `make_schedule` reads. It does not say whether batches overlap."""
        return "\n".join(
            " ".join(
                str(action) if action.stage == worker else f"{action}@{action.stage}" for action in actions
            )
            for worker, actions in enumerate(self.actions)
        )


def schedule_of(rows: Sequence[Sequence[Action]]) -> Schedule:
    """Make a schedule from each worker's actions, unchecked. An action without a stage gets its worker's number."""
    placed = tuple(
        tuple(action._replace(stage=worker) if action.stage < 0 else action for action in actions)
        for worker, actions in enumerate(rows)
    )
    _, microbatches, stages = zip(*chain(*placed), strict=True)
    return Schedule(1 + max(stages), 1 + max(microbatches), placed)


class Instruction(NamedTuple):
    """An action in a run of many batches. Its numbers count from the start of the run.

    A step is for all of a worker's stages. It carries the worker's number and the batch's last micro-batch.
    """

    kind: Kind
    microbatch: int
    stage: int
    batch: int  # a batch's gradient is applied to the weight version of the same number
    position: int  # of the micro-batch in its batch
    forward_version: int  # how many updates the weights of the micro-batch's forward have seen
    behind: bool = False  # whether those were no longer the newest weights, even at the forward

    @property
    def delay(self) -> int:
        return self.batch - self.forward_version

    @property
    def matching_backward(self) -> "Instruction":
        """The backward pass that goes with this forward."""
        return Instruction(Kind.BACKWARD, *self[1:])

    def event(self, worker: int, start: float, end: float, *measured: Any) -> Event:
        """The record of having run this. `measured` gives the event's last fields, which only a real run knows."""
        newest = self.forward_version + self.behind if self.kind == Kind.FORWARD else self.batch
        kind, microbatch, stage, batch, *_ = self
        return Event(kind, microbatch, stage, batch, worker, start, end, newest, self.delay, *measured)

    def __str__(self) -> str:
        return str(Action(self.kind, self.microbatch))


class InstructionStream:
    """Unrolls one worker's actions under a synchronous schedule: all the passes of a batch, and then the step."""

    def __init__(self, schedule: Schedule, worker: int, first_batch: int = 0) -> None:
        self.schedule = schedule
        self.worker = worker
        self.first_batch = first_batch
        self.batches = first_batch
        self.microbatches = first_batch * schedule.microbatches

    def add_batch(self, size: int) -> list[Instruction]:
        """Announce another batch, of `size` micro-batches. Returns the instructions that can now be issued."""
        step = self._instruction(Kind.STEP, self.worker, size - 1, version=self.batches)
        instructions = self._arrange(size, step)
        self.batches += 1
        self.microbatches += size
        return instructions

    def flush(self) -> list[Instruction]:
        """Announce that no more batches will come. Returns the instructions that remain."""
        return []

    def _arrange(self, size: int, step: Instruction) -> list[Instruction]:
        # A short batch drops the micro-batches that it lacks. Dropping work cannot cause a deadlock.
        passes = [
            self._instruction(action.kind, action.stage, action.microbatch, version=self.batches)
            for action in self.schedule.actions[self.worker]
            if action.microbatch < size
        ]
        return [*passes, step]

    def _instruction(self, kind: Kind, stage: int, position: int, version: int) -> Instruction:
        return Instruction(kind, self.microbatches + position, stage, self.batches, position, version)


class AsynchronousStream(InstructionStream):
    """1F1B with one warm-up for the whole run, and no flush: a backward runs only to make room for a forward.

    A list of actions for one batch cannot express that, so the order comes from a rule, with one stage on
    each worker. Under "2bw" a batch stays on the weight version on which it began, even after a newer one has
    come.
    """

    def __init__(self, schedule: Schedule, worker: int, first_batch: int = 0) -> None:
        super().__init__(schedule, worker, first_batch)
        self.version = first_batch  # the steps so far
        self.in_flight: deque[tuple[Instruction, Instruction]] = deque()  # forwards, with their batch's step
        self.warmup = schedule.stages - 1 - worker  # a forward for each stage ahead keeps them all busy
        if schedule.max_delay is not None and schedule.microbatches == 1:
            # With one micro-batch to a batch, each warm-up forward adds one update of delay. To cap warm-ups of
            # 5 4 3 2 1 0 at 2, scale them to 2 2 1 1 0 0. Neighbours with equal warm-ups have to take turns, so
            # clipping them to 2 2 2 2 1 0 would leave only one of the first four stages working at a time.
            self.warmup = self.warmup * min(schedule.max_delay + 1, schedule.stages) // schedule.stages

    def _arrange(self, size: int, step: Instruction) -> list[Instruction]:
        instructions = []
        while self.schedule.max_delay is not None and self.batches - self.version > self.schedule.max_delay:
            instructions += self._oldest_backward()
        for position in range(size):
            forward = self._instruction(Kind.FORWARD, self.worker, position, self.version)
            if self.schedule.double_buffered and self.version == self.batches > self.first_batch:
                forward = forward._replace(forward_version=self.version - 1, behind=True)
            instructions.append(forward)
            self.in_flight.append((forward, step))
            if len(self.in_flight) > self.warmup:
                instructions += self._oldest_backward()
        return instructions

    def flush(self) -> list[Instruction]:
        """The cool-down: the backwards of the micro-batches that are still in flight."""
        return [instruction for _ in range(len(self.in_flight)) for instruction in self._oldest_backward()]

    def _oldest_backward(self) -> list[Instruction]:
        """The backward of the oldest micro-batch in flight, and the step if that completes a batch."""
        forward, step = self.in_flight.popleft()
        if forward.microbatch != step.microbatch:
            return [forward.matching_backward]
        self.version += 1
        return [forward.matching_backward, step]


class EvaluationStream(InstructionStream):
    """Forward passes alone. A step changes no weights: it is where worker 0 waits for a batch to leave the pipeline.

    Without that wait, worker 0 could fill the memory with activations. It comes late, so that all stages stay busy.
    """

    def __init__(self, schedule: Schedule, worker: int, first_batch: int = 0) -> None:
        super().__init__(schedule, worker, first_batch)
        self.late_steps: deque[Instruction] = deque()
        self.lag = schedule.workers if worker == 0 else 0

    def _arrange(self, size: int, step: Instruction) -> list[Instruction]:
        forwards = [
            self._instruction(Kind.FORWARD, stage, position, version=self.batches)
            for position in range(size)
            for stage in self.schedule.stages_of(self.worker)
        ]
        self.late_steps.append(step)
        return [*forwards, self.late_steps.popleft()] if len(self.late_steps) > self.lag else forwards

    def flush(self) -> list[Instruction]:
        return [self.late_steps.popleft() for _ in range(len(self.late_steps))]
