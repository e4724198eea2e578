"""The files of `mini-lib train`: none is overwritten, and only the same run may resume from one."""

import argparse
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from mini_lib.cli.train_flags import world_size
from mini_lib.course.own_model import Job
from mini_lib.course.text import read_text
from mini_lib.pipeline.backends.connect import join_launched
from mini_lib.pipeline.backends.placement import launched
from mini_lib.pipeline.checkpoint.content import read_file
from mini_lib.schedule.named import ASYNCHRONOUS

RUN_VERSION = 1  # of what this command keeps in a saved file, beside the pipeline's own state
# Where and how a run is carried out may change when it resumes. These flags may not.
DEFINING_FLAGS = (
    "steps",
    "seed",
    "schedule",
    "autocast",
    "optimizer",
    "remedy",
    "rate",
    "momentum",
    "rows",
    "context",
    "lora",
)
CUTTING_FLAGS = ("stages", "microbatches", "replicas")  # nor may these, except with --model
# A saved run may have been started on its text in one of these, which chardet need not choose again.
EARLIER_ENCODINGS = ("utf-8", "cp1252", "utf-16-le", "utf-16-be")

Flags = dict[str, Any]


def saved_run(arguments: argparse.Namespace) -> tuple[Flags, int]:
    """The flags and the number of updates of the run that --resume continues. A new run has none of either.

    Under torchrun only rank 0 needs the file, and it tells the others.
    """
    if not (arguments.resume and arguments.save):
        return {}, 0
    message: list[Any] = [is_first_rank() and _read_run(arguments.save)]
    if launched():
        join_launched(arguments.backend, world_size())
        dist.broadcast_object_list(message)
    return message[0]


def is_first_rank() -> bool:
    return not launched() or os.environ.get("RANK", "0") == "0"


def _read_run(path: Path) -> tuple[Flags, int]:
    if not path.exists():
        raise ValueError(f"There is no {path} to resume. Leave out --resume to start a new run.")
    match read_file(path, in_outline=True):
        case {"extra": {"version": version, "flags": flags}, "updates": updates}:
            if version != RUN_VERSION:
                raise ValueError(f"{path} holds a run of version {version}. Upgrade mini_lib to resume it.")
            return flags, updates
    raise ValueError(f"{path} was not saved by mini-lib train. Load it with Pipeline.load.")


def text_of(path: str, saved_flags: Flags) -> str:
    """Read the --text file. A resumed run uses the encoding that it started with, whichever is detected now."""
    for encoding in EARLIER_ENCODINGS if saved_flags else ():
        with suppress(ValueError):
            text = read_text(path, encoding=encoding)
            if _digest(text) == saved_flags.get("text"):
                return text
    return read_text(path)


def _digest(text: str) -> str:
    return f"a text whose SHA-256 starts {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _describe(model: nn.Module) -> str:
    return f"a {type(model).__name__} of {sum(map(torch.numel, model.parameters())):,} parameters"


def run_record(
    arguments: argparse.Namespace,
    options: dict[str, Any],
    text: str | None,
    job: Job | None,
) -> dict[str, Any]:
    """What a saved file keeps of this run's flags, so that --resume can tell whether it is the same run."""
    names = DEFINING_FLAGS if job else DEFINING_FLAGS + CUTTING_FLAGS
    flags = {
        # A model's folder may move, and `load` checks any weights that the saved file lacks.
        "model": job and _describe(job.model),
        "text": text and _digest(text),
        "tokens": job and hashlib.sha256(job.tokens.numpy().data).hexdigest(),
        **{name: getattr(arguments, name) for name in names},
        "option": " ".join(f"{name}={options[name]!r}" for name in sorted(options)) or None,
        # Each save flushes the pipeline, which changes the delays of an asynchronous run.
        "save-every": arguments.save_every if arguments.schedule in ASYNCHRONOUS else None,
    }
    return {"version": RUN_VERSION, "flags": flags}


def check_same_run(path: Path, saved_flags: Flags, flags: Flags) -> None:
    """Raise a `ValueError` that names each of the flags that differ from those of the run saved in `path`."""
    changes = [
        f"--{name} was {_shown(saved_flags.get(name))} and is now {_shown(value)}"
        for name, value in flags.items()
        if saved_flags.get(name) != value and name != "tokens"
    ]
    if not changes and saved_flags.get("tokens") not in (None, flags["tokens"]):  # older files have none
        changes = ["the tokenizer of --model now makes other tokens of the text"]
    if changes:
        raise ValueError(
            f"{path} is from another run: {'; '.join(changes)}. Give the flags that it was started with, "
            "or start a new run in another file."
        )


def _shown(value: Any) -> Any:
    return "not set" if value is None else value


def check_files(arguments: argparse.Namespace, saved_updates: int) -> None:
    """Raise a `ValueError` if the run could not write one of its files, or would overwrite another's."""
    save, trace, export = arguments.save, arguments.trace, arguments.export
    paths = [path.resolve() for path in (save, trace, export) if path]
    if len(set(paths)) < len(paths):
        raise ValueError(
            "Two of --save, --trace and --export have the same path, so they name the same file. Give each its own."
        )
    for path in filter(None, (save, trace)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written. Name a file in a folder that exists.")
    if save and os.path.lexists(save) and not arguments.resume:
        raise ValueError(f"{save} exists. Add --resume to continue from it, or --save to another file.")
    if trace and os.path.lexists(trace) and saved_updates < arguments.steps:
        raise ValueError(f"{trace} exists. Delete it, or give --trace another file.")
    if export:  # it is written only at the end, when a failure would cost the most
        nearest = export if export.exists() else export.parent
        if os.path.lexists(export) and not (
            export.is_dir() and set(export.resolve().iterdir()) <= set(paths)
        ):
            raise ValueError(f"{export} exists, and is no empty folder. Delete it, or give --export another.")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(
                f"--export {export} cannot be written. Name one in a folder that exists, and is yours."
            )


def how_to_resume(save: Path | None) -> str:
    if not save:
        return "Nothing was saved. With --save FILE, a run can be resumed."
    if not save.exists():
        return "Nothing was saved yet. Run the same command to start again."
    return f"To continue from the last save in {save}, run the same command with --resume."
