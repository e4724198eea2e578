"""The built-in schedules (chapter 4). Each is a function from (stages, micro-batches) to every worker's actions.

Most differ only in how many forwards a stage runs before its first backward. For stage 0 of 3:

    turn          0       1       2       3       4       5       6       7
    sequential    F0 B0   F1 B1   F2 B2   F3 B3
    1f1b          F0      F1      F2 B0   F3 B1      B2      B3
    gpipe         F0      F1      F2      F3         B0      B1      B2      B3

So each of those is a formula: in which turns does a stage run the forward and the backward of micro-batch m?
`v_shaped.py` has three more. To add one, write such a function and list it in `SCHEDULES`.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from mini_lib.checks import check_choice, check_count
from mini_lib.schedule.actions import PASSES, Action, WorkerActions
from mini_lib.schedule.typed import check_schedule, check_size, looks_typed, read_schedule
from mini_lib.schedule.unroll import Schedule, schedule_of
from mini_lib.schedule.v_shaped import dualpipe_v, v_half, zb_v

MOST_STAGES_PER_WORKER = 8  # for a schedule whose name does not say


def sequential(stages: int, microbatches: int) -> WorkerActions:
    """Each micro-batch finishes its forward and its backward before the next starts, so no stages overlap."""
    return _in_turns(stages, stages, microbatches, lambda stage, m: (m, m))


def gpipe(stages: int, microbatches: int) -> WorkerActions:
    """GPipe: all the forwards, and then all the backwards."""
    return _in_turns(stages, stages, microbatches, lambda stage, m: (m, m + microbatches))


def one_forward_one_backward(stages: int, microbatches: int) -> WorkerActions:
    """1F1B: a warm-up forward for each later stage, and then a forward and a backward in turn."""
    return _in_turns(stages, stages, microbatches, lambda stage, m: (m, m + stages - 1 - stage))


def zero_bubble(stages: int, microbatches: int) -> WorkerActions:
    """ZB-H1: 1F1B with the weight gradients deferred to the turn of stage 0's backward, to fill the cool-down."""
    return _in_turns(
        stages, stages, microbatches, lambda stage, m: (m, m + stages - 1 - stage, m + stages - 1)
    )


def interleaved(stages: int, microbatches: int, chunks: int = 2) -> WorkerActions:
    """Interleaved 1F1B: the stages are dealt to the workers in turn, so that each has `chunks` of them."""
    workers = math.ceil(stages / chunks)

    def turns(stage: int, m: int) -> tuple[int, int]:
        chunk, worker = divmod(stage, workers)
        warmup = 2 * (workers - 1 - worker) + (chunks - 1) * workers
        # A round of `workers` micro-batches visits each chunk in turn. Backwards reverse that.
        first = m + m // workers * workers * (chunks - 1)
        return first + chunk * workers, first + (chunks - 1 - chunk) * workers + warmup

    return _in_turns(stages, workers, microbatches, turns)


def breadth_first(stages: int, microbatches: int, chunks: int = 2) -> WorkerActions:
    """GPipe with interleaved stages: a chunk sees every micro-batch before the next sees any (Lamy-Poirier 2023)."""

    def turns(stage: int, m: int) -> tuple[int, int]:
        forward = stage * microbatches + m
        return forward, 2 * stages * microbatches - forward  # the backwards mirror the forwards

    return _in_turns(stages, math.ceil(stages / chunks), microbatches, turns)


def _in_turns(
    stages: int, workers: int, microbatches: int, turns: Callable[[int, int], tuple[int, ...]]
) -> WorkerActions:
    """Deal the stages to the workers, and order each worker's actions by their turns.

    `turns(stage, microbatch)` gives the turns of the forward, the backward and, if that is split, the weight
    gradients. Within a turn they run in that order.
    """
    timetable = []
    for stage, microbatch in product(range(stages), range(microbatches)):
        for order, turn in enumerate(turns(stage, microbatch)):
            timetable.append((turn, order, Action(PASSES[order], microbatch, stage)))
    by_worker: WorkerActions = [[] for _ in range(workers)]
    for _, _, action in sorted(timetable):
        by_worker[action.stage % workers].append(action)
    return by_worker


