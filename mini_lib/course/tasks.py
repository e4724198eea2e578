"""What an experiment trains: a model, its batches, its loss, and the samples that score it."""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate, random_split

from mini_lib.course.data import Batches, Examples, accuracy, batches, fashion_mnist
from mini_lib.course.device import Device, pick_device
from mini_lib.course.models import char_transformer, residual_mlp, seeded
from mini_lib.course.readers_model import layers_by_module
from mini_lib.course.text import Vocabulary, next_token_loss, python_help_text, token_batches
from mini_lib.tree import map_tensors, tensors_in

HELD_OUT = 2000  # training samples on which tuning is scored
SCORED_AT_ONCE = 512  # samples, so that the activations of a large test set need not fit in memory


@dataclasses.dataclass(frozen=True)
class Task:
    """A model to train, its batches, its loss, and the samples on which it is scored."""

    model: Callable[[int], nn.Sequential]  # seed -> a new model
    batches: Callable[[int, int], Batches]  # steps, seed -> one batch for each step
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    scored: Examples
    has_accuracy: bool = True
    counted: Any = ...  # selects the scored targets that count towards the accuracy
    # Makes the task again for a comparison. With `tuning=True`, it is scored on held-out training samples.
    remake: Any = None
    # All that the task was made from. A built-in task has a name in place of code.
    definition: tuple[Any, ...] = ()

    @property
    def device(self) -> torch.device:
        return tensors_in(self.scored)[0].device

    @property
    def built_in(self) -> bool:
        return not any(map(callable, self.definition))

    @property
    def layers(self) -> int:
        return len(self.model(0))

    @property
    def batch_size(self) -> int:
        return len(self.batches(1, 0)[0].targets)

    def scored_inputs(self) -> Iterator[Any]:
        """The inputs of the scored samples, in pieces. They are copies, since a model may work in place."""
        for start in range(0, len(self.scored.targets), SCORED_AT_ONCE):
            piece = slice(start, start + SCORED_AT_ONCE)
            yield map_tensors(lambda tensor: tensor[piece].clone(), self.scored.inputs)  # noqa: B023

    def score(self, outputs: Iterable[Tensor]) -> tuple[float, float]:
        """The accuracy, or NaN if there is none, and the loss of a model's outputs for `scored_inputs`."""
        output, targets = torch.cat(list(outputs)).to(self.device), self.scored.targets
        correct = accuracy(output[self.counted], targets[self.counted]) if self.has_accuracy else math.nan
        return correct, float(self.loss_fn(output, targets))


