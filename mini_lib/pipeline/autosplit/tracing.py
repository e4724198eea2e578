"""Run a model on a sample, to find where it can be cut and what must cross each cut."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mini_lib.pipeline.autosplit.carried import Attributes
from mini_lib.pipeline.autosplit.inspection import Inspection, Obstacles
from mini_lib.pipeline.autosplit.probing import probing
from mini_lib.pipeline.autosplit.tape import CutError, Route, flags_of
from mini_lib.pipeline.batches.cutting import unmarked
from mini_lib.pipeline.checkpoint.names import tensors_of

LISTS = (nn.ModuleList, nn.Sequential)
WITH_HOOKS, INSIDE_HOOKS = "_compiled_call_impl", "forward"


def trace_model(model: nn.Module, sample: Any, check: Callable[[Any], Any] | None) -> Route:
    """Find the order of the model's blocks, where it can be cut, and what rules out the other cuts.

    `check` is given the model's output in training mode. A block's hooks run with it, unless the rest of the model
    needs what they collect. In that case they count as code between blocks.
    """
    routes = []
    for entry in (WITH_HOOKS, INSIDE_HOOKS):
        route = Route(_find_blocks(model), entry, flags_of(sample))
        with probing(model, unmarked(sample)) as inputs:
            _trace(model, route, inputs, check)
        routes.append(route)
        if not route.obstacle:
            break
    return max(routes, key=lambda route: len(route.cuts))


def _find_blocks(model: nn.Module) -> list[str]:
    """The blocks are the entries of the outermost module lists, and the largest modules with weights beside those."""
    blocks: dict[nn.Module, str] = {}  # a module that has several names keeps its first
    half = count_parameters(model) / 2

    def search(module: nn.Module, prefix: str) -> None:
        if module._compiled_call_impl or hasattr(module, "_orig_mod"):
            raise CutError(
                f"{prefix[:-1] or 'model'} is compiled as a whole. Compile each of its blocks instead."
            )
        for name, child in module.named_children():
            has_list = any(isinstance(inner, LISTS) and len(inner) > 1 for inner in child.modules())
            is_large = child._modules and count_parameters(child) > half
            is_closed = isinstance(module, LISTS) or isinstance(child, torch.jit.ScriptModule)
            if isinstance(child, (*LISTS, nn.ModuleDict)) or ((has_list or is_large) and not is_closed):
                search(child, f"{prefix}{name}.")
            elif tensors_of(child):
                blocks.setdefault(child, prefix + name)

    search(model, "")
    return list(blocks.values())


def count_parameters(module: nn.Module) -> int:
    return sum(map(torch.numel, module.parameters()))


def _trace(model: nn.Module, route: Route, inputs: Any, check: Any) -> None:
    """Fill in `route` from three runs: one that fills any caches, one in training mode, and one in evaluation mode."""
    route.tensors = defaultdict(set)
    from_data = WeakIdKeyDictionary()
    obstacles: Obstacles = {}
    for purpose in ("warm-up", "training", "evaluation"):
        for module in model.modules():  # not by `train`, in which a layer may change its weights
            module.training = purpose != "evaluation"
        before = Attributes(model, route)
        run = Inspection(model, route, from_data, first=purpose == "warm-up")
        try:
            output = run.inspect(inputs)
        except CutError:
            raise
        except Exception as error:
            raise ValueError(
                f"The model fails on sample with {error!r}. Pass one batch's inputs as sample=: a dict of the "
                "model's keywords, a tuple of its arguments, or its one argument. A forward that calls autograd or "
                "vmap across its modules cannot be traced: lay it out as an nn.Sequential."
            ) from error
        if check and model.training:
            check(output)
        after = Attributes(model, route)
        # A first run, in either mode, may note the size of a cache, but not that it has prepared the weights.
        if purpose == "training" or run.outer_code_wrote_state:
            before.refuse_new_numbers(after)
        if purpose == "training":
            before.refuse_carried_tensors(after, run.touched, from_data)
            if missed := list(Counter(route.order) - Counter(run.calls)):
                raise CutError(
                    f"The order of the model's calls varies: in training, it may leave out {missed[0]!r}. Switch "
                    "that off, as layerdrop=0 does, or move the choice into that module."
                )
        if not run.first:
            obstacles |= run.obstacles
    if not route.order:
        raise CutError(
            "The model calls no module that has weights. Put its weights in modules, such as nn.Linear."
        )
    unused = set(tensors_of(model)).difference(*route.tensors.values())
    route.tensors[len(route.order)] |= unused
    route.is_complete = not unused
    ruled_out = {0}.union(*obstacles)
    for cut, block in enumerate(route.order):
        if cut not in ruled_out and count_parameters(model.get_submodule(block)):
            route.cuts.append(cut)
    if obstacles:
        route.obstacle = obstacles[max(obstacles, key=len)]
