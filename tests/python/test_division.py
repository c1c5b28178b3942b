"""How the forward divides its work: query heads packed into rows, keys split among CTAs, and batch invariance."""

import ctypes
import math
import random

import pytest
import torch
from caches import paged
from reference import assert_sequence_accurate
from support import DEVICE, SEEDS, CRun, assert_accurate, integers, python, randn, random_qkv, starts_of

from flashkiln import _library as c
from flashkiln import attention, cache_errors

FAMILIES = ["wgmma", "warp", "fma"]
# The emulator's GPU has three SMs and a real one over a hundred, so the same splits take longer sequences there.
LONGEST = 30_000 if DEVICE == "cuda" else 1500
MOST_SEQUENCES = 200 if DEVICE == "cuda" else 4


def draw_batch(draw, group):
    """Returns each sequence's counts of queries and keys: decodes, speculative tokens, chunks, and empty slots."""
    batch = draw.choice([1, 2, draw.randint(1, MOST_SEQUENCES)])
    most_queries, most_keys = (1200 if DEVICE == "cuda" else 300) // group + 1, LONGEST * 2 // (batch + 1)
    q_lens = [draw.choice([0, 1, 1, 3, draw.randint(1, most_queries)]) for _ in range(batch)]
    q_lens[0] += 1
    return q_lens, [n + draw.choice([0, 17, draw.randint(0, most_keys), most_keys]) for n in q_lens]


def draw_sequences(q_lens, kv_lens, heads, kv_heads, dim):
    sizes = (q_lens, heads), (kv_lens, kv_heads), (kv_lens, kv_heads)
    return [[randn(n, count, dim) for n in lengths] for lengths, count in sizes]


