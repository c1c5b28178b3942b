"""The interface of FlashAttention 3, which the stand-in offers as the module `flash_attn_interface`.

It differs from flash_attn 2.8's in the order of its arguments, and in having no dropout or ALiBi. A row that sees no
key has an LSE of -inf. `pack_gqa`, `scheduler_metadata` and the longest lengths are hints that the kernels do not need.
As in the versions that SGLang calls, the functions also take `sinks`.
"""

from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from ..._cache import Rotary, append, warn_if_detached
from ..._features import as_batch, capacity_of, integers, read_starts
from ..._flash_attn import options_for
from ..._narrow import read_descale
from ..._options import Cache, Scales
from ..._routing import chosen_precision

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
_Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _features(
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    chunk: int,
    softcap: float,
    sm_margin: int,
    qv: Tensor | None,
    descales: _Descales,
    sinks: Tensor | None,
) -> dict[str, Any]:
    """Translate the arguments that all the functions share to keywords of `attention`."""
    options = options_for(window_size, causal, None, False)
    features: dict[str, Any] = {"scale": scale, "window": (options.left, options.right), "soft_cap": softcap}
    features |= {f"{role}_descale": x for role, x in zip("qkv", descales, strict=True) if x is not None}
    if chunk < 0:
        raise ValueError(f"flashkiln: attention_chunk is {chunk}; it must be positive, or 0 for none")
    in_chunk = (lambda _b, _h, q, k: q // chunk == k // chunk) if chunk else None
    return {**features, "q_v": qv, "sinks": sinks, "mask_mod": in_chunk, "spare_sms": sm_margin}


def _attend(q: Tensor, k: Tensor, v: Tensor, kv_len: int, features: dict[str, Any], return_lse: bool) -> Any:
    obstacle = None if features["mask_mod"] is None else "attention_chunk"
    if (precision := chosen_precision(q, k, v, kv_len, obstacle if features["q_v"] is None else "qv")) is not None:
        features["precision"] = precision
    if not return_lse:
        return attention(q, k, v, **features)
    out, lse = attention(q, k, v, return_lse=True, **features)
    return out, lse.detach()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention on [batch, token, head, channel]. Return the output, or with `return_attn_probs` (output, LSE)."""
    descales = q_descale, k_descale, v_descale
    features = _features(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, qv, descales, sinks)
    return _attend(q, k, v, k.size(1), features | {"deterministic": deterministic}, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [batch, token, 3, head, channel], or on the heads of Q, K and V side by side."""
    if qkv.dim() == 5 and qkv.size(2) == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and num_heads_q and qkv.size(2) > num_heads_q and (qkv.size(2) - num_heads_q) % 2 == 0:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    else:
        wanted = "[batch, token, 3, head, channel], or [batch, token, num_heads_q + 2 * KV heads, channel]"
        raise ValueError(f"flashkiln: qkv has shape {tuple(qkv.shape)}; it must be {wanted}")
    descales = q_descale, k_descale, v_descale
    features = _features(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, None, descales, None)
    return _attend(q, k, v, k.size(1), features | {"deterministic": deterministic}, return_attn_probs)


def _with_unused(q_starts: Tensor, kv_starts: Tensor, q_used: Tensor | None, kv_used: Tensor | None) -> dict[str, Any]:
    """Cut each sequence in three: its used queries and keys, its other queries with no key, and its other keys."""

    def ends_of(name: str, starts: Tensor, used: Tensor | None) -> Tensor:
        used = integers(name, used, (starts.size(0) - 1,), starts)
        return starts[1:] if used is None else torch.minimum(starts[:-1] + used, starts[1:])

    def joined(starts: Tensor, *ends: Tensor) -> Tensor:
        return torch.cat((starts[:1], torch.stack((*ends, starts[1:]), 1).flatten()))

    q_ends, kv_ends = ends_of("seqused_q", q_starts, q_used), ends_of("seqused_k", kv_starts, kv_used)
    return {"q_starts": joined(q_starts, q_ends, q_starts[1:]), "kv_starts": joined(kv_starts, kv_ends, kv_ends)}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention on a varlen batch. With `seqused_q` and `seqused_k`, only the first tokens of each sequence count."""
    q_starts = read_starts("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q, q)
    kv_starts = read_starts("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q, q)
    batch, packing = q_starts.size(0) - 1, {"q_starts": q_starts, "kv_starts": kv_starts}
    descales: Any = q_descale, k_descale, v_descale
    if seqused_q is not None or seqused_k is not None:
        packing = _with_unused(q_starts, kv_starts, seqused_q, seqused_k)
        descales = [read_descale("a descale", x, (batch, k.size(-2)), q) for x in descales]
        descales = [None if x is None else x.repeat_interleave(3, 0) for x in descales]
    features = _features(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, qv, descales, sinks)
    features |= {"deterministic": deterministic, **packing}
    return _attend(q, k, v, k.size(0) // max(batch, 1), features, return_attn_probs)


# ---- With a KV cache


def _counts(x: Tensor, starts: Tensor | None) -> Tensor | int:
    return x.size(1) if starts is None else starts.diff()


def _positions(first: Tensor, x: Tensor, starts: Tensor | None, steps: bool) -> Tensor:
    """Return the positions of x's tokens: their sequence's `first`, and with `steps` one more for each token."""
    places = torch.arange(x.size(-3), dtype=torch.int32, device=x.device)
    if starts is None:
        return first[:, None] + places * steps
    owners = torch.searchsorted(starts[1:-1], places, right=True)
    return first[owners] + (places - starts[owners]) * steps


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Write k and v into the caches after cache_seqlens keys, and attend to all. num_splits=1 is batch-invariant.

    Return the output, or (output, LSE) and two empty tensors, where FlashAttention 3 has its splits' accumulators.
    """
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("flashkiln: k and v must be given together, and so must rotary_cos and rotary_sin")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise ValueError("flashkiln: the rotary embedding needs new k and v, and they need cache_seqlens")
    warn_if_detached("flash_attn_with_kvcache", q, k_cache, v_cache, k, v, qv, sinks)
    q_starts = None if cu_seqlens_q is None else read_starts("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q, q)
    batch = q.size(0) if q_starts is None else q_starts.size(0) - 1
    if (rows := integers("cache_batch_idx", cache_batch_idx, (batch,), q)) is not None:
        page_table = rows[:, None] if page_table is None else page_table[rows]
    if not isinstance(cache_seqlens, Tensor):
        room = capacity_of(Cache(page_table=page_table), k_cache)
        cache_seqlens = q.new_full((batch,), room if cache_seqlens is None else cache_seqlens, dtype=torch.int32)
    descales, lengths = (q_descale, k_descale, v_descale), cache_seqlens
    features = _features(softmax_scale, causal, window_size, attention_chunk, softcap, sm_margin, qv, descales, sinks)

    with torch.no_grad():
        if k is not None and v is not None:
            starts, caches = cu_seqlens_k_new, (k_cache, v_cache)
            starts = None if starts is None else read_starts("cu_seqlens_k_new", starts, starts, q)
            k, v = (k, v) if starts is None else as_batch(k, v)
            lengths = cache_seqlens + _counts(k, starts)
            cache, rotary, positions = Cache(lengths, 0, cache_leftpad, page_table), None, None
            if rotary_cos is not None and rotary_sin is not None:
                rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
                first = cache_seqlens if rotary_seqlens is None else rotary_seqlens
                steps = features["window"] != (None, None) or attention_chunk > 0
                q = _rotated(q, caches, cache, rotary, q_starts, _positions(first, q, q_starts, steps))
                positions = _positions(first, k, starts, True)
            k_factor, v_factor = (read_descale("a descale", x, (batch, k.size(-2)), q) for x in descales[1:])
            scales = Scales(None, k_factor, v_factor)
            append(caches, cache, (k, v), None, rotary, q_starts=starts, positions=positions, scales=scales)
        features |= {"q_starts": q_starts, "kv_lengths": lengths, "left_pads": cache_leftpad, "page_table": page_table}
        features["batch_invariant"] = num_splits == 1
        if not return_softmax_lse:
            return attention(q, k_cache, v_cache, **features)
        out, lse = attention(q, k_cache, v_cache, return_lse=True, **features)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _rotated(
    q: Tensor, caches: tuple[Tensor, Tensor], cache: Cache, rotary: Rotary, starts: Tensor | None, positions: Tensor
) -> Tensor:
    batched = q if starts is None else as_batch(q)[0]
    rotated = append(caches, cache, None, batched, rotary, q_starts=starts, positions=positions)
    assert rotated is not None
    return rotated.view(q.shape)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """Return a placeholder for `scheduler_metadata`. The kernels divide their work on the device, and read none."""
    return cache_seqlens.new_zeros(1)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge [split, batch, token, head, channel] by the LSEs, [split, batch, token, head], in plain PyTorch."""
    lse = lse_partial.logsumexp(0)
    weighted = out_partial * (lse_partial - lse).exp()[..., None]
    merged = weighted.masked_fill(lse_partial.isneginf()[..., None], 0).sum(0)  # an empty split may hold anything
    return merged.to(out_dtype or out_partial.dtype) if out is None else out.copy_(merged), lse
