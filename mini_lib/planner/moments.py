"""Count what a stage holds at each moment of a schedule.

The things counted are the `Parts` that `parts.py` sizes. A moment such as `Parts(weights=1, graph=3, backward=1)`
says that the stage holds its weights and three micro-batches' graphs, while a backward pass is at its peak.
"""

from collections.abc import Iterator
from itertools import zip_longest
from operator import add

from mini_lib.planner.parts import Parts
from mini_lib.schedule import Event, Kind, Schedule
from mini_lib.schedule.timeline import take_turns


class Progress:
    """How far one stage has got. Micro-batches are known by their numbers."""

    def __init__(self) -> None:
        self.forward: dict[int, Event] = {}
        self.latest: set[int] = set()  # the micro-batch of the latest forward, if there has been one
        self.replays: set[int] = set()  # their forward kept no graph, and is to be recomputed
        self.backward: set[int] = set()
        self.in_flight: set[int] = set()  # their weight gradients are still to be computed
        self.kept: set[int] = set()  # under "2bw", the version that waits for the next batch
        self.delays: list[int] = []  # of the gradients that wait for the step

    def stashed(self, microbatches: set[int]) -> int:
        """How many copies of the weights these micro-batches need."""
        return len({version for version, delay in self.versions(microbatches) if delay} | self.kept)

    def versions(self, microbatches: set[int]) -> set[tuple[int, int]]:
        """The (weight version, delay) of these micro-batches' forwards. A borrower gets a tied weight for each."""
        forwards = [self.forward[microbatch] for microbatch in microbatches]
        return {(forward.batch - forward.delay, forward.delay) for forward in forwards}

    def run(self, event: Event, replay: bool, split: bool) -> Iterator[Parts]:
        """Record an action, and yield what it adds to the parts held, at each point at which it may peak."""
        microbatch = event.microbatch
        if event.kind == Kind.STEP:
            yield Parts(step=1)
            self.delays.clear()
            return
        if event.kind == Kind.FORWARD:
            yield Parts(bare_forward=replay, forward=not replay)
            if replay:
                self.replays.add(microbatch)
            return
        if event.kind == Kind.BACKWARD:
            self.backward.add(microbatch)
            if replay:
                yield Parts(forward=1)
            if split:
                yield Parts(graph=1, split_backward=event.stage > 0)
                return
        if split and event.stage > 0:
            yield Parts(graph=1, largest_gradient=1) if self.delays else Parts(graph=1, weight_pass=1)
        elif event.delay:  # the gap is measured, and the gradients land on the stash before they are added
            yield Parts(graph=not replay, gradients=1)
            yield Parts(backward=1)
            yield Parts(gradients=1, largest_gradient=1, output=1, input_gradient=1)
            yield Parts(gradients=1, remedy_scratch=1, output=1, input_gradient=1)
        else:
            yield Parts(accumulating_backward=1) if self.delays else Parts(backward=1)
        self.in_flight.remove(microbatch)
        self.delays.append(event.delay)


def recomputed_forwards(schedule: Schedule, stage: int) -> set[int]:
    """The micro-batches of a batch whose forward `recompute=True` repeats: all those whose backward is not next."""
    instructions = schedule.unroll(schedule.worker_of[stage]).add_batch(schedule.microbatches)
    return {
        instruction.microbatch
        for instruction, following in zip_longest(instructions, instructions[1:])
        if (instruction.kind, instruction.stage) == (Kind.FORWARD, stage)
        and following != instruction.matching_backward
    }


def moments(schedule: Schedule, recomputed: list[set[int]], local: bool) -> list[set[tuple[int, ...]]]:
    """For each stage, the counts of its `Parts` whenever its memory may peak. `local` puts all in one process.

    The order in which the workers take turns decides how long each message lives.
    """
    stages = [Progress() for _ in recomputed]
    found: list[set[tuple[int, ...]]] = [set() for _ in stages]
    until_steady = 3 + 2 * schedule.stages // schedule.microbatches if schedule.asynchronous else 1
    for event in take_turns(schedule, until_steady, lowest_first=True):
        microbatch = event.microbatch
        for index in schedule.stages_of(event.worker) if event.kind == Kind.STEP else [event.stage]:
            stage = stages[index]
            if event.kind == Kind.FORWARD:
                stage.forward[microbatch], stage.latest = event, {microbatch}
                stage.in_flight.add(microbatch)
            elif event.kind == Kind.STEP and schedule.double_buffered:
                stage.kept = {event.batch}
            held = _held(schedule, stages, index, microbatch, local or schedule.workers == 1)
            replay = microbatch % schedule.microbatches in recomputed[index]
            for peak in stage.run(event, replay, schedule.is_split(event)):
                found[index].add(tuple(map(add, held, peak)))
    return found


def _held(schedule: Schedule, stages: list[Progress], index: int, microbatch: int, local: bool) -> Parts:
    """Count the parts that stage `index` holds between actions, leaving out the graph of `microbatch`."""
    stage, owner = stages[index], stages[0]  # stage 0 is assumed to own every tied weight
    in_flight, has_gradients = stage.in_flight, bool(stage.delays)
    deferred = in_flight & stage.backward if index > 0 else set()
    without_graph = stage.replays - stage.backward
    loans = owner.versions(in_flight | stage.latest)
    held = Parts(
        weights=1,
        optimizer_state=1,
        input=len(in_flight),
        stash=stage.stashed(in_flight),
        # A stage on the owner's own worker needs no copy, unless that has to be an older version.
        borrowed_weights=schedule.asynchronous or schedule.worker_of[index] != 0,
        borrowed_stash=len(loans) - 1,  # the newest is counted above
        frozen_stash=len(loans) - 1,
        gradients=has_gradients,
        borrowed_gradients=has_gradients and not schedule.asynchronous,  # or they are sent back at once
        penalties=any(stage.delays),
        graph=len(in_flight - without_graph - {microbatch}),
        buffers=len(stage.replays & in_flight),
        forks=len(deferred),
        input_gradient=len(deferred),
    )
    # Between processes a message is copied, and each end frees its own copy. In one process the two ends share
    # a tensor, which counts for both until both have let it go.
    if local and index + 1 < len(stages):
        following = stages[index + 1]
        held.output = len(stage.replays - (following.backward - following.in_flight))
    if local and index > 0:
        held.input_gradient = len(stage.backward & (stages[index - 1].in_flight | in_flight))
    if local and schedule.asynchronous:
        held.borrowed_stash = owner.stashed(stage.forward.keys() & owner.in_flight)
        held.frozen_stash = sum(delay > 0 for _, delay in loans)  # the first loan is no copy
        held.borrowed_gradients = len(stage.backward - owner.backward)
        # The last stage keeps what it has borrowed until it gets another.
        held.lent_stash = stage.stashed(in_flight | stages[-1].latest) - held.stash
    return held
