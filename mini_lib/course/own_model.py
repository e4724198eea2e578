"""What the last chapter fine-tunes: a pretrained GPT-2 if it can be had, and otherwise the built-in transformer."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mini_lib.course import gpt2
from mini_lib.course.data import Batches
from mini_lib.course.device import sized
from mini_lib.course.models import char_transformer
from mini_lib.course.text import Vocabulary, generate, next_token_loss, token_batches
from mini_lib.pipeline import Pipeline
from mini_lib.pipeline.stage import evaluating

# A short run sees a small part of a long text, and tokenising all of it would take longer than training.
MAX_CHARACTERS = 500_000
HELD_OUT = 0.1
PROMPT_TOKENS = 8


class Size(NamedTuple):
    rows: int
    context: int
    steps: int
    lr: float
    sampled: int  # tokens in a sample


GPT2_ON_CPU = Size(rows=4, context=16, steps=4, lr=1e-4, sampled=20)
GPT2_ON_GPU = Size(rows=8, context=64, steps=100, lr=1e-4, sampled=60)
BUILT_IN_ON_CPU = Size(rows=16, context=32, steps=60, lr=2e-3, sampled=80)
BUILT_IN_ON_GPU = Size(rows=64, context=32, steps=120, lr=2e-3, sampled=80)
REHEARSAL = Size(rows=4, context=8, steps=2, lr=2e-3, sampled=2)


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, a text, and how long to train the one on the other. `model` stays as it was loaded."""

    name: str
    model: nn.Sequential
    tokens: Tensor
    decode: Callable[[Any], str]
    size: Size
    note: str = ""  # why there is no pretrained model

    def __post_init__(self) -> None:
        if len(self._held_out_tokens) <= self.size.context:
            raise ValueError(
                f"The text is too short: it has {len(self.tokens):,} tokens. "
                f"Give at least {round((self.size.context + 1) / HELD_OUT):,}."
            )

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def _held_out_tokens(self) -> Tensor:
        return self.tokens[len(self.tokens) - int(HELD_OUT * len(self.tokens)) :]

    def batches(self, steps: int | None = None, *, start: int = 0) -> Batches:
        """The training batches numbered `start` to `steps - 1`."""
        training = self.tokens[: -len(self._held_out_tokens)]
        steps = self.size.steps if steps is None else steps
        return token_batches(training, self.size.rows, self.size.context, steps, start=start)

    def held_out(self) -> Batches:
        """Windows from the end of the text, which training never sees."""
        return token_batches(self._held_out_tokens, 4 * self.size.rows, self.size.context, steps=1)

    def held_out_loss(self, model: nn.Module, rows: int | None = None) -> float:
        """The loss of `model` on the held-out windows, or on the first `rows` of them."""
        inputs, targets = self.held_out()[0]
        with evaluating(model):
            return next_token_loss(model(inputs[:rows]), targets[:rows]).item()

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        # The fused step makes one pass over the weights and needs no scratch.
        return torch.optim.AdamW(parameters, self.size.lr, fused=True)

    def pipeline(self, **arguments: Any) -> Pipeline:
        """A pipeline of a fresh copy of the model."""
        arguments = {"optimizer": self.optimizer, **arguments}
        return Pipeline(copy.deepcopy(self.model), loss_fn=next_token_loss, **arguments)

    def sample(self, model: nn.Module) -> str:
        """The start of the held-out text, as `model` goes on with it."""
        prompt = self._held_out_tokens[:PROMPT_TOKENS]
        return self.decode(generate(model, prompt, self.size.sampled, context=self.size.context).tolist())


def prepare(text: str, name: str = gpt2.NAME, device: torch.device | str = "cpu") -> Job:
    """The job for this text: with the GPT-2 called `name`, or else with the built-in transformer and a note.

    The model and the tokens are both put on `device`, so a batch can go straight into a layer.
    """
    text = text[:MAX_CHARACTERS]
    try:
        if sized(False, rehearsal=True):
            raise gpt2.Unavailable("A rehearsal loads no pretrained model.")
        pretrained, tokenizer = gpt2.load_gpt2(name)
    except gpt2.Unavailable as why:
        vocabulary = Vocabulary(text)
        size = sized(BUILT_IN_ON_CPU, gpu=BUILT_IN_ON_GPU, rehearsal=REHEARSAL, device=device)
        blocks = sized(6, rehearsal=2)
        model = char_transformer(len(vocabulary), blocks=blocks, context=size.context, tie_weights=True)
        name, tokens, decode = "the built-in transformer", vocabulary.encode(text), vocabulary.decode
        note = f"{why} The built-in transformer stands in, and starts from random weights."
    else:
        size = sized(GPT2_ON_CPU, gpu=GPT2_ON_GPU, device=device)
        model, decode, note = gpt2.as_sequential(pretrained), tokenizer.decode, ""
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return Job(name, model.to(device), tokens.to(device), decode, size, note)
