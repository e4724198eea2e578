"""Fill a schedule's bubbles (chapter 6): a worker that would wait runs one of its later actions instead.

This is the Zero Bubble paper's greedy rule: forwards and backwards first, as far as memory allows, and weight
gradients in the gaps. An action is only moved earlier once it is ready, so the result cannot deadlock.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice

from mini_lib.schedule.actions import Action, Kind, WorkerActions, change_in_held
from mini_lib.schedule.timeline import Clock, Costs
from mini_lib.schedule.unroll import Schedule, schedule_of


def pull_earlier(
    rows: Sequence[Sequence[Action]], costs: Costs, held: int, patience: float = 0.0
) -> WorkerActions:
    """Reorder each worker's actions so that it waits less.

    No worker holds the activations of more than `held` micro-batches, unless it did before. A worker does not
    start a weight gradient if a forward or a backward is due within `patience` times that gradient's
    duration.
    """
    schedule = schedule_of(rows)
    clock = Clock(schedule, costs)
    todo = [OrderedDict.fromkeys(actions) for actions in schedule.actions]
    done: WorkerActions = [[] for _ in rows]
    room = [held] * schedule.workers  # how many more micro-batches each worker may hold
    turns = [(0.0, worker) for worker in range(schedule.workers)]  # a heap of when a worker may have work
    while turns:
        now, worker = heappop(turns)
        if now < clock.free[worker] or not todo[worker]:
            continue
        upcoming = _next_of_each_kind(todo[worker], room[worker], schedule)
        starts = {action: max(now, clock.ready_at(action)) for action in upcoming}
        action = _choose(starts, clock, patience)
        if starts[action] > now:
            if starts[action] < math.inf:  # choose again then, since something else may come up
                heappush(turns, (starts[action], worker))
            continue
        clock.run(action, now)
        del todo[worker][action]
        done[worker].append(action)
        room[worker] -= change_in_held(action, schedule.splits)
        heappush(turns, (clock.free[worker], worker))
        receiver = schedule.receiver(action)
        if receiver is not None:
            heappush(turns, (now, receiver))
    return done


def _next_of_each_kind(actions: Iterable[Action], room: int, schedule: Schedule) -> Iterator[Action]:
    """Yield a worker's next action of each kind on each of its stages.

    A forward may overtake other actions only if there is room for its activations all along the way.
    """
    seen, least_room = set(), room
    for position, action in enumerate(islice(actions, 6 * schedule.stages)):  # further ahead, little is ready
        has_room = action.kind != Kind.FORWARD or least_room > 0 or position == 0
        if has_room and (action.kind, action.stage) not in seen:
            yield action
        seen.add((action.kind, action.stage))
        room -= change_in_held(action, schedule.splits)
        least_room = min(least_room, room)


def _choose(starts: dict[Action, float], clock: Clock, patience: float) -> Action:
    """Pick the action that can start first. In a tie, weight gradients go last, and otherwise the order is kept."""
    next_pass = min(
        (start for action, start in starts.items() if action.kind != Kind.WEIGHT), default=math.inf
    )
    in_time = [
        action
        for action, start in starts.items()
        if action.kind != Kind.WEIGHT or start + patience * clock.duration(action) <= next_pass
    ]
    return min(in_time, key=lambda action: (starts[action], action.kind == Kind.WEIGHT))
