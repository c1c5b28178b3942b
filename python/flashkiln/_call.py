"""Launches a forward or backward pass. Whatever depends only on shapes and options is prepared once and cached."""

import ctypes
import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _library as c
from ._options import (
    Cache,
    Captured,
    Extras,
    Options,
    Scales,
    axes,
    channel_steps,
    half_dtype,
    may_be_latent,
    problem_for,
    stored_dtype,
)
from ._rows import check_rows, code_strides, row_fields
from ._state import current_stream, errors_address, state_for

MAX_PREPARED = 4096
_run, _pack_args, _ARGS_BYTES = c.library.fk_run, c.ARGS.pack, c.ARGS.size
NO_STRIDES = c.STRIDES.pack(0, 0, 0)
_NO_GRADIENTS = bytes(c.GRADIENTS.size)
_BEFORE_INPUTS = c.HelperArgs.inputs.offset - _ARGS_BYTES
_BEFORE_LAYOUT = c.HelperArgs.blocks.offset - _ARGS_BYTES
_NO_HELPERS = bytes(c.HelperArgs.scales.offset - c.HelperArgs.mask_source.offset)


def pack_strides(strides: tuple[int, ...], options: Options) -> bytes:
    return c.STRIDES.pack(*axes(strides, options)[:3])


def strides_like(x: Tensor, channels: int, options: Options) -> tuple[int, int, int, int]:
    """Return the strides of a result for x: tokens before heads, unless x is both indexed and stored heads first."""
    _, tokens, heads, _ = axes(x.shape, options)
    if options.heads_first and x.stride(1) >= x.stride(2):
        return (tokens * heads * channels, tokens * channels, channels, 1)
    return axes((tokens * heads * channels, heads * channels, channels, 1), options)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def cache_fields(cache: Cache, k: Tensor, batch: int) -> dict[str, int]:
    """Return the fields of c.Serving that describe the cache, for a [page, token, head, channel] k."""
    table = cache.page_table
    if table is None and k.size(0) < batch:
        raise ValueError(f"flashkiln: the cache has a batch of {k.size(0)}, too few for {batch} sequences")
    fields = {"kv_lengths": address(cache.lengths), "kv_added": cache.added, "left_pads": address(cache.left_pads)}
    if table is not None and table.numel() and k.size(1):
        fields |= {"page_table": table.data_ptr(), "page_table_stride": table.stride(0)}
    return fields | {"pages": k.size(0), "page_size": k.size(1), "errors": errors_address(k.device)}


def scales_fields(scales: Scales) -> c.Scales:
    fields = c.Scales(tiled_scales=scales.tiled)
    for name, x in zip(Scales._fields, scales[:6], strict=False):
        if x is not None:
            strides = x.stride()[:3] if x.dim() > 2 else (x.stride(0), 0, x.stride(1))
            setattr(fields, name, c.CTensor(x.data_ptr(), *strides))
    return fields


@cache
def _input_name(letter: str, index: int) -> tuple[int, object]:
    """Return the address of an input's name, and the buffer that holds it."""
    name = ctypes.create_string_buffer(f"{letter}{index}".encode())
    return ctypes.addressof(name), name


def pack_inputs(captured: Captured, gradients: Sequence[Tensor | None] = ()) -> "array[int]":
    """Return an array of fk_input."""
    packed = b""
    for i, x in enumerate(captured.tensors):
        unused, gradient = (0,) * (c.INPUT_AXES - x.dim()), address(gradients[i]) if gradients else 0
        packed += c.INPUT.pack(
            _input_name("t", i)[0], 0, x.data_ptr(), *x.shape, *unused, *x.stride(), *unused, gradient
        )
    for i, number in enumerate(captured.numbers):
        packed += c.SCALAR_INPUT.pack(_input_name("n", i)[0], number)
    return array("Q", packed)


class _TailWithInputs(bytes):
    """Packed arguments that point to an array of fk_input, and keep it alive."""

    inputs: object


def per_item(x: Tensor) -> int:
    """Return the number of channels in one element of x: 2 for NVFP4, which has two in a byte, and otherwise 1."""
    return 2 if stored_dtype(x.dtype) == c.NVFP4 else 1


def _channel_strides(x: Tensor) -> tuple[int, ...]:
    return x.stride() if per_item(x) == 1 else tuple(2 * n for n in x.stride())


