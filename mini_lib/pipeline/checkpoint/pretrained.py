"""Give a model the weights in safetensors files, as `from_pretrained` would, a stage at a time.

A model on the meta device has shapes and no values, so any process can hold it. Each worker then reads its own.
"""

import copy
import math
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mini_lib.pipeline.checkpoint import hugging_face
from mini_lib.pipeline.checkpoint.adapters import initialise_lora
from mini_lib.pipeline.checkpoint.names import (
    aliases_of,
    non_persistent_buffers,
    original_of,
    plain_name,
    tensors_of,
)
from mini_lib.pipeline.checkpoint.tensor_files import Source, Sources, locate, sources_in

COMPARED_AT_ONCE = 2**20  # elements


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that are built in here have their parameters on the meta device, and their buffers as usual.

    >>> with meta_parameters():
    ...     layer = nn.BatchNorm1d(4)
    >>> layer.weight.is_meta, layer.running_mean.is_meta
    (True, False)
    """
    replacements = WeakIdKeyDictionary()  # so that a weight that is given to two layers stays one

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if not weight.is_meta and weight not in replacements:
            replacements[weight] = nn.Parameter(weight.to("meta"), weight.requires_grad)
        return replacements.get(weight)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def find_sources(model: nn.Module, weights: str | os.PathLike[str] | None) -> Sources:
    """Find the source of each of the model's tensors, under all its names, and check that it fits.

    The tensors stay unread. Those that no file is expected to hold, such as a new adapter's, are initialised.
    """
    if weights is None:
        for name, tensor in tensors_of(model).items():
            if tensor.is_meta:
                raise ValueError(
                    f"The model's {name!r} is on the meta device. Pass its file or folder as weights=."
                )
        return {}
    path, pretrained = locate(weights), hugging_face.pretrained_inside(model)
    stored = sources_in(path)
    converted = hugging_face.converted(pretrained, stored) if pretrained else stored
    sources = _match(model, stored | converted, path)
    _check_spare(converted, sources, pretrained, path)
    _share_among_ties(model, sources, path)
    initialise_lora(model)
    if pretrained:
        _initialise_missing(model, pretrained, sources)
        hugging_face.keep_in_float32(pretrained)
        hugging_face.read_generation_settings(pretrained, path)
    _check_complete(model, sources, path)
    return sources


def _spellings(model: nn.Module, name: str) -> Iterator[str]:
    """The names under which a file may hold this tensor, the likeliest first.

    The model may wrap the one that was saved, as a head or an adapter does, or it may be the body of that one.
    """
    yield name
    words = plain_name(name).split(".")
    yield ".".join([getattr(model, "base_model_prefix", ""), *words])
    while len(words) > 1 and not words[0].isdigit():
        yield ".".join(words)
        words = words[1:]
    yield ".".join(words)


def _match(model: nn.Module, stored: Sources, path: Path) -> Sources:
    """The stored tensor for each name that has one. Each goes to one of the model's, that of the closest spelling."""
    offers = []
    for tensor, aliases in aliases_of(model).items():
        for name in aliases:
            for distance, key in enumerate(_spellings(model, name)):
                if key in stored:
                    offers.append(((distance, not tensor.is_meta), name, tensor, stored[key]))
    found: Sources = {}
    takers: dict[Source, Tensor] = {}
    for _, name, tensor, source in sorted(offers, key=itemgetter(0)):
        if name in found or takers.setdefault(source, tensor) is not tensor:
            continue
        is_floating = "F" in source.dtype
        if (source.shape, is_floating) == (tensor.shape, tensor.is_floating_point()):
            found[name] = source
        elif not _may_be_new(model, tensor):
            raise ValueError(
                f"{path} has {source.key!r} as {source.shape} {'floats' if is_floating else 'integers'}, and the "
                f"model's {name!r} is {tuple(tensor.shape)} {tensor.dtype}. Build the model as the file's was. "
                "A new head must be real. To add tokens, resize the embeddings of a real model, and save it."
            )
    return found


def _may_be_new(model: nn.Module, tensor: Tensor) -> bool:
    """Whether a tensor that misfits is new, as a real head on a meta model is. An embedding is never new."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for layer in model.modules():
        if (layer is head or isinstance(layer, nn.Embedding)) and tensor in set(layer.parameters()):
            return False
    return not tensor.is_meta and _has_meta(model)


def _has_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in aliases_of(model))


def _check_spare(stored: Sources, used: Sources, pretrained: Any, path: Path) -> None:
    """Warn of stored tensors that the model has no place for, and refuse them if they may be a quantizer's scales."""
    used_keys = {source.key for source in used.values()}
    spare = [
        source.key
        for source in stored.values()
        if source.key not in used_keys
        and not hugging_face.is_listed(source.key, pretrained, "_keys_to_ignore_on_load_unexpected")
    ]
    if spare and any(source.dtype.startswith("F8") for source in used.values()):
        raise ValueError(
            f"{path} is quantized to FP8, and its weights are wrong without their scales, such as {spare[0]!r}. "
            "Use a checkpoint that is not quantized."
        )
    if spare:
        warnings.warn(
            f"The model has no place for {len(spare)} tensors of {path}, such as {spare[0]!r}.", stacklevel=4
        )


