"""Schedules that fold the model into a V (chapter 6): down the workers and back up, with two stages on each.

    worker 0    stage 0             stage 5
    worker 1      stage 1         stage 4
    worker 2        stage 2 --> stage 3

Early stages hold their activations for long and late ones briefly, so pairing them evens out the memory. The
backward pass also starts on worker 0, which would otherwise wait longest for it.

A worker's actions are written as a pattern of letters: small ones for its stage on the way down, and capitals for
its stage on the way up. Each letter takes the next micro-batch. f is a forward, b and w are the two halves of a
split backward, and x is a whole backward. `above` and `below` count the workers on either side in the diagram.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count

from mini_lib.schedule.actions import Action, Kind, WorkerActions
from mini_lib.schedule.greedy import pull_earlier
from mini_lib.schedule.timeline import Costs
from mini_lib.schedule.typed import KINDS


def zb_v(stages: int, microbatches: int) -> WorkerActions:
    """ZB-V (Qi et al. 2024). It needs as much memory as 1F1B, and a worker idles only before its first forward."""

    def pattern(workers: int, above: int, below: int) -> str:
        warm_up = "f" * (2 * below + 1) + "Ff" * above + "FBW" * (below + 1)
        steady = "fbwFBW" * max(microbatches - workers, workers - 1)
        cool_down = "bB" * above + "bw" * (below + 1) + "W" * above + "w" * above
        return warm_up + steady + cool_down

    return _expand(pattern, stages, microbatches)


def dualpipe_v(stages: int, microbatches: int) -> WorkerActions:
    """DeepSeek's DualPipeV. Each forward is paired with a whole backward of the worker's other stage."""

    def pattern(workers: int, above: int, below: int) -> str:
        warm_up = "ff" * below + "fF" * (above + 1) + "BWF" * below
        steady = "fXFx" * (max(microbatches - 2 * workers, 0) + above + 1) + "XFx" * below
        whole, split = ("Xx" * workers)[: above + 1], ("Bb" * 2 * workers)[above + 1 : 2 * (above + 1)]
        weights = split.replace("B", "W").replace("b", "w") + "w" * below
        cool_down = whole + split + "".join(f"{weight}b" for weight in weights[:below]) + weights[below:]
        return warm_up + steady + cool_down

    return _expand(pattern, stages, microbatches)


def v_half(stages: int, microbatches: int) -> WorkerActions:
    """V-Half (Qi et al. 2024), which needs about half of 1F1B's memory. Its pattern repeats every six time slots."""

    def pattern(workers: int, above: int, below: int) -> str:
        turn = 3 * workers + (3 if workers % 2 == 0 else 0)  # or two passes would want one slot
        down, up = 2 * above, 3 * workers - 2 - above
        slots = {"f": down, "F": up, "B": turn + down - 1, "b": turn + up}
        for weight, backward in ("WB", "wb"):
            taken = {slot % 6 for slot in slots.values()}
            slots[weight] = next(slot for slot in count(slots[backward]) if slot % 6 not in taken)
        repeated = [
            (slot + 6 * microbatch, letter)
            for letter, slot in slots.items()
            for microbatch in range(microbatches)
        ]
        return "".join(letter for _, letter in sorted(repeated))

    # The pattern leaves bubbles in the warm-up and the cool-down.
    held = 2 * math.ceil((math.ceil(stages / 2) + 1) / 2)
    return pull_earlier(_expand(pattern, stages, microbatches), Costs(), held)


def _expand(pattern: Callable[[int, int, int], str], stages: int, microbatches: int) -> WorkerActions:
    """Turn `pattern(workers, above, below)` into each worker's actions.

    A pattern may cover more micro-batches or stages than there are. Those actions are dropped, which cannot
    cause a deadlock.
    """
    workers, by_worker = math.ceil(stages / 2), []
    for worker in range(workers):
        actions = []
        numbers: defaultdict[tuple[Kind, int], Iterator[int]] = defaultdict(count)
        deferred: defaultdict[int, deque[int]] = defaultdict(deque)
        for letter in pattern(workers, worker, workers - 1 - worker):
            stage = worker if letter.islower() else 2 * workers - 1 - worker
            kind = KINDS.get(letter.lower(), Kind.BACKWARD)
            microbatch = deferred[stage].popleft() if kind == Kind.WEIGHT else next(numbers[kind, stage])
            if letter in "bB":
                deferred[stage].append(microbatch)
            if microbatch < microbatches and stage < stages:
                actions.append(Action(kind, microbatch, stage))
        by_worker.append(actions)
    return by_worker
