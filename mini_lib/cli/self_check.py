"""The doctor's checks. Each runs the library on a device, and returns its error against a reference, or raises.

The reference for numbers is plain PyTorch in float64 on the CPU. It runs none of the library, and none of the
float32 and half-precision kernels that training uses, so the checks can fail on the CPU too.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mini_lib import Pipeline, enable_autocast, enable_checkpointing
from mini_lib.course.models import residual_mlp, seeded
from mini_lib.memory import MemoryMeter, reference_peak
from mini_lib.precision import best_half_dtype, native_half_dtypes

CPU = torch.device("cpu")
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4}  # relative errors that rounding explains


class Mismatch(Exception):
    """A result is further from its reference than rounding explains."""


def check_training(device: torch.device) -> str:
    """Compare how five updates move the weights, in a two-stage pipeline and in a plain loop."""
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    plain, inputs, targets = _problem()
    start, optimizer = _flatten(plain.parameters()), sgd(plain.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        _backward(plain, inputs, targets)
        optimizer.step()

    found = []
    for dtype, limit in LIMITS.items():
        model, inputs, targets = _problem(CPU, dtype)
        with Pipeline(
            model, 2, F.cross_entropy, sgd, schedule="1f1b", microbatches=4, devices=device
        ) as pipe:
            pipe.fit([(inputs, targets)] * 5)
        moved, expected = (_flatten(trained.parameters()) - start for trained in (model, plain))
        found.append(_compare("updates", dtype, moved, expected, limit))
    return "; ".join(found)


def check_meter(device: torch.device) -> str:
    """Compare the meter's peak for one step with that of the device's allocator."""
    model, inputs, targets = _problem(device, torch.float32, samples=8192)

    def step() -> None:
        F.cross_entropy(model(inputs), targets).backward()
        model.zero_grad()

    step()  # a maths library takes its workspace at the first call
    with MemoryMeter.of(model) as meter:
        step()
    log = meter.log()
    metered, allocated = log.peak - log.total[0], reference_peak(step, device)
    found = f"peak {metered:,} bytes; the allocator says {allocated:,}"
    # The allocator's peak includes the scratch space inside an op, which no meter of tensors sees. A GPU's
    # reductions take megabytes of that, so there the lower bound is what the allocator held between the ops.
    between_ops = max(log.allocated) - log.allocated[0] if log.allocated else allocated
    if not 0.98 * min(between_ops, allocated) <= metered <= 1.02 * allocated:
        raise Mismatch(found)
    return found


def check_offload(device: torch.device) -> str:
    """Check that recomputation, and on a GPU offloading, each save memory and leave the gradients unchanged."""
    variants = ["kept", "recomputed"] if device == CPU else ["kept", "recomputed", "offloaded"]
    expected, peaks = _backward(*_problem(samples=2048)), []
    for variant in variants:
        model, inputs, targets = _problem(device, samples=2048)
        if variant != "kept":
            for layer in model:
                enable_checkpointing(layer, variant == "offloaded")
        with MemoryMeter.of(model) as meter:
            gradients = _backward(model, inputs, targets)
        found = _compare("gradients", torch.float64, gradients, expected, LIMITS[torch.float64])
        peaks.append(meter.log().peak_of("activations"))
    found += "; bytes of activations: " + ", ".join(
        f"{peak:,} {variant}" for peak, variant in zip(peaks, variants, strict=True)
    )
    if any(after >= before for before, after in itertools.pairwise(peaks)):
        raise Mismatch(found)
    return found


def check_autocast(device: torch.device) -> str:
    """Compare the outputs in each native half-precision format with those in float64."""
    plain, inputs, _ = _problem()
    expected, found = _flatten([plain(inputs)]), []
    for dtype in native_half_dtypes(device) or [best_half_dtype(device)]:
        model, inputs, _ = _problem(device, torch.float32)
        enable_autocast(model, dtype=dtype)
        output = model(inputs)
        if output.dtype != dtype:
            raise Mismatch(f"autocast to {dtype} gave {output.dtype}")
        found.append(_compare("outputs", dtype, _flatten([output]), expected, 4 * torch.finfo(dtype).eps))
    return "; ".join(found)


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "training": check_training,
    "memory meter": check_meter,
    "offload": check_offload,
    "autocast": check_autocast,
}


def _problem(
    device: torch.device = CPU, dtype: torch.dtype = torch.float64, samples: int = 64
) -> tuple[nn.Sequential, Tensor, Tensor]:
    """The same model, inputs and targets at every call."""
    with seeded(0):
        inputs, targets = torch.randn(samples, 64), torch.randint(10, (samples,))
    model = residual_mlp(depth=12, features=64, activation="gelu")
    return model.to(device, dtype), inputs.to(device, dtype), targets.to(device)


def _backward(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    """Run a forward and a backward, and return all the gradients as one vector."""
    F.cross_entropy(model(inputs), targets).backward()
    return _flatten(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _compare(what: str, dtype: torch.dtype, actual: Tensor, expected: Tensor, limit: float) -> str:
    error = ((actual - expected).norm() / expected.norm()).item()
    found = f"{str(dtype).removeprefix('torch.')} {what} are off by {error:.1e} (limit {limit:.1e})"
    if not error <= limit:  # written so that NaN fails
        raise Mismatch(found)
    return found
