"""The flags of `mini-lib train`: their defaults, and the combinations that make no sense."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mini_lib.course.device import DEVICE_VARIABLE, pick_device
from mini_lib.course.experiment import make_optimizer
from mini_lib.course.options import parse_options
from mini_lib.course.settings import METHODS, OPTIMIZERS, Settings
from mini_lib.pipeline.backends.placement import BACKENDS, launched
from mini_lib.schedule import SCHEDULES
from mini_lib.schedule.named import ASYNCHRONOUS, read_name, stages_for

LAYERS = 8  # in the model of either task
LARGEST_NUMBER = 2**32 - 1
MODEL_CONTEXT = 64
FINE_TUNING_LR_FACTOR = 1 / 30  # a new model's learning rate would wipe out what a pretrained one knows
LORA_LR_FACTOR = 1 / 3  # an adapter starts from nothing, and needs larger steps
REMEDIES = ("none", *(name for name in METHODS if name not in ("synchronous", "stale")))
LEARNING_RATES = {"sgd": 0.03, "sutskever": 0.03, "adam": 0.003, "adamw": 0.003, "nadam": 0.003, "muon": 0.01}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _integer_from(1)
    add = parser.add_argument_group("what to train").add_argument
    add(
        "--text",
        nargs="?",
        const=True,
        metavar="FILE",
        help="train a language model on FILE, or without one on Python's help (default: Fashion-MNIST)",
    )
    add("--steps", type=count, help="updates in the whole run (default: 400; --model: 100)")
    add("--seed", type=_integer_from(0), default=0, help="of the weights and batches (default: 0)")

    add = parser.add_argument_group("a pretrained model").add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="fine-tune this Hugging Face causal language model on --text",
    )
    add("--rows", type=count, help="windows of text in a batch (default: 4)")
    add("--context", type=_integer_from(2), help="tokens in a window (default: 64)")
    add("--lora", type=count, metavar="RANK", help="train only a LoRA adapter on the linear layers")
    add("--prompt", help="show how the model continues this text, before and after")
    add("--export", type=_path, metavar="FOLDER", help="write the model or its adapter, and the tokenizer")

    add = parser.add_argument_group("pipeline").add_argument
    add("--stages", type=count, help="(default: 8; --model: 2; under torchrun, to suit it)")
    add(
        "--schedule",
        help=f"{', '.join(SCHEDULES)}, or as interleaved:4 (default: 1f1b; --resume: the saved run's)",
    )
    add("--microbatches", type=count, help="in each batch (default: 1; --model: 2)")
    add("--replicas", type=count, default=1, help="copies of the pipeline (default: 1)")
    add("--backend", choices=BACKENDS, help="(default: local; under torchrun, auto)")
    add(
        "--device",
        help="one device, or one for each stage with commas between (default: MINI_LIB_DEVICE, a GPU, or cpu)",
    )
    add("--recompute", action="store_true", help="keep each stage's input, and replay its forward")
    add("--autocast", choices=DTYPES, help="train in mixed precision")

    add = parser.add_argument_group("optimizer").add_argument
    add("--optimizer", choices=OPTIMIZERS, help="(default: sgd; --text: adam; --model: adamw)")
    add(
        "--remedy",
        choices=REMEDIES,
        help="for stale gradients, so it needs --schedule async or 2bw (default there: gap-aware)",
    )
    add(
        "--rate",
        type=float,
        help="the peak learning rate (default: 0.03 for SGD, 0.003 for Adam, 0.01 for Muon; less with --model)",
    )
    add("--momentum", type=float, default=0.9, help="or Adam's beta1 (default: 0.9)")
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="another argument of the optimizer, such as weight_decay=1e-4; may be repeated",
    )

    add = parser.add_argument_group("files").add_argument
    add("--trace", type=_path, metavar="FILE", help="write the actions in Chrome's trace format")
    add("--save", type=_path, metavar="FILE", help="save the run here as it goes")
    add("--save-every", type=count, metavar="N", help="updates between saves (default: 100)")
    add("--resume", action="store_true", help="continue from the --save file")


def fill_in_defaults(arguments: argparse.Namespace, saved_flags: dict[str, Any]) -> None:
    """Fill in the defaults that depend on other flags, or on the flags of the run that is being resumed.

    The first default that a flag gets is the one that it keeps.
    """

    def default(**values: Any) -> None:
        for flag, value in values.items():
            if getattr(arguments, flag) is None:
                setattr(arguments, flag, value)

    if arguments.remedy and not arguments.schedule and not saved_flags:
        raise ValueError(
            "--remedy is for stale gradients, and the default schedule, 1f1b, has none. "
            "Add --schedule async, or leave out --remedy."
        )
    default(schedule=saved_flags.get("schedule", "1f1b"))
    read_name(arguments.schedule, "--schedule")
    if arguments.schedule in ASYNCHRONOUS:
        default(remedy="gap-aware")
    if launched():
        workers = max(world_size() // arguments.replicas, 1)
        default(stages=stages_for(arguments.schedule, workers), backend="auto")
    lr_factor = 1.0
    if arguments.model is not None:
        default(steps=100, stages=2, microbatches=2, rows=4, optimizer="adamw")
        lr_factor = LORA_LR_FACTOR if arguments.lora else FINE_TUNING_LR_FACTOR
    default(steps=400, stages=LAYERS, microbatches=1, backend="local", remedy="none")
    default(optimizer="adam" if arguments.text else "sgd", save_every=arguments.save and 100)
    default(rate=round(LEARNING_RATES[arguments.optimizer] * lr_factor, 5))


def world_size() -> int:
    """The number of processes that a launcher such as torchrun has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def check_flags(arguments: argparse.Namespace) -> None:
    """Raise a `ValueError` for flags that contradict each other, or that would have no effect."""
    if arguments.text == "":
        raise ValueError("--text was given an empty name. Name a file, or leave the name out.")
    if arguments.model is not None and arguments.text is None:
        raise ValueError("--model needs a text to learn from. Add --text FILE.")
    for flag in ("rows", "context", "lora", "prompt", "export"):
        if arguments.model is None and getattr(arguments, flag) is not None:
            raise ValueError(f"--{flag} is for a pretrained model. Add --model NAME_OR_FOLDER.")
    if arguments.prompt == "":
        raise ValueError("--prompt is empty. Give a few words, or leave it out.")
    if (arguments.resume or arguments.save_every) and not arguments.save:
        raise ValueError("--resume and --save-every need a file. Add --save FILE.")
    if arguments.remedy != "none" and arguments.schedule not in ASYNCHRONOUS:
        raise ValueError(f"Nothing is stale under --schedule {arguments.schedule}. Leave out --remedy.")
    if arguments.stages > LAYERS and arguments.model is None:
        spare = " Give further processes to --replicas." if launched() else ""
        raise ValueError(
            f"--stages must be at most the model's {LAYERS} layers, not {arguments.stages}.{spare}"
        )
    if launched() and arguments.backend in ("local", "shm"):
        raise ValueError(
            f"Under torchrun, --backend {arguments.backend} would make every process train on its own. "
            "Leave it out, or use gloo or nccl."
        )


