"""Measure and check a stage's work from outside the engine, so that the engine shows nothing but the algorithm."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor

from mini_lib.devices import CudaClock, HostClock
from mini_lib.memory import MemoryMeter
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.audit import (
    WRITTEN_COPY,
    WRITTEN_SHARED_BUFFER,
    Owners,
    audit_graph,
    watching_for_time,
    watching_for_writes,
)
from mini_lib.pipeline.autosplit.stage_module import StageModule
from mini_lib.pipeline.batches.microbatch import check_token_count
from mini_lib.pipeline.config import RunOptions
from mini_lib.pipeline.engine.master_weights import half_precision
from mini_lib.pipeline.engine.stage import Activations, MicrobatchState
from mini_lib.pipeline.loss.objective import Gradients
from mini_lib.pipeline.stage_state import StatefulStage
from mini_lib.pipeline.trace import Report
from mini_lib.scalars import Scalar, as_scalar, combined_norm, read_all
from mini_lib.schedule.unroll import Instruction
from mini_lib.tree import tensors_in, unflatten

MOST_UNREAD = 10_000  # the records after which a worker fetches their numbers from its device


class MonitoredStage(StatefulStage):
    """The stage that the backends use. It records every instruction, and audits the first forward passes."""

    recorder: "Recorder"  # of the fit under way
    out_of_reach: Owners = {}  # noqa: RUF012  the model's weights that must not appear in this stage's graph
    audited: frozenset[tuple[bool, ...]] = frozenset()  # the kinds of forward pass that have passed the audit

    def forward(self, state: MicrobatchState, recompute: bool) -> Activations:
        with self.recorder.record(state.instruction) as record:
            outputs = super().forward(state, recompute)
        if self.index < self.config.schedule.stages - 1:
            record.bytes = _bytes_of(outputs.tensors)
        if not outputs.tensors and state.objective is None and self.weights.trainable:
            raise TypeError(
                f"A stage returned a {type(unflatten([], outputs.skeleton)).__name__} in which no tensor can be found, "
                "so no gradient could come back. Pass tensors across a cut, in tuples, dicts or dataclasses."
            )
        return outputs

    def backward(self, instruction: Instruction, output_gradients: Gradients | None) -> Gradients:
        state = self.in_flight[instruction.microbatch]
        with self.recorder.record(instruction) as record:
            record.gap = self._gap(state)
            gradients = super().backward(instruction, output_gradients)
        record.bytes = _bytes_of(gradients)
        # This is noted only now, since a part of the audit happens in the backward pass.
        self.audited |= {self._kind_of(state)}
        return gradients

    def backward_weight(self, instruction: Instruction) -> None:
        with self.recorder.record(instruction):
            super().backward_weight(instruction)

    def step(self, instruction: Instruction, seed: int, own: Tensor | None, total: Tensor | None) -> bool:
        with self.recorder.record(instruction) as record:
            optimizer = self.updater.optimizer
            if optimizer and optimizer.param_groups[0].get("lr") is not None:
                record.learning_rate = float(optimizer.param_groups[0]["lr"])
            record.gradient_norm = combined_norm(
                self.updater.gradient_norms() if own is None else [own.sqrt()]
            )
            record.skipped = super().step(instruction, seed, own, total)
        return record.skipped

    def run_layers(self, state: MicrobatchState) -> Any:
        with self.layers.one_pass() if isinstance(self.layers, StageModule) else nullcontext():
            if self._kind_of(state) in self.audited:
                return super().run_layers(state)
            return self._run_and_audit(state)

    def _run_and_audit(self, state: MicrobatchState) -> Any:
        """Look for what the layers may do in plain PyTorch but would get wrong in a pipeline."""
        copies = state.substitutes if self.config.stashes_differ_from_live else state.borrowed
        unwritable = {name: copies[weight] for name, weight in self.weights.named.items() if weight in copies}
        samples = state.microbatch.samples
        with (
            watching_for_writes(lambda: unwritable, WRITTEN_COPY),
            watching_for_writes(self._shared_buffers, WRITTEN_SHARED_BUFFER),
            watching_for_time(self.layers, samples) if state.is_split else nullcontext(),
        ):
            output = super().run_layers(state)
        own = {state.substitutes.get(weight, weight) for weight in self.weights.named.values()}
        audit_graph(tensors_in(output), self.out_of_reach, own, state.is_split)
        if not torch.is_grad_enabled():
            self.audited |= {self._kind_of(state)}
        return output

    def holdings(self) -> dict[str, list[Any]]:
        """The tensors that this stage holds between instructions, by the memory meter's categories."""
        states, borrowed = self.in_flight.values(), self.weights.borrowed.values()
        copies = [copy for weight, copy in self.weights.borrowed.items() if copy is not weight]
        stashes = [self.previous_version, *(state.stashed for state in states)]
        return {
            "parameters": [*self.weights.owned.values(), *self.layers.buffers(), *copies],
            "gradients": [weight.grad for weight in [*self.weights.trainable, *borrowed]],
            "optimizer state": tensors_in(self.updater_state()),
            "stashed weights": tensors_in(stashes),
            "activations": [leaf for state in states for leaf in state.leaves],
        }

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """For `Pipeline.check`: passes that change neither the layers nor the updater, and use no loss scale."""
        updater, self.updater = self.updater, copy.copy(self.updater)
        self.updater.scaler, self.updater.needs_norm = None, False
        try:
            with ModuleState(self.layers).restored():
                yield
        finally:
            self.updater = updater

    def sum_gradients_in_float32(self) -> None:
        """This lasts until `reset`, since a plain loop over the user's model needs 16-bit gradients again."""
        if self.config.master_weights:
            for weight in half_precision(self.weights.named.values()):
                weight.grad_dtype = torch.float32

    def reset(self) -> None:
        """Forget all that is in flight, at the end of a run."""
        for held in (self.in_flight, self.batchnorm_inputs, self.weights.borrowed):
            held.clear()
        self.last_substitutes, self.stashes, self.previous_version = {}, {}, {}
        self.updater.zero_grad()
        for weight in half_precision(self.weights.named.values()):
            weight.grad, weight.grad_dtype = None, weight.dtype
        vars(self).pop("recorder", None)

    def _shared_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer for name, buffer in self.layers.named_buffers() if name in self.config.shared_buffers
        }

    def _kind_of(self, state: MicrobatchState) -> tuple[bool, ...]:
        """Forward passes that differ in one of these may behave differently, so each kind gets its own audit."""
        return bool(state.instruction.delay), self.layers.training, state.is_split, torch.is_grad_enabled()

    def _gap(self, state: MicrobatchState) -> Scalar | None:
        """The root mean square of the weights' change since the forward pass. None if no copy was kept."""
        if not state.instruction.delay or not self.weights.trainable:
            return 0.0
        if not state.stashed:
            return None
        distances = [torch.dist(live.data, old.data) for live, old in state.stashed.items()]
        return combined_norm(distances) / math.sqrt(self._trainable_elements)

    @cached_property
    def _trainable_elements(self) -> int:
        return sum(map(Tensor.numel, self.weights.trainable))


