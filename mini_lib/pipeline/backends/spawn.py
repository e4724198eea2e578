"""A process for each rank, started by the user's own. That one keeps the model, and reads the batches."""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mini_lib.comm import wire
from mini_lib.comm.base import Comm, T
from mini_lib.comm.code import dumps_with_code
from mini_lib.comm.shm import SharedMemoryComm
from mini_lib.devices import check_usable, is_accelerator
from mini_lib.interrupts import uninterrupted
from mini_lib.pipeline.audit import owners_of
from mini_lib.pipeline.autosplit.stage_module import foreign_to
from mini_lib.pipeline.autosplit.tape import Absent
from mini_lib.pipeline.backends.base import Backend, Rank, StageError, fill_stages, place, portable
from mini_lib.pipeline.backends.connect import LONGEST_TIMEOUT, connect_distributed, join_on_loopback
from mini_lib.pipeline.backends.module_globals import Globals, changed_globals, set_globals
from mini_lib.pipeline.backends.pool import START_SECONDS, WorkerPool
from mini_lib.pipeline.backends.server import Server
from mini_lib.pipeline.backends.settings import with_settings
from mini_lib.pipeline.backends.state_sync import (
    StateChanges,
    StateTracker,
    load_optimizer_state,
    shared_layer_state,
    shared_optimizer_state,
)
from mini_lib.pipeline.backends.user_code import UserCode
from mini_lib.pipeline.batches.microbatch import SplitBatch
from mini_lib.pipeline.batches.reader import BatchReader
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.layer_state import write_state
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.pipeline.trace import Report
from mini_lib.tree import tensors_in


