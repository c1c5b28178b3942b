"""Decode, KV caches, holes and merging."""

import ctypes
import math
import random
import sys

import pytest
import torch
from caches import contiguous, paged, rotated
from reference import assert_sequence_accurate, gradients_of
from support import (
    BUILD,
    DEVICE,
    ROOT,
    SEEDS,
    CRun,
    assert_accurate,
    command,
    integers,
    positional,
    python,
    ramp,
    randn,
    random_qkv,
    rows,
    run,
    starts_of,
)

import flashkiln
from flashkiln import Rotary, append_to_cache, attention, cache_errors, flash_attn_with_kvcache, merge_states
from flashkiln import _library as c


@pytest.fixture(autouse=True)
def no_errors_are_left():
    cache_errors()
    yield
    assert not cache_errors()


def sequences(lengths, heads=1, dim=64, dtype=torch.bfloat16):
    return [randn(length, heads, dim, dtype=dtype) for length in lengths]


def ancestors(count, draw):
    """A random tree in which each token sees itself and its ancestors."""
    seen = torch.eye(count, dtype=torch.bool)
    for token in range(1, count):
        seen[token] |= seen[draw.randrange(token)]
    return seen.to(DEVICE)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_caches_and_features(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, dtype = draw.randint(1, 4), draw.randint(1, 2), draw.choice([torch.bfloat16, torch.float16])
    heads, dim = kv_heads * draw.choice([1, 3, 4, 20]), draw.choice([16, 40, 64, 128, 256])
    is_packed, longest = draw.random() < 0.5, 150 if heads < 10 else 7
    q_lens = [draw.choice([0, 1, 1, 2, 5, draw.randint(1, longest)]) for _ in range(batch)]
    q_lens = [*q_lens[1:], q_lens[0] + 1] if is_packed else [q_lens[0] + 1] * batch
    kv_lens = [draw.choice([0, n, n + 31, n + draw.randint(0, 600)]) for n in q_lens]
    queries = sequences(q_lens, heads, dim, dtype)
    keys, values = (sequences(kv_lens, kv_heads, size, dtype) for size in (dim, draw.choice([dim, dim, 24])))
    offers = {
        "causal": True,
        "window": (draw.randint(4, 150), draw.choice([0, 0, 20])),
        "soft_cap": 3.0,
        "sinks": randn(heads, dtype=torch.float32).bfloat16().float(),
        "scale": draw.choice([0.2, -0.05]),
    }
    features = {name: value for name, value in offers.items() if draw.random() < 0.4}
    slopes = 0.1 * torch.rand(heads).to(DEVICE) if draw.random() < 0.3 else None
    pads = [draw.choice([0, 3, 40]) for _ in range(batch)]
    lengths = [pad + n for pad, n in zip(pads, kv_lens, strict=True)]
    page_size = draw.choice([None, 1, 5, 16, 256])
    capacity = max(lengths) + 9 if page_size is None else (max(lengths) // page_size + 2) * page_size
    valid = (torch.rand(batch, capacity) < draw.choice([1, 0.7])).to(DEVICE)
    given = {"kv_lengths": integers(lengths), "left_pads": integers(pads), "alibi_slopes": slopes}
    given |= {} if valid.all() else {"valid_keys": valid, "positions": valid.cumsum(1)}
    trees = [ancestors(n, draw) if n <= 64 else torch.ones(n, n, dtype=torch.bool, device=DEVICE) for n in q_lens]
    has_tree = "causal" in features and draw.random() < 0.6
    if has_tree:
        words = [flashkiln.pack_bits(tree[:, :64], torch.int64).view(-1) for tree in trees]
        given["tree"] = torch.cat(words) if is_packed else torch.stack(words)
    if not is_packed and draw.random() < 0.3:
        given["bias"] = randn(batch, heads, q_lens[0], capacity, dtype=dtype)

    own = [slice(pad, end) for pad, end in zip(pads, lengths, strict=True)]
    holed = [
        [x.masked_fill(~valid[b, own[b], None, None], math.nan) for b, x in enumerate(xs)] for xs in (keys, values)
    ]
    if page_size:
        *pools, given["page_table"] = paged(*holed, page_size, capacity // page_size, pads)
    else:
        pools = contiguous(*holed, capacity, pads)
    given |= {"q_starts": starts_of(*q_lens)} if is_packed else {}
    out, lse = attention(
        (torch.cat if is_packed else torch.stack)(queries), *pools, return_lse=True, **given, **features
    )

    results = zip(out.split(q_lens), lse.split(q_lens, 1), strict=True) if is_packed else zip(out, lse, strict=True)
    for b, result in enumerate(results):
        mask = valid[b, own[b]].expand(q_lens[b], -1).clone()
        if has_tree and kv_lens[b] and q_lens[b]:
            mask[:, -q_lens[b] :] &= trees[b]
        more = {"positions": given["positions"][b, own[b]]} if "positions" in given else {}
        more |= {"bias": given["bias"][b, :, :, own[b]]} if "bias" in given else {}
        assert_sequence_accurate(*result, queries[b], keys[b], values[b], slopes, mask=mask, **more, **features)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_80", "sm_75", "sm_70", "sm_61"])
def test_the_sweep_passes_with_other_targets_kernels(target):
    sweep = f"{__file__}::test_random_caches_and_features"
    run(sys.executable, "-m", "pytest", "-q", sweep, env={"FLASHKILN_TARGET": target})


# ---- Unused memory, and what is out of range


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize("variant", ["decode", "wgmma"])
def test_unused_slots_may_hold_nan(page_size, variant):
    q, k, v = ramp(1, 19)
    *pools, table = paged(k, v, page_size, 3) if page_size else (*contiguous(k, v, 300), None)
    cache = {"kv_lengths": integers([19]), "page_table": table, "variant": variant}
    out = attention(q, *pools, **cache)
    assert rows(out) == [10]
    assert torch.equal(out, attention(q, *(x.nan_to_num(0) for x in pools), **cache))


@pytest.mark.parametrize("variant", ["decode", "wgmma", "warp"])
def test_holes_may_hold_nan(variant):
    q, k, v = ramp(1, 8)
    k[:, 2:5] = v[:, 2:5] = math.nan
    valid = torch.tensor([[1, 1, 0, 0, 0, 1, 1, 1]], dtype=torch.bool, device=DEVICE)
    assert rows(attention(q, k, v, valid_keys=valid, variant=variant)) == [torch.tensor(4.8).bfloat16().item()]


def test_a_window_counts_tokens_and_not_slots():
    q, k, v = ramp(1, 9)
    valid = torch.tensor([[0, 1, 1, 0, 0, 0, 0, 1, 1]], dtype=torch.bool, device=DEVICE)
    out = attention(q, k, v, valid_keys=valid, positions=valid.cumsum(1), window=(2, 0), out_dtype=torch.float32)
    assert rows(out) == [pytest.approx((3 + 8 + 9) / 3)]


@pytest.mark.parametrize("kv_len", [512, 5000])
def test_one_visible_key_among_splits(kv_len):
    q, k, v = ramp(1, kv_len)
    assert rows(attention(q, k, v, valid_keys=torch.arange(kv_len, device=DEVICE) == 200)) == [201]


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_append_past_the_page_table_touches_nothing(captured):
    q, k, v = random_qkv(1, 33)
    guarded = randn(2, 6, 16, 1, 64)
    guarded[:, [3, 2]] = torch.stack((k, v))[:, 0, :32].unflatten(1, (2, 16))
    before, table = guarded.clone(), integers([[2, 1, 0]])[:, :2]

    def step(lengths):
        return flash_attn_with_kvcache(
            q, *guarded[:, 1:5], k[:, 32:], v[:, 32:], cache_seqlens=lengths, block_table=table
        )

    lengths = integers([32])
    out = step(lengths)
    if captured:
        assert cache_errors() == {"length"}
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step(lengths)
        graph.replay()
    assert cache_errors() == {"length"}
    assert torch.equal(guarded, before)
    assert_accurate(out, q, k[:, :32], v[:, :32])


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize(
    ("lengths", "pads", "page", "error"),
    [(-5, 0, 0, "length"), (2**40, 0, 0, "length"), (9, -1, 0, "length"), (9, 0, 2, "page"), (9, 0, -(2**31), "page")],
)
def test_what_is_out_of_range_is_reported(lengths, pads, page, error, q_len):
    guarded = torch.full((4, 16, 1, 64), math.nan).to(DEVICE, torch.bfloat16)
    guarded[1:3] = 1
    cache = {"kv_lengths": torch.tensor([lengths], device=DEVICE), "page_table": integers([[page, 1]])}
    out = attention(randn(1, q_len, 1, 64), guarded[1:3], guarded[1:3], left_pads=integers([pads]), **cache)
    assert out.isfinite().all()
    assert cache_errors() == {error}


def writer_that_ends_late(to, values):
    """Returns a function whose copy is still under way when the next launch begins."""
    if DEVICE == "cpu":
        copy_late = ctypes.CDLL(str(BUILD / "lib" / "libflashkiln_emulator.so")).emulator_copy_late
        copy_late.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
        return lambda: copy_late(to.data_ptr(), values.data_ptr(), values.nbytes)
    cache, token = (x.view(torch.float16).view(1, 1, -1, 128) for x in (to, values))
    unused, one = torch.empty_like(cache), integers([1])
    return lambda: append_to_cache(cache, unused, token, token, kv_lengths=one)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_decode_drops_what_it_guessed_from_lengths_that_then_change(seed):
    draw = random.Random(seed)
    batch = draw.choice([1, 2, 5, 32, 33])
    q, k, v = random_qkv(1, 300 if batch < 32 else 40, batch, heads=2, kv_heads=1)
    fresh = integers([0] * 65536)  # one CTA copies them all, and the last of them last
    fresh[-batch:] = integers([draw.randint(0, k.size(1)) for _ in range(batch)])
    stale = fresh.clone()
    for b in draw.sample(range(batch), draw.choice([1, batch])):
        stale[-1 - b] += draw.choice([-1, 1, 20, -1000, 2**30])
    write = writer_that_ends_late(stale, fresh)
    expected = attention(q, k, v, kv_lengths=fresh[-batch:])
    write()
    assert torch.equal(attention(q, k, v, kv_lengths=stale[-batch:]), expected)


# ---- Appending


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs", "table_dtype"), [(64, 32, torch.float32), (46, 8, torch.bfloat16)])
def test_a_ragged_append_rotates_in_fp32(interleaved, dim, pairs, table_dtype):
    counts, lengths = [3, 0, 20, 1], [10, 4, 20, 16]
    old = sequences(lengths, 2, dim), sequences(lengths, 2, 23)
    *pools, table = paged(*old, 4)
    q, k, v = (randn(24, heads, size) for heads, size in ((6, dim), (2, dim), (2, 23)))
    angles = 7 * torch.rand(20, pairs).to(DEVICE)
    rotary = Rotary(angles.cos().to(table_dtype), angles.sin().to(table_dtype), interleaved)
    cache = {"kv_lengths": integers(lengths), "page_table": table, "q_starts": starts_of(*counts)}
    wanted = [pool.double() for pool in pools]
    turned = append_to_cache(*pools, k, v, q=q, rotary=rotary, **cache)

    owner = integers(range(4)).repeat_interleave(integers(counts)).long()
    index = torch.cat([torch.arange(end - count, end) for count, end in zip(counts, lengths, strict=True)]).to(DEVICE)
    slots = table[owner, index // 4].long(), index % 4
    wanted[0][slots], wanted[1][slots] = rotated(k, *rotary[:2], index, interleaved), v.double()
    torch.testing.assert_close(turned.double(), rotated(q, *rotary[:2], index, interleaved), rtol=2**-8, atol=1e-6)
    torch.testing.assert_close(pools[0].double(), wanted[0], rtol=2**-8, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(pools[1].double(), wanted[1], rtol=0, atol=0, equal_nan=True)


def test_slots_place_and_skip_tokens():
    pools, (k, v) = torch.zeros(2, 3, 4, 1, 8).to(DEVICE, torch.bfloat16), randn(2, 2, 2, 1, 8)
    append_to_cache(
        *pools, k, v, kv_lengths=integers([0, 0]), page_table=integers([[0], [0]]), slots=integers([[11, -1], [0, 12]])
    )
    assert cache_errors() == {"page"}
    assert torch.equal(pools.flatten(1, 2)[:, [11, 0]], torch.stack((k, v))[:, :, 0])
    assert not pools.flatten(1, 2)[:, 1:11].any()

    table = torch.ones(5, 4, device=DEVICE)
    append_to_cache(
        *pools, k, v, kv_lengths=integers([2, 2]), rotary=Rotary(table, table), positions=integers([[0, 1], [4, 5]])
    )
    assert cache_errors() == {"position"}


@pytest.mark.parametrize(("q_len", "new", "causal"), [(1, 1, False), (3, 3, True), (3, 3, False), (4, 2, True)])
@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_flash_attn_with_kvcache(q_len, new, causal, layout):
    lengths, pads, dim = [37, 300], [0, 5], 46 if new == 2 else 64
    q, k, v = random_qkv(q_len, new, 2, 4, 2, dim)
    old = [sequences([n - pad + new for n, pad in zip(lengths, pads, strict=True)], 2, dim) for _ in range(2)]
    if layout == "pages":
        *pools, table = paged(*old, 16, pads=pads)
        places = {"block_table": table}
    else:
        pools, places = [x.flip(0) for x in contiguous(*old, 400, pads)], {"cache_batch_idx": integers([1, 0])}
    angles = 7 * torch.rand(400, 16).to(DEVICE)
    tables = angles.cos().bfloat16(), angles.sin().bfloat16()
    cache = {"cache_seqlens": integers(lengths), "cache_leftpad": integers(pads), **places}
    out, lse = flash_attn_with_kvcache(q, *pools, k, v, *tables, causal=causal, return_softmax_lse=True, **cache)
    for b, length in enumerate(lengths):
        own_q = rotated(q[b], *tables, length + integers(range(q_len)) * causal, True).float().bfloat16()
        own_k = rotated(k[b], *tables, length + integers(range(new)), True).float().bfloat16()
        keys, values = torch.cat((old[0][b][:-new], own_k)), torch.cat((old[1][b][:-new], v[b]))
        assert_sequence_accurate(out[b], lse[b], own_q, keys, values, causal=causal)


def test_flash_attn_with_kvcache_takes_lengths_as_an_int_or_not_at_all():
    q, k, v = ramp(1, 9)
    assert rows(flash_attn_with_kvcache(q, k, v)) == [5]
    assert rows(flash_attn_with_kvcache(q, k, v, cache_seqlens=3)) == [2]
    assert rows(flash_attn_with_kvcache(q, k, v, q, q + 6, cache_seqlens=3)) == [3]
    assert flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)[1].item() == math.inf
    with pytest.raises(ValueError, match="cache_seqlens is 9, with 1 new keys; the cache has room for 9"):
        flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=9)
    assert positional(flash_attn_with_kvcache) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )


def test_one_call_mixes_a_prefill_single_tokens_and_an_empty_slot(caplog):
    q_lens, kv_lens = [1, 150, 0, 1, 3], [700, 200, 0, 30, 3]
    queries, keys, values = sequences(q_lens, 4), sequences(kv_lens, 2), sequences(kv_lens, 2)
    *pools, table = paged(keys, values, 16)
    starts = starts_of(*q_lens), starts_of(*kv_lens)
    with caplog.at_level("INFO", "flashkiln"):
        out = flashkiln.flash_attn_varlen_func(
            torch.cat(queries), *pools, *starts, 150, 700, causal=True, block_table=table
        )
    assert "planned fwd-" in caplog.text
    assert "planned dec-" not in caplog.text
    for own, *inputs in zip(out.split(q_lens), queries, keys, values, strict=True):
        assert_sequence_accurate(own, None, *inputs, causal=True)


# ---- Sizes, and modes


@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (576, 512)])
@pytest.mark.parametrize("variant", [None, "decode"])
def test_the_largest_head_sizes(dim, v_dim, variant):
    q, k = (
        torch.cat((x, x[..., :8] * math.nan), 3)[..., :dim]
        for x in random_qkv(65, 65, heads=2, kv_heads=1, dim=dim)[:2]
    )
    out, lse = attention(q, k, k[..., :v_dim], causal=True, return_lse=True, variant=variant)
    assert_accurate(out, q, k, k[..., :v_dim], 0, lse=lse)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_decode_takes_very_many_sequences_or_heads(batch, heads):
    q, k, v = random_qkv(1, 1, batch, heads)
    assert torch.equal(flash_attn_with_kvcache(q, k, v), v)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 130])