@dataclass(slots=True)
class Record:
    """One instruction's measurements. It times and meters the work in its `with` block, which fills in the rest."""

    instruction: Instruction
    clock: HostClock | CudaClock
    meter: AbstractContextManager[Any]
    start: Any = None
    end: Any = None
    gap: Scalar | None = None
    bytes: int = 0
    skipped: bool = False
    learning_rate: float | None = None
    gradient_norm: Scalar | None = None

    def __enter__(self) -> Self:
        self.start = self.clock.mark()
        self.meter.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.meter.__exit__(*error)
        self.end = self.clock.mark()


class Recorder:
    """One worker's part of a trace. Reading a number from a GPU waits for the GPU, so that is done in bulk."""

    def __init__(
        self, worker: int, replica: int, stages: Mapping[int, MonitoredStage], run: RunOptions
    ) -> None:
        self._worker, self._replica = worker, replica
        start = run.start_time or perf_counter()
        self._clocks: dict[int, HostClock | CudaClock] = {}
        self._meters: dict[int, Any] = {}
        for index, stage in stages.items():
            uses_events = run.cuda_events and stage.device.type == "cuda"
            self._clocks[index] = CudaClock(stage.device, start) if uses_events else HostClock(start)
            if run.memory and replica == 0:
                self._meters[index] = MemoryMeter(stage.holdings, stage.device)
        self.unread: list[Record] = []
        self._unread_losses: list[tuple[int, Scalar, Scalar, Scalar | None]] = []
        self.report = Report()

    def record(self, instruction: Instruction) -> Record:
        if len(self.unread) > MOST_UNREAD:
            self._read()
        record = Record(
            instruction, self._clocks[instruction.stage], self._meters.get(instruction.stage, _NO_METER)
        )
        self.unread.append(record)
        return record

    def add_loss(self, batch: int, loss: Tensor, weight: Scalar, count: Scalar | None = None) -> None:
        """Add `weight * loss` to the batch's loss, and any `count` to what that will be divided by."""
        self._unread_losses.append((batch, as_scalar(loss), weight, count))

    def take_report(self, steps: int, error: Exception | None) -> Report:
        """All that has been recorded since the last call."""
        self._read()
        report, self.report = self.report, Report()
        report.steps, report.error = steps, error
        report.memory = {index: meter._new_samples() for index, meter in self._meters.items()}
        return report

    def _read(self) -> None:
        """Fetch all the unread scalars in one copy, and use them in the order in which they were listed."""
        records, losses, self.unread, self._unread_losses = self.unread, self._unread_losses, [], []
        scalars = [scalar for record in records for scalar in (record.gap, record.gradient_norm)]
        values = iter(read_all(scalars + [scalar for loss in losses for scalar in loss[1:]]))
        for record in records:
            start, end = record.clock.read(record.start), record.clock.read(record.end or record.start)
            gap, norm = next(values), next(values)
            if norm and math.isnan(norm):
                norm = math.inf  # so that equal runs have equal events
            measured = gap, record.bytes, self._replica, record.skipped, record.learning_rate, norm
            self.report.events.append(record.instruction.event(self._worker, start, end, *measured))
        for batch, *_ in losses:
            loss, weight, count = next(values), next(values), next(values)
            check_token_count(weight)
            if weight:  # a micro-batch with nothing to count may have a loss of NaN
                self.report.losses[batch] += weight * loss
            if count is not None:
                self.report.counts[batch] += count


_NO_METER = nullcontext()


def _bytes_of(tensors: Iterable[Tensor | None]) -> int:
    return sum([tensor.numel() * tensor.itemsize for tensor in tensors if tensor is not None])
