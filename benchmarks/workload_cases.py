"""The cases of workloads.py, listed or drawn at random, and the least time that an H100 could take for each."""

from __future__ import annotations

import csv
import math
import random
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cases import Case

# The roof is made of the best that an H100 has been seen to do.
LAUNCH_MICROS = 4
BYTES_PER_MICRO, FLOPS_PER_MICRO, SCORES_PER_MICRO = 3150e3, 850e6, 2.7e6
LATENT_V_DIM = 512  # a latent value is the start of its key
SCALED_ROW_BYTES = 656  # DeepSeek V3.2's


def _causal_scores(queries: int, keys: int, window: int) -> int:
    """Count the keys that the last `queries` of `keys` tokens see, if each sees at most `window`."""

    def of_first(tokens: int) -> int:
        growing = min(tokens, window)
        return growing * (growing + 1) // 2 + (tokens - growing) * window

    return of_first(keys) - of_first(keys - queries)


@dataclass(frozen=True)
class Workload:
    """One case. The docstring of workloads.py gives the notation of `sequences` and `options`."""

    suite: str
    name: str
    sequences: str
    heads: int
    kv_heads: int
    dim: int
    options: str

    @property
    def shape(self) -> str:
        """The key of the peers' recorded times."""
        return f"{self.suite} {self.sequences} h{self.heads}/{self.kv_heads} d{self.dim} {self.options}".strip()

    @cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys, in a shuffled order that is always the same."""
        found = []
        for term in self.sequences.split("+"):
            count, queries, low, *high = map(int, re.findall(r"\d+", term))
            growth = (high[0] / low) ** (1 / max(count - 1, 1)) if high else 1
            found += [(queries, round(low * growth**i)) for i in range(count)]
        random.Random(0).shuffle(found)
        return found

    @property
    def cached(self) -> bool:
        return self.suite in ("serve", "latent")

    @property
    def causal(self) -> bool:
        return self.cached or self.has("causal")

    @property
    def is_sparse(self) -> bool:
        """Whether each sequence is one query with a list of keys."""
        return self.has("chosen") or self.has("rows")

    @property
    def v_dim(self) -> int:
        return LATENT_V_DIM if self.suite == "latent" else self.dim

    def has(self, option: str) -> bool:
        return option in self.options.split()

    def number(self, option: str, default: int = 0) -> int:
        found = re.search(option + r"(\d+)", self.options)
        return int(found[1]) if found else default

    def as_scoreboard_case(self) -> Case:
        """For a case without a cache, whose sequences are all alike."""
        suite, mask = "train" if self.suite == "train" else "forward", "causal" if self.causal else "none"
        return Case(suite, "bf16", len(self.lengths), *self.lengths[0], self.heads, self.kv_heads, self.dim, mask)

    def scores(self) -> int:
        window = self.number("window", 1 << 30)
        return self.heads * sum(_causal_scores(q, k, window) if self.causal else q * k for q, k in self.lengths)

    def flops(self) -> float:
        return 2 * self.scores() * (self.dim + self.v_dim) * (3.5 if self.suite == "train" else 1)

    def roof_micros(self) -> float:
        """Return a launch's time, plus the longest of three: moving the bytes, the products, and the softmax."""
        window, scores, flops = self.number("window", 1 << 30), self.scores(), self.flops()
        # Chosen keys come from a pool that fits in L2.
        keys_read = 0 if self.has("chosen") else sum(min(k, window + q - 1) for q, k in self.lengths)
        key_bytes = (self.dim if self.suite == "latent" else 2 * self.dim) * (1 if self.has("e4m3") else 2)
        key_bytes = SCALED_ROW_BYTES if self.has("rows") else key_bytes
        rows = self.heads * sum(q for q, _ in self.lengths)
        moved = keys_read * self.kv_heads * key_bytes + rows * (self.dim + self.v_dim) * 2
        if self.suite == "train":
            moved, scores = 3 * moved, 2 * scores
        return LAUNCH_MICROS + max(moved / BYTES_PER_MICRO, flops / FLOPS_PER_MICRO, scores / SCORES_PER_MICRO)


def read_workloads(path: Path) -> list[Workload]:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [
        Workload(suite, name, sequences, int(heads), int(kv_heads), int(dim), options)
        for suite, name, sequences, heads, kv_heads, dim, options in rows
    ]


def _draw_any(chance: random.Random) -> Workload:
    """The recorded times are for the cases of seed 1, so the order in which this uses `chance` must not change."""

    def between(low: int, high: int) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    suite = chance.choice(["serve", "serve", "dense", "train"])
    dim = chance.choice([64, 128, 128, 256])
    kv_heads, group = chance.choice([1, 2, 4, 8]), chance.choice([1, 4, 6, 8, 16])
    if suite == "serve":
        queries, keys = chance.choice([1, 1, between(2, 16), between(16, 2048)]), between(256, 131072)
        sequences = f"{between(1, 256)}*{queries}x{keys // chance.choice([1, 8]) + queries}..{keys + queries}"
        sequences += chance.choice(["", "", f"+1*{between(16, 2048)}x{between(2048, 32768)}"])
        options = chance.choice(["", "", "", "window128", "window4096", "page64"])
    else:
        keys, options = between(32, 65536), chance.choice(["", "causal"])
        sequences = f"{between(1, 2048)}*{keys if options or chance.random() < 0.5 else between(32, 16384)}x{keys}"
    return Workload(suite, "drawn", sequences, kv_heads * group, kv_heads, dim, options)


def draw_workloads(seed: int, count: int) -> list[Workload]:
    """Draw cases whose roof is between 12 us and 1.5 ms, and whose keys and values take under 4 GB."""
    chance = random.Random(seed)
    found: list[Workload] = []
    while len(found) < count:
        case = _draw_any(chance)
        kv_bytes = sum(keys for _, keys in case.lengths) * case.kv_heads * case.dim * 4
        if kv_bytes < 4e9 and 12 < case.roof_micros() < 1500:
            found.append(case)
    return found
