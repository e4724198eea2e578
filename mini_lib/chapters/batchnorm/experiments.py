"""Experiments on how splitting a batch changes BatchNorm's statistics, and what the model learns."""

import dataclasses
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import nn

from mini_lib.batchnorm import find_batchnorm, simulate_batchnorm
from mini_lib.chapters.common.training import training_steps
from mini_lib.checks import check_choice
from mini_lib.course.data import Examples, accuracy, batches, fashion_mnist
from mini_lib.course.device import Device, pick_device, sized
from mini_lib.course.models import small_resnet
from mini_lib.course.settings import lr_factor
from mini_lib.pipeline.evaluation import evaluating

BATCH_SIZE = 64
REPLICA_COUNTS = (1, 2, 4, 8, 16, 32, 64)
ORDERS = ("shuffled", "sorted by class")
FIXES = ("none", "pooled statistics", "GroupNorm")
STEPS_BETWEEN_TESTS = 20


@dataclasses.dataclass
class TrainingRun:
    """A training run so far: the loss at each step, and the test accuracy after some of them."""

    model: nn.Module
    losses: list[float] = dataclasses.field(default_factory=list)
    accuracies: dict[int, float] = dataclasses.field(default_factory=dict)

    @property
    def final_loss(self) -> float:
        return fmean(self.losses[-STEPS_BETWEEN_TESTS:])

    @property
    def final_accuracy(self) -> float:
        return self.accuracies[max(self.accuracies)]


class Experiment:
    """A small ResNet on 8 x 8 images, whose 4 x 4 feature maps give BatchNorm few values from each sample.

    On a GPU the network is deeper and wider, and trains for longer.
    """

    def __init__(self, device: Device = "cpu") -> None:
        self.device = pick_device(device)
        self.blocks, self.width, self.steps, self.seeds = sized(
            (1, 16, 120, 3),
            gpu=(2, 32, 200, 3),
            rehearsal=(1, 4, STEPS_BETWEEN_TESTS, 1),
            device=self.device,
        )
        self.train_set, self.test_set = fashion_mnist(8, flat=False, device=self.device)

    def network(self, seed: int = 0) -> nn.Sequential:
        return small_resnet(blocks=self.blocks, width=self.width, seed=seed).to(self.device)

    def batches(self, order: str, steps: int, seed: int = 0) -> Iterator[Examples]:
        """Yield the training batches. Both orders have the same ones: sorting only reorders each batch."""
        check_choice("order", order, ORDERS)
        for images, labels in batches(*self.train_set, BATCH_SIZE, steps, seed):
            indices = slice(None) if order == "shuffled" else labels.argsort(stable=True)
            yield Examples(images[indices], labels[indices])

    def training(
        self, replicas: int, order: str = "shuffled", fix: str = "none", seed: int = 0
    ) -> Iterator[TrainingRun]:
        """Train on simulated replicas, and yield the run each time that its test accuracy is measured."""
        check_choice("fix", fix, FIXES)
        model = self.network(seed)
        if fix == "GroupNorm":
            for name, layer in find_batchnorm(model).items():
                model.set_submodule(name, nn.GroupNorm(4, layer.num_features, device=self.device))
        simulate_batchnorm(model, replicas, pool=fix == "pooled statistics")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, self.steps))
        run = TrainingRun(model)
        steps = training_steps(model, optimizer, self.batches(order, self.steps, seed))
        for step, loss in enumerate(steps, start=1):
            scheduler.step()
            run.losses.append(loss.item())
            if step % STEPS_BETWEEN_TESTS == 0:
                with evaluating(model):
                    run.accuracies[step] = accuracy(model(self.test_set.inputs), self.test_set.targets)
                yield run

    def train(self, replicas: int, order: str = "shuffled", fix: str = "none", seed: int = 0) -> TrainingRun:
        """Return the finished run of `training`."""
        *_, run = self.training(replicas, order, fix, seed)
        return run
