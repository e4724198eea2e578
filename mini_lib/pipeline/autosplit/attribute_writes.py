"""Take back what a forward pass writes to a model's attributes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from mini_lib.interrupts import uninterrupted

TABLES = (list, dict, OrderedDict, defaultdict)
_MISSING = object()  # stands for an entry that a table lacks


@contextmanager
def undoing() -> Iterator[ExitStack]:
    """An `ExitStack` whose callbacks Ctrl-C cannot leave half done."""
    undo = ExitStack()
    try:
        yield undo
    finally:
        with uninterrupted():
            undo.close()


@contextmanager
def restoring_attributes(model: nn.Module, modules: Iterable[nn.Module]) -> Iterator[None]:
    """At the end, take back changes to these modules' attributes, lists and dicts, and remove any new hook."""
    with undoing() as undo, noting_writes(model, modules, undo):
        yield


@contextmanager
def noting_writes(model: nn.Module, modules: Iterable[nn.Module], undo: ExitStack) -> Iterator[None]:
    """Note changes to these modules' attributes, lists and dicts, and new hooks, so that `undo` takes them back."""
    tables: list[Any] = [module._forward_hooks for module in model.modules()]
    for module in modules:
        tables += [vars(module), *(value for value in vars(module).values() if type(value) in TABLES)]
    kept = list(map(_entries, tables))
    try:
        yield
    finally:
        with uninterrupted():
            for table, before in zip(tables, kept, strict=True):
                after = _entries(table)
                changed = [
                    key for key in before | after if before.get(key, _MISSING) is not after.get(key, _MISSING)
                ]
                if changed:
                    undo.callback(_put_back, table, before, changed)


def _entries(table: Any) -> dict[Any, Any]:
    return dict(enumerate(table) if isinstance(table, list) else table)


def _put_back(table: Any, before: dict[Any, Any], changed: list[Any]) -> None:
    if isinstance(table, list):
        table[:] = before.values()
        return
    for key in changed:
        if key in before:
            table[key] = before[key]
        else:
            table.pop(key, None)
