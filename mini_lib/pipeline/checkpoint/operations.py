"""Save, load and export a run, wherever its state is: in the user's process, or in the workers alone."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mini_lib.files import replacing
from mini_lib.interrupts import uninterrupted
from mini_lib.pipeline.audit import find_ties
from mini_lib.pipeline.batches.position import DataPosition
from mini_lib.pipeline.checkpoint import archive
from mini_lib.pipeline.checkpoint import content as checkpoint
from mini_lib.pipeline.checkpoint.adapters import adapter_state
from mini_lib.pipeline.checkpoint.export import export_adapter, export_model
from mini_lib.pipeline.checkpoint.frozen import checksums, checksums_of_unchanged
from mini_lib.pipeline.checkpoint.regroup import Groups
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.driver import Driver
from mini_lib.pipeline.layer_state import read_state, write_state
from mini_lib.pipeline.layout import Layout
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.tree import map_tensors


def save(driver: Driver, path: Path, setup: dict[str, Any], extra: Any) -> None:
    """Write a temporary file, have the workers add any tensors that they alone hold, and then move it to `path`."""
    backend = driver.backend

    def begin() -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = finishing.enter_context(replacing(path))
        archive.write(file, content)
        return Path(file.name)

    with uninterrupted(), ExitStack() as finishing:
        driver.check_not_lost()
        if driver.has_only_copy_in_workers() and not driver.has_same_structure():
            driver.check_not_working()
            # The change cannot reach the workers, and must not cost their updates.
            content = _state(driver, setup | driver.as_built.description)
        else:
            content = _current_state(driver, setup)
        base = _collect(driver, partial(checksums_of_unchanged, base=driver.config.base))
        for name in base:
            del content["model"][name]
        content |= {"base": base, "constants": driver.as_built.constants(), "extra": extra}
        if backend.once(path.exists):
            _check_finite(driver, path)
        unfinished = backend.once(begin)
        if driver.config.model_is_on_meta:
            backend.in_turn(checkpoint.add_stage, [(unfinished, base)] * len(backend.parts))
        backend.once(finishing.close)
        driver.note_saved()


def load(driver: Driver, layout: Layout, path: Path, setup: dict[str, Any]) -> Any:
    """Load all of the file or, if any of it is wrong, none. Returns its `extra`."""
    backend, is_on_meta = driver.backend, driver.config.model_is_on_meta
    content = backend.once(lambda: checkpoint.read_file(path, in_outline=is_on_meta))
    damaged = ValueError(f"{path} is damaged, and nothing was loaded. Load another copy.")
    with uninterrupted():
        before = _current_state(driver, setup)
        try:
            content = checkpoint.adapted(path, content, before, partial(_groups_on, layout, driver.config))
            position = content["bookmark"] and DataPosition(**content["bookmark"])
            torch.Generator().set_state(content["random"])
            # A buffer that neither run has changed stays as this model was built.
            for name in set(driver.as_built.constants()).intersection(content["constants"]):
                content["model"].pop(name, None)
        except (LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise damaged from error
        for name, found in _collect(driver, partial(checksums, names=content["base"])).items():
            if found != content["base"][name]:
                raise ValueError(
                    f"{path} was trained on another base model: the frozen weight {name!r} has other values here. "
                    "The file leaves out such weights, so pass the same weights= as when it was saved."
                )
        if is_on_meta:
            backend.lost = backend.has_changed_weights = True  # until all stages have their part
            backend.in_every_replica(
                checkpoint.load_stage, [(path, content["model"], stage) for stage in content["stages"]]
            )
            backend.lost = False
            backend.pull(paused=False)
        else:
            for name in content["base"]:  # they stay as they are, so they need no copy
                before["model"].pop(name, None)
            before = map_tensors(lambda tensor: tensor.to("cpu", copy=True), before)
            try:
                _write(driver, content)
            except Exception as error:
                _write(driver, before)
                raise damaged from error
        driver.seed, driver.position = content["seed"], position
        driver.updates = driver.updates_on_disk = content["updates"]
        torch.set_rng_state(content["random"])
    return content["extra"]


def export(driver: Driver, folder: Path, merge: bool) -> None:
    model, backend = driver.model, driver.backend
    if folder.resolve() in {source.path.parent.resolve() for source in driver.config.base.values()}:
        raise FileExistsError(
            f"{folder} holds the frozen weights that checkpoints leave out. Give export another folder."
        )
    with uninterrupted():
        driver.check_not_lost()
        driver.check_structure()
        driver.catch_up()
        driver.set_optimizer_mode("eval")
        if driver.config.model_is_on_meta:
            driver.push()
        if backend.once(lambda: any(folder.glob("*.safetensors"))):
            _check_finite(driver, folder)
        if getattr(model, "peft_config", None) and not merge:
            export_adapter(model, _values_of(adapter_state(model), driver), backend, folder)
        else:
            export_model(model, backend, folder)
        driver.note_saved()


def _values_of(tensors: dict[str, Tensor], driver: Driver) -> dict[str, Tensor]:
    """Copy some of the model's tensors. The parameters come from wherever they are."""
    names: dict[Tensor, str] = {weight: name for name, weight in driver.model.named_parameters()}
    wanted = set(map(names.get, tensors.values()))
    values = _collect(
        driver, lambda weights: {name: weights[name].data.cpu() for name in weights.keys() & wanted}
    )
    return {key: values.get(names.get(tensor, ""), tensor).clone() for key, tensor in tensors.items()}


