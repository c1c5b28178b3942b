"""The forward and backward passes as PyTorch operators, for calls that PyTorch traces, transforms or intercepts.

An operator's arguments are flat: its own tensors, and then the fields of Extras, Cache, Cells, Scales, Captured and
Options.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._backward import Found, Gradients, Outputs, add_gradients, backward, is_learned, zeros_for_learned
from ._call import check_like, strides_like, v_head_dim_of
from ._dispatch import define_operator, refuse_second_derivative, with_derivative
from ._features import capacity_of
from ._forward import forward
from ._layouts import sized_for_layout
from ._masks import packed_cells
from ._options import (
    MAX_CAPTURED_TENSORS,
    TENSOR_EXTRAS,
    Cache,
    Captured,
    Cells,
    Extras,
    Options,
    Scales,
    axes,
    half_dtype,
)
from ._rows import RowLayout

_FIELDS = ", ".join(
    (
        *(f"Tensor? {name}" for name in Extras._fields[:TENSOR_EXTRAS]),
        "Tensor? lengths, SymInt added, Tensor? left_pads, Tensor? page_table",
        "Tensor? cells, SymInt cells_batch, SymInt cells_heads, SymInt cells_block",
        *(f"Tensor? {name}" for name in Scales._fields[:-1]),
        "bool tiled",
        *(f"Tensor? captured{i}" for i in range(MAX_CAPTURED_TENSORS)),
        "float[]? numbers, int[] flags, str diagonal, SymInt? left, SymInt? right, float? scale, SymInt causal_offset",
        "str? variant, SymInt spare_sms, float soft_cap, float dropout, SymInt? sequences, SymInt? capacity",
        "str features, int[]? precision, ScalarType? half, int[]? row_layout, str? functions, int[]? block",
    )
)
# An operator takes at most 64 arguments, so these options share one, with `scaled` after them.
_FLAGS = ("heads_first", "lse", "wide", "batch_invariant", "backward", "accumulate")
_OTHER_OPTIONS = tuple(name for name in Options._fields if name not in (*_FLAGS, "scaled"))
_CELLS = TENSOR_EXTRAS + len(Cache._fields)
_SCALES = _CELLS + len(Cells._fields)
_CAPTURED = _SCALES + len(Scales._fields)
_OPTIONS = _CAPTURED + MAX_CAPTURED_TENSORS + 1


def flatten(options: Options, extras: Extras) -> tuple[Any, ...]:
    features: Any = " ".join(sorted(options.features))
    rows: Any = options.row_layout and list(options.row_layout)
    block: Any = options.layout and list(options.layout[:2])
    scale: Any = options.scale
    if isinstance(scale, torch.SymFloat):  # float() does not take a SymFloat in PyTorch 2.4
        scale = scale.node.guard_float(__file__, 0)
    scale = None if scale is None else float(scale)
    parts = *(extras.cache or Cache()), *(extras.cells or (None, 0, 0, 0)), *(extras.scales or Scales())
    flat = options._replace(features=features, scale=scale, row_layout=rows, layout=block)
    return (
        *extras[:TENSOR_EXTRAS],
        *parts,
        *(*extras.captured_tensors(), *(None,) * MAX_CAPTURED_TENSORS)[:MAX_CAPTURED_TENSORS],
        None if extras.captured is None else [float(number) for number in extras.captured.numbers] or None,
        # torch.jit.trace takes no list of booleans.
        [int(bool(flag)) for flag in (*[getattr(flat, name) for name in _FLAGS], *options.scaled)],
        *[getattr(flat, name) for name in _OTHER_OPTIONS],
    )


def gather(fields: Sequence[Any]) -> tuple[Options, Extras]:
    flags, *others = fields[_OPTIONS:]
    flags, scaled = flags[: len(_FLAGS)], flags[len(_FLAGS) :]
    named: dict[str, Any] = dict(zip(_FLAGS + _OTHER_OPTIONS, (*map(bool, flags), *others), strict=True))
    flat: Any = Options(**named)
    precision = flat.precision and tuple(flat.precision)
    options = flat._replace(
        features=frozenset(flat.features.split()),
        precision=precision,
        scaled=tuple(map(bool, scaled)),
        layout=flat.layout and tuple(flat.layout),
        row_layout=flat.row_layout and RowLayout(*flat.row_layout),
    )
    cache = None if options.capacity is None else Cache(*fields[TENSOR_EXTRAS:_CELLS])
    cells = None if fields[_CELLS] is None else Cells(*fields[_CELLS:_SCALES])
    scales = Scales(*fields[_SCALES:_CAPTURED])
    has_scales = any(x is not None for x in scales[:-1])
    *tensors, numbers = fields[_CAPTURED:_OPTIONS]
    captured = Captured(tuple(x for x in tensors if x is not None), tuple(numbers or ())) if options.functions else None
    return options, Extras._make((*fields[:TENSOR_EXTRAS], cache, cells, scales if has_scales else None, captured))


def _gather_to_run(q: Tensor, k: Tensor, fields: Sequence[Any]) -> tuple[Options, Extras]:
    """Rebuild the options and extras, recomputing the numbers that follow from shapes: torch.jit.trace fixes them."""
    options, extras = gather(fields)
    if extras.q_starts is not None:
        options = options._replace(sequences=extras.q_starts.numel() - 1)
    if extras.indices is not None:
        options = options._replace(capacity=extras.indices.size(1))
    elif extras.cache is not None:
        options = options._replace(capacity=capacity_of(extras.cache, k))
    kv_len = axes(k.shape, options)[1] if options.capacity is None else options.capacity
    cells = extras.cells and packed_cells(extras.cells, axes(q.shape, options)[1], kv_len)
    return sized_for_layout(q, options, extras), extras._replace(cells=cells)


def _empty_result(like: Tensor, channels: int, dtype: torch.dtype, options: Options) -> Tensor:
    shape, strides = (*like.shape[:3], channels), strides_like(like, channels, options)
    return like.new_empty_strided(shape, strides, dtype=torch.float32 if options.wide else dtype)


def _forward(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    options, extras = _gather_to_run(q, k, fields)
    out, lse = forward(q, k, v, options, extras, None)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _predict_forward(q: Tensor, _k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    options, _ = gather(fields)
    batch, q_len, heads, _ = axes(q.shape, options)
    out = _empty_result(q, v_head_dim_of(v, options), half_dtype(q.dtype, v.dtype, options), options)
    return out, q.new_empty((batch, heads, q_len) if options.lse else (0,), dtype=torch.float32)


def _joined(q: Tensor, d_captured: Sequence[Tensor | None]) -> Tensor:
    """Lay the gradients of captured tensors end to end, since an operator has a fixed count of results."""
    parts = [x.flatten() for x in d_captured if x is not None]
    return torch.cat(parts) if parts else q.new_empty(0, dtype=torch.float32)


def _parted(joined: Tensor, options: Options, extras: Extras) -> list[Tensor | None]:
    parts: list[Tensor | None] = []
    for i, x in enumerate(extras.captured_tensors()):
        count = x.numel() if is_learned(options, i) else 0
        parts.append(joined[:count].view(x.shape) if count else None)
        joined = joined[count:]
    return parts


def _backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options, extras = _gather_to_run(q, k, rest[5:])
    found, d_captured = backward((q, k, v), Outputs(*rest[:4]), options, extras, None, rest[4])
    others = (q.new_empty(0, dtype=torch.float32) if x is None else x for x in found[3:])
    return *found[:3], *others, _joined(q, d_captured)


def _predict_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options, extras = gather(rest[5:])
    learnt = extras.sinks, extras.bias if rest[4] else None
    others = (q.new_empty(0 if x is None else x.shape, dtype=torch.float32) for x in learnt)
    return (
        *(_empty_result(x, x.size(3), x.dtype, options) for x in (q, k, v)),
        *others,
        _joined(q, zeros_for_learned(options, extras)),
    )


def dispatched_forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Extras | None, out: Tensor | None
) -> tuple[Tensor, Any]:
    """Run `forward` through its operator. The result has gradients only if the options ask for the LSE."""
    result, lse = _forward_operator(q, k, v, *flatten(options, extras or Extras()))
    if out is not None:
        check_like("out", out, result.shape, result.dtype, result.device)
    return result if out is None else out.copy_(result), lse if options.lse else None


def dispatched_backward(
    inputs: Sequence[Tensor], outputs: Outputs, options: Options, extras: Extras, into: Gradients | None, of_bias: bool
) -> Found:
    """Run `backward` through its operator."""
    fields = flatten(options._replace(wide=options.wide or into is not None), extras)
    d_q, d_k, d_v, d_sinks, d_bias, d_captured = _backward_operator(*inputs, *outputs, of_bias, *fields)
    has_sinks, has_bias = extras.sinks is not None, of_bias and extras.bias is not None
    own = Gradients(d_q, d_k, d_v, d_sinks if has_sinks else None, d_bias if has_bias else None)
    return Found(add_gradients(own, into), _parted(d_captured, options, extras))


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.inputs = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.set_materialize_grads(False)


def _save_nothing(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    pass


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    inputs = [other if x is None else x for x, other in zip(tensors, ctx.inputs, strict=True)]
    options, extras = gather(inputs[3:])
    outputs = Outputs(out, torch.zeros_like(out) if d_out is None else d_out, lse, d_lse)
    sinks_at, bias_at = (3 + Extras._fields.index(name) for name in ("sinks", "bias"))
    found = dispatched_backward(
        inputs[:3], outputs, options.for_gradients(), extras, None, ctx.needs_input_grad[bias_at]
    )
    gradients = dict(zip((0, 1, 2, sinks_at, bias_at), found.own, strict=True))
    gradients |= dict(enumerate(found.captured, 3 + _CAPTURED))
    return tuple(gradients.get(i) for i in range(len(inputs)))


_FORWARD = f"attention(Tensor q, Tensor k, Tensor v, {_FIELDS}) -> (Tensor, Tensor)"
_BACKWARD = (
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor d_out, Tensor lse, Tensor? d_lse, "
    f"bool of_bias, {_FIELDS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_forward_operator = with_derivative(
    "attention", define_operator(_FORWARD, _forward, _predict_forward), _save, _differentiate
)
_backward_operator = with_derivative(
    "attention_backward",
    define_operator(_BACKWARD, _backward, _predict_backward),
    _save_nothing,
    refuse_second_derivative,
)
