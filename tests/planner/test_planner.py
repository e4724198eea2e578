import copy
import math
import random
from itertools import combinations, pairwise, product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mini_lib import GapAware, Pipeline, enable_checkpointing
from mini_lib.course.models import char_transformer, residual_mlp, small_resnet
from mini_lib.course.text import next_token_loss
from mini_lib.planner import Profile, pick_plan, predict_plan, profile_model
from mini_lib.schedule import SCHEDULES
from tests.autosplit.test_gpt2_by_hand import tiny_gpt2

ADAM = torch.optim.Adam
OPTIMIZERS = {
    "Adam": ADAM,
    "Adam, all weights at once": lambda params: ADAM(params, foreach=True),
    "SGD": lambda params: torch.optim.SGD(params, lr=0.01),
    "Adafactor": torch.optim.Adafactor,
    "Gap-Aware": lambda params: GapAware(torch.optim.AdamW(params), "update"),
}


def tokens(vocabulary, rows, length):
    return torch.randint(vocabulary, (rows, length)), torch.randint(vocabulary, (rows, length))


def mlp():
    return residual_mlp(depth=4), (torch.randn(16, 196), torch.randint(10, (16,))), F.cross_entropy


def resnet():
    batch = torch.randn(12, 1, 10, 10), torch.randint(10, (12,))
    return small_resnet(blocks=2, width=8), batch, F.cross_entropy


def transformer():
    model = char_transformer(30, width=16, context=16, dropout=0.1, tie_weights=True)
    return model, tokens(30, 6, 16), next_token_loss


def gpt2():
    """Like the real one, it is mostly its tied embedding."""
    from benchmarks.gpt2_by_hand import as_sequential

    ids, targets = tokens(1000, 3, 4)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return as_sequential(tiny_gpt2(vocab_size=1000)), (inputs, targets), next_token_loss


def assert_predicted(profile, work, optimizer, *choices, error=0.15, backend="local"):
    model, batch, loss_fn = work
    plan = predict_plan(profile, *choices, backend=backend)
    with Pipeline(model, loss_fn=loss_fn, optimizer=optimizer, **plan.arguments) as pipe:
        updates = 2 + 2 * len(plan.peaks) // pipe.schedule.microbatches if pipe.schedule.asynchronous else 2
        trace = pipe.fit([batch] * updates, memory=True, progress=False)
    measured = [trace.memory[stage].peak for stage in range(len(plan.peaks))]
    assert plan.peaks == pytest.approx(measured, rel=error), plan.arguments


@pytest.mark.slow
@pytest.mark.parametrize("make", [mlp, resnet, transformer, gpt2])
def test_each_stages_peak_is_within_15_percent(make):
    work, draw = make(), random.Random(make.__name__)
    profile = profile_model(*work, ADAM, microbatches=[1, 3], dtypes=[None, torch.bfloat16])
    cuts = [[4], [2, 2], [1, 3], [1, 2, 1], [1, 1, 1, 1]]
    for turn, schedule in enumerate(SCHEDULES, start=draw.randrange(4)):
        recompute, dtype = bool(turn % 2), torch.bfloat16 if turn % 4 > 1 else None
        assert_predicted(profile, work, ADAM, draw.choice(cuts), schedule, 3, recompute, dtype)
    assert_predicted(profile, work, ADAM, [2, 1, 1], "async", 1, draw.random() < 0.5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizer_is_measured(name):
    work, optimizer = mlp(), OPTIMIZERS[name]
    profile = profile_model(*work, optimizer, microbatches=[1], dtypes=[None])
    assert_predicted(profile, work, optimizer, [4], "1f1b")
    assert_predicted(profile, work, optimizer, [2, 2], "async")


@pytest.mark.parametrize("choices", [([1, 3], "async"), ([3, 1], "zero-bubble"), ([4], "1f1b")])
def test_every_copy_of_a_large_tied_weight_is_counted(choices):
    work = char_transformer(4000, width=16, context=2, tie_weights=True), tokens(4000, 1, 2), next_token_loss
    profile = profile_model(*work, ADAM, dtypes=[None])
    assert_predicted(profile, work, ADAM, *choices, error=0.05)


@pytest.mark.parametrize("backend", ["local", "shm"])
def test_every_borrower_of_a_weight_is_predicted_be_it_trained_or_frozen(backend):
    tied = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256).requires_grad_(False))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 256), tied, nn.Linear(256, 4)) for _ in range(3)))
    work = model, (torch.randn(2, 4), torch.randint(4, (2,))), F.cross_entropy
    profile = profile_model(*work, ADAM, microbatches=[1], dtypes=[None])
    assert_predicted(profile, work, ADAM, [1, 1, 1], "async", error=0.05, backend=backend)


