"""What the scoreboard does not say of serving. All is BF16 at head size 128, timed as the scoreboard does.

bandwidth  decode from caches of about 500 MB, as a share of what a plain sum reads
prepare    `prepare_mask`, beside one call with that mask
holes      validity bits, beside the same holes as a prepared mask
paged      a prefill from pages, beside one from contiguous keys
mixed      one call for a prefill and 63 decodes, beside two calls
"""

from __future__ import annotations

from functools import partial

import torch
from cases import Case
from contenders import mask_rule
from timing import run_parts, time_calls
from torch import Tensor
from torch.nn.functional import pad

from flashkiln import attention, pack_bits, prepare_mask

HEADS, KV_HEADS, DIM = 32, 8, 128


def draw(*shape: int) -> Tensor:
    return torch.randn(*shape, DIM, dtype=torch.bfloat16)


def in_pages(k: Tensor, v: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same keys in shuffled pages, and their table."""
    table = torch.randperm(k.size(0) * k.size(1) // page_size)
    k_pool, v_pool = (x.view(-1, page_size, *x.shape[2:])[table.argsort()] for x in (k, v))
    return k_pool, v_pool, table.view(k.size(0), -1).int()


def check_alike(a: Tensor, b: Tensor) -> None:
    torch.testing.assert_close(a, b, atol=0.02, rtol=0.02)


def bandwidth() -> None:
    big = torch.randn(1 << 30)
    for batch, length in ((1, 131072), (16, 8192), (128, 1024)):
        q, k, v = draw(batch, 1, HEADS), draw(batch, length, KV_HEADS), draw(batch, length, KV_HEADS)
        decode = partial(attention, q, kv_lengths=torch.full((batch,), length, dtype=torch.int32))
        calls = {"contiguous": partial(decode, k, v)}
        for page_size in (1, 16, 256):
            k_pool, v_pool, table = in_pages(k, v, page_size)
            calls[f"pages of {page_size}"] = partial(decode, k_pool, v_pool, page_table=table)
            check_alike(calls[f"pages of {page_size}"](), attention(q, k, v, variant="default"))
        micros = time_calls(ceiling=big.sum, **calls)
        ceiling = big.nbytes / micros.pop("ceiling")
        shares = " | ".join(f"{name} {2 * k.nbytes / taken / ceiling:.0%}" for name, taken in micros.items())
        print(f"batch {batch}, {length} keys, of {ceiling / 1e3:.0f} GB/s: {shares}")


def square_mask(name: str, batch: int, length: int) -> Tensor:
    rule, _ = mask_rule(Case("masked", "bf16", batch, length, length, 16, 16, DIM, name))
    b, i = torch.arange(batch), torch.arange(length)
    return rule(b.view(-1, 1, 1, 1), b, i.view(1, 1, -1, 1), i.view(1, 1, 1, -1))


def prepare() -> None:
    for name, batch, length in (("holes", 4, 4096), ("random", 4, 4096), ("documents", 1, 16384)):
        mask, inputs = square_mask(name, batch, length), [draw(batch, length, 16) for _ in range(3)]
        micros = time_calls(
            prepare=partial(prepare_mask, mask), attend=partial(attention, *inputs, mask=prepare_mask(mask))
        )
        print(f"{name} {tuple(mask.shape)}: prepare {micros['prepare']:.0f} us | attend {micros['attend']:.0f} us")


def holes() -> None:
    mask, inputs = square_mask("holes", 4, 4096), [draw(4, 4096, 16) for _ in range(3)]
    bits = partial(attention, *inputs, causal=True, valid_keys=pack_bits(mask[:, 0, -1]))
    prepared = partial(attention, *inputs, mask=prepare_mask(mask))
    check_alike(bits(), prepared())
    with_bits, with_mask = time_calls(bits=bits, prepared=prepared).values()
    print(f"bits {with_bits:.0f} us | prepared {with_mask:.0f} us => {with_mask / with_bits:.2f}x")


def paged() -> None:
    for batch, q_len, kv_len in ((4, 4096, 4096), (1, 2048, 16384)):
        q, k, v = draw(batch, q_len, HEADS), draw(batch, kv_len, KV_HEADS), draw(batch, kv_len, KV_HEADS)
        lengths = torch.full((batch,), kv_len, dtype=torch.int32)
        calls = {"contiguous": partial(attention, q, k, v, causal=True)}
        for page_size in (1, 16, 256):
            k_pool, v_pool, table = in_pages(k, v, page_size)
            call = partial(attention, q, k_pool, v_pool, causal=True, kv_lengths=lengths, page_table=table)
            check_alike(call(), calls["contiguous"]())
            calls[f"pages of {page_size}"] = call
        micros = time_calls(**calls)
        contiguous = micros.pop("contiguous")
        ratios = " | ".join(f"{name} {contiguous / taken:.2f}x" for name, taken in micros.items())
        print(f"batch {batch}, {q_len} x {kv_len}, contiguous {contiguous:.0f} us: {ratios}")


def mixed() -> None:
    prefill, page_size = 2048, 16
    lengths = pad((100 * 327.68 ** torch.linspace(0, 1, 63)).int()[torch.randperm(63)], (1, 0), value=prefill)
    pages = (lengths + page_size - 1) // page_size
    firsts, count = pages.cumsum(0) - pages, int(pages.sum())
    table = torch.randperm(count)[(firsts[:, None] + torch.arange(int(pages.max()))).clamp(max=count - 1)].int()
    q, pools = draw(prefill + 63, HEADS), draw(2, count, page_size, KV_HEADS)
    starts = pad(prefill + torch.arange(64), (1, 0)).int()

    def together() -> Tensor:
        return attention(q, pools[0], pools[1], causal=True, q_starts=starts, kv_lengths=lengths, page_table=table)

    def apart() -> list[Tensor]:
        return [
            attention(part, pools[0], pools[1], causal=True, kv_lengths=lengths[rows], page_table=table[rows])
            for part, rows in ((q[None, :prefill], slice(1)), (q[prefill:, None], slice(1, None)))
        ]

    check_alike(together(), torch.cat([out.flatten(0, 1) for out in apart()]))
    micros = time_calls(together=together, apart=apart)
    one, two = micros["together"], micros["apart"]
    print(f"one call {one:.0f} us | two calls {two:.0f} us => {one / two:.2f} of their time")


PARTS = {part.__name__: part for part in (bandwidth, prepare, holes, paged, mixed)}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
