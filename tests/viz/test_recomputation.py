import copy
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib.memory import KINDS, MemoryLog, MemoryMeter, reference_peak
from mini_lib.viz.recomputation import MIB, memory_view, plot_memory
from mini_lib.viz.style import to_png
from tests.course.readers_models import conv_net, hugging_face, nanogpt
from tests.widgets import apply


def test_the_kinds_are_stacked_and_a_title_stays_text():
    log = MemoryLog([5.0, 5.1, 5.2], {kind: [MIB, 3 * MIB, 0] for kind in KINDS})
    figure = plot_memory({r"$\nonsense{$": log})
    layers = [collection.get_paths()[0] for collection in figure.axes[0].collections]
    assert [layer.vertices[:, 1].max() for layer in layers] == [3, 6, 9, 12, 15]
    covered = [any(layer.contains_point((ms, 10)) for layer in layers) for ms in (90, 110, 190)]
    assert covered == [False, True, True]
    assert figure.axes[0].get_title().endswith("peak 15.0 MiB")
    assert to_png(figure).startswith(b"\x89PNG")


@pytest.mark.parametrize(("width", "unit", "size"), [(2, "bytes", 1), (32, "KiB", 2**10), (512, "MiB", MIB)])
def test_a_small_model_is_shown_in_a_small_unit(width, unit, size):
    x = torch.ones(2, width)
    figure = apply(memory_view(nn.Linear(width, width), (x, x), F.mse_loss, device="cpu"))
    plain = figure.table[0]
    assert plain[f"peak ({unit})"] == "Plain" and plain["activations"] * size == peaks(figure)[0] > 0
    assert figure.axes[0].get_ylabel() == f"memory ({unit})"
    assert figure.axes[0].get_title().endswith(f"peak {plain['all kinds']:.1f} {unit}")
    assert 1 <= plain["all kinds"] < figure.axes[0].get_ylim()[1] < 1100


def peaks(figure, column="activations (bytes)"):
    rows = figure.numbers()
    return [max(row[column] for row in rows if row["panel"] == panel) for panel in ("Plain", "Recomputed")]


@pytest.fixture
def fake_allocator(monkeypatch):
    """It serves a workspace of 1 MiB and all tensors made from now on, out of pieces of 2 MiB that it keeps."""
    everything, reserved = MemoryMeter(dict), [0]

    def statistics(device):
        allocated = MIB + sum(block.size for block in everything._blocks.values())
        reserved.append(max(reserved[-1], 2 * MIB * math.ceil(allocated / (2 * MIB))))
        sizes = {"allocated_bytes": allocated, "reserved_bytes": reserved[-1]}
        return {name: {"all": {"current": size}} for name, size in sizes.items()}

    monkeypatch.setattr(torch.cpu, "memory_stats_as_nested_dict", statistics, raising=False)
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: reserved.append(0), raising=False)
    with everything:
        yield


def test_an_allocators_bytes_are_drawn_over_the_meters_and_each_step_starts_with_an_empty_cache(
    fake_allocator,
):
    figure = apply(memory_view(*nanogpt(6), device="cpu"))
    for axes, row in zip(figure.axes, figure.table, strict=True):
        allocated, reserved = (line.get_ydata() for line in axes.lines)
        assert row["all kinds"] < row["allocated"] == pytest.approx(allocated.max())
        assert allocated[-1] < allocated.max() <= reserved[-1] == reserved.max() < axes.get_ylim()[1]
    plain, recomputed = peaks(figure, "reserved (bytes)")
    assert recomputed < plain
    assert [text.get_text() for text in figure.legends[0].get_texts()][-2:] == ["allocated", "reserved"]
    assert "allocator" not in "".join(figure.notes)


