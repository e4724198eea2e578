"""Keep up with the reader's code: find its latest definition, tell its versions apart, and locate its errors."""

import contextlib
import dis
import hashlib
import inspect
import linecache
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

# Python's own entries in a class or a module, which say nothing about what its code does.
BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__annotations__",
    "__firstlineno__",
    "_abc_impl",
    "__builtins__",
    "__loader__",
    "__spec__",
}


def is_readers(module_name: str) -> bool:
    """Whether a module is a notebook or a file of the reader's, as opposed to Python, this library or a package."""
    package = module_name.partition(".")[0]
    is_installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package == "__main__" or not (is_installed or package in {*sys.stdlib_module_names, "mini_lib"})


def version_of(value: Any) -> str:
    """A hash of `value`, of all the reader's code that it can reach, and of the data that this code refers to.

    What cannot be pickled gets a new version each time, since there is no telling whether it has changed.
    """
    digest = hashlib.sha256()
    try:
        _ContentPickler(digest.update).dump(value)
    except Exception:
        return uuid.uuid4().hex
    return digest.hexdigest()


def edited_definitions(value: Any) -> dict[Any, Any]:
    """Those of the reader's classes and functions in `value` that have been edited since, each with its latest form.

    Running a cell again binds a name to a new object, and leaves the old one wherever it was put. An old one is
    there on purpose if `value` has the latest one too, or if both come from one definition that ran in a loop.
    """
    pickler = _ContentPickler(write=lambda _data: None)
    with contextlib.suppress(Exception):  # what cannot be pickled ends the search
        pickler.dump(value)
    found, edited = pickler.definitions, {}
    for old in found:
        new = getattr(sys.modules.get(old.__module__), old.__qualname__, old)
        is_redefined = type(new) is type(old) and new.__name__ == old.__name__ and new not in found
        if is_redefined and _code_ids(new).isdisjoint(_code_ids(old)) and version_of(new) != version_of(old):
            edited[old] = new
    return edited


def _code_ids(definition: Any) -> set[int]:
    """The identities of the compiled code in a function, or in the methods that a class's own text defines."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return {id(function.__code__) for function in functions if is_readers(str(function.__module__))}


class _ContentPickler(cloudpickle.Pickler):
    """Pickles code and tensors by their content alone, so that the same text in a new cell gives the same bytes."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        super().__init__(SimpleNamespace(write=write))
        self.definitions: set[Any] = set()  # the reader's classes and functions that were reached

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and is_readers(str(value.__module__)):
            self.definitions.add(value)
        content = _content_of(value)
        # As an object's state, the content may refer back to that object. The pickle is never loaded.
        return super().reducer_override(value) if content is None else (list, (), content)


def _content_of(value: Any) -> Any:
    """What decides the behaviour of `value`, or None if its ordinary pickle says that."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.detach().flatten().contiguous().view(torch.uint8).cpu().numpy()
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, FunctionType):
        namespace = value.__globals__ if is_readers(value.__globals__.get("__name__", "")) else {}
        used = [namespace.get(name) for name in _global_names(value.__code__)]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used
    if isinstance(value, type) and is_readers(value.__module__):
        return value.__bases__, _members_of(value)
    if isinstance(value, ModuleType) and is_readers(value.__name__):
        return _members_of(value)
    return getattr(value, "__wrapped__", None) if hasattr(type(value), "cache_info") else None


def _members_of(owner: type | ModuleType) -> dict[str, Any]:
    # When torch makes a class's first optimizer, it gives the class a wrapped `step`, which it marks as "hooked".
    step: Any = getattr(owner, "step", None)
    members = {name: member for name, member in vars(owner).items() if name not in BOOKKEEPING}
    return members | {"step": step.__wrapped__ if hasattr(step, "hooked") else step}


def _global_names(code: CodeType) -> Iterator[str]:
    """The global variables that a function reads, itself or in the functions that it contains."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def explain_error(error: BaseException) -> str:
    """Describe an error with the last line of the reader's own code that ran. If none ran, return ""."""
    frames = [
        (frame.f_code, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if is_readers(frame.f_globals.get("__name__", ""))
    ]
    if not frames:
        return explain_error(error.__cause__) if error.__cause__ else ""
    code, number = frames[-1]
    line = linecache.getline(code.co_filename, number).strip()
    return f"Your {code.co_name} raised {type(error).__name__}: {error}\n    line {number}: {line}"
