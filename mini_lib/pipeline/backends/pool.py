"""The one supervisor: it starts worker processes, has them call functions, and says which failed, died or stuck."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from mini_lib.comm import wire
from mini_lib.pipeline.backends.server import Server, read_frames, write_frame

START_SECONDS = 180
# multiprocessing would run the user's script again, and leave a tracker process behind. The first lines
# keep the standard streams for messages, before any import can print or read. A terminal or a cluster signals
# the whole job, but what follows is the parent's decision: it may want to save, and its workers end with it.
PROGRAM = f"""
import os; replies = os.fdopen(os.dup(1), "wb"); os.dup2(2, 1)
requests = os.fdopen(os.dup(0), "rb"); os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
    if hasattr(signal, name): signal.signal(getattr(signal, name), lambda *_: None)
from {Server.__module__} import Server; Server(requests, replies).serve()
"""
Inbox = SimpleQueue[tuple[int, str, Any]]  # a rank, a topic and a frame


class WorkerPool:
    """Processes that answer into one inbox, and stop together."""

    def __init__(self, names: Sequence[str], error: type[Exception]) -> None:
        self.names, self.error = names, error
        self.processes: list[WorkerProcess] = []
        self._stop: Callable[[], Any] = lambda: None

    def start(self) -> None:
        folder = _make_folder()
        self.inbox: Inbox = SimpleQueue()
        self._stop = weakref.finalize(self, _stop_all, self.processes, folder, os.getpid())
        for rank in range(len(self.names)):
            self.processes.append(WorkerProcess(rank, folder, self.inbox))

    def stop(self) -> None:
        self._stop()
        self.processes.clear()

    def submit(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> None:
        """Have each process call `function(server, *its_arguments)`."""
        for process, own in zip(self.processes, arguments, strict=True):
            process.send("call", (function, own))

    def results(self, timeout: float, next_batch: Callable[[], Any] | None = None) -> list[Any]:
        """Watch the processes until each has answered, or none has made progress for `timeout` seconds.

        `next_batch` returns a frame. Workers that take batches hold updates, so before giving up on those, this
        asks them to abandon their passes, and waits once more.
        """
        results: dict[int, Any] = {}
        statuses = dict.fromkeys(range(len(self.names)), (None, "does not answer"))
        connection_error = None  # a broken connection, whose cause should come soon
        poll, silence, may_abandon = min(1, timeout / 4), 0.0, next_batch is not None
        while len(results) < len(self.names):
            try:
                rank, topic, frame = self.inbox.get(timeout=poll)
            except Empty:
                silence += poll  # a clock would also count the time for which the job was suspended
                if connection_error:
                    raise connection_error from None
                if silence > timeout:
                    reason = self._timed_out(timeout, statuses, results)
                    if not may_abandon:
                        raise self.error(reason) from None
                    self.abandon(reason)
                    silence, may_abandon = 0.0, False
                for process in self.processes:
                    process.send("status")
                continue
            if topic == "died":
                raise self._died(rank)
            content = wire.from_bytes(frame)
            if topic == "status":
                before, statuses[rank] = statuses[rank], content
                if content[0] == before[0]:
                    continue
            elif topic == "batch" and next_batch:
                self.processes[rank].outbox.put((content, next_batch()))
            elif topic == "done":
                results[rank] = content
            else:
                connection_error = self.error(f"{content[0] or self.names[rank]} failed with {content[1]}")
                if topic == "failed":
                    raise connection_error
            silence = 0.0
        return [results[rank] for rank in sorted(results)]

    def abandon(self, reason: str) -> None:
        """Make any forward or backward pass that is running raise an error with this text."""
        for process in self.processes:
            process.outbox.put(("abandon", reason.encode()))

    def _died(self, rank: int) -> Exception:
        code = self.processes[rank].process.wait()
        hint = " It was killed, perhaps because memory ran out." if code == -9 else ""
        return self.error(f"{self.names[rank]} died with exit code {code}.{hint}")

    def _timed_out(self, timeout: float, statuses: dict[int, Any], results: dict[int, Any]) -> str:
        lines = [f"Timed out: no process has made progress for {timeout:g} s."]
        for rank, name in enumerate(self.names):
            lines.append(f"- {name} {'has finished' if rank in results else statuses[rank][1]}")
        return "\n".join([*lines, "If the work really takes that long, raise timeout."])


class WorkerProcess:
    """Threads do the reading and writing, so that a worker that hangs cannot hang its parent."""

    def __init__(self, rank: int, folder: str, inbox: Inbox) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", PROGRAM, str(rank), folder],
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

    def _read(self, rank: int, inbox: Inbox) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as replies:
            for topic, frame in read_frames(replies):
                inbox.put((rank, topic, frame))
                del frame  # it may be as large as the stage, and the next may be long in coming
        inbox.put((rank, "died", None))

    def _write(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as requests:  # the reader reports a death
            for message in iter(self.outbox.get, None):
                write_frame(requests, *message)
                del message


def _make_folder() -> str:
    """Where the workers meet: in memory if that has room, and else among the temporary files."""
    with suppress(OSError):
        return _folder_with_room("/dev/shm")
    try:
        return _folder_with_room(tempfile.gettempdir())
    except OSError as error:
        raise OSError(
            f"Workers need a folder to meet in, and neither /dev/shm nor the temporary one will do ({error}). "
            "Make room there, or set TMPDIR to another."
        ) from error


def _folder_with_room(parent: str) -> str:
    with tempfile.TemporaryFile(dir=parent) as trial:
        trial.write(bytes(2**20))
    return tempfile.mkdtemp(prefix="mini_lib-", dir=parent)


def _stop_all(processes: list[WorkerProcess], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked DataLoader worker inherits the finalizer that calls this
        for process in processes:
            process.stop()
        shutil.rmtree(folder, ignore_errors=True)
