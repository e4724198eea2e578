"""Where to cut a model. The slowest stage sets the pace, so the cuts even out the layers' costs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from mini_lib.checks import check_choice, check_count
from mini_lib.devices import ForkedRng, now
from mini_lib.pipeline.autosplit.probing import probing
from mini_lib.pipeline.autosplit.stage_module import copy_of
from mini_lib.pipeline.autosplit.tape import CutError, call_model
from mini_lib.pipeline.autosplit.timing import time_layers
from mini_lib.pipeline.autosplit.tracing import count_parameters
from mini_lib.pipeline.batches.cutting import unmarked
from mini_lib.pipeline.checkpoint.names import tensors_of
from mini_lib.pipeline.layout import Layout
from mini_lib.tree import map_tensors, tensors_in

FEWEST_TIMINGS, MOST_TIMINGS = 2, 10_000
LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
# An embedding table is only looked up, but its gradient and its optimizer step cover all of it. On GPT-2 that takes
# from a tenth to a half of the time of a matrix of the same size.
TABLE_COST = 0.25


def choose_sizes(layout: Layout, stages: Any, balance: str, sample: Any) -> list[int]:
    """The number of layers in each stage."""
    check_choice("balance", balance, ("work", "parameters", "time"))
    is_list = isinstance(stages, Sequence) and not isinstance(stages, str)
    wanted = len(stages) if is_list else stages
    if layout.route and layout.route.obstacle and isinstance(wanted, int) and wanted > len(layout):
        raise CutError(
            f"The model can be cut into {len(layout)} stages at most, not {wanted}. {layout.route.obstacle}"
        )
    if is_list:
        for size in stages:
            check_count("Each entry of stages", size)
        if sum(stages) != len(layout):
            raise ValueError(
                f"stages={stages} adds up to {sum(stages)}. Make that {len(layout)}, the model's layers."
            )
        return list(map(int, stages))
    if balance == "work":
        return balance_costs(_layer_work(layout), stages)
    if balance == "parameters":
        return balance_costs(list(map(count_parameters, layout.layers())), stages)
    if sample is None:
        raise ValueError(
            'balance="time" needs inputs to time the layers on. Pass one micro-batch as sample=.'
        )
    return balance_costs(list(map(sum, _layer_times(layout, sample, 5))), stages)


def _layer_work(layout: Layout) -> list[float]:
    """Estimate each layer's multiplications: the size of each weight, times the positions that it is applied at."""
    positions, work = _positions(layout.model, layout.samples[0]), []
    for layer in layout.layers():
        tables = {module.weight for _, module in layer.named_modules() if isinstance(module, LOOKUPS)}
        cost = 0.0
        for weight in layer.parameters():
            factor = TABLE_COST * weight.requires_grad if weight in tables else 1
            cost += factor * weight.numel() * positions.get(weight, 1)
        work.append(cost)
    return work


def _positions(model: nn.Module, sample: Any) -> dict[Tensor, int]:
    """For each weight, the tokens or pixels in the output of the innermost module around it that is called."""
    positions: dict[Tensor, int] = {}

    def note(module: nn.Module, _: Any, output: Any) -> None:
        features = 1 if isinstance(module, _ConvNd) else -1
        counts = (
            out.numel() // out.size(features) for out in tensors_in(output) if out.dim() and out.numel()
        )
        count = next(counts, 1)
        for weight in weights[module]:
            positions.setdefault(weight, count)

    if sample is not None:
        weights = {module: list(module.parameters()) for module in model.modules()}
        with probing(model, unmarked(sample)) as inputs, torch.no_grad():  # which also removes the hooks
            for module in model.modules():
                module.training = False  # BatchNorm cannot train on a single sample
                if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    module.register_forward_hook(note)
            call_model(model, inputs)
    return positions


