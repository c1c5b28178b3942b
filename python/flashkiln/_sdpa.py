"""The interface of torch.nn.functional.scaled_dot_product_attention."""

import math
from typing import Any

import torch
from torch import Tensor

from ._attend import attend, autocast
from ._features import with_features, with_masks
from ._layouts import BlockLayout
from ._masks import PreparedMask, check_mask_type, is_causal_bias
from ._narrow import Precision, read_precision
from ._options import Options

Mask = Tensor | PreparedMask | BlockLayout | None
_UNMASKED, _CAUSAL = (Options(True, "top_left", None, right) for right in (None, 0))  # made once, to save host time


def _on_batches(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, dropout: float) -> Tensor:
    features = with_features(q, options, dropout=dropout)
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        features = with_masks(q, k, *features, bias=mask)
    elif mask is not None:
        if not isinstance(mask, BlockLayout) and len(mask.shape) > 2 and mask.shape[-3] not in (1, q.size(1)):
            raise ValueError(f"flashkiln: attn_mask has {mask.shape[-3]} heads; it must have 1 or {q.size(1)}")
        features = with_masks(q, k, *features, mask=mask)
    return attend(q, k, v, *features)[0]


def _fold_mask(mask: Mask, batch: torch.Size) -> Mask:
    """Flatten the mask's leading axes into one batch axis, or drop them if they are all 1."""
    if not isinstance(mask, Tensor) or mask.dim() <= 3:
        return mask
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(mask.shape[-3:])
    try:
        return mask.expand(*batch, *mask.shape[-3:]).reshape(math.prod(batch), *mask.shape[-3:])
    except RuntimeError:
        shape = tuple(mask.shape)
        raise ValueError(f"flashkiln: attn_mask has shape {shape}; the batch is {tuple(batch)}") from None


def _on_any_shapes(
    inputs: tuple[Tensor, Tensor, Tensor], mask: Mask, options: Options, dropout: float, enable_gqa: bool
) -> Tensor:
    """Attend on inputs of any rank: broadcast them as PyTorch does, and flatten the leading axes into one batch."""
    rank = max(x.dim() for x in inputs)
    if min(x.dim() for x in inputs) < 2:
        raise ValueError("flashkiln: query, key and value must have at least 2 axes")
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in inputs)
    q_heads, k_heads, v_heads = counts = [x.size(-3) for x in (q, k, v)]
    heads = q_heads if enable_gqa or q_heads != 1 else max(counts)
    kv_heads = math.lcm(k_heads, v_heads)
    if not enable_gqa and any(count not in (1, heads) for count in counts):
        raise ValueError(f"flashkiln: query, key and value have {counts} heads; grouped heads need enable_gqa=True")
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    except RuntimeError as error:
        raise ValueError(f"flashkiln: the batch axes of query, key and value do not broadcast: {error}") from None

    def fold(x: Tensor, count: int) -> Tensor:
        if x.size(-3) not in (1, count):
            x = x.repeat_interleave(count // x.size(-3), dim=-3)
        return x.expand(*batch, count, *x.shape[-2:]).reshape(math.prod(batch), count, *x.shape[-2:])

    out = _on_batches(fold(q, heads), fold(k, kv_heads), fold(v, kv_heads), _fold_mask(mask, batch), options, dropout)
    return out.view((*batch, *out.shape[1:])[-rank:])


def _with_causal_bias(options: Options, bias: Any, query: Tensor, key: Tensor) -> Options:
    lengths = bias.seq_len_q, bias.seq_len_kv
    if options.right is not None or lengths != (*query.shape[-2:-1], *key.shape[-2:-1]):
        wanted = "it must have the lengths of query and key, and is_causal must be off"
        raise ValueError(f"flashkiln: attn_mask is a CausalBias for the lengths {lengths}; {wanted}")
    return options._replace(right=0, diagonal="bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: Precision = None,
) -> Tensor:
    """Attention on [..., head, token, channel] tensors, with the causal diagonal at the top left.

    attn_mask is a boolean or additive tensor, the result of `prepare_mask` or a `BlockLayout`, and may be combined with
    is_causal. It may also be one of PyTorch's CausalBias objects. `precision` is as in `attention`.
    """
    options = _CAUSAL if is_causal else _UNMASKED
    if scale is not None:
        options = Options(True, "top_left", None, options.right, scale)
    if precision is not None:
        options = options._replace(precision=read_precision(precision))
    if attn_mask is not None and is_causal_bias(attn_mask):
        options, attn_mask = _with_causal_bias(options, attn_mask, query, key), None
    elif attn_mask is not None and not isinstance(attn_mask, PreparedMask | BlockLayout):
        check_mask_type("attn_mask", attn_mask)
    query, key, value = autocast(query, key, value)
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
        if not (dropout_p or attn_mask is not None):
            return attend(query, key, value, options)[0]
        if attn_mask is None or isinstance(attn_mask, BlockLayout) or len(attn_mask.shape) <= 4:
            return _on_batches(query, key, value, attn_mask, options, dropout_p)
    return _on_any_shapes((query, key, value), attn_mask, options, dropout_p, enable_gqa)