def _scores_tensor(x: Tensor) -> c.CTensor:
    """Describe a [batch, head, query, key] tensor to C. Axes of size 1 get a stride of 0, so that they broadcast."""
    batch, head, query = (0 if size == 1 else stride for size, stride in zip(x.shape[:3], x.stride(), strict=False))
    return c.CTensor(x.data_ptr(), batch, query, head)


def _layout_fields(layout: Tensor, counts: Tensor | None, lengths: Tensor | None) -> c.Layout:
    fields = c.Layout(layout=_scores_tensor(layout))
    if counts is not None:
        fields.layout_counts = _scores_tensor(counts)
    if lengths is not None:
        fields.block_lengths, fields.block_lengths_stride = lengths.data_ptr(), lengths.stride(0) * (len(lengths) > 1)
    return fields


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(f"flashkiln: {name} has shape {tuple(x.shape)}; it must have 4 axes")
        if x.device.type != c.DEVICE_TYPE or x.device != q.device:
            raise ValueError(f"flashkiln: {name} is on {x.device}; q, k and v must be on one {c.DEVICE_TYPE} device")
        if x.dtype != q.dtype and min(x.itemsize, q.itemsize) > 1:
            raise ValueError(f"flashkiln: {name} is {x.dtype}, but q is {q.dtype}")
    if (
        k.shape[:3] != v.shape[:3]
        or (q.shape[0] != k.shape[0] and options.capacity is None)
        or (q.shape[3] * per_item(q) != k.shape[3] * per_item(k) and options.row_layout is None)
    ):
        shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise ValueError(f"flashkiln: {shapes} must agree in batch, q and k in head size, k and v in length and heads")
    if axes(q.shape, options)[2] and not axes(k.shape, options)[2]:
        raise ValueError("flashkiln: k and v have no heads")


def v_head_dim_of(v: Tensor, options: Options) -> int:
    return options.row_layout.v_head_dim if options.row_layout else v.size(3) * per_item(v)


def _plan(problem: c.Problem, v_starts_k: bool) -> c.Plan:
    """Plan a problem, with the kernels that load each key once if V is the start of K and there are such kernels."""
    if v_starts_k and may_be_latent(problem.head_dim, problem.v_head_dim) and not problem.latent:
        problem.latent = True
        with suppress(
            RuntimeError, ValueError
        ):  # a forced variant, or a bundle with no compiler, may have only the others
            return c.Plan(problem)
        problem.latent = False
    return c.Plan(problem)


def planned_keys(kv_len: int) -> int:
    """Round up a single query's count of keys, by under an eighth or to 64, so that the next tokens share its plan."""
    return kv_len + -kv_len % max(1 << kv_len.bit_length() >> 4, 64)


