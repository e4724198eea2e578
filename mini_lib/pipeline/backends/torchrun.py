"""Workers that a launcher has started: every process runs the user's program, and is one rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mini_lib.comm.base import PeerLostError, T
from mini_lib.devices import ForkedRng
from mini_lib.pipeline.audit import owners_of
from mini_lib.pipeline.backends.base import Backend, Rank, StageError, fill_stages, place, portable
from mini_lib.pipeline.backends.connect import connect_distributed, join_launched
from mini_lib.pipeline.backends.placement import where_they_are
from mini_lib.pipeline.backends.state_sync import shared_layer_state
from mini_lib.pipeline.batches.reader import BatchReader
from mini_lib.pipeline.config import Config
from mini_lib.pipeline.layer_state import read_state, write_state
from mini_lib.pipeline.monitoring import MonitoredStage
from mini_lib.pipeline.trace import Report


class TorchrunBackend(Backend):
    shares_clock = False  # the processes may be on several machines

    def __init__(self, config: Config, parts: Sequence[nn.Module], name: str) -> None:
        super().__init__(config, parts)
        join_launched(name, config.world)
        self.comm = connect_distributed(config, name, config.timeout)
        # Each process has built a model of its own, perhaps from another seed.
        for part, state in zip(parts, self.once(lambda: list(map(read_state, parts))), strict=True):
            write_state(part, state)
        fill_stages(config, parts, config.stages_of(self.comm.rank))
        self._move_to_devices()
        try:
            for index, device in config.stages_of(self.comm.rank).items():
                self.stages[index] = MonitoredStage(parts[index], index, device, config)
                self.stages[index].out_of_reach = owners_of(parts)
        finally:
            self._move_back()
        self.rank = Rank(config, self.comm, self.stages)

    def work(self, reader: BatchReader, until: float) -> list[Report]:
        with self._watching(), ForkedRng([self.config.device_of(self.comm.rank)]) as rng, torch.enable_grad():
            next_batch = partial(self.read_batch, reader, rng)
            report = self.comm.run(self.rank.workers[-1].work_and_report(next_batch, until))
        report.error = portable(report.error, self.rank.workers[-1].place_of_error)
        # Only rank 0 has read the batches, and all must stop alike.
        failure = reader.error and RuntimeError(f"Rank {self.comm.rank} stopped with {reader.error!r}")
        reports, failures = zip(*self.comm.gather((report, failure)), strict=True)
        if any(failures):
            reader.stop(next(filter(None, failures)))
        return list(reports)

    def call_each(self, method: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        if not self.rank.workers:
            self._move_to_devices()
        try:
            with self._watching():
                result = method(self.rank, *arguments[self.comm.rank])
        finally:
            if not self.rank.workers:
                self._move_back()
        return self.comm.gather(result)

    def pull(self, paused: bool) -> None:
        for index, state in enumerate(self.read(shared_layer_state)):
            if index not in self.stages:
                write_state(self.parts[index], state)
        super().pull(paused)

    def stage_states(self) -> list[dict[str, Any]]:
        return self.read(MonitoredStage.state_dict)

    def once(self, function: Callable[[], T]) -> T:
        outcome: tuple[Any, Exception | None] = None, None
        if self.comm.rank == 0:
            try:
                outcome = function(), None
            except Exception as error:
                outcome = None, error  # every process raises it, so that none waits for the others
        result, failure = self.comm.gather(outcome)[0]
        if failure is not None:
            raise failure
        return result

    def recover(self) -> int:
        self.rank.reset()
        self._move_back()
        return 0

    def _move_to_devices(self) -> None:
        """This rank's stages are on their devices only while they work, or the user's model would be left split."""
        devices, homes = self.config.stages_of(self.comm.rank), where_they_are(self.parts)
        self._homes = {index: homes[index] for index in devices}
        place(self.parts, devices)
        for index, stage in self.stages.items():
            stage.move_to(devices[index])

    def _move_back(self) -> None:
        place(self.parts, self._homes)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except PeerLostError as error:
            where = self.rank.workers[-1] if self.rank.workers else self.config.name_of(self.comm.rank)
            awaited = self.comm.waiting_for or "its sends to be received"
            raise StageError(f"{where} waits in vain for {awaited}: {error}") from error