def _collect(driver: Driver, function: Callable[[Mapping[str, Tensor]], dict[str, Any]]) -> dict[str, Any]:
    """Call `function` on the model's parameters where they are, and join the dicts that it returns."""
    if not driver.config.model_is_on_meta:
        return function(dict(driver.model.named_parameters()))
    return reduce(or_, driver.backend.read(lambda stage: function(stage.weights.owned)))


def _check_finite(driver: Driver, path: Path) -> None:
    """A run that has diverged must not replace what may be its only good copy."""
    for name, is_finite in _collect(driver, _are_finite).items():
        if not is_finite:
            raise ValueError(
                f"The weight {name!r} is NaN or infinite, so {path} is left as it was. Load that to go back, or "
                "give another path to keep these weights too."
            )


def _are_finite(weights: Mapping[str, Tensor]) -> dict[str, bool]:
    return {name: bool(weight.isfinite().all()) for name, weight in weights.items() if weight.requires_grad}


def _groups_on(layout: Layout, config: Config, sizes: list[int]) -> list[Groups]:
    """The names in each stage's parameter groups, if the model were cut into stages of these sizes."""
    parts = layout.split(sizes)
    config = replace(config, ties=find_ties(parts))
    return [
        MonitoredStage(part, index, config.devices[0], config).names_by_group()
        for index, part in enumerate(parts)
    ]


def _current_state(driver: Driver, setup: dict[str, Any]) -> dict[str, Any]:
    """`_state`, once the user's model and the stages have each other's changes."""
    driver.check_structure()
    driver.catch_up()
    if driver.config.model_is_on_meta:
        driver.push()
    return _state(driver, setup | checkpoint.describe(driver.model))


def _state(driver: Driver, setup: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds. Tensors that only the workers have are on the meta device."""
    stages: Any
    if driver.config.model_is_on_meta:
        layers, stages = zip(*driver.backend.read(checkpoint.outline_of), strict=True)
        model = reduce(or_, layers)
    else:
        model = map_tensors(Tensor.detach, read_state(driver.model))
        stages = driver.backend.stage_states()
    return {
        "format": checkpoint.FORMAT,
        "version": checkpoint.VERSION,
        "setup": setup,
        "model": model,
        "stages": list(stages),
        "seed": driver.seed,
        "updates": driver.updates,
        "random": torch.get_rng_state(),  # by which a DataLoader shuffles
        "bookmark": driver.position and asdict(driver.position),
    }


def _write(driver: Driver, state: dict[str, Any]) -> None:
    driver.backend.load_stage_states(state["stages"])
    write_state(driver.model, state["model"])
