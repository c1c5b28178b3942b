"""Compare the runtime's choice with the fastest variant, given only the bundle of selection.lua."""

from __future__ import annotations

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
from cases import Case, make_inputs
from contenders import Attention
from timing import RESTED, measure, prepare_gpu

import flashkiln

COMMAND = Path(flashkiln.__file__).parents[2] / "bin" / "flashkiln"
CASES = [
    Case("forward", "bf16", batch, q_len, kv_len, heads, kv_heads, 128, mask)
    for batch, q_len, kv_len, heads, kv_heads, mask in (
        (1, 512, 512, 8, 8, "none"),
        (1, 2048, 2048, 8, 8, "none"),
        (32, 197, 197, 12, 12, "none"),
        (2, 6000, 77, 24, 24, "none"),
        (8, 48, 8192, 16, 4, "none"),
        (1, 12000, 12000, 12, 12, "none"),
        (1, 700, 700, 8, 2, "causal"),
        (64, 256, 256, 16, 16, "causal"),
        (2, 3000, 3000, 28, 4, "causal"),
        (1, 20000, 20000, 8, 1, "causal"),
    )
]


def load_variants() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "selection.fkb")
        listing = subprocess.check_output(
            [COMMAND, "build", Path(__file__).with_suffix(".lua"), "-o", bundle], text=True
        )
        flashkiln.load_bundle(bundle)
    return [line.split()[0] for line in listing.splitlines() if line.startswith("fwd-")]


def main() -> None:
    os.environ["FLASHKILN_JIT"] = "0"
    print(prepare_gpu())
    variants, worst = load_variants(), 0.0
    for case in CASES:
        torch.manual_seed(0)
        attend = partial(flashkiln.attention, causal=case.mask == "causal")
        contenders: dict[str, Attention] = {
            name.split(".")[-1]: partial(attend, variant=name) for name in variants if f"-{case.mask}." in name
        }
        micros = measure(case, make_inputs(case), contenders | {"chosen": attend}, RESTED)
        ratio = micros["chosen"] / min(micros[name] for name in contenders)
        print(f"{case.name}: " + " | ".join(f"{name} {t:.1f}us" for name, t in micros.items()) + f" => {ratio:.3f}")
        worst = max(worst, ratio)
    print(f"at worst the choice takes {worst:.3f}x the time of the fastest")


if __name__ == "__main__":
    main()
