"""Host time of an eager call, beside PyTorch's SDPA. The problem is so small that the GPU keeps up."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import flashkiln

ROUNDS, CALLS = 41, 200


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def compare(causal: bool) -> None:
    q, k, v = (torch.randn(1, 8, 128, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    document = torch.arange(128, device="cuda").view(1, -1) // 50
    tokens_first = [x.transpose(1, 2) for x in (q, k, v)]
    cache: dict[str, Any] = {"sinks": torch.zeros(8, device="cuda"), "soft_cap": 30.0, "window": (63, None)}
    for name, values in (("q_starts", [0, 128]), ("kv_lengths", [128]), ("page_table", [[0]])):
        cache[name] = torch.tensor(values, dtype=torch.int32, device="cuda")
    packed = tokens_first[0][0]
    calls: dict[str, Callable[[], object]] = {
        "PyTorch's SDPA": lambda: scaled_dot_product_attention(q, k, v, is_causal=causal),
        "flashkiln's SDPA": lambda: flashkiln.scaled_dot_product_attention(q, k, v, is_causal=causal),
        "flex_attention on documents": lambda: flashkiln.flex_attention(
            q, k, v, mask_mod=lambda b, _h, i, j: (document[b, i] == document[b, j]) & (i >= j) & (i - j < 64)
        ),
        "attention": lambda: flashkiln.attention(tokens_first[0], tokens_first[1], tokens_first[2], causal=causal),
        "attention with pages, a window, sinks and a cap": lambda: flashkiln.attention(
            packed, tokens_first[1], tokens_first[2], causal=causal, **cache
        ),
        "flash_attn_func": lambda: flashkiln.flash_attn_func(
            tokens_first[0], tokens_first[1], tokens_first[2], causal=causal
        ),
    }
    rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    cells = (f"{name} {statistics.median(taken[name] for taken in rounds):.1f} us" for name in calls)
    print(f"{'causal' if causal else 'no mask'}: " + " | ".join(cells))


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(causal=False)
    compare(causal=True)
