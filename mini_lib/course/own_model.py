"""The fine-tuning job of `mini-lib train --model`: a pretrained model, its tokenizer and a text."""

import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mini_lib.course.data import Batches
from mini_lib.course.text import token_batches, tokenize_in_pieces
from mini_lib.pipeline import Pipeline

TEMPERATURE = 0.8
PROMPT_TOKENS = 8
TOP_TOKENS = 40  # a small model's long tail of unlikely tokens would hide its style


class Size(NamedTuple):
    """How large a fine-tuning job is."""

    batch_size: int
    context: int  # tokens in a sample
    sampled: int  # how many tokens `Job.sample` generates


class Job:
    """A Hugging Face model, and the tokens of a text to train it on. The last tenth of them is held out."""

    def __init__(self, text: str, model: nn.Module, tokenizer: Any, size: Size) -> None:
        self.model, self.tokenizer, self.size = model, tokenizer, size
        self.tokens = tokenize_in_pieces(text, self.encode)
        held_out = len(self.tokens) // 10
        if held_out <= size.context:
            raise ValueError(
                f"The text is too short: it has {len(self.tokens):,} tokens. "
                f"Give at least {10 * (size.context + 1):,}."
            )
        self._training, self._held_out = self.tokens[:-held_out], self.tokens[-held_out:]
        # Inputs for `Pipeline(sample=)`. The whole model runs on them a few times, so they are two short windows.
        self.example = self.batches(1)[0].inputs[:2, :PROMPT_TOKENS]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, verbose=False)["input_ids"]

    def batches(self, steps: int, *, seed: int = 0) -> Batches:
        """The first `steps` training batches."""
        return token_batches(self._training, self.size.batch_size, self.size.context, steps, seed)

    def held_out(self) -> Batches:
        """Windows from the end of the text, which training never sees."""
        return token_batches(self._held_out, 4 * self.size.batch_size, self.size.context, steps=1)

    def sample(self, pipe: Pipeline, prompt: str) -> str:
        """Generate text that continues `prompt` or, if that has no tokens, the start of the held-out text.

        The model sees only the latest tokens, so the text may be longer than any sequence that it can take.
        """
        tokens = self.encode(prompt) or self._held_out[:PROMPT_TOKENS].tolist()
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.size.sampled):
            [output] = pipe.infer([torch.tensor([tokens[-self.size.context :]])])
            tokens.append(_draw(output.logits[0, -1].float().cpu(), generator))
        return self.tokenizer.decode(tokens)

    def export(self, pipe: Pipeline, folder: str | os.PathLike[str]) -> None:
        """Write the pipeline's weights, and the tokenizer beside them."""
        pipe.export(folder)
        try:
            self.tokenizer.save_pretrained(Path(folder).expanduser())
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(f"The tokenizer could not be written to {folder}: {error}") from error


def _draw(logits: Tensor, generator: torch.Generator) -> int:
    """Sample one of the most likely tokens."""
    if not logits.max().isfinite():
        raise ValueError(
            "The model's scores are not finite, so its training diverged. Lower the learning rate."
        )
    logits = logits.index_fill(0, logits.argsort(descending=True)[TOP_TOKENS:], -math.inf)
    return int(torch.multinomial((logits / TEMPERATURE).softmax(0), 1, generator=generator))


def longest_sequence(model: Any) -> int:
    """The most tokens that a Hugging Face model can take in one sequence."""
    return getattr(model.config, "max_position_embeddings", None) or sys.maxsize
