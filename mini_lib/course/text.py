"""Text to train on: where it comes from, its tokens and batches, and the loss."""

import codecs
import operator
import os
import re
import string
import unicodedata
from array import array
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mini_lib.course.arguments import require_integers
from mini_lib.course.data import Batches, Examples

MIN_CHARACTERS, MAX_FILE_BYTES = 1000, 20_000_000
DOCUMENTS = {b"%PDF-": "a PDF", b"{\\rtf": "rich text", b"PK\x03\x04": "a zip archive or an office document"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f]")
SAVE_AS_TEXT = "Save it as plain text in UTF-8."
# Earlier versions, such as Colab's 5.2, confidently name the wrong code page for ordinary text.
CHARDET_FOR_CODE_PAGES = (7, 8)
CHARDET_SAMPLE_BYTES = 2**18
LEAST_CONFIDENCE = 0.2  # the threshold below which chardet.detect_all discards an answer


def python_help_text() -> str:
    """The text of Python's built-in help topics. It differs a little between versions of Python."""
    from pydoc_data.topics import topics  # half a megabyte, so it is loaded only when asked for

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file of up to 20 MB, with plain newlines. Its encoding is detected unless one is given.

    A file that is missing, empty, binary, damaged, too short or too big raises a `ValueError` that says so.
    """
    file = Path(os.fspath(path).strip('"')).expanduser()  # Windows copies a path with quotes round it
    if not file.is_file():
        found = "a folder" if file.is_dir() else "not a file" if file.exists() else "missing"
        raise ValueError(f"{file} is {found}. Give the path of a text file.")
    size = file.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{file} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Use a part of it.")

    text = _decode(file, encoding).removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z
    text = re.sub(r"\r{1,2}\n|[\r\x85\u2028\u2029]", "\n", text)
    text = unicodedata.normalize("NFC", re.sub("[\0\ufeff]", "", text))
    if not text.strip() or len(text) < MIN_CHARACTERS:
        found = f"too short: it has {len(text):,} characters" if text.strip() else "empty"
        raise ValueError(f"{file} is {found}. Give at least {MIN_CHARACTERS:,} characters of text.")
    return text


def _decode(file: Path, encoding: str | None) -> str:
    content = file.read_bytes()
    for signature, kind in DOCUMENTS.items():
        if content.startswith(signature):
            raise ValueError(f"{file} is {kind}. {SAVE_AS_TEXT}")
    encoding = encoding or ("utf-8" if _is_utf8(content) else _detect_encoding(content, file))
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise ValueError(
            f"{file} is damaged or cut short: line {line:,} is not valid {encoding}. Fix or delete that line."
        ) from None
    if _looks_binary(text):
        raise ValueError(f"{file} is binary, or in an unknown encoding. {SAVE_AS_TEXT}")
    return text


def _is_utf8(content: bytes) -> bool:
    """Whether this is text in which at least half of the bytes outside ASCII form UTF-8 characters.

    One damaged byte must not count as another encoding, or every other accent in the file would be garbled.
    """
    readable, length = codecs.utf_8_decode(content, "ignore")  # length omits an unfinished last character
    valid_bytes, ascii_bytes = len(readable.encode()), len(readable.encode("ascii", "ignore"))
    return valid_bytes - ascii_bytes >= length - valid_bytes and not _looks_binary(readable)


def _looks_binary(text: str) -> bool:
    start = text[:65536]
    return len(CONTROL_CHARACTERS.findall(start)) > 1 + len(start) / 50


def _detect_encoding(content: bytes, file: Path) -> str:
    import chardet  # only here, so that the rest of the course runs without it

    knows_code_pages = tuple(map(int, chardet.__version__.split(".")[:2])) >= CHARDET_FOR_CODE_PAGES
    options: dict[str, Any] = {"prefer_superset": True} if knows_code_pages else {}
    # chardet judges by the start of its sample, so a long preface in plain ASCII is left out.
    preface_bytes = len(content) - len(content.lstrip(string.printable.encode()))
    start = preface_bytes // 1024 * 1024
    detected = chardet.detect(content[start : start + CHARDET_SAMPLE_BYTES], **options)
    encoding = detected["encoding"]
    if encoding is None or detected["confidence"] < LEAST_CONFIDENCE:
        raise ValueError(f"{file} is binary, or in an unknown encoding. {SAVE_AS_TEXT}")
    if not knows_code_pages and not encoding.lower().startswith("utf"):
        raise ValueError(
            f"{file} is not in UTF-8, and chardet {chardet.__version__} cannot tell other encodings apart. "
            f"{SAVE_AS_TEXT} Or run `pip install --upgrade chardet`, and restart Python."
        )
    return encoding


class Vocabulary:
    """Numbers the distinct characters of a text.

    >>> vocabulary = Vocabulary("banana")
    >>> len(vocabulary), vocabulary.encode("nab")
    (3, tensor([2, 0, 1]))
    """

    def __init__(self, text: str) -> None:
        if not text:
            raise ValueError("text is empty. A vocabulary needs at least one character.")
        self._tokens = {character: token for token, character in enumerate(sorted(set(text)))}

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str) -> Tensor:
        unknown = "".join(sorted(set(text) - self._tokens.keys()))
        if unknown:
            raise ValueError(f"text has characters that the vocabulary lacks: {unknown[:20]!r}. Remove them.")
        return torch.from_numpy(np.fromiter(map(self._tokens.__getitem__, text), np.int64, len(text)))


def tokenize_in_pieces(
    text: str, encode: Callable[[str], list[int]], piece_length: int = 50_000, overlap: int = 1000
) -> Tensor:
    """The tokens of `encode(text)`, found a piece at a time, since a tokenizer needs over 100 bytes a character.

    A cut may split a word, and a tokenizer may mark the start and the end of its input. So the `overlap`
    characters before each piece are encoded twice, alone and with the piece, and the difference is applied:

        tokens so far     <s> Once upon a ti </s>
        overlap alone          <s> upon a ti </s>
        with the piece         <s> upon a time there was </s>
        new tokens        <s> Once upon a time there was </s>
    """
    tokens = array("q", encode(""))
    start = 0
    while start < len(text):
        first = max(start - overlap, 0)
        alone = array("q", encode(text[first:start]))
        with_piece = array("q", encode(text[first : start + piece_length]))
        shared = sum(takewhile(bool, map(operator.eq, alone, with_piece)))
        ending = alone[shared // 2 :]
        if tokens[len(tokens) - len(ending) :] == ending:
            tokens[len(tokens) - len(alone) + shared :] = with_piece[shared:]
            start += piece_length
        else:  # these tokens depend on still earlier text, as in a very long run of digits
            overlap *= 2
    return torch.from_numpy(np.array(tokens))


def token_batches(tokens: Tensor, batch_size: int, context: int, steps: int, seed: int = 0) -> Batches:
    """A batch for each of `steps` steps, of random windows whose targets lie one token later.

    A batch depends on the seed and on its number alone, never on torch's global generator.

    >>> inputs, targets = token_batches(torch.arange(100), batch_size=2, context=8, steps=1)[0]
    >>> inputs.shape, torch.equal(targets, inputs + 1)
    (torch.Size([2, 8]), True)
    """
    require_integers(1, batch_size=batch_size, context=context)
    require_integers(0, steps=steps, seed=seed)
    if len(tokens) <= context:
        raise ValueError(f"{len(tokens)} tokens are too few for context={context}. Give a longer text.")
    windows = tokens.unfold(0, context + 1, 1)

    def batch_at(step: int) -> Examples:
        offsets = np.random.default_rng([seed, step]).integers(len(windows), size=batch_size)
        chosen = torch.from_numpy(offsets).to(tokens.device)
        return Examples(windows[chosen, :-1], windows[chosen, 1:])

    return Batches(batch_at, range(steps))


def scores_of(output: Any) -> Tensor:
    """The logits in a model's output. A Hugging Face model returns them among other things."""
    return getattr(output, "logits", output)


def next_token_loss(output: Any, target: Tensor) -> Tensor:
    """The mean cross-entropy of scores (batch, position, token) against targets (batch, position)."""
    return F.cross_entropy(scores_of(output).flatten(0, -2), target.flatten())
