"""Worker processes, as their parent sees them."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from mini_lib.comm import wire
from mini_lib.comm.stream import read_frames, write_frame

START_SECONDS = 180
# multiprocessing would run the user's script again, and leave a tracker process behind. The first lines
# keep the standard streams for messages, before any import can print or read.
PROGRAM = """
import os; replies = os.fdopen(os.dup(1), "wb"); os.dup2(2, 1)
requests = os.fdopen(os.dup(0), "rb"); os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from {module} import main; main(requests, replies)
"""


class Reply(NamedTuple):
    rank: int
    topic: str
    content: Any


class Crew:
    """Processes that run `main` of one module, answer into one inbox, and stop together."""

    def __init__(self, module: str, size: int) -> None:
        self.module = module
        self.size = size
        self.processes: list[WorkerProcess] = []

    def start(self) -> None:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        folder = tempfile.mkdtemp(prefix="mini_lib-", dir=in_memory)
        self._inbox: SimpleQueue[Reply] = SimpleQueue()
        self._stop = weakref.finalize(self, _stop_all, self.processes, folder, os.getpid())
        for rank in range(self.size):
            self.processes.append(WorkerProcess(self.module, rank, folder, self._inbox))

    def send_all(self, topic: str, content: Any = None) -> None:
        for process in self.processes:
            process.send(topic, content)

    def has_reply(self) -> bool:
        return not self._inbox.empty()

    def receive(self, timeout: float) -> Reply | None:
        """The next reply, if one comes in time. A process's last is "died", with its exit code."""
        try:
            rank, topic, frame = self._inbox.get(timeout=timeout)
        except Empty:
            return None
        content = self.processes[rank].process.wait() if topic == "died" else wire.from_bytes(frame)
        return Reply(rank, topic, content)

    def stop(self) -> None:
        if self.processes:
            self._stop()
            self.processes.clear()


class WorkerProcess:
    """Threads do the reading and writing, so that a worker that hangs cannot hang its parent."""

    def __init__(self, module: str, rank: int, folder: str, inbox: SimpleQueue[Reply]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", PROGRAM.format(module=module), str(rank), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(os.fspath(path) or os.curdir for path in sys.path)},
        )
        self.outbox: SimpleQueue[Any] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._read, args=[rank, inbox], daemon=True),
            threading.Thread(target=self._write, daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def send(self, topic: str, content: Any = None) -> None:
        self.outbox.put((topic, wire.to_bytes(content)))

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.outbox.put(None)
        for thread in self.threads:
            if thread is not threading.current_thread():  # the garbage collector may call this on any thread
                thread.join(timeout=1)

    def _read(self, rank: int, inbox: SimpleQueue[Reply]) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as replies:
            for topic, frame in read_frames(replies):
                inbox.put(Reply(rank, topic, frame))
                del frame  # it may be as large as the stage, and the next may be long in coming
        inbox.put(Reply(rank, "died", None))

    def _write(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as requests:  # the reader reports a death
            for message in iter(self.outbox.get, None):
                write_frame(requests, *message)
                del message


def _stop_all(processes: list[WorkerProcess], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked DataLoader worker inherits the finalizer that calls this
        for process in processes:
            process.stop()
        shutil.rmtree(folder, ignore_errors=True)
