"""Set up a worker that has a process to itself."""

import os
import socket
import sys
from itertools import combinations
from pathlib import Path

import torch
import torch.distributed as dist

from mini_lib.comm.distributed import DistributedComm
from mini_lib.pipeline.plan import Plan
from mini_lib.schedule import simulate

LONGEST_TIMEOUT = 14 * 24 * 3600.0


def loopback_interface() -> str:
    names = {name for _, name in socket.if_nameindex()}
    return next((name for name in ("lo", "lo0") if name in names), "Loopback Pseudo-Interface 1")  # Windows


def join_on_loopback(folder: Path, rank: int, world: int) -> None:
    """Initialise torch.distributed among processes of this machine, out of the network's reach."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback_interface()
    store = dist.FileStore(str(folder / "store"), world)  # unlike a TCP store, it opens no port
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)


def keep_to_own_core(rank: int, world: int) -> None:
    """With no core to spare, Linux answers gloo's wake-ups by moving two workers onto one. Bind later threads too."""
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) == world:
        os.sched_setaffinity(0, [cores[rank]])


def connect_distributed(plan: Plan, backend: str, timeout: float) -> DistributedComm:
    """This process's end of the network. torch.distributed must be initialised."""
    comm = DistributedComm(
        "mpi" if backend == "mpi" else "gloo", send_window(plan), min(timeout, LONGEST_TIMEOUT)
    )
    device = plan.home_of(comm.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if backend == "nccl":
        comm.connect_devices("nccl", device, busy_links(plan))
    return comm


def send_window(plan: Plan) -> int:
    """More messages than one worker can have sent to another without an answer, so that the bound cannot deadlock."""
    schedule = plan.schedule
    depth = schedule.stages if schedule.asynchronous else max(simulate(schedule).held)
    per_microbatch = 2 + len(plan.ties)  # its batch, its activations or gradients, and its tied weights
    stages_per_worker = max(len(plan.stages_of(rank)) for rank in range(schedule.workers))
    per_step = 2 * stages_per_worker**2 + 3 * stages_per_worker  # norms, and the replicas' sums and buffers
    evaluation = schedule.workers + 1  # the batches that are dealt before the first score is taken
    return (depth + 1) * per_microbatch + per_step + evaluation + 1  # and a batch that is dealt early


def busy_links(plan: Plan) -> set[tuple[int, int]]:
    """The pairs of ranks that exchange large tensors: neighbours, sharers of a weight, and replicas."""
    stages, replicas = range(plan.schedule.stages), range(plan.replicas)
    within = [(stage - 1, stage) for stage in stages[1:]] + [(tie.owner, tie.borrower) for tie in plan.ties]
    pairs = [(plan.rank_of(a, replica), plan.rank_of(b, replica)) for a, b in within for replica in replicas]
    pairs += [
        (plan.rank_of(stage, a), plan.rank_of(stage, b))
        for a, b in combinations(replicas, 2)
        for stage in stages
    ]
    return {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}