def fashion_task(
    *, tuning: bool = False, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> Task:
    """The 8-layer residual net on Fashion-MNIST, in batches of 64.

    It is scored on the test set or, with `tuning`, on 2,000 training samples that it then does not train on.
    """
    train, scored = fashion_mnist(holdout=HELD_OUT if tuning else 0, dtype=dtype, device=device)
    return Task(
        model=lambda seed: residual_mlp(seed=seed).to(device, dtype),
        batches=lambda steps, seed: batches(*train, 64, steps, seed),
        loss_fn=F.cross_entropy,
        scored=scored,
        remake=functools.partial(fashion_task, dtype=dtype, device=device),
        definition=("Fashion-MNIST", tuning, dtype, device),
    )


def text_task(
    text: str | None = None, *, tuning: bool = False, device: torch.device | str = "cpu", width: int = 32
) -> Task:
    """An 8-layer character transformer on `text`, in batches of 16 windows of 32 characters.

    The text is Python's own help unless another is given. The model is scored on its last tenth or, with
    `tuning`, on the last tenth of the rest.
    """
    characters, context = python_help_text() if text is None else text, 32
    vocabulary = Vocabulary(characters)
    train, scored = split_tokens(vocabulary.encode(characters).to(device), tuning)

    def model(seed: int) -> nn.Sequential:
        made = char_transformer(len(vocabulary), blocks=6, width=width, heads=2, context=context, seed=seed)
        return made.to(device)

    return Task(
        model=model,
        batches=lambda steps, seed: token_batches(train, 16, context, steps, seed),
        loss_fn=next_token_loss,
        scored=token_batches(scored, 512, context, steps=1)[0],
        remake=functools.partial(text_task, text, device=device, width=width),
        definition=("character transformer", text, tuning, width, device),
    )


@torch.enable_grad()
def make_task(
    make_model: Callable[..., nn.Module],
    train_set: Any,
    test_set: Any,
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    batch_size: int = 64,
    *,
    device: Device = None,
) -> Task:
    """Make a task from your own model and two torch `Dataset`s of (input, target) pairs.

    `make_model()` returns a new model, and is called once for each run with torch's generator seeded. If it has
    a parameter named `seed`, it gets the seed too. The task has an accuracy if the targets are integers and the
    model's last dimension has a logit for each class.

    >>> points = torch.utils.data.TensorDataset(torch.randn(100, 2), torch.randint(3, (100,)))
    >>> task = make_task(lambda: nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 3)), points, points)
    >>> task.layers, task.batch_size, task.has_accuracy
    (2, 64, True)
    """
    _check_arguments(make_model, train_set=train_set, test_set=test_set)
    chosen_device = pick_device(device)

    def train_batches(steps: int, seed: int) -> Batches:
        everything = torch.arange(len(train_set))
        indices = batches(everything, everything, batch_size, steps, seed)
        return Batches(
            lambda step: _collate(
                train_set, indices[step].inputs.tolist(), seed * steps + step, chosen_device
            ),
            range(steps),
        )

    def model(seed: int) -> nn.Sequential:
        with seeded(seed):
            made = (
                make_model(seed=seed) if "seed" in inspect.signature(make_model).parameters else make_model()
            )
            if not isinstance(made, nn.Module):
                raise TypeError(f"make_model must return a torch.nn.Module, and not a {type(made).__name__}.")
            made = copy.deepcopy(made).to(chosen_device)  # it may have parts that all its results share
            return made if type(made) is nn.Sequential else layers_by_module(made, example.inputs)

    def remake(tuning: bool) -> Task:
        tested, trained = _hold_out(train_set) if tuning else (test_set, train_set)
        return make_task(
            make_model, trained, tested, loss_fn, min(batch_size, len(trained)), device=chosen_device
        )

    example, scored = train_batches(1, 0)[0], _collate(test_set, range(len(test_set)), 0, chosen_device)
    output = model(0)(example.inputs)
    if not isinstance(output, Tensor) or not isinstance(scored.targets, Tensor):
        raise TypeError(
            "The model's output and the target must each be one tensor. Wrap the model to return its logits."
        )
    # The loss has no gradient at a target that it ignores, such as padding. The accuracy ignores those too.
    logits = output.new_zeros(len(test_set), *output.shape[1:], requires_grad=True)
    (gradient,) = torch.autograd.grad(loss_fn(logits, scored.targets), logits)
    has_classes = logits.shape[:-1] == scored.targets.shape and logits.shape[-1] > 1
    return Task(
        model=model,
        batches=train_batches,
        loss_fn=loss_fn,
        scored=scored,
        has_accuracy=has_classes and not scored.targets.is_floating_point(),
        counted=gradient.any(-1),
        remake=remake,
        definition=(make_model, train_set, test_set, loss_fn, batch_size, chosen_device),
    )


def _check_arguments(make_model: Any, **datasets: Any) -> None:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise TypeError(
            "make_model must be a function or a class that makes a new model, as each run needs its own."
        )
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or len(dataset) == 0:
            raise ValueError(
                f"{name} must be a Dataset with a length and one sample or more, and not a DataLoader."
            )
        if not isinstance(dataset[0], tuple | list) or len(dataset[0]) != 2:
            raise ValueError(f"Each sample of {name} must be a pair (input, target).")


def _collate(dataset: Any, indices: Sequence[int], seed: int, device: torch.device) -> Examples:
    """Make a batch of these samples. The seed is for a dataset that augments them at random."""
    inputs: Any
    with seeded(seed):
        inputs, targets = default_collate([dataset[index] for index in indices])
    inputs = tuple(inputs) if isinstance(inputs, list) else inputs  # default_collate makes a tuple a list
    return map_tensors(lambda tensor: tensor.to(device), Examples(inputs, targets))


def _hold_out(dataset: Any) -> list[Any]:
    """Some samples for tuning, and the rest. They are drawn at random, since a dataset may be sorted by class."""
    count = min(HELD_OUT, len(dataset) // 5)
    with seeded(0):
        return random_split(dataset, [count, len(dataset) - count])


def split_tokens(tokens: Tensor, tuning: bool) -> tuple[Tensor, Tensor]:
    """Split off the last tenth of the tokens for scoring or, for tuning, the last tenth of the rest."""
    cut = len(tokens) * 9 // 10
    return split_tokens(tokens[:cut], tuning=False) if tuning else (tokens[:cut], tokens[cut:])
