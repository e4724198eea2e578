"""Find the way back into the middle of a fit: shuffle as it did, and skip the batches that have been trained on."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mini_lib.devices import ForkedRng
from mini_lib.tree import tensors_in

_END = object()


class DataPosition:
    """How a fit's data began. The arguments' names are those that a checkpoint stores."""

    def __init__(
        self,
        start: int,
        generators: list[Tensor] | None = None,
        first: float | None = None,
        jumps: dict[int, Tensor] | None = None,
    ) -> None:
        self.start = start  # the pipeline's number of updates when the fit began
        self.generators = generators or []  # the states of the random generators at that time
        self.first = first  # a checksum of the first batch
        # By update: torch's random state before a batch that drew from it, if other code had drawn since the last
        # such batch. A callback that evaluates does so, and the next epoch's shuffle depends on that.
        self.jumps = jumps or {}
        # For each recent update, torch's random state from just before its batch was read.
        self._random_states: deque[tuple[int, Tensor]] = deque()

    def read(
        self, batches: Iterable[Any], generators: list[torch.Generator], updates: int, read_ahead: int
    ) -> Iterator[Any]:
        """Yield the batches that follow these `updates`. The pipeline reads at most `read_ahead` before it trains."""
        if updates > self.start:
            with ForkedRng([]):  # the present random state is already the one that follows those batches
                remaining = self._skip(batches, generators, updates - self.start)
        else:
            self.generators = [generator.get_state() for generator in generators]
            remaining = iter(batches)
        self._random_states = deque(maxlen=read_ahead)
        self.jumps = {update: state for update, state in self.jumps.items() if update < updates}
        after_last_draw = torch.empty(0, dtype=torch.uint8)
        for update in count(updates):
            before = torch.get_rng_state()
            self._random_states.append((update, before))
            batch = next(remaining, _END)
            if batch is _END:
                return
            if not before.equal(after := torch.get_rng_state()):
                if not before.equal(after_last_draw):
                    self.jumps[update] = before
                after_last_draw = after
            if update == self.start:
                self.first = _checksums(batch)[-1]
            yield batch

    def random_state(self, updates: int) -> Tensor:
        """torch's random state as it was after that many updates, before the pipeline read further."""
        return dict(self._random_states).get(updates, torch.get_rng_state())

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "generators": self.generators, "first": self.first, "jumps": self.jumps}

    def _skip(
        self, batches: Iterable[Any], generators: list[torch.Generator], trained_on: int
    ) -> Iterator[Any]:
        for generator, state in zip(generators, self.generators, strict=False):
            generator.set_state(state)
        remaining = iter(batches)
        for number in range(trained_on):
            if self.start + number in self.jumps:
                torch.set_rng_state(self.jumps[self.start + number])
            batch = next(remaining, _END)
            if batch is _END:
                raise ValueError(
                    f"resume=True must skip the {trained_on} batches that were trained on, but batches has only "
                    f"{number}. Pass the same batches again, from their start."
                )
            if number == 0 and repr(self.first) not in map(repr, _checksums(batch)):
                raise ValueError(
                    "resume=True found another first batch than the interrupted fit had, so some samples would be used "
                    "twice and others not at all. Only a shuffle by torch's generator, or a DataLoader's own, is "
                    "repeated: seed any other, and leave out persistent_workers. Or leave out resume=True."
                )
        return remaining


def generators_of(batches: Any) -> list[torch.Generator]:
    """The random generators that a DataLoader may shuffle with."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", getattr(batches, "sampler", None))
    candidates = [getattr(holder, "generator", None) for holder in (batches, sampler)]
    return [torch.default_generator, *(found for found in candidates if isinstance(found, torch.Generator))]


def _checksums(batch: Any) -> list[float]:
    """For the start of each tensor, a number that depends on the order of its values.

    The last is the one to keep, and is usually the target's. A constant tensor, such as a mask, would show no order,
    so those come first.
    """
    dense = [
        tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested
    ]
    starts = [tensor.detach().flatten()[:1000].real.cpu().double() for tensor in dense] or [torch.zeros(0)]
    starts.sort(key=lambda start: len(start.unique()) > 1)
    return [float(start.cumsum(0).sum()) for start in starts]
