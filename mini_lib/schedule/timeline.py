"""The simulator: from a schedule and the cost of each action to when everything runs (chapter 4)."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate
from numbers import Real
from operator import attrgetter
from statistics import median_low
from typing import SupportsFloat

from mini_lib.checks import check_count
from mini_lib.schedule.actions import Action, Event, Kind, change_in_held, split_backwards
from mini_lib.schedule.unroll import Instruction, Schedule

Table = dict[str, list[float]]  # each field of `Costs`, for each stage
MOST_SIMULATED = 2**22  # forwards, over all stages and batches


class DeadlockError(ValueError):
    """Every worker that has work left waits for something that cannot happen."""

    events: Sequence[Event] = ()  # what ran until then
    left: Sequence[Event] = ()  # each worker's remaining actions, timed as if nothing had to wait
    waits: Sequence[tuple[Action, Action]] = ()  # each stuck action, with the action that it waits for
    cycle: Sequence[int] = ()  # the workers that wait in a circle. Any others only wait for those.


@dataclass(frozen=True)
class Costs:
    """How long actions take, in any one unit. Each is one number, or one for each stage."""

    forward: float | Sequence[float] = 1.0
    backward: float | Sequence[float] = 2.0  # input and weight gradients together
    step: float | Sequence[float] = 0.0
    transfer: float | Sequence[float] = 0.0  # across the cut after the stage, in either direction
    weight_share: float | Sequence[float] = 0.5  # the fraction of the backward that computes weight gradients
    split_overhead: float | Sequence[float] = 0.0  # how much longer a backward takes when it is split in two

    @classmethod
    def measured(cls, events: Iterable[Event]) -> "Costs":
        """Each stage's median times in a real run. To know `split_overhead`, it needs backwards of both kinds."""
        events, times = list(events), defaultdict(list)
        if not events:
            raise ValueError("events is empty. Pass those of a run, as in pipe.fit(batches).events.")
        split = split_backwards(events)
        for event in events:
            is_first_half = event.kind == Kind.BACKWARD and (event.stage, event.microbatch) in split
            times["input" if is_first_half else event.kind, event.stage].append(event.end - event.start)
        by_stage = []
        for stage in range(1 + max(event.stage for event in events)):
            medians = (median_low(times[kind, stage] or [0.0]) for kind in (*Kind, "input"))
            forward, whole, weight, step, first_half = medians
            halves = first_half + weight
            backward = whole or halves
            weight_share = weight / halves if halves else 0.5
            by_stage.append((forward, backward, step, weight_share, max(0.0, halves - backward)))
        forwards, backwards, steps, weight_shares, overheads = map(list, zip(*by_stage, strict=True))
        return cls(forwards, backwards, steps, weight_share=weight_shares, split_overhead=overheads)

    def per_stage(self, stages: int) -> Table:
        """Check the costs, and return each field as a list with one number for each stage."""
        table = {}
        for name, cost in vars(self).items():
            limit = 1 if name == "weight_share" else math.inf
            plain = cost.tolist() if hasattr(cost, "tolist") else cost  # an array or a tensor
            table[name] = values = list(plain) if isinstance(plain, Sequence) else [plain] * stages
            finite = all(isinstance(number, SupportsFloat) and math.isfinite(number) for number in values)
            if len(values) != stages or not finite or min(values) < 0 or max(values) > limit:
                raise ValueError(
                    f"costs.{name} must be one number from 0 to {limit}, or {stages}; got {cost!r}."
                )
        return table


@dataclass(frozen=True)
class Timeline:
    """The events of a simulated or a real run, and the figures that follow from them."""

    events: list[Event]

    @property
    def workers(self) -> int:
        return 1 + max(event.worker for event in self.events)

    @property
    def duration(self) -> float:
        return max(event.end for event in self.events) - min(event.start for event in self.events)

    @property
    def bubble(self) -> float:
        """The fraction of all the workers' time that is idle."""
        busy = sum(event.end - event.start for event in self.events)
        return 1 - busy / (self.workers * self.duration) if busy else 0.0

    @property
    def held(self) -> list[int]:
        """For each worker, the most micro-batches whose activations it holds at once, counted per stage."""
        splits = split_backwards(self.events)
        changes = [[0] for _ in range(self.workers)]
        for event in self.events:
            changes[event.worker].append(change_in_held(event, splits))
        return [max(accumulate(own)) for own in changes]


def needs(action: Action | Instruction, stages: int) -> list[Action]:
    """What must have finished before `action` can start."""
    kind, microbatch, stage = action[:3]
    if kind == Kind.FORWARD and stage > 0:
        return [Action(kind, microbatch, stage - 1)]
    if kind == Kind.BACKWARD:
        later = [Action(kind, microbatch, stage + 1)] if stage + 1 < stages else []
        return [Action(Kind.FORWARD, microbatch, stage), *later]
    if kind == Kind.WEIGHT:
        return [Action(Kind.BACKWARD, microbatch, stage)]
    return []


