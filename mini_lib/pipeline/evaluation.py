"""Evaluation and inference: forward passes alone, in evaluation mode and without gradients."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.checks import check_callable
from mini_lib.comm.base import Comm, Task, Topic
from mini_lib.interrupts import uninterrupted
from mini_lib.pipeline.batches.microbatch import default_count
from mini_lib.pipeline.config import Config, Metric, RunOptions
from mini_lib.pipeline.engine.stage import Activations
from mini_lib.pipeline.loss.objective import Objective, as_loss, own_loss, target_on
from mini_lib.pipeline.loss.reduction import LossWatcher, passing_l1_weight, watch
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.pipeline.supervision import SupervisedWorker
from mini_lib.schedule.unroll import EvaluationStream, Instruction
from mini_lib.tree import map_tensors

# Of one batch: each metric's value, and the token count of the loss if that has been computed and has one.
Score = tuple[dict[str, Any], Any]


class Evaluator(SupervisedWorker):
    """A worker that keeps nothing in its stages, so it can run while a fit is paused with micro-batches in flight."""

    def __init__(
        self, config: Config, comm: Comm, stages: Mapping[int, MonitoredStage], run: RunOptions
    ) -> None:
        super().__init__(config, comm, stages, run)
        self.program = EvaluationStream(config.schedule, self.worker_index, run.first_batch)

    def forward(self, instruction: Instruction) -> Task[None]:
        index, stage = instruction.stage, self.stages[instruction.stage]
        loss = self.batches[instruction.batch]
        state = yield from self.receive_inputs(instruction)
        state.leaves, state.substitutes = stage.leaves_of(state.inputs), state.borrowed
        if index == self.last_stage and self.run.metrics:
            state.objective = Scores(self.config.loss_fn, state.microbatch.target, metrics=self.run.metrics)
        elif index == self.last_stage and not self.run.inferring:
            state.objective = loss.objective(instruction.position)
        with self.recorder.record(instruction), evaluating(stage.layers):
            output = stage.run_layers(state)
        if index < self.last_stage:
            message = Activations.detached(output), None
            self.channel.send(Topic.ACTIVATIONS, instruction.microbatch, message, source=index, to=index + 1)
        elif self.run.inferring or self.run.metrics:
            self.recorder.report.outputs.append(map_tensors(_on_the_cpu, output))
        else:
            yield from loss.add(instruction.position, Activations.detached(output))

    def step(self, instruction: Instruction) -> Task[None]:
        """Tell the first stage that a batch has left the pipeline, so that it does not run far ahead of the last."""
        if self.last_stage in self.stages:
            self.channel.send(Topic.BATCH_DONE, instruction.batch, None, source=self.last_stage, to=0)
        if 0 in self.stages:
            yield self.channel.receive(Topic.BATCH_DONE, instruction.batch, source=self.last_stage)


@dataclass(kw_only=True)
class Scores(Objective):
    """Scores a whole batch with several metrics. No weighting of micro-batches is right for every metric."""

    metrics: Mapping[str, Metric | None]  # None stands for the loss

    def score(self, layers: nn.Module, inputs: Any, device: torch.device) -> Score:
        target = target_on(device, self.target)
        with passing_l1_weight(), LossWatcher(on_trial=False) as watcher:
            output = layers.forward(inputs) if self.loss_fn else layers.forward(inputs, target)
        values, call = {}, watcher.call
        for name, metric in self.metrics.items():
            if metric is not None:
                value = metric(output, target)
            elif self.loss_fn:
                value, call = watch(self.loss_fn, output, target)
            else:
                value = own_loss(output)
            values[name] = as_loss(value, name)
        count = default_count(self.loss_fn) if "loss" in values else None
        return values, call.token_count if call else count and count(target)


def named_metrics(metric: Any) -> dict[str, Metric | None] | None:
    """Check `Pipeline.evaluate`'s argument, and return it as `RunOptions.metrics`."""
    if metric is None:
        return None
    is_dict = isinstance(metric, Mapping)
    for function in metric.values() if is_dict else [metric]:
        check_callable(
            "metric", function, "lambda output, target: (output.argmax(1) == target).float().mean()"
        )
    return {"loss": None, **metric} if is_dict else {"metric": metric}


def weighted_mean(scores: Sequence[Score], name: str, counts: Sequence[float]) -> float:
    """The mean of one metric over the batches. One with nothing to count is left out, since its value may be NaN."""
    total = sum(
        count * float(values[name]) for (values, _), count in zip(scores, counts, strict=True) if count
    )
    return total / sum(counts) if any(counts) else math.nan


def _on_the_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode and turn off gradients. Afterwards each module gets its own mode back."""
    modes, was_training = {module: module.training for module in model.modules()}, model.training
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        with uninterrupted():
            model.train(was_training)  # a layer may do more there than set its flag
            for module, training in modes.items():
                module.training = training
