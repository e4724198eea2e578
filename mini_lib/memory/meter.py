"""Count the bytes that tensors hold, over time and by kind (chapter 1).

The meter sees every op. When one creates a storage, the meter adds its bytes, and when the storage dies, it
takes them off. Its kind is found later, from the `holdings`, which name the parameters, the gradients and so
on. A storage that they never name counts as activations.
"""

import importlib
import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_lib.checks import check_choice
from mini_lib.devices import is_accelerator
from mini_lib.memory.allocator import Reading, allocator_of
from mini_lib.tree import tensors_in
from mini_lib.wrapping import check_module

KINDS = ("parameters", "gradients", "optimizer state", "stashed weights", "activations")
Holdings = Mapping[str, Iterable[Tensor | None]]
Change = tuple[float, "_Block", int]  # when a storage grew, and by how many bytes
_time_of = itemgetter(0)


@dataclass(frozen=True, repr=False)
class MemoryLog:
    """From `times[i]` (seconds of `time.perf_counter`) on, each kind held `by_kind[kind][i]` bytes."""

    times: list[float]
    by_kind: dict[str, list[int]]
    # The allocator's bytes at those times, for the whole process. Empty if no allocator was read.
    allocated: Sequence[int] = ()
    reserved: Sequence[int] = ()

    @property
    def total(self) -> list[int]:
        """The bytes of all kinds together, at each time."""
        return [sum(sizes) for sizes in zip(*self.by_kind.values(), strict=True)]

    @property
    def peak(self) -> int:
        """The most bytes held at once."""
        return max(self.total, default=0)

    def peak_of(self, kind: str) -> int:
        """The most bytes that `kind` held at once. Different kinds peak at different times."""
        check_choice("kind of memory", kind, KINDS)
        return max(self.by_kind[kind], default=0)

    def _extend(self, news: "MemoryLog") -> None:
        """Append the result of a meter's `_new_samples`, which replaces any samples that it overlaps."""
        kept = bisect_left(self.times, news.times[0] if news.times else math.inf)
        self.times[kept:] = news.times
        for kind, sizes in self.by_kind.items():
            sizes[kept:] = news.by_kind[kind]

    def __repr__(self) -> str:
        return f"<MemoryLog of {len(self.times)} samples, peak {self.peak:,} bytes>"


@dataclass(eq=False, slots=True)
class _Block:
    """The meter's record of one storage."""

    device: torch.device
    kind: str | None = None  # None until the holdings name it; it counts as activations if they never do
    size: int = 0
    born: float = math.inf
    # An input made elsewhere may be a slice of a whole data set. It counts for its own bytes alone, and only
    # for as long as the holdings name it.
    is_input: bool = False
    watcher: weakref.ref | None = None


