"""Caches for the tests. Every slot that holds no key is NaN, and every unused entry of a page table is -1."""

import math

import torch
from support import DEVICE, integers


def paged(keys, values, page_size, columns=None, pads=None):
    """Sequences of [token, head, channel], in shuffled pages. Returns the two pools and the page table."""
    pads = pads or [0] * len(keys)
    used = [-(-(pad + len(k)) // page_size) for pad, k in zip(pads, keys, strict=True)]
    table = torch.full((len(keys), columns or max(used) + 1), -1)
    pages = torch.randperm(sum(used) + 2).split([*used, 2])
    pools = [torch.full((sum(used) + 2, page_size, *x[0].shape[1:]), math.nan).to(x[0]) for x in (keys, values)]
    for b, pad in enumerate(pads):
        table[b, : used[b]] = pages[b]
        index = torch.arange(pad, pad + len(keys[b]))
        for pool, rows in zip(pools, (keys[b], values[b]), strict=True):
            pool[table[b, index // page_size].to(DEVICE), (index % page_size).to(DEVICE)] = rows
    return *pools, integers(table)


def contiguous(keys, values, capacity, pads=None):
    pools = [torch.full((len(x), capacity, *x[0].shape[1:]), math.nan).to(x[0]) for x in (keys, values)]
    for b, pad in enumerate(pads or [0] * len(keys)):
        for pool, rows in zip(pools, (keys[b], values[b]), strict=True):
            pool[b, pad : pad + len(rows)] = rows
    return pools


def rotated(x, cos, sin, positions, interleaved):
    """[..., token, head, channel] in FP64, turned as complex numbers."""
    pairs, x = cos.size(1), x.double().clone()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos.double(), sin.double())[
        positions.long()
    ].unsqueeze(-2)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x
