"""Find the way back into the middle of a fit: shuffle as it did, and skip the batches that have been trained on."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from mini_lib.devices import ForkedRng
from mini_lib.tree import tensors_in

MOST_JUMPS = 1_000  # Each takes 5 kB. The latest ones lead to the shuffle of the epoch under way.
_END = object()


@dataclass
class DataPosition:
    """How a fit's data began. A batch is numbered by the updates before it. A checkpoint stores these fields."""

    start: int  # the number of the fit's first batch
    generators: list[Tensor] = field(default_factory=list)  # the random generators' states before that batch
    first: float | None = None  # its checksum
    unread: int = 0  # the first batch that has not been read. A pipeline may read ahead of its updates.
    # When other code, such as a callback, draws random numbers, the loader sees torch's generator jump ahead, and
    # its next shuffle changes. These are the states after such jumps, by the batch that next drew from them.
    jumps: dict[int, Tensor] = field(default_factory=dict)

    def read(self, batches: Iterable[Any], generators: list[torch.Generator], updates: int) -> Iterator[Any]:
        """Yield the batches that follow these `updates`. One that was read before draws the same random numbers."""
        if updates == self.start:
            self.generators = [generator.get_state() for generator in generators]
            self.unread, self.jumps = updates, {}
        after_last_draw, *own_states = self.generators
        for generator, state in zip(generators[1:], own_states, strict=False):
            generator.set_state(state)
        remaining = chain(batches)  # Unlike `iter`, this delays a DataLoader's first draw until `next`.
        for number in count(self.start):
            is_repeat = number < max(updates, self.unread)
            with ForkedRng([]) if is_repeat else nullcontext():
                if is_repeat:
                    torch.set_rng_state(self.jumps.get(number, after_last_draw))
                before = torch.get_rng_state()
                batch = next(remaining, _END)
                after = torch.get_rng_state()
            if not before.equal(after):
                if not before.equal(after_last_draw):
                    self._note_jump(number, before)
                after_last_draw = after
            if number < updates:
                self._check_skipped(batch, number - self.start, updates - self.start)
                continue
            if batch is _END:
                return
            if number == self.start:
                self.first = _checksums(batch)[-1]
            self.unread = max(self.unread, number + 1)
            yield batch

    def _note_jump(self, number: int, state: Tensor) -> None:
        self.jumps[number] = state
        if len(self.jumps) > MOST_JUMPS:
            del self.jumps[next(iter(self.jumps))]

    def _check_skipped(self, batch: Any, skipped: int, trained_on: int) -> None:
        if batch is _END:
            raise ValueError(
                f"resume=True must skip the {trained_on} batches that were trained on, but batches has only "
                f"{skipped}. Pass the same batches again, from their start."
            )
        if not skipped and repr(self.first) not in map(repr, _checksums(batch)):
            raise ValueError(
                "resume=True found another first batch than the interrupted fit had, so some samples would be used "
                "twice and others not at all. Only a shuffle by torch's generator, or a DataLoader's own, is "
                "repeated: seed any other, and leave out persistent_workers. Or leave out resume=True."
            )


def generators_of(batches: Any) -> list[torch.Generator]:
    """The random generators that a DataLoader may shuffle with."""
    sampler = getattr(getattr(batches, "batch_sampler", None), "sampler", getattr(batches, "sampler", None))
    candidates = [getattr(holder, "generator", None) for holder in (batches, sampler)]
    return [torch.default_generator, *(found for found in candidates if isinstance(found, torch.Generator))]


def _checksums(batch: Any) -> list[float]:
    """For the start of each tensor, a number that depends on the order of its values.

    The last is the one to keep, and is usually the target's. A constant tensor, such as a mask, would show no order,
    so those come first. The target of a single sample has one value, and does not count as constant.
    """
    dense = [
        tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested
    ]
    starts = [tensor.detach().flatten()[:1000].real.cpu().double() for tensor in dense] or [torch.zeros(0)]
    starts.sort(key=lambda start: len(start.unique()) > 1 or len(start) == 1)
    return [float(start.cumsum(0).sum()) for start in starts]