def narrow():
    """Its memory is all activations, and an activation more or less shows."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    return model, (torch.randn(1024, 16), torch.randint(16, (1024,))), F.cross_entropy


def test_the_stages_of_a_v_share_their_devices_budget_unequally():
    profile = profile_model(*narrow(), ADAM, microbatches=[4], dtypes=[None])
    needs = []
    for recompute in (False, True):
        peaks = predict_plan(profile, [1] * 4, "zb-v", 4, recompute).peaks
        needs.append(max(peaks[0] + peaks[3], peaks[1] + peaks[2]))
    assert pick_plan(profile, 2, 1.001 * min(needs), schedules=["zb-v"]).arguments["stages"] == [1] * 4
    with pytest.raises(ValueError, match="No plan fits"):
        pick_plan(profile, 2, 0.999 * min(needs), schedules=["zb-v"])
    assert pick_plan(profile, 1, schedules=["interleaved:4"]).arguments["stages"] == [1] * 4


@pytest.mark.parametrize("choices", [("1f1b", 1), ("gpipe", 4), ("async", 1, True)])
def test_inside_a_stage_an_output_and_its_gradient_are_freed_early(choices):
    profile = profile_model(*narrow(), ADAM, microbatches=[1, 4], dtypes=[None])
    assert_predicted(profile, narrow(), ADAM, [1, 2, 1], *choices, error=0.03)


@pytest.mark.parametrize("master_weights", [True, False])
def test_16_bit_weights_are_predicted_with_and_without_masters(master_weights):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))).bfloat16()
    work = model, (torch.randn(4, 128).bfloat16(), torch.randint(128, (4,))), F.cross_entropy
    profile = profile_model(*work, ADAM, microbatches=[2], dtypes=[None], master_weights=master_weights)
    assert pick_plan(profile, 2).arguments.get("master_weights", True) == master_weights
    for schedule in ("1f1b", "async"):
        assert_predicted(profile, work, ADAM, [2, 2], schedule, 2, error=0.05)


def test_between_processes_a_stage_does_not_hold_what_it_has_sent():
    profile = profile_model(*narrow(), ADAM, microbatches=[4], dtypes=[None])
    assert_predicted(profile, narrow(), ADAM, [2, 2], "gpipe", 4, True, error=0.05, backend="shm")


def test_deferred_weight_gradients_free_the_graph_as_they_grow():
    work = char_transformer(12, blocks=3, context=8), tokens(12, 4, 8), next_token_loss
    optimizer = OPTIMIZERS["SGD"]
    profile = profile_model(*work, optimizer, microbatches=[1], dtypes=[None])
    assert_predicted(profile, work, optimizer, [1, 4], "zero-bubble", error=0.05)


class Pack(nn.Module):
    def forward(self, x):
        return {"x": x, "mask": x > 0, "name": "cat", "nothing": None}


class Unpack(nn.Module):
    def forward(self, value):
        return value["x"] * value["mask"]


def odd_models():
    shared, checkpointed = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
    enable_checkpointing(checkpointed)
    return {
        "nested": [nn.Linear(32, 32), Pack(), Unpack(), nn.Linear(32, 32)],
        "in place": [nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(inplace=True)],
        "frozen": [nn.Linear(32, 32).requires_grad_(False), nn.GELU(), nn.Linear(32, 32), nn.GELU()],
        "used twice": [shared, nn.GELU(), nn.GELU(), shared],
        "checkpointed": [nn.Linear(32, 32), checkpointed, nn.GELU(), nn.Linear(32, 32)],
    }


@pytest.mark.parametrize("name", odd_models())
def test_odd_layers_are_predicted(name):
    work = (
        nn.Sequential(*odd_models()[name]),
        (torch.randn(128, 32), torch.randint(32, (128,))),
        F.cross_entropy,
    )
    profile = profile_model(*work, ADAM, microbatches=[2], dtypes=[None])
    for stages in ([4], [2, 2], [3, 1]):
        assert_predicted(profile, work, ADAM, stages, "gpipe", 2)


def test_a_layers_bytes_follow_the_formula_and_a_tied_weight_has_its_state_once():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.GELU(), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    profile = profile_model(model, (torch.ones(10, 8), torch.ones(10, 8)), F.mse_loss, ADAM, microbatches=[4])
    assert [layer.update.state for layer in profile.layers] == [2 * 256 + 4, 0, 0]
    assert profile.layers[1].passes[4, None].saved == 3 * 8 * 4  # the largest micro-batch has 3 rows
    assert [kinds["parameters"] for kinds in predict_plan(profile, [3], "1f1b", 4).memory] == [256]
    assert [kinds["parameters"] for kinds in predict_plan(profile, [1, 2], "1f1b", 4).memory] == [256, 256]


def test_profiling_changes_nothing():
    model, batch, loss_fn = resnet()
    model.insert(0, nn.Dropout(inplace=True))
    before, inputs, state = copy.deepcopy(model.state_dict()), batch[0].clone(), torch.get_rng_state()
    with torch.no_grad():
        profile_model(model, batch, loss_fn, ADAM, microbatches=[1], dtypes=[None])
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(inputs, batch[0]) and torch.equal(state, torch.get_rng_state())


def test_a_batch_is_cut_into_no_more_micro_batches_than_it_has_samples():
    model, batch = nn.Sequential(nn.Linear(2, 2)), (torch.ones(3, 2), torch.ones(3, 2))
    assert profile_model(model, batch, F.mse_loss, ADAM, dtypes=[None]).settings == [
        (1, None),
        (2, None),
        (3, None),
    ]


@pytest.fixture(scope="module")
def profile():
    """Real sizes, with times set to 1 s a forward and 2 s a backward of the whole batch, so that none is noisy."""
    model, batch = (
        residual_mlp(depth=6, width=16, features=16),
        (torch.randn(512, 16), torch.randint(10, (512,))),
    )
    measured = profile_model(model, batch, F.cross_entropy, ADAM, microbatches=[1, 4], dtypes=[None])
    return Profile(
        [
            layer._replace(
                update=layer.update._replace(seconds=0),
                passes={
                    setting: passes._replace(forward_seconds=1 / setting[0], backward_seconds=2 / setting[0])
                    for setting, passes in layer.passes.items()
                },
            )
            for layer in measured.layers
        ]
    )


def test_times_follow_the_formulas(profile):
    def seconds(*choices):
        return predict_plan(profile, [2, 2, 2], *choices, bandwidth=math.inf).seconds

    assert seconds("1f1b", 1) == pytest.approx(18)
    assert seconds("1f1b", 4) == seconds("gpipe", 4) == pytest.approx((4 + 3 - 1) * 6 / 4)
    assert seconds("gpipe", 4, True) == pytest.approx((4 + 3 - 1) * 8 / 4)
    assert seconds("async", 1) == seconds("async", 4) == pytest.approx(6)
    assert seconds("async", 1, True) == seconds("async", 4, True) == pytest.approx(8)
    assert predict_plan(profile, [3, 3], "1f1b", bandwidth=512 * 16 * 4).seconds == pytest.approx(18 + 2)


def test_with_room_it_balances_and_it_is_asynchronous_only_when_asked(profile):
    assert pick_plan(profile, 3).arguments["schedule"] != "async"
    chosen = pick_plan(profile, 3, schedules=["1f1b"]).arguments
    assert chosen == {
        "stages": [2, 2, 2],
        "schedule": "1f1b",
        "microbatches": 4,
        "recompute": False,
        "autocast": None,
    }
    assert pick_plan(profile, 3, schedules=["1f1b", "async"]).arguments["schedule"] == "async"


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "async"])
def test_it_finds_a_plan_whenever_one_fits_and_is_about_as_fast_as_the_best_of_all(profile, schedule):
    cuts = [[b - a for a, b in pairwise([0, *inner, 6])] for inner in combinations(range(1, 6), 2)]
    every = [predict_plan(profile, c, schedule, m, r) for c, m, r in product(cuts, (1, 4), (False, True))]
    budgets = sorted({max(plan.peaks) for plan in every})
    for budget in budgets:
        picked = pick_plan(profile, 3, budget, schedules=[schedule])
        assert max(picked.peaks) <= budget
        assert picked.seconds <= 1.1 * min(plan.seconds for plan in every if max(plan.peaks) <= budget)
    with pytest.raises(ValueError, match="No plan fits"):
        pick_plan(profile, 3, budgets[0] - 1, schedules=[schedule])


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
def test_a_larger_budget_never_gives_a_slower_plan(profile, schedule):
    """With uneven layers, the cuts whose slowest stage is fastest need not be those that the simulator prefers."""

    def with_random_times(layer):
        passes = layer.passes[4, None]._replace(forward_seconds=draw.random(), backward_seconds=draw.random())
        return layer._replace(passes={(4, None): passes})

    cuts = [[b - a for a, b in pairwise([0, *inner, 6])] for inner in combinations(range(1, 6), 2)]
    budgets = sorted({max(predict_plan(profile, stages, schedule, 4).peaks) for stages in cuts})
    draw = random.Random(0)
    for _ in range(20):
        uneven = Profile([with_random_times(layer) for layer in profile.layers])
        plans = [pick_plan(uneven, 3, budget, schedules=[schedule]) for budget in budgets]
        for tighter, roomier in pairwise(plans):
            assert roomier.seconds <= tighter.seconds * (1 + 1e-8)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_tie_goes_to_the_plainest_plan(workers):
    """The last layer has no weight gradients to defer, so with one micro-batch all take equally long."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    batch, hardest_first = (
        (torch.ones(4, 8), torch.ones(4, 8)),
        ["zero-bubble", "interleaved", "1f1b", "gpipe"],
    )
    profile = profile_model(model, batch, F.mse_loss, ADAM, microbatches=[1], dtypes=[None])
    chosen = pick_plan(profile, workers, schedules=hardest_first).arguments
    assert (chosen["schedule"], chosen["recompute"]) == ("gpipe", False)


