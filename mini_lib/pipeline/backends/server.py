"""The life of a process in a `WorkerPool`: call the functions that the parent sends, until the parent goes.

Both directions carry frames. A line of text gives each one's topic and size, so that a thread can sort them
without unpacking them.
"""

import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import torch

from mini_lib.comm import wire
from mini_lib.comm.base import PeerLostError
from mini_lib.interrupts import interrupt_main_thread
from mini_lib.pipeline.backends.base import Rank
from mini_lib.pipeline.backends.user_code import UserCode

NOT_THE_USERS = ("<", f"{torch.__path__[0]}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


def write_frame(stream: IO[bytes], topic: str, frame: Any) -> None:
    stream.write(f"{topic} {len(frame)}\n".encode())
    stream.write(frame)
    stream.flush()


def read_frames(stream: Any) -> Iterator[tuple[str, Any]]:
    """Topics and their frames' bytes, until the other end closes or dies."""
    while (line := stream.readline().decode()).endswith("\n"):
        topic, size = line.split()
        memory = wire.scratch(int(size))
        if stream.readinto(memory) != len(memory):
            return
        yield topic, memory
        del memory


class Server:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.number, self.folder = int(sys.argv[1]), Path(sys.argv[2])
        self.rank: Rank | None = None  # once a pipeline has given it stages
        self.code: UserCode | None = None  # of those stages
        self._reason_to_abandon = ""  # the passes of this call: a second Ctrl-C, or a time-out
        self._requests, self._replies, self._reply_lock = requests, replies, threading.Lock()
        self._inbox: dict[str, SimpleQueue[Any]] = {t: SimpleQueue() for t in ("call", "fit", "evaluation")}

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._abandon_pass)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            try:
                self.reply("done", self._dispatch())
            except BaseException as error:  # stay alive, or the other ranks would report errors of their own
                self._report(error)

    def take(self, topic: str) -> Any:
        return wire.from_bytes(self._inbox[topic].get())

    def has(self, topic: str) -> bool:
        return not self._inbox[topic].empty()

    def reply(self, topic: str, content: Any) -> None:
        frame = wire.to_bytes(content, by_value=False)
        with self._reply_lock, suppress(OSError):  # if the parent has gone, `_listen` cleans up
            write_frame(self._replies, topic, frame)

    def _dispatch(self) -> Any:
        function, arguments = self.take("call")
        self._reason_to_abandon = ""
        return function(self, *arguments)

    def _abandon_pass(self, *_: object) -> None:
        """A terminal sends Ctrl-C to the whole job, so the signal counts only if the parent has asked for this."""
        if (
            self._reason_to_abandon
            and self.rank
            and any(last.is_in_a_pass() for last in self.rank.workers[-1:])
        ):
            raise InterruptedError(self._reason_to_abandon)

    def _listen(self) -> None:
        """Runs on a thread, so that it can report on a stage that is stuck, and notice that the parent has died.

        It unpacks nothing. A thread's tensors would come from a heap of its own, which training cannot reuse.
        """
        try:
            for topic, frame in read_frames(self._requests):
                if topic in self._inbox:
                    self._inbox[topic].put(frame)
                elif topic == "status":
                    self.reply("status", self._status())
                elif topic == "abandon":
                    self._reason_to_abandon = frame.decode()
                if self._reason_to_abandon:
                    interrupt_main_thread()
                del frame  # it may be as large as the stage, and the next may be long in coming
        except Exception as error:
            self._report(error)
        finally:
            for _ in range(3):  # the main thread may still be adding a file
                shutil.rmtree(self.folder, ignore_errors=True)
            os._exit(1)

    def _doing(self) -> str | None:
        return next(map(str, reversed(self.rank.workers)), None) if self.rank else None

    def _status(self) -> tuple[str | None, str]:
        """How far the work has got, which changes as long as there is progress, and what holds it up."""
        doing = self._doing()
        if self.rank and (awaited := self.rank.comm.waiting_for):
            return doing, f"waits for {awaited}"
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        frames = [frame for frame in stack if not frame.filename.startswith(NOT_THE_USERS)] or stack[-1:]
        lines = [f"    in {frame.name}, line {frame.lineno}: {frame.line}" for frame in frames[-3:]]
        return doing, "\n".join([f"is busy ({doing}), at" if doing else "is stuck at", *lines])

    def _report(self, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"
        self.reply("lost" if isinstance(error, PeerLostError) else "failed", (self._doing(), text))
