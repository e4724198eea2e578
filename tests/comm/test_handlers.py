"""The handlers between two real processes. One launch runs every scenario."""

import pytest
import torch

from mini_lib.course.ranks import Ranks


def scenarios(folder):
    import torch.distributed as dist

    from mini_lib.comm.base import Label, Wait
    from mini_lib.comm.distributed import DistributedComm
    from mini_lib.comm.shm import SharedMemoryComm

    rank, cpu = dist.get_rank(), torch.device("cpu")
    peer, seen = 1 - rank, {}
    # NCCL's way, by order and with no tags, with gloo and the CPU standing in for it.
    ordered = DistributedComm("gloo", window=8, timeout=60)
    ordered.connect_devices("gloo", cpu, [(0, 1)])
    handlers = {
        "shm": SharedMemoryComm(rank, 2, folder, cpu),
        "gloo": DistributedComm("gloo", 8, 60),
        "ordered": ordered,
    }
    for name, comm in handlers.items():
        arrived, buffers = [], []
        for round_ in range(30):
            # Both send first, sizes go up and down, the sender reuses its tensor, and the receiver asks backwards.
            for part in range(3):
                tensor = torch.full([size_of(round_, part)], 100 * rank + part)
                comm.send(peer, Label("x", part, round_), {"tensor": tensor, "round": round_})
                tensor.zero_()
            arrived += [comm.receive(Wait(peer, Label("x", part, round_))) for part in (2, 1, 0)]
            buffers.append(len(comm.outgoing[peer] if name == "shm" else comm.links[peer].sending))
            if round_ % 10 == 9:
                comm.drain()
        left = (
            [] if name == "shm" else [link for link in comm.links.values() if link.sending or link.receiving]
        )
        seen[name] = {"arrived": arrived, "most buffers": max(buffers), "left": len(left) + len(comm.inbox)}

    comm, outstanding = handlers["gloo"], []
    for number in range(40):  # one way only, so no answer ever frees a send
        if rank == 0:
            comm.send(1, Label("x", 0, number), number)
            outstanding.append(len(comm.links[1].sending))
        else:
            comm.receive(Wait(0, Label("x", 0, number)))
    comm.drain()
    return seen | {"outstanding": outstanding}


def size_of(round_, part):
    return (round_ * 7919 + part * 104729) % 9000 * (round_ % 4 > 0)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shm")
    with Ranks(2) as ranks:
        return ranks.run(lambda _: scenarios(folder))


@pytest.mark.parametrize("handler", ["shm", "gloo", "ordered"])
def test_messages_are_never_confused_or_overwritten(seen, handler):
    for rank in (0, 1):
        expected = [
            {"tensor": torch.full([size_of(round_, part)], 100 * (1 - rank) + part), "round": round_}
            for round_ in range(30)
            for part in (2, 1, 0)
        ]
        torch.testing.assert_close(seen[rank][handler]["arrived"], expected)


@pytest.mark.parametrize("handler", ["shm", "gloo", "ordered"])
def test_buffers_are_few_and_drained(seen, handler):
    assert seen[0][handler]["most buffers"] <= 6
    assert seen[0][handler]["left"] == seen[1][handler]["left"] == 0


def test_unanswered_sends_are_bounded(seen):
    assert max(seen[0]["outstanding"]) == 8
