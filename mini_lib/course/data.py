"""Fashion-MNIST as tensors, and batches that can be replayed from any step."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mini_lib.checks import check_count
from mini_lib.course.arguments import require_integers
from mini_lib.course.files import shipped_folder

FORMAT_VERSION = 1
IMAGE_SIDE, TRAINING_SAMPLES = 28, 10_000
IGNORED_TARGET = -100
CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot")


class Examples(NamedTuple):
    """Inputs and their targets, with the samples along dimension 0: a whole data set, or one batch of it."""

    inputs: Tensor
    targets: Tensor


@dataclasses.dataclass(frozen=True)
class Batches:
    """Batches that are made on demand. Like a list, it has a length and can be read many times."""

    batch_at: Callable[[int], Examples]
    steps: range

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Examples]:
        return map(self.batch_at, self.steps)

    @overload
    def __getitem__(self, position: int) -> Examples: ...
    @overload
    def __getitem__(self, position: slice) -> "Batches": ...
    def __getitem__(self, position: int | slice) -> "Examples | Batches":
        if isinstance(position, slice):
            return Batches(self.batch_at, self.steps[position])
        return self.batch_at(self.steps[position])


def fashion_mnist(
    size: int = 14,
    *,
    flat: bool = True,
    holdout: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> tuple[Examples, Examples]:
    """The training set and the test set, average-pooled to `size` x `size` and standardised by the training set.

    An image is a vector if `flat`, and otherwise has the shape (1, size, size). With `holdout`, that many
    samples come off the end of the training set and are returned in place of the test set, so that tuning
    never sees it.

    >>> train, test = fashion_mnist()
    >>> train.inputs.shape, test.inputs.shape
    (torch.Size([10000, 196]), torch.Size([2000, 196]))
    >>> train, tuning = fashion_mnist(28, flat=False, holdout=1000)
    >>> train.inputs.shape, tuning.inputs.shape
    (torch.Size([9000, 1, 28, 28]), torch.Size([1000, 1, 28, 28]))
    """
    check_count("size", size, most=IMAGE_SIDE)
    check_count("holdout", holdout, least=0, most=TRAINING_SAMPLES - 1)
    images, labels = _read_pooled(shipped_folder("data") / "fashion_mnist.npz", size)
    images = images.flatten(1) if flat else images
    train = slice(TRAINING_SAMPLES - holdout)
    test = slice(train.stop, TRAINING_SAMPLES if holdout else None)
    images = (images - images[train].mean()) / images[train].std()

    def copy_of(part: slice) -> Examples:
        return Examples(
            images[part].to(device, dtype, copy=True), labels[part].to(device, torch.int64, copy=True)
        )

    return copy_of(train), copy_of(test)


@functools.lru_cache(maxsize=4)  # a widget asks for the same data at every run
def _read_pooled(archive: Path, size: int) -> Examples:
    """The archive's training samples followed by its test samples, with the images pooled to `size` x `size`."""
    checksum = archive.with_suffix(".sha256").read_text(encoding="ascii")
    if not checksum.startswith(hashlib.sha256(archive.read_bytes()).hexdigest()):
        raise ValueError(f"{archive} does not match its checksum. Restore it, or install mini_lib again.")
    with np.load(archive) as stored:
        version = stored["format_version"]
        if version != FORMAT_VERSION:
            raise ValueError(f"{archive} has format {version}, not {FORMAT_VERSION}. Install mini_lib again.")
        images, labels = (
            torch.from_numpy(np.concatenate([stored[f"train_{name}"], stored[f"test_{name}"]]))
            for name in ("images", "labels")
        )
    return Examples(F.adaptive_avg_pool2d(images.unsqueeze(1).float(), size), labels)


def batches(inputs: Tensor, targets: Tensor, batch_size: int, steps: int, seed: int = 0) -> Batches:
    """A batch for each step of a run that shuffles the samples anew for each epoch.

    A batch depends on the seed and on its number alone, never on torch's global generator. Every batch is
    full: the few samples left over at the end of an epoch are skipped in that epoch.

    >>> samples = torch.arange(10)
    >>> whole = batches(samples, samples, 4, steps=5)
    >>> resumed = whole[3:]
    >>> len(resumed), torch.equal(resumed[0].inputs, whole[3].inputs)
    (2, True)
    """
    require_integers(1, batch_size=batch_size)
    require_integers(0, steps=steps, seed=seed)
    samples = len(inputs)
    if len(targets) != samples:
        raise ValueError(f"inputs has {samples} samples and targets has {len(targets)}. Give one for each.")
    if batch_size > samples:
        raise ValueError(f"batch_size must be at most the {samples} samples of the data, not {batch_size}.")

    @functools.lru_cache(maxsize=1)
    def shuffled(epoch: int) -> Tensor:
        return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(samples)).to(inputs.device)

    def batch_at(step: int) -> Examples:
        epoch, position = divmod(step, samples // batch_size)
        chosen = shuffled(epoch)[position * batch_size : (position + 1) * batch_size]
        return Examples(inputs.index_select(0, chosen), targets.index_select(0, chosen.to(targets.device)))

    return Batches(batch_at, range(steps))


def accuracy(output: Tensor, target: Tensor) -> float:
    """The fraction of targets whose class scores highest along the last dimension. Targets of -100 are ignored.

    >>> accuracy(torch.tensor([[2.0, 1.0], [0.0, 3.0]]), torch.tensor([0, 0]))
    0.5
    """
    if output.shape[:-1] != target.shape:
        raise ValueError(
            f"output must have target's shape {tuple(target.shape)} followed by one score for each class, "
            f"not {tuple(output.shape)}."
        )
    correct = output.argmax(-1) == target
    return correct[target != IGNORED_TARGET].float().mean().item()
