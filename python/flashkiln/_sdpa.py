"""The interface of torch.nn.functional.scaled_dot_product_attention."""

import math

import torch
from torch import Tensor

from ._backward import attend
from ._call import Options
from ._features import refuse, with_features


def _on_any_shapes(inputs: tuple[Tensor, Tensor, Tensor], options: Options, dropout: float, enable_gqa: bool) -> Tensor:
    """Broadcasts as PyTorch does, and folds the leading axes into one batch."""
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

    q = fold(q, heads)
    out, _ = attend(q, fold(k, kv_heads), fold(v, kv_heads), *with_features(q, options, dropout=dropout))
    return out.view((*batch, *out.shape[1:])[-rank:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on [..., head, token, channel] tensors, with the causal diagonal at the top left."""
    if attn_mask is not None:
        raise refuse("attn_mask", attn_mask)
    options = Options(True, "top_left", None, 0 if is_causal else None, scale)
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
        if dropout_p:
            return attend(query, key, value, *with_features(query, options, dropout=dropout_p))[0]
        return attend(query, key, value, options)[0]
    return _on_any_shapes((query, key, value), options, dropout_p, enable_gqa)
