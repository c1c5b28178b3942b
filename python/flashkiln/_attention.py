"""flashkiln's own interface: `attention` and `attention_backward`, and the parsing of their keywords."""

import operator
from collections.abc import Callable
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack  # which PyTorch depends on

from ._attend import attend, autocast
from ._backward import Gradients, Outputs, backward
from ._call import check_like
from ._dispatch import is_watched, refuse_derivative
from ._features import as_batch, with_cache, with_features, with_masks
from ._functions import TracedFunctions, trace_functions, with_functions
from ._helpers import check_tensors
from ._kernels import forced_variant, window_sides
from ._latent import as_single_queries, with_indices, with_latent
from ._layouts import BlockLayout
from ._library import DIAGONALS
from ._masks import PreparedMask
from ._narrow import Precision, with_channels_paired, with_narrow
from ._operators import dispatched_backward
from ._options import Cache, Extras, Options, half_dtype
from ._repeat import RepeatedForward, attention_signature, may_repeat, recall, remember
from ._rows import RowLayout


class Features(TypedDict, total=False):
    """The keywords that `attention` and `attention_backward` share."""

    causal: bool
    window: tuple[int | None, int | None] | None
    diagonal: Literal["top_left", "bottom_right"]
    causal_offset: int
    scale: float | None
    q_starts: Tensor | None
    kv_starts: Tensor | None
    soft_cap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout: float
    dropout_seed: Tensor | None
    mask: Tensor | PreparedMask | BlockLayout | None
    bias: Tensor | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    kv_lengths: Tensor | None
    left_pads: Tensor | None
    page_table: Tensor | None
    valid_keys: Tensor | None
    positions: Tensor | None
    tree: Tensor | None
    q_v: Tensor | None
    indices: Tensor | None
    row_layout: RowLayout | None
    precision: Precision
    q_descale: Tensor | float | None
    k_descale: Tensor | float | None
    v_descale: Tensor | float | None
    q_scales: Tensor | None
    k_scales: Tensor | None
    v_scales: Tensor | None
    tiled_scales: bool
    deterministic: bool
    batch_invariant: bool
    spare_sms: int
    out_dtype: torch.dtype | None
    variant: str | None
    tile: tuple[int, int] | None
    warps: int | None


_KEYWORDS = frozenset(Features.__annotations__)
_MASK_KEYWORDS = frozenset({"mask", "bias", "valid_keys", "positions", "tree"})
_NARROW_KEYWORDS = frozenset(name for name in _KEYWORDS if name.endswith(("precision", "descale", "scales")))
_TENSOR_KEYWORDS = frozenset(name for name, kind in Features.__annotations__.items() if kind == Tensor | None)
_TENSOR_KEYWORDS -= {"bias"}  # the bias, like the mask, has a type check of its own
_UNLISTED_KEYWORDS = _MASK_KEYWORDS | {
    "causal",
    "window",
    "kv_lengths",
    "kv_starts",
    "alibi_slopes",
    "score_mod",
    "mask_mod",
}
_PLAIN_KEYWORDS = _KEYWORDS - _MASK_KEYWORDS - _NARROW_KEYWORDS
_PLAIN_KEYWORDS -= {"q_starts", "kv_starts", "kv_lengths", "left_pads", "page_table", "q_v", "indices", "row_layout"}
_PLAIN_KEYWORDS -= {"soft_cap", "alibi_slopes", "sinks", "dropout", "dropout_seed", "score_mod", "mask_mod"}


def _read_cache(given: Features) -> Cache | None:
    cache = Cache(given.get("kv_lengths"), 0, given.get("left_pads"), given.get("page_table"))
    if cache.lengths is None and (cache.left_pads is not None or cache.page_table is not None):
        raise ValueError("flashkiln: left_pads and page_table need kv_lengths")
    if cache.lengths is not None and given.get("kv_starts") is not None:
        raise ValueError("flashkiln: a cache takes kv_lengths, so kv_starts cannot be given too")
    return None if cache.lengths is None else cache


def _check_indexed(q: Tensor, given: Features) -> None:
    if q.dim() not in (3, 4):
        raise ValueError(f"flashkiln: q has shape {tuple(q.shape)}; with indices it must have 3 or 4 axes")
    for name, value in given.items():
        if name in _UNLISTED_KEYWORDS and value is not None and value is not False:
            raise NotImplementedError(
                f"flashkiln: indices alone say which keys a query sees, so {name} cannot be given"
            )


