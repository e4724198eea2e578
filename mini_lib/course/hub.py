"""Find a causal language model, in a folder or on Hugging Face, and load it with its tokenizer (chapter 14)."""

import contextlib
import difflib
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mini_lib.pipeline.checkpoint.pretrained import find_sources, meta_parameters
from mini_lib.pipeline.checkpoint.tensor_files import HUB_FILES, HUB_NAME

PATIENCE = 5.0  # seconds to wait for a first answer from the model hub
# Each release of the hub's client has its own HTTP library, and keeps its errors in another module.
REFUSALS = {
    "GatedRepoError": "asks you to accept its terms on Hugging Face. Do that, and log in with `hf auth login`",
    "RepositoryNotFoundError": "is neither a folder nor a public model on Hugging Face. Check its spelling",
    "RemoteEntryNotFoundError": "has no config.json on Hugging Face. Name a model that transformers loads",
}
WHOLE_FOLDER = "It needs all that save_pretrained writes for a model and its tokenizer."
ONLY_SAFETENSORS = (
    "Workers read only safetensors. "
    'Backend "local" reads whatever transformers does, and exports it in that form.'
)


class Unavailable(ValueError):
    """The pretrained model cannot be had here, though its name may be right. The message says why."""


class Pretrained(NamedTuple):
    model: Any  # in float32, and in training mode
    tokenizer: Any
    weights: Path | None = None  # for `Pipeline`, if the model's parameters are on the meta device


def folder_named(name: str) -> Path | None:
    """The model folder called `name`, or None if `name` may be a model on Hugging Face. Raises if it is neither."""
    if not name.strip():
        raise ValueError("The model's name is empty. Give its name on Hugging Face, or its folder.")
    path = Path(name.strip('"')).expanduser()  # Windows copies a path with quotes round it
    if (path / "config.json").is_file():
        return path
    if HUB_NAME.fullmatch(name) and not path.exists():  # transformers would take that path for the model
        return None
    raise ValueError(_no_folder(path))


def load(name: str, meta: bool = False) -> Pretrained:
    """Load a model and its tokenizer from a folder, the local cache or the hub. With `meta`, no weights are read."""
    folder = folder_named(name)
    try:
        import transformers
    except ImportError:
        raise Unavailable('transformers is not installed: pip install "transformers>=5".') from None

    with _quietly(transformers.logging):
        if folder:
            return _load(str(folder), meta, offline=True)
        with contextlib.suppress(Unavailable):
            return _load(name, meta, offline=True)
        error_name = ask_hub(name)
        if error_name is None:
            return _load(name, meta, offline=False)
    path = Path(name)
    if _similar_folder(path) or ("/" in name and path.parent.is_dir()):  # a folder was meant
        raise ValueError(_no_folder(path))
    if error_name in REFUSALS:
        raise ValueError(f"{name} {REFUSALS[error_name]}.")
    raise Unavailable(
        f"{name} is no folder here, is not in the cache, and could not be reached on Hugging Face. "
        "Check the name and the network."
    )


def _load(name: str, meta: bool, offline: bool) -> Pretrained:
    import transformers
    from huggingface_hub import snapshot_download

    auto, weights, missing = transformers.AutoModelForCausalLM, None, []
    options = {"local_files_only": offline, "trust_remote_code": False}
    with _explained(name):
        config = transformers.AutoConfig.from_pretrained(name, **options)
    # transformers would give BERT a head for this, which could see the very token that it is to predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        sees_ahead and not getattr(config, "is_decoder", False)
    ):
        raise ValueError(
            f"{name} is a {config.model_type} model, and no causal language model. Name one such as GPT-2 or Llama."
        )
    with _explained(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # If the tokenizer's files are missing, transformers builds one that gives no tokens.
        if not tokenizer("a text", add_special_tokens=False)["input_ids"]:
            raise ValueError("Its tokenizer is missing")
    with _explained(name, ONLY_SAFETENSORS if meta else WHOLE_FOLDER):
        if meta:
            with meta_parameters():
                model = auto.from_config(config, dtype=torch.float32)
            weights = Path(name)
            if not weights.is_dir():
                weights = Path(snapshot_download(name, allow_patterns=HUB_FILES, local_files_only=offline))
            find_sources(model, weights)
        else:
            model, found = auto.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
            missing = sorted(found["missing_keys"])
    if missing:
        raise ValueError(
            f"{name} has no weights for {missing[0]}, which would be random. Name a whole causal language model."
        )
    return Pretrained(model.train(), tokenizer, weights)


@contextlib.contextmanager
def _explained(name: str, fix: str = WHOLE_FOLDER) -> Iterator[None]:
    """Turn any error in the block into a one-line message that names the model and says how to fix it."""
    try:
        yield
    except Exception as error:  # a damaged file raises almost any kind
        cause = re.split(r"\n|\.(?: |$)", str(error).strip())[0]
        kind = ValueError if Path(name).is_dir() else Unavailable
        raise kind(f"{name} could not be loaded: {cause}. {fix}") from error


def _no_folder(path: Path) -> str:
    """The message for a path that is not a model's folder."""
    if path.exists():
        found = "has no config.json" if path.is_dir() else "is a file"
        return f"{path} {found}. Name the folder that save_pretrained wrote."
    similar = _similar_folder(path)
    fix = f"Did you mean {similar}?" if similar else "Check its spelling."
    return f"There is no folder {path}. {fix}"


def _similar_folder(path: Path) -> Path | None:
    """A model folder beside `path` whose name is close to it, if there is one."""
    models = [file.parent.name for file in path.parent.glob("*/config.json")]
    return next((path.with_name(name) for name in difflib.get_close_matches(path.name, models)), None)


def ask_hub(name: str) -> str | None:
    """Ask the hub whether it has this model. Returns None if so, and otherwise the name of the error.

    It waits only briefly. With no network, a download would retry for minutes.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answers: list[str | None] = ["no answer"]

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=PATIENCE)
            answers.append(None)
        except Exception as error:
            answers.append(type(error).__name__)

    asking = threading.Thread(target=ask, daemon=True)  # no time-out covers looking up the host's name
    asking.start()
    asking.join(PATIENCE)
    return answers[-1]


@contextlib.contextmanager
def _quietly(logs: Any) -> Iterator[None]:
    """Hide the progress bars and the advice that loading prints."""
    level, bars = logging.root.manager.disable, logs.is_progress_bar_enabled()
    try:
        with warnings.catch_warnings(action="ignore"):
            logging.disable(logging.WARNING)
            logs.disable_progress_bar()
            yield
    finally:
        logging.disable(level)
        if bars:
            logs.enable_progress_bar()
