"""The interface of flash_attn 2.8."""

import math
from typing import Any

from torch import Tensor

from ._forward import Options, forward, refuse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, token, head, channel] tensors, with the causal diagonal at the bottom right.

    Returns the output, or with `return_attn_probs` the triple (output, LSE, an empty tensor). As in flash_attn, a row
    that sees no key has an LSE of +inf. The forward pass is always deterministic.
    """
    if dropout_p:
        raise refuse("dropout_p", dropout_p)
    if softcap:
        raise refuse("softcap", softcap)
    if alibi_slopes is not None:
        raise refuse("alibi_slopes", alibi_slopes)
    left, right = window_size
    if left < -1 or right < -1:
        raise ValueError(f"flashkiln: window_size is {window_size}; each side must be -1, for no limit, or more")
    if left >= 0 and left < k.size(1) - 1:
        raise refuse("window_size", window_size)
    if causal:
        right = 0

    options = Options(False, "bottom_right" if right >= 0 else None, max(right, 0), softmax_scale, return_attn_probs)
    out, lse = forward(q, k, v, options)
    if not return_attn_probs:
        return out
    if k.size(1) == 0 or (right >= 0 and q.size(1) > k.size(1) + right):
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    return out, lse, q.new_empty(0)