class SpawnBackend(Backend):
    """The processes start at the first call. After a death, a time-out or `close`, the next call starts new ones."""

    def __init__(self, config: Config, parts: Sequence[nn.Module], name: str) -> None:
        super().__init__(config, parts)
        self.name = name
        self.pool = WorkerPool([config.name_of(rank) for rank in range(config.world)], StageError)
        self.stages = self.build_stages()
        self.trackers = list(map(StateTracker, self.stages.values()))
        states = [stage.updater_state() for stage in self.stages.values()]
        if any(tensor.is_meta for tensor in tensors_in(states)):
            raise ValueError(
                "optimizer makes its state as it is built, and on the meta device that has no values. Use one that "
                "makes it at its first step, as SGD and AdamW do."
            )
        self.digests: dict[int, bytes] = {}  # of each rank's code, as it was last sent
        self.known_globals: Globals = {}
        self.launched_at: float | None = None  # until the new processes' first answers have been taken

    def work(self, reader: BatchReader, until: float) -> list[Report]:
        for tracker in self.trackers:
            tracker.known = {}

        def next_frame() -> Any:
            try:
                return wire.to_bytes(reader())
            except Exception as error:  # it cannot be pickled, which is an error in the data like any other
                reader.stop(error)
                return wire.to_bytes(None)

        return self._run(_work, [(until,)] * self.config.world, next_frame)

    def check_sendable(self, value: Any) -> None:
        wire.to_bytes(value)

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        return self._run(_call, [(method, *own) for own in arguments])

    def pull(self, paused: bool) -> None:
        # In two messages, since a worker holds a copy of what it is sending.
        found = list(zip(self.read(shared_layer_state), self.read(shared_optimizer_state), strict=True))
        with uninterrupted():
            for tracker, (layers, optimizer) in zip(self.trackers, found, strict=True):
                with _on_the_host(tracker.stage.weights.trainable):
                    load_optimizer_state(tracker.stage, optimizer)
                write_state(tracker.stage.layers, layers)
                tracker.known = layers if paused else {}
                tracker.note()
            self.updates_behind = 0

    def changes(self) -> Any:
        """For each rank: its code if that has changed, the globals that have, and the changes to its stages."""
        self.start()
        states = super().changes()
        pickles = [
            self._pickle(rank, (self.config.loss_fn, code.read()), code.fixed_objects())
            for rank, code in enumerate(self.codes)
        ]
        values, changes = changed_globals(self.known_globals), []
        for rank, pickled in enumerate(pickles):
            self.codes[rank].list_holders()
            known, self.digests[rank] = self.digests.get(rank), hashlib.blake2b(pickled).digest()
            own_states = {index: states[index] for index in self.config.stages_of(rank)}
            changes.append((None if known == self.digests[rank] else pickled, values, own_states))
        return changes

    def push(self, changes: Any) -> Exception | None:
        error = next(filter(None, self._run(_apply_changes, changes)), None)
        if error:
            self.digests, self.known_globals = {}, {}
        return error or super().push(changes)

    def cancel_next_batch(self) -> None:
        for process in self.pool.processes[:1]:
            process.send("fit", None)

    def abandon(self) -> None:
        self.pool.abandon("The update was abandoned.")

    def load_stage_states(self, states: Sequence[dict[str, Any]]) -> None:
        with _on_the_host([weight for stage in self.stages.values() for weight in stage.weights.trainable]):
            super().load_stage_states(states)

    def recover(self) -> int:
        self.close()
        return 0

    def start(self) -> bool:
        if not self.pool.processes:
            ranks = range(self.config.world)
            self.codes = [UserCode(self._stages_of(rank).values()) for rank in ranks]
            self.digests, self.known_globals = {}, {}
            setup = self.config, self.name, RemovableHandle.next_id, self.lost
            payloads = [
                (self.config.stages_of(rank), self._pickle(rank, (*setup, self._stages_of(rank)), {}))
                for rank in ranks
            ]
            self.note()
            try:
                self.pool.start()
                self.launched_at = monotonic()
                self.pool.submit(with_settings(_set_up, self.config.world), payloads)
            except BaseException:
                self.close()
                raise
        return (
            not self.launched_at
            or not self.pool.inbox.empty()
            or monotonic() > self.launched_at + START_SECONDS
        )

    def close(self) -> None:
        self.lost |= self.config.model_is_on_meta and self.has_changed_weights
        self.pool.stop()

    def _run(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Sequence[Any]],
        reader: Callable[[], Any] | None = None,
    ) -> list[Any]:
        try:
            self.start()
            if self.launched_at:
                self.launched_at = None
                self.pool.results(max(self.config.timeout, START_SECONDS))
            self.pool.submit(with_settings(function, self.config.world), arguments)
            # A large stage is long on its way to the disk or back, and a time-out would lose it.
            return self.pool.results(
                math.inf if self.config.model_is_on_meta and not reader else self.config.timeout, reader
            )
        except BaseException:
            self.close()
            raise

    def _stages_of(self, rank: int) -> dict[int, MonitoredStage]:
        return {index: self.stages[index] for index in self.config.stages_of(rank)}

    def _pickle(self, rank: int, content: Any, fixed: dict[Any, Any]) -> bytes:
        """Pickle `content` for a rank, followed by the names of the model's weights that it refers to.

        The worker already has the `fixed` objects, so only their keys are sent. Other stages' tensors are left out.
        """
        owners, met = owners_of(self.parts), {}
        foreign = foreign_to(stage.layers for stage in self._stages_of(rank).values())
        keys = {id(value): key for key, value in fixed.items()}

        def reduce(value: Any) -> Any:
            if isinstance(value, Tensor) and value in owners and value not in foreign:
                met[value] = owners[value]
            if id(value) in keys:
                return _fixed_object, (keys[id(value)],)
            if isinstance(value, Tensor) and value in foreign:
                return Absent, (value.shape, value.dtype, self.config.device_of(rank))
            return NotImplemented

        try:
            kinds = {nn.Parameter, *map(type, foreign), *map(type, fixed.values())}
            return dumps_with_code((content, met), dict.fromkeys(kinds, reduce))
        except Exception as error:
            raise TypeError(
                f"model, loss_fn, optimizer and lr_scheduler must be sent to {self.config.name_of(rank)}, but one "
                f'holds something that cannot be pickled ({error}). Take that out, or use backend="local".'
            ) from error


