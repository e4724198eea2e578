"""The file that `Pipeline.save` writes. It is torch's, and so a zip archive.

Where no process holds the whole run, that is saved in outline, with its tensors on the meta device. Each stage in turn
then adds its own to the archive, an entry for each, and can later read them without the others'.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from numbers import Number
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, key_get, tree_map_with_path

from mini_lib.tree import map_leaves, map_tensors

FOLDER = "archive/tensors/"
# A flag in the zip directory. No checksum covers it, and torch then skips the entry's data.
IS_A_FOLDER = 0x10


def write(file: IO[bytes], content: Any) -> None:
    with _real_errors():
        torch.save(map_leaves(_plain, content, Number), file)
    file.flush()
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
        raise TypeError(
            f"Nothing was saved: extra, or the state of a layer, optimizer or scheduler, holds {unsafe[0]}, "
            "which could not be loaded safely. Use tensors, numbers, strings, lists and dicts."
        )


def read(path: Path, lazily: bool) -> Any:
    """The file's content, or None if torch will not load it safely. A lazy read maps it, and takes no memory."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch.load does not look at the checksums.
                damaged = archive.testzip()
                if any(entry.external_attr & IS_A_FOLDER for entry in archive.filelist):
                    raise zipfile.BadZipFile
        except Exception as error:
            raise ValueError(
                f"{path} is cut short, damaged, or not from Pipeline.save. Load another copy."
            ) from error
        if damaged:
            raise ValueError(f"{path} is damaged in {damaged.removeprefix(FOLDER)}. Load another copy.")
        file.seek(0)
        try:
            return torch.load(path if lazily else file, "cpu", weights_only=True, mmap=lazily)
        except (RuntimeError, pickle.UnpicklingError):
            return None


def outline(value: Any) -> Any:
    """`value` with its tensors on the meta device. Single numbers, such as a count of steps, stay as they are."""
    return _map_large(lambda keys, tensor: _on_meta(tensor), map_tensors(Tensor.detach, value))


def add_tensors(path: Path, part: dict[str, Any]) -> None:
    """Append to the file the tensors that its outline lacks. `part` has them at the same keys as the outline."""

    def add(keys: KeyPath, tensor: Tensor) -> None:
        if _entry(keys) not in archive.NameToInfo:  # or it is a buffer that an earlier stage has too
            with archive.open(_entry(keys), "w", force_zip64=True) as entry, _real_errors():
                torch.save(tensor.detach().to("cpu", copy=True), entry)  # a view would bring all its storage

    with path.open("r+b") as file, zipfile.ZipFile(file, "a") as archive:
        _map_large(add, part)


def addressed(path: Path, part: dict[str, Any]) -> dict[str, Any]:
    """An outline whose tensors know where they are stored, so that they can be dealt out before they are read."""

    def address(keys: KeyPath, tensor: Tensor) -> Tensor:
        # Every entry is checked now, so that a bad one cannot leave some stages loaded and others not.
        if tensor.is_meta and not _holds(archive, keys, tensor):
            raise ValueError(f"{path} is damaged: it lacks {_entry(keys)}. Load another copy.")
        placeholder: Any = _on_meta(tensor)
        placeholder.address = keys
        return placeholder

    with zipfile.ZipFile(path) as archive:
        return _map_large(address, part)


def _holds(archive: zipfile.ZipFile, keys: KeyPath, expected: Tensor) -> bool:
    """Whether the entry at `keys` is a tensor of the expected shape and dtype. Its values are not loaded."""
    try:
        with archive.open(_entry(keys)) as entry:
            stored = torch.load(entry, "meta", weights_only=True)
        return stored.shape == expected.shape and stored.dtype == expected.dtype
    except Exception:  # a foreign entry raises almost any kind
        return False


@contextmanager
def fetching(path: Path) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields a function that reads the values of a tensor from `addressed`."""
    mapped = torch.load(path, "cpu", weights_only=True, mmap=True)

    def fetch(tensor: Any) -> Tensor:
        found = key_get(mapped, tensor.address) if tensor.is_meta else tensor
        if found.is_meta:
            return torch.load(io.BytesIO(archive.read(_entry(tensor.address))), "cpu", weights_only=True)
        return found.clone()

    with zipfile.ZipFile(path) as archive:
        yield fetch


def _map_large(function: Callable[[KeyPath, Tensor], Any], value: Any) -> Any:
    """Map the tensors that are more than one number. `function` is also given the keys that lead to each."""
    return tree_map_with_path(
        lambda keys, leaf: function(keys, leaf) if isinstance(leaf, Tensor) and leaf.dim() else leaf, value
    )


def _entry(keys: Any) -> str:
    """The name of a tensor's entry. Each of the keys is a record that holds a dict's key or a list's index."""
    return FOLDER + "/".join(quote(str(*astuple(key)), safe="") for key in keys)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _plain(number: Any) -> Any:
    """A learning rate that numpy has computed is one of numpy's scalars, which cannot be loaded safely."""
    return number.item() if hasattr(number, "item") else number


@contextmanager
def _real_errors() -> Iterator[None]:
    """After a full disk, torch's complaint about its archive hides the cause."""
    try:
        yield
    except RuntimeError as error:
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
