"""Whatever goes wrong, the error says where, nothing is left behind, and the next run works."""

import copy
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch.nn.functional as F
from torch import nn

from mini_lib import Pipeline
from mini_lib.pipeline import StageError
from tests.pipeline.plain import Lambda, assert_close, data, mlp, sgd, train_plain
from tests.warm_start import WORKER, command_of

BACKENDS = pytest.mark.parametrize("backend", ["shm", "gloo"])
POSIX = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def workers_of(process):
    return [child for child in process.children() if WORKER in " ".join(command_of(child))]


def folders_of(workers):
    return {Path(command_of(worker)[-1]) for worker in workers}


def pipelines(trouble, backend, **options):
    """A pipeline whose stage 1 calls `trouble` on a batch of 3 rows, and a local twin."""
    model = nn.Sequential(*mlp(1), Lambda(lambda x: (len(x) == 3 and trouble(), x)[1]), *mlp(1))
    twin = Pipeline(copy.deepcopy(model), [1, 2], F.cross_entropy, sgd, schedule="async")
    return Pipeline(model, [1, 2], F.cross_entropy, sgd, schedule="async", backend=backend, **options), twin


def die():
    psutil.Process().kill()


def hang():
    """Like a call into C that never returns, this cannot be interrupted."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    time.sleep(1000)


@pytest.mark.parametrize(
    ("backend", "trouble", "error", "message"),
    [
        pytest.param("shm", die, StageError, "stage 1 died", marks=[pytest.mark.cold, pytest.mark.long]),
        ("gloo", die, StageError, "stage 1 died"),
        pytest.param(
            "gloo",
            hang,
            StageError,
            r"(?s)stage 0 waits for the gradients.* from stage 1.*stage 1 is busy.*in hang",
            marks=pytest.mark.cold,  # a slow start must not count against the timeout
        ),
    ],
)
def test_a_failure_is_named_and_cleaned_up(backend, trouble, error, message):
    pipe, twin = pipelines(trouble, backend, timeout=6 if trouble is hang else 300)
    batches = data([5] * 4)
    with pipe:
        assert pipe.fit(batches).losses == twin.fit(batches).losses
        workers = workers_of(psutil.Process())
        (folder,) = folders_of(workers)
        addresses = {link.laddr.ip for worker in workers for link in worker.net_connections("inet")}
        assert (
            len(workers) == 2 and addresses <= {"127.0.0.1", "::1"} and bool(addresses) == (backend == "gloo")
        )
        with pytest.raises(error, match=message):
            pipe.fit([*batches, *data([3]), *batches])
        assert not any(worker.is_running() for worker in workers) and not folder.exists()
        assert_close(pipe.model, twin.model, 0)
        assert pipe.fit(batches).losses == twin.fit(batches).losses
    assert not workers_of(psutil.Process())


@POSIX
@pytest.mark.parametrize(("backend", "power"), [("shm", 1), ("gloo", 1), ("shm", 0.5)])
def test_a_pass_that_times_out_costs_only_its_batch(backend, power):
    """The root of a loss does not add up, so the pass that times out is a preview."""
    loss_fn = F.cross_entropy if power == 1 else lambda *pair: F.cross_entropy(*pair) ** power
    model, batches = mlp(2), data([10, 10, 14, 10])
    train_plain(plain := copy.deepcopy(model), batches[:2] + batches[3:], loss_fn)
    model.append(Lambda(lambda x: (len(x) == 7 and time.sleep(1000), x)[1]))
    with Pipeline(model, [1, 2], loss_fn, sgd, microbatches=2, backend=backend, timeout=4) as pipe:
        with pytest.raises(StageError, match=r"(?s)Timed out.*stage 1 is busy.*time\.sleep"):
            pipe.fit(remaining := iter(batches))
        assert pipe.updates == 2
        pipe.fit(remaining)
    assert_close(model, plain)


@POSIX
@pytest.mark.cold
def test_an_interrupt_keeps_the_training_done_so_far():
    pipe, twin = pipelines(lambda: os.kill(os.getppid(), signal.SIGINT), "shm")
    batches = data([5] * 4 + [3] + [5] * 2000)
    with pytest.raises(KeyboardInterrupt):
        pipe.fit(batches, progress=False)
    assert not workers_of(psutil.Process()) and 5 <= pipe.updates < len(batches)
    twin.model[1].function = lambda x: x
    twin.fit(batches[: pipe.updates])
    assert_close(pipe.model, twin.model, 0)


def test_workers_end_when_their_parent_dies():
    program = """
from tests.processes.test_failures import *
pipe, _ = pipelines(lambda: (print("stuck", flush=True), hang()), "gloo")
pipe.fit(data([5, 3]))
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=root, stderr=subprocess.PIPE, text=True
    ) as parent:
        assert "stuck\n" in iter(parent.stderr.readline, "")
        workers = workers_of(psutil.Process(parent.pid))
        (folder,) = folders_of(workers)
        parent.kill()
        parent.stderr.read()  # ends once both workers have let go of it
    _, alive = psutil.wait_procs(workers, timeout=2)
    assert len(workers) == 2 and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not folder.exists()


@POSIX
@BACKENDS
@pytest.mark.parametrize("steps", [1000, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_long_run_holds_memory_and_descriptors_flat(backend, steps):
    model = nn.Sequential(nn.Linear(5, 256), nn.Linear(256, 5)).double()
    batches, readings = data([16, 16, 9, 16]) * (steps // 4), []
    with Pipeline(model, 2, F.cross_entropy, sgd, backend=backend, schedule="async") as pipe:
        for _ in pipe.iter_fit(batches, every=steps // 50):
            workers = workers_of(psutil.Process())
            readings.append([(worker.memory_info().rss, worker.num_fds()) for worker in workers])
    for (early_memory, early_files), (late_memory, late_files) in zip(readings[9], readings[-1], strict=True):
        assert late_memory - early_memory < 4e6  # keeping one message a step would cost 26 MB or more
        # A link gains a slot, and so a descriptor, whenever its receiver lags further than ever before. How far
        # it does depends on the machine's load, but only the batches in flight and a pause's own messages can
        # queue up, on two links. Losing a descriptor at each pause would cost 40.
        assert late_files - early_files < 20


@pytest.mark.cold
def test_start_returns_before_the_workers_are_up_and_they_can_be_stopped_or_used():
    pipe, twin = pipelines(tuple, "shm")
    assert twin._start() and not pipe._start()
    assert len(workers_of(psutil.Process())) == 2
    pipe.close()
    assert not workers_of(psutil.Process())
    with pipe:
        assert not pipe._start()
        assert_close(pipe.fit(batches := data()).losses, twin.fit(batches).losses)
        assert pipe._start()