def _read_extras(
    inputs: list[Tensor], given: Features, options: Options, traced: TracedFunctions | None
) -> tuple[list[Tensor], Options, Extras]:
    check_tensors(**{name: value for name, value in given.items() if name in _TENSOR_KEYWORDS})
    q_starts, kv_starts, cache = given.get("q_starts"), given.get("kv_starts"), _read_cache(given)
    if q_starts is None and kv_starts is not None:
        raise ValueError("flashkiln: kv_starts needs q_starts")
    if given.get("indices") is not None:
        q_starts = None  # each query has a list of its own, so its sequence does not matter
    if q_starts is not None:
        inputs = as_batch(*inputs) if cache is None else [*as_batch(inputs[0]), *inputs[1:]]
        kv_starts = q_starts if kv_starts is None and cache is None else kv_starts
    indices, q_v, listers = given.get("indices"), given.get("q_v"), inputs[0]
    if indices is not None:
        _check_indexed(listers, given)
        inputs, q_v = [as_single_queries(listers), *inputs[1:]], None if q_v is None else as_single_queries(q_v)
    elif q_starts is not None and q_v is not None:
        (q_v,) = as_batch(q_v)
    q, k, _ = inputs
    options, extras = with_features(
        q,
        options,
        starts=None if q_starts is None else (q_starts, kv_starts),
        soft_cap=given.get("soft_cap") or 0.0,
        slopes=given.get("alibi_slopes"),
        sinks=given.get("sinks"),
        dropout=given.get("dropout", 0.0),
        seed=given.get("dropout_seed"),
    )
    if cache is not None:
        options, extras = with_cache(q, k, options, extras, cache)
    if indices is not None:
        options, extras = with_indices(listers, k, options, extras, indices)
    options, extras = with_latent(inputs, options, extras, q_v, given.get("row_layout"))
    options, extras = with_functions(options, extras, traced)
    masks: dict[str, Any] = {name: value for name, value in given.items() if name in _MASK_KEYWORDS}
    narrow: dict[str, Any] = {name: value for name, value in given.items() if name in _NARROW_KEYWORDS}
    if narrow:
        inputs = [q, k, with_channels_paired(inputs[2], k.size(1))]
        options, extras = with_narrow(inputs, options, extras, **narrow)
    return inputs, *(with_masks(q, k, options, extras, **masks) if masks else (options, extras))


def _read(
    inputs: list[Tensor], given: Features, lse: bool, traced: TracedFunctions | None
) -> tuple[list[Tensor], Options, Extras | None]:
    if not given.keys() <= _KEYWORDS:
        known = ", ".join(Features.__annotations__)
        raise TypeError(f"flashkiln: unknown keyword {min(given.keys() - _KEYWORDS)!r}; known: {known}")
    diagonal, out_dtype = given.get("diagonal", "bottom_right"), given.get("out_dtype")
    if diagonal not in DIAGONALS:
        raise ValueError(f"flashkiln: diagonal is {diagonal!r}; it must be 'top_left' or 'bottom_right'")
    left, right = window_sides(given.get("causal", False), given.get("window"))
    variant = forced_variant(given.get("variant"), given.get("tile"), given.get("warps"))
    offset = operator.index(given.get("causal_offset", 0))
    wide, modes = out_dtype == torch.float32, (bool(given.get("batch_invariant")), given.get("spare_sms", 0))
    options = Options(False, diagonal, left, right, given.get("scale"), lse, offset, variant, wide, *modes)
    if out_dtype is not None and not wide:
        options = options._replace(half=out_dtype if out_dtype.itemsize == 2 else None)
        if out_dtype != half_dtype(inputs[0].dtype, inputs[2].dtype, options) or not out_dtype.is_floating_point:
            raise NotImplementedError(f"flashkiln: out_dtype is {out_dtype}; it must be the inputs' or torch.float32")
    if given.get("deterministic"):
        options = options.with_on(deterministic=True)
    return (inputs, options, None) if given.keys() <= _PLAIN_KEYWORDS else _read_extras(inputs, given, options, traced)


