"""How long the planner takes to pick."""

import torch

from benchmarks.harness import Row, interleave
from mini_lib.course.models import char_transformer
from mini_lib.course.text import next_token_loss
from mini_lib.planner import pick_plan, profile_model
from mini_lib.precision import best_half_dtype
from mini_lib.viz.own_model import plot_plan
from mini_lib.viz.style import to_png


def run(device: torch.device) -> list[Row]:
    model = char_transformer(100, blocks=6, tie_weights=True).to(device)
    batch, dtypes = tuple(torch.randint(100, (2, 8, 32))), [None, best_half_dtype(device)]
    profile = profile_model(model, batch, next_token_loss, torch.optim.AdamW, dtypes=dtypes)
    budget = 0.9 * max(pick_plan(profile, 2).peaks)
    contenders = {
        "pick for 4 devices, 8 layers": lambda: pick_plan(profile, 4, budget),
        "pick and redraw": lambda: to_png(plot_plan(pick_plan(profile, 4, budget), budget)),
    }
    return [
        Row(f"Planner: {what}", [1000 * second for second in seconds], "ms", at_most=150)
        for what, seconds in interleave(contenders, rounds=9, device="cpu").items()
    ]
