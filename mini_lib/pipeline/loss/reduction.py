"""See which of torch's losses a function calls, and what that call divides by.

    F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())  =  total / count

The totals of several micro-batches add up, and so do their counts, whereas their means do not.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from mini_lib.pipeline.batches.microbatch import count_labels
from mini_lib.scalars import Scalar, as_scalar

LABEL_POSITION = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}  # among the arguments
# Ops that move values or work on each alone. Any other, such as a mean, may carry a statistic of the batch.
OPS_WITHOUT_STATISTICS = set(
    """
    __get__ __len__ size dim numel is_floating_point view view_as reshape reshape_as flatten
    unflatten squeeze unsqueeze transpose permute movedim t expand expand_as chunk unbind cat stack pad
    contiguous clone detach to type type_as float double long bool ones_like zeros_like full_like tensor one_hot
    where masked_fill masked_fill_ clamp abs neg add sub mul div div_ __rsub__ __truediv__ eq ne lt le gt ge __eq__
    __invert__ __and__ __or__ exp log tanh sigmoid softmax log_softmax linear interpolate
    """.split()  # noqa: SIM905
)


class LossCall(NamedTuple):
    """One call of one of torch's losses."""

    kind: tuple[str, str]  # the function's name, and its reduction
    total: Tensor  # the sum of the losses of all the elements
    token_count: Scalar | None  # the count that a mean divides the total by. None for a sum.
    follows_statistics: bool  # whether an op before it may have used a statistic of the batch


def watch(
    function: Callable[..., Any], *arguments: Any, on_trial: bool = False
) -> tuple[Any, LossCall | None]:
    """The function's result and, if that is the very tensor that one of torch's losses returned, that call."""
    with passing_l1_weight(), LossWatcher(on_trial) as watcher:
        result = function(*arguments)
    # A write in place, as in `loss += penalty`, keeps the tensor but raises its version.
    is_unchanged = watcher.call and result is watcher.result and not result._version
    return result, watcher.call if is_unchanged else None


class LossWatcher(TorchFunctionMode):
    """Computes each of torch's losses as a total over a count, and remembers the latest."""

    result: Tensor

    def __init__(self, on_trial: bool) -> None:
        self.on_trial = on_trial
        self.call: LossCall | None = None
        self.saw_statistics = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **options)
        if not _is_total_over_count(func, options):
            self.saw_statistics |= _may_depend_on_the_batch(getattr(func, "__name__", ""), args)
            return func(*args, **options)
        if self.on_trial and func in (F.cross_entropy, F.nll_loss):
            _check_labels(args[1], args[0].shape[1], options["ignore_index"])
        losses = func(*args, **options | {"reduction": "none"})
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        name, reduction = func.__name__, options["reduction"]
        count = None if reduction == "sum" else as_scalar(_count(name, args, options, losses))
        self.call = LossCall((name, reduction), total, count, self.saw_statistics)
        self.saw_statistics = True  # its result is one, for any later call
        self.result = (total if count is None else total / count).to(losses.dtype)
        return self.result


def _may_depend_on_the_batch(name: str, args: Sequence[Any]) -> bool:
    """A slice of dimension 0, as in `output[:8]`, would take those samples from every micro-batch."""
    if name in ("__getitem__", "__setitem__"):
        index = args[1]
        first = index[0] if isinstance(index, tuple) and index else index
        return isinstance(first, slice) and first != slice(None)
    return name not in OPS_WITHOUT_STATISTICS


def _is_total_over_count(func: Any, options: dict[str, Any]) -> bool:
    """CTC's mean weighs its samples, and under label smoothing a class that weighs nothing still has a loss."""
    return (
        options.get("reduction") in ("mean", "batchmean", "sum")
        and options.get("size_average") is options.get("reduce") is None  # these overrule the reduction
        and func is not F.ctc_loss
        and not (options.get("label_smoothing") and options.get("weight") is not None)
    )


def _check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    """A contrastive loss's labels may number the whole batch's samples, and a bad label ruins a GPU's context."""
    if ((labels >= classes) & (labels != ignore_index)).any():
        raise IndexError("A label is out of range.")


def _count(name: str, args: Sequence[Any], options: dict[str, Any], losses: Tensor) -> Scalar:
    weight = options.get("weight")
    if options["reduction"] == "batchmean":
        return len(args[0])
    if name in LABEL_POSITION and not args[LABEL_POSITION[name]].is_floating_point():
        return count_labels(args[LABEL_POSITION[name]], weight, options.get("ignore_index"))
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.sum()
    return losses.numel()


@contextmanager
def passing_l1_weight() -> Iterator[None]:
    """Under any `TorchFunctionMode`, torch forgets to hand on the `weight` of `l1_loss`. In this block it does."""

    def handle(function: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = {"weight": tensors[2]} if function is F.l1_loss else {}
        return handle_torch_function(function, tensors, *args, **kwargs | weight)

    usual, vars(F)["handle_torch_function"] = vars(F)["handle_torch_function"], handle
    try:
        yield
    finally:
        vars(F)["handle_torch_function"] = usual
