"""Count the bytes that tensors hold, over time and by kind (chapter 1).

The meter sees every op. When one creates a storage, the meter adds its bytes, and when the storage dies, it
takes them off. Its kind is found later, from the `holdings`, which name the parameters, the gradients and so
on. A storage that they never name counts as activations.
"""

import math
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mini_lib.checks import check_choice
from mini_lib.devices import is_accelerator
from mini_lib.memory.allocator import Reading, read_allocator
from mini_lib.tree import tensors_in
from mini_lib.wrapping import check_module

KINDS = ("parameters", "gradients", "optimizer state", "stashed weights", "activations")
Holdings = Mapping[str, Iterable[Tensor | None]]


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
    born: float
    watcher: weakref.ref | None  # tells the meter when the storage dies
    kind: str | None = None  # None until the holdings name it; it counts as activations if they never do
    size: int = 0
    # An input made elsewhere may be a slice of a whole data set. It counts for its own bytes alone, and only
    # for as long as the holdings name it.
    is_input: bool = False


@dataclass(slots=True)
class _Sample:
    """One moment in the log. Its changes are added up only when the log is read, since kinds become known late."""

    time: float
    reading: Reading | None  # the latest of the allocator
    changes: list[tuple[_Block, int]]  # the storages that grew or shrank, and by how many bytes
    held: dict[str, int] = field(init=False)  # the bytes of each kind after those changes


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
        import torch._dynamo

        self._holdings = holdings
        self._device = None if device is None else torch.empty(0, device=device).device  # "cuda" -> "cuda:0"
        self._blocks: dict[int, _Block] = {}  # of the living storages, by id
        self._samples: list[_Sample] = []  # in order of time
        self._outdated_from = math.inf  # the samples from this time on must be added up again
        self._accelerators: set[torch.device] = set()  # those that have been used
        self._allocator_device: torch.device | None = None
        self._reading: Reading | None = None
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
        if len(devices) == 1 and read_allocator(*devices):
            meter._allocator_device = devices.pop()
        return meter

    def log(self) -> MemoryLog:
        """All that has been measured so far."""
        samples = self._samples.copy()  # a storage may die, and add another, while they are added up
        self._new_samples()
        return _as_log(samples)

    def _new_samples(self) -> MemoryLog:
        """Add up the samples that are new or have changed since the log was last read, and return only those."""
        first = bisect_left(self._samples, self._outdated_from, key=attrgetter("time"))
        self._outdated_from = math.inf
        samples = self._samples[first:]
        counted = {self._device} if self._device else self._accelerators or {torch.device("cpu")}
        held = self._samples[first - 1].held if first else dict.fromkeys(KINDS, 0)
        for sample in samples:
            held = sample.held = held.copy()
            for block, growth in sample.changes:
                if block.device in counted:
                    held[block.kind or "activations"] += growth
        return _as_log(samples)

    def __enter__(self) -> Self:
        self._entry = self._take_sample()
        self._read_holdings(self._entry)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._read_holdings(self._take_sample())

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
                block = self._follow(storage, tensor.device)
            if block and not block.is_input and block.size != storage.nbytes():
                self._resize(block, storage.nbytes(), self._take_sample())
        # Gradients may be gone again by the exit, so look at them when their backward pass ends.
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass > self._backward_pass:
            self._backward_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: self._read_holdings(self._take_sample())
            )
        return result

    def _read_holdings(self, now: _Sample) -> None:
        """Call `holdings`, and update the kind and the size of each storage that it names."""
        named = _by_storage(self._holdings())
        for key, block in self._blocks.copy().items():
            if block.is_input and key not in named:
                self._forget(key, now)
        for key, (kind, tensors) in named.items():
            storage, known = tensors[0].untyped_storage(), self._blocks.get(key)
            if known and known.kind not in (None, kind):  # it is put to a new use from now on
                self._forget(key, now)
            block = self._blocks.get(key) or self._follow(storage, tensors[0].device)
            if known is None:  # it was made elsewhere, and has been held since the entry at least
                block.is_input = kind == "activations"
            elif known.kind is None:  # it has been of this kind since its birth
                self._outdate(known.born)
            block.kind, size = kind, storage.nbytes()
            if block.is_input:
                size = min(size, sum({(x.storage_offset(), x.shape): x.nbytes for x in tensors}.values()))
            self._resize(block, size, now if known else self._entry)

    def _follow(self, storage: torch.UntypedStorage, device: torch.device) -> _Block:
        """Start a record of the storage, which ends when the storage dies."""
        key = id(storage)
        weak_self = weakref.ref(self)  # in a cycle, all that the holdings reach would outlive a `del`

        def on_death(_: object) -> None:
            meter = weak_self()
            if meter:  # the allocator is not read, since the storage has not yet gone back to it
                meter._forget(key, meter._take_sample(read=False))

        if device not in self._accelerators and is_accelerator(device):
            self._accelerators.add(device)
            self._outdate(-math.inf)  # the CPU may have been counted until now
        block = self._blocks[key] = _Block(device, perf_counter(), weakref.ref(storage, on_death))
        return block

    def _forget(self, key: int, sample: _Sample) -> None:
        block = self._blocks.pop(key, None)
        if block:
            block.watcher = None
            self._resize(block, 0, sample)

    def _resize(self, block: _Block, size: int, sample: _Sample) -> None:
        if size != block.size:
            sample.changes.append((block, size - block.size))
            block.size = size
            self._outdate(sample.time)

    def _take_sample(self, read: bool = True) -> _Sample:
        """Add the present moment to the log. With `read`, first take a new reading of the allocator."""
        if read and self._allocator_device:
            self._reading = read_allocator(self._allocator_device)
        sample = _Sample(perf_counter(), self._reading, [])
        insort(self._samples, sample, key=attrgetter("time"))  # a storage may die between these two lines
        self._outdate(sample.time)
        return sample

    def _outdate(self, time: float) -> None:
        self._outdated_from = min(self._outdated_from, time)


def _as_log(samples: list[_Sample]) -> MemoryLog:
    by_kind = {kind: [sample.held[kind] for sample in samples] for kind in KINDS}
    readings = [sample.reading for sample in samples if sample.reading]
    return MemoryLog([sample.time for sample in samples], by_kind, *zip(*readings, strict=True))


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
