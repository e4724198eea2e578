"""`Pipeline.generate`: transformers' own generation loop, with the pipeline in place of each call of the model.

A key-value cache would have to live in the stages, so there is none. Each new token takes a forward pass over all the
tokens so far, and an encoder-decoder model runs its encoder again too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.pipeline.checkpoint.hugging_face import pretrained_inside
from mini_lib.tree import map_tensors, tensors_in

WITHOUT_CACHE = {"use_cache": False, "cache_implementation": None}


def generate(model: nn.Module, infer: Callable[[dict[str, Any]], Any], options: dict[str, Any]) -> Any:
    """`infer` takes the model's keyword arguments, and returns its output on the CPU. The loop runs there too."""
    pretrained = pretrained_inside(model)
    if not hasattr(model, "generate") or not hasattr(pretrained, "generate"):
        raise TypeError(
            f"generate needs a transformers model that can generate, and a {type(model).__name__} is none. "
            "Write a loop of your own around pipe.infer."
        )

    def call(_: nn.Module, *by_position: Any, **arguments: Any) -> Any:
        if by_position:
            raise ValueError(
                "An option such as guidance_scale needs a key-value cache. Export the model to use it."
            )
        if arguments.get("encoder_outputs") is not None:
            arguments[pretrained.main_input_name] = arguments.pop("encoder_outputs")[0]
        arguments.pop("return_dict", None)
        return infer({name: value for name, value in arguments.items() if value is not None})

    # An object of the model's own kind, with the same attributes, that needs none of the weights.
    replaced = {"__call__": call, "device": torch.device("cpu")}
    # Otherwise the loop would run an image encoder by itself, outside the stages.
    replaced["_supports_mm_encoder_outputs"] = lambda _: False
    if pretrained.config.is_encoder_decoder:
        replaced["get_encoder"] = lambda _: _PostponedEncoder(pretrained.main_input_name)
    stand_in: Any = object.__new__(type(type(pretrained).__name__, (type(pretrained),), replaced))
    vars(stand_in).update(vars(pretrained))
    # peft's wrapper keeps any generation settings that were assigned to it.
    stand_in.generation_config = getattr(model, "generation_config", pretrained.generation_config)
    device = next((tensor.device for tensor in tensors_in(options)), "cpu")
    output = stand_in.generate(**map_tensors(Tensor.cpu, options) | WITHOUT_CACHE)
    return map_tensors(lambda tensor: tensor.to(device), output)


class _PostponedEncoder(nn.Module):
    """Returns its input as if that were the encoder's output, so that the loop repeats it for every beam."""

    def __init__(self, input_name: str) -> None:
        super().__init__()
        self.input_name = input_name

    def forward(self, **arguments: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        return BaseModelOutput(last_hidden_state=arguments[self.input_name])
