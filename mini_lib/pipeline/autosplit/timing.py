"""Time all the layers of a model that is not a Sequential in one pass.

Timing each as a stage of its own would replay the layers before it, which takes quadratic time.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.devices import now
from mini_lib.pipeline.autosplit.probing import probing
from mini_lib.pipeline.autosplit.tape import Route, Tape
from mini_lib.tree import tensors_in

FORWARD, BACKWARD = 0, 1


def time_layers(model: nn.Module, route: Route, sample: Any, repeats: int) -> list[tuple[float, float]]:
    """Seconds for each layer's (forward, backward), at its fastest in `repeats` passes."""
    passes = []
    for _ in range(repeats):
        with probing(model, sample) as inputs, ExitStack() as hooks:
            for weight in model.parameters():
                if weight.requires_grad:  # the whole model's gradients may not fit in memory together
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
            passes.append(Stopwatch(model, route).measure(inputs))
    return list(map(tuple, torch.tensor(passes).amin(0).tolist()))


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


class Stopwatch(Tape):
    """Charges the time of one forward and one backward to whichever layer is running."""

    def measure(self, inputs: Any) -> list[list[float]]:
        self.device = next(self.model.parameters()).device
        self.seconds = [[0.0, 0.0] for _ in range(len(self.route.cuts) + 1)]
        self.layer, self.direction, self.since = 0, FORWARD, now(self.device)
        outputs = [output for output in tensors_in(self.run(inputs)) if output.requires_grad]
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
        self.switch_to(0, FORWARD)  # which charges the last part of the backward
        return self.seconds

    def step(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        layer = bisect_left(self.route.cuts, self.clock)
        self.switch_to(layer, FORWARD)
        result = super().step(label, operands, run)
        for tensor in tensors_in(result):
            node: Any = tensor.grad_fn
            # Autograd runs the newest nodes first, so the time from here to the next hook is this layer's.
            if node and "timed" not in node.metadata:  # a step may hand back an earlier layer's tensor
                node.metadata["timed"] = True
                node.register_prehook(partial(self.switch_to, layer, BACKWARD))
        return result

    def switch_to(self, layer: int, direction: int, gradients: Any = None) -> None:
        if (layer, direction) != (self.layer, self.direction):
            time = now(self.device)
            self.seconds[self.layer][self.direction] += time - self.since
            self.layer, self.direction, self.since = layer, direction, time
