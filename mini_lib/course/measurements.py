"""The measurements that the GPU report records, and that the chapters repeat on the reader's own device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from mini_lib.course.data import Examples, batches, fashion_mnist
from mini_lib.course.device import sized
from mini_lib.course.models import char_transformer, small_resnet
from mini_lib.course.precision import AssortedOps
from mini_lib.course.recomputation import Plan, Workload, measure_memory
from mini_lib.course.tasks import fashion_task
from mini_lib.course.text import next_token_loss
from mini_lib.course.timing import ratios, time_in_turns
from mini_lib.memory import reference_peak
from mini_lib.pipeline import Pipeline
from mini_lib.precision import best_half_dtype, trace_ops

MIB = 2**20
BLOCKS = 16
PLANS = {"plain": Plan(), "recomputed": Plan(BLOCKS)}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PATIENCE = 40  # seconds, after which a comparison begins no further round

Figures = dict[str, str | list[float]]


class Measurement(NamedTuple):
    """What was run, and the figures by their labels. A figure is a word, or a list with one number for each round."""

    setup: str
    figures: Figures


class TransformerSize(NamedTuple):
    blocks: int
    width: int
    context: int
    batch_size: int
    vocabulary: int = 8192
    heads: int | None = None  # by default, one for each 128 of the width

    def build(self, device: torch.device) -> Workload:
        """The transformer, with a batch of random tokens."""
        heads = self.heads or max(1, self.width // 128)
        with device:  # a large model would take long to initialise on the CPU
            model = char_transformer(
                self.vocabulary, blocks=self.blocks, width=self.width, heads=heads, context=self.context
            )
            inputs, targets = (
                torch.randint(self.vocabulary, (self.batch_size, self.context)) for _ in range(2)
            )
        return Workload(model, Examples(inputs, targets), next_token_loss)

    def __str__(self) -> str:
        return f"{self.blocks} blocks of width {self.width}, on {self.batch_size} x {self.context} tokens"


def default_size(device: torch.device) -> TransformerSize:
    """On a GPU, a transformer that takes about 4 GiB to train."""
    return sized(
        TransformerSize(4, 64, 64, 8, vocabulary=128),
        gpu=TransformerSize(4, 1024, 512, 16),
        rehearsal=TransformerSize(4, 8, 8, 4, vocabulary=16),
        device=device,
    )


def deep_transformer(device: torch.device, batch_size: int = 16, blocks: int = BLOCKS) -> TransformerSize:
    """A narrow transformer with a token for each character of Python's help. On a GPU, 32 samples take 2.5 GB."""
    width = sized(64, gpu=256, rehearsal=8, device=device)
    return TransformerSize(blocks, width, width, batch_size, vocabulary=103, heads=4)


def deep_resnet(device: torch.device, batch_size: int = 16, blocks: int = BLOCKS) -> Workload:
    """A narrow ResNet, with a batch of Fashion-MNIST."""
    width = sized(32, gpu=128, rehearsal=4, device=device)
    model = small_resnet(blocks=blocks, width=width, stride=1, activation="gelu")
    train, _ = fashion_mnist(flat=False, device=device)
    return Workload(model.to(device), batches(*train, batch_size, steps=1)[0], nn.functional.cross_entropy)


def recomputation(device: torch.device) -> Measurement:
    """The peak memory and the step time of one transformer, with and without recomputation."""
    size = deep_transformer(device, batch_size=sized(16, gpu=64, rehearsal=2, device=device))
    work = size.build(device)
    optimizer = torch.optim.Adam(work.model.parameters())
    figures: Figures = {}
    steps = {name: partial(train_step, plan.apply(work), optimizer) for name, plan in PLANS.items()}
    milliseconds = _milliseconds(steps, device)
    for name, plan in PLANS.items():
        log = measure_memory(plan.apply(work), optimizer)
        figures[f"Peak memory, {name} (MiB)"] = [log.peak / MIB]
        figures[f"Peak activations, {name} (MiB)"] = [log.peak_of("activations") / MIB]
        figures[f"Step time, {name} (ms)"] = milliseconds[name]
    figures["Step time, recomputed over plain"] = ratios(milliseconds["recomputed"], milliseconds["plain"])
    return Measurement(f"{size}, in float32 with Adam", figures)


def meter_against_allocator(device: torch.device) -> Measurement:
    """Compare how far memory rises in a training step, by the meter and by the allocator.

    What is held throughout is left out, since both count it alike and it would make the meter look more
    exact.
    """
    figures: Figures = {}
    setup = f"{BLOCKS} blocks, on batches of 16, in float32 with Adam"
    if device.type not in ("cpu", "cuda"):
        device = torch.device("cpu")
        setup += ", on the CPU, since this device's allocator cannot be read"
    for model, build in [("transformer", deep_transformer(device).build), ("resnet", deep_resnet)]:
        for name, plan in PLANS.items():
            work = plan.apply(build(device))
            optimizer = torch.optim.Adam(work.model.parameters())
            step = partial(train_step, work, optimizer)
            step()  # the optimizer's state and the libraries' workspaces are made here
            log, allocated = measure_memory(work, optimizer), reference_peak(step, device)
            figures[f"{model}, {name}: the allocator's rise (MiB)"] = [allocated / MIB]
            figures[f"{model}, {name}: the meter's rise, as a fraction"] = [
                (log.peak - log.total[0]) / allocated
            ]
    return Measurement(setup, figures)


