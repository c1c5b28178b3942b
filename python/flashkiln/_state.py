"""Allocates the kernels' state buffers, and the word in which kernels report out-of-range values.

A state buffer is device memory that is zeroed once, and that every kernel leaves zero. Runs that may be concurrent must
not share one, and runs that are ordered may, whatever their plans:

- Eager runs on a stream are ordered, so each stream has one buffer. Each CUDA context has its own default stream, and
  threads may be in different contexts, so each thread has its own buffer for the default stream.
- A CUDA graph may be replayed on any stream, beside any other work, so it shares no buffer. But the calls that one
  capture takes from one stream stay ordered in the graph, and so do the graph's replays. Each stream of each capture
  therefore has one buffer, however many calls it holds.

No buffer is ever freed or given to another owner, since a queued run or a graph may still use it.
"""

import ctypes
import threading
from collections.abc import Callable

import torch

from ._capture import capture_id, zeros_beside_capture
from ._library import DEVICE_TYPE, check, library, logger

CHUNK_BYTES = 2 << 20
# A program that captures new graphs without end must not fill the device. Once graphs have taken this much, the calls
# of later ones clear their workspace instead.
MOST_GRAPH_BYTES = 256 << 20
_LEAST_BYTES = 256  # which keeps every buffer aligned

if DEVICE_TYPE == "cuda" and hasattr(torch._C, "_cuda_getCurrentRawStream"):
    # The public functions build Python objects, which takes longer than our whole launch.
    current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
    _current_device: Callable[[], int] = torch._C._cuda_getDevice
    _is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
else:
    current_stream, _current_device, _is_capturing = (lambda _: 0), (lambda: 0), (lambda: False)


_Buffer = tuple[int, int]  # an address and a size
_NO_BUFFER = 0, 0


def _zeros(ordinal: int, size: int) -> int:
    """Return the address of new zeroed memory, or 0 if the device has none left."""
    if _is_capturing():
        return zeros_beside_capture(ordinal, size)
    memory = ctypes.c_void_p()
    if library.fk_device_alloc(ordinal, size, memory):
        return 0
    check(library.fk_device_copy(ordinal, memory, bytes(size), size))
    return memory.value or 0


class _Pool:
    """A device's zeroed memory, which is allocated in chunks and cut into buffers.

    It bypasses PyTorch's allocator, whose current pool may be private to a CUDA graph, or be put to sleep.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.next = self.end = 0  # the unused part of the latest chunk
        self.errors = 0  # the address of the error word
        self.graph_bytes = 0
        self.captures: dict[int, tuple[int, _Buffer]] = {}  # each stream's latest capture, and its buffer

    def take(self, least: int) -> _Buffer:
        """Sizes are powers of two, so that the buffers which an owner outgrows are together smaller than its last."""
        size = max(_LEAST_BYTES, 1 << (least - 1).bit_length())
        if self.next + size > self.end:
            chunk_bytes = max(size, CHUNK_BYTES)
            if not (chunk := _zeros(self.ordinal, chunk_bytes)):
                return _NO_BUFFER
            self.next, self.end = chunk, chunk + chunk_bytes
        self.next += size
        return self.next - size, size

    def for_capture(self, stream: int, size: int) -> _Buffer:
        if (capture := capture_id(stream)) is None:
            return _NO_BUFFER
        owner, buffer = self.captures.get(stream, (None, _NO_BUFFER))
        if owner != capture or buffer[1] < size:
            buffer = self.take(size) if self.graph_bytes < MOST_GRAPH_BYTES else _NO_BUFFER
            self.graph_bytes += buffer[1]
            self.captures[stream] = capture, buffer
        return buffer


_pools: dict[int, _Pool] = {}
_by_stream: dict[tuple[int, int], _Buffer] = {}
_lock = threading.Lock()


def _pool_of(ordinal: int) -> _Pool:
    return _pools.get(ordinal) or _pools.setdefault(ordinal, _Pool(ordinal))


def state_for(ordinal: int, stream: int, size: int) -> int:
    """Return the address of a buffer of at least `size` bytes, or 0 if the run must clear its workspace instead."""
    if DEVICE_TYPE == "cuda" and ordinal != _current_device():
        with torch.cuda.device(ordinal):
            return state_for(ordinal, stream, size)
    if _is_capturing():
        with _lock:
            return _pool_of(ordinal).for_capture(stream, size)[0]
    key = ordinal, stream or -threading.get_ident()
    address, held = _by_stream.get(key, _NO_BUFFER)
    if held < size:
        with _lock:
            address, _ = _by_stream[key] = _pool_of(ordinal).take(size)
    return address


def errors_address(device: torch.device) -> int:
    pool = _pool_of(device.index or 0)
    if not pool.errors:
        with _lock, torch.cuda.device(pool.ordinal if DEVICE_TYPE == "cuda" else -1):  # -1 changes nothing
            pool.errors = pool.errors or pool.take(4)[0]
        if not pool.errors:
            logger.warning("this call will not report to cache_errors(), since no device memory could be allocated")
    return pool.errors


def take_errors(ordinal: int) -> int:
    """Wait for the device, and return and clear its error word."""
    if not (word := _pool_of(ordinal).errors):
        return 0
    if DEVICE_TYPE == "cuda":
        torch.cuda.synchronize(ordinal)
    errors = ctypes.c_uint32()
    check(library.fk_device_copy(ordinal, ctypes.byref(errors), word, 4))
    check(library.fk_device_copy(ordinal, word, bytes(4), 4))
    return errors.value
