"""Every schedule on two processes: beside torch's own where it has one, and beside the simulator.

The favours are those of `processes`. The transformer has eight blocks here, so that four stages can be equal.
A step is timed on the workers, from the first forward to the last update, since a call also hands the weights over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from statistics import median
from time import perf_counter

import torch

from benchmarks.harness import Row, interleave
from benchmarks.processes import MICROBATCHES, Work, sgd, torchs_rank, transformer
from mini_lib import Pipeline
from mini_lib.course.ranks import Ranks
from mini_lib.course.timing import ratios
from mini_lib.devices import now
from mini_lib.pipeline import Trace
from mini_lib.schedule import SCHEDULES, Costs, Schedule, make_schedule, search_schedule, simulate
from mini_lib.schedule.named import ASYNCHRONOUS, stages_for

ROUNDS, BATCHES = 7, 3
CUTS = {2: (5, 5), 4: (3, 2, 2, 3)}
OURS = [name for name in SCHEDULES if name != "sequential"]
TORCHS = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "breadth-first": "LoopedBFS",
    "zb-v": "ZBVZeroBubble",
    "dualpipe-v": "DualPipeV",
}
TORCHS_ALONE = "InterleavedZeroBubble"


def work() -> Work:
    return transformer(blocks=8, batches=BATCHES)


class Field:
    """The contenders. Each call of one trains on the batches, and notes how long its workers took for a step."""

    def __init__(self, stack: ExitStack, gpus: bool) -> None:
        self.stack, self.gpus, self.ranks = stack, gpus, stack.enter_context(Ranks(2))
        self.batches = work().batches
        self.contenders: dict[str, Callable[[], list[float]]] = {}
        self.steps: defaultdict[str, list[float]] = defaultdict(list)
        self.traces: defaultdict[str, list[Trace]] = defaultdict(list)
        self.schedules: dict[str, Schedule] = {}

    def add_ours(self, name: str, schedule: Schedule) -> None:
        (model, loss_fn, _), self.schedules[name] = work(), schedule
        devices = [f"cuda:{worker}" for worker in schedule.worker_of.values()] if self.gpus else "cpu"
        pipe = Pipeline(
            model, CUTS[schedule.stages], loss_fn, sgd, None, schedule, devices=devices, backend="shm"
        )
        self.stack.enter_context(pipe)

        def fit() -> list[float]:
            self.traces[name].append(trace := pipe.fit(self.batches, progress=False, cuda_events=self.gpus))
            self.steps[name].append(trace.timeline.duration / BATCHES)
            return trace.losses

        self.contenders[name] = fit

    def add_torchs(self, kind: str, like: Schedule) -> None:
        batches, gpus, cuts, v = self.batches, self.gpus, CUTS[like.stages], like.worker_of.get(3) == 0

        def train(rank: int) -> tuple[list[float], float, float]:
            fit = torchs_rank(work, rank, gpus, kind, cuts, v)
            torch.distributed.barrier()
            began, (losses, _) = perf_counter(), fit(batches)
            return losses, began, now(torch.device("cuda", rank) if gpus else torch.device("cpu"))

        def fit() -> list[float]:
            losses, began, ended = zip(*self.ranks.run(train, timeout=600), strict=True)
            self.steps[kind].append((max(ended) - began[0]) / BATCHES)
            return max(losses, key=len)

        self.contenders[kind] = fit


def race(field: Field) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each contender's seconds in each round: for a step, and for the whole call."""
    for name in OURS:
        field.add_ours(name, make_schedule(name, stages_for(name, workers=2), MICROBATCHES))
        if name in TORCHS:
            field.add_torchs(TORCHS[name], like=field.schedules[name])
    field.add_torchs(TORCHS_ALONE, like=field.schedules["interleaved"])
    losses = {name: fit() for name, fit in field.contenders.items()}
    costs = Costs.measured(field.traces["dualpipe-v"][0].events)
    # The cap is DualPipeV's memory.
    field.add_ours("searched", search_schedule(4, 2, MICROBATCHES, costs, cap=2.5).schedule)
    losses["searched"] = field.contenders["searched"]()
    for name in losses.keys() - ASYNCHRONOUS:
        torch.testing.assert_close(losses[name], losses["1F1B"], rtol=1e-4, atol=0)
    calls = interleave(field.contenders, ROUNDS, "cpu")  # each waits for its own losses
    return {name: field.steps[name][-len(own) :] for name, own in calls.items()}, calls


def run(device: torch.device) -> Iterator[Row]:
    with ExitStack() as stack:
        steps, calls = race(
            field := Field(stack, gpus=device.type == "cuda" and torch.cuda.device_count() > 1)
        )
    for name, own in steps.items():
        yield Row(f"A step of {name}", [1e3 * each for each in own], "ms")
    for name, kind in TORCHS.items():
        yield Row(f"{name} / torch's {kind}", ratios(steps[name], steps[kind]), at_most=1.0)
    ours, theirs = (
        min(names, key=lambda name: median(steps[name]))
        for names in (field.schedules.keys() - ASYNCHRONOUS, steps.keys() - field.schedules.keys())
    )
    yield Row(
        f"Our best exact, {ours} / torch's best, {theirs}", ratios(steps[ours], steps[theirs]), at_most=0.95
    )
    for name in (ours, theirs):
        extra = [1e3 * (call - BATCHES * step) for call, step in zip(calls[name], steps[name], strict=True)]
        yield Row(f"A call of {name}, beyond its steps", extra, "ms")
    for name, schedule in field.schedules.items():
        traces = field.traces[name][-len(steps[name]) :]
        simulated = [
            simulate(schedule, BATCHES, Costs.measured(each.events)).duration / BATCHES for each in traces
        ]
        yield Row(f"{name}, measured / simulated", ratios(steps[name], simulated), at_least=0.9, at_most=1.1)
    both = [Costs.measured(trace.events).per_stage(4) for trace in field.traces["dualpipe-v"]]
    yield Row(
        "A split backward / a whole one", [1 + sum(c["split_overhead"]) / sum(c["backward"]) for c in both]
    )
    yield Row("W's share of it, on stage 1", [costs["weight_share"][1] for costs in both])
