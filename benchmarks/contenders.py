"""How flashkiln and each peer is called for a case."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from cases import DTYPES, Case
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # all [batch, length, heads, dim]
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # batch, head, query, key -> visible

OURS = "flashkiln"
FA3 = "flash_attn_interface"


def installed_fa3() -> Any:
    return importlib.import_module(FA3) if importlib.util.find_spec(FA3) else None


def with_peer_alone(contenders: dict[str, Any], peer: str | None) -> dict[str, Any]:
    """If a peer is named, keep only it and flashkiln, or nobody if it is no contender."""
    if not peer:
        return contenders
    return {name: call for name, call in contenders.items() if name in (peer, OURS)} if peer in contenders else {}


def heads_first(attend: Callable[..., Any], **options: Any) -> Attention:
    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attend(q, k, v, enable_gqa=q.size(1) != k.size(1), **options).transpose(1, 2)

    return call


def sdpa(backend: SDPBackend, **options: Any) -> Attention:
    def attend(*args: Any, **kwargs: Any) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*args, **kwargs)

    return heads_first(attend, **options)


def dense_contenders(case: Case, ours: Any, fa3: Any) -> dict[str, Attention]:
    causal = case.mask == "causal"
    found: dict[str, Attention] = {}
    if case.dtype != "e4m3":
        found["cudnn"] = sdpa(SDPBackend.CUDNN_ATTENTION, is_causal=causal)
        found["fa2"] = sdpa(SDPBackend.FLASH_ATTENTION, is_causal=causal)
    else:  # checks the FP8 results, and is the peer of last resort; the cast is part of its time
        wide = sdpa(SDPBackend.CUDNN_ATTENTION, is_causal=causal)
        found["cudnn-bf16"] = lambda q, k, v: wide(q.bfloat16(), k.bfloat16(), v.bfloat16())
    for name, module in (("fa3", fa3), (OURS, ours)):
        if module:
            found[name] = partial(module.flash_attn_func, causal=causal)
    return found


def decode_contenders(case: Case, ours: Any, fa3: Any) -> dict[str, Attention]:
    lengths = torch.full((case.batch,), case.kv_len, dtype=torch.int32)
    page = int(case.mask.removeprefix("paged")) if case.mask.startswith("paged") else 0
    table = torch.randperm(case.batch * case.kv_len // page if page else case.batch).view(case.batch, -1).int()

    @cache
    def scattered(x: Tensor) -> Tensor:
        return x.view(-1, page, case.kv_heads, case.dim)[table.flatten().argsort()]

    def cached(module: Any, table_name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not page:
            return module.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
        pools = scattered(k), scattered(v)
        return module.flash_attn_with_kvcache(q, *pools, cache_seqlens=lengths, **{table_name: table})

    # PyTorch's backends cannot page, and read the same keys from a contiguous cache.
    found = {"cudnn": sdpa(SDPBackend.CUDNN_ATTENTION), "fa2": sdpa(SDPBackend.FLASH_ATTENTION)}
    if fa3:
        found["fa3"] = partial(cached, fa3, "page_table")
    if ours:
        found[OURS] = partial(cached, ours, "block_table")
    return found


def mask_rule(case: Case) -> tuple[Rule, Callable[..., Tensor] | None]:
    """Return the mask, and its call in flash_attn's interface where that can express it."""
    if case.mask == "holes":  # a causal batch with runs of padding inside each sequence
        runs = torch.rand(case.batch, math.ceil(case.kv_len / 50)) > 0.2
        runs[:, 0] = True
        real = runs.repeat_interleave(50, dim=1)
        return (lambda b, h, i, j: (j <= i) & real[b, j]), None
    if case.mask == "documents":  # packed into one row
        document = (torch.rand(case.kv_len) < 1 / 1500).cumsum(0)
        lengths = document.bincount()
        starts, longest = pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())

        def packed(module: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            rows = (x.squeeze(0) for x in (q, k, v))
            return module.flash_attn_varlen_func(*rows, starts, starts, longest, longest, causal=True).unsqueeze(0)

        return (lambda b, h, i, j: (j <= i) & (document[i] == document[j])), packed
    if case.mask.startswith("window"):
        width = int(case.mask.removeprefix("window"))

        def windowed(module: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return module.flash_attn_func(q, k, v, causal=True, window_size=(width - 1, 0))

        return (lambda b, h, i, j: (j <= i) & (i - j < width)), windowed
    keep = torch.rand(case.q_len, case.kv_len) > 0.5
    return (lambda b, h, i, j: keep[i, j]), None


def masked_contenders(case: Case, ours: Any, fa3: Any) -> dict[str, Attention]:
    """Masks are prepared outside the timed region, as a model does once for all its layers."""
    torch.compiler.reset()
    flex = torch.compile(flex_attention, dynamic=False)
    native = None
    if case.mask == "bias":
        dense = additive = torch.randn(1, case.heads, case.q_len, case.kv_len, dtype=DTYPES[case.dtype])
        flex_call = heads_first(flex, score_mod=lambda s, b, h, i, j: s + dense[0, h, i, j])
    else:
        rule, native = mask_rule(case)
        b, i, j = torch.arange(case.batch), torch.arange(case.q_len), torch.arange(case.kv_len)
        dense = rule(b.view(-1, 1, 1, 1), b, i.view(1, 1, -1, 1), j.view(1, 1, 1, -1))
        additive = torch.zeros_like(dense, dtype=DTYPES[case.dtype]).masked_fill(~dense, -math.inf)
        blocks = create_block_mask(rule, case.batch, None, case.q_len, case.kv_len)
        flex_call = heads_first(flex, block_mask=blocks)
    found = {
        "efficient": sdpa(SDPBackend.EFFICIENT_ATTENTION, attn_mask=additive),
        "cudnn": sdpa(SDPBackend.CUDNN_ATTENTION, attn_mask=additive),
        "flex": flex_call,
    }
    if native:
        found |= {name: partial(native, module) for name, module in (("fa3", fa3), (OURS, ours)) if module}
    elif hasattr(ours, "prepare_mask"):
        mask = dense if case.mask == "bias" else ours.prepare_mask(dense)
        found[OURS] = heads_first(ours.scaled_dot_product_attention, attn_mask=mask)
    return found


def contenders_for(case: Case, ours: Any, fa3: Any) -> dict[str, Attention]:
    if case.suite == "decode":
        return decode_contenders(case, ours, fa3)
    if case.mask in ("none", "causal"):
        return dense_contenders(case, ours, fa3)
    return masked_contenders(case, ours, fa3)
