"""The names of a model's tensors. Ties give a tensor several, and wrappers make them longer than a file's:

layers.0._orig_mod.q_proj.weight          layers.0.q_proj.weight, in a compiled block
layers.0.q_proj.base_layer.weight         the same, under an adapter
layers.0.q_proj.lora_A.default.weight     a part of the adapter "default"
head.original_module.weight               the pretrained head.weight
head.modules_to_save.default.weight       peft's copy of it, which is trained in full
"""

import re
from collections import defaultdict

from torch import Tensor, nn

# What torch.compile and torch's checkpoint wrapper put in a name, and what peft does.
TORCH_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
PEFT_WRAPPERS = re.compile(r"\b(base_layer|token_adapter|original_module|modules_to_save\.[^.]+)\.")


def plain_name(name: str) -> str:
    return PEFT_WRAPPERS.sub("", TORCH_WRAPPERS.sub("", name))


def original_of(name: str) -> str:
    """The name of the pretrained tensor that one of `modules_to_save` is a copy of. Any other stays as it is."""
    return re.sub(r"\bmodules_to_save\.[^.]+", "original_module", name)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def non_persistent_buffers(model: nn.Module) -> set[Tensor | None]:
    """The buffers that do not belong in a file."""
    return {
        layer._buffers.get(name) for layer in model.modules() for name in layer._non_persistent_buffers_set
    }


def aliases_of(model: nn.Module) -> dict[Tensor, list[str]]:
    """All the names of each parameter and buffer."""
    names = defaultdict(list)
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        names[tensor].append(name)
    return names
