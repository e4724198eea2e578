"""Workers anywhere: point-to-point messages on torch.distributed.

A receiver must know a message's size to post for it, and does not. So it posts two frames that were large
enough so far, and message n lands in frame n % 2. One that does not fit is announced there, follows under
a tag of its own, and its buffer becomes that frame. Both ends count, so both know each frame's size.

NCCL has no tags, and a receive posted ahead would occupy the GPU. There the frames travel on gloo, and
tell the receiver to post for the tensors, which each direction of a link delivers in order.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mini_lib.comm import wire
from mini_lib.comm.base import Comm, Label, PeerLostError, stay_awake

# In a frame's heading: its size, the bytes that follow on the device, and how many messages the sender has had back.
STAMP = struct.Struct("<qqq")
FIRST_SIZE = 1024
OVERSIZE_TAG, GATHER_TAG = 2, 3


@dataclass
class Link:
    """The traffic between this worker and one other."""

    sent: int = 0
    received: int = 0
    room: list[int] = field(default_factory=lambda: [FIRST_SIZE] * 2)  # of the peer's two frames
    frames: list[wire.Frame] = field(default_factory=lambda: [_frame(FIRST_SIZE), _frame(FIRST_SIZE)])
    posted: deque[Any] = field(default_factory=deque)  # receives, oldest first
    outstanding: deque[tuple[list[Any], wire.Frame]] = field(
        default_factory=deque
    )  # sends, and what they read
    spares: deque[wire.Frame] = field(default_factory=lambda: deque(maxlen=4))  # from finished sends

    def take_spare(self, size: int) -> wire.Frame:
        for frame in self.spares:
            if len(frame) == size:
                self.spares.remove(frame)
                return frame
        return _frame(size)


class DistributedComm(Comm):
    def __init__(self, backend: str, window: int, timeout: float) -> None:
        """`window` bounds the unfinished sends on a link. It must exceed what the schedule keeps in flight."""
        super().__init__(dist.get_rank())
        self.window = window
        self.timeout = timedelta(seconds=timeout)
        self.group: Any = dist.new_group(backend=backend, timeout=self.timeout)
        self.links: dict[int, Link] = defaultdict(Link)
        self.to_post: list[tuple[int, int]] = []  # (source, frame)
        self.device: torch.device | None = None
        self.direct_groups: dict[tuple[int, int], Any] = {}

    def connect_devices(self, backend: str, device: torch.device, pairs: Collection[tuple[int, int]]) -> None:
        """Let tensors on `device` skip the host between these pairs of ranks. Every worker calls this."""
        self.device = device
        # A NCCL send holds up its stream until it is received, so the two directions must not share one.
        up, down = (dist.new_group(backend=backend, timeout=self.timeout) for _ in range(2))
        for low, high in sorted(pairs):
            for source, target, group in [(low, high, up), (high, low, down)]:
                self.direct_groups[source, target] = group
                # First use blocks both ends, so it happens here, in an order that all agree on.
                if self.rank == source:
                    dist.send(torch.zeros(1, device=device), target, group)
                elif self.rank == target:
                    dist.recv(torch.zeros(1, device=device), source, group)

    def _post(self, to: int, label: Label, value: Any) -> None:
        link, direct_group = self.links[to], self.direct_groups.get((self.rank, to))
        parcel = wire.Parcel((tuple(label), value), None if direct_group is None else self.device)
        self._finish_sends(link, keep=self.window - 1)
        # A send reads its buffer later, so it has one to itself until it has finished.
        frame = link.take_spare(parcel.host_size)
        frame.on_device = self._device_bytes(parcel.device_size) if parcel.device_size else None
        STAMP.pack_into(frame.bytes, wire.SPARE, len(frame), parcel.device_size, link.received)
        parcel.write(frame)

        slot = link.sent % 2
        if len(frame) <= link.room[slot]:
            works = [_call(self.group.send, [frame.tensor], to, slot)]
        else:
            link.room[slot] = len(frame)
            works = [_call(self.group.send, [frame.tensor[: wire.ALIGNMENT]], to, slot)]
            works.append(_call(self.group.send, [frame.tensor], to, OVERSIZE_TAG))
        if direct_group is not None and parcel.device_size:
            works.append(_call(direct_group.send, [frame.on_device], to, 0))
        link.outstanding.append((works, frame))
        link.sent += 1
        self._post_receives()

    def _take(self, source: int) -> tuple[Label, Any]:
        link = self.links[source]
        slot = link.received % 2
        if not link.received:
            self.to_post += [(source, 0), (source, 1)]
        self._post_receives()
        heading = link.frames[slot].bytes
        stay_awake(lambda: STAMP.unpack_from(heading, wire.SPARE)[0], self.group.size())
        _call(link.posted.popleft().wait)
        size, device_size, acknowledged = STAMP.unpack_from(heading, wire.SPARE)
        if size > len(link.frames[slot]):
            link.frames[slot] = _frame(size)
            _call(_call(self.group.recv, [link.frames[slot].tensor], source, OVERSIZE_TAG).wait)
        frame = link.frames[slot]
        if device_size:
            if frame.on_device is None or len(frame.on_device) < device_size:
                frame.on_device = self._device_bytes(device_size)
            group = self.direct_groups[source, self.rank]
            _call(_call(group.recv, [frame.on_device[:device_size]], source, 0).wait)
        message = wire.read(frame)
        STAMP.pack_into(frame.bytes, wire.SPARE, 0, 0, 0)  # so that the next arrival shows
        self.to_post.append((source, slot))
        link.received += 1
        # gloo cannot say whether a send has finished, but the peer has just said so.
        self._finish_sends(link, keep=link.sent - acknowledged)
        return message

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, outside the schedule's traffic.

        torch's own all-gather finishes on a thread, which can abort a process that exits right afterwards.
        """
        own = wire.Frame(wire.to_bytes(value))
        peers = [peer for peer in range(self.group.size()) if peer != self.rank]
        pieces = torch.tensor([len(own)]), own.tensor
        sends = [_call(self.group.send, [piece], peer, GATHER_TAG) for peer in peers for piece in pieces]
        frames = {self.rank: own}
        for peer in peers:
            size = torch.tensor([0])
            _call(_call(self.group.recv, [size], peer, GATHER_TAG).wait)
            frames[peer] = _frame(int(size))
            _call(_call(self.group.recv, [frames[peer].tensor], peer, GATHER_TAG).wait)
        for work in sends:
            _call(work.wait)
        return [wire.read(frames[rank]) for rank in sorted(frames)]

    def drain(self) -> None:
        """A posted receive cannot be cancelled, so the sender fills both with an empty one."""
        self._post_receives()
        for peer, link in self.links.items():
            if link.sent:
                filler = _frame(wire.ALIGNMENT)
                works = [_call(self.group.send, [filler.tensor], peer, tag) for tag in (0, 1)]
                link.outstanding.append((works, filler))
        for link in self.links.values():
            while link.posted:
                _call(link.posted.popleft().wait)
        for link in self.links.values():
            self._finish_sends(link, keep=0)
            link.sent = link.received = 0

    def _post_receives(self) -> None:
        """Post the frames that have been read. That waits until the work on their messages is on its way."""
        for source, slot in self.to_post:
            link = self.links[source]
            link.posted.append(_call(self.group.recv, [link.frames[slot].tensor], source, slot))
        self.to_post.clear()

    def _finish_sends(self, link: Link, keep: int) -> None:
        while len(link.outstanding) > keep:
            works, frame = link.outstanding.popleft()
            for work in works:
                _call(work.wait)
            frame.on_device = None
            link.spares.append(frame)

    def _device_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _frame(size: int) -> wire.Frame:
    return wire.Frame(bytearray(size))


def _call(operation: Any, *arguments: Any) -> Any:
    try:
        return operation(*arguments)
    except RuntimeError as error:
        raise PeerLostError(str(error)) from error
