"""From the user's batches to micro-batches, each with its share of the loss (chapter 2).

A batch's loss is a mean, so the losses of its parts must be weighted by what each has counted:

    targets      [3, 1, -100]    [7, 2, 5]        -100 is padding
    share        2/5             3/5              loss = 2/5 loss_0 + 3/5 loss_1
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from mini_lib.tree import flatten, tensors_in, unflatten

IGNORE_INDEX = -100
QUIET_SECONDS = 3
Count = Callable[[Any], float]


class Microbatch(NamedTuple):
    inputs: Any
    target: Any
    share: float  # of the batch's counted targets


class Batch(NamedTuple):
    replicas: list[list[Microbatch]]  # equally many for each replica
    counted: float

    def part(self, replica: int, inputs: bool, target: bool) -> list[Microbatch]:
        """What one worker needs. Between the first stage and the last, that is only the shares."""
        own = self.replicas[replica] if replica < len(self.replicas) else []  # an evaluation uses one replica
        return [Microbatch(m.inputs if inputs else None, m.target if target else None, m.share) for m in own]


def count_targets(target: Any) -> float | None:
    """What a mean loss divides by, where that is not the rows: the integer targets other than -100."""
    match tensors_in(target):
        case [labels] if labels.dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
            return int((labels != IGNORE_INDEX).sum())
    return None


def default_count(loss_fn: Any, class_weights: bool = True) -> Count | None:
    """The count of torch's classification losses, where they have an `ignore_index` or a `weight` of their own."""
    if isinstance(loss_fn, (nn.CrossEntropyLoss, nn.NLLLoss)):
        options = {"ignore_index": loss_fn.ignore_index, "weight": loss_fn.weight}
    elif isinstance(loss_fn, partial) and loss_fn.func in (F.cross_entropy, F.nll_loss):
        options = loss_fn.keywords
    else:
        return None
    ignored: Any = options.get("ignore_index", IGNORE_INDEX)
    weight: Any = options.get("weight") if class_weights else None

    def count(target: Tensor) -> float:
        if target.is_floating_point():  # probabilities are averaged over the rows
            return len(target)
        kept = target[target != ignored]
        return len(kept) if weight is None else float(weight[kept.to(weight.device)].sum())

    return None if ignored == IGNORE_INDEX and weight is None else count


def split_batch(
    batch: Any, microbatches: int, replicas: int, count: Count | None, training: bool = False
) -> Batch:
    """Near-equal parts along dimension 0: first one for each replica, and then its micro-batches."""
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        got = f"{len(batch)} values" if isinstance(batch, (tuple, list)) else f"a {type(batch).__name__}"
        raise ValueError(f"batches must yield pairs (inputs, target), each of any nesting; got {got}.")
    tensors, skeleton = flatten(batch)
    rows = next((tensor.shape[0] for tensor in tensors if tensor.dim() and tensor.shape[0] != 1), 1)
    if rows == 0:
        raise ValueError("batches yielded a batch with no rows. Leave it out.")
    per_replica = min(microbatches, max(rows // replicas, 1))
    spans = [span for own in _near_equal(range(rows), replicas) for span in _near_equal(own, per_replica)]
    if len(spans) > 1:
        _check_splittable(batch, tensors, rows)
    parts = [unflatten([_rows(tensor, span, rows) for tensor in tensors], skeleton) for span in spans]

    if training and len(spans) == 1 and count is None:  # nothing to weigh, and counting would wait for a GPU
        return Batch([[Microbatch(parts[0][0], parts[0][1], share=1.0)]], counted=1)
    counts = []
    for span, (_, target) in zip(spans, parts, strict=True):
        counted = float(count(target)) if count else count_targets(target)
        if counted is not None and not counted >= 0:
            raise ValueError(f"count must return how many targets count, 0 or more; got {counted}.")
        counts.append(len(span) if counted is None or not span else counted)
    # With nothing to count, loss_fn decides what the loss is, as it would on the whole batch.
    sizes = counts if any(counts) else [len(span) for span in spans]
    shared = [
        Microbatch(part[0], part[1], size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)
    ]
    return Batch(
        [shared[first : first + per_replica] for first in range(0, len(shared), per_replica)], sum(counts)
    )


def _near_equal(rows: range, parts: int) -> list[range]:
    size, extra = divmod(len(rows), parts)
    return [
        rows[part * size + min(part, extra) : (part + 1) * size + min(part + 1, extra)]
        for part in range(parts)
    ]


def _check_splittable(batch: Any, tensors: list[Tensor], rows: int) -> None:
    odd = [tuple(tensor.shape) for tensor in tensors if tensor.dim() and tensor.shape[0] not in (1, rows)]
    if odd or any(isinstance(side, PackedSequence) for side in batch):
        raise ValueError(
            f"batches yielded {f'a tensor of shape {odd[0]} beside {rows} rows' if odd else 'a PackedSequence'}, "
            "which cannot be cut along dimension 0. Put the rows first in every tensor, and pack in a layer."
        )


def _rows(tensor: Tensor, span: range, rows: int) -> Tensor:
    """A copy, so that a loader may reuse its buffers. A replica with no rows runs row 0, with a share of 0."""
    if len(span) == rows or not tensor.dim() or tensor.shape[0] != rows:  # what broadcasts goes whole
        return tensor.clone()
    return (tensor[span.start : span.stop] if span else tensor[:1]).clone()


class Feed:
    """Hands out split batches, and then None. An error in the data ends it too, so that the pipe can empty."""

    def __init__(self, batches: Iterable[Any], split: Callable[[Any], Batch]) -> None:
        try:
            self._batches = iter(batches)
        except TypeError:
            kind = type(batches).__name__
            raise TypeError(f"batches must be an iterable of (inputs, target); got a {kind}.") from None
        self._split = split
        self.counts: list[float] = []  # of the batches so far
        self.reading = False
        self.stopped = False
        self.error: BaseException | None = None

    def __call__(self) -> Batch | None:
        if not self.stopped:
            try:
                self.reading = True
                batch = self._split(next(self._batches))
                self.counts.append(batch.counted)
                return batch
            except StopIteration:
                self.stop()
            except (Exception, KeyboardInterrupt) as error:
                self.stop(error)
            finally:
                self.reading = False
        return None

    def stop(self, error: BaseException | None = None) -> None:
        self.stopped = True
        self.error = self.error or error


def with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    """A progress bar that only long runs get."""
    remaining, began = iter(batches), monotonic()
    for done, batch in enumerate(remaining, start=1):
        yield batch
        if monotonic() - began > QUIET_SECONDS:
            try:
                from tqdm.auto import tqdm  # here, since a short run should not pay for the import
            except ImportError:
                yield from remaining
            else:
                yield from tqdm(remaining, total=_length(batches), initial=done, unit="batch", leave=False)
            return


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream has the method, but no answer
        return None