def gaps(device: torch.device) -> Measurement:
    """The mean gap on each stage of an asynchronous pipeline."""
    stages, updates = 8, sized(200, rehearsal=10)
    task, sgd = fashion_task(device=device), partial(torch.optim.SGD, lr=0.003, momentum=0.9)
    pipe = Pipeline(task.model(0), stages, task.loss_fn, sgd, schedule="async")
    trace = pipe.fit(task.batches(updates, 0), progress=False)
    figures: Figures = {}
    for stage in range(stages):
        mean_gap = fmean(gap for gap in trace.gaps(stage) if gap is not None)
        figures[f"Mean gap on stage {stage}, whose delay is {trace.delays(stage)[-1]}"] = [mean_gap]
    setup = f"the residual MLP, for {updates} updates of SGD with learning rate 0.003 and momentum 0.9"
    return Measurement(setup, figures)


def autocast_dtypes(device: torch.device) -> Measurement:
    """The dtype that each of some common ops returns under the device's own autocast."""
    with torch.autocast(device.type, torch.float16):
        ops = trace_ops(AssortedOps().to(device), torch.randn(8, 64, device=device))
    return Measurement(
        "autocast to float16, where each op is given the output of the linear layer",
        {op.name: str(op.outputs[0]).removeprefix("torch.") for op in ops},
    )


def precision_speed(device: torch.device) -> Measurement:
    """The speed of a matrix product, and of a transformer's two passes, in each format."""
    side, size = sized(256, gpu=8192, rehearsal=8, device=device), default_size(device)
    matrix, work = torch.randn(side, side, device=device), size.build(device)
    products = {name: partial(torch.mm, *[matrix.to(dtype)] * 2) for name, dtype in DTYPES.items()}
    passes = {name: partial(_accumulate_gradients, work, dtype) for name, dtype in DTYPES.items()}
    figures: Figures = {}
    for name, times in _milliseconds(products, device).items():
        figures[f"Matrix product, {name} (TFLOP/s)"] = [2 * side**3 / time / 1e9 for time in times]
    for name, times in _milliseconds(passes, device).items():
        figures[f"Forward and backward, {name} (ms)"] = times
    return Measurement(f"matrices of side {side}, and under autocast {size}", figures)


def pipeline_overhead(device: torch.device, size: TransformerSize | None = None) -> Measurement:
    """The step time of four stages that share one device, over that of a plain PyTorch loop."""
    size, steps, microbatches = size or default_size(device), 3, 4
    work, on_gpu = size.build(device), device.type == "cuda"
    dtype = best_half_dtype(device) if on_gpu else torch.float32

    # Every side trains the same weights with the same optimizer state, so that one copy may fill the device.
    # A learning rate of 0 costs as much as any other, and keeps all the losses equal.
    def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=on_gpu)
        optimizer.state = shared_state
        return optimizer

    shared_state: Any = defaultdict(dict)
    plain_optimizer = adamw(work.model.parameters())

    def plain_loop(parts: int) -> float:
        for _ in range(steps):
            loss = _accumulate_gradients(work, dtype, parts)
            plain_optimizer.step()
            plain_optimizer.zero_grad()
        return loss.item()

    def pipeline_loop(pipe: Pipeline) -> float:
        return pipe.fit([work.batch] * steps, progress=False).losses[-1]

    loops = {"Plain": partial(plain_loop, 1), "Gradient accumulation": partial(plain_loop, microbatches)}
    for schedule in ("1f1b", "zero-bubble", "async"):
        pipe = Pipeline(
            work.model,
            4,
            work.loss_fn,
            adamw,
            schedule=schedule,
            microbatches=microbatches,
            autocast=dtype if on_gpu else None,
        )
        loops[f'4 stages under "{schedule}"'] = partial(pipeline_loop, pipe)
    losses = [loop() for loop in loops.values()]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-3, atol=0)

    milliseconds = _milliseconds(loops, device)
    plain = milliseconds.pop("Plain")
    figures: Figures = {"Plain step (ms)": [time / steps for time in plain]}
    figures |= {f"{name}, over the plain step": ratios(times, plain) for name, times in milliseconds.items()}
    precision = str(dtype).removeprefix("torch.")
    return Measurement(f"{size} in {microbatches} micro-batches, in {precision} with AdamW", figures)


MEASUREMENTS: dict[str, Callable[[torch.device], Measurement]] = {
    "recomputation": recomputation,
    "meter": meter_against_allocator,
    "autocast": autocast_dtypes,
    "precision": precision_speed,
    "gaps": gaps,
    "pipeline": pipeline_overhead,
}


def train_step(work: Workload, optimizer: torch.optim.Optimizer) -> None:
    """One forward, backward and update."""
    work.backward()
    optimizer.step()
    optimizer.zero_grad()


def _accumulate_gradients(work: Workload, dtype: torch.dtype, microbatches: int = 1) -> torch.Tensor:
    """Run both passes under autocast on each micro-batch in turn, and return the batch's loss."""
    losses = []
    for inputs, targets in zip(*(tensor.chunk(microbatches) for tensor in work.batch), strict=True):
        with torch.autocast(inputs.device.type, dtype, enabled=dtype != torch.float32):
            loss = work.loss_fn(work.model(inputs), targets) / microbatches
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def _milliseconds(works: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, list[float]]:
    """The time of each piece of work in each of a few rounds."""
    seconds = time_in_turns(works, sized(3, gpu=7, rehearsal=1, device=device), device, PATIENCE)
    return {name: [1000 * time for time in times] for name, times in seconds.items()}
