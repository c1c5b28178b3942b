"""Runs the helper passes, which append, merge and prepare a mask; and registers a pass as an operator."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _library as c
from ._call import MAX_PREPARED
from ._state import current_stream

operators = torch.library.Library("flashkiln", "DEF")


def is_traced(x: Tensor) -> bool:
    return is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def define_operator(schema: str, run: Callable[..., Any], predict: Callable[..., Any]) -> Any:
    """For traced calls. `predict` returns empty results with the shapes and strides of those of `run`."""
    name = operators.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    operators.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flashkiln::{name}", predict, lib=operators)
    return getattr(torch.ops.flashkiln, name).default


def check_devices(**tensors: Tensor | None) -> torch.device:
    device = next(iter([x.device for x in tensors.values() if x is not None]))
    for name, x in tensors.items():
        if x is not None and (x.device != device or device.type != c.DEVICE_TYPE):
            raise ValueError(f"flashkiln: {name} is on {x.device}; all must be on one {c.DEVICE_TYPE} device")
    return device


def adjacent(x: Tensor) -> Tensor:
    """With a stride of 1 along its last axis."""
    return x if x.stride(-1) == 1 or x.size(-1) <= 1 else x.contiguous()


def rows_of(x: Tensor | None) -> c.CTensor:
    """Of a [batch, token, head, ...] tensor."""
    return c.CTensor() if x is None else c.CTensor(x.data_ptr(), *x.stride()[:3])


@lru_cache(MAX_PREPARED)
def helper_plan(device: torch.device, **fields: int) -> c.Plan:
    return c.Plan(c.Problem(device=device.index or 0, **fields))


def run_helper(plan: c.Plan, device: torch.device, **fields: object) -> None:
    args = c.HelperArgs(size=ctypes.sizeof(c.HelperArgs), stream=current_stream(device.index or 0), **fields)
    c.check(c.library.fk_run(plan.handle, bytes(args)))
