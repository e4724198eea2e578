"""What all backends share. A `Rank` keeps some stages, and a `Backend` calls a method of every rank."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mini_lib.comm.base import Comm, T
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.microbatch import Feed
from mini_lib.pipeline.stage import Stage
from mini_lib.pipeline.trace import Report
from mini_lib.pipeline.weights import read_tensors, write_tensors
from mini_lib.pipeline.worker import Run, Worker

GRACE_SECONDS = 3


class StageError(RuntimeError):
    """A stage in another process has raised, died or got stuck."""


class Rank:
    """The stages of one rank, which last from one run to the next."""

    def __init__(self, config: Config, comm: Comm, parts: Mapping[int, nn.Module]) -> None:
        self.config, self.comm = config, comm
        self.first_replica = comm.rank < config.schedule.workers
        self.stages: dict[int, Stage] = {}
        for index, device in config.stages_of(comm.rank).items():
            borrowed = [tie.alias for tie in config.ties if tie.borrower == index]
            self.stages[index] = Stage(parts[index], device, config, borrowed)
        self.workers: list[Worker] = []  # one for each run under way: an evaluation may interrupt a fit

    def begin(self, run: Run) -> None:
        if not run.evaluating:
            self.reset()
        self.workers.append(Worker(self.config, self.comm, self.stages, run))

    def finish(self) -> None:
        self.workers.pop()
        if not self.workers:
            self.comm.drain()
            self.reset()

    def reset(self) -> None:
        self.workers.clear()
        for stage in self.stages.values():
            stage.reset()

    def read(self, function: Callable[[Stage], T]) -> dict[int, T]:
        """By stage. The other replicas are copies of the first, and say nothing."""
        return {index: function(stage) for index, stage in self.stages.items() if self.first_replica}

    def write(self, function: Callable[[Stage, Any], None], values: Mapping[int, Any]) -> None:
        for index, value in values.items():
            function(self.stages[index], value)


class Backend:
    """Runs the ranks, and keeps the user's model, whose stages are `parts`, in step with them."""

    shares_clock = True

    def __init__(self, config: Config, parts: Sequence[nn.Module]) -> None:
        self.config, self.parts = config, parts

    def work(self, feed: Feed, until: float) -> list[Report]:
        """`Worker.work` on every rank. Afterwards `feed.error` is the same in all the user's processes."""
        raise NotImplementedError

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        """A method of `Rank` on every rank, each with its own arguments."""
        raise NotImplementedError

    def call(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return self.call_each(method, [arguments] * self.config.world)

    def read(self, function: Callable[[Stage], T]) -> list[T]:
        """`function` of each stage."""
        found = {index: value for values in self.call(Rank.read, function) for index, value in values.items()}
        return [found[index] for index in sorted(found)]

    def write(self, function: Callable[[Stage, Any], None], values: Sequence[Any]) -> None:
        """Call `function` on each stage of each replica, with that stage's value."""
        schedule = self.config.schedule
        by_worker = [{i: values[i] for i in schedule.stages_of(worker)} for worker in range(schedule.workers)]
        self.call_each(Rank.write, [(function, own) for own in by_worker] * self.config.replicas)

    def push(self) -> None:
        """Give the stages what the user may have changed in the model since the last run."""
        self.write(
            _follow, [(read_tensors(part), [m.training for m in part.modules()]) for part in self.parts]
        )

    def pull(self) -> None:
        """Give the model the weights of the stages that do not run on its own layers."""

    def stage_states(self) -> list[dict[str, Any]]:
        return self.read(Stage.state_dict)

    def load_stage_states(self, states: Sequence[dict[str, Any]]) -> None:
        self.write(Stage.load_state_dict, states)

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` in just one of the processes that run the user's program."""
        return function()

    def recover(self) -> int:
        """Get ready for another run after one has broken off. Returns the updates that the model has kept of it."""
        return 0

    def start(self) -> bool:
        """Launch any processes that are not running. Returns whether they have had their time to come up."""
        return True

    def close(self) -> None:
        """Stop any processes."""


def place(parts: Mapping[int, nn.Module], devices: Mapping[int, Any]) -> None:
    for index in sorted(devices, reverse=True):  # backwards, so that a tied weight ends up with its owner
        parts[index].to(devices[index])


def owned_tensors(stage: Stage) -> dict[str, Tensor]:
    return {**stage.weights.owned, **dict(stage.layers.named_buffers())}


def _follow(stage: Stage, model: tuple[dict[str, Tensor], list[bool]]) -> None:
    tensors, modes = model
    write_tensors(stage.layers, tensors)
    for module, training in zip(stage.layers.modules(), modes, strict=True):
        module.training = training


@contextmanager
def interrupt_stops(feed: Feed) -> Iterator[None]:
    """An interrupt ends the feed, so that the pipe empties and the training so far is kept.

    A second one, or the end of the grace period, raises at once.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    timer = threading.Timer(GRACE_SECONDS, _interrupt_again)

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer.start()
        feed.stop(KeyboardInterrupt())
        if feed.reading:
            raise KeyboardInterrupt  # wakes a loader that is blocked; the feed catches it

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt_again() -> None:
    if hasattr(signal, "pthread_kill"):  # a real signal also ends a sleep
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