def test_a_lone_micro_batch_gains_by_deferring_where_that_overlaps_the_earlier_stage(profile):
    def seconds(schedule):
        return predict_plan(profile, [3, 3], schedule, bandwidth=math.inf).seconds

    assert (seconds("gpipe"), seconds("zero-bubble")) == pytest.approx((18, 18 - 3))


def test_a_plan_names_its_backend_unless_that_is_the_default(profile):
    assert pick_plan(profile, 2, backend="gloo").arguments["backend"] == "gloo"
    assert "backend" not in pick_plan(profile, 2).arguments


def test_interleaved_stages_share_their_devices_budget(profile):
    roomy = pick_plan(profile, 2, schedules=["interleaved"])
    budget = roomy.peaks[0] + roomy.peaks[2] - 1
    peaks = pick_plan(profile, 2, budget, schedules=["interleaved"]).peaks
    assert max(peaks[0] + peaks[2], peaks[1] + peaks[3]) <= budget


def test_a_budget_that_nothing_fits_says_what_is_too_big():
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512, bias=False), nn.Linear(512, 4))
    profile = profile_model(model, (torch.ones(2, 4), torch.ones(2, 4)), F.mse_loss, ADAM, dtypes=[None])
    with pytest.raises(
        ValueError, match=r"layer 1 \(Linear\) alone: .*optimizer state 2.0 MiB.*break that layer up"
    ):
        pick_plan(profile, 3, 2**20)
    with pytest.raises(ValueError, match=r"layer 0 \(Linear\) to layer 2 \(Linear\).*more workers"):
        pick_plan(profile, 1, 2**20)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: pick_plan(p, 7), "workers=7"),
        (lambda p: pick_plan(p, 0), "workers"),
        (lambda p: pick_plan(p, 2, math.nan), "budget"),
        (lambda p: pick_plan(p, 2, "8 GB"), "budget"),
        (lambda p: pick_plan(p, 2, schedules="1f1b"), "schedules must be a list"),
        (lambda p: pick_plan(p, 2, schedules=["fast"]), "schedules"),
        (lambda p: pick_plan(p, 2, bandwidth=0), "bandwidth"),
        (lambda p: pick_plan(p, 2, backend="wire"), "backend"),
        (lambda p: predict_plan(p, [6], backend="wire"), "backend"),
        (lambda p: predict_plan(p, 2), "stages must list"),
        (lambda p: predict_plan(p, [6, 0]), "stages"),
        (lambda p: predict_plan(p, [3, 3], microbatches=2), "microbatches"),
    ],
)
def test_a_bad_request_names_the_argument(profile, call, words):
    with pytest.raises(ValueError, match=words):
        call(profile)


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": nn.Linear(2, 2)},
        {"batch": torch.ones(2, 2)},
        {"loss_fn": lambda output, target: output},
        {"optimizer": lambda params: None},
        {"microbatches": 4},
        {"microbatches": [0]},
        {"dtypes": [torch.float32]},
        {"device": "abacus"},
        {"device": ["cpu"]},
        {"master_weights": "no"},
    ],
)
def test_a_bad_profile_names_the_argument(wrong):
    good = {"model": nn.Sequential(nn.Linear(2, 2)), "batch": (torch.ones(2, 2), torch.ones(2, 2))}
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(wrong))}\b"):
        profile_model(**good | {"loss_fn": F.mse_loss, "optimizer": ADAM} | wrong)
