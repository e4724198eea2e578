"""Run a function from a notebook cell on several gloo ranks, as `torchrun` would run a script."""

import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from time import monotonic
from types import FrameType
from typing import Any, Self

import torch

from mini_lib.checks import check_callable, check_count, check_positive
from mini_lib.comm.code import dumps_with_code
from mini_lib.pipeline.connect import join_on_loopback
from mini_lib.pipeline.process import START_SECONDS, Crew
from mini_lib.pipeline.serve import Server

MOST_RANKS = 16
Stack = list[tuple[str, int, str]]  # file, line, function


class RankError(RuntimeError):
    """A rank raised, died or got stuck. Every rank has been stopped."""


def run_on_ranks(function: Callable[[int], Any], ranks: int = 2, *, timeout: float = 60) -> list[Any]:
    """Call `function(rank)` in `ranks` new processes that form a gloo group, and return the results by rank."""
    with Ranks(ranks) as group:
        return group.run(function, timeout=timeout)


class Ranks:
    """Processes that serve several calls, since starting one takes seconds. They listen on loopback only.

    They start at the first `run`. After an error or `close`, the next `run` starts new ones.
    """

    def __init__(self, ranks: int = 2) -> None:
        check_count("ranks", ranks)
        if ranks > MOST_RANKS:
            raise ValueError(f"ranks must be at most {MOST_RANKS}, since each is a process; got {ranks}.")
        self.count = ranks
        self._crew = Crew(__name__, ranks)
        self.processes = self._crew.processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, function: Callable[[int], Any], *, timeout: float = 60) -> list[Any]:
        """The results of `function(rank)`, by rank. `timeout`, in seconds, leaves out the start."""
        check_callable("function", function, "lambda rank: rank")
        check_positive("timeout", timeout)
        code = dumps_with_code(function)
        try:
            if not self.processes:
                self._crew.start()
                self._ask("join", self.count, START_SECONDS)
            return self._ask("call", code, timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._crew.stop()

    def _ask(self, command: str, content: Any, timeout: float) -> list[Any]:
        self._crew.send_all(command, content)
        results: dict[int, Any] = {}
        deadline = monotonic() + timeout
        while len(results) < self.count:
            match self._crew.receive(timeout=0.1):
                case (rank, "done", result):
                    results[rank] = result
                case (rank, "died", exit_code):
                    raise RankError(f"Rank {rank} died with exit code {exit_code}.")
                case (rank, "failed", (error, stack)):
                    raise RankError(f"Rank {rank} failed with {error}\n{_show(stack)}")
                case None if monotonic() > deadline:
                    raise self._timed_out(timeout, results)
        return [results[rank] for rank in range(self.count)]

    def _timed_out(self, timeout: float, results: dict[int, Any]) -> RankError:
        states = {
            rank: "has finished" if rank in results else "does not answer" for rank in range(self.count)
        }
        silent = set(states) - set(results)
        for rank in silent:
            self.processes[rank].send("status")
        while silent and (reply := self._crew.receive(timeout=2)):
            if reply.topic == "status":
                states[reply.rank] = f"is stuck at\n{_show(reply.content[:1])}"
                silent.discard(reply.rank)
        lines = [f"Rank {rank} {state}" for rank, state in states.items()]
        return RankError("\n".join([f"Timed out after {timeout:g} s.", *lines]))


def _show(stack: Stack) -> str:
    frames = [traceback.FrameSummary(*place) for place in stack]
    return "\n".join(f"    {frame.name}, line {frame.lineno}: {frame.line}" for frame in frames)


class _RankServer(Server):
    def obey(self, command: str, arguments: Any) -> Any:
        if command == "call":
            return pickle.loads(arguments)(self.rank)
        torch.set_num_threads(1)
        return join_on_loopback(self.folder, self.rank, world=arguments)

    def status(self) -> Any:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return _below_obey(reversed(list(traceback.walk_stack(frame))))

    def report(self, error: BaseException) -> None:
        stack = _below_obey(traceback.walk_tb(error.__traceback__))
        self.reply("failed", (f"{type(error).__name__}: {error}", stack))


def _below_obey(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    """The part of a stack that is the reader's: their function, and what it called."""
    stack: Stack = []
    for frame, line in frames:
        code = frame.f_code
        stack = [] if code is _RankServer.obey.__code__ else [*stack, (code.co_filename, line, code.co_name)]
    return stack


main = _RankServer.main
