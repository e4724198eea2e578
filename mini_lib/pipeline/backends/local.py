"""Every worker in one process. They hand each other values without a copy, and take turns to run."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import torch
from torch import nn

from mini_lib.comm.base import Comm, Label, T, Task
from mini_lib.devices import ForkedRng
from mini_lib.pipeline.backends.base import Backend, Rank, place
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.microbatch import Feed
from mini_lib.pipeline.trace import Report
from mini_lib.pipeline.weights import write_tensors


class LocalNetwork:
    def __init__(self, ranks: int) -> None:
        self.comms = [LocalComm(rank, self) for rank in range(ranks)]
        self.ready: list[int] = []  # the ranks that can go on, as a heap

    def take_turns(self, tasks: Sequence[Task[T]]) -> list[T]:
        """Run each rank's task until it waits for a message that has not come.

        Any order gives the same numbers. The lowest rank goes first, so that the planner can foresee the order.
        """
        self.ready = list(range(len(tasks)))
        results: dict[int, T] = {}
        for comm in self.comms:
            comm.waiting_for = None
        while self.ready:
            comm = self.comms[heappop(self.ready)]
            task, message = tasks[comm.rank], comm.inbox.pop(comm.waiting_for, None)
            comm.waiting_for = None
            try:
                while (wait := task.send(message)) in comm.inbox:
                    message = comm.inbox.pop(wait)
                comm.waiting_for = wait
            except StopIteration as end:
                results[comm.rank] = end.value
        if waits := [f"worker {c.rank} waits for {c.waiting_for}" for c in self.comms if c.waiting_for]:
            raise RuntimeError(f"The workers have deadlocked: {'; '.join(waits)}.")
        return [results[rank] for rank in range(len(tasks))]


class LocalComm(Comm):
    def __init__(self, rank: int, network: LocalNetwork) -> None:
        super().__init__(rank)
        self.network = network

    def _post(self, to: int, label: Label, value: Any) -> None:
        peer, wait = self.network.comms[to], (self.rank, label)
        peer.inbox[wait] = value
        if peer.waiting_for == wait:
            heappush(self.network.ready, to)


class LocalBackend(Backend):
    """Replica 0 runs on the model's own layers."""

    def __init__(self, config: Config, parts: Sequence[nn.Module]) -> None:
        super().__init__(config, parts)
        self.network = LocalNetwork(config.world)
        self.ranks: list[Rank] = []
        replicas = [parts, *(copy.deepcopy(parts) for _ in range(1, config.replicas))]
        for replica, own_parts in enumerate(replicas):
            layers, ranks = dict(enumerate(own_parts)), sorted(set(config.ranks[replica]))
            place(layers, dict(zip(layers, config.devices[replica * len(parts) :], strict=False)))
            self.ranks += [Rank(config, self.network.comms[rank], layers) for rank in ranks]
        self.first_buffers: list[dict[str, torch.Tensor]] = []

    def work(self, feed: Feed, until: float) -> list[Report]:
        with ForkedRng(self.config.devices) as rng, torch.enable_grad():
            next_batch = partial(rng.outside, feed)
            return self.network.take_turns([rank.workers[-1].work(next_batch, until) for rank in self.ranks])

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        return [method(rank, *own) for rank, own in zip(self.ranks, arguments, strict=True)]

    def push(self) -> None:
        super().push()
        self.first_buffers = [{name: b.clone() for name, b in part.named_buffers()} for part in self.parts]

    def recover(self) -> int:
        """The stages keep the updates that they have made, and their schedulers are brought level."""
        steps = [sum(w.steps for w in rank.workers if not w.run.evaluating) for rank in self.ranks]
        if not any(steps):  # nothing was learnt, so leave no trace
            for part, buffers in zip(self.parts, self.first_buffers, strict=True):
                write_tensors(part, buffers)
        for rank, made in zip(self.ranks, steps, strict=True):
            rank.comm.inbox.clear()
            rank.reset()
            for stage in rank.stages.values():
                for _ in range(max(steps) - made):  # with no gradient, only the scheduler moves
                    stage.step(None, None)
        return max(steps)
