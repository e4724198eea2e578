"""Checkers for the exercises on fine-tuning."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.chapters.common.checking import random_doubles, weights_of
from mini_lib.chapters.common.training import training_steps
from mini_lib.course.exercise import WrongAnswer, checker, require, require_close
from mini_lib.pipeline import Pipeline
from mini_lib.tree import tensors_in


@checker
def check_merge(
    merge: Callable[[Any], nn.Linear], adapt: Callable[[nn.Linear, int, float], nn.Module]
) -> str:
    """Check that one linear layer computes what an adapted one does. `adapt` is the chapter's `LoRALinear`."""
    for inputs, outputs, has_bias in [(6, 6, True), (5, 7, True), (7, 4, False)]:
        layer, x = adapt(nn.Linear(inputs, outputs, has_bias), 2, inputs), torch.randn(9, inputs)
        for weight in layer.parameters():
            nn.init.normal_(weight)
        expected, merged = layer(x), merge(layer)
        require(isinstance(merged, nn.Linear), f"Return an nn.Linear, not a {type(merged).__name__}.")
        hint = (
            "It needs the frozen weight, the adapter's product times the scale, and the bias if there is one."
        )
        require_close(merged(x), expected, "The merged layer's output", tolerance=1e-4, hint=hint)
        require(
            torch.equal(layer(x), expected), "merge has changed the layer that it was given. Work on a copy."
        )
    return "One matrix gives the same outputs, so the adapter costs nothing once training is over."


@checker
def check_layers(to_layers: Callable[[Any], Iterable[nn.Module]], net: nn.Module) -> str:
    """Check that the layers compute what `net` does, also when each one is a stage of a pipeline."""
    net = copy.deepcopy(net).double()
    plain, layers = copy.deepcopy(net), to_layers(net)
    require(isinstance(layers, Iterable), f"Return an nn.Sequential, not a {type(layers).__name__}.")
    model = nn.Sequential(*layers)
    require(
        set(model.parameters()) == set(net.parameters()),
        "The layers should hold all of the net's own parameters, and no others. Keep its modules as attributes.",
    )
    require(
        all(len(list(layer.parameters())) <= 2 for layer in model),
        "One layer holds several of the net's modules, so they cannot go to different stages.",
    )
    x, target = random_doubles(2, 6, 8)
    F.mse_loss(plain(x), target).backward()
    hint = "The head needs the stem's output, so every layer between them must pass it on."
    require_close(model(x), plain(x), "The output", hint=hint)

    sgd = partial(torch.optim.SGD, lr=1)
    pipe = Pipeline(model, len(model), F.mse_loss, sgd, schedule="gpipe", microbatches=2)
    try:
        pipe.fit([(x, target)], progress=False)
    except RuntimeError:
        raise WrongAnswer(
            "It works unsplit, but not in stages. Pass the skip on as a value, not in an attribute."
        ) from None
    for (name, weight), before in zip(net.named_parameters(), plain.parameters(), strict=True):
        require_close(before - weight, before.grad, f"In stages, the gradient of {name}", hint=hint)
    return f"In {len(model)} stages, it gets the unsplit net's gradients."


@checker
def check_cut(
    cut: Callable[[dict[str, Any], int], Iterable[Any]], predict: Callable[[Any], torch.Tensor]
) -> str:
    """Check that the micro-batches are even, and together give the same predictions as the whole batch."""
    for samples, steps, parts in [(4, 4, 2), (6, 8, 4), (7, 5, 3), (3, 3, 3), (9, 9, 4), (2, 3, 1)]:
        batch = {
            "signal": torch.randn(steps, samples),
            "mask": torch.rand(steps, steps).tril(),
            "lengths": torch.randint(1, steps + 1, (samples,)).tolist(),
            "gain": torch.rand(samples) + 1,
        }
        case = f"With {samples} samples of {steps} steps in {parts} parts"
        pieces = list(cut(copy.deepcopy(batch), parts))
        require(len(pieces) == parts, f"{case}, it returns {len(pieces)} micro-batches.")
        hint = "Read predict again. Which dimension of each value, if any, runs over the samples?"
        try:
            found = [predict(piece) for piece in pieces]
        except (RuntimeError, LookupError, TypeError) as error:
            raise WrongAnswer(f"{case}, predict fails on a micro-batch: {error!r}. {hint}") from None
        hint += " The samples must stay in their order."
        require_close(torch.cat(found), predict(batch), f"{case}, the prediction", tolerance=1e-5, hint=hint)
        sizes = list(map(len, found))
        require(
            max(sizes) - min(sizes) <= 1, f"{case}, the sizes are {sizes}. They may differ by one at most."
        )
    return "The micro-batches give the whole batch's predictions, even where it has as many samples as steps."


@checker
def check_snapshot(snapshot: Callable[..., Any], restore: Callable[..., object]) -> str:
    """Snapshot a run, restore it into new objects, and check that both runs continue identically."""
    batches = torch.randn(6, 2, 4, 4)

    def fresh() -> tuple[nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def train(model: nn.Module, optimizer: Any, scheduler: Any, data: torch.Tensor) -> None:
        for _ in training_steps(model, optimizer, data, F.mse_loss):
            scheduler.step()

    def state(model: nn.Module, optimizer: Any, scheduler: Any) -> dict[str, list[Any]]:
        return {
            "the weights, or BatchNorm's statistics": [
                tensor.tolist() for tensor in model.state_dict().values()
            ],
            "Adam's running means": [tensor.tolist() for tensor in tensors_in(optimizer.state_dict())],
            "the learning rate, or the scheduler's count": [
                optimizer.param_groups[0]["lr"],
                scheduler.last_epoch,
            ],
            "the random numbers that dropout will draw": torch.get_rng_state().tolist(),
        }

    first, second = fresh(), fresh()
    train(*first, batches[:3])
    saved, then = snapshot(*first), state(*first)
    train(*first, batches[3:])  # the run continues before it fails
    restore(saved, *second)
    for what, value in state(*second).items():
        require(
            value == then[what],
            f"After restore, something differs from the time of the snapshot: {what}. "
            "Save that too, as a copy that later updates cannot change.",
        )
    train(*second, batches[3:])
    require_close(weights_of(second[0]), weights_of(first[0]), "A weight of the resumed run")
    return (
        "The resumed run ends on the unbroken run's weights. pipe.save keeps the same things for each stage."
    )
