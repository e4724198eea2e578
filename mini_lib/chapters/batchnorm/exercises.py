"""Checkers for the chapter on BatchNorm."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations

import torch
from torch import Tensor, nn

from mini_lib.chapters.common.checking import Applies, random_doubles, require_same_state
from mini_lib.course.exercise import checker, require, require_close


@checker
def check_combine(combine: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> str:
    """Compare the combined mean and variance with those of the whole batch."""
    hint = "Add the variance between the replicas' means to that within them, and weight both by the counts."
    for replicas in (2, 5, 1, 6):
        counts = torch.randint(1, 20, (replicas,)).tolist()
        parts = [random_doubles(count, 5) + 3 * torch.randn(5) for count in counts]
        answer = combine(
            torch.tensor(counts).double()[:, None],
            torch.stack([part.mean(0) for part in parts]),
            torch.stack([part.var(0, correction=0) for part in parts]),
        )
        require(answer is not None and len(answer) == 2, "Return a pair: (mean, variance).")
        mean, variance = (torch.as_tensor(value, dtype=torch.float64).squeeze() for value in answer)
        whole, case = torch.cat(parts), f"With the counts {counts}, the"
        require_close(mean, whole.mean(0), f"{case} mean", hint="Weight each replica by its count.")
        require_close(variance, whole.var(0, correction=0), f"{case} variance", hint=hint)
    return "A count, and two numbers for each channel, are all that a replica has to send."


@checker
def check_output_shape(output_shape: Callable[[nn.Module, Tensor], Sequence[int]]) -> str:
    """Check the shape for several stages, and that finding it has no effect on later training."""
    samples, length, width = torch.randint(6, 12, (3,)).tolist()
    cases = [
        (nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3), nn.BatchNorm1d(3).eval()), [5]),
        (nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(length)).eval(), [length, 5]),
        (nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(2), nn.Conv1d(2, 4, 3, stride=2)), [2, 5]),
    ]
    for stage, sample_shape in cases:
        x = torch.randn(samples, *sample_shape) + 2
        expected = tuple(stage(x).shape)  # also moves the statistics from those that a reset would give
        original, generator = copy.deepcopy(stage), torch.get_rng_state()
        shape = tuple(map(int, output_shape(stage, x)))
        require(shape == expected, f"It returns {shape}, and the output's shape is {expected}, for {stage}.")
        require_same_state(stage, original, "It has changed the stage's {}.")
        for layer, old in zip(stage.modules(), original.modules(), strict=True):
            require(layer.training == old.training, f"It has changed the mode of {layer}.")
        require(
            torch.equal(torch.get_rng_state(), generator),
            "It has drawn random numbers, so every later dropout mask is different.",
        )
        stage(x), original(x)
        require_same_state(stage, original, "After it, the next forward pass gives a different {}.")
    return "It finds the shape, and leaves the stage as it was."


def _add_sample(source: int, target: int, x: Tensor) -> Tensor:
    return x.index_add(0, torch.tensor([target]), x[source, None])


@checker
def check_mixes_samples(mixes_samples: Callable[[nn.Module, Tensor], bool]) -> str:
    """Try the answer on layers whose samples do affect each other, and on layers whose samples do not."""
    cases: dict[str, tuple[nn.Module, bool]] = {
        "BatchNorm in training mode": (nn.BatchNorm1d(4), True),
        "GroupNorm": (nn.GroupNorm(2, 4), False),
        "a softmax over dimension 0": (nn.Softmax(0), True),
        "BatchNorm in evaluation mode": (nn.BatchNorm1d(4).eval(), False),
        "dropout, which is only random": (nn.Dropout(), False),
        "attention with batch_first=True": (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), False),
        "attention with batch_first=False": (nn.TransformerEncoderLayer(6, 2, 8), True),
        "a BatchNorm inside a block": (nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.LayerNorm(6)), True),
    }
    for source, target in permutations(range(5), 2):
        cases[f"a layer that adds sample {source} to sample {target}"] = (
            Applies(partial(_add_sample, source, target)),
            True,
        )
    for name, (layer, mixes) in cases.items():
        answer = bool(mixes_samples(layer.double(), random_doubles(5, 4, 6)))
        require(answer == mixes, f"It returns {answer} for {name}.")
    return "It can tell whether splitting the batch would change the result."
