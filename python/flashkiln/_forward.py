"""The forward call that the public functions share. All that follows from shapes and options is prepared once."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _library as c
from ._state import current_stream, state_for

MAX_PREPARED = 4096
_DTYPES = {torch.float16: c.FP16, torch.bfloat16: c.BF16}
_run, _pack_args, _ARGS_BYTES = c.library.fk_run, c.ARGS.pack, c.ARGS.size


class Options(NamedTuple):
    heads_first: bool = False  # [batch, head, token, channel] rather than [batch, token, head, channel]
    diagonal: str | None = None  # of a causal mask
    causal_offset: int = 0
    scale: float | None = None
    lse: bool = False
    variant: str | None = None  # a name, or tags


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise NotImplementedError(f"flashkiln: the dtype is {dtype}; it must be torch.float16 or torch.bfloat16")
    return _DTYPES[dtype]


def _axes(values: tuple[int, ...], options: Options) -> tuple[int, int, int, int]:
    """Sizes or strides, as batch, token, head and channel."""
    batch, second, third, channel = values
    return (batch, third, second, channel) if options.heads_first else (batch, second, third, channel)


def _pack_strides(strides: tuple[int, ...], options: Options) -> bytes:
    return c.STRIDES.pack(*_axes(strides, options)[:3])


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(f"flashkiln: {name} has shape {tuple(x.shape)}; it must have 4 axes")
        if x.device.type != c.DEVICE_TYPE or x.device != q.device:
            raise ValueError(f"flashkiln: {name} is on {x.device}; q, k and v must be on one {c.DEVICE_TYPE} device")
        if x.dtype != q.dtype:
            raise ValueError(f"flashkiln: {name} is {x.dtype}, but q is {q.dtype}")
    dtype_code(q.dtype)
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise ValueError(f"flashkiln: {shapes} must agree in batch, q and k in head size, k and v in length and heads")
    if _axes(q.shape, options)[2] and not _axes(k.shape, options)[2]:
        raise ValueError("flashkiln: k and v have no heads")


class _Call:
    """A plan, with the arguments that do not change from run to run."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
        _check_inputs(q, k, v, options)
        batch, q_len, heads, head_dim = _axes(q.shape, options)
        _, kv_len, kv_heads, v_head_dim = _axes(v.shape, options)
        self.options = options
        self.scale = 1 / math.sqrt(head_dim or 1) if options.scale is None else float(options.scale)
        self.ordinal = q.device.index or 0
        self.out_shape, self.lse_shape = (*q.shape[:3], v_head_dim), (batch, heads, q_len)
        # O is laid out with tokens before heads, unless heads-first queries are stored heads first.
        self.out_strides = (q_len * heads * v_head_dim, heads * v_head_dim, v_head_dim, 1)
        if options.heads_first and q.stride(1) >= q.stride(2):
            self.out_strides = (q_len * heads * v_head_dim, q_len * v_head_dim, v_head_dim, 1)
        else:
            self.out_strides = _axes(self.out_strides, options)

        self.plan = None
        if any(x.stride(3) != 1 and x.numel() for x in (q, k, v)) or any(
            n % 8 or not n for n in (head_dim, v_head_dim)
        ):
            return
        self.plan = c.Plan(
            c.Problem(
                variant=options.variant.encode() if options.variant else None,
                device=self.ordinal,
                dtype=dtype_code(q.dtype),
                head_dim=head_dim,
                v_head_dim=v_head_dim,
                heads=heads or 1,
                kv_heads=kv_heads if heads else 1,
                batch=batch,
                q_len=q_len,
                kv_len=kv_len,
                mask=c.MASK_CAUSAL if options.diagonal else 0,
                diagonal=c.DIAGONALS[options.diagonal or "top_left"],
                causal_offset=max(-(2**62), min(options.causal_offset, 2**62)),
            )
        )
        self.lengths_and_scale = c.LENGTHS_AND_SCALE.pack(batch if heads else 0, q_len, kv_len, self.scale)
        self.strides = [_pack_strides(s, options) for s in (q.stride(), k.stride(), v.stride(), self.out_strides)]
        self.strides.append(c.STRIDES.pack(heads * q_len, 1, q_len))

    def launch(self, plan: c.Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: int, o_strides: bytes) -> int:
        stream = current_stream(self.ordinal)
        state = state_for(self.ordinal, stream, plan.state_bytes) if plan.state_bytes else 0
        workspace_bytes = plan.workspace_bytes - (plan.state_bytes if state else 0)
        workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        strides = self.strides
        # fmt: off
        args = _pack_args(
            _ARGS_BYTES, stream, workspace.data_ptr() if workspace is not None else 0, workspace_bytes,
            state, plan.state_bytes, self.lengths_and_scale,
            q.data_ptr(), strides[0], k.data_ptr(), strides[1], v.data_ptr(), strides[2],
            out.data_ptr(), o_strides, lse, strides[4],
        )
        # fmt: on
        status: int = _run(plan.handle, args)
        return status


