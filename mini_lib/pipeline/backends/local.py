"""Every worker in one process. They hand each other values without a copy, and take turns to run."""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from heapq import heappop, heappush
from typing import Any

import torch
from torch import nn

from mini_lib.comm.base import Comm, Label, PeerStoppedError, T, Task, Topic
from mini_lib.devices import ForkedRng
from mini_lib.pipeline.audit import owners_of
from mini_lib.pipeline.backends.base import Backend, Rank, place
from mini_lib.pipeline.backends.replicas import copy_code
from mini_lib.pipeline.backends.state_sync import StateChanges, StateTracker
from mini_lib.pipeline.backends.user_code import UserCode
from mini_lib.pipeline.batches.microbatch import SplitBatch
from mini_lib.pipeline.batches.reader import BatchReader
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.layer_state import detached_attributes
from mini_lib.pipeline.trace import Report

# All the pipelines in a process seed the same random generators, so those in threads take turns.
RANDOM_GENERATORS = threading.RLock()


class LocalNetwork:
    def __init__(self, ranks: int) -> None:
        self.comms = [LocalComm(rank, ranks, self) for rank in range(ranks)]
        self.ready: list[int] = []  # the ranks that can continue, as a heap

    def take_turns(self, tasks: Sequence[Task[T]]) -> list[T]:
        """Run each rank's task until it waits for a message that has not come.

        Any order gives the same numbers. The lowest rank goes first, so that the planner can foresee the order.
        """
        self.ready = list(range(len(tasks)))
        results: dict[int, T] = {}
        for comm in self.comms:
            comm.waiting_for = None
        while len(results) < len(tasks):
            comm = self.comms[abs(heappop(self.ready))] if self.ready else self._waiting_in_vain(results)
            task, wait, comm.waiting_for = tasks[comm.rank], comm.waiting_for, None
            try:
                is_there = wait is None or wait in comm.inbox
                wait = task.send(comm.inbox.pop(wait, None)) if is_there else task.throw(PeerStoppedError())
                while wait in comm.inbox:
                    wait = task.send(comm.inbox.pop(wait))
                comm.waiting_for = wait
            except StopIteration as end:
                results[comm.rank] = end.value
        return [results[rank] for rank in range(len(tasks))]

    def _waiting_in_vain(self, ended: Collection[int]) -> "LocalComm":
        """Find a rank that waits for one whose task has ended. If there is none, the ranks have deadlocked."""
        for comm in self.comms:
            if comm.waiting_for and comm.waiting_for.source in ended:
                return comm
        waits = [
            f"worker {comm.rank} waits for {comm.waiting_for}" for comm in self.comms if comm.waiting_for
        ]
        raise RuntimeError(f"The workers have deadlocked: {'; '.join(waits)}.")


class LocalComm(Comm):
    def __init__(self, rank: int, world: int, network: LocalNetwork) -> None:
        super().__init__(rank, world)
        self.network = network
        self.leader = world - 1

    def _post(self, to: int, label: Label, value: Any) -> None:
        peer, wait = self.network.comms[to], (self.rank, label)
        peer.inbox[wait] = value
        if peer.waiting_for == wait:
            # Ranks step from the last to the first, so that all have stepped before rank 0 reads another batch.
            heappush(self.network.ready, -to if label.topic == Topic.READY_TO_STEP else to)


class LocalBackend(Backend):
    """Replica 0 runs on the model's own layers."""

    has_processes = False

    def __init__(self, config: Config, parts: Sequence[nn.Module]) -> None:
        super().__init__(config, parts)
        self.network = LocalNetwork(config.world)
        place(parts, dict(enumerate(config.devices[: len(parts)])))
        self.stages = self.build_stages()
        self.trackers = list(map(StateTracker, self.stages.values())) if config.replicas > 1 else []
        originals = list(self.stages.values())
        self.replicas = [originals]
        for _ in range(1, config.replicas):
            self.replicas.append(copy.deepcopy(originals, {id(config): config} | detached_attributes(parts)))
        self.codes = [UserCode(stages) for stages in self.replicas if self.trackers]
        self.ranks: list[Rank] = []
        for number, stages in enumerate(self.replicas):
            layers, devices = [stage.layers for stage in stages], config.devices[number * len(stages) :]
            place(layers, dict(zip(self.stages, devices, strict=False)))
            owners = owners_of(parts) | owners_of(layers)
            for stage in stages:
                stage.move_to(devices[stage.index])
                stage.out_of_reach = owners
            for rank in sorted(set(config.ranks[number])):
                self.ranks.append(Rank(config, self.network.comms[rank], dict(enumerate(stages))))
        if config.replicas == 1 and config.steps_together:
            # Here an earlier stage has the very same weight, and steps only when this one has finished with it.
            for index, stage in self.stages.items():
                stage.out_of_reach = {weight: owner for weight, owner in owners.items() if owner[0] > index}
        self.note()

    def work(self, reader: BatchReader, until: float) -> list[Report]:
        def next_batch() -> SplitBatch | None:
            RANDOM_GENERATORS.release()  # a loader may be waiting for a pipeline in another thread
            try:
                return self.read_batch(reader, rng)
            finally:
                RANDOM_GENERATORS.acquire()

        with RANDOM_GENERATORS, ForkedRng(self.config.devices) as rng, torch.enable_grad():
            tasks = [rank.workers[-1].work_and_report(next_batch, until) for rank in self.ranks]
            return self.network.take_turns(tasks)

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        return [method(rank, *own) for rank, own in zip(self.ranks, arguments, strict=True)]

    def push(self, changes: Sequence[StateChanges]) -> Exception | None:
        for stages, code in zip(self.replicas[1:], self.codes[1:], strict=True):
            copy_code(self.codes[0], code)
            for stage, own in zip(stages, changes, strict=True):
                own.apply(stage)
        for code in self.codes[:1]:
            code.list_holders()
        return super().push(changes)

    def pull(self, paused: bool) -> None:
        for code in self.codes[1:]:
            code.overlook_forwards(self.codes[0])
        super().pull(paused)

    def recover(self) -> int:
        """The stages keep the updates that they have made."""
        steps = [
            sum(worker.steps for worker in rank.workers if not worker.run.evaluating) for rank in self.ranks
        ]
        for rank in self.ranks:
            rank.reset()
        for stage in self.stages.values():
            stage.loads += (
                1  # replicas may have stopped at different updates, so the next push makes them equal
            )
        return min(steps)
