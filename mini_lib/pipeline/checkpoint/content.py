"""What a checkpoint holds: plain data, with a format name and a version. `archive` is the file itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Number
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.pipeline.checkpoint import archive
from mini_lib.pipeline.checkpoint.frozen import checksums
from mini_lib.pipeline.checkpoint.names import non_persistent_buffers
from mini_lib.pipeline.checkpoint.regroup import Groups, State, groups_in, name_parameters, regrouped
from mini_lib.pipeline.layer_state import EXTRA_STATE, write_state
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.tree import map_tensors, tensors_in

FORMAT = "mini_lib.pipeline"
VERSION = 4
FIELDS: dict[str, Any] = {
    "setup": dict,
    "model": dict,
    "base": dict,
    "constants": list,
    "stages": list,
    "seed": int,
    "updates": int,
    "random": Tensor,
    "extra": object,
    "bookmark": (dict, NoneType),
}
# The first came with version 2, and the others with version 4.
LATER_FIELDS: dict[str, Any] = {"bookmark": None, "base": {}, "constants": []}
SAME_ON_ANY_CUTS = ("optimizer", "lr_scheduler", "predict")


class AsBuilt:
    """Remembers what a model was like when its pipeline was made."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.description = model, describe(model)
        self._checksums = self._buffer_checksums()

    def constants(self) -> list[str]:
        """The non-persistent buffers that are still as they were built, such as a table of rotary frequencies.

        They follow from the model's configuration, which may be another one when a checkpoint is loaded.
        """
        return sorted(name for name, _ in self._buffer_checksums().items() & self._checksums.items())

    def _buffer_checksums(self) -> dict[str, int]:
        non_persistent = non_persistent_buffers(self.model)
        dense = {
            name: buffer
            for name, buffer in self.model.named_buffers()
            if buffer in non_persistent and buffer.layout == torch.strided and not buffer.is_meta
        }
        return checksums(dense, dense)


def read_file(path: Path, in_outline: bool = False) -> dict[str, Any]:
    """Read and check a checkpoint of any version.

    An *outline* leaves the weights and the optimizers' state on the meta device, for `load_stage` to fetch.
    """
    content = archive.read(path, lazily=in_outline)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not from Pipeline.save. For plain weights, use model.load_state_dict.")
    if content.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')}, and this mini_lib reads up to {VERSION}. "
            "Upgrade mini_lib to load a newer file."
        )
    content = LATER_FIELDS | content
    for field, kind in FIELDS.items():
        if field not in content or not isinstance(content[field], kind):
            raise _lacking(path, repr(field))
    if content["bookmark"] and not isinstance(content["bookmark"].get("start"), int):
        raise _lacking(path, "'bookmark'")
    large = {field: content.pop(field) for field in ("model", "stages")}
    if in_outline:
        large = archive.addressed(path, large)
    elif any(tensor.is_meta for tensor in tensors_in(large)):
        with archive.fetching(path) as fetch:
            large = map_tensors(fetch, archive.addressed(path, large))
    return map_tensors(Tensor.clone, content) | large  # cloned, since the file may be mapped


def describe(model: nn.Module) -> dict[str, Any]:
    """What a file must share with a model to be loaded into it."""
    return {
        f"tensor {name}": _describe(tensor)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and not name.endswith(EXTRA_STATE)
    }


