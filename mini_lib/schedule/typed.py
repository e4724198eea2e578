"""Read a schedule that someone has typed, and refuse any that cannot run (chapter 4)."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, product
from typing import Any

from mini_lib.checks import check_count
from mini_lib.schedule.actions import PASSES, Action, Kind
from mini_lib.schedule.timeline import simulate
from mini_lib.schedule.unroll import Schedule, schedule_of

MOST_FORWARDS = 2**18  # in one batch
MAX_ACTIONS = 100_000  # in a typed schedule
KINDS = dict(zip("fbw", PASSES, strict=True))
WORD = re.compile(r"([fbw])([0-9]{1,6})(?:@([0-9]{1,6}))?", re.IGNORECASE)
LABEL = re.compile(r"^[\s\ufeff]*(?:stage|worker)\s*([0-9]+)\s*:", re.IGNORECASE)
FORMAT = (
    "Give each worker a line of actions such as F0 F1 B0 B1: F is a forward, B a backward, W a deferred "
    "weight gradient, and F0@2 runs on stage 2."
)


def looks_typed(text: str) -> bool:
    """Whether `text` spells out actions, rather than naming a schedule."""
    return re.search(r"\b[fbw][0-9]", text, re.IGNORECASE) is not None


def read_schedule(source: Any) -> Schedule:
    """Read a schedule from text, or from a list that has a line of text or a list of actions for each worker."""
    lines = source.splitlines() if isinstance(source, str) else source
    if not isinstance(lines, Sequence) or not all(isinstance(line, Sequence) for line in lines):
        raise TypeError(f"schedule must be a name, text or a list of lines; got {source!r}. {FORMAT}")
    if not 0 < sum(len(_words(line)) for line in lines) <= MAX_ACTIONS:
        raise ValueError(f"schedule must have between 1 and {MAX_ACTIONS:,} actions. {FORMAT}")
    by_worker = []
    for worker, line in enumerate(filter(_words, lines)):
        label = LABEL.match(str(line))
        if label and int(label[1]) != worker:
            raise ValueError(
                f"Worker {worker}'s line of schedule is labelled {label[0]!r}. "
                "Numbering starts at 0: list the workers in order."
            )
        by_worker.append([_action(word, worker) for word in _words(line)])
    for noun, field in (("micro-batch", "microbatch"), ("stage", "stage")):
        if min(getattr(action, field) for action in chain(*by_worker)) == 1:
            raise ValueError(
                f"The first {noun} in schedule is number 1. Numbering starts at 0, so take 1 from each."
            )
    return schedule_of(by_worker)


def check_schedule(schedule: Schedule) -> None:
    """Raise a `ValueError` if the schedule is too large, misplaces a stage, is incomplete or deadlocks."""
    check_size(schedule.stages, schedule.microbatches)
    for worker, actions in enumerate(schedule.actions):
        for action in actions:
            if schedule.worker_of[action.stage] != worker:
                raise ValueError(
                    f"schedule puts stage {action.stage} on two workers. Keep each stage on one."
                )
        if schedule.worker_of.get(worker) != worker:  # that stage's number stands for the worker in its steps
            raise ValueError(f"Worker {worker} of schedule must run stage {worker}. Reorder the lines.")
    _check_complete(schedule)
    simulate(schedule)  # raises on a deadlock


def check_size(stages: Any, microbatches: int) -> None:
    check_count("stages", stages)
    check_count("microbatches", microbatches)
    check_count("stages times microbatches", int(stages) * int(microbatches), most=MOST_FORWARDS)


def _words(line: Sequence[Any]) -> Sequence[Any]:
    """Split a line into its actions, leaving out any label and comment."""
    if not isinstance(line, str):
        return line
    return re.findall(r"[^\s,;\ufeff]+", LABEL.sub("", line.partition("#")[0]))


def _action(word: Any, worker: int) -> Action:
    if isinstance(word, Action) and word.stage >= 0:
        word = f"{word}@{word.stage}"
    match = WORD.fullmatch(str(word))
    if not match:
        raise ValueError(f"Cannot read {str(word)[:40]!r} in worker {worker}'s line of schedule. {FORMAT}")
    return Action(KINDS[match[1].lower()], int(match[2]), int(match[3] or worker))


def _check_complete(schedule: Schedule) -> None:
    counts = Counter(chain(*schedule.actions))
    for stage, microbatch, kind in product(range(schedule.stages), range(schedule.microbatches), PASSES):
        action = Action(kind, microbatch, stage)
        if counts[action] > 1:
            raise ValueError(f"In schedule, stage {stage} repeats {action}. Keep one of them.")
        if counts[action] == 0 and kind != Kind.WEIGHT:  # without a W, the backward is whole
            raise ValueError(
                f"In schedule, stage {stage} omits {action}, so what waits for it would wait for ever. Add it."
            )
