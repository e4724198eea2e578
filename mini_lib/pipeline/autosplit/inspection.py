"""One run of the whole model, which notes when each tensor is last used, and which cuts the model rules out.

A tape carries what blocks return, and what the code between them computes. If anything else passes from one call to a
later one, no cut may come between the two.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from mini_lib.devices import other_generators
from mini_lib.pipeline.autosplit.carried import Attributes
from mini_lib.pipeline.autosplit.tape import (
    CutError,
    Result,
    Route,
    Tape,
    is_integer,
    saved_tensors_hooks_in_force,
)
from mini_lib.pipeline.checkpoint.names import tensors_of
from mini_lib.tree import map_tensors, tensors_in

Obstacles = dict[range, str]  # the cuts that something rules out, and what that is


class Inspection(Tape):
    """A tape of the whole model, which also looks inside the blocks."""

    def __init__(self, model: nn.Module, route: Route, from_data: Any, first: bool) -> None:
        super().__init__(model, route)
        self.first = first  # whether this run finds the order of the calls
        self.from_data = from_data  # the tensors that depend on the inputs' values
        self.calls: list[str] = route.order if first else []  # so the first run fills in the order
        self.obstacles: Obstacles = {}
        self.touched: set[int] = set()  # the ids of all the tensors that were used
        self.outer_code_wrote_state = False  # whether code between blocks wrote to a weight or a buffer
        self._state = {tensor: name for name, tensor in tensors_of(model).items()}
        self._state_storages = set(map(_storage, self._state))
        self._results: dict[Result, Result] = {}  # the origin of every step's tensors
        self._last_use: dict[Result, int] = {}  # by origin
        self._pinned: list[Result] = []  # the tensors that were made inside an autograd.Function
        self._inner = WeakIdKeyDictionary()  # the clock at which a block made each of its own tensors
        self._sharing: dict[Any, set[Result]] = defaultdict(set)  # the tensors over each storage
        self._last_write: dict[Any, int] = {}  # the clock of the last write to each storage
        self._overwritten: dict[Any, int] = {}  # when a step wrote to the storage of a free tensor
        self._region: Any = None  # tells one checkpointed region from another
        self._generators = other_generators()

    def inspect(self, inputs: Any) -> Any:
        """Run the model, note the last uses in the route, and return the model's output."""
        inputs, old_buffers = map_tensors(Tensor.clone, inputs), dict(self.model.named_buffers())
        self._note_from_data(inputs)
        output = self.run(inputs)
        self.inside, self.clock = False, len(self.route.order)
        self._refuse_other_generators()
        buffers = dict(self.model.named_buffers())
        results = tensors_in(output) + [buffer for buffer in buffers.values() if buffer in self.origins]
        self._check_reads(results)
        self._note_uses(results + self._left_for_the_loss())
        for result, origin in self._results.items():
            self.route.last_use[result] = max(self._last_use[origin], self.route.last_use.get(result, 0))
        self._rule_out_cuts_through_shared_tensors()
        for name, buffer in old_buffers.items():
            if buffers.get(name, buffer) is not buffer or _storage(buffer) in self._last_write:
                clocks = [clock for clock, names in self.route.tensors.items() if name in names] or [0]
                reason = f"Several calls use the buffer {name!r}, and one changes it."
                self._rule_out(reason, min(clocks), max(clocks))
        return output

    def place_of(self, block: str) -> int:
        self._refuse_other_generators()
        self.calls.append(block)
        return super().place_of(block)

    def run_block(self, block: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operands = self.operands(args, kwargs)
        self._check_reads(operands)
        result = self.step(block, operands, partial(self._look_into, block, forward, args, kwargs))
        if list(map(id, operands)) != list(map(id, tensors_in((args, kwargs)))):
            self._rule_out(
                f"{block!r} changes a list or a dict that it is given. Have it return a new one.", self.clock
            )
        self._note_from_data(result)
        self._generators = other_generators()  # a block may draw from them
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, operands = partial(func, *args, **kwargs or {}), tensors_in((args, kwargs))
        self._check_reads(operands)
        if not self.inside:
            result = super().__torch_function__(func, types, args, kwargs)
            if any(tensor in self.from_data for tensor in _values_read(func, operands)):
                self._note_from_data(result)
            return result
        if getattr(func, "__name__", "") == "__get__":
            return run()
        result = self._watch(operands, run)
        self._inner.update(dict.fromkeys(set(tensors_in(result)) - set(operands), self.clock))
        return result

    def step(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        region = (saved_tensors_hooks_in_force() or [None])[0]
        if self.inside and region is not None and region is self._region:
            self._rule_out(
                f"{label!r} is checkpointed together with what comes before it. Checkpoint each block by itself, "
                "or use recompute=True.",
                self.clock - 1,
                self.clock,
            )
        self._region = region
        result = super().step(label, operands, partial(self._watch, operands, run))
        if label == "rand" and result.numel() == 1:
            # A choice by chance goes one way first, and then the other.
            result.fill_(0.99 if self.first else 0)
        if label == "register_hook" and operands[0] in self.origins:
            reason = f"{self.place()}, the model hooks an older tensor. Hook it where it is made."
            self._rule_out(reason, self.origins[operands[0]][0], self.clock)
        for index, tensor in enumerate(tensors_in(result)):
            origin = self._results[*self.steps[-1][0], index] = self.origins[tensor]
            self._sharing[_storage(tensor)].add(origin)
            self._last_use.setdefault(origin, self.clock)
            if not torch._C._is_fwd_grad_enabled():  # within a Function, which takes over its results
                self._pinned.append(origin)
        return result

    def _left_for_the_loss(self) -> list[Tensor]:
        """The tensors that the pass has left in attributes. They go to the last stage, unless that could cost a cut."""
        return [
            tensor
            for _, tensor, _ in Attributes(self.model, self.route).tensors
            if tensor in self.origins
            and self.origins[tensor] not in self._pinned
            and _storage(tensor) not in self._last_write
        ]

    def _look_into(self, block: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a block so that it will show if the block keeps a tensor for later.

        The block gets views of its inputs, and the rest of the model gets copies of its results. So all the tensors
        that the block or its hooks can keep are inner ones.
        """
        self._note_uses(list(tensors_of(self.model.get_submodule(block)).values()))
        given = filter(_is_dense, (*args, *kwargs.values()))
        originals = {tensor[...]: tensor for tensor in given if tensor in self.origins}
        views = {id(tensor): view for view, tensor in originals.items()}

        @cache
        def returned(tensor: Tensor) -> Tensor:
            if tensor in originals or tensor not in self._inner:
                return originals.get(tensor, tensor)
            copy = tensor.detach().requires_grad_(not is_integer(tensor)).clone()
            del self._inner[copy]
            return copy

        with torch.no_grad():
            result = forward(
                *(views.get(id(value), value) for value in args),
                **{key: views.get(id(value), value) for key, value in kwargs.items()},
            )
        return map_tensors(returned, result)

    def _watch(self, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run an op or a block, and note which of its operands it has used and which it has written to."""
        versions = {tensor: tensor._version for tensor in operands if not tensor.is_inference()}
        result = run()
        self._note_uses(operands)
        for tensor, version in versions.items():
            if tensor._version != version:
                storage = _storage(tensor)
                self._last_write[storage] = self.clock
                self.outer_code_wrote_state |= not self.inside and storage in self._state_storages
                if self.is_free(tensor) and tensor not in self._inner:
                    self._overwritten[storage] = self.clock
        return result

    def _note_uses(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.touched.add(id(tensor))
            if tensor in self._state:
                self.route.tensors[self.clock].add(self._state[tensor])
            if tensor in self.origins:
                self._last_use[self.origins[tensor]] = self.clock

    def _note_from_data(self, value: Any) -> None:
        self.from_data.update(dict.fromkeys(tensors_in(value)))

    def _check_reads(self, tensors: list[Tensor]) -> None:
        """Rule out the cuts behind which a stage could not have these tensors, as they are not on the tape."""
        # A block may read what it has made or written itself.
        running: Any = self.clock if self.inside else None
        for tensor in tensors:
            written = self._overwritten.get(_storage(tensor), running) if self._overwritten else running
            if written != running:
                self._rule_out(
                    f"{self.place()}, the model uses token ids, a mask or a count into which it has written what it "
                    "computed or drew. Make a new tensor, as torch.where does. For a cache, set use_cache=False.",
                    written,
                )
            born = self._inner.get(tensor, running)
            if born != running and tensor not in self.origins:
                self._rule_out(
                    f"{self.place()}, the model uses a tensor that {self.route.order[born - 1]!r} has not returned, "
                    "but left in an attribute, a hook or a cache. Have it return that, or switch off the option "
                    "that collects it, such as output_attentions or output_router_logits.",
                    born,
                    running,
                )

    def _rule_out_cuts_through_shared_tensors(self) -> None:
        """These obstacles show only once every tensor's last use is known."""
        for origin in self._pinned:
            self._rule_out(
                f"An autograd.Function, or a reentrant checkpoint, runs {origin[1]!r}. Move the Function into a "
                "block, or pass use_reentrant=False.",
                origin[0],
                self._last_use[origin],
            )
        for storage, written in self._last_write.items():
            reach = 0  # the last use of the tensors so far
            for origin in sorted(self._sharing[storage]):
                self._rule_out(
                    "Two views of one tensor would cross the cut, and the model then writes to it. Clone one.",
                    origin[0],
                    min(reach, self._last_use[origin], written),
                )
                reach = max(reach, self._last_use[origin])

    def _rule_out(self, reason: str, start: int, stop: int | None = None) -> None:
        """Forbid the cuts between two clocks, or from one to the end. Cut n comes after the n-th call of a block."""
        if cuts := range(len(self.route.order))[max(start, 1) : stop]:
            self.obstacles.setdefault(cuts, reason)

    def _refuse_other_generators(self) -> None:
        if other_generators() != self._generators:
            raise CutError(
                f"{self.place()}, the model draws from Python's or numpy's random numbers between its modules, and "
                "each stage would draw others. Draw with torch, as in torch.rand(()).item(), or switch that option off."
            )


def _values_read(func: Any, operands: list[Tensor]) -> list[Tensor]:
    """The operands whose values an op reads, and not only their shapes and dtypes."""
    name = getattr(func, "__name__", "")
    if name.startswith("new_") or name.endswith("_like"):
        return operands[1:]
    return operands[:1] if name in ("to", "type_as") else operands


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _storage(tensor: Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if _is_dense(tensor) else id(tensor)