@contextmanager
def _on_the_host(weights: Sequence[Tensor]) -> Iterator[None]:
    """torch loads an optimizer's state beside its weights. This process's copy of it must take no room on a GPU."""
    movable = partial(torch._has_compatible_shallow_copy_type, torch.empty(0))
    held = {weight: weight.data for weight in weights if is_accelerator(weight.device) and movable(weight)}
    try:
        for weight in held:
            weight.data = torch.empty((), dtype=weight.dtype).expand(weight.shape)
        yield
    finally:
        for weight, data in held.items():
            weight.data = data


# The functions below run in a worker process.

_fixed_objects: dict[Any, Any] = {}  # while code is being unpickled


def _keep_to(devices: Sequence[torch.device]) -> None:
    """Make the first device this process's current one, and unpickle there what came from other workers' GPUs.

    A pickled tensor returns to the device that it was on. With the user's model on cuda:0, every worker would
    otherwise start CUDA on that GPU, and put its stages there too.
    """
    for device in devices:
        check_usable(device)
    if devices[0].type == "cuda":
        torch.cuda.set_device(devices[0])
    allowed = {"cpu", "meta", *map(str, devices)}

    def restore(storage: Any, location: str) -> Any:
        if location in allowed:
            return None  # which leaves it to torch
        return torch.serialization.default_restore_location(storage, str(devices[0]))

    torch.serialization.register_package(1, tagger=lambda storage: None, deserializer=restore)


def _set_up(server: Server, devices: dict[int, torch.device], payload: bytes) -> None:
    _keep_to(list(devices.values()))
    (config, name, next_id, to_be_loaded, stages), _ = pickle.loads(payload)
    RemovableHandle.next_id += next_id  # or a new hook would take the place of one that has come along
    comm: Comm
    if name == "shm":
        comm = SharedMemoryComm(server.number, config.world, server.folder, config.device_of(server.number))
    else:
        join_on_loopback(server.folder, server.number, config.world)
        comm = connect_distributed(config, name, LONGEST_TIMEOUT)  # the parent keeps the time
    parts = {index: stage.layers for index, stage in stages.items()}
    fill_stages(config, parts, devices, before_load=to_be_loaded)
    place(parts, devices)
    for index, stage in stages.items():
        stage.move_to(devices[index])
    server.rank, server.code = Rank(config, comm, stages), UserCode(stages.values())


def _fixed_object(key: Any) -> Any:
    return _fixed_objects.get(key)


def _apply_changes(
    server: Server, code: bytes | None, values: Globals, states: dict[int, StateChanges]
) -> Exception | None:
    """Take on what `SpawnBackend.changes` has collected for this rank."""
    assert server.rank and server.code
    try:
        if code:
            _fixed_objects.update(server.code.fixed_objects())
            (vars(server.rank.config)["loss_fn"], attributes), owners = pickle.loads(code)
            _fixed_objects.clear()
            server.code.install(attributes)
            for stage in server.code.stages:
                stage.out_of_reach, stage.audited = owners, frozenset()
        set_globals(values)
        server.rank.write(lambda stage, changes: changes.apply(stage), states)
    except Exception as error:
        return portable(error, server.rank.config.name_of(server.number))
    return None


def _call(server: Server, method: Callable[..., T], *arguments: Any) -> T:
    return method(server.rank, *arguments)


def _work(server: Server, until: float) -> Report:
    assert server.rank is not None
    worker = server.rank.workers[-1]
    topic = "evaluation" if worker.run.evaluating else "fit"

    def next_batch() -> SplitBatch | None:
        if worker.program.batches == worker.run.first_batch:
            while server.has(topic):  # an earlier run has left it
                server.take(topic)
            server.reply("batch", topic)
        batch = server.take(topic)
        if batch is None or server.has(topic):  # a second message cancels the first
            return None
        server.reply("batch", topic)  # the parent reads the next one while this one runs
        return batch

    report = server.rank.comm.run(worker.work_and_report(next_batch, until))
    report.error = portable(report.error, worker.place_of_error)
    return report
