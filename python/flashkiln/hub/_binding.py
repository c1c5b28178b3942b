"""flashkiln's attention kernels, prebuilt, with the small C runtime that selects and launches them.

This file is the __init__.py of a folder that `python -m flashkiln.hub` writes. It needs PyTorch and NVIDIA's driver,
but no compiler, and not the flashkiln package.
"""

import ctypes
import math
import os
import platform
import struct
import weakref
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ._tiling import tiling_tags

__all__ = ["forward"]

_HERE = Path(__file__).parent
_LIBRARY = _HERE / f"libflashkiln-{platform.machine()}.so"
if not _LIBRARY.exists():
    raise ImportError(f"flashkiln: {_HERE} has no {_LIBRARY.name}; write the folder on a machine of this kind")

_DTYPES = {torch.float16: 1, torch.bfloat16: 2}
_INVALID, _UNSUPPORTED = 1, 2
_MOST_CHANNELS = 576
# These are the shortest forms of fk_problem and fk_args that flashkiln.h allows. The fields that they skip stay 0.
_PROBLEM = struct.Struct("QPq8xq8xq8x6q112x")  # size, variant, device, dtype, head_dim, and heads to mask
_ARGS = struct.Struct("4Q16x3qd" + "Q3q" * 4 + "32x")  # size to workspace_bytes, the lengths, scale, q, k, v and o

_library = ctypes.CDLL(str(_LIBRARY))
_library.fk_last_error.restype = _library.fk_device_type.restype = ctypes.c_char_p
_library.fk_plan_workspace_bytes.restype = ctypes.c_size_t
_DEVICE_TYPE = _library.fk_device_type().decode()


def _check(status: int) -> None:
    if status:
        error = {_INVALID: ValueError, _UNSUPPORTED: NotImplementedError}.get(status, RuntimeError)
        raise error(f"flashkiln: {_library.fk_last_error().decode(errors='replace')}")


_runtime = ctypes.c_void_p()  # never destroyed, because a CUDA graph may launch its kernels until the process ends
_check(_library.fk_runtime_create(ctypes.byref(_runtime)))
_check(_library.fk_load_bundle(_runtime, os.fsencode(_HERE / "kernels.fkb")))

_Tiling = tuple[int | None, int | None, int | None]


class _Plan:
    """A plan for the narrowest prebuilt head size that holds `channels`. `sizes` are fk_problem's heads to mask."""

    def __init__(self, device: int, dtype: torch.dtype, channels: int, sizes: tuple[int, ...], tiling: _Tiling) -> None:
        def create(head_dim: int) -> int:
            tags = ctypes.create_string_buffer((tiling_tags(*tiling, head_dim) or "").encode())
            problem = _PROBLEM.pack(_PROBLEM.size, ctypes.addressof(tags), device, _DTYPES[dtype], head_dim, *sizes)
            return _library.fk_plan_create(_runtime, problem, ctypes.byref(self.handle))

        self.handle, narrowest = ctypes.c_void_p(), max(8, channels + -channels % 8)
        for head_dim in range(narrowest, _MOST_CHANNELS + 1, 8):
            if (status := create(head_dim)) != _UNSUPPORTED:
                break
        else:
            status = create(narrowest)  # for its message
        _check(status)
        weakref.finalize(self, _library.fk_plan_destroy, self.handle)
        self.head_dim = head_dim
        self.workspace_bytes: int = _library.fk_plan_workspace_bytes(self.handle)


_plan_for = lru_cache(maxsize=4096)(_Plan)


def _is_readable(x: Tensor, head_dim: int) -> bool:
    """Return whether a kernel can use x in place: its rows must be whole, and begin on multiples of 16 bytes."""
    *strides, step = x.stride()
    return x.size(3) == head_dim and step == 1 and not (x.data_ptr() % 16 or any(stride % 8 for stride in strides))


