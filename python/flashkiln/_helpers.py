"""Runs the helper passes: appending to a KV cache, merging two results and preparing a mask."""

import ctypes
from functools import lru_cache

import torch
from torch import Tensor

from . import _library as c
from ._call import MAX_PREPARED
from ._state import current_stream


def check_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if x is not None and not isinstance(x, Tensor):
            raise ValueError(f"flashkiln: {name} is a {type(x).__name__}; it must be a tensor")


def check_devices(**tensors: Tensor | None) -> torch.device:
    check_tensors(**tensors)
    device = next(iter([x.device for x in tensors.values() if x is not None]))
    for name, x in tensors.items():
        if x is not None and (x.device != device or device.type != c.DEVICE_TYPE):
            raise ValueError(f"flashkiln: {name} is on {x.device}; all must be on one {c.DEVICE_TYPE} device")
    return device


def adjacent(x: Tensor) -> Tensor:
    """Return x with a stride of 1 along its last axis, copying it if necessary."""
    return x if x.stride(-1) == 1 or x.size(-1) <= 1 else x.contiguous()


def narrowed(x: Tensor) -> Tensor:
    """Convert x to int32, saturating, so that a value that was out of range stays out of range."""
    return x if x.dtype == torch.int32 else x.clamp(-(2**31), 2**31 - 1).to(torch.int32)


def rows_of(x: Tensor | None) -> c.CTensor:
    """Describe a [batch, token, head, ...] tensor to C. None becomes a null tensor."""
    return c.CTensor() if x is None else c.CTensor(x.data_ptr(), *x.stride()[:3])


@lru_cache(MAX_PREPARED)
def helper_plan(device: torch.device, **fields: int) -> c.Plan:
    return c.Plan(c.Problem(device=device.index or 0, **fields))


def run_helper(plan: c.Plan, device: torch.device, **fields: object) -> None:
    args = c.HelperArgs(size=ctypes.sizeof(c.HelperArgs), stream=current_stream(device.index or 0), **fields)
    c.check(c.library.fk_run(plan.handle, bytes(args)))
