"""The rotary embedding in plain PyTorch, computed in FP32. Tables are [position, pair]; later channels do not turn."""

import torch
from torch import Tensor


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is [..., token, head, channel], and the tables have a row for each of its tokens."""
    cos, sin, turning = cos.unsqueeze(-2).float(), sin.unsqueeze(-2).float(), 2 * cos.size(-1)
    axis = -1 if interleaved else -2
    real, imaginary = x[..., :turning].float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=axis)
    return torch.cat((turned.flatten(-2).to(x.dtype), x[..., turning:]), dim=-1)


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    if starts is None:
        return torch.arange(x.size(1), device=x.device) + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    tokens = torch.arange(x.size(0), device=x.device)
    sequence = torch.bucketize(tokens, starts[1:-1].long(), right=True)
    return tokens + (offsets - starts[:-1])[sequence]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, token, head, channel], or packed. Each sequence's first token has the position of its offset."""
    if 2 * cos.size(-1) > x.size(-1):
        raise ValueError(f"flashkiln: the rotary tables have {cos.size(-1)} pairs, but x has {x.size(-1)} channels")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    turned = apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
    return x.copy_(turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place. qkv is [batch, token, 3, head, channel], or has the heads of q, k and v along one axis."""
    if qkv.dim() == 4 and num_heads_q is None:
        raise ValueError("flashkiln: a qkv with 4 axes needs num_heads_q")
    heads = num_heads_q or 0
    parts: tuple[int | slice, ...] = (
        (0, 1) if qkv.dim() == 5 else (slice(heads), slice(heads, (qkv.size(2) + heads) // 2))
    )
    k_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for part, tables in zip(parts, ((cos, sin), k_tables), strict=True):
        apply_rotary_emb(qkv[:, :, part], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """In place. kv is [batch, token, 2, head, channel]."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Pair i of `dim` channels turns by base ** (-2i / dim) for each position."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise NotImplementedError("flashkiln: RotaryEmbedding does not take scale_base")
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turn qkv in place; or, with kv, q and kv."""
        length = max_seqlen or qkv.size(1) + int(torch.as_tensor(seqlen_offset).max())
        rates = self.base ** (torch.arange(0, self.dim, 2, device=qkv.device).float() / -self.dim)
        angles = torch.arange(length, device=qkv.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
