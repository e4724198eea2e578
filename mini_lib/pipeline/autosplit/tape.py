"""Run one stage's part of a model's own forward method.

A forward method calls *blocks*, the modules that hold weights, and runs some code between them. A *step* is one call of
a block, or one tensor op in the code between blocks. Every stage runs the method from its first line, and the steps
that an earlier stage has taken are played back from the tape that it has sent:

                 embed     x + positions    block 0    block 1    head
    stage 0      runs      runs             runs       stops
    stage 1      played    played           played     runs       runs

A step that is played does no arithmetic. It returns the real tensor if that is needed after the cut, and otherwise an
`Absent` one. So each number, random or not, is computed once. The exceptions are masks and positions, which are
integers that follow from the inputs. They are called *free*, and each stage makes its own.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from mini_lib.pipeline.loss.reduction import LossWatcher, passing_l1_weight
from mini_lib.tree import leaves_in, map_leaves, map_tensors, tensors_in

METADATA = {
    "size",
    "dim",
    "ndimension",
    "numel",
    "__len__",
    "is_floating_point",
    "is_complex",
    "element_size",
}
VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}  # the attributes that are no metadata
RANDOM = {"randint", "randint_like", "randperm", "random_", "bernoulli_"}  # other draws give floats
SAME_PATH = "Give a sample= that takes the path of your batches, or lay the model out as an nn.Sequential."

# A step's name: the clock, its block or function, and how often that has been called at this clock
Name = tuple[int, str, int]
# One of a step's tensors: the step's name, and the tensor's place in its result
Result = tuple[int, str, int, int]
Step = tuple[Name, int, Any]  # its name, a hash of the plain numbers that led up to it, and its result


class CutError(ValueError):
    """The model cannot be cut safely."""


class Stop(BaseException):
    """The next stage's first block has been reached."""


class Absent(Tensor):
    """A tensor that another stage has. Its shape is known here, and any use of its values is an error."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: torch.dtype, device: Any, requires_grad: bool = False) -> "Absent":
        made: Any = Tensor._make_wrapper_subclass
        return made(cls, shape, dtype=dtype, device=device, requires_grad=requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise CutError(
            f"{func} needs a tensor or a weight that is on another stage. It was not used here on the sample, and "
            f"loss_fn and hooks can use only what a stage is given. {SAME_PATH}"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent{tuple(self.shape)}"


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor on the tape. Several steps may return one tensor, and its `origin` is the first."""

    origin: Result
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


@dataclass
class Route:
    """What tracing the model has found. The *clock* counts the calls of blocks that a forward pass has begun."""

    blocks: list[str]
    entry: str  # the attribute by which a block's calls are caught: with its hooks, or inside them
    flags: set[str]  # the keywords that were True
    order: list[str] = field(default_factory=list)  # the blocks, in the order of their calls
    last_use: dict[Result, int] = field(default_factory=dict)  # the clock at which each result is last used
    tensors: dict[int, set[str]] = field(default_factory=dict)  # the weights and buffers used at each clock
    cuts: list[int] = field(default_factory=list)  # how many calls may come before a cut
    is_complete: bool = True  # whether every weight and buffer was used. The last stage gets any others.
    obstacle: str = ""  # what rules out the most cuts


