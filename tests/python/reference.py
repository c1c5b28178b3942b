"""Attention with every feature in plain PyTorch, on one sequence at a time, and the accuracy rule for training."""

import itertools
import math

import torch

from flashkiln import attention


def one_sequence(
    q,
    k,
    v,
    kept,
    slopes,
    sinks,
    causal=False,
    window=None,
    diagonal="bottom_right",
    causal_offset=0,
    scale=None,
    soft_cap=None,
    dropout=0.0,
):
    """On [token, head, channel] tensors. Returns O, and the LSE as [head, token]."""
    q, k, v = (x.transpose(0, 1).repeat_interleave(q.size(1) // x.size(1), dim=0) for x in (q, k, v))
    (heads, q_len, dim), kv_len = q.shape, k.size(1)
    position = torch.arange(q_len, device=q.device) + causal_offset + (kv_len - q_len) * (diagonal == "bottom_right")
    ahead = torch.arange(kv_len, device=q.device) - position.view(-1, 1)
    left, right = (math.inf if side is None else side for side in window or (None, None))
    visible = (ahead >= -left) & (ahead <= (min(right, 0) if causal else right))

    scores = q @ k.transpose(1, 2) * (dim**-0.5 if scale is None else scale)
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    if slopes is not None:
        scores = scores - (slopes.view(-1, 1, 1) * ahead.abs()).to(q.dtype)
    is_empty = ~visible.any(1, keepdim=True) & (sinks is None)
    sink = torch.full((heads,), -math.inf, device=q.device) if sinks is None else sinks
    sink = sink.to(q.dtype).view(-1, 1, 1).expand(-1, q_len, 1).masked_fill(is_empty, 0)  # so that no row is all -inf
    scores = torch.cat((scores.masked_fill(~visible, -math.inf), sink), dim=2)
    weights = scores.softmax(2)[..., :-1]
    if dropout:
        weights = weights * kept[:, :q_len, :kv_len] / (1 - dropout)
    return (weights @ v).transpose(0, 1), scores.logsumexp(2).masked_fill(is_empty[:, 0], -math.inf)


def dropout_mask(sequences, heads, q_len, kv_len, dropout, seed):
    """[sequence, head, query, key], read from a dense call whose values are one-hot."""
    zeros = torch.zeros(sequences, max(q_len, kv_len), heads, 64, dtype=torch.bfloat16, device=seed.device)
    one_hot = (
        torch.eye(kv_len, kv_len + -kv_len % 64 + 64).to(zeros).view(1, kv_len, 1, -1).expand(sequences, -1, heads, -1)
    )
    slabs = [
        attention(zeros[:, :q_len], zeros[:, :kv_len], v, dropout=dropout, dropout_seed=seed)
        for v in one_hot.split(64, 3)
    ]
    return torch.cat(slabs, dim=3).transpose(1, 2)[..., :kv_len] > 0


def plain_attention(
    q, k, v, sinks=None, q_starts=None, kv_starts=None, alibi_slopes=None, dropout_seed=None, **features
):
    """Takes what flashkiln.attention takes, and returns O and the LSE in the inputs' dtype."""
    if q_starts is None:
        sequences = list(zip(q, k, v, strict=True))
    else:
        bounds = (itertools.pairwise(starts.tolist()) for starts in (q_starts, kv_starts))
        sequences = [(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in zip(*bounds, strict=True)]
    count, heads = len(sequences), q.size(-2)
    kept = slopes = [None] * count
    if features.get("dropout"):
        longest = (max(len(sequence[i]) for sequence in sequences) for i in (0, 1))
        kept = dropout_mask(count, heads, *longest, features["dropout"], dropout_seed)
    if alibi_slopes is not None:
        slopes = alibi_slopes.expand(count, heads)
    outs, lses = zip(
        *(one_sequence(*s, kept[i], slopes[i], sinks, **features) for i, s in enumerate(sequences)), strict=True
    )
    return (torch.stack(outs), torch.stack(lses)) if q_starts is None else (torch.cat(outs), torch.cat(lses, dim=1))


def with_gradients(function, inputs, d_out, d_lse, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out, lse = function(*leaves)
    loss = (out.double() * d_out).sum() + (0 if d_lse is None else (lse.double().nan_to_num(0, 0, 0) * d_lse).sum())
    return out.detach(), *torch.autograd.grad(loss, leaves)


def assert_trains_accurately(function, q, k, v, through_lse=False, **features):
    """`function(q, k, v[, sinks])` gives O and the LSE. Against FP64, O may have twice the error of plain PyTorch and
    the gradients three times, plus one rounding."""
    inputs = [q, k, v] + ([features.pop("sinks")] if "sinks" in features else [])
    d_out = torch.randn(*q.shape[:-1], v.size(-1)).to(q).double()
    d_lse = torch.randn(q.shape[:-1]).to(q).double().transpose(-1, -2) if through_lse else None
    exact, plain = (
        with_gradients(lambda *x: plain_attention(*x, **features), inputs, d_out, d_lse, dtype)
        for dtype in (torch.float64, q.dtype)
    )
    ours = with_gradients(function, inputs, d_out, d_lse)
    for name, got, wanted, usual in zip(("O", "dQ", "dK", "dV", "dSinks"), ours, exact, plain, strict=False):
        allowed = (2 if name == "O" else 3) * (usual - wanted).abs().max() + wanted.abs().max() * torch.finfo(
            q.dtype
        ).eps / 2
        assert got.shape == wanted.shape, name
        assert (got - wanted).abs().max() <= allowed, name
