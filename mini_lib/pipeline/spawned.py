"""Workers in processes of their own, started and watched by the user's process."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from torch import nn

from mini_lib.comm.code import dumps_with_code
from mini_lib.pipeline.backend import Arguments, Backend, StageError
from mini_lib.pipeline.batches import Feed
from mini_lib.pipeline.plan import Plan
from mini_lib.pipeline.process import START_SECONDS, Crew
from mini_lib.pipeline.serve import FeedHandle, Server, torch_settings


class SpawnedBackend(Backend):
    """The workers start at the first command. After a failure or `close`, the next command starts new ones."""

    reads_ahead = True

    def __init__(self, plan: Plan, parts: Sequence[nn.Module], backend: str) -> None:
        super().__init__(plan, parts)
        self.backend = backend
        self.crew = Crew(Server.__module__, plan.world)
        self.feeds: dict[str, Feed] = {}
        self.kept: list[dict[str, Any]] = []  # the updaters' states at the last pull, for new workers
        self.launched_at: float | None = None  # until the new workers' first answers have been taken

    def pull(self) -> None:
        tensors, self.kept = dict(enumerate(self._collect("tensors"))), super().updaters()
        try:
            self._write(tensors)
        except KeyboardInterrupt:
            self._write(tensors)  # half a set of weights is worse than a late interrupt
            raise

    def updaters(self) -> list[dict[str, Any]]:
        self.kept = self.kept or super().updaters()
        return self.kept

    def load_updaters(self, states: Sequence[dict[str, Any]]) -> None:
        super().load_updaters(states)
        self.kept = list(states)

    def start(self) -> bool:
        if not self.crew.processes:
            payloads = [self._payload(rank) for rank in range(self.plan.world)]
            try:
                self.crew.start()
                self.launched_at = monotonic()
                for process, payload in zip(self.crew.processes, payloads, strict=True):
                    process.send("start", payload)
            except BaseException:
                self.close()
                raise
        return not self.launched_at or self.crew.has_reply() or monotonic() > self.launched_at + START_SECONDS

    def close(self) -> None:
        self.crew.stop()
        self.feeds = {}

    def _run(self, command: str, arguments: Arguments) -> list[Any]:
        try:
            self.start()
            if self.launched_at:
                self._await_start()
            for rank, process in enumerate(self.crew.processes):
                process.send(command, list(map(self._stand_in, arguments(rank))))
            return self._await_results(self.plan.timeout)
        except BaseException:
            self.close()
            raise

    def _await_start(self) -> None:
        self.launched_at = None
        self._await_results(max(self.plan.timeout, START_SECONDS))
        if self.kept:
            super().load_updaters(self.kept)

    def _payload(self, rank: int) -> bytes:
        parts = {index: self.parts[index] for index in self.plan.stages_of(rank)}
        hooked = [name for part in parts.values() for name, p in part.named_parameters() if p._backward_hooks]
        if hooked:
            raise ValueError(
                f"model's parameter {hooked[0]!r} has a gradient hook, which cannot follow it to a process. "
                'Register the hook in the optimizer function, or use backend="local".'
            )
        settings = torch_settings(self.plan.world)
        try:
            return dumps_with_code((self.plan, parts, self.backend, settings))
        except Exception as error:
            raise TypeError(
                f"model, loss_fn, optimizer and lr_scheduler must be sent to {self.plan.name_of(rank)}, but one "
                f'holds something that cannot be pickled ({error}). Take that out, or use backend="local".'
            ) from error

    def _stand_in(self, argument: Any) -> Any:
        if not isinstance(argument, Feed):
            return argument
        handle = FeedHandle(f"feed-{id(argument)}")
        self.feeds[handle.topic] = argument
        return handle

    def _await_results(self, timeout: float) -> list[Any]:
        """Feed rank 0 and watch all the workers, until each has answered."""
        results: dict[int, Any] = {}
        statuses: dict[int, tuple[int, str]] = {}
        knock_on = None  # a broken connection, whose cause should come soon
        last_progress = monotonic()
        while len(results) < self.plan.world:
            if (reply := self.crew.receive(timeout=min(1, timeout / 4))) is None:
                if knock_on or monotonic() - last_progress > timeout:
                    raise knock_on or self._timed_out(statuses, results)
                self.crew.send_all("status")
                continue
            rank, topic, content = reply
            if topic == "status":
                unchanged = rank in statuses and statuses[rank][0] == content[0]
                statuses[rank] = content
                if unchanged:
                    continue
            elif topic in self.feeds:
                self._feed(topic, count=content)
            elif topic == "done":
                results[rank] = content
            elif topic == "died":
                raise self._died(rank, exit_code=content)
            else:
                knock_on = StageError(f"{content[0] or self.plan.name_of(rank)} failed with {content[1]}")
                if topic == "failed":
                    raise knock_on
            last_progress = monotonic()
        return [results[rank] for rank in range(len(results))]

    def _feed(self, topic: str, count: int) -> None:
        batches = [self.feeds[topic]()]
        while len(batches) < count and batches[-1] is not None:
            batches.append(self.feeds[topic]())
        self.crew.processes[0].send(topic, batches)
        if batches[-1] is None:
            del self.feeds[topic]

    def _died(self, rank: int, exit_code: int) -> StageError:
        hint = " It was killed, perhaps for want of memory." if exit_code == -9 else ""
        return StageError(f"The process of {self.plan.name_of(rank)} died with exit code {exit_code}.{hint}")

    def _timed_out(self, statuses: dict[int, tuple[int, str]], results: dict[int, Any]) -> StageError:
        lines = [
            f"- {self.plan.name_of(rank)} {statuses[rank][1] if rank in statuses else 'does not answer'}"
            for rank in range(self.plan.world)
            if rank not in results
        ]
        headline = f"Timed out: no stage has finished an action for {self.plan.timeout:g} s."
        return StageError(
            "\n".join([headline, *lines, "If an action really takes that long, raise timeout."])
        )
