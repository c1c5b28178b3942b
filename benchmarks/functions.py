"""Mask and score functions beside compiled FlexAttention, whose BlockMask is built outside the timing.

variants   ten variants, forward and training, as FlexAttention's time over ours
built_in   four built-in features written as functions, as the function's time over the feature's
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cases import Case, make_inputs
from contenders import OURS, Attention
from timing import RESTED, measure, run_parts
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flashkiln

BATCH, HEADS, TOKENS, DIM = 2, 16, 8192, 128
Mods = dict[str, Callable[..., Any]]


def causal(_b: Tensor, _h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


def is_near(q: Tensor, k: Tensor, length: int, size: int) -> Tensor:
    return (q.clamp(size // 2, length - 1 - size // 2) - k).abs() <= size // 2


def neighbourhood(*axes: tuple[int, int], run: int = 1) -> Callable[..., Tensor]:
    """Each axis is (length, size), the last being adjacent in memory. A point of the grid is `run` tokens."""

    def shows(_b: Tensor, _h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        step, shown = run, q >= 0
        for length, size in reversed(axes):
            shown, step = shown & is_near(q // step % length, k // step % length, length, size), step * length
        return shown

    return shows


def block_diffusion(_b: Tensor, _h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    half = TOKENS // 2
    lead = q % half // 32 - k % half // 32
    return torch.where(k < half, (q < half) & (lead == 0), torch.where(q < half, lead > 0, lead >= 0))


def variants() -> dict[str, Mods]:
    torch.manual_seed(0)
    prefix = torch.randint(TOKENS // 8, TOKENS // 2, (BATCH,))
    document = (torch.rand(BATCH, TOKENS) < 1 / 1500).cumsum(1).int()
    stretch = (torch.arange(TOKENS) + torch.randint(256, (BATCH, 1))) // 256
    image = torch.where(stretch % 4 == 1, stretch, -1).int()
    table, slopes = torch.randn(HEADS, 257), torch.exp2(-torch.arange(1, HEADS + 1) / 2)
    return {
        "prefix LM": {"mask_mod": lambda b, _h, q, k: (q >= k) | (k < prefix[b])},
        "documents": {"mask_mod": lambda b, _h, q, k: (document[b, q] == document[b, k]) & (q >= k) & (q - k < 1024)},
        "dilated window": {"mask_mod": lambda _b, _h, q, k: ((q - k).abs() <= 1024) & ((q - k) % 4 == 0)},
        "2-D neighbourhood": {"mask_mod": neighbourhood((64, 13), (128, 13))},
        "3-D neighbourhood": {"mask_mod": neighbourhood((8, 3), (32, 9), (32, 9))},
        "sliding tiles": {"mask_mod": neighbourhood((8, 3), (8, 3), run=128)},
        "block diffusion": {"mask_mod": block_diffusion},
        "image ranges": {"mask_mod": lambda b, _h, q, k: (q >= k) | (image[b, q] >= 0) & (image[b, q] == image[b, k])},
        "relative table": {"score_mod": lambda s, _b, h, q, k: s + table[h, (k - q).clamp(-128, 128) + 128]},
        "soft cap with ALiBi": {
            "mask_mod": causal,
            "score_mod": lambda s, _b, h, q, k: 30 * torch.tanh(s / 30) + slopes[h] * (k - q),
        },
    }


def on_heads_first(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = attend(*(x.transpose(1, 2) for x in (q, k, v)))
    return out.transpose(1, 2)


def ratio(suite: str, contenders: dict[str, Attention]) -> float:
    """Return the first contender's time over the second's."""
    case = Case(suite, "bf16", BATCH, TOKENS, TOKENS, HEADS, HEADS, DIM, "none")
    micros = measure(case, make_inputs(case), contenders, RESTED)
    first, second = (micros[name] for name in contenders)
    print(f"  {suite}: " + " | ".join(f"{name} {taken:.0f} us" for name, taken in micros.items()), flush=True)
    return first / second


def beside_flex() -> None:
    ratios: dict[str, list[float]] = {"forward": [], "train": []}
    for name, mods in variants().items():
        print(name)
        torch.compiler.reset()  # or else FlexAttention falls back to eager after a few functions
        blocks = create_block_mask(mods["mask_mod"], BATCH, None, TOKENS, TOKENS) if "mask_mod" in mods else None
        flex = partial(torch.compile(flex_attention, dynamic=False), score_mod=mods.get("score_mod"), block_mask=blocks)
        ours = partial(flashkiln.flex_attention, score_mod=mods.get("score_mod"), mask_mod=mods.get("mask_mod"))
        for suite, found in ratios.items():
            found.append(ratio(suite, {"flex": partial(on_heads_first, flex), OURS: partial(on_heads_first, ours)}))
    for suite, found in ratios.items():
        print(f"{suite}: geometric mean {statistics.geometric_mean(found):.2f}x, worst {min(found):.2f}x")


def beside_built_in() -> None:
    slopes = torch.exp2(-torch.arange(1, HEADS + 1) / 2)
    pairs: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "causal": ({"mask_mod": causal}, {"causal": True}),
        "window": ({"mask_mod": lambda _b, _h, q, k: (q >= k) & (q - k <= 1024)}, {"window": (1024, 0)}),
        # A mask that is only a band runs as the built-in one. The next two also test the batch, which prevents that.
        "causal, as a function's kernel": ({"mask_mod": lambda b, _h, q, k: (q >= k) & (b >= 0)}, {"causal": True}),
        "window, as a function's kernel": (
            {"mask_mod": lambda b, _h, q, k: (q >= k) & (q - k <= 1024) & (b >= 0)},
            {"window": (1024, 0)},
        ),
        "soft cap": ({"score_mod": lambda s, *_: 30 * torch.tanh(s / 30)}, {"soft_cap": 30.0}),
        "ALiBi": ({"score_mod": lambda s, _b, h, q, k: s - slopes[h] * (q - k).abs()}, {"alibi_slopes": slopes}),
    }
    for name, (written, built_in) in pairs.items():
        print(name)
        both: dict[str, Attention] = {
            "function": partial(flashkiln.attention, **written),
            "built in": partial(flashkiln.attention, **built_in),
        }
        print("  => " + ", ".join([f"{suite} {ratio(suite, both):.2f}x" for suite in ("forward", "train")]))


PARTS = {"variants": beside_flex, "built_in": beside_built_in}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