class Clock:
    """Records when each action has ended, and works out from that when another can start.

    A step is for all of a worker's stages, and has the worker's number in place of a stage.
    """

    def __init__(self, schedule: Schedule, costs: Costs) -> None:
        self.schedule, self.table = schedule, costs.per_stage(schedule.stages)
        self.free = [0.0] * schedule.workers
        self.ends: dict[tuple[Kind, int, int], float] = {}

    def ready_at(self, action: Action | Instruction) -> float:
        """The earliest time at which `action` can start. It is infinite until all that the action needs has run."""
        worker_of = self.schedule.worker_of
        worker = worker_of[action.stage]
        ready = self.free[worker]
        for need in needs(action, self.schedule.stages):
            arrival = self.ends.get(need, math.inf)
            if worker_of[need.stage] != worker:
                arrival += self.table["transfer"][min(need.stage, action.stage)]
            ready = max(ready, arrival)
        return ready

    def duration(self, action: Action | Instruction) -> float:
        table, kind, stage = self.table, action.kind, action.stage
        if kind == Kind.STEP:  # a worker steps all its stages at once
            return sum(table["step"][own] for own in self.schedule.stages_of(worker=stage))
        if kind == Kind.FORWARD or not self.schedule.is_split(action):
            return table[kind][stage]
        share = table["weight_share"][stage]
        split_time = table["backward"][stage] + table["split_overhead"][stage]
        return split_time * (share if kind == Kind.WEIGHT else 1 - share)

    def run(self, action: Action | Instruction, start: float, pace: float = 1.0) -> float:
        """Record that `action` starts at `start` and takes `pace` times its usual duration. Returns when it ends."""
        end = start + pace * self.duration(action)
        self.ends[action[:3]] = self.free[self.schedule.worker_of[action.stage]] = end
        return end


def simulate(
    schedule: Schedule, batches: int = 1, costs: Costs | None = None, *, jitter: float = 0.0
) -> Timeline:
    """Start every action as soon as its worker is free and what it needs has arrived.

    With `jitter`, times vary at random by about that fraction, in the same way in every call.

    >>> from mini_lib.schedule import make_schedule
    >>> timeline = simulate(make_schedule("1f1b", stages=4, microbatches=5))
    >>> timeline.duration, timeline.bubble, timeline.held
    (24.0, 0.375, [4, 3, 2, 1])
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must come from make_schedule; got a {type(schedule).__name__}.")
    check_count("batches", batches, most=MOST_SIMULATED // (schedule.stages * schedule.microbatches))
    if not (isinstance(jitter, Real) and 0 <= jitter <= 1):
        raise ValueError(f"jitter must be a number from 0 to 1; got {jitter!r}.")
    return Timeline(sorted(take_turns(schedule, batches, costs, jitter), key=attrgetter("start")))


def take_turns(
    schedule: Schedule,
    batches: int,
    costs: Costs | None = None,
    jitter: float = 0.0,
    lowest_first: bool = False,
) -> list[Event]:
    """Time a run's actions. The workers take turns round by round, and each runs until it has to wait.

    With `lowest_first` the turn goes to the lowest worker that is ready, as under the "local" backend. That
    changes the order of the events, and not their times.
    """
    clock, noise, events = Clock(schedule, costs or Costs()), random.Random(0), []
    todo = [_instructions(schedule, worker, batches) for worker in range(schedule.workers)]
    turns = [(0, worker) for worker in range(schedule.workers)]  # a heap of (round, worker)
    while turns:
        lap, worker = heappop(turns)
        queue = todo[worker]
        while queue:
            start = clock.ready_at(queue[0])
            if start == math.inf:
                break
            instruction = queue.popleft()
            pace = noise.lognormvariate(-(jitter**2) / 2, jitter) if jitter else 1.0  # 1 on average
            events.append(instruction.event(worker, start, clock.run(instruction, start, pace)))
            receiver = schedule.receiver(instruction)
            if receiver is not None:  # no other worker can have been waiting for this action
                heappush(turns, (0 if lowest_first else lap + (receiver <= worker), receiver))
    if any(todo):
        raise _deadlock(events, todo, clock)
    return events


def _instructions(schedule: Schedule, worker: int, batches: int) -> deque[Instruction]:
    """All of a worker's instructions in a run of `batches` batches."""
    stream, instructions = schedule.unroll(worker), []
    for _ in range(batches):
        instructions += stream.add_batch(schedule.microbatches)
    return deque(instructions + stream.flush())


def _deadlock(events: list[Event], todo: list[deque[Instruction]], clock: Clock) -> DeadlockError:
    """The error for a simulation that ran `events`, and is stuck with `todo` left for each worker."""
    waits, awaited, left = [], {}, []
    for worker, queue in enumerate(todo):
        if queue:
            stuck = Action(*queue[0][:3])
            need = next(need for need in needs(stuck, clock.schedule.stages) if need not in clock.ends)
            waits.append((stuck, need))
            awaited[worker] = clock.schedule.worker_of[need.stage]
        end = max(clock.free)
        for instruction in queue:
            start, end = end, end + clock.duration(instruction)
            left.append(instruction.event(worker, start, end))
    cycle = set(awaited)
    for _ in awaited:  # following the waits as many times as there are workers leaves only those in a circle
        cycle = {awaited[worker] for worker in cycle}
    reasons = "; ".join(
        f"stage {stuck.stage} waits at {stuck} for {need} on stage {need.stage}" for stuck, need in waits
    )
    error = DeadlockError(f"The schedule deadlocks: {reasons}. Move an awaited action earlier in its line.")
    error.events, error.left, error.waits, error.cycle = events, left, waits, sorted(cycle)
    return error
