"""The loss path that is exact for any function of the model's output, such as a contrastive loss.

The loss is computed once, on all the micro-batches' outputs joined together, and each backward pass starts from its own
part of that loss's gradient. Under GPipe all the outputs exist before the first backward pass. Other synchronous
schedules first *preview* them, with forward passes that keep no graph, as in Gradient Cache (Gao et al., 2021).

Only training takes this path. An evaluation sends such a batch through the stages in one piece.

An asynchronous schedule cannot wait for that. There a micro-batch's own output stands in for those that are still to
come. That is exact if the loss is a sum of terms for single samples, which the batch's last output confirms.
"""

from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from mini_lib.comm.base import PeerStoppedError, Task, Topic
from mini_lib.comm.collectives import all_to_all
from mini_lib.devices import other_generators, reseed
from mini_lib.memory.replay import ModuleState
from mini_lib.pipeline.batches.cutting import joined, resized
from mini_lib.pipeline.engine.stage import Activations
from mini_lib.pipeline.loss.objective import BatchLoss, Gradients, as_loss, target_on
from mini_lib.pipeline.loss.paths import NOT_ADDITIVE, LossPath, NeedsPathError, unsplit_because
from mini_lib.pipeline.loss.trial import check_self_contained
from mini_lib.schedule import Kind
from mini_lib.tree import map_tensors, tensors_in, unflatten


