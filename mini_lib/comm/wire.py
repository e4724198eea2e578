"""Only bytes cross between processes, so this turns a nested value into a frame of them.

    [64 bytes of header][tensor][tensor]...[pickle]

The pickle holds the value, with each tensor's `Place` in its stead, so shapes and dtypes may change from one
message to the next. Tensors that can go from device to device lie in a second buffer, on the device.
"""

import copyreg
import io
import mmap
import pickle
import struct
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mini_lib.comm.code import dumps_with_code

ALIGNMENT = 64
PICKLE_SPAN = struct.Struct("<qq")  # starts the header
SPARE = PICKLE_SPAN.size  # the rest of the header is for whoever carries the frame

# Whether it is on the device, its offset in bytes, its dtype, shape and strides
Place = tuple[bool, int, torch.dtype, tuple[int, ...], tuple[int, ...]]


class Frame:
    """Room for a message: host memory, seen both as bytes and as a tensor, and perhaps a buffer on a device."""

    def __init__(self, memory: Any, on_device: Tensor | None = None) -> None:
        self.bytes = memoryview(memory)
        self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self.on_device: Any = on_device

    def __len__(self) -> int:
        return len(self.bytes)

    def view(self, place: Place) -> Tensor:
        on_device, offset, dtype, shape, strides = place
        buffer = self.on_device if on_device else self.tensor
        return buffer.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)


class Parcel:
    """A value that has been measured, and is ready to be written into a frame of the sizes it states."""

    def __init__(self, value: Any, direct: torch.device | None = None, *, by_value: bool = False) -> None:
        """Tensors on the device `direct` stay off the host. `by_value` ships the code of the user's classes."""
        self._direct = direct
        try:
            self._pickle(value, by_value)
        except (pickle.PicklingError, AttributeError):
            self._pickle(value, by_value=True)  # a class from a notebook cell has no name to be imported by
        self._pickle_start, self.device_size = self._ends
        self.host_size = _aligned(self._pickle_start + len(self._pickled))

    def write(self, frame: Frame) -> None:
        start, end = self._pickle_start, self._pickle_start + len(self._pickled)
        PICKLE_SPAN.pack_into(frame.bytes, 0, start, end)
        frame.bytes[start:end] = self._pickled
        for tensor, place in self._tensors:
            frame.view(place).copy_(tensor.detach() if tensor.requires_grad else tensor)

    def _pickle(self, value: Any, by_value: bool) -> None:
        self._tensors: list[tuple[Tensor, Place]] = []
        self._ends = [ALIGNMENT, 0]  # on the host, on the device
        reducers: dict[type, Any] = {Tensor: self._set_aside, nn.Parameter: self._set_aside}
        if by_value:
            self._pickled = dumps_with_code(value, reducers)
        else:
            pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
            pickler.dispatch_table = copyreg.dispatch_table | reducers
            pickler.dump(value)
            self._pickled = file.getvalue()

    def _set_aside(self, tensor: Tensor) -> Any:
        if tensor.is_meta:
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if tensor.layout != torch.strided or not tensor.numel():  # these ride in the pickle
            return tensor.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        on_device = tensor.device == self._direct
        # Kernels round differently on different strides, so a transposed tensor must arrive transposed.
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        place = (on_device, self._ends[on_device], tensor.dtype, tuple(tensor.shape), dense.stride())
        self._ends[on_device] += _aligned(tensor.nbytes)
        self._tensors.append((tensor, place))
        return _copy_out, (place,)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


_being_read: ContextVar[Frame] = ContextVar("frame")


def read(frame: Frame) -> Any:
    """Copy a value out. The frame is free at once, since autograd never gets to hold it."""
    start, end = PICKLE_SPAN.unpack_from(frame.bytes)
    token = _being_read.set(frame)
    try:
        return pickle.loads(frame.bytes[start:end])
    finally:
        _being_read.reset(token)


def _copy_out(place: Place) -> Tensor:
    return _being_read.get().view(place).clone()


def scratch(size: int) -> Any:
    """Bytes for one use. A large block is mapped, so that it goes back to the system and not to the heap.

    The mapping is private, since the pages of a shared one take much longer to touch for the first time.
    """
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size > 2**20 else bytearray(size)


def to_bytes(value: Any, by_value: bool = True) -> Any:
    """One frame on its own. Unlike a pickle, it holds a slice without the data set behind it."""
    parcel = Parcel(value, by_value=by_value)
    memory = scratch(parcel.host_size)
    parcel.write(Frame(memory))
    return memory


def from_bytes(memory: Any) -> Any:
    """The inverse of `to_bytes`."""
    return read(Frame(memory))
