"""Checkers for the exercises on activations, gradient accumulation and recomputation."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mini_lib.chapters.common.checking import (
    require_same_gradients,
    require_same_state,
    small_mlp,
    watch_passes,
)
from mini_lib.chapters.common.running_example import CONTEXT, VOCABULARY, loss_fn, make_model
from mini_lib.course.data import Examples
from mini_lib.course.exercise import checker, require, require_close
from mini_lib.course.models import make_activation, seeded
from mini_lib.course.recomputation import Workload, measure_memory
from mini_lib.memory import MemoryMeter

MEMORY_LIMIT, EXTRA_FLOPS_LIMIT = 0.6, 0.13


@checker
def check_kept_bytes(kept_bytes: Callable[[int, int, str], int]) -> str:
    """Compare the formula with the bytes that an MLP really saves for its backward pass."""
    hints = {
        "gelu": "Count 4 bytes for each number in the MLP's input, and in GELU's input and output.",
        "relu": "ReLU saves its output, and the next layer saves the same tensor.",
    }
    for activation, hint in hints.items():
        for samples, width in torch.randint(2, 40, (4, 2)).tolist():
            mlp = nn.Sequential(
                nn.Linear(width, 4 * width), make_activation(activation), nn.Linear(4 * width, width)
            )
            with MemoryMeter.of(mlp) as meter:
                output = mlp(torch.randn(samples, width))
            measured = meter.log().by_kind["activations"][-1] - output.nbytes
            call = f"kept_bytes({samples}, {width}, {activation!r})"
            require_close(kept_bytes(samples, width, activation), measured, call, hint=hint)
    return "The meter agrees to the byte."


@checker
def check_accumulate_any(accumulate_any: Callable[[nn.Module, Tensor, Tensor, int], object]) -> str:
    """Check that micro-batches of any size give the batch's gradient, and run one at a time."""
    for samples, limit in [(12, 4), (10, 4), (7, 2), (11, 5), (3, 8)]:
        plain = small_mlp().float()
        model = copy.deepcopy(plain)
        inputs, targets = torch.randn(samples, 3), torch.randint(2, (samples,))
        passes = watch_passes(model, limit)
        accumulate_any(model, inputs, targets, limit)
        require(
            "FF" not in "".join(passes),
            "Run each micro-batch's backward pass before the next forward, to free its activations.",
        )
        F.cross_entropy(plain(inputs), targets).backward()
        hint = f"That is with {samples} samples, at most {limit} at once. Does every sample count equally?"
        require_same_gradients(model, plain, hint, if_missing="Call backward, and leave the result in .grad.")
    return "Every sample counts equally, and only one micro-batch is in memory at a time."


@checker
def check_second_forward(second_forward: Callable[[nn.Module, Tensor], Tensor]) -> str:
    """Check that running a block again gives the same output and gradients, and leaves the block as it was."""
    last = nn.utils.parametrizations.spectral_norm(nn.Conv1d(3, 1, 1))  # its output depends on its buffers
    inner = nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True), nn.Dropout(0.2), last)
    block = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, momentum=0.3), nn.Tanh(), inner)
    x = torch.randn(8, 3, 5, requires_grad=True)
    block(x + 1)  # so that the statistics are not those that a reset would give
    plain, before = copy.deepcopy(block), copy.deepcopy(block)

    same_x = x.detach().requires_grad_()
    with seeded(1):
        output = second_forward(block, x)
    with seeded(1):
        expected = plain(same_x)
    hint = "In training, BatchNorm uses the batch's own statistics and dropout is on. A layer may read its buffers."
    require_close(output, expected, "The output", tolerance=1e-5, hint=hint)
    require(all(layer.training for layer in block.modules()), "The block should still be in training mode.")

    require(
        output.requires_grad, "The output has no graph, and making one is what the second forward is for."
    )
    try:
        output.exp().sum().backward()
    except RuntimeError as error:
        require(
            "inplace" not in str(error),
            "The backward pass needs the buffers that you overwrote with old values. Run the block on copies.",
        )
        raise
    expected.exp().sum().backward()
    require_same_state(block, before, "The block's {} has changed.")
    require_same_gradients(block, plain, if_missing="Copy only the buffers.", tolerance=1e-4)
    require(x.grad is not None, "No gradient reached x, so the layers before this block would never train.")
    require_close(x.grad, same_x.grad, "The gradient of x", tolerance=1e-4)

    block(2 * x), before(2 * x)
    require_same_state(
        block, before, "The block's {} is wrong after the next ordinary forward. Undo what you switch off."
    )
    return "It gives the same output and gradients, and leaves the block as it was."


@checker
def check_budget(save_memory: Callable[[nn.Module], object]) -> str:
    """Check that the changed model has the same gradients, and meets the limits on memory and FLOPs."""
    batch = Examples(*torch.randint(VOCABULARY, (2, 4, CONTEXT)))
    work, plain = (Workload(make_model("cpu"), batch, loss_fn) for _ in range(2))
    own_weights = nn.ParameterList(work.model.parameters())  # whatever the answer wraps or removes
    save_memory(work.model)

    memory = measure_memory(work).peak_of("activations") / measure_memory(plain).peak_of("activations")
    extra = _count_flops(work) / _count_flops(plain) - 1
    if_missing = "It no longer trains. Keep every layer, and freeze none."
    require_same_gradients(own_weights, plain.model, if_missing=if_missing, tolerance=1e-5)

    result = f"Activations peak at {memory:.1%} of the plain model's, for {extra:.1%} more FLOPs."
    require(memory <= MEMORY_LIMIT, f"{result} The limit on memory is {MEMORY_LIMIT:.0%}.")
    require(extra <= EXTRA_FLOPS_LIMIT, f"{result} The limit on extra FLOPs is {EXTRA_FLOPS_LIMIT:.0%}.")
    return result


def _count_flops(work: Workload) -> int:
    """Count the FLOPs of a forward and a backward pass, which leaves its gradients in the model."""
    with FlopCounterMode(display=False) as counter:
        work.backward()
    return counter.get_total_flops()
