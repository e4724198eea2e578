"""Project the memory, traffic and time of stages x replicas, and measure them on small real runs.

A projection is of a stack of the course's transformer blocks, cut into equal stages with a device each, and
trained by Adam in float32 under 1F1B. Matrix products run at one fixed speed, and all else is free. Every
link has the same speed, no latency and no other traffic. Averaging starts when a stage's last backward ends.
"""

import dataclasses
import math
import statistics
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from mini_lib.checks import check_count, check_positive
from mini_lib.course.device import Device, pick_device
from mini_lib.course.models import TransformerBlock, seeded
from mini_lib.pipeline import Pipeline, Trace
from mini_lib.schedule import Kind

FLOAT = 4  # bytes
SAVED_PER_BLOCK = 16  # a block keeps this many times its input for the backward pass


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, and the rows of `context` tokens that make one update."""

    blocks: int = 32
    width: int = 4096
    context: int = 2048
    rows: int = 1024
    microbatch_rows: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(name, value)

    @property
    def parameters(self) -> int:
        return self.blocks * (12 * self.width**2 + 13 * self.width)

    @property
    def tokens(self) -> int:
        return self.rows * self.context

    @property
    def forward_flops(self) -> int:
        """For one token: the linear layers, and then attention. A backward pass takes twice as many."""
        return self.blocks * (24 * self.width**2 + 4 * self.context * self.width)


@dataclasses.dataclass(frozen=True)
class Machine:
    """One device and its link. The defaults are round numbers, and describe no product."""

    flops: float = 100e12  # a second, as achieved
    link: float = 10e9  # bytes a second, each way
    memory: float = 80e9  # bytes

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_positive(name, value)


class Layout(NamedTuple):
    stages: int
    replicas: int

    def __str__(self) -> str:
        return f"{self.stages} \N{MULTIPLICATION SIGN} {self.replicas}"


@dataclasses.dataclass(frozen=True)
class Projection:
    """One update. Bytes are those of the device that holds or sends the most."""

    memory: dict[str, float]  # by kind
    cut_bytes: float  # sent to the neighbouring stages
    averaging_bytes: float  # sent to the other replicas
    seconds: float

    @property
    def total_memory(self) -> float:
        return sum(self.memory.values())


def layouts(job: Job, devices: int) -> list[Layout]:
    """Every way to use all the devices that gives each stage, and each replica, an equal share."""
    return [layout for layout in candidates(job, devices) if refusal(job, layout) is None]


def candidates(job: Job, devices: int) -> list[Layout]:
    """Every way to use all the devices with at most a stage for each block."""
    check_count("devices", devices)
    return [Layout(stages, devices // stages) for stages in range(1, job.blocks + 1) if devices % stages == 0]


def project(job: Job, layout: Layout, machine: Machine) -> Projection:
    """What `job` would cost, under the assumptions at the top of this file.

    >>> print(f"{project(Job(), Layout(stages=4, replicas=16), Machine()).total_memory / 1e9:.0f} GB")
    43 GB
    """
    stages, replicas = layout
    microbatches = count_microbatches(job, layout)
    tokens = job.microbatch_rows * job.context
    weights, message = FLOAT * job.parameters / stages, FLOAT * tokens * job.width
    held = min(microbatches, stages)  # on stage 0
    memory = {
        "parameters": weights,
        "gradients": weights,
        "optimizer state": 2 * weights,
        "activations": held * job.blocks / stages * SAVED_PER_BLOCK * message,
    }
    neighbours = min(stages - 1, 2)
    averaging = 2 * (replicas - 1) / replicas * weights
    forward = tokens * job.forward_flops / stages / machine.flops
    seconds = update_seconds(stages, microbatches, forward, message / machine.link, averaging / machine.link)
    return Projection(memory, neighbours * microbatches * message, averaging, seconds)


def update_seconds(
    stages: int, microbatches: int, forward: float, transfer: float, averaging: float
) -> float:
    """The time of one update under 1F1B, as the simulator would find it. A backward takes two forwards."""
    # After the first, a micro-batch adds a transfer each way to the longest path, bar one in every `stages`.
    later = microbatches - 1
    transfers = 2 * (stages - 1 + later - math.ceil(later / stages))
    return 3 * forward * (microbatches + stages - 1) + transfers * transfer + averaging


def count_microbatches(job: Job, layout: Layout) -> int:
    """For each replica, in one update."""
    stages, replicas = layout
    check_count("stages", stages)
    check_count("replicas", replicas)
    if reason := refusal(job, Layout(stages, replicas)):
        raise ValueError(f"{reason} Choose one of layouts(job, devices).")
    return job.rows // (replicas * job.microbatch_rows)


def refusal(job: Job, layout: Layout) -> str | None:
    """Why `layout` cannot run `job`, whatever the memory."""
    if job.blocks % layout.stages:
        return f"stages={layout.stages} cannot share {job.blocks} blocks equally."
    if job.rows % (layout.replicas * job.microbatch_rows):
        each = f", {job.microbatch_rows} at a time" if job.microbatch_rows > 1 else ""
        return f"replicas={layout.replicas} cannot share {job.rows} rows equally{each}."
    return None


def build_model(job: Job) -> nn.Sequential:
    with seeded(0):
        return nn.Sequential(*(TransformerBlock(job.width, 1, "gelu", 0.0) for _ in range(job.blocks)))


def run(
    job: Job,
    layout: Layout,
    updates: int,
    *,
    backend: str = "local",
    memory: bool = False,
    device: Device = "cpu",
) -> Trace:
    """Really train a small job on random rows, with one thread for each worker."""
    microbatches, (stages, replicas) = count_microbatches(job, layout), layout
    if FLOAT * replicas * (4 * job.parameters + job.tokens * job.width) > 2e9:
        raise ValueError(
            "job would take over 2 GB, which is too big to run here. Make it smaller, or project it."
        )
    device, generator = pick_device(device), torch.Generator().manual_seed(0)
    batch = torch.randn(2, job.rows, job.context, job.width, generator=generator).to(device).unbind()
    cuts = [job.blocks // stages] * stages
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with Pipeline(
            build_model(job).to(device),
            cuts,
            F.mse_loss,
            torch.optim.Adam,
            schedule="1f1b",
            microbatches=microbatches,
            replicas=replicas,
            backend=backend,
        ) as pipe:
            return pipe.fit([batch] * updates, memory=memory, progress=False)
    finally:
        torch.set_num_threads(threads)


def measure_bytes(job: Job, layout: Layout, device: Device = None) -> tuple[int, float]:
    """The highest peak on any stage's meter, and the most that a stage sends across its cuts in an update."""
    # Adam's state is there from the second update on.
    trace = run(job, layout, updates=2, memory=True, device=device)
    sent = [0] * layout.stages
    for event in trace.events:
        if event.batch == event.replica == 0:
            sent[event.stage] += event.bytes
    return max(log.peak for log in trace.memory.values()), max(sent)


def measure_seconds(job: Job, layout: Layout, updates: int = 6) -> float:
    """The median time from one update to the next, with a process for each worker if there are several.

    They run on the CPU: the projection gives each worker a device, and on one GPU they would take turns.
    """
    check_count("updates", updates, least=2)
    trace = run(job, layout, updates, backend="local" if layout == (1, 1) else "gloo")
    return statistics.median(b.end - a.end for a, b in pairwise(trace.select(Kind.STEP, stage=0)))


def measure_link(rank: int) -> float | None:
    """Bytes a second between ranks 0 and 1, in the fastest of a few round trips. Run it with `Ranks.run`."""
    if rank > 1:
        return None
    message, times = torch.zeros(2**20), []
    for _ in range(5):
        began = perf_counter()
        for sender in (0, 1):
            (dist.send if rank == sender else dist.recv)(message, 1 - rank)
        times.append(perf_counter() - began)
    return 2 * message.nbytes / min(times)