def _readable(x: Tensor, head_dim: int) -> Tensor:
    if _is_readable(x, head_dim):
        return x
    padded = x.new_zeros((*x.shape[:3], head_dim))
    padded[..., : x.size(3)] = x
    return padded


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool, tiling: _Tiling, out: Tensor) -> Tensor:
    if not out.numel():
        return out
    (batch, q_len, heads, channels), (_, kv_len, kv_heads, v_channels) = q.shape, v.shape
    sizes = heads, kv_heads, batch, q_len, kv_len, is_causal
    plan = _plan_for(q.device.index or 0, q.dtype, max(channels, v_channels), sizes, tiling)
    inputs = [_readable(x, plan.head_dim) for x in (q, k, v)]
    # A kernel may still be reading an input when it writes its first rows.
    is_direct = _is_readable(out, plan.head_dim) and out.data_ptr() not in (x.data_ptr() for x in inputs)
    result = out if is_direct else q.new_empty((batch, q_len, heads, plan.head_dim))
    workspace = q.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    stream = torch.cuda.current_stream(q.device).cuda_stream if q.is_cuda else 0
    tensors = (field for x in (*inputs, result) for field in (x.data_ptr(), *x.stride()[:3]))
    memory = workspace.data_ptr(), plan.workspace_bytes
    _check(_library.fk_run(plan.handle, _ARGS.pack(_ARGS.size, stream, *memory, batch, q_len, kv_len, scale, *tensors)))
    if not result.is_inference():  # so that a backward which saved `out` raises
        torch.autograd.graph.increment_version(result)
    return out if is_direct else out.copy_(result[..., :v_channels])


def _new_result(q: Tensor, _k: Tensor, v: Tensor, *_options: object) -> Tensor:
    return q.new_empty((*q.shape[:3], v.size(3)))


# Each build has a module name of its own, so several can be loaded at once.
@torch.library.custom_op(f"{__name__.replace('.', '_')}::forward", mutates_args=())
def _operator(
    q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool, m: int | None, n: int | None, threads: int | None
) -> Tensor:
    return _attend(q, k, v, scale, is_causal, (m, n, threads), _new_result(q, k, v))


_operator.register_fake(_new_result)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v), ("out", q if out is None else out)):
        if x.dim() != 4:
            raise ValueError(f"flashkiln: {name} has shape {tuple(x.shape)}; it must have 4 axes")
        if x.device.type != _DEVICE_TYPE or x.device != q.device:
            raise ValueError(f"flashkiln: {name} is on {x.device}; all tensors must be on one {_DEVICE_TYPE} device")
        if x.dtype != q.dtype:
            raise ValueError(f"flashkiln: {name} is {x.dtype}, but q is {q.dtype}")
    if q.dtype not in _DTYPES:
        raise NotImplementedError(f"flashkiln: q is {q.dtype}; it must be torch.float16 or torch.bfloat16")
    if k.shape[:3] != v.shape[:3] or q.size(0) != k.size(0) or q.size(3) != k.size(3):
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise ValueError(f"flashkiln: {shapes} must agree in batch, q and k in head size, k and v in length and heads")
    if q.size(2) and not k.size(2):
        raise ValueError("flashkiln: k and v have no heads")
    if out is not None and out.shape != (*q.shape[:3], v.size(3)):
        raise ValueError(f"flashkiln: out has shape {tuple(out.shape)}; it must have {(*q.shape[:3], v.size(3))}")


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    m_block_size: int | None = None,
    n_block_size: int | None = None,
    num_threads: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute softmax(softmax_scale * q k^T) v on FP16 or BF16 [batch, token, head, channel] tensors, with no gradient.

    Args:
        k, v: may have fewer heads than q, if their count divides q's.
        softmax_scale: the default is 1 / sqrt(head size).
        is_causal: query i sees only the keys 0 to i, so the diagonal is top-left.
        m_block_size, n_block_size, num_threads: force one of the prebuilt tilings, such as 128, 64 and 128. Leave them
            out to get the fastest.
        out: where to write the result. It may be one of the inputs, but must not overlap them otherwise.
    """
    _check_tensors(q, k, v, out)
    scale = 1 / math.sqrt(q.size(3) or 1) if softmax_scale is None else float(softmax_scale)
    tiling = m_block_size, n_block_size, num_threads
    learns = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if learns or torch.compiler.is_compiling():  # the operator can be traced, and refuses a backward
        result = _operator(q, k, v, scale, bool(is_causal), *tiling)
        return result if out is None else out.copy_(result)
    return _attend(q, k, v, scale, bool(is_causal), tiling, _new_result(q, k, v) if out is None else out)
