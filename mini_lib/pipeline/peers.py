"""What a stage exchanges besides activations and gradients: tied weights, replicas' sums, and norms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mini_lib.batchnorm import replica_buffers
from mini_lib.comm.base import Comm, Label, Task, Wait
from mini_lib.comm.collectives import all_sum, broadcast
from mini_lib.comm.transfer import to_device
from mini_lib.pipeline.stage import Stage
from mini_lib.pipeline.weights import Version, stand_in


@dataclass
class Activity:
    """What a worker is doing, for the report on a failure or a time-out."""

    stage: int
    work: str = "start"
    microbatch: int | None = None
    count: int = 0

    def begin(self, stage: int, work: str, microbatch: int | None = None) -> None:
        self.stage, self.work, self.microbatch = stage, work, microbatch
        self.count += 1


class Peers:
    """The other stages, as one stage sees them."""

    def __init__(self, stage: Stage, index: int, comm: Comm, activity: Activity) -> None:
        plan = stage.plan
        self.activity = activity
        self.stage = stage
        self.index = index
        self.comm = comm
        self.ranks = [
            plan.rank_of(other, plan.replica_of(comm.rank)) for other in range(plan.schedule.stages)
        ]
        self.twins = [plan.rank_of(index, replica) for replica in range(plan.replicas)]
        self.asynchronous = plan.schedule.asynchronous
        self.lends = [tie for tie in plan.ties if tie.owner == index]
        self.borrows = [tie for tie in plan.ties if tie.borrower == index]
        self.last_lent: object = None

    def send(self, stage: int, topic: str, number: int, value: Any) -> None:
        self.comm.send(self.ranks[stage], Label(f"{topic} for stage {stage}", self.index, number), value)

    def message(self, stage: int, topic: str, number: int) -> Wait:
        return Wait(self.ranks[stage], Label(f"{topic} for stage {self.index}", stage, number))

    def share_tied_weights(self, number: int, delay: int, version: object) -> Task[None]:
        """Before a forward: lend the weights that it will use, unless that `version` has been lent, and borrow."""
        if version == self.last_lent and not self.asynchronous:
            return  # all stages are on one version, so the borrower knows that nothing new comes
        for tie in self.lends:
            parameter, value = self.stage.weights.named[tie.name], None
            if version != self.last_lent:
                weight = self.stage.weights_for(delay).get(parameter, parameter).detach()
                # With a delay, the live weight changes before the borrower has finished with it.
                value = weight.clone() if delay and weight.is_set_to(parameter) else weight
            self.send(tie.borrower, f"weight {tie.alias}", number, value)
        self.last_lent = version
        for tie in self.borrows:
            value = yield self.message(tie.owner, f"weight {tie.alias}", number)
            if value is not None:
                parameter = self.stage.weights.named[tie.alias]
                self.stage.borrowed[parameter] = stand_in(
                    parameter, to_device(value, self.stage.device).detach()
                )

    def return_tied_gradients(self, number: int, version: Version) -> None:
        for tie in self.borrows:
            leaf = version[self.stage.weights.named[tie.alias]]
            self.send(tie.owner, f"gradient of {tie.alias} on stage {tie.borrower}", number, leaf.grad)
            leaf.grad = None

    def collect_tied_gradients(self, number: int) -> Task[Version]:
        found: Version = {}
        for tie in self.lends:
            gradient = yield self.message(
                tie.borrower, f"gradient of {tie.alias} on stage {tie.borrower}", number
            )
            if gradient is not None:
                parameter, gradient = (
                    self.stage.weights.named[tie.name],
                    to_device(gradient, self.stage.device),
                )
                found[parameter] = found[parameter] + gradient if parameter in found else gradient
        return found

    def join_replicas(self, number: int) -> Task[None]:
        """Shares are of the whole batch, so the sum of the replicas' gradients is their mean over it."""
        parameters, remedy = self.stage.weights.trainable, self.stage.updater.remedy
        forfeit = remedy.penalties if remedy else {}
        own = [parameter.grad for parameter in parameters] + [
            forfeit.get(parameter) for parameter in parameters
        ]
        totals = yield from all_sum(self.comm, self.twins, Label("gradient", self.index, number), own)
        # Replicas in one process are handed the very same sums, and go on to change them in place.
        totals = [
            total.to(self.stage.device, copy=True) if isinstance(total, Tensor) else total for total in totals
        ]
        for parameter, gradient, lost in zip(parameters, totals, totals[len(parameters) :], strict=False):
            parameter.grad = gradient
            if lost is not None:
                forfeit[parameter] = lost
        if buffers := replica_buffers(self.stage.layers):
            copies = {name: buffer.clone() for name, buffer in buffers.items()}
            first = yield from broadcast(self.comm, self.twins, Label("buffers", self.index, number), copies)
            # A forward in flight may have saved these, so autograd must not see the write.
            for name, buffer in buffers.items():
                buffer.data.copy_(first[name])

    def publish_norm(self, number: int, squared_norm: Tensor | None) -> None:
        for stage in range(len(self.ranks)):
            self.send(stage, "norm", number, squared_norm)

    def total_norm(self, number: int) -> Task[Tensor]:
        total = torch.zeros((), device=self.stage.device)
        for stage in range(len(self.ranks)):
            total = total + to_device((yield self.message(stage, "norm", number)), self.stage.device)
        return total