def check_batch(arguments: argparse.Namespace, samples: int) -> None:
    """Raise a `ValueError` if a batch of `samples` samples cannot give one to every micro-batch."""
    parts = arguments.microbatches * arguments.replicas
    if parts > samples:
        fix = "Use fewer, or more --rows" if arguments.model else "Use fewer"
        raise ValueError(
            f"--microbatches and --replicas cut a batch into {parts} parts, but it has {samples} samples. {fix}."
        )


def optimizer_options(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """Parse the --option flags, and check them by letting the optimizer take a trial step."""
    try:
        options = parse_options(arguments.option)
    except ValueError as error:
        raise ValueError(f"--option: {error}.") from None
    for name, flag in (("lr", "--rate"), ("momentum", "--momentum")):
        if name in options:
            raise ValueError(f"--option {name} has a flag of its own. Use {flag}.")
    weight = torch.zeros(2, 2, requires_grad=True)
    weight.grad = torch.ones(2, 2)
    try:
        make_optimizer(settings, [weight], **options).step()
    except Exception as error:  # torch refuses a bad option with almost any kind of error
        given = " ".join(
            [f"--rate {settings.rate:g}", *(f"--option {option}" for option in arguments.option)]
        )
        raise ValueError(f"--optimizer {settings.optimizer} does not work with {given}: {error}") from None
    return options


def chosen_devices(arguments: argparse.Namespace) -> str | list[str] | None:
    """The `devices` argument for `Pipeline`, from --device or else from the course's default device."""
    if arguments.device is not None:
        names = [name.strip() for name in arguments.device.split(",")]
        return names if len(names) > 1 else names[0]
    device = pick_device()
    if device.type != "cuda" or ":" in os.environ.get(DEVICE_VARIABLE, ""):
        return str(device)
    # Where no GPU is named, the pipeline gives each worker its own, under "nccl" or a launcher.
    return None if arguments.backend == "nccl" else "cuda"


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _integer_from(least: int) -> Callable[[str], int]:
    """An argparse type for an integer that is at least `least`."""

    def integer(text: str) -> int:
        if not least <= int(text) <= LARGEST_NUMBER:
            raise argparse.ArgumentTypeError(f"must be from {least} to {LARGEST_NUMBER}, not {text}")
        return int(text)

    return integer
