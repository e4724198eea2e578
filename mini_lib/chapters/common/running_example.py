"""The transformer that runs through the course, its memory budget, and how a training step of it is measured."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.chapters.common.running_table import BUDGET, MIB, Line
from mini_lib.chapters.common.threads import using_threads
from mini_lib.course.data import Examples
from mini_lib.course.device import Device, device_name, pick_device, sized
from mini_lib.course.measurements import train_step
from mini_lib.course.models import char_transformer
from mini_lib.course.recomputation import Workload
from mini_lib.course.text import next_token_loss, python_help_text
from mini_lib.course.timing import ratios, time_in_turns
from mini_lib.memory import MemoryLog, MemoryMeter
from mini_lib.pipeline import Pipeline

BLOCKS, WIDTH, HEADS, CONTEXT = 8, 256, 4, 64
VOCABULARY = 256  # a token is one byte of text
BATCH_SIZE = 16
loss_fn = next_token_loss


def make_model(device: Device = None) -> nn.Sequential:
    """The tour's transformer, always with the same weights: an embedding, 8 blocks and a head."""
    model = char_transformer(VOCABULARY, blocks=BLOCKS, width=WIDTH, heads=HEADS, context=CONTEXT)
    return model.to(pick_device(device))


def make_batch(device: Device = None) -> tuple[Tensor, Tensor]:
    """Sixteen sequences of text, and for each position the byte that follows it."""
    length = sized(CONTEXT, rehearsal=4) + 1
    text = python_help_text().encode()[: BATCH_SIZE * length]
    tokens = torch.tensor(list(text), device=pick_device(device)).view(BATCH_SIZE, length)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def make_workload(device: Device = None) -> Workload:
    """The model with its batch and its loss."""
    return Workload(make_model(device), Examples(*make_batch(device)), loss_fn)


def make_optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    """AdamW, one tensor at a time. On a GPU it would otherwise make temporary copies as large as the model."""
    return torch.optim.AdamW(parameters, lr=3e-4, foreach=False)


@contextlib.contextmanager
def memory_budget(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Raise `torch.OutOfMemoryError` as soon as the code in the `with` block needs more than the budget."""
    device = next(model.parameters()).device
    if device.type != "cuda":
        with _BudgetMeter.of(model, optimizer):
            yield
        return
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()  # the limit applies only when the allocator asks the GPU for more
    capacity = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(BUDGET / capacity, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction, device)


class _BudgetMeter(MemoryMeter):
    """Only CUDA's allocator can be given a limit, so on any other device the memory meter enforces it."""

    def __torch_dispatch__(self, *operation: Any, **options: Any) -> Any:
        result = super().__torch_dispatch__(*operation, **options)
        held = self._new_samples().peak
        if held > BUDGET:
            raise torch.OutOfMemoryError(
                f"Out of memory: the tensors need {held / MIB:.1f} MiB, and the budget is {BUDGET / MIB:.0f} MiB. "
                "The memory meter enforced this limit. The machine itself has more."
            )
        return result


def measure(technique: str, step: Callable[[], object], meter: MemoryMeter, device: Device = None) -> Line:
    """Measure `step`, which makes one update. `meter` names the tensors of its model and its optimizer.

    In a process group, every rank calls this and gets the line of the rank that needed the most memory.
    """
    device = pick_device(device)
    times = _time_against_plain_step(step, device)
    with meter:  # after the timed steps, since the optimizer makes its state in its first
        step()
    peaks = [meter.log().peak]
    if torch.distributed.is_initialized():
        peaks *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(peaks, peaks[0])
    return Line(technique, len(peaks), max(peaks), times, device_name(device))


def measure_pipeline(technique: str, pipe: Pipeline, device: Device = None) -> Line:
    """Measure a pipeline of the running example, and close it. Each worker counts as a device."""
    device = pick_device(device)
    batch = make_batch(device)
    with pipe:
        # The pauses of one long run neither flush an asynchronous pipeline nor copy the weights back.
        with contextlib.closing(pipe.iter_fit(repeat(batch), every=1, copy_weights=False)) as updates:
            times = _time_against_plain_step(lambda: next(updates), device)
        logs = pipe.fit([batch] * 2, progress=False, memory=True).memory  # two, so that batches can overlap
    by_worker: dict[int, list[MemoryLog]] = {}
    for stage, log in logs.items():
        by_worker.setdefault(pipe.schedule.worker_of[stage], []).append(log)
    peak = max(map(joint_peak, by_worker.values()))
    return Line(technique, len(by_worker), peak, times, device_name(device))


def joint_peak(logs: Iterable[MemoryLog]) -> int:
    """The most bytes that several stages held at the same moment, which can be less than the sum of their peaks."""
    changes: list[tuple[float, int]] = []
    for log in logs:
        growths = (after - before for before, after in pairwise([0, *log.total]))
        changes += zip(log.times, growths, strict=True)
    return max(accumulate(growth for _, growth in sorted(changes)))


def _time_against_plain_step(work: Callable[[], object], device: torch.device) -> list[float]:
    """In each round, the time of `work` over that of the tour's plain step. One CPU core stands for one device."""
    plain = make_workload(device)
    plain_step = partial(train_step, plain, make_optimizer(plain.model.parameters()))
    with using_threads(1):
        seconds = time_in_turns({"plain": plain_step, "work": work}, sized(5, rehearsal=1), device)
    return ratios(seconds["work"], seconds["plain"])