class Tape(TorchFunctionMode):
    """Watches one forward pass, in which this stage runs the calls from `start` up to `stop`."""

    def __init__(
        self, model: nn.Module, route: Route, start: int = 0, stop: float = math.inf, device: Any = None
    ) -> None:
        self.model, self.route, self.start, self.stop, self.device = model, route, start, stop, device
        self.clock = 0
        self.inside = False  # whether a block is running
        self.steps: list[Step] = []
        self.origins = WeakIdKeyDictionary()  # of the tensors on the tape
        self.needed: dict[Result, Tensor] = {}  # by later stages
        self.earlier: Iterator[Step] = iter(())  # the steps that the previous stage has sent
        self.played: dict[Result, Tensor] = {}  # its tensors, and `Absent` ones for those that it has kept
        self.bypassed: list[Any] = []  # such as a cache, which the played blocks would have filled
        self.foreign: dict[Tensor, str] = {}  # the weights of other stages
        self._seen: Counter[tuple[int, str]] = Counter()
        self._hash = 0
        self._buffers = set(model.buffers())

    def run(self, inputs: Any) -> Any:
        """Run the forward pass. Returns the model's output, or None if the next stage takes over."""
        output = None
        with ExitStack() as undo:
            undo.callback(self.played.clear)
            undo.callback(setattr, self, "inside", True)  # a checkpointed block may keep hold of `call`
            for name in self.route.blocks:
                undo.enter_context(self._catching(name))
            if hooks := saved_tensors_hooks_in_force():
                undo.enter_context(saved_tensors_hooks(partial(_pack, hooks[0]), partial(_unpack, hooks[1])))
            if isinstance(inputs, Mapping):
                # The tape knows the inputs by their place, which must not depend on how the dict was built.
                inputs = {key: inputs[key] for key in sorted(inputs, key=str)}
            with suppress(Stop), passing_l1_weight(), self:
                output = call_model(self.model, map_tensors(_own, inputs))
        self.keep(output)  # in case the pass has skipped all the later stages' blocks
        return output

    def call(self, block: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """This runs in place of each block's own call."""
        if self.inside:
            return forward(*args, **kwargs)
        self.clock = self.place_of(block) + 1
        if self.clock > self.stop:
            self.keep((args, kwargs))
            raise Stop
        if self.playing:
            self.bypassed += filter(_is_opaque, (*args, *kwargs.values()))
        try:
            self.inside = True
            return self.run_block(block, forward, args, kwargs)
        finally:
            self.inside = False

    def run_block(self, block: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Let a block run unwatched, at full speed. The last block may compute the loss, so that is still watched."""
        watchers = (Tape,) if self.clock == len(self.route.order) else (Tape, LossWatcher)
        with ExitStack() as undo:
            while isinstance(_get_current_function_mode(), watchers):
                undo.enter_context(_pop_mode_temporarily())
            return self.step(block, self.operands(args, kwargs), partial(forward, *args, **kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, name = partial(func, *args, **kwargs or {}), name_of(func)
        if self.inside or name is None:
            return run()
        operands = self.operands(args, kwargs)
        if name in RANDOM or not all(map(self.is_free, operands)):
            return self.step(name, operands, run)
        result = run()
        return (
            result if all(map(is_integer, tensors_in(result))) else self.step(name, operands, lambda: result)
        )

    def step(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run one step and note it on the tape, or play it back if an earlier stage has run it."""
        self._seen[self.clock, label] += 1
        name = self.clock, label, self._seen[self.clock, label]
        earlier = next(self.earlier, None)
        if (earlier and earlier[:2]) != ((name, self._hash) if self.playing else None):
            raise CutError(
                f"{self.place()}, the model's forward does not do in this stage what it did in the one before "
                f"({label}). It may draw from a generator that is not torch's, read a clock, or use a cache that is "
                "not an attribute. Draw with torch, or move that code into a module with weights."
            )
        if earlier:
            result = map_leaves(self._play, earlier[2], Ref)
        elif foreign := self.foreign.keys() & operands:
            raise CutError(
                f"{self.place()}, the model uses {self.foreign[foreign.pop()]!r}, which is on another stage. "
                f"{SAME_PATH}"
            )
        else:
            result = run()
            # A free tensor that is handed back must stay free under its old name, as it will in later stages.
            if free := set(filter(self.is_free, operands)).intersection(tensors_in(result)):
                result = map_tensors(lambda tensor: tensor.detach() if tensor in free else tensor, result)
        for index, tensor in enumerate(tensors_in(result)):
            self.origins.setdefault(tensor, (*name, index))
            # A tensor that tracing never saw is sent on, to be safe.
            if self.route.last_use.get((*name, index), math.inf) > self.stop:
                self.keep(tensor)
        self.steps.append(earlier or (name, self._hash, map_tensors(self._ref, result)))
        return result

    @property
    def playing(self) -> bool:
        return self.start > 0 and self.clock <= self.start

    def keep(self, value: Any) -> None:
        """Have the tensors in `value` sent to the next stage."""
        for tensor in tensors_in(value):
            if tensor in self.origins and not isinstance(tensor, Absent):
                self.needed[self.origins[tensor]] = tensor

    def is_free(self, tensor: Tensor) -> bool:
        is_state = tensor in self._buffers or isinstance(tensor, (nn.Parameter, Absent))
        return is_integer(tensor) and not is_state and tensor not in self.origins

    def operands(self, args: Any, kwargs: Any) -> list[Tensor]:
        """The tensors among the arguments. Plain numbers go into a hash, by which two stages see that they agree."""
        leaves = leaves_in((args, kwargs), (Tensor, Number, slice))
        bounds = [bound for leaf in leaves if isinstance(leaf, slice) for bound in (leaf.start, leaf.stop)]
        numbers = [leaf for leaf in leaves + bounds if isinstance(leaf, Number) and leaf == leaf]
        self._hash = hash((self._hash, *numbers)) if numbers else self._hash
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def place_of(self, block: str) -> int:
        """The place of this call in the traced order. A pass may skip calls, such as those made only in training."""
        try:
            return self.route.order.index(block, self.clock)
        except ValueError:
            raise CutError(
                f"The order of the model's calls varies. {self.place()}, it calls {block!r}, which it did not do "
                "there on the sample. Move the code that chooses, with all that it chooses from, into one module "
                "of an nn.ModuleList. For a loop over time, give the longest sequence as sample=."
            ) from None

    def place(self) -> str:
        return f"After {self.route.order[self.clock - 1]!r}" if self.clock else "At its start"

    @contextmanager
    def _catching(self, name: str) -> Iterator[None]:
        """Send the calls of this block to `call`, along with the real method."""
        block, entry = self.model.get_submodule(name), self.route.entry
        own = vars(block).get(entry)
        try:
            vars(block)[entry] = partial(self.call, name, getattr(block, entry) or block._call_impl)
            yield
        finally:
            vars(block)[entry] = own
            if own is None:
                del vars(block)[entry]

    def _ref(self, tensor: Tensor) -> Ref:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Ref(self.origins[tensor], shape, tensor.dtype, tensor.requires_grad)

    def _play(self, ref: Ref) -> Tensor:
        if ref.origin not in self.played:
            self.played[ref.origin] = Absent(ref.shape, ref.dtype, self.device, ref.requires_grad)
        return self.played[ref.origin]


def is_sequential(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def call_model(model: nn.Module, inputs: Any) -> Any:
    """A dict holds the model's keyword arguments and a tuple its positional ones, unless it is a Sequential."""
    if isinstance(inputs, Mapping) and not is_sequential(model):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) and not is_sequential(model) else model(inputs)


def flags_of(inputs: Any) -> set[str]:
    """The keywords that are True. They may send the forward pass down another path."""
    return {key for key in inputs if inputs[key] is True} if isinstance(inputs, Mapping) else set()


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def name_of(func: Any) -> str | None:
    """The name of a torch function, or None if it reads no values."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
        return name if name in VIEWS else None
    return None if name in METADATA else name


def saved_tensors_hooks_in_force() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """What a recomputation or a profile does to saved tensors is no step of the model's."""
    with torch._C.DisableTorchFunction():
        return tensor if isinstance(tensor, Absent) else pack(tensor)


def _unpack(unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    return packed if isinstance(packed, Absent) else unpack(packed)


def _own(tensor: Tensor) -> Tensor:
    """Copy an input of integers, since the model may write to it and the next stage needs it too."""
    return tensor.clone() if is_integer(tensor) else tensor.detach()


def _is_opaque(value: Any) -> bool:
    """Whether `value` is an object whose contents the tape cannot see, such as a key-value cache."""
    return hasattr(value, "__dict__") and not callable(value) and not tensors_in(value)
