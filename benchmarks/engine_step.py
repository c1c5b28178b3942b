"""The tensors of one step of an inference engine, and the check of its result."""

from __future__ import annotations

import math

import torch
from cases import DTYPES, ROTATED_BYTES
from timing import worst_row_error
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from workload_cases import Workload


class EngineStep:
    """Packed queries [token, head, channel], and a shuffled paged cache [page, token, head, channel]."""

    def __init__(self, case: Workload) -> None:
        self.case, self.page, self.window = case, case.number("page", 16), case.number("window")
        self.queries, self.keys = [q for q, _ in case.lengths], [k for _, k in case.lengths]
        used = [math.ceil(keys / self.page) for keys in self.keys]
        if case.has("chosen"):
            pages = 16 * max(used)
            self.table = torch.rand(len(used), pages).topk(max(used)).indices.int()
        else:
            pages = sum(used)
            self.table = pad_sequence(list(torch.randperm(pages).int().split(used)), batch_first=True)
        self.starts, self.lengths = torch.tensor([0, *self.queries]).cumsum(0).int(), torch.tensor(self.keys).int()

        dtype = DTYPES["e4m3" if case.has("e4m3") else "bf16"]
        # The queries are rounded to the cache's dtype, so that a peer which needs FP8 queries sees the same values.
        self.q = torch.randn(sum(self.queries), case.heads, case.dim, dtype=torch.bfloat16).to(dtype).bfloat16()
        self.k = torch.randn(pages, self.page, case.kv_heads, case.dim, dtype=torch.bfloat16).to(dtype)
        if case.suite == "latent":
            self.v = self.k[..., : case.v_dim]
        else:
            self.v = torch.randn_like(self.k, dtype=torch.bfloat16).to(dtype)
        # The sinks are too low to change the result, since some peers lack them.
        self.sinks = torch.full((case.heads,), -30.0) if case.has("sinks") else None

    def _gathered(self, pool: Tensor, sequence: int) -> Tensor:
        pages = pool.view(torch.uint8)[self.table[sequence].long()].view(pool.dtype)  # FP8 cannot be indexed
        return pages.flatten(0, 1)[: self.keys[sequence]].float()

    def error(self, out: Tensor) -> float:
        """Return the worst row's error against FP32, among the first and last four queries of three sequences."""
        worst = 0.0
        for i in {0, len(self.keys) // 2, self.queries.index(max(self.queries))}:
            queries, keys, first = self.queries[i], self.keys[i], sum(self.queries[:i])
            rows = torch.arange(queries)
            rows = rows[(rows < 4) | (rows >= queries - 4)]
            q = self.q[first + rows].float().unflatten(1, (self.case.kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", q, self._gathered(self.k, i)) * self.case.dim**-0.5
            behind = (rows + keys - queries)[:, None] - torch.arange(keys)
            scores.masked_fill_((behind < 0) | (behind >= (self.window or keys)), -math.inf)
            expected = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), self._gathered(self.v, i)).flatten(1, 2)
            worst = max(worst, worst_row_error(out[first + rows], expected))
        return worst


def make_steps(case: Workload) -> list[EngineStep]:
    """Return up to 12 steps, so that the keys and values that they read together exceed the L2 cache."""
    first = EngineStep(case)
    share_read = min(1, (first.window or math.inf) / max(first.keys))
    others = min(11, int(ROTATED_BYTES / (2 * share_read * first.k.nbytes)))
    return [first, *(EngineStep(case) for _ in range(others))]
