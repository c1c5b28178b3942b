"""Compare `flashkiln tune` with the defaults, the shipped table and an exhaustive search.

The shapes are outside the scoreboard. The cache starts empty, so each kind's first search compiles. The four
choices are then timed together, by the scoreboard's method. With FLASHKILN_TARGET=sm_80 it covers the warp family.
"""

from __future__ import annotations

import importlib
import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from cases import Case, make_inputs
from contenders import Attention
from timing import RESTED, measure, prepare_gpu

COMMAND = Path(__file__).resolve().parents[1] / "build" / "bin" / "flashkiln"
CASES = [
    Case("forward", dtype, batch, q_len, kv_len, heads, kv_heads, dim, mask)
    for dtype, batch, q_len, kv_len, heads, kv_heads, dim, mask in (
        ("bf16", 1, 1500, 1500, 20, 20, 64, "none"),
        ("fp16", 48, 197, 197, 12, 12, 64, "none"),
        ("bf16", 3, 2500, 2500, 32, 8, 64, "causal"),
        ("bf16", 8, 729, 729, 16, 16, 80, "none"),
        ("bf16", 1, 4608, 4608, 24, 24, 128, "none"),
        ("bf16", 2, 9000, 512, 12, 12, 128, "none"),
        ("bf16", 1, 900, 900, 28, 4, 128, "causal"),
        ("fp16", 24, 384, 384, 32, 8, 128, "causal"),
        ("bf16", 1, 11000, 11000, 16, 2, 128, "causal"),
        ("bf16", 2, 3000, 3000, 16, 8, 256, "causal"),
    )
]


def variant_from(pattern: str, case: Case, *arguments: str, **variables: str) -> str:
    sizes = {"batch": case.batch, "q-len": case.q_len, "kv-len": case.kv_len, "heads": case.heads}
    kind = {"kv-heads": case.kv_heads, "head-dim": case.dim, "dtype": case.dtype, "mask": case.mask}
    flags = [f"--{name}={value}" for name, value in (sizes | kind).items()]
    output = subprocess.check_output([COMMAND, *arguments, *flags], env=os.environ | variables, text=True)
    name: str = re.findall(pattern, output)[0]
    return name


def untuned_choices(case: Case, apart: dict[str, str]) -> dict[str, str]:
    explain = partial(variant_from, r"(\S+) +chosen", case, "explain")
    return {"default": explain(**apart | {"FLASHKILN_TUNING": "0"}), "shipped": explain(**apart)}


def tuned_choices(case: Case, apart: dict[str, str]) -> tuple[dict[str, str], float]:
    """Also return the seconds that the usual search took."""
    table = f"--output={apart['XDG_DATA_HOME']}/unread.tsv"
    tune = partial(variant_from, r"(\S+) wins", case, "tune", "--fresh", table)
    start = time.monotonic()
    tuned = tune(**apart)
    seconds = time.monotonic() - start
    return {"tuned": tuned, "exhaustive": tune("--exhaustive", "--budget=600", **apart)}, seconds


def compare(folder: str) -> None:
    os.environ["FLASHKILN_CACHE_DIR"] = folder  # before the import, so that this process loads what `tune` compiled
    flashkiln = importlib.import_module("flashkiln")
    apart = {"XDG_DATA_HOME": folder, "FLASHKILN_TUNING": ""}
    with ThreadPoolExecutor() as pool:
        untuned = list(pool.map(partial(untuned_choices, apart=apart), CASES))
    rows = []
    for case, others in zip(CASES, untuned, strict=True):
        choices, seconds = tuned_choices(case, apart)
        choices |= others
        torch.manual_seed(0)
        attend = partial(flashkiln.attention, causal=case.mask == "causal", diagonal="top_left")
        contenders: dict[str, Attention] = {name: partial(attend, variant=name) for name in choices.values()}
        micros = measure(case, make_inputs(case), contenders, RESTED)
        row = {way: micros[name] for way, name in choices.items()}
        cells = " | ".join(f"{way} {name.split('.')[-1]} {row[way]:.1f}us" for way, name in choices.items())
        print(f"{case.name}: {seconds:.0f} s | {cells}", flush=True)
        rows.append(row)
    for way, other in (
        ("tuned", "default"),
        ("tuned", "exhaustive"),
        ("shipped", "default"),
        ("shipped", "exhaustive"),
    ):
        speeds = [row[other] / row[way] for row in rows]
        print(
            f"{way} against {other}: geometric mean {statistics.geometric_mean(speeds):.3f}x, worst {min(speeds):.3f}x"
        )


if __name__ == "__main__":
    print(prepare_gpu())
    with tempfile.TemporaryDirectory() as scratch:
        compare(scratch)
