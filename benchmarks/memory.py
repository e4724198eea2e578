"""The meter against torch's allocators, the price of recomputation, and what each schedule holds."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.harness import Row, interleave
from mini_lib.course.measurements import BLOCKS, PLANS, deep_transformer, meter_against_allocator, train_step
from mini_lib.course.recomputation import measure_memory
from mini_lib.course.timing import ratios
from mini_lib.pipeline import Pipeline

STAGES = [3, 2, 2, 3]  # two blocks on each, with the embedding on the first and the head on the last


def run(device: torch.device) -> Iterator[Row]:
    for part in (meter_error, recomputation, growth):
        yield from part(device)


def meter_error(device: torch.device) -> Iterator[Row]:
    for label, figure in meter_against_allocator(device).figures.items():
        case, _, quantity = label.partition(": ")
        if quantity.startswith("the meter's"):
            yield Row(f"Error of the meter's peak: {case}", [100 * abs(float(figure[0]) - 1)], "%", at_most=2)


def recomputation(device: torch.device) -> list[Row]:
    # Each recomputation has a fixed cost in Python as well, which a smaller batch would not outweigh.
    plain = deep_transformer(device, batch_size=64).build(device)
    works = {name: plan.apply(copy.deepcopy(plain)) for name, plan in PLANS.items()}
    gradients, peaks, steps = {}, {}, {}
    for name, work in works.items():
        work.backward()
        gradients[name] = [parameter.grad for parameter in work.model.parameters()]
        work.model.zero_grad()
        peaks[name] = measure_memory(work).peak_of("activations")
        steps[name] = partial(train_step, work, torch.optim.Adam(work.model.parameters()))
    torch.testing.assert_close(gradients["recomputed"], gradients["plain"])
    seconds = interleave(steps, rounds=9, device=device)
    saving, cost = peaks["plain"] / peaks["recomputed"], ratios(seconds["recomputed"], seconds["plain"])
    return [
        Row(f"Peak activations of {BLOCKS} blocks, 64 samples: plain / recomputed", [saving], at_least=3),
        Row(f"Step time of {BLOCKS} blocks, 64 samples: recomputed / plain", cost, at_most=1.5),
    ]


def first_stage_peak(schedule: str, microbatches: int, device: torch.device) -> int:
    """The peak of activations on the first stage of an 8-block transformer, with micro-batches of two samples."""
    work = deep_transformer(device, batch_size=2 * microbatches, blocks=sum(STAGES) - 2).build(device)
    model, sgd = nn.Sequential(*work.model.children()), partial(torch.optim.SGD, lr=0.01)
    with Pipeline(model, STAGES, work.loss_fn, sgd, schedule=schedule, microbatches=microbatches) as pipe:
        return pipe.fit([work.batch], progress=False, memory=True).memory[0].peak_of("activations")


def growth(device: torch.device) -> list[Row]:
    def grown(schedule: str) -> list[float]:
        return [first_stage_peak(schedule, 16, device) / first_stage_peak(schedule, 4, device)]

    what = "Peak activations on the first of 4 stages, 16 / 4 micro-batches"
    return [
        Row(f"{what}: GPipe", grown("gpipe"), at_least=3.5),
        Row(f"{what}: 1F1B", grown("1f1b"), at_most=1.05),
    ]
