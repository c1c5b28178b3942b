"""What the scoreboard does not say of a training step, forward plus backward.

eager          error against FP64, time and peak memory beside eager PyTorch, on the `small` cases
memory         peak memory beside SDPA's flash backend, on the `train` and `small` cases
growth         peak memory from 16k tokens to 160k
deterministic  the time with `deterministic=True`, as a multiple of the default's
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from cases import Case, make_inputs, read_cases
from contenders import OURS, Attention, contenders_for
from timing import RESTED, measure, run_parts, step
from torch import Tensor

import flashkiln


def cases_of(*suites: str) -> Iterator[Case]:
    """Those that SDPA's flash backend can run too."""
    for case in read_cases(Path(__file__).with_name("cases.csv")):
        if case.suite in suites and case.mask in ("none", "causal"):
            torch.manual_seed(0)
            yield case


def eager(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = torch.einsum("bqhc,bkhc->bhqk", q, k) * q.size(3) ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,bkhc->bqhc", scores.softmax(3), v)


def peak_mebibytes(attend: Attention, tensors: list[Tensor]) -> float:
    """Beyond the inputs, once the first call has made what it keeps."""
    step(attend, tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(attend, tensors)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def beside_eager() -> None:
    print("| Case | Error: ours, eager | Microseconds: ours, eager | Speed | Peak MiB: ours, eager | Saved |")
    print("|---|---|---|---|---|---|")
    for case in cases_of("small"):
        inputs, causal = make_inputs(case), case.mask == "causal"
        both: dict[str, Attention] = {
            "eager": partial(eager, causal=causal),
            OURS: partial(flashkiln.flash_attn_func, causal=causal),
        }
        exact = step(both["eager"], [x.detach().double().requires_grad_() for x in inputs[0]])
        error = {
            name: max(
                float((got - wanted).abs().max()) for got, wanted in zip(step(attend, inputs[0]), exact, strict=True)
            )
            for name, attend in both.items()
        }
        peak = {name: peak_mebibytes(attend, inputs[0]) for name, attend in both.items()}
        micros = measure(case, inputs, both, RESTED)
        print(
            f"| {case.name} | {error[OURS]:.1e}, {error['eager']:.1e} | {micros[OURS]:.0f}, {micros['eager']:.0f} "
            f"| {micros['eager'] / micros[OURS]:.1f}x | {peak[OURS]:.1f}, {peak['eager']:.1f} "
            f"| {1 - peak[OURS] / peak['eager']:.0%} |"
        )


def memory() -> None:
    for case in cases_of("train", "small"):
        contenders, tensors = contenders_for(case, flashkiln, None), make_inputs(case)[0]
        ours, flash = (peak_mebibytes(contenders[name], tensors) for name in (OURS, "fa2"))
        print(f"{case.name}: {ours:.2f} MiB | SDPA's flash backend {flash:.2f} MiB => {ours / flash:.2f}x")


def growth() -> None:
    for tokens in (16384, 49152, 163840):
        tensors = make_inputs(Case("train", "bf16", 1, tokens, tokens, 16, 16, 128, "causal"))[0]
        peak = peak_mebibytes(partial(flashkiln.flash_attn_func, causal=True), tensors)
        print(f"{tokens} tokens: {peak:.0f} MiB, {2**20 * peak / tokens:.0f} bytes a token")


def deterministic() -> None:
    for case in cases_of("train"):
        attend = partial(flashkiln.flash_attn_func, causal=case.mask == "causal")
        modes: dict[str, Attention] = {"default": attend, "deterministic": partial(attend, deterministic=True)}
        micros = measure(case, make_inputs(case), modes, RESTED)
        print(f"{case.name}: {micros['deterministic'] / micros['default']:.2f}x")


PARTS = {"eager": beside_eager, "memory": memory, "growth": growth, "deterministic": deterministic}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
