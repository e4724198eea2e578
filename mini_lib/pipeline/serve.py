"""The life of a worker process that a `Pipeline` has started: obey commands until the parent goes."""

import os
import pickle
import shutil
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import IO, Any, NamedTuple

import torch

from mini_lib.comm import wire
from mini_lib.comm.base import Comm, PeerLostError
from mini_lib.comm.shm import SharedMemoryComm
from mini_lib.comm.stream import read_frames, write_frame
from mini_lib.pipeline.backend import place
from mini_lib.pipeline.connect import LONGEST_TIMEOUT, connect_distributed, join_on_loopback, keep_to_own_core
from mini_lib.pipeline.dealing import Source
from mini_lib.pipeline.worker import Worker

SECONDS_AHEAD = 0.25
MOST_AHEAD = 32
BACKEND_FLAGS = [
    *("cudnn.deterministic", "cudnn.benchmark", "cudnn.conv.fp32_precision"),
    *("cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision"),
]


class FeedHandle(NamedTuple):
    """Stands in a command for a `Feed`, which stays in the parent."""

    topic: str  # of its batches, and of the requests for them


class RemoteFeed:
    """Asks for the next batches while these run. Asking interrupts the stage, so quick ones come many at a time."""

    def __init__(self, ask: Callable[[int], None]) -> None:
        self.deliveries: SimpleQueue[Any] = SimpleQueue()
        self._ask = ask
        self._batches: deque[Any] = deque()
        self._asked_at: float | None = None
        self._delivered = 0  # when it last asked

    def take(self) -> Any:
        if not self._batches:
            if self._asked_at is None:
                self._ask(1)
            self._batches += wire.from_bytes(self.deliveries.get())
            if self._batches[-1] is not None:
                self._ask(self._enough())
            self._asked_at, self._delivered = monotonic(), len(self._batches)
        return self._batches.popleft()

    def _enough(self) -> int:
        """The batches that will last `SECONDS_AHEAD` at the latest pace. The first few may only fill the pipe."""
        if self._asked_at is None:
            return 1
        lasting = int(SECONDS_AHEAD * self._delivered / max(monotonic() - self._asked_at, 1e-6))
        return max(1, min(lasting, 2 * len(self._batches), MOST_AHEAD))


def torch_settings(workers: int) -> Callable[[], None]:
    """A function that gives a worker those of this process's global settings that decide what it computes."""
    threads = max(1, torch.get_num_threads() // workers)
    flags = {path: attrgetter(path)(torch.backends) for path in BACKEND_FLAGS}
    return partial(
        _apply, threads, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), flags
    )


def _apply(threads: int, dtype: torch.dtype, deterministic: bool, flags: dict[str, Any]) -> None:
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    if deterministic:
        torch.use_deterministic_algorithms(True)
    for path, value in flags.items():
        if attrgetter(path)(torch.backends) != value:
            owner, _, name = path.rpartition(".")
            setattr(attrgetter(owner)(torch.backends), name, value)


class Server:
    def __init__(self, rank: int, folder: Path, replies: IO[bytes]) -> None:
        self.rank = rank
        self.folder = folder
        self.replies = replies
        self.reply_lock = threading.Lock()
        self.commands: SimpleQueue[Any] = SimpleQueue()
        self.feeds: dict[str, RemoteFeed] = {}
        self.worker: Worker | None = None

    @classmethod
    def main(cls, requests: IO[bytes], replies: IO[bytes]) -> None:
        server = cls(int(sys.argv[1]), Path(sys.argv[2]), replies)
        threading.Thread(target=server.listen, args=[requests], daemon=True).start()
        server.serve()

    def listen(self, requests: IO[bytes]) -> None:
        """Runs on a thread, so that it can report on a stage that is stuck, and notice that the parent has died.

        It unpacks nothing. A thread's tensors would come from a heap of its own, which training cannot reuse.
        """
        try:
            for topic, frame in read_frames(requests):
                if topic == "status":
                    self.reply("status", self.status())
                elif topic in self.feeds:
                    self.feeds[topic].deliveries.put(frame)
                else:
                    self.commands.put((topic, frame))
                del frame  # it may be as large as the stage, and the next may be long in coming
        except Exception as error:
            self.report(error)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            os._exit(1)

    def serve(self) -> None:
        while True:
            try:
                self.reply("done", self.obey(*self.next_command()))
            except BaseException as error:  # stay alive, or the other stages would report errors of their own
                self.report(error)

    def next_command(self) -> tuple[str, Any]:
        command, frame = self.commands.get()
        return command, wire.from_bytes(frame)

    def obey(self, command: str, arguments: Any) -> Any:
        if self.worker is None:
            return self.start(*pickle.loads(arguments))
        arguments = [self.source(a.topic) if isinstance(a, FeedHandle) else a for a in arguments]
        return self.worker.comm.run(self.worker.perform(command, *arguments))

    def start(self, plan: Any, parts: Any, backend: str, apply_settings: Callable[[], None]) -> None:
        apply_settings()
        comm: Comm
        if backend == "shm":
            comm = SharedMemoryComm(self.rank, plan.world, self.folder, plan.home_of(self.rank))
        else:
            keep_to_own_core(self.rank, plan.world)
            join_on_loopback(self.folder, self.rank, plan.world)
            comm = connect_distributed(plan, backend, LONGEST_TIMEOUT)  # the parent keeps the time
        place(parts, plan, plan.replica_of(self.rank))
        self.worker = Worker(plan, comm, parts)

    def source(self, topic: str) -> Source:
        """Batches from the parent, asked for ahead of time."""
        if self.rank == 0 and topic not in self.feeds:
            self.feeds[topic] = RemoteFeed(partial(self.reply, topic))

        def next_batch() -> Any:
            if (batch := self.feeds[topic].take()) is None:
                del self.feeds[topic]
            return batch

        return next_batch

    def status(self) -> tuple[int, str]:
        if self.worker is None:
            return 0, "is starting"
        if (awaited := self.worker.comm.waiting_for) is not None:
            return self.worker.activity.count, f"waits for {awaited}"
        stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=3)
        return self.worker.activity.count, f"is busy ({self.worker.doing}), at\n{''.join(stack).rstrip()}"

    def report(self, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"
        self.reply(
            "lost" if isinstance(error, PeerLostError) else "failed",
            (self.worker and self.worker.doing, text),
        )

    def reply(self, topic: str, content: Any) -> None:
        frame = wire.to_bytes(content, by_value=False)
        with self.reply_lock:
            write_frame(self.replies, topic, frame)


main = Server.main
