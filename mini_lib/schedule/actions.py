"""The actions that a schedule is made of, and the events that running them leaves (chapter 4)."""

from collections.abc import Container, Iterable
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT = "weight"  # the weight gradients, where a schedule splits them off the backward pass
    STEP = "step"


PASSES = (Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT)  # in the order in which a micro-batch has them


class Action(NamedTuple):
    """One thing for a worker to do with a micro-batch. As text it reads F0, B0 or W0."""

    kind: Kind
    microbatch: int
    stage: int = -1  # when left out, the stage with the same number as the worker

    def __str__(self) -> str:
        return "step" if self.kind == Kind.STEP else f"{self.kind[0].upper()}{self.microbatch}"


WorkerActions = list[list[Action]]  # for each worker, its actions in order


class Event(NamedTuple):
    """An instruction that has run, for real or in the simulator. Numbers count from the start of the run."""

    kind: Kind
    microbatch: int
    stage: int
    batch: int
    worker: int
    start: float
    end: float
    version: int  # how many updates the stage's newest weights had seen
    delay: int  # updates between this micro-batch's forward and the update that it joins
    gap: float | None = None  # of a backward: root mean square of (weights now - weights at forward)
    bytes: int = 0  # sent to the neighbouring stage
    replica: int = 0
    skipped: bool = False  # of a step: float16 overflowed, so the weights stayed as they were
    rate: float | None = None  # of a step: the learning rate of the stage's first parameter group
    gradient_norm: float | None = None  # of a step: the stage's own, before clipping


def split_backwards(actions: Iterable[Action | Event]) -> set[tuple[int, int]]:
    """The (stage, micro-batch) of each backward whose weight gradients are deferred to a W action."""
    return {(action.stage, action.microbatch) for action in actions if action.kind == Kind.WEIGHT}


def change_in_held(action: Action | Event, splits: Container[tuple[int, int]]) -> int:
    """How an action changes the number of micro-batches whose activations its worker holds: by 1, 0 or -1."""
    release = Kind.WEIGHT if (action.stage, action.microbatch) in splits else Kind.BACKWARD
    return (action.kind == Kind.FORWARD) - (action.kind == release)