def test_without_an_allocator_the_view_says_so_and_its_peak_is_torchs():
    model, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(4))),
        torch.ones(2048, 32),
    )
    figure = apply(memory_view(model, (x, x), F.mse_loss, device="cpu"))
    assert "no caching allocator" in figure.notes[-1] and not figure.axes[0].lines
    expected = reference_peak(lambda: F.mse_loss(model(x), x).backward())
    assert peaks(figure)[0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("make", "block"), [(nanogpt, "Block"), (hugging_face, "LlamaDecoderLayer"), (conv_net, "Sequential")]
)
def test_a_readers_model_has_its_blocks_recomputed_and_is_left_as_it_was(make, block):
    model, batch, loss_fn = make()
    before, training, random = copy.deepcopy(model.state_dict()), model.training, torch.get_rng_state()
    widget = memory_view(model, batch, loss_fn)
    plain, recomputed = peaks(apply(widget))
    assert widget.settings["classes"] == (block,) and recomputed < 0.7 * plain
    assert peaks(apply(widget, classes=())) == [plain, plain]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training == training and all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random)


def test_modules_are_chosen_by_name_and_a_name_that_would_do_nothing_is_refused():
    widget = memory_view(*nanogpt())
    by_class = peaks(apply(widget, classes=("Attention",)))
    assert peaks(apply(widget, classes=(), names="h.*.attn")) == by_class
    assert "Recomputed: h.0, h.1.attn, h.2.attn." in apply(widget, names="h.0, h.*.attn").notes[0]
    for names in ("h", "<b>$nonsense"):  # a ModuleList is never called
        with pytest.raises(AssertionError, match="No module that the forward pass calls"):
            apply(widget, names=names)


class Cramped(nn.Module):
    """Runs out of memory unless its block's activations are dropped."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = self.block(x)
        if any(tensor.data_ptr() == y.data_ptr() for tensor in saved):
            raise torch.OutOfMemoryError
        return y


def test_a_plain_step_that_runs_out_of_memory_does_not_cost_the_recomputed_one():
    figure = apply(memory_view(Cramped(), (torch.ones(2, 4), torch.tensor([0, 1]))))
    assert "The plain step ran out of memory." in figure.notes
    assert [row["peak (bytes)"] for row in figure.table] == ["Recomputed"]


class Caching(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x))
        return torch.cat(cache.keys).tanh()[-1:]


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Caching(2, 2)

    def forward(self, x):
        return self.layer(x, types.SimpleNamespace(keys=[]))


def test_a_cache_that_a_recomputation_would_add_to_is_explained():
    with pytest.raises(AssertionError, match="cache of keys and values"):
        apply(memory_view(Cached(), (torch.ones(1, 2), torch.tensor([0]))))


def test_frozen_weights_get_no_state_and_a_model_of_only_those_is_refused():
    model, batch = (
        nn.Sequential(nn.Linear(64, 64), nn.LazyLinear(2)),
        (torch.ones(2, 64), torch.tensor([0, 1])),
    )
    model[0].requires_grad_(False)
    assert peaks(apply(memory_view(model, batch)), "optimizer state (bytes)")[0] == pytest.approx(
        8 * 130, abs=8
    )
    with pytest.raises(ValueError, match="nothing to train"):
        memory_view(model[0], batch)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (F.cross_entropy, "fails on a tuple and a NoneType"),
        (lambda output, _: output[0], "returns a tensor of shape"),
    ],
)
def test_a_loss_that_does_not_suit_the_output_is_explained(loss_fn, message):
    with pytest.raises(ValueError, match=message):
        memory_view(*nanogpt(1)[:2], loss_fn)


def test_the_legend_names_the_kinds_of_every_panel_and_all_kinds_before_a_run():
    def legend(logs):
        return {text.get_text() for text in plot_memory(logs).legends[0].get_texts()}

    def only(held):
        return MemoryLog([0.0, 1.0], {kind: [MIB * (kind == held)] * 2 for kind in KINDS})

    assert legend({"A": only("parameters"), "B": only("gradients")}) == {"parameters", "gradients"}
    assert legend({"A": None}) == set(KINDS)
