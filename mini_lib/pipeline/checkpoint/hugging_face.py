"""What `from_pretrained` does besides copying tensors, by the rules that transformers keeps for each model."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.pipeline.checkpoint.names import plain_name
from mini_lib.pipeline.checkpoint.tensor_files import Source, Sources


def pretrained_inside(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, which may be `model` itself. None if there is none."""
    if not sys.modules.get("transformers"):  # the import takes seconds
        return None
    from transformers import PreTrainedModel

    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def converted(pretrained: Any, stored: Sources) -> Sources:
    """The tensors that transformers makes of the stored ones, by renaming, merging or splitting them.

    For example, a Mixtral's file has three matrices for each expert, and the model has two for all experts together.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(pretrained)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if rule not in converters]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    shapes = {
        plain_name(name): torch.empty_like(tensor, device="meta")
        for name, tensor in pretrained.state_dict().items()
        if isinstance(tensor, Tensor)
    }
    # This is all that the conversions need of the model, and it is small enough to send to the workers.
    outline = SimpleNamespace(config=pretrained.config, get_parameter=shapes.get)
    found, ingredients = {}, defaultdict(list)
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, pretrained.base_model_prefix, shapes)
        if pattern is None or name not in shapes:
            found[name] = stored[key]
        else:
            ingredients[name].append((pattern, stored[key]))
    for name, parts in ingredients.items():
        pattern, first = parts[0]
        convert = partial(_convert, by_pattern[pattern], name, parts, outline)
        try:
            results = convert(lambda source: torch.empty(source.shape, device="meta"))
        except Exception as error:
            raise ValueError(
                f"The file's {first.key!r} cannot be converted to the model's {name!r} ({error}). Build the model as "
                "the file's was, from a checkpoint that is not quantized."
            ) from error
        for result, tensor in results.items():
            read = partial(_read_converted, convert, result)
            found[result] = first._replace(shape=tuple(tensor.shape), read=read)
    return found


def _convert(
    rule: Any, name: str, parts: list[tuple[str, Source]], outline: Any, read: Callable[[Source], Tensor]
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)  # it collects its tensors
    for pattern, source in parts:
        rule.add_tensor(name, source.key, pattern, read(source))
    results = rule.convert(name, model=outline, config=outline.config)
    return {result: value[0] if isinstance(value, list) else value for result, value in results.items()}


def _read_converted(convert: Callable[..., dict[str, Tensor]], result: str) -> Tensor:
    return convert(lambda source: source.read())[result]


def is_listed(name: str, pretrained: Any, attribute: str) -> bool:
    """Whether one of the patterns in this attribute of a transformers model matches a tensor's name."""
    return any(re.search(pattern, name) for pattern in getattr(pretrained, attribute, None) or ())


def keep_in_float32(pretrained: Any) -> None:
    """Cast the weights of layers that overflow in 16 bits, such as the last of T5's feed-forward layers."""
    for name, weight in pretrained.named_parameters():
        if (weight.dtype == torch.float16 and is_listed(name, pretrained, "_keep_in_fp32_modules")) or (
            weight.dtype.itemsize == 2 and is_listed(name, pretrained, "_keep_in_fp32_modules_strict")
        ):
            weight.data = weight.data.float()


def read_generation_settings(pretrained: Any, folder: Path) -> None:
    """Take the folder's generation settings, except for those that the user has already changed."""
    if (folder / "generation_config.json").exists() and pretrained.can_generate():
        kind = type(pretrained.generation_config)
        defaults = kind.from_model_config(pretrained.config).to_dict()
        present = pretrained.generation_config.to_dict()
        changed = {key: value for key, value in present.items() if value != defaults.get(key)}
        pretrained.generation_config = kind.from_pretrained(folder)
        vars(pretrained.generation_config).update(changed)


def check_reloads(pretrained: Any, names: dict[Tensor, str]) -> None:
    """Refuse a model that is not as its config describes it. `names` are those that its tensors get in the file."""
    try:
        with torch.device("meta"):
            described = type(pretrained)(copy.deepcopy(pretrained.config)).state_dict(keep_vars=True)
    except TypeError:  # it takes further arguments, so it is not built from its config alone
        return
    shapes = {described.get(name): tensor.shape for tensor, name in names.items()}
    faults = [name for name in names.values() if name not in described]
    faults += [name for name, tensor in described.items() if shapes.get(tensor) != tensor.shape]
    if faults:
        raise ValueError(
            f"from_pretrained could not give this model back, since it differs from its config in {faults[0]!r}. "
            "Update the config, or keep the run with pipe.save."
        )