class JoinedLoss(BatchLoss):
    is_complete = False  # whether the loss and all its gradients are known

    @cached_property
    def outputs(self) -> dict[int, Activations]:
        """The outputs so far, by their micro-batches' numbers over all the replicas."""
        return {}

    @cached_property
    def estimates(self) -> dict[int, Gradients]:
        """The gradients that an asynchronous schedule has used before the batch was complete, by position."""
        return {}

    def before_passes(self) -> Task[None]:
        worker, size = self.worker, len(self.part.microbatches)
        schedule = worker.config.schedule
        actions = schedule.actions[schedule.worker_of[worker.last_stage]]
        kinds = [
            action.kind
            for action in actions
            if action.stage == worker.last_stage and action.microbatch < size
        ]
        has_early_backward = Kind.BACKWARD in kinds[:size]
        if has_early_backward and not schedule.asynchronous:
            yield from self.preview()

    def preview(self) -> Task[None]:
        """Run this worker's forward passes of the batch. Their graphs are dropped, and no buffer is changed."""
        worker = self.worker
        for forward in sorted(instruction for instruction in worker.todo if instruction.kind == Kind.FORWARD):
            worker.current, stage = forward, worker.stages[forward.stage]
            state = yield from worker.receive_inputs(forward, Topic.PREVIEW)
            state.leaves, state.substitutes = stage.leaves_of(state.inputs), state.borrowed
            state.layers_before = ModuleState(stage.layers)
            generators = other_generators()
            try:
                worker.is_previewing = True
                outputs = Activations.detached(stage.replay(state))
            finally:
                worker.is_previewing = False
            if other_generators() != generators:  # the forward pass that counts would draw other numbers
                raise unsplit_because("a layer draws from Python's or numpy's random numbers")
            if stage.index == worker.last_stage:
                yield from self.add(forward.position, outputs)
            else:
                worker.channel.send(
                    Topic.PREVIEW, forward.microbatch, (outputs, None), stage.index, stage.index + 1
                )

    def objective(self, position: int) -> None:
        """The forward pass ends in the model's output."""

    def add(self, position: int, outputs: Activations) -> Task[None]:
        if self.is_complete:  # the preview has already given this output
            return
        _check_samples_come_first(outputs, max(self.part.microbatches[position].samples, 1))
        number = self.part.first + position
        self.outputs[number] = outputs
        if len(self.outputs) == len(self.part.microbatches):
            yield from self._complete()
        elif self.worker.config.schedule.asynchronous:
            _, gradients = self._differentiate({number: outputs})
            self.output_gradients[position] = self.estimates[position] = gradients[number]

    def _complete(self) -> Task[None]:
        """The first replica collects all the outputs, computes the loss, and hands each replica its gradients."""
        worker, size = self.worker, len(self.part.microbatches)
        group = worker.config.ranks_of(worker.last_stage)
        replies: list[Any] = [None] * len(group)
        label = worker.channel.label(Topic.OUTPUTS, 0, self.number)
        received = yield from all_to_all(worker.comm, group, label, [self.outputs, *replies[1:]])
        if worker.replica == 0:
            outputs = {number: output for replica in received for number, output in replica.items()}
            loss, gradients = self._differentiate(outputs)
            worker.recorder.add_loss(self.number, loss, 1.0)
            replies = [{number % size: gradients[number] for number in replica} for replica in received]
        label = label._replace(topic=Topic.OUTPUT_GRADIENTS)
        self.output_gradients, *_ = yield from all_to_all(worker.comm, group, label, replies)
        self.outputs, self.is_complete = {}, True
        for position, estimate in self.estimates.items():
            exact = target_on(worker.stages[worker.last_stage].device, self.output_gradients.pop(position))
            if not all(map(_agree, estimate, exact)):
                raise unsplit_because("loss_fn compares samples, and the schedule is asynchronous")

    def _differentiate(self, outputs: dict[int, Activations]) -> tuple[Tensor, dict[int, Gradients]]:
        """The batch's loss, and its gradient with respect to each of these outputs."""
        stage, run = self.worker.stages[self.worker.last_stage], self.worker.run
        values, leaves = {}, {}
        for number, output in outputs.items():
            tensors = stage.leaves_of(output)
            values[number] = unflatten(tensors, output.skeleton)
            leaves[number] = list(compress(tensors, output.need_gradient))
        whole_output = self._join(values)
        reseed(stage.device, hash((run.seed, run.earlier_updates + self.number)))
        try:
            assert stage.config.loss_fn is not None
            with stage.autocast():
                target = map_tensors(Tensor.clone, target_on(stage.device, self.part.target))
                loss = as_loss(stage.config.loss_fn(whole_output, target))
        except Exception as error:
            if run.is_retry and self.number == run.first_batch:
                raise unsplit_because("loss_fn fails on outputs that are detached and joined") from error
            raise
        inputs = tensors_in(leaves)
        check_self_contained(loss, inputs)
        found = iter(torch.autograd.grad(loss * stage.updater.loss_scale(), inputs, allow_unused=True))
        return loss, map_tensors(lambda _: next(found), leaves)

    def _join(self, outputs: dict[int, Any]) -> Any:
        """The output of the whole batch. The first of `outputs` stands in for any that are missing."""
        sizes = [microbatch.samples for microbatch in self.part.all_microbatches]
        first = min(outputs)
        stand_in = map_tensors(Tensor.detach, outputs[first])
        try:
            parts = [
                outputs[number] if number in outputs else resized(stand_in, sizes[first], size)
                for number, size in enumerate(sizes)
                if size
            ]
            return joined(parts, list(filter(None, sizes)))
        except RuntimeError as error:
            raise unsplit_because("the micro-batches' outputs differ in shape") from error


class ProbedLoss(JoinedLoss):
    """Previews one micro-batch of another size than usual, to see whether dimension 0 of each output is the samples.

    A dimension may be as long as a micro-batch by chance, but not for two sizes of micro-batch.
    """

    def before_passes(self) -> Task[None]:
        yield from self.preview()
        raise PeerStoppedError  # the last stage reports the outcome

    def add(self, position: int, outputs: Activations) -> Task[None]:
        _check_samples_come_first(outputs, self.part.microbatches[position].samples)
        raise NeedsPathError(LossPath.JOINED, NOT_ADDITIVE)


def _check_samples_come_first(outputs: Activations, samples: int) -> None:
    if any(tensor.shape[:1] != (samples,) for tensor in outputs.tensors):
        raise unsplit_because(
            "the model returns a tensor whose dimension 0 is not the samples (if that is its loss, pass loss_fn=None)"
        )


def _agree(estimate: Tensor | None, exact: Tensor | None) -> bool:
    """Whether two gradients are equal but for rounding. Values that have overflowed cannot disagree."""
    if estimate is None or exact is None:
        return estimate is exact
    return not (estimate - exact).norm() > (1e-2 if exact.itemsize < 4 else 1e-5) * exact.norm()
