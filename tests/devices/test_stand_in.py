"""The stand-in computes what the CPU does and refuses what CUDA does, and the checks on a chapter can fail.

It changes torch for good, so the cases are the cells of one notebook, which runs in another process.
"""

import json
import re
from textwrap import dedent

import pytest

from tests import on_stand_in

SETUP = """
import copy, torch
from torch import nn
from mini_lib import Pipeline
from mini_lib.course.device import pick_device
from mini_lib.planner import profile_model
from mini_lib.pipeline import layer_times
from mini_lib.viz.style import new_figure
from mini_lib.viz.widget import RunWidget

device = pick_device()
here, there = torch.ones(3), torch.ones(3, device=device)

def widget(trains_on, says=device):
    def run():
        yield new_figure()[0]
        there + 1
        nn.Linear(3, 1).to(trains_on)(here.to(trains_on)).backward()
        yield new_figure()[0]
    return RunWidget(run, says)
"""
PASSES = {
    "numbers, indices and copies may come from the CPU": """
        assert (there * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
        assert torch.zeros(3).copy_(there).tolist() == [1, 1, 1] and there.cpu().numpy().sum() == 3
    """,
    "views share memory, and moves do not": """
        moved = here.to(device)
        moved[1:].mul_(2)
        assert moved.tolist() == [1, 2, 2] and here.tolist() == [1, 1, 1] and moved.to("meta").is_meta
    """,
    "training equals the CPU's, and keeps ties": """
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        twin = copy.deepcopy(model).to(device)
        for each, x in [(model, here), (twin, there)]:
            optimizer = torch.optim.AdamW(each.parameters(), foreach=True)
            for _ in range(3):
                each(x).square().sum().backward()
                optimizer.step()
        assert twin[2].weight is twin[0].weight
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), check_device=False)
    """,
    "vmap over functional_call": """
        layer, weights = nn.Linear(3, 1, bias=False), torch.ones(2, 1, 3, device=device, requires_grad=True)
        torch.vmap(lambda w: torch.func.functional_call(layer, {"weight": w}, 2 * there))(weights).sum().backward()
        assert weights.grad.tolist() == [[[2, 2, 2]]] * 2
    """,
    "a replay has the same dropout, and the device's generator is left alone": """
        model = nn.Sequential(nn.Linear(3, 30), nn.Dropout(), nn.Linear(30, 3)).to(device)
        batches, state = [(here[None], here[None])] * 4, torch.standin.get_rng_state()
        recipe = nn.MSELoss(), torch.optim.SGD
        one, other = (Pipeline(copy.deepcopy(model), [2, 1], *recipe, recompute=r) for r in (False, True))
        assert one.fit(batches).losses == other.fit(batches).losses
        layer_times(model, there), profile_model(model, batches[0], *recipe, microbatches=[1])
        assert torch.equal(state, torch.standin.get_rng_state())
    """,
    "timings wait for the device that did the work": """
        waits = []
        torch.standin.synchronize = waits.append
        profile_model(nn.Sequential(nn.Linear(3, 3)), batches[0], *recipe, microbatches=[1], device=device)
        assert set(waits) == {device}
        waits.clear()
        layer_times(model, there, repeats=1)
        assert waits == [device] * 3 * len(model)
    """,
    "a widget that trains on the device": "widget(device)",
}
FAILS = {
    "here + there": "same device",
    "here @ there": "same device",
    "torch.cat([here, there])": "same device",
    "here[there.long()]": "same device",
    "torch.tensor(1.0).add_(there.sum())": "same device",
    "torch._foreach_add([there], [here])": "same device",
    "nn.Linear(3, 1).to(device)(here)": "same device",
    "nn.Embedding(2, 2).to(device)(here.long())": "same device",
    "there.normal_(generator=torch.Generator())": "generator",
    "there.numpy()": "to numpy",
    "widget('cpu')": "never uses the device",
    "widget('cpu', says=None)": "never uses the device",
    "RunWidget(lambda: (new_figure()[0] for _ in (here + here)), device)": "never uses the device",
    "widget(device, says=torch.device('cpu'))": "does not name the device",
}
CELLS = [SETUP, *PASSES.values(), *FAILS]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """What each cell that failed was told, by its source."""
    notebook = tmp_path_factory.mktemp("stand_in") / "cases.ipynb"
    notebook.write_text(json.dumps({"cells": [{"cell_type": "code", "source": dedent(c)} for c in CELLS]}))
    result = on_stand_in.run(notebook)
    assert result.returncode == 1 and f"of {len(CELLS)} cells failed" in result.stdout, result.stdout
    found = re.findall(r"^FAILED cases, cell (\d+): (.*)", result.stdout, re.MULTILINE)
    return {CELLS[int(number) - 1]: message for number, message in found}


@pytest.mark.parametrize("name", PASSES)
def test_it_allows(failures, name):
    assert failures.get(PASSES[name]) is None


@pytest.mark.parametrize("source", FAILS)
def test_it_refuses(failures, source):
    assert FAILS[source] in failures[source]
