"""Free the bytes under a tensor while autograd still refers to it, and bring them back (chapter 1)."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors look into one storage, even at different parts of it.

    >>> x = torch.zeros(4)
    >>> shares_storage(x[:2], x[2:]), shares_storage(x, x.clone())
    (True, False)
    """
    return _storage_of(a) is _storage_of(b)


def free_storage(tensor: Tensor) -> None:
    """Release the bytes of `tensor`, which keeps its shape and its place in the graph.

    Reading freed memory crashes Python, so until `allocate_storage` the tensor refuses to be used. Views
    that were taken earlier lose their bytes too, and have no such guard: keep them out of reach.

    >>> x = torch.ones(2, 3)
    >>> free_storage(x)
    >>> x
    <freed tensor of shape (2, 3), torch.float32>
    >>> allocate_storage(x)
    >>> x.fill_(1).sum()
    tensor(6.)
    """
    storage = _storage_of(tensor)
    if isinstance(tensor, _Freed):
        return
    dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
    if tensor._base is not None or storage.nbytes() != tensor.nbytes or not dense:
        raise ValueError(
            "tensor does not own its whole storage, so freeing it would break other tensors. "
            "Free the tensor that it is a view of, or use a clone() in its place."
        )
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        raise ValueError(
            "tensor shares its storage with numpy, a file or another process, so torch cannot free it. "
            "Use a clone() in its place."
        )
    storage.resize_(0)
    tensor.detach()  # resizing a storage is not an op, so show the result to any meter with one that is
    tensor.__class__ = _guarded(type(tensor))


def allocate_storage(tensor: Tensor) -> None:
    """Give a freed tensor, and its views, bytes again. Their values are arbitrary until you fill them.

    Fill `tensor.data` if autograd has saved the tensor: a write to the tensor itself fails its version check.
    """
    storage = _storage_of(tensor)
    if isinstance(tensor, _Freed):
        storage.resize_(tensor.nbytes)
        tensor.__class__ = type(tensor).__bases__[1]
        tensor.detach()  # for the meter, as in `free_storage`


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        given = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"only a dense tensor has a storage, not {given}")
    return tensor.untyped_storage()


class _Freed:
    """Mixed into the class of a freed tensor. It lets through only what does not touch the values."""

    _HARMLESS = frozenset(
        {"shape", "size", "ndim", "dim", "numel", "nbytes", "element_size", "stride", "dtype", "layout"}
        | {"device", "is_cpu", "is_cuda", "is_sparse", "is_floating_point", "untyped_storage", "_version"}
        | {"requires_grad", "grad", "grad_fn", "is_leaf", "register_hook", "__len__", "__hash__", "__dir__"}
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_property else func.__name__
        if name not in cls._HARMLESS:
            raise RuntimeError(
                f"cannot use {name} on a freed tensor; call allocate_storage and fill it first"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self: Any) -> str:
        return f"<freed tensor of shape {tuple(self.shape)}, {self.dtype}>"

    def __format__(self, spec: str) -> str:
        return repr(self)


@cache
def _guarded(cls: type[Tensor]) -> type[Tensor]:
    """The subclass of `cls` that a tensor has while it is freed."""
    return type(f"Freed{cls.__name__}", (_Freed, cls), {})
