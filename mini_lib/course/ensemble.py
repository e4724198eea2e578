"""Many runs as one batched model: the arithmetic of `Pipeline`, without its messages.

With stashing, an asynchronous pipeline is an ordinary training loop in which each stage's gradient is taken
at the weights that the stage had a little while ago. `torch.vmap` runs that loop for many runs together, so
Python's cost for each pass is paid once. Nor does it loop over micro-batches: those of one batch meet at most
two versions of a stage, so the stage runs once for each version, on all the samples that use it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mini_lib.course.data import Examples
from mini_lib.course.experiment import Progress
from mini_lib.course.settings import Settings
from mini_lib.course.stack import Stack, Weights, shared_by, unit_of
from mini_lib.course.tasks import Task
from mini_lib.pipeline.batches.microbatch import default_count, split_batch
from mini_lib.scalars import read_all
from mini_lib.tree import tensors_in


class Ensemble:
    """Trains its `members` together. Dimension 0 of every weight indexes them.

    They must have the same numbers of steps and micro-batches and, with several micro-batches, of stages.
    """

    def __init__(self, members: Sequence[Settings], task: Task) -> None:
        self.members, self.task, self.step = members, task, 0
        self.progress = list(map(Progress, members))
        first = members[0]
        models = {seed: task.model(seed) for seed in {member.seed for member in members}}
        self.batches = {seed: task.batches(first.steps, seed) for seed in models}
        self.model = models[first.seed]
        self.stages = first.split(self.model)
        self.sizes = list(map(len, torch.arange(task.batch_size).tensor_split(first.microbatches)))
        self.units = next(self.model.parameters()).new_tensor(list(map(unit_of, members)))

        # Neighbouring members that can share their optimizers get one stack for each stage that has weights.
        self.stacks: list[Stack] = []
        sharing = slice(0)
        for shared, group in groupby(members, shared_by):
            own_models = [models[member.seed] for member in group]
            sharing = slice(sharing.stop, sharing.stop + len(own_models))
            for stage, layers in enumerate(shared.split(self.model)):
                weights = {}
                for name, _ in layers.named_parameters():
                    stacked = torch.stack([_transposed(model.get_parameter(name)) for model in own_models])
                    weights[name] = _scale(stacked.detach(), 1 / self.units[sharing])
                if weights:
                    self.stacks.append(Stack(weights, shared, stage, sharing, self.sizes))

    def train_until(self, step: int) -> Iterator[None]:
        """Train until `step` updates are done, or all of them, and score the members. Yields after each update."""
        end, losses = min(step, self.members[0].steps), []
        if self.step >= end or all(run.diverged for run in self.progress):
            return
        while self.step < end:
            if self.step == end - 1:
                gaps = self._gaps()
            losses.append(self._update())
            self.step += 1
            yield
        by_member = torch.stack(losses, 1).tolist()
        newest = self._joined(stack.weights for stack in self.stacks)
        self.model.eval()
        for member, run in enumerate(self.progress):
            if not run.diverged:
                weights = {name: weight[member] for name, weight in newest.items()}
                accuracy, loss = self.task.score(
                    _call(self.model, weights, x) for x in self.task.scored_inputs()
                )
                self.progress[member] = run.extended(by_member[member], accuracy, gaps[member], loss)
        self.model.train()

    @torch.enable_grad()
    def _update(self) -> Tensor:
        """Train on the next batch, and return each member's loss."""
        batches = {seed: all_batches[self.step] for seed, all_batches in self.batches.items()}
        self._check_loss_weights(batches.values())
        inputs, targets = map(
            torch.stack, zip(*(batches[member.seed] for member in self.members), strict=True)
        )
        # The weights for the first part of the batch, and for the second on those stages that have one
        versions = [
            self._joined(stack.parts[index].weights for stack in self.stacks if index < len(stack.parts))
            for index in range(2)
        ]
        for weight in tensors_in(versions):
            weight.requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # vmap cannot batch fused attention
            losses = torch.vmap(self.task.loss_fn)(torch.vmap(self._forward)(versions, inputs), targets)
        losses.sum().backward()
        for stack in self.stacks:
            stack.update(versions)
        return losses.detach()

    def _forward(self, versions: list[Weights], x: Any) -> Tensor:
        """One member's output. Each stage runs each version of its weights on that version's part of the batch."""
        # With several micro-batches, the members have the same stages, and so the same parts.
        divided = {stack.stage: stack.parts for stack in self.stacks if len(stack.parts) > 1}
        for stage, layers in enumerate(self.stages):
            if stage in divided:
                pieces = x.split([sum(part.sizes) for part in divided[stage]])
                # A stage may work in place, which autograd forbids on the views that `split` returns.
                x = torch.cat([_call(layers, versions[i], piece.clone()) for i, piece in enumerate(pieces)])
            else:
                x = _call(layers, versions[0], x)
        return x

    def _joined(self, by_stack: Iterable[Weights]) -> Weights:
        """Join the stacks' weights that have the same name, and undo their division by the learning rate."""
        by_name = defaultdict(list)
        for weights in by_stack:
            for name, weight in weights.items():
                by_name[name].append(weight)
        return {name: _scale(torch.cat(pieces), self.units) for name, pieces in by_name.items()}

    def _gaps(self) -> list[float]:
        """Each member's mean gap on stage 0 in the coming update."""
        gaps = torch.zeros_like(self.units)
        for stack in self.stacks:
            if stack.stage == 0:
                gaps[stack.members] = stack.gaps()
        return (gaps * self.units).tolist()

    def _check_loss_weights(self, batches: Iterable[Examples]) -> None:
        """Raise a `ValueError` unless `Pipeline` would weight each micro-batch by its fraction of the samples."""
        count, microbatches = default_count(self.task.loss_fn), []
        for batch in batches:
            microbatches += split_batch(batch, len(self.sizes), 1, count, training=True).replicas[0]
        loss_weights = read_all(microbatch.loss_weight for microbatch in microbatches)
        if not np.allclose(
            loss_weights, [part.samples / sum(self.sizes) for part in microbatches], rtol=1e-6
        ):
            raise ValueError("These batches weight their micro-batches unevenly. Use `train`.")


def _call(layers: nn.Module, weights: Weights, x: Any) -> Any:
    """Run some of the model's layers on one member's stored weights."""
    substitutes = {name: _transposed(weights[name]) for name, _ in layers.named_parameters()}
    return torch.func.functional_call(layers, substitutes, (x,), tie_weights=False)


def _transposed(weight: Tensor) -> Tensor:
    """Transpose a matrix. Matrices are stored that way, since it is the layout in which autograd returns gradients."""
    return weight.t() if weight.ndim == 2 else weight


def _scale(stacked: Tensor, by_member: Tensor) -> Tensor:
    """Multiply each member's part of `stacked` by that member's factor, in place."""
    return stacked.mul_(by_member.view(-1, *[1] * (stacked.ndim - 1)))
