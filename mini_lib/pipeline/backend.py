"""Where the workers live. A backend runs a command on all of them, and keeps the user's model in step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mini_lib.comm.local import LocalNetwork
from mini_lib.pipeline.batches import Feed
from mini_lib.pipeline.plan import Plan
from mini_lib.pipeline.randomness import UserStream
from mini_lib.pipeline.weights import LayerState, write_tensors
from mini_lib.pipeline.worker import Worker
from mini_lib.tree import map_tensors

T = TypeVar("T")
Arguments = Callable[[int], Sequence[Any]]  # from a rank to the arguments of its command


class StageError(RuntimeError):
    """A stage in another process has raised, died or got stuck."""


class Backend:
    shares_clock = True
    reads_ahead = False

    def __init__(self, plan: Plan, parts: Sequence[nn.Module]) -> None:
        self.plan = plan
        self.parts = parts

    def call(self, command: str, *arguments: Any) -> list[Any]:
        """The results of a `Worker` method, by rank."""
        return self._run(command, lambda _: arguments)

    def push(self) -> None:
        """Give the workers the model as it is now."""
        self._hand_out("load_layers", [LayerState.of(part) for part in self.parts])

    def pull(self) -> None:
        """Give the model the weights of the workers that do not run on its own layers."""

    def updaters(self) -> list[dict[str, Any]]:
        """The state of each stage's optimizer, scheduler and guards."""
        return self._collect("updaters")

    def load_updaters(self, states: Sequence[dict[str, Any]]) -> None:
        self._hand_out("load_updaters", states)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` in just one of the processes that run the user's program."""
        return function()

    def failure_of(self, feed: Feed) -> BaseException | None:
        return feed.error

    def recover(self) -> int:
        """Get ready for another run after one has broken off. Returns the updates that the model has kept of it."""
        return 0

    def start(self) -> bool:
        """Launch any processes that are not running. Returns whether they have had their time to come up."""
        return True

    def close(self) -> None:
        """Stop any processes."""

    def _run(self, command: str, arguments: Arguments) -> list[Any]:
        raise NotImplementedError

    def _hand_out(self, command: str, by_stage: Sequence[Any]) -> None:
        self._run(command, lambda rank: [{index: by_stage[index] for index in self.plan.stages_of(rank)}])

    def _write(self, by_stage: Mapping[int, Mapping[str, Tensor]]) -> None:
        for index, tensors in by_stage.items():
            write_tensors(self.parts[index], tensors)

    def _collect(self, command: str) -> list[Any]:
        by_stage = {index: value for values in self.call(command) for index, value in values.items()}
        return [by_stage[index] for index in range(len(self.parts))]


class LocalBackend(Backend):
    """Every worker in this process. Replica 0 runs on the model's own layers."""

    def __init__(self, plan: Plan, parts: Sequence[nn.Module]) -> None:
        super().__init__(plan, parts)
        self.network = LocalNetwork(plan.world)
        replicas = [
            dict(enumerate(copy.deepcopy(parts) if replica else parts)) for replica in range(plan.replicas)
        ]
        for replica, own in enumerate(replicas):
            place(own, plan, replica)
        self.workers = [
            Worker(
                plan, comm, {index: replicas[plan.replica_of(rank)][index] for index in plan.stages_of(rank)}
            )
            for rank, comm in enumerate(self.network.comms)
        ]
        self.first_buffers: dict[int, dict[str, Tensor]] = {}

    def push(self) -> None:
        super().push()
        self.first_buffers = map_tensors(
            Tensor.clone, {i: dict(part.named_buffers()) for i, part in enumerate(self.parts)}
        )

    def recover(self) -> int:
        furthest = max(worker.version for worker in self.workers)
        if not furthest:  # nothing was learnt, so leave no trace
            self._write(self.first_buffers)
        for worker in self.workers:
            worker.comm.inbox.clear()
            worker.reset()
            for stage in worker.stages.values():
                for _ in range(furthest - worker.version):  # with no gradient, only the scheduler moves
                    stage.step(None, None)
            worker.version = 0
        return furthest

    def _run(self, command: str, arguments: Arguments) -> list[Any]:
        with UserStream(self.plan.devices) as stream, torch.enable_grad():
            tasks = [w.perform(command, *lend(stream, arguments(w.comm.rank))) for w in self.workers]
            return self.network.take_turns(tasks)


def place(parts: dict[int, nn.Module], plan: Plan, replica: int) -> None:
    for index in sorted(parts, reverse=True):  # backwards, so that a tied weight ends up with its owner
        parts[index].to(plan.device_of(index, replica))


def lend(stream: UserStream, arguments: Sequence[Any]) -> list[Any]:
    return [stream.lend_to(argument) if isinstance(argument, Feed) else argument for argument in arguments]
