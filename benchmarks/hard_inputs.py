"""Time inputs that work against the lazy softmax, as a multiple of the time on random ones.

Each is timed by the scoreboard's method, straight after the random ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from cases import Case, make_inputs
from timing import RESTED, measure, prepare_gpu
from torch import Tensor

import flashkiln

Reshape = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def peaked(deviation: float, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return q * deviation, k


def trend(slope: float, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Scores gain `slope` with each key."""
    q, k = q.clone(), k.clone()
    q[..., 0] = q.size(-1) ** 0.5
    k[..., 0] = slope * torch.arange(k.size(1)).view(1, -1, 1)
    return q, k


RESHAPES: dict[str, Reshape] = {
    **{f"peaked {deviation}": partial(peaked, deviation) for deviation in (4, 16, 64)},
    **{f"rising {slope}": partial(trend, slope) for slope in (0.005, 0.05, 0.5)},
    "falling 0.5": partial(trend, -0.5),
}
CASES = [
    Case("forward", dtype, 16384 // length, length, length, 2048 // dim, 2048 // dim, dim, mask)
    for dtype, dim, length, mask in (
        ("bf16", 64, 1024, "causal"),
        ("bf16", 64, 4096, "none"),
        ("fp16", 64, 4096, "none"),
        ("bf16", 128, 1024, "none"),
        ("fp16", 128, 4096, "causal"),
        ("bf16", 256, 4096, "causal"),
    )
]


def slowdown(case: Case, reshape: Reshape) -> float:
    inputs = make_inputs(case)
    reshaped = {q.data_ptr(): reshape(q, k) for q, k, _ in inputs}
    attend = partial(flashkiln.flash_attn_func, causal=case.mask == "causal")
    usual = measure(case, inputs, {"usual": attend}, RESTED)["usual"]
    hard = measure(case, inputs, {"hard": lambda q, _, v: attend(*reshaped[q.data_ptr()], v)}, RESTED)["hard"]
    return hard / usual


def main() -> None:
    print(prepare_gpu())
    worst = 0.0
    for case in CASES:
        torch.manual_seed(0)
        ratios = {name: slowdown(case, reshape) for name, reshape in RESHAPES.items()}
        print(f"{case.name}: " + " | ".join(f"{name}: {ratio:.2f}x" for name, ratio in ratios.items()), flush=True)
        worst = max(worst, *ratios.values())
    print(f"the slowest input takes {worst:.2f}x the usual time")


if __name__ == "__main__":
    main()
