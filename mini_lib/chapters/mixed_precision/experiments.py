"""Experiments on half precision: which dtype each operation gets, and what a loss scale saves."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mini_lib.checks import check_choice
from mini_lib.course.data import Examples, fashion_mnist
from mini_lib.course.models import char_transformer, seeded, small_resnet
from mini_lib.course.precision import FORMATS, AssortedOps
from mini_lib.course.text import Vocabulary, next_token_loss, python_help_text, token_batches

MODELS = ("assorted operations", "transformer", "ResNet")
SCALE_POWERS = range(0, 41, 2)
MICROBATCH_POWERS = (0, 4, 8, 12, 14)  # log2 of the number of micro-batches in a batch


def small_transformer(blocks: int, seed: int = 0) -> tuple[nn.Module, Examples]:
    """A narrow transformer, since a CPU may emulate float16 very slowly, and a micro-batch of 256 tokens."""
    text = python_help_text()
    vocabulary = Vocabulary(text)
    model = char_transformer(len(vocabulary), blocks=blocks, width=32, context=32, seed=seed)
    return model, token_batches(vocabulary.encode(text), 8, 32, 1, seed)[0]


def example(name: str) -> tuple[nn.Module, Tensor]:
    """Return a model that is small enough to list operation by operation, and an input for it."""
    check_choice("model", name, MODELS)
    if name == "ResNet":
        return small_resnet(blocks=1, width=8), fashion_mnist(flat=False)[0].inputs[:8]
    if name == "transformer":
        model, batch = small_transformer(blocks=1)
        return model, batch.inputs
    with seeded(0):
        return AssortedOps(), torch.randn(8, 64)


class GradientStudy(NamedTuple):
    """The gradients of one micro-batch, and what becomes of them in half precision."""

    # Of the non-zero float32 gradients at the linear layers, which are the ones that autocast would make half.
    log2_sizes: Tensor
    # The relative error of the weights' gradient, which is not finite after an overflow. The keys are the format,
    # and log2 of the factor on the loss: the loss scale over the number of micro-batches.
    errors: dict[str, dict[int, float]]


def study_gradients(device: torch.device, seed: int = 0) -> GradientStudy:
    """Run an untrained transformer's backward pass in each format, with every factor that the widget offers."""
    model, batch = small_transformer(blocks=2, seed=seed)
    model, inputs, targets = model.to(device), batch.inputs.to(device), batch.targets.to(device)

    def gradient(loss: Tensor, tensors: list[Tensor]) -> Tensor:
        parts = torch.autograd.grad(loss, tensors, retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    weights: list[Tensor] = list(model.parameters())
    # A weight's gradient is a sum over all the tokens, so it is the first to overflow.
    halves: list[Tensor] = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(
                lambda layer, inputs, output: halves.extend([*inputs, *layer.parameters(), output])
            )
    loss = next_token_loss(model(inputs), targets)
    exact, sizes = gradient(loss, weights), gradient(loss, halves).abs()
    study = GradientStudy(sizes[sizes > 0].log2().cpu(), {name: {} for name in FORMATS})
    for name, dtype in FORMATS.items():
        with torch.autocast(device.type, dtype):
            loss = next_token_loss(model(inputs).float(), targets)
        for power in range(-max(MICROBATCH_POWERS), SCALE_POWERS.stop, SCALE_POWERS.step):
            unscaled = gradient(loss * 2.0**power, weights) / 2.0**power
            study.errors[name][power] = ((unscaled - exact).norm() / exact.norm()).item()
    return study
