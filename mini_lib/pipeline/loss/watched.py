"""The loss path for a function that returns the result of one call of one of torch's losses.

Each micro-batch contributes that call's total and its token count. The batch's count is known only after the last
forward pass. Until then an estimate keeps the gradients near their true size, as loss scaling and staleness mitigation
need, and just before the optimizer step the estimate is replaced with the true count.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.comm.base import Label, Task, Topic, Wait
from mini_lib.pipeline.engine.stage import Activations
from mini_lib.pipeline.loss.objective import BatchLoss, Objective, as_loss, loss_and_output, target_on
from mini_lib.pipeline.loss.paths import NOT_ADDITIVE, unsplit_because
from mini_lib.pipeline.loss.reduction import LossCall, watch
from mini_lib.pipeline.loss.trial import next_path, try_loss
from mini_lib.scalars import Scalar, add_up, as_scalar, choose, divide_or_zero, scale_in_place


class WatchedLoss(BatchLoss):
    estimate: Scalar = 0.0  # of the batch's token count
    finished_forwards = 0

    @cached_property
    def counts(self) -> dict[int, Scalar | None]:
        """The token count of each micro-batch, by its position. A loss that is a sum has none."""
        return {}

    def objective(self, position: int) -> Objective | None:
        if not self.part.microbatches[position].samples:
            return super().objective(position)
        return _WatchedObjective(self, position)

    def total_and_weight(self, position: int, layers: nn.Module, inputs: Any, device: torch.device) -> Any:
        """Run the layers and the loss. Returns the loss's total, and the weight on its gradient."""
        call = self._watch(position, layers, inputs, device)
        self.counts[position] = call.token_count
        if call.token_count is None:
            return call.total, 1.0
        # The first micro-batch with anything to count gives the estimate.
        weight = self.weight_of(position)
        self.estimate = choose(self.estimate, self.estimate, call.token_count / choose(weight, weight, 1.0))
        return call.total, divide_or_zero(1.0, self.estimate)

    def add(self, position: int, outputs: Activations) -> Task[None]:
        """After the last forward pass, send every rank this replica's count and the estimate that it has used."""
        worker = self.worker
        for total in outputs.tensors:
            worker.recorder.add_loss(self.number, total, 1.0, self.counts[position])
        self.finished_forwards += 1
        if self.finished_forwards == len(self.part.microbatches) and not worker.run.evaluating:
            counts = [count for count in self.counts.values() if count is not None]
            message = (add_up(counts), self.estimate) if counts else None
            for rank in range(worker.config.world):
                worker.comm.send(rank, Label(Topic.COUNTS, worker.last_stage, self.number), message)
        yield from ()

    def before_step(self) -> Task[None]:
        """The gradients have been divided by the estimate. Make that a division by the true count."""
        worker, messages = self.worker, []
        for rank in worker.config.ranks_of(worker.last_stage):
            messages.append((yield Wait(rank, Label(Topic.COUNTS, worker.last_stage, self.number))))
        if own := messages[worker.replica]:
            for stage in worker.stages.values():
                count = add_up(as_scalar(message[0], stage.device) for message in messages if message)
                scale_in_place(
                    stage.updater.gradients(), divide_or_zero(as_scalar(own[1], stage.device), count)
                )

    def _watch(self, position: int, layers: nn.Module, inputs: Any, device: torch.device) -> LossCall:
        """Run the layers and the loss, and raise `NeedsPathError` unless the loss belongs on this path."""
        tried, has_own_loss = self.worker.tried_losses, self.worker.config.loss_fn is None
        loss_fn, output = loss_and_output(self.worker.config.loss_fn, layers, inputs)
        own = self.part.all_microbatches[self.part.first + position]
        others = [other for other in self.part.all_microbatches if other.samples and other is not own][-1:]
        sizes = tuple(microbatch.samples for microbatch in (own, *others))
        # A model's own loss has been tried on `sample`, since no stage could run it on other inputs.
        is_tried = (
            sizes in tried
            or has_own_loss
            or not others
            or try_loss(loss_fn, layers, output, own, others[0], device)
        )
        try:
            loss, call = watch(loss_fn, output, target_on(device, own.target))
        except Exception:
            if own.loss_weight:
                raise
            call = None  # a loss may refuse a micro-batch without labels, and yet accept the whole batch
        if has_own_loss:
            if call is None:
                raise unsplit_because(f"the model finds its own loss, and {NOT_ADDITIVE}")
        elif call is None or call.follows_statistics or tried.get(sizes, call.kind) != call.kind:
            raise next_path(loss_fn, layers, output, own, device)
        as_loss(loss)
        if is_tried:
            tried[sizes] = call.kind
        return call


class _WatchedObjective(Objective):
    """Its weight is known only once the loss has been computed."""

    def __init__(self, loss: WatchedLoss, position: int) -> None:
        self.loss, self.position = loss, position

    def score(self, layers: nn.Module, inputs: Any, device: torch.device) -> Tensor:
        total, self.weight = self.loss.total_and_weight(self.position, layers, inputs, device)
        return total
