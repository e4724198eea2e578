"""Refuse state that the code between blocks carries from one forward pass to the next.

Every stage runs that code, and then undoes what it has written to attributes. So such state could not be kept.
"""

from collections.abc import Container
from numbers import Number

from torch import Tensor, nn

from mini_lib.pipeline.autosplit.stage_module import outer_modules
from mini_lib.pipeline.autosplit.tape import CutError, Route
from mini_lib.pipeline.layer_state import plain_attributes
from mini_lib.tree import leaves_in, tensors_in


class Attributes:
    """The numbers and tensors in the plain attributes of the modules outside the blocks, at one moment."""

    def __init__(self, model: nn.Module, route: Route) -> None:
        self.numbers: dict[str, str] = {}  # as text, in which NaN equals itself
        self.tensors: set[tuple[str, Tensor, int]] = set()  # each with the count of the writes to it
        outer = set(outer_modules(model, route))
        for path, module in model.named_modules():
            for key, value in plain_attributes(module).items() if module in outer else ():
                name = f"{path}.{key}".lstrip(".")
                self.numbers[name] = repr(leaves_in(value, Number))
                self.tensors |= {(name, tensor, tensor._version) for tensor in tensors_in(value)}

    def refuse_new_numbers(self, later: "Attributes") -> None:
        for name, numbers in later.numbers.items():
            if numbers != self.numbers.get(name, "[]"):
                raise _refusal(name)

    def refuse_carried_tensors(
        self, later: "Attributes", used: Container[int], from_data: Container[Tensor]
    ) -> None:
        """Refuse a tensor that a pass has used and changed. A cache that follows from shapes is simply made again."""
        for name, tensor, version in self.tensors:
            if id(tensor) in used and (tensor in from_data or (name, tensor, version) not in later.tensors):
                raise _refusal(name)


def _refusal(name: str) -> CutError:
    return CutError(
        f"The model's attribute {name!r} changes from one forward to the next, or carries what one has computed to "
        "the next, and the stages could not keep it in step. Make it a buffer, or move it into a module with weights."
    )
