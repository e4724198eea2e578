"""Frames over a byte stream, such as the pipes between a worker and the process that started it.

A line of text gives each frame's topic and size, so a thread can sort frames without unpacking them.
"""

from collections.abc import Iterator
from typing import IO, Any

from mini_lib.comm import wire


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
