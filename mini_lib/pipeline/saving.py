"""The file that `Pipeline.save` writes (chapter 10): plain data, with a format name and a version."""

import os
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.tree import map_leaves

FORMAT = "mini_lib.pipeline"
VERSION = 1
FIELDS = {"setup", "model", "stages", "seed", "updates", "random", "extra"}


def write_file(path: Path, content: Mapping[str, Any]) -> None:
    """Write beside `path`, prove that the result loads, and only then put it in place."""
    path = path.expanduser().resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}. Give the name of a file in a folder that exists.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(map_leaves(_plain, {"format": FORMAT, "version": VERSION, **content}, Number), file)
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise TypeError(
                f"Nothing was saved: extra, or the state of the optimizer or scheduler, holds {unsafe[0]}, which "
                "could not be loaded safely. Use tensors, numbers, strings, lists and dicts."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _plain(number: Any) -> Any:
    """A rate that numpy has computed is one of numpy's scalars, which cannot be loaded safely."""
    return number.item() if hasattr(number, "item") else number


def read_file(path: Path) -> dict[str, Any]:
    with path.expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:  # torch.load does not look at the checksums
                    raise zipfile.BadZipFile
        except Exception as error:
            raise ValueError(
                f"{path} is cut short, damaged, or not from Pipeline.save. Load another copy."
            ) from error
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, pickle.UnpicklingError):
            content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not from Pipeline.save. For plain weights, use model.load_state_dict.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')}, and this mini_lib reads up to {VERSION}. "
            "Upgrade mini_lib to load a newer file."
        )
    if missing := FIELDS - set(content):
        raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}. Load another copy.")
    return content


def describe(model: nn.Module, sizes: list[int], stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What a file must share with a pipeline to be loaded into it. `stages` has their `state_dict`s."""
    setup: dict[str, Any] = {"stages": sizes}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            setup[f"tensor {name}"] = f"{tuple(tensor.shape)} {tensor.dtype}"
    for index, state in enumerate(stages):
        setup |= {f"stage {index}'s {key}": value for key, value in state["setup"].items()}
    return setup


def check_match(path: Path, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    for key in {**current, **saved}:
        if saved.get(key) != current.get(key):
            raise ValueError(
                f"{path} does not match this pipeline: {key} is {saved.get(key)} in the file and "
                f"{current.get(key)} here. Build the Pipeline as it was when the file was saved."
            )