def test_a_pool_beyond_32_bits(q_len):
    q, k, v = random_qkv(q_len, 130)
    pools = [torch.empty_strided((130, 1, 1, 64), (2**25, 64, 64, 1), dtype=q.dtype, device=DEVICE) for _ in range(2)]
    cache = {"kv_lengths": integers([130]), "page_table": integers([range(129, -1, -1)])}
    append_to_cache(*pools, k, v, **cache)
    assert_accurate(attention(q, *pools, **cache), q, k, v)


@pytest.mark.parametrize("q_len", [1, 300])
def test_batch_invariance(q_len):
    kv_len, others = (5000, 63) if DEVICE == "cuda" else (1500, 9)
    q_lens, kv_lens = [q_len] + [1, 2, 70] * (others // 3), [kv_len] + [90, 7, 100] * (others // 3)
    queries, keys, values = sequences(q_lens, 2), sequences(kv_lens), sequences(kv_lens)

    def result(order, columns):
        *pools, table = paged([keys[b] for b in order], [values[b] for b in order], 16, columns)
        starts = starts_of(*(q_lens[b] for b in order))
        cache = {"q_starts": starts, "kv_lengths": integers([kv_lens[b] for b in order]), "page_table": table}
        q = torch.cat([queries[b] for b in order])
        out, lse = attention(
            q, *pools, causal=True, batch_invariant=True, return_lse=True, out_dtype=torch.float32, **cache
        )
        first = starts[order.index(0)].item()
        return out[first : first + q_len], lse[:, first : first + q_len]

    alone, columns = result([0], kv_len // 16 + 1), kv_len // 16 + 1
    assert all(map(torch.equal, alone, result([1, 2, 0, *range(3, others + 1)], columns)))
    assert all(map(torch.equal, alone, result([0], 2 * columns)))
    with pytest.raises(NotImplementedError, match="only the first default tiling"):
        attention(*random_qkv(5, 5), batch_invariant=True, tile=(64, 64))


@pytest.mark.gpu
def test_a_graph_reads_lengths_and_pages_at_each_replay():
    q, pools = randn(2, 1, 8, 128), randn(2, 600, 16, 2, 128)
    lengths, table = integers([5, 9]), integers(torch.arange(512).view(2, 256))

    def decode():
        return attention(q, *pools, kv_lengths=lengths, page_table=table, return_lse=True)

    decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = decode()
    lengths.copy_(integers([4000, 0]))
    table.copy_(torch.randperm(600)[:512].view(2, 256))
    graph.replay()
    assert all(map(torch.equal, (out, lse), decode()))
    assert_accurate(out[:1], q[:1], *(pool[table[0].long()].flatten(0, 1)[None, :4000] for pool in pools))
    assert not out[1].any()
    assert (lse[1] == -math.inf).all()


@pytest.mark.gpu
def test_appending_and_merging_join_a_graph():
    q, k, v = ramp(1, 1)
    caches = torch.zeros(2, 1, 4, 1, 64).to(q)

    def step():
        part = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True)
        return merge_states(*part, *part)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    v.fill_(2)
    graph.replay()
    assert rows(out) == [2]


def test_the_workspace_is_as_small_on_a_whole_h100():
    script = """
import ctypes
from flashkiln import _library as c
fields = dict(dtype=c.BF16, head_dim=88, heads=8, kv_heads=2, cached=1, packed=1, batch=256, q_len=8192, kv_len=2**20)
bound = ctypes.c_size_t()
problem = c.Problem(size=ctypes.sizeof(c.Problem), **fields)
c.check(c.library.fk_workspace_bound(c.runtime, ctypes.byref(problem), ctypes.byref(bound)))
assert 20 << 20 < bound.value <= 40 << 20, bound
"""
    python(script, env={} if DEVICE == "cuda" else {"FLASHKILN_EMULATE": "sm_90a:132"})


def test_the_workspace_has_a_bound_that_needs_no_compiler(caplog):
    def problem(**sizes):
        fields = {"dtype": c.BF16, "head_dim": 88, "heads": 8, "kv_heads": 2, "cached": 1, "packed": 1}
        return c.Problem(size=ctypes.sizeof(c.Problem), **fields | sizes)

    bound = ctypes.c_size_t()
    with caplog.at_level("INFO", "flashkiln"):
        c.check(
            c.library.fk_workspace_bound(
                c.runtime, ctypes.byref(problem(batch=256, q_len=8192, kv_len=2**20)), ctypes.byref(bound)
            )
        )
    assert not caplog.text
    needs = [
        c.Plan(problem(batch=b, q_len=q, kv_len=kv)).workspace_bytes
        for b, q, kv in ((1, 1, 1), (3, 48, 900), (256, 8192, 2**20))
    ]
    assert 0 < max(needs) <= bound.value <= 40 << 20
    assert c.Plan(problem(batch=1, q_len=1, kv_len=2**20, workspace_limit=1000)).workspace_bytes <= 1000
    with pytest.raises(NotImplementedError, match="tree needs mask 'causal' or 'window'"):
        c.check(c.library.fk_workspace_bound(c.runtime, ctypes.byref(problem(tree=1)), ctypes.byref(bound)))


def test_spare_sms_change_no_result():
    q, k, v = random_qkv(1, 2000, heads=4, kv_heads=2)
    assert_accurate(attention(q, k, v, spare_sms=10**6), q, k, v)


# ---- Merging


def test_merging_empty_parts():
    empty, full = (attention(*ramp(1, kv_len), return_lse=True) for kv_len in (0, 4))
    assert empty[1].item() == -math.inf
    for parts in ((*empty, *full), (*full, empty[0] * math.nan, -empty[1])):
        out, lse = merge_states(*parts)
        assert (rows(out), lse.item()) == ([2.5], pytest.approx(1.3863, abs=1e-4))
    out, lse = merge_states(*empty, *empty)
    assert (rows(out), lse.item()) == ([0], -math.inf)


def test_merged_parts_are_the_whole_and_have_its_gradients():
    q, k, v = random_qkv(70, 200, batch=2, heads=3, v_dim=136)

    def in_parts(q, k, v):
        first = attention(
            q, k[:, :150], v[:, :150], causal=True, causal_offset=50, return_lse=True, out_dtype=torch.float32
        )
        return merge_states(*first, *attention(q, k[:, 150:], v[:, 150:], causal=True, return_lse=True))[0].bfloat16()

    merged, whole = gradients_of(in_parts, q, k, v), gradients_of(lambda *x: attention(*x, causal=True), q, k, v)
    assert_accurate(merged[0], q, k, v, 130)
    for got, wanted in zip(merged[1:], whole[1:], strict=True):
        torch.testing.assert_close(got, wanted, atol=0.02 * wanted.abs().max().item(), rtol=0)


def test_merging_packed_results_in_place():
    out, other = randn(5, 2, 7, dtype=torch.float32), randn(5, 2, 7, dtype=torch.float16)
    lse, other_lse = 30 * randn(2, 2, 5, dtype=torch.float32)
    share = (lse - other_lse).sigmoid().T.unsqueeze(2)
    wanted = share * out + (1 - share) * other, lse.logaddexp(other_lse)
    merge_states(out, lse, other, other_lse, in_place=True)
    torch.testing.assert_close((out, lse), wanted)


# ---- Examples, and mistakes


def test_the_examples_serve_each_request_as_if_it_were_alone():
    assert run(BUILD / "bin" / "example_serve").count("matches its solo run") == 3
    assert run(sys.executable, ROOT / "examples" / "serve.py").count("matches its solo run") == 3


def test_a_recorded_server_runs_from_a_bundle_and_can_be_tuned(tmp_path):
    calls = """
lengths, mask = torch.tensor([3], device=x().device), flashkiln.prepare_mask(x(8)[0, :, 0, :8].tril() > 0)
for q in (x(70), x(1)):
    part = flashkiln.flash_attn_with_kvcache(q, x(99), x(99), q, q, cache_seqlens=lengths, return_softmax_lse=True)
print("mean", flashkiln.merge_states(*part, *part)[0].mean().item())
"""
    record, bundle = tmp_path / "used.tsv", tmp_path / "used.fkb"
    assert "mean 1.0" in python(calls, env={"FLASHKILN_RECORD": str(record)})
    built = command("build", record, "-o", bundle)
    assert {line[:3] for line in built.splitlines()} >= {"app", "dec", "fwd", "mer", "pre"}
    alone = {"FLASHKILN_NVRTC": "/nowhere", "FLASHKILN_JIT": "0"}
    assert "mean 1.0" in python(f"flashkiln.load_bundle({str(bundle)!r})" + calls, env=alone)
    assert "Tuned 2 of 2 problems" in command("tune", bundle, "--problems", record, "-o", tmp_path / "tuned.tsv")


@pytest.mark.parametrize(
    ("problem", "serving", "message"),
    [
        ({}, {"kv_lengths": 64}, "args.kv_lengths is set, but the plan's problem has cached off"),
        ({"cached": 1}, {"kv_lengths": 66}, "args.kv_lengths is 0x42; it must be a multiple of 4"),
        ({"cached": 1}, {"page_table": 64, "pages": 3}, "args.page_size is 0; it must be from 1"),
        ({"cached": 1}, {"page_table": 64, "pages": 3, "page_size": 3}, "page_table_stride is 0; it must be from 3"),
        ({"holes": 1}, {}, "args.valid_keys is NULL"),
        ({"bias": 1}, {}, "args.bias.data is NULL"),
        ({"mask": c.MASK_CUSTOM}, {"mask": 64, "mask_batch": 3}, "args.mask_batch is 3; it must be 1 or the batch"),
        (
            {"mask": c.MASK_CUSTOM},
            {"mask": 64, "mask_batch": 1, "mask_heads": 1},
            "args.mask_bytes is 0; that is too",
        ),
    ],
)
def test_c_refuses_bad_arguments_before_it_launches(problem, serving, message):
    call = CRun(*random_qkv(8, 8, batch=2), **problem)
    args = c.HelperArgs.from_buffer_copy(bytes(call.args).ljust(ctypes.sizeof(c.HelperArgs), b"\0"))
    args.size, args.serving = ctypes.sizeof(args), c.Serving(**serving)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        c.check(c.library.fk_run(call.plan.handle, bytes(args)))
    assert call.out.isnan().all()


MISTAKES = {
    "page_table need kv_lengths": lambda q, k: attention(q, k, k, page_table=integers([[0]])),
    r"lengths is \(3,\).*integers of shape \(2,\)": lambda q, k: attention(q, k, k, kv_lengths=integers([1, 2, 3])),
    "page table is .* with 2 rows": lambda q, k: flash_attn_with_kvcache(q, k, k, block_table=integers([[0]])),
    "too few for 2 sequences": lambda q, k: flash_attn_with_kvcache(q, k[:1], k[:1]),
    "need cache_seqlens": lambda q, k: flash_attn_with_kvcache(q, k, k, q, q),
    "rotary embedding needs new k": lambda q, k: flash_attn_with_kvcache(q, k, k, None, None, q, q),
    "v is .* for this cache": lambda q, k: flash_attn_with_kvcache(q, k, k, q, q.float(), cache_seqlens=0),
    "rotary_dim is 128": lambda q, k: flash_attn_with_kvcache(q, k, k, q, q, k[0, :, 0], k[0, :, 0], 0),
    r"valid_keys is \(2, 7\)": lambda q, k: attention(q, k, k, valid_keys=k[:, :7, 0, 0] > 0),
    "tree needs mask": lambda q, k: attention(q, k, k, tree=q[..., 0] > 0),
    "cached is not supported in the backward": lambda q, k: gradients_of(
        lambda q: attention(q, k, k, kv_lengths=integers([1, 2])), q
    ),
    r"other_lse is \(2, 1\)": lambda q, k: merge_states(q, q[..., 0].float(), q, q[..., 0, 0].float()),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(message, mistake):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        mistake(*random_qkv(1, 8, batch=2)[:2])


@pytest.mark.parametrize("seed", range(6))
def test_slots_need_no_table_lengths_or_starts(seed):
    draw = random.Random(seed)
    places = [5, 20, 63] if seed < 2 else draw.sample(range(-1, 64), 6)
    shape = (1, 3) if seed < 2 else draw.choice([(6,), (6, 1), (2, 3)])
    slots = torch.tensor(places, dtype=[torch.int32, torch.int64][seed % 2], device=DEVICE).view(shape)
    caches, new = randn(2, 4, 16, 2, 8), randn(2, *shape, 2, 8)
    wanted = caches.clone()
    for place, tokens in zip(places, new.view(2, -1, 2, 8).unbind(1), strict=True):
        if place >= 0:
            wanted.view(2, 64, 2, 8)[:, place] = tokens
    flashkiln.cache_errors()
    lengths = {} if seed else {"kv_lengths": integers([3])}
    flashkiln.append_to_cache(*caches, *new, slots=slots, **lengths)
    assert torch.equal(caches, wanted)
    assert not flashkiln.cache_errors()
    flashkiln.append_to_cache(*caches, *new, slots=torch.full_like(slots, [64, 2**32 + 5][seed % 2]))
    assert torch.equal(caches, wanted)
    assert flashkiln.cache_errors() == {"page"}


def test_an_append_must_say_where_its_tokens_go():
    caches, new, tables = randn(2, 4, 16, 2, 8), randn(2, 3, 2, 8), flashkiln.Rotary(*randn(2, 64, 4))
    with pytest.raises(ValueError, match="needs kv_lengths or slots"):
        flashkiln.append_to_cache(*caches, *new[:, None])
    with pytest.raises(ValueError, match="rotary needs positions"):
        flashkiln.append_to_cache(*caches, *new, slots=integers([1, 2, 3]), rotary=tables)


def test_a_cache_with_a_top_left_diagonal_warns_once():
    script = """
cache = torch.arange(1, 9, device=x().device).view(1, 8, 1, 1) * x()
for diagonal in ("bottom_right", "top_left", "top_left"):
    given = {"causal": True, "diagonal": diagonal, "kv_lengths": torch.tensor([8], device=cache.device)}
    print(flashkiln.attention(x(1) * 0, cache, cache, **given).max().item(), flush=True)"""
    first, warning, *others = python(script).splitlines()
    assert (first, others) == ("4.5", ["1.0", "1.0"])
    assert "FK_DIAGONAL_BOTTOM_RIGHT" in warning