def _attend_listed(
    inputs: list[Tensor], options: Options, extras: Extras, rows: torch.Size, out: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend with each query as an entry of the batch, and give the results the caller's shape of `rows`."""
    q, k, v = inputs
    if out is not None and out.shape[:-1] != rows:
        raise ValueError(f"flashkiln: out has shape {tuple(out.shape)}; it must begin with {tuple(rows)}")
    is_direct = out is not None and (out.dim() == 3 or out.is_contiguous())
    result, lse = attend(q, k, v, options, extras, as_single_queries(out) if out is not None and is_direct else None)
    result = result.reshape(*rows, result.size(3))
    if out is not None and not is_direct:
        check_like("out", out, result.shape, result.dtype, result.device)
        out.copy_(result)
    result = result if out is None else out
    return (result, lse.reshape(rows).transpose(-1, -2).contiguous()) if options.lse else result


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    out: Tensor | None = ...,
    **features: Unpack[Features],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    out: Tensor | None = ...,
    **features: Unpack[Features],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    **features: Unpack[Features],
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(scale * q k^T) v on [batch, token, head, channel] tensors.

    Causal masks, windows and ALiBi measure from a query's position p. Query i has p = i + causal_offset with
    diagonal="top_left", and p = i + causal_offset + kv_len - q_len with "bottom_right", the default. A query that sees
    no key gives an output of 0 and a log-sum-exp (LSE) of -inf.

    Args:
        q, k, v: FP16 or BF16, or already quantised to FP8, INT8, MXFP8 or NVFP4. The number of heads in k and v must
            divide the number in q (GQA or MQA). v may have another head size, as in MLA.
        return_lse: also return each row's log-sum-exp, as FP32 [batch, head, token]. It has a gradient too.
        out: where to write the result. It may be one of the inputs, but must not overlap them otherwise.
        causal: a query sees no key after p.
        window: a sliding window (left, right). A query sees the keys from p - left to p + right. None leaves that side
            unlimited.
        scale: the factor of q k^T, any finite number. The default is 1 / sqrt(head size).
        q_starts, kv_starts: cumulative lengths (cu_seqlens) of a varlen, or packed, batch, whose tensors have no batch
            axis. Sequence b has the tokens starts[b]:starts[b + 1]. kv_starts defaults to q_starts.
        soft_cap: a score s becomes soft_cap * tanh(s / soft_cap).
        alibi_slopes: [head] or [batch, head]. slope * |p - key index| is subtracted from each score.
        sinks: [head] attention sinks. Each is an extra score in every row's softmax, for a key whose value vector is
            zero. The sinks have a gradient.
        dropout: the probability that an attention weight is dropped.
        dropout_seed: one int64 on the device. By default it is drawn from PyTorch's generator.
        mask: booleans that broadcast to [batch, head, query, key] and are true where the key is visible; the result of
            `prepare_mask`; or a `BlockLayout`, for block-sparse attention.
        bias: floats that broadcast to [batch, head, query, key] and are added to the scores. It has a gradient.
        score_mod, mask_mod: functions of (score, b, h, p, key index) and (b, h, p, key index), written as for
            FlexAttention; see docs/functions.md. The floating-point tensors that score_mod indexes have gradients.
        kv_lengths: [batch]. It makes k and v a KV cache, and gives the number of keys in each sequence, including those
            of the query tokens.
        left_pads: [batch]. The number of keys at the start of each cached sequence that are padding and are ignored.
        page_table: [batch, page], the page numbers of a paged KV cache. k and v are then [page, token, head, channel],
            with pages of any size.
        valid_keys: booleans [batch, key], or `pack_bits` of them. Keys marked false (holes) are ignored, and may hold
            NaN.
        positions: integers [batch, key]. A window and ALiBi then measure distance by these positions instead of by
            index. A query takes the position of key p.
        tree: a tree mask for speculative decoding, as booleans [batch, query, query] or `pack_bits` of them as int64
            [batch, query]. Among the keys of the query tokens, each query sees only those marked true. Sequences of
            over 64 queries ignore it.
        q_v: more channels of each query, which meet v: the scores are q k^T + q_v v^T, as in MLA. The default scale
            then counts the channels of both.
        indices: integers [batch, query, count], or [query, count] for a q of 3 axes. Each query sees only the keys of
            its list, where an entry is page * page_size + token of a cache k and v, or -1 for no key.
        row_layout: a `RowLayout`. k and v are then both a cache of bytes, whose FP8 rows hold their own scales.
        precision: quantise 16-bit inputs to "int8", "int4", "e4m3", "e5m2", "mxfp8" or "nvfp4". A pair names the
            precision of the q k^T GEMM and then that of the P v GEMM.
        q_descale, k_descale, v_descale: the dequantisation factors of quantised inputs. They broadcast to [batch, KV
            head].
        q_scales, k_scales, v_scales, tiled_scales: the block scales of MXFP8, NVFP4 and INT8 inputs, and their layout;
            see docs/precision.md.
        deterministic: make the gradients bitwise identical from run to run. The output always is.
        batch_invariant: give a token the same bits in any batch, and in a prefill, a chunk or a decode.
        spare_sms: the number of SMs to leave free for other work.
        out_dtype: torch.float32 gives a result that is not rounded to 16 bits. Quantised inputs give BF16 by default,
            or FP16 if asked.
        variant: the kernel to use, by its name or by tags such as "warp" or "s3-classic".
        tile, warps: force a kernel with this tile of (queries, keys), or this many warps.
    """
    q, k, v = autocast(q, k, v)
    traced = trace_functions(q, features)
    signature = attention_signature(q, k, v, features, out, return_lse, traced)
    if (repeat := recall(signature)) and (results := repeat(q, k, v, out, features, traced)) is not None:
        return results

    inputs, options, extras = _read([q, k, v], features, return_lse, traced)
    if extras is not None and extras.indices is not None:
        return _attend_listed(inputs, options, extras, q.shape[:-1], out)
    q, k, v = inputs
    packed = options.sequences is not None
    result, lse = attend(q, k, v, options, extras, as_batch(out)[0] if packed and out is not None else out)
    if packed:
        result, lse = result.squeeze(0) if out is None else out, lse.squeeze(0) if return_lse else None
    if signature is not None and repeat is None and may_repeat(options, extras, features, out):
        remember(signature, RepeatedForward(inputs, options, extras, features, (result, lse)))
    return (result, lse) if return_lse else result


@torch.no_grad()
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    *,
    d_lse: Tensor | None = None,
    add_to: tuple[Tensor, ...] | None = None,
    **features: Unpack[Features],
) -> Gradients:
    """Compute the gradients of `attention` without autograd, as a tuple (q, k, v, sinks, bias).

    `out` and `lse` may come from attention over a longer run of keys, of which k and v are a part, as in ring
    attention. The keywords are those of `attention`, but out_dtype and variant apply to the gradients, and dropout
    needs the forward's dropout_seed. The bias's gradient is always FP32, with 4 axes, and is not broadcast over the
    keys. Only autograd gives the gradients of a score_mod's tensors.

    Args:
        add_to: FP32 tensors for q, k, v and optionally the sinks and the bias. The gradients are added to them, and
            they are returned.
    """
    for name in ("q_v", "indices", "row_layout"):
        if features.get(name) is not None:
            raise NotImplementedError(f"flashkiln: {name} is not supported in the backward pass")
    if features.get("dropout") and features.get("dropout_seed") is None:
        raise ValueError("flashkiln: the backward of dropout needs the forward's dropout_seed")
    if add_to is not None and len(add_to) not in (3, 4, 5):
        raise ValueError(
            f"flashkiln: add_to has {len(add_to)} tensors; it takes q's, k's and v's, then the sinks' and the bias's"
        )
    traced = trace_functions(q, features)
    inputs, options, extras = _read([q, k, v], features, False, traced)
    outputs, sums = Outputs(out, d_out, lse, d_lse), None if add_to is None else Gradients(*add_to)
    refuse_derivative("scale", options.scale)
    watched = is_watched(q, k, v, *outputs, *add_to or (), *(extras or Extras()).tensors())
    run = dispatched_backward if watched else backward
    if options.sequences is None:
        return run(inputs, outputs, options, extras or Extras(), sums, of_bias=True).own

    out, d_out = as_batch(out, d_out)
    outputs = Outputs(out, d_out, lse.unsqueeze(0), None if d_lse is None else d_lse.unsqueeze(0))
    batched = sums and sums._replace(**dict(zip("qkv", as_batch(*sums[:3]), strict=True)))
    found = run(inputs, outputs, options, extras or Extras(), batched, of_bias=False).own
    return sums or Gradients(found.q[0], found.k[0], found.v[0], found.sinks)
