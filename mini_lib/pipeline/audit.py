"""Look for what a model may do in plain PyTorch, and would get wrong in a pipeline.

Where only the micro-batches are to blame, the batch is run again in one piece. All else is an error.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from mini_lib.pipeline.checkpoint.names import non_persistent_buffers
from mini_lib.pipeline.config import Tie
from mini_lib.pipeline.loss.paths import unsplit_because
from mini_lib.tree import tensors_in

Owners = dict[Tensor, tuple[int, str]]  # each parameter's stage, and its name in the model
WRITTEN_COPY = (
    "A forward writes to the weight {!r}, of which it has only a predicted or a tied copy, so the write would be "
    "lost. Make that change in a hook on the optimizer's step."
)
WRITTEN_SHARED_BUFFER = (
    "A forward writes to the buffer {!r}, which another stage uses too and could not keep in step. Choose stages "
    "that put both uses in one. If it is only a cache, register it with persistent=False."
)


class PipelineWarning(UserWarning):
    """`Pipeline.check` has found a difference, or a call has probably been forgotten."""


def warn(message: str) -> None:
    warnings.warn(message, PipelineWarning, stacklevel=2)


def owners_of(parts: Sequence[nn.Module]) -> Owners:
    """The first stage that uses a weight owns it."""
    owners: Owners = {}
    for stage, part in enumerate(parts):
        for name, weight in part.named_parameters():
            owners.setdefault(weight, (stage, name))
    return owners


def find_ties(parts: Sequence[nn.Module]) -> list[Tie]:
    """The weights that several stages use. Running statistics cannot be shared in that way, and are refused."""
    ties, owners = [], owners_of(parts)
    first_uses: dict[nn.Module, tuple[int, str]] = {}
    for stage, part in enumerate(parts):
        ties += [Tie(*owners[weight], stage, alias) for alias, weight in part.named_parameters()]
        for alias, layer in part.named_modules():
            owner, name = first_uses.setdefault(layer, (stage, alias))
            if owner != stage and getattr(layer, "track_running_stats", False):
                raise ValueError(
                    f"The model's layer {name!r} keeps running statistics, and stages {owner} and {stage} both "
                    "use it. Choose stages that put both uses in one."
                )
    return [tie for tie in ties if tie.owner != tie.borrower]


def find_shared_buffers(parts: Sequence[nn.Module]) -> set[str]:
    """The names of the buffers that several stages use. One that is not persistent is taken for a cache."""
    uses = Counter(buffer for part in parts for buffer in set(part.buffers()) - non_persistent_buffers(part))
    return {name for part in parts for name, buffer in part.named_buffers() if uses[buffer] > 1}


@contextmanager
def watching_for_time(layers: nn.Module, samples: int) -> Iterator[None]:
    """Surrounds a forward pass, to see whether a layer treats dimension 0, which has been cut, as time."""

    def look(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        given = next(iter([*args, *kwargs.values()]), None)
        if not torch.compiler.is_compiling() and isinstance(given, Tensor) and given.shape[:1] == (samples,):
            raise unsplit_because(f"the layer {name!r} has batch_first=False, so dimension 0 may be time")

    with ExitStack() as hooks:
        for name, layer in layers.named_modules():
            if getattr(layer, "batch_first", True) is False and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(look, name), with_kwargs=True))
        yield


def audit_mode(model: nn.Module) -> None:
    """Warn if a whole trainable block is in evaluation mode. For one layer, such as BatchNorm, it may be meant."""
    for name, block in model.named_modules():
        if (
            not block.training
            and block._modules
            and any(weight.requires_grad for weight in block.parameters())
        ):
            warnings.warn(
                f"{f'The module {name!r}' if name else 'The model'} is in evaluation mode, as from_pretrained leaves "
                "it, so it will train without dropout or new BatchNorm statistics. Call model.train() first.",
                stacklevel=4,
            )
            return


def audit_memory(owners: Owners, copied: bool, steps_together: bool) -> None:
    """Refuse two parameters over the same memory if they will be `copied`, or updated at different times."""
    dense = sorted(filter(_is_dense, owners), key=lambda weight: (str(weight.device), weight.data_ptr()))
    for first, second in pairwise(dense):
        overlap = first.device == second.device and second.data_ptr() < first.data_ptr() + first.nbytes
        apart = copied or (owners[first][0] != owners[second][0] and not steps_together)
        if overlap and apart and (first.requires_grad or second.requires_grad):
            raise ValueError(
                f"The model's parameters {owners[first][1]!r} and {owners[second][1]!r} share their memory, and "
                "a pipeline cannot update them as one. To tie them, use one Parameter: head.weight = embedding.weight."
            )


def _is_dense(tensor: Tensor) -> bool:
    """Whether the tensor fills one range of memory. Columns of a matrix lie between each other, yet share nothing."""
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
        return False
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def graph_of(outputs: Sequence[Tensor]) -> set[Any]:
    """All the nodes of the autograd graph that ends in `outputs`."""
    nodes: set[Any] = set()
    todo: list[Any] = [output.grad_fn for output in outputs]
    while todo:
        node = todo.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            todo += [following for following, _ in node.next_functions]
    return nodes


def audit_graph(outputs: Sequence[Tensor], out_of_reach: Owners, own: set[Tensor], is_split: bool) -> None:
    """Look through the graph of a forward pass for gradients that would never reach their optimizer."""
    for node in graph_of(outputs):
        weight: Any = getattr(node, "variable", None)
        if weight in out_of_reach and weight not in own:
            stage, name = out_of_reach[weight]
            raise ValueError(
                f"The weight {name!r} of stage {stage} is reached through a closure or a plain reference, so its "
                "gradient would be lost or late. Make it an attribute of each layer that uses it, as in "
                "self.weight = embedding.weight. For a penalty on the weights, use the optimizer's weight_decay."
            )
        if is_split and isinstance(node, BackwardCFunction):
            node.register_hook(partial(_refuse_added_loss, node.name()))  # type: ignore[attr-defined]


def _refuse_added_loss(
    name: str, leaving: Sequence[Tensor | None], arriving: Sequence[Tensor | None]
) -> None:
    """A Function that makes up a scalar gradient of 1 is adding a loss, which no loss weight would reach."""
    if not any(gradient.numel() == 1 for gradient in tensors_in(arriving)) and any(
        gradient.numel() == 1 and gradient == 1 for gradient in tensors_in(leaving)
    ):
        raise unsplit_because(f"{name} adds a loss of its own in the backward pass")


@contextmanager
def watching_for_writes(tensors: Callable[[], Mapping[str, Tensor]], message: str) -> Iterator[None]:
    """Surrounds a forward pass, and raises if it changes one of the `tensors`, whose name goes into `message`."""

    def stamps() -> dict[str, Any]:  # a write through `.data` leaves the version alone
        return {
            name: (tensor._version, repr(tensor.is_meta or tensor.detach().sum().item()))
            for name, tensor in tensors().items()
        }

    before = stamps()
    yield
    for name, stamp in stamps().items():
        if stamp != before.get(name):
            raise ValueError(message.format(name))


def compare_replicas(names: Iterable[str], own_norms: list[float], first_norms: list[float]) -> None:
    """Raise unless this replica's weights have the same norms as the first replica's."""
    for name, own, first in zip(names, own_norms, first_norms, strict=True):
        if abs(own - first) > 1e-4 * own:
            raise ValueError(
                f"The replicas' copies of the weight {name!r} have drifted apart. A forward that writes to it, "
                "as Embedding(max_norm=) does, sees only its own replica's samples. Make that change in a hook on "
                "the optimizer's step, or use one replica."
            )
