"""What the scoreboard does not say of low precision, timed as it does.

video     BF16 in and out at Wan 2.2's shape, quantising included, beside the fastest BF16 peer
masks     that shape with padded keys, and with one block in eight kept at random
launches  the time of each launch at that shape
cache     16-bit queries on FP8 caches of about 500 MB, as a share of what a plain sum reads
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cases import Case, make_inputs
from contenders import dense_contenders
from serving import HEADS, KV_HEADS, check_alike, draw, in_pages
from timing import run_parts, time_calls

from flashkiln import BlockLayout, attention

WAN = Case("forward", "bf16", 1, 32760, 32760, 40, 40, 128, "none")


def video() -> None:
    ((q, k, v),) = make_inputs(WAN)
    peers = {name: partial(call, q, k, v) for name, call in dense_contenders(WAN, None, None).items()}
    modes = None, "e4m3", ("int8", "e4m3"), "int8"
    ours = {str(mode): partial(attention, q, k, v, precision=mode) for mode in modes}
    micros, exact = time_calls(**peers, **ours), peers["cudnn"]().flatten().float()
    fa3_ratio = json.loads(Path(__file__).with_name("cases.fa3.json").read_text())["rested"][WAN.name]
    peer = min(micros[name] for name in peers) * min(fa3_ratio, 1)
    print(f"the fastest peer, FlashAttention 3 from its recorded ratio included: {peer:.0f} us")
    for name, call in ours.items():
        cosine = torch.cosine_similarity(call().flatten().float(), exact, dim=0)
        print(f"{name}: {micros[name]:.0f} us, cosine {cosine:.5f} => {peer / micros[name]:.2f}x")


def masks() -> None:
    ((q, k, v),) = make_inputs(WAN)
    tokens = k.size(1)
    masked: dict[str, dict[str, Any]] = {"dense": {}}
    masked["padded"] = {"valid_keys": (torch.arange(tokens) < tokens - 200)[None]}  # as in HunyuanVideo
    for block in 128, 64:
        count = -(-tokens // block)
        lists = torch.rand(q.size(2), count, count).topk(count // 8).indices.int()
        masked[f"blocks of {block}"] = {"mask": BlockLayout(lists, block=block)}
    for mode in None, "e4m3", ("int8", "e4m3"):
        calls = {name: partial(attention, q, k, v, precision=mode, **given) for name, given in masked.items()}
        micros = time_calls(**calls)
        cells = (f"{name} {taken:.0f} us ({taken / micros['dense']:.3f})" for name, taken in micros.items())
        print(f"{mode}: {' | '.join(cells)}")


def launches() -> None:
    ((q, k, v),) = make_inputs(WAN)
    for mode in "e4m3", ("int8", "e4m3"):
        attention(q, k, v, precision=mode)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            attention(q, k, v, precision=mode)
            torch.cuda.synchronize()
        # A launch may begin while the one before it runs, so its time counts from the end of that one.
        kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
        kernels.sort(key=lambda event: event.time_range.end)
        ends = [kernels[0].time_range.start, *(event.time_range.end for event in kernels)]
        print(f"{mode}: " + " | ".join(f"{x.name} {ends[i + 1] - ends[i]:.0f} us" for i, x in enumerate(kernels)))


def cache() -> None:
    big = torch.randn(1 << 30)
    for batch, length in ((1, 262144), (16, 16384), (128, 2048)):
        q, k, v = draw(batch, 1, HEADS), draw(batch, length, KV_HEADS), draw(batch, length, KV_HEADS)
        k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
        decode = partial(attention, q, kv_lengths=torch.full((batch,), length, dtype=torch.int32))
        k_pool, v_pool, table = in_pages(k, v, 16)
        calls = {"contiguous": partial(decode, k, v), "pages of 16": partial(decode, k_pool, v_pool, page_table=table)}
        for call in calls.values():
            check_alike(call(), decode(k.bfloat16(), v.bfloat16()))
        micros = time_calls(ceiling=big.sum, **calls)
        ceiling = big.nbytes / micros.pop("ceiling")
        shares = " | ".join(f"{name} {2 * k.nbytes / taken / ceiling:.0%}" for name, taken in micros.items())
        print(f"batch {batch}, {length} keys, of {ceiling / 1e3:.0f} GB/s: {shares}")


PARTS = {part.__name__: part for part in (video, masks, launches, cache)}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
