"""The user's side of a run: begin it on every rank, advance it from pause to pause, and end it whatever happens."""

import logging
import math
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from time import perf_counter
from typing import Any

import torch
from torch import nn

from mini_lib.interrupts import on_interrupt, uninterrupted
from mini_lib.pipeline.backends.base import Backend, Rank
from mini_lib.pipeline.batches.microbatch import split_batch
from mini_lib.pipeline.batches.position import DataPosition
from mini_lib.pipeline.batches.reader import BatchReader
from mini_lib.pipeline.checkpoint.adapters import adapted_layers
from mini_lib.pipeline.checkpoint.content import AsBuilt
from mini_lib.pipeline.config import RunOptions
from mini_lib.pipeline.engine.optimizer_step import Updater
from mini_lib.pipeline.layout import check_model
from mini_lib.pipeline.loss.paths import LossPath, NeedsPathError, unsplit_because
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.pipeline.trace import Report, Trace
from mini_lib.precision.dtypes import HALF_DTYPES

logger = logging.getLogger("mini_lib")


class Driver:
    """Keeps what lasts from one run to the next. To *push* is to give the stages what the user has changed, and to
    *pull* is to give the user's model the stages' weights.
    """

    def __init__(self, model: nn.Module, backend: Backend, seed: int, path: tuple[LossPath, str]) -> None:
        self.model, self.backend, self.config, self.seed = model, backend, backend.config, seed
        self.updates = self.updates_on_disk = 0
        self.inferred = 0  # the batches that `infer` has run. Each draws other random numbers.
        self.fit: RunOptions | None = None  # the one under way
        self.position: DataPosition | None = None  # in the data of the last fit, unless that reached its end
        self.is_closing = False  # whether the workers live on only because their updates have not been saved
        self.is_working = False  # whether the workers are running, and so may be calling the user's code
        # The loss path and the reason for it, in training and in evaluation. A run's `evaluating` is the index.
        self.paths = [path, path]
        # Those of the user's stages that have an optimizer.
        self.updaters = [stage.updater for stage in backend.stages.values() if stage.updater.optimizer]
        self._structures = {
            training: _structure(model, training, self.config.model_is_on_meta) for training in (False, True)
        }
        self.as_built = AsBuilt(model)

    def train(
        self, reader: BatchReader, position: DataPosition, every: float, run: RunOptions, copy_weights: bool
    ) -> Generator[Trace, None, None]:
        """Yield the trace after each `every` updates, and after the last."""
        trace = Trace(devices=list(self.config.devices), cuda_events=run.cuda_events)
        run = run._replace(start_time=perf_counter() if self.backend.shares_clock else None)
        is_resumed = position is self.position
        try:
            with self._interruptible(reader, run):
                self._begin(run)
                self.fit, self.position, self.is_closing = run, position, False
            while self.fit is run:
                if self._advance(reader, trace, run, every, copy_weights) and not reader.error:
                    is_paused = self.fit is run
                    yield trace
                    if is_paused and self.fit is not run:
                        raise RuntimeError(
                            "This fit was broken off at a pause, by an error or by close(). Start another."
                        )
        finally:
            # Finish the batches in flight, unless Python is exiting, when a backward pass can abort the process.
            if self.fit is run and not sys.is_finalizing():
                self._advance(reader, trace, run, 0)
        self._raise_any_error(reader, had_batches=trace.losses or is_resumed)
        if self.position is position:
            self.position = None
        if not trace.losses:  # it was resumed after its last batch
            yield trace

    def run_without_updates(
        self, reader: BatchReader, run: RunOptions, push: bool = True
    ) -> tuple[Trace, list[Any]]:
        """Run an evaluation, an inference or a check. Returns the trace, and the outputs or each stage's gradients."""
        trace = Trace()
        with self._interruptible(reader, run):
            self._begin(run, push)
            with self._recovering():
                reports = self._work(reader, trace, run, math.inf)
                outputs = [output for report in reports for output in report.outputs]
                results = self.backend.read(_gradients) if run.checking else outputs
                self.backend.call(Rank.finish)
        self._raise_any_error(reader, had_batches=trace.losses or run.inferring)
        return trace, results

    def outputs_for(self, inputs: Iterable[Any], push: bool) -> list[Any]:
        """The model's output for each of these inputs, from one run."""
        reader = BatchReader(inputs, lambda batch: split_batch((batch, None), 1, 1, None))
        run = RunOptions(self.seed, self.inferred, evaluating=True, inferring=True)
        _, outputs = self.run_without_updates(reader, run, push)
        self.inferred += len(outputs)
        return outputs

    def infer(self, inputs: Iterator[Any]) -> Iterator[Any]:
        """Yield the outputs. They are computed a few at a time, so that no run is under way at a `yield`."""
        at_once = count = len(self.backend.parts)
        pushed_at = None
        while count == at_once:
            outputs = self.outputs_for(islice(inputs, at_once), push=pushed_at != self.updates)
            pushed_at, count = self.updates, len(outputs)
            while outputs:
                yield outputs.pop(0)

    def push(self, training: bool = False) -> None:
        """Give the stages what the user has changed. Only before `training` is a newly frozen weight an error."""
        self.check_not_working()
        self.check_structure(training)
        for part in self.backend.parts:
            part.training = self.model.training
        changes = self.backend.changes()
        with self._recovering():
            error = self.backend.push(changes)
        if error:
            raise error

    def catch_up(self) -> None:
        """Bring the model and the optimizers up to date, if `copy_weights=False` has left them behind."""
        self.check_not_working()
        if self.backend.updates_behind:
            try:
                self.push()
            finally:  # a change that cannot be sent must not cost the updates
                with self._recovering():
                    if self.backend.updates_behind:
                        self.backend.pull(paused=True)

    def current_updaters(self) -> list[Updater]:
        """The `updaters`, brought up to date if copies of them do the work, so that the user may change them."""
        if self.backend.trackers:
            self.catch_up()
        return self.updaters

    def set_optimizer_mode(self, mode: str) -> None:
        """Call `train` or `eval` of optimizers that have them, such as the schedule-free ones, as a plain loop must."""
        backend = self.backend
        has_modes = any(hasattr(updater.optimizer, "train") for updater in self.updaters)
        if has_modes and not (backend.updates_behind and mode == "train"):
            self.catch_up()
            if backend.trackers and self.config.model_is_on_meta:
                self.push()
                backend.in_every_replica(_set_optimizer_mode, [mode] * len(backend.parts))
                backend.pull(paused=self.fit is not None)
            else:
                for stage in backend.stages.values():
                    _set_optimizer_mode(stage, mode)

    def close(self, discard: bool = False) -> None:
        backend = self.backend
        self.check_not_working()
        try:
            self.catch_up()
        finally:
            if backend.has_processes:
                self.fit = None
            is_unsaved = (
                self.config.model_is_on_meta and not backend.lost and self.updates != self.updates_on_disk
            )
            self.is_closing = is_unsaved and bool(backend.trackers) and not discard
            if self.is_closing:
                logger.warning(
                    "The workers hold the only copy of the latest updates, so they live on until pipe.save, "
                    "pipe.export, pipe.close(discard=True) or the end of the program."
                )
            else:
                backend.close()

    def note_saved(self) -> None:
        self.updates_on_disk = self.updates
        if self.is_closing:
            self.close()

    def has_same_structure(self, training: bool = False) -> bool:
        return _structure(self.model, training, self.config.model_is_on_meta) == self._structures[training]

    def has_only_copy_in_workers(self) -> bool:
        """Whether worker processes hold trained weights that the user's process does not have."""
        return (
            self.config.model_is_on_meta and bool(self.backend.trackers) and self.backend.has_changed_weights
        )

    def check_structure(self, training: bool = False) -> None:
        if not self.has_same_structure(training):
            must_save = self.has_only_copy_in_workers()
            advice = " First keep the workers' updates with pipe.save." if must_save else ""
            raise ValueError(
                "model has had layers or parameters replaced, merged, cast, frozen or unfrozen since this Pipeline "
                f"was made. Make a new Pipeline.{advice}"
            )

    def check_idle(self, method: str) -> None:
        if self.fit is not None:
            raise RuntimeError(
                f"{method} cannot run during a fit. Let that end, or close its iter_fit generator."
            )

    def check_not_working(self) -> None:
        if self.is_working:
            raise RuntimeError(
                "The pipeline cannot be used while it is running, as it is when it reads a batch. Make this call "
                "in a callback, in a loop over iter_fit, or between two fits."
            )

    def check_not_lost(self) -> None:
        if self.backend.lost:
            raise RuntimeError(
                "The workers alone held this run's weights, and they have stopped. Continue from a file that save "
                "wrote, with pipe.load(path), or make a new Pipeline."
            )

    def _begin(self, run: RunOptions, push: bool = True) -> None:
        self.check_not_working()
        self.check_not_lost()
        self.backend.check_sendable(run.metrics)
        if self.fit is None:
            if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
                raise RuntimeError(
                    "Inside torch.autocast, updates would not reach its cached casts. Use autocast= instead."
                )
            check_model(self.model, training=not run.evaluating)
        if push:
            self.set_optimizer_mode("eval" if run.evaluating else "train")
            self.push(training=not run.evaluating)
        with self._recovering():
            self.backend.call(Rank.begin, run)

    def _advance(
        self, reader: BatchReader, trace: Trace, run: RunOptions, updates: float, copy_weights: bool = True
    ) -> int:
        """Make that many more updates, and return how many were made. With 0, or if the data runs out, the fit ends."""
        before, backend = len(trace.losses), self.backend
        with self._interruptible(reader, run):
            try:
                if before:  # the user has had a turn
                    for updater in self.updaters:
                        updater.zero_grad()  # a callback may have run a backward pass
                    self.set_optimizer_mode("train")
                    self.push(training=True)
            except Exception as error:
                if self.fit is not run:  # the workers have gone
                    raise
                reader.stop(error)
                updates = 0
            if not updates:
                reader.stop()
                # Under an asynchronous schedule some gradients are under way, so the batches in flight are finished.
                updates = math.inf if self.config.schedule.asynchronous else 0
            with self._recovering():
                reports = self._work(reader, trace, run, before + updates)
                made = len(trace.losses) - before
                has_ended = made < updates or not updates
                # This is more than `made` if a stage is ahead.
                most_steps = max(report.steps for report in reports) - before
                self.updates += made
                backend.updates_behind += most_steps
                backend.has_changed_weights |= most_steps > 0
                if has_ended:
                    backend.call(Rank.finish)
                    reader.take_back(len(trace.losses) + any(report.error for report in reports))
                if backend.updates_behind and (has_ended or copy_weights or not backend.has_processes):
                    backend.pull(paused=not has_ended)
                if has_ended:
                    self.fit = None
        return made

    def _work(self, reader: BatchReader, trace: Trace, run: RunOptions, until: float) -> list[Report]:
        """Have the workers run, and put any error in `reader`. A batch that needs another loss path is run again."""
        try:
            self.is_working = True
            reports = self.backend.work(reader, until)
        finally:
            self.is_working = False
        trace._add(reports)
        done, error = len(trace.losses), next((report.error for report in reports if report.error), None)
        if error is None or done >= until:
            return reports
        ahead = [rank for rank, report in enumerate(reports) if report.steps > done and not run.evaluating]
        is_probing = not run.evaluating and self.paths[0][0] == LossPath.PROBING
        if is_probing and not isinstance(error, NeedsPathError):
            error = unsplit_because("the model fails on another number of samples")
        if isinstance(error, NeedsPathError):
            if not ahead:
                return self._retry(reader, trace, run, until, error.args)
            error = ValueError(f"This needs one micro-batch and one replica, since {error.args[1]}.")
        if not isinstance(reader.error, KeyboardInterrupt):
            reader.error = error  # any error in the data belongs to a later batch
        if ahead:
            names = ", ".join(map(self.config.name_of, ahead))
            reader.error.add_note(f"These are ahead of the other stages, and of pipe.updates: {names}.")
        return reports

    def _retry(
        self, reader: BatchReader, trace: Trace, run: RunOptions, until: float, path: tuple[LossPath, str]
    ) -> list[Report]:
        """Continue on `path` from the batch that was dropped. That path is kept only if the batch succeeds on it."""
        done, former_path = len(trace.losses), self.paths[run.evaluating]
        self.paths[run.evaluating] = path
        trace.events = [event for event in trace.events if event.batch < done]
        reader.take_back(done)
        self.backend.call(Rank.finish)
        self.backend.call(Rank.begin, run._replace(is_retry=True, first_batch=done))
        reports = self._work(reader, trace, run, until)
        if len(trace.losses) == done:
            self.paths[run.evaluating] = former_path
        elif path[0] == LossPath.UNSPLIT and self.config.splits_batches and not run.evaluating:
            logger.warning("Each batch now goes through the pipeline in one piece, since %s.", path[1])
        return reports

    def _interruptible(self, reader: BatchReader, run: RunOptions) -> AbstractContextManager[None]:
        """A first Ctrl-C ends the data, and a second one breaks off the work in progress."""

        def wind_down() -> None:
            logger.warning("Stopping after the work in progress. Interrupt again to abandon that.")
            if run is self.fit:
                self.backend.cancel_next_batch()
            reader.interrupt()

        return on_interrupt(wind_down, self.backend.abandon)

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """If the backend itself fails in this block, end the fit, and count only the updates that the model has."""
        try:
            yield
        except BaseException:
            with uninterrupted():
                self.updates -= self.backend.updates_behind
                self.backend.updates_behind = 0
                kept = self.backend.recover()
                if self.fit is not None:
                    self.updates = max(self.updates, self.fit.earlier_updates + kept)
                self.fit = None
            raise

    def _raise_any_error(self, reader: BatchReader, had_batches: Any) -> None:
        if (
            isinstance(reader.error, KeyboardInterrupt)
            and self.fit is None
            and not self.config.model_is_on_meta
        ):
            self.close()
        if reader.error is not None:
            try:
                raise reader.error
            finally:
                reader.error = None  # or a reference cycle would keep the failed batch's tensors
        if not had_batches:
            raise ValueError(
                "batches is empty. Pass at least one (inputs, target); a generator can be used only once."
            )


def _set_optimizer_mode(stage: MonitoredStage, mode: str) -> None:
    optimizer = stage.updater.optimizer
    if optimizer and hasattr(optimizer, mode):
        with stage.updater.masters.updating(optimizer):  # such a call moves the weights
            getattr(optimizer, mode)()


def _gradients(stage: MonitoredStage) -> dict[str, torch.Tensor]:
    return {name: weight.grad for name, weight in stage.weights.owned.items() if weight.grad is not None}


def _structure(model: nn.Module, training: bool, is_on_meta: bool) -> list[Any]:
    """What must stay as it is. Outside training a weight may be frozen, as peft's `disable_adapter` does."""
    structure: list[Any] = list(model._modules.values())
    for name, weight in model.named_parameters():
        structure += name, id(weight), training and (weight.requires_grad, weight.dtype in HALF_DTYPES)
    if is_on_meta:
        # A cast, or the merging of an adapter, would not reach the values, which the workers hold.
        structure += [weight.dtype for weight in model.parameters()]
        structure += [layer.merged for layer in adapted_layers(model).values()]
    return structure
