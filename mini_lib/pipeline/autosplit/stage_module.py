"""One stage's part of a model that is not a Sequential: all its code, and some of its weights."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mini_lib.pipeline.autosplit.attribute_writes import noting_writes, undoing
from mini_lib.pipeline.autosplit.tape import (
    SAME_PATH,
    Absent,
    CutError,
    Result,
    Route,
    Tape,
    flags_of,
    is_integer,
)
from mini_lib.pipeline.checkpoint.names import tensors_of
from mini_lib.pipeline.layer_state import detached_attributes
from mini_lib.tree import Skeleton, map_leaves, map_tensors, tensors_in


class Handover(NamedTuple):
    """What crosses a cut."""

    inputs: Any  # the model's inputs that are integers. The others are on the tape.
    steps: Skeleton
    values: dict[Result, Tensor]  # those that are needed after the cut, by their origins


class StageModule(nn.Module):
    """Runs the blocks' calls from `start` up to `stop`, and the code after each. Its tensors keep the model's names."""

    model: nn.Module
    _undo: ExitStack | None = None  # takes back the writes of the forward pass that is running
    training = property(lambda self: self.model.training, lambda self, mode: None)

    def __init__(self, model: nn.Module, route: Route, start: int, stop: int) -> None:
        super().__init__()
        vars(self)["model"] = model  # not as a child, or all its weights would count as this stage's
        self.route, self.start, self.stop = route, start, stop
        self.blocks = route.order[start:stop]
        self.names = set().union(*(route.tensors[clock] for clock in range(start + (start > 0), stop + 1)))
        self.outer = outer_modules(model, route)
        self.prefixes = tuple(f"{block}." for block in self.blocks)

    def forward(self, value: Any, inputs: Any = None) -> Any:
        """Take the model's inputs or a `Handover`, and return the next `Handover` or the model's output.

        `inputs` replace those in the handover. That is how the last stage gets the labels, if the model finds its loss.
        """
        if inputs is None:
            inputs = value.inputs if self.start else value
        if flags := flags_of(inputs) - self.route.flags:
            raise CutError(f"A batch has {flags.pop()}=True, and the sample had not. {SAME_PATH}")
        is_last = self.stop == len(self.route.order)
        device = next((tensor.device for tensor in tensors_in(value)), None)
        tape = Tape(self.model, self.route, self.start, math.inf if is_last else self.stop, device)
        tape.foreign = {
            weight: name for name, weight in self.model.named_parameters() if not self._holds(name)
        }
        if self.start:
            tape.earlier, tape.played = iter(value.steps.tree), dict(value.values)
        with (
            nullcontext(self._undo) if self._undo else self.one_pass() as undo,
            noting_writes(self.model, self.outer, undo),
        ):
            output = tape.run(inputs)
        needed, tape.needed = tape.needed, {}
        if is_last:
            bypassed = set(map(id, tape.bypassed))
            return map_leaves(lambda _: None, output, (), lambda entry: id(entry) in bypassed)
        integers = map_tensors(lambda tensor: tensor if is_integer(tensor) else tensor.new_empty(0), inputs)
        return Handover(integers, Skeleton(tape.steps), needed)

    @contextmanager
    def one_pass(self) -> Iterator[ExitStack]:
        """Afterwards undo what the code between blocks has written to attributes, since every stage runs that code.

        A loss that runs inside this `with` can still read such an attribute, as in `loss + model.penalty`. What the
        loss itself writes is kept.
        """
        with undoing() as undo:
            undo.callback(setattr, self, "_undo", None)
            self._undo = undo
            yield undo
            buffers = [(table, key, table[key]) for table, key in self._loose("_buffers")]
        for table, key, buffer in buffers:
            table[key] = buffer

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, weight) for name, weight in self.model.named_parameters() if self._holds(name))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return ((name, buffer) for name, buffer in self.model.named_buffers() if self._holds(name))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """The modules that run in this stage."""
        own = {*self.outer, *_modules_in(self.model, self.blocks)}
        return ((name, module) for name, module in self.model.named_modules() if module in own)

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """All the model's modules, since `train` sets the mode of them all."""
        return self.model.modules()

    def get_submodule(self, target: str) -> nn.Module:
        return self.model.get_submodule(target)

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's `to` calls this. It moves only this stage's tensors."""
        for block in set(self.blocks):
            self.get_submodule(block)._apply(fn)
        for kind in ("_parameters", "_buffers"):
            for table, key in self._loose(kind):
                holder = nn.Module()
                vars(holder)[kind][key] = table[key]
                table[key] = vars(holder._apply(fn))[kind][key]
        return self

    def _holds(self, name: str) -> bool:
        return name in self.names or name.startswith(self.prefixes)

    def _loose(self, kind: str) -> list[tuple[dict[str, Any], str]]:
        """Where the parameters or the buffers are that are in none of this stage's blocks."""
        places = [name.rpartition(".") for name in self.names if not name.startswith(self.prefixes)]
        slots = [(getattr(self.get_submodule(path), kind), key) for path, _, key in places]
        return [(table, key) for table, key in slots if key in table]


def foreign_to(parts: Iterable[nn.Module]) -> set[Tensor]:
    """The tensors that a copy of these stages would drag along with the model, and that they have no use for."""
    everything, own = set[Tensor](), set[Tensor]()
    for part in parts:
        if isinstance(part, StageModule):
            everything.update(tensors_of(part.model).values())
            own.update(tensors_of(part).values())
    return everything - own


def copy_of(part: nn.Module, device: torch.device | None = None) -> nn.Module:
    """A copy of a stage to take measurements on. Weights on the meta device are replaced with random ones."""
    copies = detached_attributes([part])
    for tensor in foreign_to([part]):
        copies[id(tensor)] = Absent(
            tensor.shape, tensor.dtype, device or ("cpu" if tensor.is_meta else tensor.device)
        )
    for tensor in tensors_of(part).values():
        if tensor.is_meta:
            real = torch.zeros_like(tensor, device=device or "cpu")
            real = real if is_integer(real) else real.uniform_(0, 0.02)
            copies[id(tensor)] = (
                nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            )
    return copy.deepcopy(part, copies).to(device)


def outer_modules(model: nn.Module, route: Route) -> list[nn.Module]:
    """The modules that are in no block. Their forward methods are the code between blocks."""
    inner = _modules_in(model, route.blocks)
    return [module for module in model.modules() if module not in inner]


def _modules_in(model: nn.Module, blocks: Iterable[str]) -> set[nn.Module]:
    return {module for block in blocks for module in model.get_submodule(block).modules()}
