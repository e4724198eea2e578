"""What all backends share. A `Rank` keeps some stages, and a `Backend` calls a method of every rank."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from traceback import format_exception
from typing import Any

import torch
from torch import nn

from mini_lib.comm.base import Comm, Label, T
from mini_lib.devices import ForkedRng, check_usable
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.backends.state_sync import StateTracker
from mini_lib.pipeline.batches.microbatch import SplitBatch
from mini_lib.pipeline.batches.reader import BatchReader
from mini_lib.pipeline.checkpoint.pretrained import fill
from mini_lib.pipeline.config import Config, RunOptions
from mini_lib.pipeline.evaluation import Evaluator
from mini_lib.pipeline.loss.paths import NeedsPathError
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.pipeline.supervision import SupervisedWorker
from mini_lib.pipeline.trace import Report

Parts = Sequence[nn.Module] | Mapping[int, nn.Module]  # the stages' layers, by the stage's index
StageFunction = Callable[[MonitoredStage, Any], None]


class StageError(RuntimeError):
    """A stage in another process has raised, died or got stuck."""


def portable(error: Exception | None, where: object) -> Exception | None:
    """Turn an error into one that can be pickled for another process, with its traceback as text."""
    if error is None or isinstance(error, NeedsPathError):
        return error
    return StageError(
        f"{where} failed with {type(error).__name__}: {error}\n\n{''.join(format_exception(error))}"
    )


class Rank:
    """The stages of one rank, which last from one run to the next."""

    def __init__(self, config: Config, comm: Comm, stages: Mapping[int, MonitoredStage]) -> None:
        self.config, self.comm = config, comm
        self.stages = {index: stages[index] for index in config.stages_of(comm.rank)}
        # The other replicas are copies of the first, so only the first is ever asked for its state.
        self.primary_stages = self.stages if comm.rank < config.schedule.workers else {}
        # A worker for each run under way: an evaluation may interrupt a fit.
        self.workers: list[SupervisedWorker] = []
        self.trials = ExitStack()
        self.at_start: dict[MonitoredStage, ModuleState] = {}  # the layers as they were when the fit began

    def begin(self, run: RunOptions) -> None:
        if run.evaluating:
            self.workers.append(Evaluator(self.config, self.comm, self.stages, run))
            return
        self.reset()
        self.workers.append(SupervisedWorker(self.config, self.comm, self.stages, run))
        for stage in self.stages.values():
            stage.recorder, self.at_start[stage] = self.workers[0].recorder, ModuleState(stage.layers)
            stage.sum_gradients_in_float32()
            if run.checking:
                self.trials.enter_context(stage.on_trial())

    def finish(self) -> None:
        """End the latest run. A fit that has made no update leaves no trace in the layers."""
        worker = self.workers.pop()
        # Both refer back to the worker, and would keep its tensors alive.
        worker.error, worker.batches = None, {}
        if self.workers:  # an evaluation that has failed leaves messages that nobody will take
            inbox = self.comm.inbox
            self.comm.inbox = {
                (source, label): inbox[source, label]
                for source, label in inbox
                if not Label(*label).evaluating
            }
            return
        self.comm.drain()
        at_start = self.at_start
        self.reset()
        if worker.steps == worker.run.first_batch:
            for stage, state in at_start.items():
                state.put_back()
                stage.audited = frozenset()

    def reset(self) -> None:
        self.workers, self.at_start = [], {}
        self.comm.inbox.clear()
        self.trials.close()
        for stage in self.stages.values():
            stage.reset()

    def read(self, function: Callable[[MonitoredStage], T]) -> dict[int, T]:
        return {index: function(stage) for index, stage in self.primary_stages.items()}

    def write(self, function: StageFunction, values: Mapping[int, Any]) -> None:
        for index, value in values.items():
            function(self.stages[index], value)

    def attempt(self, function: StageFunction, index: int, value: Any) -> Exception | None:
        """Call `function` on one stage. An error is returned, since raising it would end the workers."""
        try:
            if index in self.primary_stages:
                function(self.stages[index], value)
        except Exception as error:
            return error
        return None


class Backend:
    """Runs the ranks, and keeps the user's model, whose stages are `parts`, in step with them."""

    shares_clock = True
    has_processes = True

    def __init__(self, config: Config, parts: Sequence[nn.Module]) -> None:
        self.config, self.parts = config, parts
        # The stages that are built on the model's own layers, in this process.
        self.stages: dict[int, MonitoredStage] = {}
        self.trackers: list[StateTracker] = []  # one for each of those, if copies of them do the work
        self.updates_behind = 0  # the updates that the model has not been given yet
        self.has_changed_weights = (
            False  # whether the stages were trained or loaded after they read `weights=`
        )
        self.lost = False  # whether such weights have gone with the workers, which alone held them

    def build_stages(self) -> dict[int, MonitoredStage]:
        """Make every stage of the first replica, on the model's own layers."""
        devices = self.config.devices
        return {
            index: MonitoredStage(part, index, devices[index], self.config)
            for index, part in enumerate(self.parts)
        }

    def work(self, reader: BatchReader, until: float) -> list[Report]:
        """Have every rank's worker work. Afterwards `reader.error` is the same in all the user's processes."""
        raise NotImplementedError

    def read_batch(self, reader: BatchReader, rng: ForkedRng) -> SplitBatch | None:
        """Call `reader` in a process that also trains. A loader that runs a backward pass on the model, as one that
        makes adversarial samples does, must neither see the stages' gradients nor add to them.
        """
        weights = self.config.trainable
        gradients = [weight.grad for weight in weights]
        try:
            for weight in weights:
                weight.grad = None
            return rng.outside(reader)
        finally:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        """Call a method of `Rank` on every rank, each with its own arguments."""
        raise NotImplementedError

    def check_sendable(self, value: Any) -> None:
        """Raise what sending it would, before that can end any workers."""

    def call(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return self.call_each(method, [arguments] * self.config.world)

    def read(self, function: Callable[[MonitoredStage], T]) -> list[T]:
        """The result of `function` for each stage, in their order."""
        found = ChainMap(*self.call(Rank.read, function))
        return [found[index] for index in sorted(found)]

    def in_every_replica(self, function: StageFunction, values: Sequence[Any]) -> None:
        """Call `function(stage, value)` for all the stages at once. `values` has one for each stage."""
        by_rank = map(self.config.stages_of, range(self.config.world))
        self.call_each(Rank.write, [(function, {index: values[index] for index in own}) for own in by_rank])

    def in_turn(self, function: StageFunction, values: Sequence[Any]) -> None:
        """Call `function(stage, value)` for one stage after another, in the first replica alone."""
        for index, value in enumerate(values):
            for error in filter(None, self.call(Rank.attempt, function, index, value)):
                raise error

    def changes(self) -> Any:
        """What the stages' copies need to follow the user's model, its code and its optimizers."""
        return [tracker.changes(bool(self.updates_behind)) for tracker in self.trackers]

    def push(self, changes: Any) -> Exception | None:
        """Give the copies those changes. An error is returned if it has done the workers no harm."""
        self.note()
        return None

    def pull(self, paused: bool) -> None:
        """Give the model the weights of the stages that do not run on its own layers."""
        self.updates_behind = 0
        self.note()

    def note(self) -> None:
        """Note that the copies now agree with the user's stages."""
        for tracker in self.trackers:
            tracker.note()

    def stage_states(self) -> list[dict[str, Any]]:
        return [stage.state_dict() for stage in self.stages.values()]

    def load_stage_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Load the user's stages. Their copies get the states at the next `push`."""
        for index, stage in self.stages.items():
            stage.load_state_dict(states[index])

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` in just one of the processes that run the user's program."""
        return function()

    def recover(self) -> int:
        """Get ready for another run after one has broken off. Returns the updates that the model has kept of it."""
        return 0

    def cancel_next_batch(self) -> None:
        """After a first Ctrl-C: take back a batch that has been read ahead, and has not entered the pipe."""

    def abandon(self) -> None:
        """After a second Ctrl-C: break off the update in progress."""
        raise KeyboardInterrupt

    def start(self) -> bool:
        """Launch any processes that are not running. Returns whether they have had their time to come up."""
        return True

    def close(self) -> None:
        """Stop any processes."""


def place(parts: Parts, devices: Mapping[int, Any]) -> None:
    """Move each stage's layers to its device."""
    for index in sorted(devices, reverse=True):  # backwards, so that a tied weight ends up with its owner
        check_usable(devices[index])
        parts[index].to(devices[index])


def fill_stages(
    config: Config, parts: Parts, devices: Mapping[int, torch.device], before_load: bool = False
) -> None:
    """Read the weights that are on the meta device in these stages, straight to the stages' devices."""
    for index, device in sorted(devices.items()):
        fill(parts[index], config.sources, device, config.borrowed_by(index), before_load)
