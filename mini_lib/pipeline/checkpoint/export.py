"""Write a model's weights as Hugging Face shards them, a stage at a time, or its adapter as peft stores it."""

import copy
import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from uuid import uuid4

from torch import Tensor, nn

from mini_lib.pipeline.backends.base import Backend
from mini_lib.pipeline.checkpoint.adapters import adapted_layers, adapter_configs, merged_tensors
from mini_lib.pipeline.checkpoint.hugging_face import check_reloads, pretrained_inside
from mini_lib.pipeline.checkpoint.names import aliases_of, non_persistent_buffers, plain_name, tensors_of
from mini_lib.pipeline.checkpoint.tensor_files import INDEX, SINGLE, read_index

MARK, VERSION = "mini_lib_export", 1  # in the metadata of the index, or of the adapter's file
METADATA_BYTES = 1000  # both files begin with their metadata
ADAPTER = "adapter_model.safetensors"


def export_model(model: Any, backend: Backend, folder: Path) -> None:
    """Write a shard for each stage, with any adapter merged in. A tied weight is written once, by its owner."""
    configs = list(adapter_configs(model).values())
    if len(configs) > 1 or any(config.is_prompt_learning for config in configs):
        raise ValueError(
            "export can merge only a single adapter, and no learned prompt. Export it without merge."
        )
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    names = _stored_names(model)
    if pretrained_inside(model) is model:
        check_reloads(model, names)
    with _replacing_export(folder, INDEX, backend) as unfinished:
        # The shards get new names, so an older export stays whole until the moment when its index is replaced.
        token, count = backend.once(uuid4).hex[:8], len(backend.parts)
        metadata = {"total_size": sum(tensor.nbytes for tensor in names), MARK: VERSION}
        shards = []
        weight_map: dict[str, str] = {}
        for number, part in enumerate(backend.parts, start=1):
            file = f"model-{token}-{number:05}-of-{count:05}.safetensors"
            own = {names.pop(tensor): name for name, tensor in tensors_of(part).items() if tensor in names}
            shards.append((own, unfinished / file))
            weight_map |= dict.fromkeys(own, file)
        if backend.config.model_is_on_meta:
            backend.in_turn(lambda stage, shard: _write_shard(stage.layers, shard), shards)
        else:
            backend.once(lambda: list(map(_write_shard, backend.parts, shards)))
        backend.once(
            lambda: _write_index(model, {"metadata": metadata, "weight_map": weight_map}, unfinished)
        )


def export_adapter(model: Any, tensors: dict[str, Tensor], backend: Backend, folder: Path) -> None:
    config = copy.copy(model.active_peft_config)
    config.inference_mode = True
    with _replacing_export(folder, ADAPTER, backend) as unfinished:
        backend.once(lambda: _write(tensors, unfinished / ADAPTER))
        backend.once(lambda: config.save_pretrained(unfinished))


@contextmanager
def _replacing_export(folder: Path, main_file: str, backend: Backend) -> Iterator[Path]:
    """Yield a temporary folder. If the block ends without an error, its files move to `folder`, the main one last."""

    def begin() -> Path:
        _check_folder(folder, main_file)
        folder.mkdir(parents=True, exist_ok=True)
        return Path(mkdtemp(".partial", ".", folder))

    def commit() -> None:
        if not (folder / main_file).exists():
            _check_nothing_is_replaced(unfinished, folder)
        older_shards = read_index(folder / INDEX).values() if (folder / INDEX).exists() else ()
        for path in sorted(unfinished.iterdir(), key=lambda path: path.name == main_file):
            with path.open("r+b") as file:
                os.fsync(file)
            path.replace(folder / path.name)
        for name in older_shards:
            if name.endswith(".safetensors"):
                (folder / name).unlink(missing_ok=True)

    unfinished = backend.once(begin)
    try:
        yield unfinished
        backend.once(commit)
    finally:
        backend.once(lambda: shutil.rmtree(unfinished))


def _check_folder(folder: Path, main_file: str) -> None:
    """Only an export of the same kind may be replaced. `from_pretrained` would add an adapter to weights beside it."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Give export a folder.")
    for name in (SINGLE, INDEX, ADAPTER):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            if name != main_file or MARK.encode() not in file.read(METADATA_BYTES):
                raise FileExistsError(
                    f"{folder} holds weights that export did not write, or an export of another kind. Give it "
                    "another folder."
                )


def _check_nothing_is_replaced(unfinished: Path, folder: Path) -> None:
    """The folder holds no older export, so a file such as config.json is the user's, or belongs to another model."""
    for path in unfinished.iterdir():
        present = folder / path.name
        if present.exists() and not filecmp.cmp(path, present, shallow=False):
            raise FileExistsError(
                f"export would replace {present}, which it did not write. Move that file, or give another folder."
            )


def _stored_names(model: nn.Module) -> dict[Tensor, str]:
    """The name of each tensor in the model without its wrappers. Those of adapters get none, since they are merged."""
    adapters = tuple(
        f"{path}.{child}."
        for path, layer in adapted_layers(model).items()
        for child in layer._modules
        if child != "base_layer"
    )
    left_out = non_persistent_buffers(model)
    by_plain_name: dict[str, Tensor] = {}
    for tensor, aliases in aliases_of(model).items():
        pretrained = [alias for alias in aliases if not alias.startswith(adapters)]
        if len(pretrained) > 1 and any(".base_layer." in alias for alias in pretrained):
            raise ValueError(
                f"An adapter cannot be merged into the tied weight {aliases[0]!r}. Export it without merge."
            )
        if tensor not in left_out:
            # A trained copy in `modules_to_save` comes after its original, and so takes its place.
            by_plain_name |= dict.fromkeys(map(plain_name, pretrained), tensor)
    return {tensor: name for name, tensor in reversed(by_plain_name.items())}


def _write_shard(layers: nn.Module, shard: tuple[dict[str, str], Path]) -> None:
    """`shard` gives the layers' name for each tensor of a file, and that file."""
    tensors, (names, path) = tensors_of(layers) | merged_tensors(layers), shard
    _write({stored: tensors[name] for stored, name in names.items()}, path)


def _write_index(model: nn.Module, index: dict[str, Any], folder: Path) -> None:
    """Write the index, and what else `from_pretrained` needs beside the weights."""
    (folder / INDEX).write_text(json.dumps(index, indent=2), "utf-8")
    config: Any = copy.copy(vars(model).get("config"))
    if hasattr(config, "to_json_file"):
        config.architectures = [type(model).__name__]
        config.dtype = next(model.parameters()).dtype
        config.to_json_file(folder / "config.json")
    generation: Any = vars(model).get("generation_config")
    if hasattr(generation, "to_json_file"):
        generation.to_json_file(folder / "generation_config.json")


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # safetensors refuses two views of one storage, which is what cuDNN makes of a recurrent layer's weights.
    whole = {}
    for name, tensor in tensors.items():
        is_view = tensor.nbytes != tensor.untyped_storage().nbytes()
        whole[name] = (tensor.data.clone() if is_view else tensor.data).contiguous()
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(whole, path, metadata={"format": "pt", MARK: str(VERSION)})
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(f"The weights could not be written to {path.parent}: {error}") from error
    path.chmod(mode)  # safetensors makes its files private