def assert_batch_accurate(out, lse, queries, keys, values, **features):
    q_lens = [len(q) for q in queries]
    for parts in zip(out.split(q_lens), lse.split(q_lens, 1), queries, keys, values, strict=True):
        assert_sequence_accurate(*parts, **features)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_steps_of_an_engine(seed, family):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group = draw.randint(1, 2), draw.choice([1, 4, 6, 7, 16, 71])
    q_lens, kv_lens = draw_batch(draw, group)
    queries, keys, values = draw_sequences(q_lens, kv_lens, kv_heads * group, kv_heads, 32)
    features = {"window": (draw.choice([40, 700, 1 << 20]), 0), "sinks": randn(kv_heads * group).float()}
    pads = [draw.choice([0, 0, 21]) for _ in q_lens]
    *pools, table = paged(keys, values, draw.choice([1, 16, 16, 48, 256]), pads=pads)
    cache = {"kv_lengths": integers(kv_lens) + integers(pads), "left_pads": integers(pads), "page_table": table}

    def step():
        starts = starts_of(*q_lens)
        return attention(
            torch.cat(queries), *pools, q_starts=starts, return_lse=True, variant=family, **cache, **features
        )

    out, lse = step()
    assert_batch_accurate(out, lse, queries, keys, values, **features)
    assert DEVICE != "cuda" or all(torch.equal(out, step()[0]) for _ in range(5))
    assert not cache_errors()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_dense_shapes_that_leave_sms_idle(seed, family):
    draw = random.Random(seed)
    group = draw.choice([1, 2, 5, 12])
    q_len, kv_len = draw.randint(1, 200 // group), draw.randint(LONGEST, 3 * LONGEST)
    q, k, v = random_qkv(q_len, kv_len, heads=group, kv_heads=1, dim=32)
    out, lse = attention(q, k, v, causal=True, return_lse=True, variant=family)
    assert_accurate(out, q, k, v, kv_len - q_len, lse=lse)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_batch_of_more_sequences_than_one_look_covers(family):
    draw = random.Random(0)
    q_lens = [draw.choice([0] * 30 + [1, 2, 40]) for _ in range(1100)]
    kv_lens = [n + (2000 if b == 1050 else 3) for b, n in enumerate(q_lens)]
    q_lens[1050] = 2
    queries, keys, values = draw_sequences(q_lens, kv_lens, 4, 1, 32)
    starts = {"q_starts": starts_of(*q_lens), "kv_starts": starts_of(*kv_lens)}
    out, lse = attention(
        *map(torch.cat, (queries, keys, values)), causal=True, return_lse=True, variant=family, **starts
    )
    assert_batch_accurate(out, lse, queries, keys, values, causal=True)


@pytest.mark.parametrize(("dim", "page_size"), [(48, 16), (128, 1), (256, 64)])
def test_an_fp8_cache_in_wgmma_gives_the_result_of_its_values(dim, page_size):
    q_lens, kv_lens = [70, 1], [333, 900]
    queries, keys, values = draw_sequences(q_lens, kv_lens, 2, 1, dim)
    keys, values = ([x.to(torch.float8_e4m3fn).to(x.dtype) for x in xs] for xs in (keys, values))
    *pools, table = paged(keys, values, page_size)
    cache = {"q_starts": starts_of(*q_lens), "kv_lengths": integers(kv_lens), "page_table": table}
    codes = [pool.to(torch.float8_e4m3fn) for pool in pools]
    out, lse = attention(torch.cat(queries), *codes, causal=True, return_lse=True, variant="wgmma", **cache)
    assert_batch_accurate(out, lse, queries, keys, values, causal=True)


@pytest.mark.parametrize("family", [None, "warp"])
@pytest.mark.parametrize("window", [150, 1 << 20])
def test_a_token_has_the_same_bits_in_a_prefill_a_chunk_and_a_decode(window, family):
    length, heads = 600, 3
    (q,), keys, values = draw_sequences([length], [length], heads, 1, 32)
    keys[0] *= torch.linspace(1, 12, length).view(-1, 1, 1).to(q)  # rising scores move the softmax's references
    *pools, table = paged(keys, values, 16)
    sinks = randn(heads).float()

    def attend(*chunks):
        """Each chunk is a range of the tokens, and all go in one batch."""
        return attention(
            torch.cat([q[first:end] for first, end in chunks]),
            *pools,
            q_starts=starts_of(*(end - first for first, end in chunks)),
            kv_lengths=integers([end for _, end in chunks]),
            page_table=table.repeat(len(chunks), 1),
            window=(window, 0),
            sinks=sinks,
            return_lse=True,
            batch_invariant=True,
            variant=family,
        )

    out, lse = attend((0, length))
    for chunks in ([(599, 600)], [(16, 32), (300, 317), (0, 1), (257, 258)], [(401, 600), (129, 134)]):
        tokens = [token for chunk in chunks for token in range(*chunk)]
        got, got_lse = attend(*chunks)
        assert torch.equal(got, out[tokens])
        assert torch.equal(got_lse, lse[:, tokens])


def test_an_invariant_window_reads_nothing_before_its_first_key():
    (q,), keys, values = draw_sequences([2], [300], 1, 1, 32)
    hidden = [x[0].index_fill(0, torch.arange(248, device=DEVICE), math.nan) for x in (keys, values)]
    *pools, table = paged(hidden[:1], hidden[1:], 16)
    table[0, :15] = -1
    features = {"window": (50, 0), "sinks": randn(1).float()}
    cache = {"q_starts": starts_of(2), "kv_lengths": integers([300]), "page_table": table}
    out = attention(q, *pools, batch_invariant=True, **cache, **features)
    assert_sequence_accurate(out, None, q, keys[0], values[0], **features)
    assert not cache_errors()


def test_the_workspace_of_split_keys_is_bounded_and_optional():
    q, k, v = random_qkv(40, 3 * LONGEST, dim=32)
    causal = {"mask": c.MASK_CAUSAL, "diagonal": 1}
    call = CRun(q, k, v, **causal)
    split = call().clone()
    assert not (call.workspace[4096:] == 255).all()  # it holds the parts' results
    assert_accurate(split, q, k, v, k.size(1) - 40)

    call.args.workspace_bytes = 256
    call.workspace.fill_(255)
    assert_accurate(call(), q, k, v, k.size(1) - 40)
    assert (call.workspace[256:] == 255).all()

    sizes = {"dtype": c.BF16, "head_dim": 32, "batch": 1, "heads": 1, "q_len": 40, "kv_len": 1 << 30, **causal}
    sizes["size"] = ctypes.sizeof(c.Problem)
    bound = ctypes.c_size_t()
    c.check(c.library.fk_workspace_bound(c.runtime, ctypes.byref(c.Problem(**sizes)), ctypes.byref(bound)))
    assert call.plan.workspace_bytes <= c.Plan(c.Problem(**sizes)).workspace_bytes <= min(bound.value, 33 << 20)
    assert c.Plan(c.Problem(**sizes, workspace_limit=100_000)).workspace_bytes <= 100_000


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_code_is_unpacked_exactly_without_fp8_instructions(dtype):
    script = f"""
q = x(1, 256, torch.{dtype})
v = torch.arange(256, dtype=torch.uint8).view(1, 1, 1, 256).view(torch.float8_e4m3fn).to(q.device)
out = flashkiln.attention(q, torch.zeros_like(v), v, variant="warp-q16-kv16-w1")
torch.testing.assert_close(out.float(), v.float(), atol=0, rtol=0, equal_nan=True)
print("exact")"""
    assert python(script, env={"FLASHKILN_TARGET": "sm_80"}).endswith("exact\n")


@pytest.mark.parametrize("family", FAMILIES[:2])
@pytest.mark.parametrize("causal", [False, True])
def test_many_short_sequences_are_each_attended_once(causal, family):
    q, k, v = random_qkv(70, 70, batch=2000 if DEVICE == "cuda" else 19, heads=3, kv_heads=3, dim=32)
    out = attention(q, k, v, causal=causal, variant="wgmma-q64-kv64-s3" if family == "wgmma" else "warp-q32-kv32-w2")
    assert_accurate(out, q, k, v, 0 if causal else None)
