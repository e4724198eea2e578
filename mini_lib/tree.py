"""Walk the tensors of a nested value, keeping the type of every container."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Hole(NamedTuple):
    """Stands in a skeleton for the tensor with this index."""

    position: int


class Skeleton:
    """A nested value without its tensors. It is opaque, so it can travel inside another nested value."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return `tree` with `fn(tensor)` in place of each tensor, and all else as it was.

    Dicts, lists, tuples, sets, namedtuples and dataclasses are entered. Of a `PackedSequence` only the
    data is mapped, since its other tensors are bookkeeping.

    >>> import torch
    >>> map_tensors(torch.neg, {"x": [torch.ones(1)], "name": "cat"})
    {'x': [tensor([-1.])], 'name': 'cat'}
    """
    return map_leaves(fn, tree, Tensor)


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors of `tree`, in the order in which `map_tensors` meets them."""
    return flatten(tree)[0]


def leaves_in(
    tree: Any, leaf: type | tuple[type, ...], is_leaf: Callable[[Any], bool] | None = None
) -> list[Any]:
    """What `map_leaves` would map."""
    found: list[Any] = []

    def take(value: Any) -> Any:
        found.append(value)
        return value

    map_leaves(take, tree, leaf, is_leaf)
    return found


def flatten(tree: Any) -> tuple[list[Tensor], Skeleton | None]:
    """Take `tree` apart into its tensors and a skeleton with a `Hole` for each. A lone tensor needs none."""
    if isinstance(tree, Tensor):
        return [tree], None
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> Hole:
        tensors.append(tensor)
        return Hole(len(tensors) - 1)

    return tensors, Skeleton(map_leaves(take, tree, Tensor))


def unflatten(tensors: Sequence[Any], skeleton: Skeleton | None) -> Any:
    """The inverse of `flatten`."""
    if skeleton is None:
        return tensors[0]
    return map_leaves(lambda hole: tensors[hole.position], skeleton.tree, Hole)


def map_leaves(
    fn: Callable[[Any], Any],
    node: Any,
    leaf: type | tuple[type, ...],
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """`map_tensors` for leaves of any type, and for whatever else `is_leaf` accepts."""
    if isinstance(node, leaf) or (is_leaf and is_leaf(node)):
        return fn(node)
    if node is None or isinstance(node, (int, float, str)):
        return node
    if isinstance(node, PackedSequence):
        return _map_packed(fn, node)
    if isinstance(node, (tuple, set, frozenset)):
        items = [map_leaves(fn, item, leaf, is_leaf) for item in node]
        return node._make(items) if hasattr(node, "_make") else type(node)(items)
    # Copying, unlike calling the constructor, keeps a default factory and runs no __post_init__.
    if isinstance(node, (list, deque, dict, UserDict)):
        twin = copy.copy(node)
        for key, item in enumerate(node) if isinstance(node, (list, deque)) else node.items():
            twin[key] = map_leaves(fn, item, leaf, is_leaf)
        return twin
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for field in dataclasses.fields(node):
            try:  # This bypasses the class's own lookup, which in a transformers config may raise any error.
                value = object.__getattribute__(node, field.name)
            except AttributeError:  # the field has not been set
                continue
            object.__setattr__(record, field.name, map_leaves(fn, value, leaf, is_leaf))
        return record
    return node


def _map_packed(fn: Callable[[Any], Any], packed: PackedSequence) -> PackedSequence:
    data = fn(packed.data)
    # torch wants the batch sizes on the CPU, and the sort order beside the data.
    device = data.device if isinstance(data, Tensor) else "cpu"
    order = [None if index is None else index.to(device) for index in packed[2:]]
    return tuple.__new__(type(packed), [data, packed.batch_sizes, *order])  # its own would reject a Hole
