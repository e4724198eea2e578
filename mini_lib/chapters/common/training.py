"""The plain training loop, which the checkers compare with and the experiments run."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def training_steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Any],
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> Iterator[Tensor]:
    """Make one update from each batch of (inputs, targets), and then yield that batch's loss."""
    for inputs, targets in batches:
        loss = loss_fn(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def train_plain(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> None:
    """Make all the updates of `training_steps` at once, for a caller that does not need the losses."""
    for _ in training_steps(model, optimizer, batches):
        pass
