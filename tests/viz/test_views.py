"""What the three views of the reader's model have in common."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.viz.precision import dtype_view
from mini_lib.viz.recomputation import memory_view
from mini_lib.viz.staleness import gap_view
from tests.widgets import apply

BATCH = torch.ones(4, 3), torch.arange(4) % 2
every_view = pytest.mark.parametrize("view", [memory_view, dtype_view, gap_view])


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        self.seen = [self.first(x)]
        return self.second(self.seen[0])


@every_view
def test_a_compiled_model_that_has_kept_an_activation(view, monkeypatch):
    monkeypatch.setattr("mini_lib.viz.staleness.GAP_STEPS", 5)
    model = Keeping()
    model(BATCH[0])
    (kept,) = model.seen
    assert apply(view(torch.compile(model, backend="eager"), BATCH)).numbers()
    assert model.seen[0] is kept and model.first.weight.grad is None


@every_view
def test_a_loss_that_reads_the_readers_own_parameters_is_refused(view):
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="trains a copy"):
        view(
            model, BATCH, lambda output, target: F.cross_entropy(output, target) + model.weight.square().sum()
        )
    assert model.weight.grad is None


def test_an_op_that_one_autocast_refuses_leaves_the_other_column():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    figure = dtype_view(model, (BATCH[0], BATCH[0]), F.binary_cross_entropy).figure
    assert {row["device"] for row in figure.numbers()} == {"CPU"}
    assert "CUDA autocast" in figure.notes[0] and "unsafe to autocast" in figure.notes[0]
