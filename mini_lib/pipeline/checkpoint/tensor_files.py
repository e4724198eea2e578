"""Find the tensors in safetensors files from their headers, and read them one at a time."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
HUB_FILES = ["model*.safetensors", INDEX, "generation_config.json"]


class Source(NamedTuple):
    """A stored tensor that has not been read yet."""

    path: Path
    key: str  # its name in the file
    shape: tuple[int, ...]
    dtype: str  # as safetensors writes it, such as "BF16" or "I64"
    read: Callable[[], Tensor]


Sources = dict[str, Source]


def locate(weights: str | os.PathLike[str]) -> Path:
    """The file or folder that `weights=` names. A model on the Hugging Face hub is downloaded to its usual cache."""
    path = Path(weights).expanduser().absolute()
    if path.exists():
        return path
    if not isinstance(weights, str) or not HUB_NAME.fullmatch(weights) or path.suffix == ".safetensors":
        raise FileNotFoundError(f"There is no {path}. Check the spelling of weights=.")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(weights, allow_patterns=HUB_FILES))
    except Exception as error:  # each release of the hub's client has errors of its own
        raise FileNotFoundError(
            f"There is no {path}, and no model {weights!r} could be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the spelling of weights=, the network, and your access to the model."
        ) from error


def sources_in(path: Path) -> Sources:
    """The tensors of a file, an index or a folder, by their names there."""
    if path.is_dir():
        path /= SINGLE if (path / SINGLE).exists() else INDEX
        if not path.exists():
            raise FileNotFoundError(
                f"{path.parent} has neither {SINGLE} nor {INDEX}. Save the whole model with save_pretrained."
            )
    if path.suffix != ".json":
        return _sources_in_file(path)
    shards, found = {}, {}
    for key, shard in read_index(path).items():
        if shard not in shards:
            shards[shard] = _sources_in_file(path.with_name(shard), key)
        if key not in shards[shard]:
            raise ValueError(f"{shard} lacks {key!r}, which {path} puts there. Fetch both again.")
        found[key] = shards[shard][key]
    return found


def _sources_in_file(path: Path, wanted: str | None = None) -> Sources:
    """`wanted` is the tensor to name in an error."""
    found = {}
    with _opened(path, wanted) as file:
        for key in file.keys():  # noqa: SIM118  it is no dict
            header = file.get_slice(key)
            found[key] = Source(
                path, key, tuple(header.get_shape()), header.get_dtype(), partial(_read, path, key)
            )
    return found


def _read(path: Path, key: str) -> Tensor:
    """The tensor maps the file, and what is read of a mapping stays in memory. So each gets a mapping of its own."""
    with _opened(path, key) as file:
        return file.get_tensor(key)


def read_index(path: Path) -> dict[str, str]:
    try:
        return {key: Path(name).name for key, name in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged, or no index of safetensors files ({error!r}). Fetch it again."
        ) from None


@contextmanager
def _opened(path: Path, key: str | None) -> Iterator[Any]:
    import safetensors  # here, so that one process needs nothing but torch

    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        subject = f"The tensor {key!r} cannot" if key else "No tensor can"
        raise ValueError(
            f"{subject} be read from {path}, which is missing, damaged or no safetensors file ({error}). "
            "Fetch it again."
        ) from None