def balance_costs(costs: Sequence[float], stages: int) -> list[int]:
    """How many layers each stage should get, so that the most expensive stage is as cheap as possible.

    Among the splits that achieve that, it returns the most even one.

    >>> balance_costs([4, 1, 1, 1, 1, 4], stages=3)
    [1, 4, 1]
    """
    check_count("stages", stages)
    if stages > len(costs):
        raise ValueError(
            f"stages={stages} is more than the model's {len(costs)} layers. Use {len(costs)} or fewer."
        )
    for layer, cost in enumerate(costs):
        if not 0 <= cost < math.inf:
            raise ValueError(f"costs must be finite numbers, 0 or more; layer {layer} costs {cost!r}.")
    # before[n] is the cost of the first n layers.
    before = [0, *accumulate(map(float, costs))]
    limit = _lowest_limit(before, stages)
    earliest = [_earliest_start(before, end, limit) for end in range(len(before))]
    # best[n][end]: the least sum of squared costs for `end` layers in n stages, and the last stage's start
    best: list[dict[int, tuple[float, int]]] = [{0: (0, 0)}]
    for used in range(1, stages + 1):
        latest = max(best[-1])
        ends = [end for end in range(used, len(before) - (stages - used)) if earliest[end] <= latest]
        best.append(_add_stage(best[-1], ends, before, earliest))
    cuts = [len(costs)]
    for found in best[:0:-1]:
        cuts.append(found[cuts[-1]][1])
    return [end - start for start, end in pairwise(reversed(cuts))]


def _earliest_start(before: list[float], end: int, limit: float) -> int:
    """Where the longest stage starts that ends at `end` and costs no more than `limit`."""
    return bisect_left(range(end), True, key=lambda start: before[end] - before[start] <= limit)


def _lowest_limit(before: list[float], stages: int) -> float:
    """The least that the most expensive stage can cost. Bisection asks whether stages of a cost take every layer."""
    low, high = 0.0, 2.0 * before[-1]
    while low < (limit := (low + high) / 2) < high:
        left = len(before) - 1
        for _ in range(stages):
            left = _earliest_start(before, left, limit)
        low, high = (limit, high) if left else (low, limit)
    return high


def _add_stage(
    best: dict[int, tuple[float, int]], ends: list[int], before: list[float], earliest: list[int]
) -> dict[int, tuple[float, int]]:
    """Extend the best splits in `best` by one more stage, for each of `ends`.

    A stage that ends later never starts earlier. So solving the middle end first halves the search for all the others.
    """
    found = {}
    todo = [(ends[0], ends[-1], min(best), max(best))]  # a span of ends, and the span of their starts
    while todo:
        low, high, first, last = todo.pop()
        end, least, chosen = (low + high) // 2, math.inf, last
        for start in range(max(first, earliest[end]), min(last + 1, end)):
            cost = before[end] - before[start]
            if (score := best[start][0] + cost * cost) < least:
                least, chosen = score, start
        found[end] = least, chosen
        if low < end:
            todo.append((low, end - 1, first, chosen))
        if end < high:
            todo.append((end + 1, high, chosen, last))
    return found


def layer_times(model: nn.Module, sample: Any, repeats: int = 5) -> list[tuple[float, float]]:
    """Measure the seconds of each layer's (forward, backward) passes. The model is left as it was."""
    check_count("repeats", repeats, most=MOST_TIMINGS)
    return _layer_times(Layout(model, sample), sample, repeats)


def _layer_times(layout: Layout, sample: Any, repeats: int) -> list[tuple[float, float]]:
    times, sample = [], unmarked(sample)
    if layout.route:
        return time_layers(layout.model, layout.route, sample, repeats)
    devices = {
        tensor.device for tensor in tensors_in((tensors_of(layout.model), sample)) if not tensor.is_meta
    }
    with ForkedRng(devices), torch.enable_grad():
        for layer in map(copy_of, layout.layers()):
            times.append(time_passes(layer, sample, devices, repeats))
            sample = layer(_fresh(sample))
    return times


def time_passes(
    forward: Callable[[Any], Any],
    sample: Any,
    devices: Collection[torch.device],
    repeats: int,
    enough_seconds: float = math.inf,
) -> tuple[float, float]:
    """The seconds of the fastest forward and backward among a few, since a busy machine can only slow one down."""
    forwards: list[float] = []
    backwards: list[float] = []
    while len(forwards) < (repeats if sum(forwards + backwards) < enough_seconds else FEWEST_TIMINGS):
        inputs = _fresh(sample)
        start = now(*devices)
        outputs = [output for output in tensors_in(forward(inputs)) if output.requires_grad]
        middle = now(*devices)
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
        forwards.append(middle - start)
        backwards.append(now(*devices) - middle)
    return min(forwards), min(backwards)


def _fresh(value: Any) -> Any:
    """A copy with a graph of its own, which a layer may change in place."""
    return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad).clone(), value)