SCHEDULES: dict[str, Callable[..., WorkerActions]] = {
    "sequential": sequential,
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "breadth-first": breadth_first,
    "zero-bubble": zero_bubble,
    "zb-v": zb_v,
    "v-half": v_half,
    "dualpipe-v": dualpipe_v,
    "async": one_forward_one_backward,  # a lone batch runs as in 1F1B; `AsynchronousStream` overlaps several
    "2bw": one_forward_one_backward,
}
CHUNKED = ("interleaved", "breadth-first")  # "interleaved:4" gives each worker four chunks
ASYNCHRONOUS = ("async", "2bw")


def read_name(name: str, argument: str = "schedule") -> tuple[str, int | None]:
    """Split a schedule's name into its key in `SCHEDULES` and its chunks for each worker, or None.

    >>> read_name("interleaved:4"), read_name("zb-v")
    (('interleaved', 4), ('zb-v', None))
    """
    base, colon, chunks = name.partition(":") if isinstance(name, str) else (name, "", "")
    check_choice(argument, base, SCHEDULES)
    if colon and not (base in CHUNKED and re.fullmatch(r" *[1-9][0-9]{0,3} *", chunks)):
        raise ValueError(
            f"Cannot read {argument} {name!r}. Only {' and '.join(map(repr, CHUNKED))} take a number, the chunks "
            'for each worker, from 1 to 9999: "interleaved:4".'
        )
    return base, int(chunks) if colon else None


def make_schedule(
    schedule: str | Schedule | Sequence[str | Sequence[Action]],
    stages: int | None = None,
    microbatches: int | None = None,
    max_delay: int | None = None,
) -> Schedule:
    """Build a schedule by name, or read your own from a line or a list of actions for each worker, and check it.

    >>> print(make_schedule("1f1b", stages=2, microbatches=3))
    F0 F1 B0 F2 B1 B2
    F0 B0 F1 B1 F2 B2
    >>> make_schedule(["f0, f1, b1, b0", "F0 F1 B1 B0"]).microbatches
    2
    """
    name = schedule.strip().lower() if isinstance(schedule, str) and not looks_typed(schedule) else None
    if max_delay is not None:
        check_count("max_delay", max_delay, least=0)
        if name != "async":
            raise ValueError(
                'max_delay applies to schedule="async" alone. Leave it out, or use that schedule.'
            )
    if name is not None:
        base, chunks = read_name(name)
        microbatches = 1 if microbatches is None else microbatches
        check_size(stages, microbatches)
        make_actions = partial(SCHEDULES[base], chunks=chunks) if chunks else SCHEDULES[base]
        made = replace(
            schedule_of(make_actions(stages, microbatches)),
            asynchronous=name in ASYNCHRONOUS,
            max_delay=1 if name == "2bw" else max_delay,
            double_buffered=name == "2bw",
        )
    else:
        made = schedule if isinstance(schedule, Schedule) else read_schedule(schedule)
    check_schedule(made)
    for argument, asked in {"stages": stages, "microbatches": microbatches}.items():
        found = getattr(made, argument)
        if asked not in (None, found):
            raise ValueError(
                f"schedule is written for {argument}={found}, but {argument}={asked}. Make them agree."
            )
    return made


def stages_for(name: str, workers: int) -> int:
    """The most stages that a named schedule places on that many workers.

    >>> stages_for("1f1b", workers=4), stages_for("interleaved", workers=4)
    (4, 8)
    """
    base, chunks = read_name(name)
    check_count("workers", workers)
    return workers * (chunks or _stages_per_worker(SCHEDULES[base]))


@cache  # the planner asks once for each of its candidates
def _stages_per_worker(make_actions: Callable[..., WorkerActions]) -> int:
    """The most stages that a schedule puts on a single worker."""
    return max(stages for stages in range(1, MOST_STAGES_PER_WORKER + 1) if len(make_actions(stages, 1)) == 1)
