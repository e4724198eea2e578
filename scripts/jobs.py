"""Run commands side by side, and stop each at its deadline together with all that it has started."""

import contextlib
import dataclasses
import math
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GRACE = 2.0  # seconds between the interrupt, which makes a job say where it is, and the kill


@dataclasses.dataclass
class Job:
    name: str
    command: list[str]
    log: Path
    status: str = "not run"
    seconds: float = 0.0

    @property
    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace") if self.log.exists() else ""


class _Running:
    def __init__(self, job: Job, limit: float, env: Mapping[str, str]) -> None:
        self.job, self.limit, self.began = job, limit, time.monotonic()
        with job.log.open("wb") as log:
            self.process = subprocess.Popen(
                job.command,
                cwd=ROOT,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        job.status = "running"

    def has_ended(self) -> bool:
        job, code = self.job, self.process.poll()
        job.seconds = time.monotonic() - self.began
        if job.status == "running" and code is not None:
            job.status = "failed" if code else "passed"
        elif job.status == "running" and job.seconds > self.limit - GRACE:
            job.status = "out of time"
            self.process.send_signal(signal.SIGINT)
        return code is not None or job.seconds > self.limit

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            self.process.wait(timeout=0.5)


def run_jobs(
    jobs: Sequence[Job],
    until: float,
    tick: Callable[[], None],
    *,
    at_once: int = 1,
    limit: float = math.inf,
    env: Mapping[str, str],
) -> None:
    """Give each job `limit` seconds, and end by `until` on the monotonic clock. `tick` is called all along."""
    waiting, running = deque(jobs), list[_Running]()
    try:
        while True:
            while waiting and len(running) < at_once and (left := until - time.monotonic()) > 2 * GRACE:
                running.append(_Running(waiting.popleft(), min(limit, left), env))
            if not running:
                return
            time.sleep(0.1)
            for ended in [each for each in running if each.has_ended()]:
                ended.kill()
                running.remove(ended)
            tick()
    finally:
        for each in running:
            each.job.status = "interrupted"
            each.kill()