_prepared: dict[tuple[object, ...], _Call] = {}


def _is_plain(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0 and x.size(3) % 8 == 0 and x.size(3) > 0


def _plain_copy(x: Tensor) -> Tensor:
    """Packed and aligned, with zeros up to a multiple of 8 channels."""
    if _is_plain(x):
        return x
    return pad(x, (0, -x.size(3) % 8 if x.size(3) else 8)).clone(memory_format=torch.contiguous_format)


def _forward_on_copies(call: _Call, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> tuple[Tensor, Any]:
    result, lse = _forward(
        _plain_copy(q), _plain_copy(k), _plain_copy(v), call.options._replace(scale=call.scale), None
    )
    if result.size(3) != v.size(3):
        result = result[..., : v.size(3)].contiguous()
    return (result if out is None else out.copy_(result)), lse


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None) -> tuple[Tensor, Any]:
    # fmt: off
    key = (q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
           q.device, k.device, v.device, options)
    # fmt: on
    call = _prepared.get(key)
    if call is None:
        if isinstance(options.scale, Tensor):  # its value may change, so it cannot be part of a key
            return _forward(q, k, v, options._replace(scale=float(options.scale)), out)
        if len(_prepared) >= MAX_PREPARED:
            _prepared.clear()
        call = _prepared[key] = _Call(q, k, v, options)
    if out is not None and (out.shape, out.dtype, out.device) != (call.out_shape, q.dtype, q.device):
        wanted, given = f"{call.out_shape}, {q.dtype}, {q.device}", f"{tuple(out.shape)}, {out.dtype}, {out.device}"
        raise ValueError(f"flashkiln: out is {given}; it must be {wanted}")
    if call.plan is None or (out is not None and out.stride(3) != 1):
        return _forward_on_copies(call, q, k, v, out)

    result = q.new_empty_strided(call.out_shape, call.out_strides) if out is None else out
    o_strides = call.strides[3] if out is None else _pack_strides(out.stride(), options)
    lse = q.new_empty(call.lse_shape, dtype=torch.float32) if options.lse else None
    status = call.launch(call.plan, q, k, v, result, 0 if lse is None else lse.data_ptr(), o_strides)
    if status:
        if status == c.UNSUPPORTED and not (out is None and all(map(_is_plain, (q, k, v)))):
            return _forward_on_copies(call, q, k, v, out)
        c.check(status)
    return result, lse


class _WithoutBackward(torch.autograd.Function):
    """Lets inference run with gradients enabled, and never lets training lose them silently."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Any]:
        return _forward(q, k, v, options, None)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("flashkiln: the backward pass is not supported yet")


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None = None) -> tuple[Tensor, Any]:
    """Return O, and the LSE as [batch, head, token] if the options ask for it."""
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        if out is not None:
            raise ValueError("flashkiln: out cannot be used with inputs that require gradients")
        results: tuple[Tensor, Any] = _WithoutBackward.apply(q, k, v, options)
        return results
    return _forward(q, k, v, options, out)


def refuse(option: str, value: object) -> NotImplementedError:
    shown = "a tensor" if isinstance(value, Tensor) else repr(value)
    return NotImplementedError(f"flashkiln: {option} is {shown}; that option is not supported yet")


def forget_plans() -> None:
    """Let later calls select again."""
    _prepared.clear()
