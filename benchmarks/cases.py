"""The scoreboard's cases, and their inputs."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn}
ROTATED_BYTES = 150e6


@dataclass(frozen=True)
class Case:
    suite: str
    dtype: str
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    mask: str
    model: str = ""  # that has these heads

    @property
    def name(self) -> str:
        shape = f"b{self.batch} {self.q_len}x{self.kv_len} h{self.heads}/{self.kv_heads} d{self.dim}"
        return f"{self.suite} {self.dtype} {shape} {self.mask}" + (f" ({self.model})" if self.model else "")

    @property
    def backward(self) -> bool:
        return self.suite in ("train", "small")

    @property
    def kv_bytes(self) -> int:
        return 2 * self.batch * self.kv_len * self.kv_heads * self.dim * DTYPES[self.dtype].itemsize

    def rate(self, micros: float) -> str:
        if self.suite == "decode":
            return f"{self.kv_bytes / micros / 1e3:.0f}GB/s"
        if self.mask not in ("none", "causal"):
            return ""
        flops = 4.0 * self.batch * self.heads * self.q_len * self.kv_len * self.dim
        flops *= (0.5 if self.mask == "causal" else 1) * (3.5 if self.backward else 1)
        return f"{flops / micros / 1e6:.0f}TF"


def read_cases(path: Path) -> list[Case]:
    with path.open(newline="") as file:
        rows = [[int(x) if x.isdigit() else x for x in row] for row in csv.reader(file)]
    return [Case(*row) for row in rows[1:]]  # type: ignore[arg-type]


def make_inputs(case: Case) -> list[list[Tensor]]:
    def draw(length: int, heads: int) -> Tensor:
        x = torch.randn(case.batch, length, heads, case.dim).to(DTYPES[case.dtype])
        return x.requires_grad_(case.backward)

    shapes = [(case.q_len, case.heads), (case.kv_len, case.kv_heads), (case.kv_len, case.kv_heads)]
    shapes += shapes[:1] if case.backward else []
    copies = min(40, math.ceil(ROTATED_BYTES / case.kv_bytes))
    inputs = [[draw(*shape) for shape in shapes] for _ in range(copies)]
    for q, k, _ in inputs if case.suite == "sharp" else ():  # as in trained models: peaked rows and a sink
        q *= 4
        q[..., 0], k[..., 0] = 4, 0
        k[:, 0, :, 0] = 4 * case.dim**0.5
    return inputs
