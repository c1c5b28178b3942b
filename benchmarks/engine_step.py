"""The tensors of one step of an inference engine, and the check of its result."""

from __future__ import annotations

import math

import torch
from cases import DTYPES, ROTATED_BYTES
from timing import worst_row_error
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from workload_cases import Workload


def _as_rows(keys: Tensor) -> Tensor:
    """Pack keys of 576 channels as DeepSeek V3.2 does: 512 E4M3 codes, an FP32 scale for every 128, and 64 in BF16."""
    scales = 0.5 + torch.rand(*keys.shape[:-1], 4)
    parts = keys[..., :512].to(DTYPES["e4m3"]), scales, keys[..., 512:].contiguous()
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _from_rows(rows: Tensor) -> Tensor:
    codes, scales, tail = (part.contiguous() for part in rows.split([512, 16, 128], -1))
    values = codes.view(DTYPES["e4m3"]).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([values, tail.view(torch.bfloat16).float()], -1)


class EngineStep:
    """Packed queries [token, head, channel], and a shuffled paged cache [page, token, head, channel]."""

    def __init__(self, case: Workload) -> None:
        self.case, self.page, self.window = case, case.number("page", 16), case.number("window")
        self.queries, self.keys = [q for q, _ in case.lengths], [k for _, k in case.lengths]
        used = [math.ceil(keys / self.page) for keys in self.keys]
        if case.has("chosen"):
            pages = 16 * max(used)
            self.table = torch.rand(len(used), pages).topk(max(used)).indices.int()
        elif case.has("rows"):
            context, owners = 16 * max(used), torch.arange(len(used))[:, None] // 2
            pages = context * math.ceil(len(used) / 2)
            self.table = (torch.rand(len(used), context).topk(max(used)).indices + owners * context).int()
        else:
            pages = sum(used)
            self.table = pad_sequence(list(torch.randperm(pages).int().split(used)), batch_first=True)
        self.starts, self.lengths = torch.tensor([0, *self.queries]).cumsum(0).int(), torch.tensor(self.keys).int()

        dtype = DTYPES["e4m3" if case.has("e4m3") else "bf16"]
        # The queries are rounded to the cache's dtype, so that a peer which needs FP8 queries sees the same values.
        self.q = torch.randn(sum(self.queries), case.heads, case.dim, dtype=torch.bfloat16).to(dtype).bfloat16()
        self.k = torch.randn(pages, self.page, case.kv_heads, case.dim, dtype=torch.bfloat16).to(dtype)
        if case.has("rows"):
            self.k = self.v = _as_rows(self.k)
        elif case.suite == "latent":
            self.v = self.k[..., : case.v_dim]
        else:
            self.v = torch.randn_like(self.k, dtype=torch.bfloat16).to(dtype)
        # The sinks are too low to change the result, since some peers lack them.
        self.sinks = torch.full((case.heads,), -30.0) if case.has("sinks") else None

    def _gathered(self, pool: Tensor, sequence: int) -> Tensor:
        pages = pool.view(torch.uint8)[self.table[sequence].long()].view(pool.dtype)  # FP8 cannot be indexed
        keys = pages.flatten(0, 1)[: self.keys[sequence]]
        return _from_rows(keys) if self.case.has("rows") else keys.float()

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
            values = self._gathered(self.v, i)[..., : self.case.v_dim]
            expected = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
            worst = max(worst, worst_row_error(out[first + rows], expected))
        return worst


def make_steps(case: Workload) -> list[EngineStep]:
    """Return up to 12 steps, so that the keys and values that they read together exceed the L2 cache."""
    first = EngineStep(case)
    share_read = min(1, (first.window or math.inf) / max(first.keys))
    others = min(11, int(ROTATED_BYTES / (2 * share_read * first.k.nbytes)))
    return [first, *(EngineStep(case) for _ in range(others))]