class MemoryMeter(TorchDispatchMode):
    """Sees every op inside `with meter:`, and follows each storage that one creates until it dies.

    `holdings()` returns `{kind: tensors}`, and is called on entry, on exit and after a backward pass. It
    adds what was made elsewhere, and tells the kind of what was made inside. All else is "activations".
    Only `device` is counted: by default the accelerator if one was used, and otherwise the CPU.

    >>> model = nn.Linear(100, 10, bias=False)
    >>> with MemoryMeter.of(model) as meter:
    ...     model(torch.ones(100)).sum().backward()
    >>> meter.log().peak_of("gradients")
    4000
    """

    def __init__(self, holdings: Callable[[], Holdings], device: torch.device | str | None = None) -> None:
        if isinstance(holdings, nn.Module) or not callable(holdings):
            raise TypeError("holdings must be a function; to measure a model, use MemoryMeter.of(model)")
        super().__init__()
        # Left to the first op, this import would keep that op's callers, and their tensors, in a reference cycle.
        importlib.import_module("torch._dynamo")
        self._holdings = holdings
        self._device = None if device is None else torch.empty(0, device=device).device  # "cuda" -> "cuda:0"
        self._blocks: dict[int, _Block] = {}  # of the living storages, by id
        self._new_changes: list[Change] = []
        self._changes: list[Change] = []  # those that are already in the log, in order of time
        self._log = MemoryLog([], {kind: [] for kind in KINDS})
        self._reported = 0  # how many samples `_new_samples` has given out that have not changed since
        self._accelerators: set[torch.device] = set()
        self._allocator: Callable[[], Reading] | None = None
        self._readings: dict[float, Reading] = {}  # by time
        self._entered_at = 0.0
        self._backward_pass = -1

    @classmethod
    def of(cls, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Self:
        """A meter for a plain training loop. The model's buffers count with its parameters.

        If they are all on one device, and it has a caching allocator, that is read as well.
        """
        check_module(model, "model")
        meter = cls(
            lambda: {
                "parameters": [*model.parameters(), *model.buffers()],
                "gradients": [parameter.grad for parameter in model.parameters()],
                "optimizer state": [] if optimizer is None else tensors_in(optimizer.state_dict()),
            }
        )
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) == 1:
            meter._allocator = allocator_of(*devices)
        return meter

    def log(self) -> MemoryLog:
        """All that has been measured so far."""
        self._update_log()
        log = self._log_from(0)
        if not self._readings:
            return log
        reading, readings = (0, 0), []
        for time in log.times:
            reading = self._readings.get(time, reading)  # a reading holds until the next
            readings.append(reading)
        allocated, reserved = zip(*readings, strict=True)
        return MemoryLog(log.times, log.by_kind, allocated, reserved)

    def _new_samples(self) -> MemoryLog:
        """The part of the log that has changed since the last call, so that a long run is cheap to read often."""
        self._update_log()
        first, self._reported = self._reported, len(self._log.times)
        return self._log_from(first)

    def _log_from(self, first: int) -> MemoryLog:
        return MemoryLog(self._log.times[first:], {kind: self._log.by_kind[kind][first:] for kind in KINDS})

    def _update_log(self) -> None:
        """Bring the log up to date with the new changes.

        A change can be dated in the past, when the kind of an old storage becomes known. So the log is cut
        back to the earliest new change, and added up again from there.
        """
        new, self._new_changes = self._new_changes, []
        since, log = min(map(_time_of, new), default=math.inf), self._log
        accelerators = {block.device for _, block, _ in new if is_accelerator(block.device)}
        if not accelerators <= self._accelerators:  # which devices count may have changed
            since, self._accelerators = -math.inf, self._accelerators | accelerators
        counted = {self._device} if self._device else self._accelerators or {torch.device("cpu")}
        first, kept = bisect_left(self._changes, since, key=_time_of), bisect_left(log.times, since)
        self._changes[first:] = changes = sorted(self._changes[first:] + new, key=_time_of)
        self._reported = min(self._reported, kept)
        del log.times[kept:]
        for sizes in log.by_kind.values():
            del sizes[kept:]
        held = {kind: sizes[-1] if sizes else 0 for kind, sizes in log.by_kind.items()}
        for time, simultaneous in groupby(changes, key=_time_of):
            for _, block, growth in simultaneous:
                if block.device in counted:
                    held[block.kind or "activations"] += growth
            log.times.append(time)
            for kind, size in held.items():
                log.by_kind[kind].append(size)

    def __enter__(self) -> Self:
        self._entered_at = perf_counter()
        self._read_holdings(self._entered_at)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._read_holdings(perf_counter())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in _dense(tensors_in(result)):
            storage = tensor.untyped_storage()
            block = self._blocks.get(id(storage))
            # A view, or an op in place, returns an argument's storage. So does `torch.tensor`, oddly.
            if block is None and (
                func is torch.ops.aten.lift_fresh.default
                or all(storage is not given.untyped_storage() for given in _dense(tensors_in((args, kwargs))))
            ):
                block = self._follow(tensor)
            if block is not None and not block.is_input:
                self._resize(block, storage.nbytes(), perf_counter())
        # Gradients may be gone again by the exit, so look at them when their backward pass ends.
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass > self._backward_pass:
            self._backward_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: self._read_holdings(perf_counter())
            )
        return result

    def _read_holdings(self, now: float) -> None:
        """Call `holdings`, and update the kind and the size of each storage that it names."""
        self._read_allocator(now)
        named = _by_storage(self._holdings())
        for key, block in self._blocks.copy().items():
            if block.is_input and key not in named:
                self._forget(key, now)
        for key, (kind, tensors) in named.items():
            known = self._blocks.get(key)
            if known is None:  # made elsewhere, and held since the entry at least
                block = self._follow(tensors[0])
                block.is_input = kind == "activations"
            elif known.kind in (None, kind):
                block = known
                if block.size and kind != (block.kind or "activations"):  # it was of that kind from its birth
                    self._new_changes.append((block.born, block, 0))
            else:  # put to a new use from now on
                self._forget(key, now)
                block = self._follow(tensors[0])
            block.kind, size = kind, tensors[0].untyped_storage().nbytes()
            if block.is_input:
                size = min(size, sum({(x.storage_offset(), x.shape): x.nbytes for x in tensors}.values()))
            self._resize(block, size, self._entered_at if known is None else now)
        self._new_changes.append((now, _Block(torch.device("cpu")), 0))  # a sample even if nothing changed

    def _follow(self, tensor: Tensor) -> _Block:
        """Start a record of the tensor's storage, which ends when the storage dies."""
        storage = tensor.untyped_storage()
        key = id(storage)
        weak_self = weakref.ref(self)  # in a cycle, all that the holdings reach would outlive a `del`

        def on_death(_: object) -> None:
            meter = weak_self()
            if meter:
                meter._forget(key, perf_counter())

        block = self._blocks[key] = _Block(tensor.device, watcher=weakref.ref(storage, on_death))
        return block

    def _forget(self, key: int, time: float) -> None:
        block = self._blocks.pop(key, None)
        if block:
            block.watcher = None
            self._resize(block, 0, time)

    def _resize(self, block: _Block, size: int, time: float) -> None:
        if size > block.size:  # a storage that is dying has not yet gone back to the allocator
            self._read_allocator(time)
        if size != block.size:
            self._new_changes.append((time, block, size - block.size))
            block.size, block.born = size, min(block.born, time)

    def _read_allocator(self, time: float) -> None:
        if self._allocator and time not in self._readings:
            self._readings[time] = self._allocator()


def _by_storage(holdings: Holdings) -> dict[int, tuple[str, list[Tensor]]]:
    """Group the holdings by storage. For each storage's id, returns its kind and the tensors that view it."""
    for kind in holdings:
        check_choice("kind of memory", kind, KINDS)
    named: dict[int, tuple[str, list[Tensor]]] = {}
    for kind in KINDS:  # the first kind wins, so a stash that is the live weights costs nothing
        for tensor in _dense(holdings.get(kind, ())):
            named.setdefault(id(tensor.untyped_storage()), (kind, []))[1].append(tensor)
    return named


def _dense(tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
    """The tensors that have a storage. A sparse one keeps its bytes in two of them."""
    for tensor in tensors:
        if tensor is None or nn.parameter.is_lazy(tensor):
            continue
        tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor holds only this rank's shard
        if tensor.is_sparse:
            yield from (tensor._indices(), tensor._values())
        elif tensor.layout == torch.strided:
            yield tensor
