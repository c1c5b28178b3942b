"""Asks the CUDA driver for what PyTorch does not offer during the capture of a graph."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from functools import cache
from typing import Any

from ._library import library

_CAPTURE_ACTIVE, _MODE_RELAXED, _STREAM_NON_BLOCKING = 1, 2, 1  # as in cuda.h


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def capture_id(stream: int) -> int | None:
    """Return a number that no other capture of this process has, or None if the stream's capture has failed."""
    status, number = c_int(), c_uint64()
    failed = _driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), byref(status), byref(number), None, None, None)
    return number.value if not failed and status.value == _CAPTURE_ACTIVE else None


def zeros_beside_capture(ordinal: int, size: int) -> int:
    """Allocate and zero device memory now, adding nothing to the graph. Return its address, or 0 on failure.

    A capture forbids allocating and waiting unless the thread's mode is relaxed. It may also forbid using the default
    stream, so a stream of our own does the zeroing.
    """
    driver, mode, stream, memory = _driver(), c_int(_MODE_RELAXED), c_void_p(), c_void_p()
    if driver.cuThreadExchangeStreamCaptureMode(byref(mode)):
        return 0
    try:
        failed = (
            driver.cuStreamCreate(byref(stream), _STREAM_NON_BLOCKING)
            or library.fk_device_alloc(ordinal, size, memory)
            or driver.cuMemsetD8Async(memory, c_ubyte(0), c_size_t(size), stream)
            or driver.cuStreamSynchronize(stream)
        )
    finally:
        if stream:
            driver.cuStreamDestroy_v2(stream)
        driver.cuThreadExchangeStreamCaptureMode(byref(mode))
    return 0 if failed else memory.value or 0
