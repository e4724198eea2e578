"""Hugging Face's GPT-2 as an `nn.Sequential`, and how to fetch a pretrained one."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

NAME = "distilbert/distilgpt2"
PATIENCE = 5.0  # seconds to wait for a first answer from the model hub

Hidden = tuple[Tensor, Tensor]  # the tokens' vectors, and which of the tokens are not padding


class Embed(nn.Module):
    """Takes token ids, or a tokenizer's dict of `input_ids` and `attention_mask`."""

    def __init__(self, tokens: nn.Module, positions: nn.Embedding, dropout: nn.Module) -> None:
        super().__init__()
        self.tokens, self.positions, self.dropout = tokens, positions, dropout

    def forward(self, inputs: Tensor | Mapping[str, Tensor]) -> Hidden:
        given = {"input_ids": inputs} if isinstance(inputs, Tensor) else inputs
        ids = given["input_ids"]
        if ids.shape[1] > self.positions.num_embeddings:
            raise ValueError(
                f"{ids.shape[1]} tokens do not fit this model. Cut rows to {self.positions.num_embeddings}."
            )
        real = given.get("attention_mask", torch.ones_like(ids)).bool()
        places = (real.cumsum(1) - 1).clamp(min=0)  # padding on the left must not shift the text
        return self.dropout(self.tokens(ids) + self.positions(places)), real


class Block(nn.Module):
    """One of the model's own blocks. The mask rides along, since a layer takes one value and returns one."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, inputs: Hidden) -> Hidden:
        hidden, real = inputs
        visible = real[:, None, None, :].expand(-1, 1, real.shape[1], -1).tril()
        # Padding looks at itself, so that no row of the softmax is empty.
        visible = visible | torch.eye(real.shape[1], dtype=torch.bool, device=real.device)
        bias = torch.zeros_like(visible, dtype=hidden.dtype).masked_fill(~visible, -torch.inf)
        output = self.block(hidden, attention_mask=bias)
        return output[0] if isinstance(output, tuple) else output, real  # early releases return a tuple


class Head(nn.Module):
    """Scores the next token. Its matrix is the embedding's."""

    def __init__(self, norm: nn.Module, scores: nn.Module) -> None:
        super().__init__()
        self.norm, self.scores = norm, scores

    def forward(self, inputs: Hidden) -> Tensor:
        return self.scores(self.norm(inputs[0]))


def as_sequential(gpt2: Any) -> nn.Sequential:
    """The layers of a `GPT2LMHeadModel` in a row. They are shared, so training one trains the other."""
    body = gpt2.transformer
    layers = [Embed(body.wte, body.wpe, body.drop), *map(Block, body.h), Head(body.ln_f, gpt2.lm_head)]
    return nn.Sequential(*layers).train(gpt2.training)


def next_token_targets(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Each position's next token, or -100 where either of the two is padding or there is none.

    >>> next_token_targets(torch.tensor([[0, 5, 6, 7, 0]]), torch.tensor([[0, 1, 1, 1, 0]]))
    tensor([[-100,    6,    7, -100, -100]])
    """
    real = attention_mask.bool()
    targets = input_ids[:, 1:].masked_fill(~(real[:, :-1] & real[:, 1:]), -100)
    return nn.functional.pad(targets, (0, 1), value=-100)


class Unavailable(RuntimeError):
    """The pretrained model cannot be had here. The message says why."""


def load_gpt2(name: str = NAME) -> tuple[Any, Any]:
    """A pretrained GPT-2 in training mode, and its tokenizer: from a folder, the local cache or the hub."""
    try:
        import transformers
    except ImportError:
        raise Unavailable('transformers is not installed: pip install "transformers>=5".') from None

    def load(**options: Any) -> tuple[Any, Any]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32, **options)
        # GPT-2 was trained without padding, and has no token for it.
        tokenizer.pad_token = tokenizer.eos_token
        return model.train(), tokenizer

    with _quietly(transformers.logging):
        with contextlib.suppress(OSError, ValueError):
            return load(local_files_only=True)
        if not _hub_has(name):
            raise Unavailable(f"{name} is not on this machine, and could not be reached on Hugging Face.")
        try:
            return load()
        except (OSError, ValueError) as error:
            raise Unavailable(f"{name} could not be downloaded ({type(error).__name__}).") from error


def _hub_has(name: str) -> bool:
    """Ask once, and wait only briefly. Without a network, a download would retry for minutes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answers = []

    def ask() -> None:
        with contextlib.suppress(Exception):  # each release has its own HTTP library, with its own errors
            answers.append(get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=PATIENCE))

    asking = threading.Thread(target=ask, daemon=True)  # no time-out covers looking up the host's name
    asking.start()
    asking.join(PATIENCE)
    return bool(answers)


@contextlib.contextmanager
def _quietly(logs: Any) -> Iterator[None]:
    """Hide the progress bars and the advice that loading prints."""
    hub = logging.getLogger("huggingface_hub")
    verbosity, level, bars = logs.get_verbosity(), hub.level, logs.is_progress_bar_enabled()
    try:
        with warnings.catch_warnings(action="ignore"):
            logs.set_verbosity_error()
            hub.setLevel(logging.ERROR)
            logs.disable_progress_bar()
            yield
    finally:
        logs.set_verbosity(verbosity)
        hub.setLevel(level)
        if bars:
            logs.enable_progress_bar()
