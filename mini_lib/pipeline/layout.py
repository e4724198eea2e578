"""A model as a sequence of layers, between any two of which it can be cut."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mini_lib.devices import ForkedRng
from mini_lib.pipeline.autosplit.probing import probing
from mini_lib.pipeline.autosplit.stage_module import StageModule, outer_modules
from mini_lib.pipeline.autosplit.tape import CutError, Route, is_sequential
from mini_lib.pipeline.autosplit.tracing import trace_model
from mini_lib.pipeline.batches.cutting import Cutter, joined
from mini_lib.pipeline.batches.microbatch import split_batch
from mini_lib.pipeline.loss.objective import own_loss
from mini_lib.pipeline.loss.reduction import watch
from mini_lib.pipeline.loss.trial import adds_up
from mini_lib.tree import tensors_in
from mini_lib.wrapping import check_module, wrap_forward, wrappers_of


def check_model(model: nn.Module, training: bool = True) -> None:
    check_module(model, "model")
    if is_sequential(model) and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError("model has forward hooks, but only its layers are called. Put the hooks on those.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError(
            "model has lazy parameters. Run one batch through it first, so that they get shapes."
        )
    if training and not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model has no trainable parameters. Unfreeze some with requires_grad_().")


class Layout:
    """A Sequential's layers are its entries. Those of any other model are found by tracing it on a sample."""

    def __init__(self, model: nn.Module, sample: Any, has_own_loss: bool = False) -> None:
        self.model = model
        self.route: Route | None = None
        self.arguments = len(sample) if isinstance(sample, tuple) else 1
        self.samples = [sample]  # the inputs to try the model on, the shortest first
        self._calls = list(model._modules)  # the names of the modules, in the order of their calls
        cuts: Sequence[int] = range(1, len(self._calls))
        if has_own_loss or not is_sequential(model):
            self.route = self._trace(sample, own_loss if has_own_loss else None)
            self._calls, cuts = self.route.order, self.route.cuts
        self._starts = [0, *cuts, len(self._calls)]  # each layer's first call

    def __len__(self) -> int:
        return len(self._starts) - 1

    def layers(self) -> list[nn.Module]:
        return self.split([1] * len(self))

    def split(self, sizes: Sequence[int]) -> list[nn.Module]:
        """Make a module for each stage. The layers in it are the model's own, under the names that it gives them."""
        bounds = pairwise(self._starts[layer] for layer in accumulate(sizes, initial=0))
        if self.route:
            return [StageModule(self.model, self.route, start, end) for start, end in bounds]
        # named_children would drop a layer that is used twice.
        named: list[Any] = list(self.model._modules.items())
        parts: list[nn.Module] = [nn.Sequential(OrderedDict(named[start:end])) for start, end in bounds]
        for part in parts:
            for wrapper in wrappers_of(self.model):  # checkpointing or autocast on the whole model
                wrap_forward(part, wrapper)
        return parts

    def title(self, start: int, end: int) -> str:
        """Name these layers by their first and their last module."""
        first, *others = self._calls[self._starts[start] : self._starts[end]]
        return f"{first} to {others[-1]}" if others else first

    def own_loss_adds_up(self) -> bool:
        """Whether the model's own loss on the sample is one call of one of torch's, and the sum of its halves'."""
        assert self.route is not None
        whole = self.split([len(self)])[0]
        # Training mode may change the loss, but it may also draw random numbers, which would spoil the comparison.
        in_training = set(outer_modules(self.model, self.route))
        for sample, training in product(self.samples, (in_training, set())):
            with probing(self.model, sample) as inputs, torch.no_grad(), suppress(Exception):
                for layer in self.model.modules():
                    layer.training = layer in training and not isinstance(layer, _BatchNorm)
                if Cutter((None, inputs), {}).samples == 1:
                    inputs = joined([inputs, inputs], [1, 1])
                halves = [half.inputs for half in split_batch((inputs, None), 2, 1, None).replicas[0]]
                with ForkedRng([tensor.device for tensor in tensors_in(inputs)]) as rng:
                    *parts, call = [
                        watch(lambda x: own_loss(whole(x)), x, on_trial=True)[1] for x in (*halves, inputs)
                    ]
                    if not rng.has_moved() and (call is None or call.token_count != 0):
                        return adds_up(parts, call)
        return False

    def _trace(self, sample: Any, check: Callable[[Any], Any] | None) -> Route:
        """A large model is slow on a whole batch, so its first two samples are tried first."""
        if sample is None:
            needed_by = "loss_fn=None" if is_sequential(self.model) else f"A {type(self.model).__name__}"
            raise TypeError(
                f"{needed_by} needs sample=, one batch's inputs, to find where the model can be cut. Only a plain "
                "nn.Sequential with a loss_fn does not."
            )
        try:
            cutter = Cutter((None, sample), {})
            cutter.check()
            short = cutter.cut(range(min(2, cutter.samples)))[1]
            route = trace_model(self.model, short, check)
            self.samples.insert(0, short)
            if route.is_complete:
                return route
        except CutError:
            raise
        except ValueError:
            pass
        return trace_model(self.model, sample, check)
