"""Block-sparse attention on 32,768 tokens with 12 heads of 128, in which each row keeps one block in eight at random.

flex       blocks of 64, forward and training, as compiled FlexAttention's time over ours
dense      blocks of 128 and of 64, as our time over an eighth of our dense time
preparing  the share of a call that turns the layout into lists, from booleans and from the caller's own lists

Our times include that preparing. FlexAttention's BlockMask is built outside the timing, in three ways:

flex 64         blocks of 64, with tiles of 64 x 64, since PyTorch's default tiles cannot serve them
flex 128        its default blocks of 128, with a mask_mod that reads the layout
flex autotuned  blocks of 64 under max-autotune, which takes a minute or two to compile
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from cases import Case, make_inputs
from contenders import OURS, Attention
from functions import on_heads_first
from timing import RESTED, measure, run_parts, step, time_calls
from torch import Tensor
from torch._inductor.choices import InductorChoices
from torch._inductor.template_heuristics.triton import FlexBwDConfig
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.profiler import ProfilerActivity, profile

import flashkiln

HEADS, TOKENS, DIM, ONE_IN = 12, 32768, 128, 8
CASES = {suite: Case(suite, "bf16", 1, TOKENS, TOKENS, HEADS, HEADS, DIM, "blocks") for suite in ("forward", "train")}


def draw_lists(block: int) -> Tensor:
    count = TOKENS // block
    return torch.rand(1, HEADS, count, count).topk(count // ONE_IN).indices.int()


def flags_of(lists: Tensor) -> Tensor:
    return torch.zeros(*lists.shape[:3], lists.size(2), dtype=torch.bool).scatter(3, lists.long(), True)


def ours(blocks: Tensor, block: int) -> Attention:
    return partial(flashkiln.attention, mask=flashkiln.BlockLayout(blocks, block=block))


def as_block_lists(flags: Tensor) -> tuple[Tensor, Tensor]:
    """Return the counts and the indices that a BlockMask takes."""
    return flags.sum(3).int(), flags.int().argsort(dim=3, descending=True, stable=True).int()


def flex(blocks: BlockMask, mode: str | None = None, options: Any = None) -> Attention:
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
    return partial(on_heads_first, partial(compiled, block_mask=blocks, kernel_options=options))


def beside_flex() -> None:
    flags = flags_of(draw_lists(64))
    exact = BlockMask.from_kv_blocks(*as_block_lists(torch.zeros_like(flags)), *as_block_lists(flags), BLOCK_SIZE=64)
    pooled = flags.unflatten(3, (-1, 2)).any(4).unflatten(2, (-1, 2)).any(3)

    def is_kept(_batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return flags[0, head, query // 64, key // 64]

    coarse = BlockMask.from_kv_blocks(*as_block_lists(pooled), mask_mod=is_kept)
    # No kernel option gets a backward past PyTorch's check of its default tiles, so those are replaced.
    backward = FlexBwDConfig(64, 64, 64, 64, 3, 4)  # four sides, the stages and the warps
    tiles = patch.object(InductorChoices, "get_flex_attention_bwd_configs", lambda *_: [backward])
    peers: dict[str, tuple[Attention, Any]] = {
        "flex 64": (flex(exact, options={"BLOCK_M": 64, "BLOCK_N": 64}), tiles),
        "flex 128": (flex(coarse), nullcontext()),
        "flex autotuned": (flex(exact, "max-autotune-no-cudagraphs"), nullcontext()),
    }
    for (suite, case), (name, (peer, context)) in product(CASES.items(), peers.items()):
        torch.compiler.reset()
        with context:
            micros = measure(case, make_inputs(case), {name: peer, OURS: ours(flags, 64)}, RESTED)
        if len(micros) == 2:
            own, other = micros[OURS], micros[name]
            print(f"  {suite}: {OURS} {own:.0f} us | {name} {other:.0f} us, {other / own:.2f}x", flush=True)


def beside_dense() -> None:
    layouts = {f"blocks of {block}": ours(flags_of(draw_lists(block)), block) for block in (128, 64)}
    for suite, case in CASES.items():
        tensors = make_inputs(case)[0]
        contenders: dict[str, Attention] = {"dense": flashkiln.attention, **layouts}
        micros = time_calls(**{name: partial(step, attend, tensors) for name, attend in contenders.items()})
        dense = micros.pop("dense")
        sparse = " | ".join(f"{name} {taken:.0f} us, {taken * ONE_IN / dense:.2f}x" for name, taken in micros.items())
        print(f"  {suite}: dense {dense:.0f} us | {sparse}", flush=True)


def listing_micros(attend: Attention, tensors: list[Tensor], calls: int = 10) -> float:
    """Return the time of a call's launches that make lists, as the profiler sees them."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            step(attend, tensors)
            torch.cuda.synchronize()
    launches = [event for event in profiler.key_averages() if event.key in ("list_rows", "list_columns")]
    if not launches:
        raise RuntimeError("the profiler saw no launch that makes lists")
    return float(sum(event.device_time_total for event in launches)) / calls


def preparing() -> None:
    for suite, case in CASES.items():
        tensors = make_inputs(case)[0]
        for block in (64, 128):
            lists = draw_lists(block)
            for form, blocks in (("booleans", flags_of(lists)), ("lists", lists)):
                whole = time_calls(call=partial(step, ours(blocks, block), tensors))["call"]
                listing = listing_micros(ours(blocks, block), tensors)
                print(f"  {suite}, blocks of {block}, {form}: {listing:.1f} of {whole:.0f} us, {listing / whole:.1%}")


PARTS = {"flex": beside_flex, "dense": beside_dense, "preparing": preparing}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