def adapted(
    path: Path,
    saved: dict[str, Any],
    current: Mapping[str, Any],
    groups_on: Callable[[list[int]], list[Groups]],
) -> dict[str, Any]:
    """Adapt `saved` to the stages of `current`. Refuses another model's file, and one that lacks a part.

    `groups_on` returns the parameter groups that the stages would have on other cuts.
    """
    theirs, ours = _requirements(saved), _requirements(current)
    for key in {**ours, **theirs}:
        if theirs.get(key) != ours.get(key):
            raise ValueError(
                f"{path} does not match this pipeline: {key} is {theirs.get(key)} in the file and {ours.get(key)} "
                "here. Build the model and its optimizer as they were when the file was saved."
            )
    stages = [{"masters": {}} | stage for stage in saved["stages"]]  # they came with version 4
    if saved["version"] < 3:  # it has the parameters by number
        for stage, groups in zip(stages, groups_on(saved["setup"]["stages"]), strict=True):
            if stage["setup"]["parameter groups"] != list(map(len, groups)):
                raise ValueError(
                    f"{path} has format version {saved['version']}, which loads only with its own parameter groups. "
                    "Build the optimizer as it was when the file was saved."
                )
            name_parameters(stage, groups)
    if list(map(groups_in, stages)) != list(map(groups_in, current["stages"])):
        stages = [regrouped(path, stages, fresh) for fresh in current["stages"]]
    for name in current["model"]:
        expected = ours.get(f"tensor {name}")
        if expected and name not in saved["base"] and _describe(saved["model"].get(name)) != expected:
            raise _lacking(path, f"tensor {name}")
    for index, fresh in enumerate(current["stages"]):
        if missing := fresh.keys() - stages[index].keys():
            raise _lacking(path, missing.pop())
    _check_types(path, stages, current["stages"], "stages")
    return saved | {"stages": stages}


def _requirements(content: Mapping[str, Any]) -> dict[str, Any]:
    """What must be equal in a checkpoint and in the pipeline that loads it."""
    required = {
        key: value
        for key, value in content["setup"].items()
        if key.startswith("tensor") and not key.endswith(EXTRA_STATE)
    }
    setups = [state["setup"] for state in content["stages"] if "optimizer" in state]
    for key in SAME_ON_ANY_CUTS:
        kinds = {kind for setup in setups for kind in str(setup[key]).split(" and ")}
        required[key] = " and ".join(sorted(kinds))
    return required


def _describe(tensor: Any) -> str | None:
    return f"{tuple(tensor.shape)} {tensor.dtype}" if isinstance(tensor, Tensor) else None


def _check_types(path: Path, saved: Any, current: Any, where: str) -> None:
    """Refuse a saved value of the wrong type. torch would load it, and fail at the next update."""
    kind = next((kind for kind in (dict, list | tuple, Number | Tensor) if isinstance(current, kind)), object)
    if saved is not None and not isinstance(saved, kind):
        raise _lacking(path, where)
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved.keys() & current.keys():
            _check_types(path, saved[key], current[key], f"{where}[{key!r}]")
    elif isinstance(saved, list) and isinstance(current, list):
        for index, (theirs, ours) in enumerate(zip(saved, current, strict=False)):
            _check_types(path, theirs, ours, f"{where}[{index}]")


def _lacking(path: Path, part: str) -> ValueError:
    return ValueError(f"{path} is damaged: it lacks a proper {part}. Load another copy.")


# The functions below run where a stage is, if no process holds the whole run.


def outline_of(stage: MonitoredStage) -> tuple[dict[str, Any], State]:
    return archive.outline((stage.layer_state(), stage.state_dict()))


def add_stage(stage: MonitoredStage, what: tuple[Path, Collection[str]]) -> None:
    path, left_out = what
    layers = {name: value for name, value in stage.layer_state().items() if name not in left_out}
    archive.add_tensors(path, {"model": layers, "stages": {stage.index: stage.state_dict()}})


def load_stage(stage: MonitoredStage, what: Sequence[Any]) -> None:
    path, model, state = what
    own, layers = stage.layer_state(), dict(stage.layers.named_modules())
    with archive.fetching(path) as fetch:
        for name, value in model.items():
            layer, _, attribute = name.rpartition(".")
            if name in own or (layer in layers and getattr(layers[layer], attribute, None) is None):
                write_state(stage.layers, {name: map_tensors(fetch, value)})
        stage.load_state_dict(state, fetch)