def _share_among_ties(model: nn.Module, sources: Sources, path: Path) -> None:
    """Give each tensor's source to all its names, and to its copies in `modules_to_save`.

    `from_pretrained` ties a model's weights only if the file agrees. The ties of any other model are the user's.
    """
    for tensor, aliases in aliases_of(model).items():
        first = next(filter(sources.get, [*aliases, original_of(aliases[0])]), None)
        for name in aliases:
            if not first or _are_equal(sources[first], sources.setdefault(name, sources[first])):
                continue
            if not hugging_face.pretrained_inside(model):
                raise ValueError(
                    f"{path} has other values for {first!r} and {name!r}, which the model ties. Untie them."
                )
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, copy.deepcopy(tensor))


def _are_equal(first: Source, second: Source) -> bool:
    """Compare a part at a time, since a tied weight is often a third of the model."""
    starts = range(0, math.prod(first.shape), COMPARED_AT_ONCE)
    parts = (slice(start, start + COMPARED_AT_ONCE) for start in starts)
    return first == second or all(
        first.read().ravel()[part].equal(second.read().ravel()[part]) for part in parts
    )


@torch.no_grad()
def _initialise_missing(model: nn.Module, pretrained: Any, sources: Sources) -> None:
    """Initialise fixed tables that a file may leave out, as Marian's does, and a new head in `modules_to_save`."""
    tensors = tensors_of(model)
    missing = {tensor: name for name, tensor in tensors.items() if tensor.is_meta and name not in sources}
    for tensor, name in missing.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        is_optional = hugging_face.is_listed(name, pretrained, "_keys_to_ignore_on_load_missing")
        if name != original_of(name):
            _make_real(tensor, tensors[original_of(name)].data.clone())
        elif (is_optional or ".original_module." in name) and missing.keys() >= set(layer.parameters()):
            for weight in layer.parameters():
                _make_real(weight, torch.full_like(weight, 0 if is_optional else torch.nan, device="cpu"))
            pretrained._init_weights(layer)
            if any(weight.isnan().any() for weight in layer.parameters()):
                raise ValueError(
                    f"The files lack {name!r}, and the model's _init_weights does not initialise all of its layer. "
                    "Build that layer on the CPU, and not on the meta device."
                )


def _check_complete(model: nn.Module, sources: Sources, path: Path) -> None:
    """Every tensor on the meta device needs a source, or else every parameter. A layer comes with its statistics."""
    layers = {name.rpartition(".")[0] for name in sources}
    has_meta, not_stored = _has_meta(model), non_persistent_buffers(model)
    for name, tensor in tensors_of(model).items():
        if isinstance(tensor, nn.Parameter):
            is_needed = not has_meta
        else:
            is_needed = (
                tensor not in not_stored and tensor.is_floating_point() and name.rpartition(".")[0] in layers
            )
        if name in sources or not (is_needed or tensor.is_meta):
            continue
        fix = (
            "A layer that is new must be real, and the rest on meta. With peft, weights= needs a meta model and "
            "a new, randomly initialised LoRA. For any other adapter, use from_pretrained and leave out weights="
        )
        if tensor in not_stored:
            fix = "Make it real, as it is if you build the model in `with mini_lib.meta_parameters():`"
        raise ValueError(f"{path} has no tensor for the model's {name!r}. {fix}.")


def fill(
    layers: nn.Module,
    sources: Sources,
    device: torch.device | None = None,
    borrowed: Collection[str] = (),
    before_load: bool = False,
) -> None:
    """Read tensors from their files into the layers, one at a time.

    Without a `device`, these are the tensors that already have memory. With one, they are those on the meta device,
    which get their memory there. `before_load` is for a run that is about to load a checkpoint. That has all but the
    frozen weights, and checks those.
    """
    for name, tensor in tensors_of(layers).items():
        if name not in sources or tensor.is_meta != (device is not None):
            continue
        if name in borrowed:  # its values come from the stage that owns it
            _make_real(tensor, tensor.new_zeros((), device=device).expand(tensor.shape))
            continue
        if tensor.is_meta:
            _make_real(tensor, torch.empty_like(tensor, device=device))
        if not before_load:
            tensor.detach().copy_(sources[name].read())
        elif not tensor.requires_grad:
            with suppress(ValueError):  # the file has gone, which an older checkpoint does not mind
                tensor.detach().copy_(sources[name].read())


def _make_real(tensor: Tensor, value: Tensor) -> None:
    """Give a meta tensor the memory of `value`. It stays the same object, which optimizers and tied layers hold."""
    # `torch.utils.swap_tensors` refuses a tensor with a weak reference, as an LSTM keeps, or in a graph.
    torch._C._swap_tensor_impl(tensor, value.requires_grad_(tensor.requires_grad))
    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, kind):
            setattr(tensor, kind, hooks)  # tells the new tensor's autograd of them
