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
from mini_lib.course.tasks import Task
from mini_lib.pipeline.backends.placement import BACKENDS, launched
from mini_lib.schedule import SCHEDULES
from mini_lib.schedule.named import stages_for

LAYERS = 8  # in the model of either task
LARGEST_NUMBER = 2**32 - 1
SAVE_EVERY = 100
REMEDIES = ("none", *(name for name in METHODS if name not in ("synchronous", "stale")))
RATES = {"sgd": 0.03, "sutskever": 0.03, "adam": 0.003, "adamw": 0.003, "nadam": 0.003, "muon": 0.01}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to train").add_argument
    add(
        "--text",
        nargs="?",
        const=True,
        metavar="FILE",
        help="train the character transformer on FILE, or without one on Python's help (default: Fashion-MNIST)",
    )
    add("--steps", type=_whole(1), default=400, metavar="N", help="updates in the whole run (default: 400)")
    add("--seed", type=_whole(0), default=0, metavar="N", help="of the weights and batches (default: 0)")

    add = parser.add_argument_group("pipeline").add_argument
    add("--stages", type=_whole(1), metavar="N", help="1 to 8 (default: 8; under torchrun, to suit it)")
    add("--schedule", choices=SCHEDULES, default="async", help="(default: async)")
    add("--microbatches", type=_whole(1), default=1, metavar="N", help="in each batch (default: 1)")
    add("--replicas", type=_whole(1), default=1, metavar="N", help="copies of the pipeline (default: 1)")
    add("--backend", choices=BACKENDS, help="(default: local; under torchrun, auto)")
    add(
        "--device",
        help="one device, or one for each stage with commas between (default: MINI_LIB_DEVICE, a GPU, or cpu)",
    )
    add("--recompute", action="store_true", help="keep each stage's input, and replay its forward")
    add("--autocast", choices=DTYPES, help="train in mixed precision")

    add = parser.add_argument_group("optimizer").add_argument
    add("--optimizer", choices=OPTIMIZERS, help="(default: sgd; with --text, adam)")
    add("--remedy", choices=REMEDIES, help="for stale gradients, so under async alone (default: gap-aware)")
    add(
        "--rate",
        type=float,
        help="the peak learning rate (default: 0.03 for SGD, 0.003 for Adam, 0.01 for Muon)",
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
    add("--save-every", type=_whole(1), metavar="N", help=f"updates between saves (default: {SAVE_EVERY})")
    add("--resume", action="store_true", help="go on from the --save file")


def fill_in_defaults(arguments: argparse.Namespace) -> None:
    """The defaults that depend on other flags."""
    optimizer = arguments.optimizer or ("sgd" if arguments.text is None else "adam")
    stages = LAYERS
    if launched():
        workers = max(int(os.environ.get("WORLD_SIZE", 1)) // arguments.replicas, 1)
        stages = stages_for(arguments.schedule, workers)
    defaults = {
        "optimizer": optimizer,
        "rate": RATES[optimizer],
        "remedy": "gap-aware" if arguments.schedule == "async" else "none",
        "stages": stages,
        "backend": "auto" if launched() else "local",
        "save_every": SAVE_EVERY if arguments.save else None,
    }
    for name, default in defaults.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)


def check_flags(arguments: argparse.Namespace) -> None:
    if arguments.text == "":
        raise ValueError("--text was given an empty name. Name a file, or leave the name out.")
    if (arguments.resume or arguments.save_every) and not arguments.save:
        raise ValueError(
            f"{'--resume' if arguments.resume else '--save-every'} needs a file. Add --save FILE."
        )
    if arguments.remedy != "none" and arguments.schedule != "async":
        raise ValueError(f"Nothing is stale under --schedule {arguments.schedule}. Leave out --remedy.")
    if arguments.stages > LAYERS:
        spare = " Give further processes to --replicas." if launched() else ""
        raise ValueError(
            f"--stages must be at most the model's {LAYERS} layers, not {arguments.stages}.{spare}"
        )
    if launched() and arguments.backend in ("local", "shm"):
        raise ValueError(
            f"Under torchrun, --backend {arguments.backend} would make every process train on its own. "
            "Leave it out, or use gloo or nccl."
        )


def check_batch(arguments: argparse.Namespace, task: Task) -> None:
    rows = len(task.batches(1, 0)[0].targets)
    if (parts := arguments.microbatches * arguments.replicas) > rows:
        raise ValueError(
            f"--microbatches and --replicas cut a batch into {parts} parts, but it has {rows} rows. Use fewer."
        )


def optimizer_options(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """The --option flags, once the optimizer has taken a trial step with them."""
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


def _whole(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= LARGEST_NUMBER:
            raise argparse.ArgumentTypeError(f"must be from {least} to {LARGEST_NUMBER}, not {text}")
        return int(text)

    return whole_number