class Call:
    """A plan, with the arguments that do not change from run to run.

    `plan` is None if the inputs must be copied, or if the call `must_pack` its layout into a custom mask.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
        _check_inputs(q, k, v, options)
        batch, q_len, heads, head_dim = axes(q.shape, options)
        _, kv_len, kv_heads, _ = axes(v.shape, options)
        head_dim, v_head_dim, dtypes = head_dim * per_item(q), v_head_dim_of(v, options), (q.dtype, k.dtype, v.dtype)
        head_dim += v_head_dim if "latent" in options.features else 0  # q_v has those channels
        v_starts_k = k.data_ptr() == v.data_ptr() and (k.dtype, k.stride()) == (v.dtype, v.stride())
        if layout := options.row_layout:
            check_rows(k, layout)
            if head_dim != layout.head_dim or not v_starts_k:
                raise ValueError(f"flashkiln: with {layout}, q must have that head_dim, and k and v both be the cache")
            dtypes = q.dtype, torch.float8_e4m3fn, torch.float8_e4m3fn
        kv_len = kv_len if options.capacity is None else options.capacity
        self.options = options
        self.scale = 1 / math.sqrt(head_dim or 1) if options.scale is None else float(options.scale)
        self.ordinal = q.device.index or 0
        self.out_shape, self.lse_shape = (*q.shape[:3], v_head_dim), (batch, heads, q_len)
        self.out_strides = strides_like(q, v_head_dim, options)
        self.out_dtype = torch.float32 if options.wide else half_dtype(q.dtype, v.dtype, options)
        self.keeps_dtype = self.out_dtype == q.dtype
        self.steps = (1, 1) if any(options.scaled) else channel_steps(dtypes, options)  # scales cannot be padded

        self.plan, self.must_pack = None, False
        needs_padding = any(n % step or not n for n, step in zip((head_dim, v_head_dim), self.steps, strict=True))
        if needs_padding or any(x.stride(3) != 1 and x.numel() for x in (q, k, v)):
            return
        self.sequences = sequences = batch if options.sequences is None else options.sequences
        sizes = {"head_dim": head_dim, "v_head_dim": v_head_dim, "batch": sequences, "q_len": q_len}
        sizes["kv_len"] = planned_keys(kv_len) if q_len == 1 and options.capacity is None else kv_len
        # Generation reuses a forward's plan at other lengths, so only a backward's sizes are exact.
        sizes["exact_sizes"] = options.backward and sizes["kv_len"] == kv_len
        sizes |= {"heads": heads or 1, "kv_heads": kv_heads if heads else 1}
        try:
            self.plan = _plan(problem_for(dtypes, options, device=self.ordinal, **sizes), v_starts_k)
        except (RuntimeError, ValueError) as error:
            if "may_pack" not in options.features:
                raise
            # A forced variant, or a bundle with no compiler, may have only the kernels of custom masks.
            c.logger.info("a layout runs as a custom mask: %s", error)
            self.must_pack = True
            return
        lengths = (sequences, q_len, kv_len) if heads else (0, 0, 0)
        self.lengths_and_scale = c.LENGTHS_AND_SCALE.pack(*lengths, self.scale)
        self.strides = [pack_strides(_channel_strides(x), options) for x in (q, k, v)]
        if layout:
            self.strides[1:] = [c.STRIDES.pack(*code_strides(k, layout))] * 2
        self.strides += [pack_strides(self.out_strides, options), c.STRIDES.pack(heads * q_len, 1, q_len)]

    def with_keys(self, k: Tensor, v: Tensor) -> "Call":
        """Return this call for a K and V of another length, which its plan must cover."""
        call = copy(self)
        batch, q_len, _, scale = c.LENGTHS_AND_SCALE.unpack(self.lengths_and_scale)
        call.lengths_and_scale = c.LENGTHS_AND_SCALE.pack(batch, q_len, axes(k.shape, self.options)[1], scale)
        call.strides = self.strides[:]
        call.strides[1:3] = [pack_strides(_channel_strides(x), self.options) for x in (k, v)]
        return call

    def pack_tail(
        self,
        k: Tensor,
        extras: Extras,
        gradients: bytes = b"",
        d_bias: Tensor | None = None,
        d_captured: Sequence[Tensor | None] = (),
    ) -> bytes:
        """Pack the fields of fk_args that follow the LSE, stopping after the last group that this call needs."""
        packed, inputs = self._pack_features(k, extras, gradients, d_bias), None
        if extras.captured is not None:
            inputs = pack_inputs(extras.captured, d_captured)
            count = len(extras.captured.tensors) + len(extras.captured.numbers)
            packed = packed.ljust(_BEFORE_INPUTS, b"\0") + c.INPUTS.pack(inputs.buffer_info()[0], count)
        if extras.layout is not None:
            layout = _layout_fields(extras.layout, extras.layout_counts, extras.block_lengths)
            packed = packed.ljust(_BEFORE_LAYOUT, b"\0") + bytes(layout)
        if inputs is None:
            return packed
        tail = _TailWithInputs(packed)
        tail.inputs = inputs
        return tail

    def _pack_features(self, k: Tensor, extras: Extras, gradients: bytes, d_bias: Tensor | None) -> bytes:
        q_starts, kv_starts, slopes, sinks, seed = map(address, extras[:5])
        strides = NO_STRIDES
        if extras.slopes is not None:
            strides = c.STRIDES.pack(extras.slopes.stride(0), 0, extras.slopes.stride(1))
        cap, dropout = self.options.soft_cap, self.options.dropout
        features = c.FEATURES.pack(q_starts, kv_starts, cap, slopes, strides, sinks, dropout, seed)
        if all(extra is None for extra in extras[5:-1]):
            return features + gradients

        owners = self.sequences if extras.indices is None else 0  # an index names its own page
        serving = c.Serving(**{} if extras.cache is None else cache_fields(extras.cache, k, owners))
        for name in ("valid_keys", "positions", "tree"):
            if (x := getattr(extras, name)) is not None:
                setattr(serving, name, x.data_ptr())
                setattr(serving, f"{name}_stride", x.stride(0))
        if extras.bias is not None:
            serving.bias = _scores_tensor(extras.bias)
        if d_bias is not None:
            serving.d_bias = _scores_tensor(d_bias)
        if extras.cells is not None:
            data, serving.mask_batch, serving.mask_heads, _ = extras.cells
            serving.mask, serving.mask_bytes = data.data_ptr(), data.numel()
        packed = features + (gradients or _NO_GRADIENTS) + bytes(serving)
        if all(part is None for part in (extras.scales, extras.q_v, extras.indices, self.options.row_layout)):
            return packed
        scales, latent = scales_fields(extras.scales or Scales()), c.Latent()
        if self.options.row_layout:
            scales.k_scales, fields = row_fields(k, self.options.row_layout)
            latent = c.Latent(**fields)
        if extras.q_v is not None:
            latent.q_v = c.CTensor(extras.q_v.data_ptr(), *extras.q_v.stride()[:3])
        if extras.indices is not None:
            latent.indices, latent.indices_stride = extras.indices.data_ptr(), extras.indices.stride(0)
        return packed + _NO_HELPERS + bytes(scales) + bytes(latent)

    def launch(
        self, plan: c.Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor, o_strides: bytes, lse: int, tail: bytes
    ) -> int:
        stream = current_stream(self.ordinal)
        state = state_for(self.ordinal, stream, plan.state_bytes) if plan.state_bytes else 0
        workspace_bytes = plan.workspace_bytes - (plan.state_bytes if state else 0)
        workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        strides = self.strides
        # fmt: off
        args = _pack_args(
            _ARGS_BYTES + len(tail), stream, workspace.data_ptr() if workspace is not None else 0, workspace_bytes,
            state, plan.state_bytes, self.lengths_and_scale,
            q.data_ptr(), strides[0], k.data_ptr(), strides[1], v.data_ptr(), strides[2],
            out.data_ptr(), o_strides, lse, strides[4],
        )
        # fmt: on
        status: int = _run(plan.handle, args + tail)
        return status


_prepared: dict[tuple[object, ...], Call] = {}
repeats: dict[tuple[object, ...], Any] = {}  # the calls of _repeat.py, which hold plans too


def call_for(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Call:
    # fmt: off
    key = (q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
           q.device, k.device, v.device, k.data_ptr() == v.data_ptr(), options)
    # fmt: on
    call = _prepared.get(key)
    if call is None:
        if isinstance(options.scale, Tensor):  # a tensor's value may change, so it cannot be part of a key
            return call_for(q, k, v, options._replace(scale=float(options.scale)))
        if len(_prepared) >= MAX_PREPARED:
            _prepared.clear()
        call = _prepared[key] = Call(q, k, v, options)
    return call


def forget_plans() -> None:
    """Drop the cached plans, so that later calls select their kernels again."""
    _prepared.clear()
    repeats.clear()


def check_like(name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (x.shape, x.dtype, x.device) != (shape, dtype, device):
        given = f"{tuple(x.shape)}, {x.dtype}, {x.device}"
        raise ValueError(f"flashkiln: {name} is {given}; it must be {tuple(shape)}, {dtype}, {device}")


def is_plain(x: Tensor, step: int = 8) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0 and x.size(3) % step == 0 and x.size(3) > 0


def plain_copy(x: Tensor, step: int = 8) -> Tensor:
    """Return x contiguous and 16-byte aligned, with its channels padded with zeros to a multiple of `step`."""
    if is_plain(x, step):
        return x
    padded = pad(x.view(torch.uint8) if x.itemsize == 1 else x, (0, -x.size(3) % step if x.size(3) else step))
    return padded.clone(memory_format=torch.contiguous_format).view(x.dtype)


def cropped(x: Tensor, like: Tensor, channels: int, options: Options) -> Tensor:
    """Give a result computed from `plain_copy` inputs the channels and strides that the original inputs would give."""
    strides = strides_like(like, channels, options)
    if x.size(3) == channels and x.stride() == strides:
        return x
    return x.new_empty_strided((*x.shape[:3], channels), strides).copy_(x[..., :channels])
