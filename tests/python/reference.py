"""Attention with every feature in plain PyTorch, on one sequence at a time, and the accuracy rule for training."""

import itertools
import math

import torch
from support import assert_near_exact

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
    mask=None,
    bias=None,
    positions=None,
):
    """On [token, head, channel] tensors, and a mask and bias of [head, query, key]. Returns O, and the LSE as
    [head, token]."""
    q, k, v = (x.transpose(0, 1).repeat_interleave(q.size(1) // x.size(1), dim=0) for x in (q, k, v))
    (heads, q_len, dim), kv_len = q.shape, k.size(1)
    position = torch.arange(q_len, device=q.device) + causal_offset + (kv_len - q_len) * (diagonal == "bottom_right")
    ahead = torch.arange(kv_len, device=q.device) - position.view(-1, 1)
    left, right = (math.inf if side is None else side for side in window or (None, None))
    right = min(right, 0) if causal else right
    visible = ahead <= (right if positions is None or right == 0 else math.inf)
    if positions is not None and kv_len:
        ahead = positions - positions[position.clamp(0, kv_len - 1)].view(-1, 1)
        visible = visible & (ahead <= (right or math.inf))
    visible = (visible & (ahead >= -left) & (True if mask is None else mask)).expand(heads, -1, -1)

    scores = q @ k.transpose(1, 2) * (dim**-0.5 if scale is None else scale)
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    if slopes is not None:
        scores = scores - (slopes.view(-1, 1, 1) * ahead.abs()).to(q.dtype)
    if bias is not None:
        scores, visible = scores + bias.to(q.dtype), visible & (bias > -math.inf)
    is_empty = ~visible.any(2, keepdim=True) & (sinks is None)
    sink = torch.full((heads,), -math.inf, device=q.device) if sinks is None else sinks
    sink = sink.to(q.dtype).view(-1, 1, 1).expand(-1, q_len, 1).masked_fill(is_empty, 0)  # so that no row is all -inf
    scores = torch.cat((scores.masked_fill(~visible, -math.inf), sink), dim=2)
    weights = scores.softmax(2)[..., :-1]
    if dropout:
        weights = weights * kept[:, :q_len, :kv_len] / (1 - dropout)
    return (weights @ v).transpose(0, 1), scores.logsumexp(2).masked_fill(is_empty[..., 0], -math.inf)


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
    q,
    k,
    v,
    sinks=None,
    q_starts=None,
    kv_starts=None,
    alibi_slopes=None,
    dropout_seed=None,
    mask=None,
    bias=None,
    **features,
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
    masks, biases = (
        x.expand(count, heads, q.size(1), k.size(1)) if x is not None else [None] * count for x in (mask, bias)
    )
    outs, lses = zip(
        *(
            one_sequence(*s, kept[i], slopes[i], sinks, mask=masks[i], bias=biases[i], **features)
            for i, s in enumerate(sequences)
        ),
        strict=True,
    )
    return (torch.stack(outs), torch.stack(lses)) if q_starts is None else (torch.cat(outs), torch.cat(lses, dim=1))


def with_gradients(function, inputs, d_out, d_lse, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out, lse = function(*leaves)
    loss = (out.double() * d_out).sum() + (0 if d_lse is None else (lse.double().nan_to_num(0, 0, 0) * d_lse).sum())
    return out.detach(), *torch.autograd.grad(loss, leaves)


def assert_trains_accurately(function, q, k, v, through_lse=False, **features):
    """`function(q, k, v, **learned)` gives O and the LSE. Against FP64, O may have twice the error of plain PyTorch and
    the gradients three times, plus one rounding."""
    learned = {name: features.pop(name) for name in ("sinks", "bias") if name in features}
    inputs = [q, k, v, *learned.values()]

    def on_leaves(attend, **fixed):
        return lambda q, k, v, *more: attend(q, k, v, **dict(zip(learned, more, strict=True)), **fixed)

    d_out = torch.randn(*q.shape[:-1], v.size(-1)).to(q).double()
    d_lse = torch.randn(q.shape[:-1]).to(q).double().transpose(-1, -2) if through_lse else None
    exact, plain = (
        with_gradients(on_leaves(plain_attention, **features), inputs, d_out, d_lse, dtype)
        for dtype in (torch.float64, q.dtype)
    )
    ours = with_gradients(on_leaves(function), inputs, d_out, d_lse)
    for name, got, wanted, usual in zip(("O", "dQ", "dK", "dV", *learned), ours, exact, plain, strict=True):
        assert got.shape == wanted.shape, name
        assert_near_exact(got, wanted, usual, 2 if name == "O" else 3, q.dtype, name)


def assert_attention_trains(q, k, v, through_lse=False, **features):
    fixed = {name: value for name, value in features.items() if name not in ("sinks", "bias")}

    def ours(q, k, v, **learned):
        return attention(q, k, v, return_lse=True, **learned, **fixed)

    assert_trains_accurately(ours, q, k, v, through_lse, **features)


def gradients_of(function, *inputs, d_out=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out) if d_out is None else d_out)


def assert_sequence_accurate(out, lse, q, k, v, slopes=None, sinks=None, **features):
    """The accuracy rule for one sequence's forward."""
    exact, exact_lse = one_sequence(q.double(), k.double(), v.double(), None, slopes, sinks, **features)
    plain = one_sequence(q, k, v, None, slopes, sinks, **features)[0]
    assert out.shape == exact.shape
    if len(q):
        assert_near_exact(out, exact, plain, 2, q.dtype)
    if lse is not None:
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)
