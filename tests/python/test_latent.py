"""Heads of over 256 channels, latent attention, lists of keys, and FP8 rows that hold their own scales."""

import math
import random
import struct
import sys

import pytest
import torch
from caches import paged
from reference import assert_sequence_accurate
from support import DEVICE, FULL, ROOT, SEEDS, command, integers, needs_full, randn, run, starts_of, write_spec
from torch.utils.flop_counter import FlopCounterMode

import flashkiln
from flashkiln import RowLayout, _call, append_to_cache, attention, cache_errors
from flashkiln import _library as c
from flashkiln._helpers import rows_of, run_helper

FAMILIES = ["wgmma", "warp"]
LONGEST = 9000 if DEVICE == "cuda" else 400
V4 = RowLayout(512, 512, tail_dim=64, tail_offset=448, scale_block=64, scale_bytes=1, scales_offset=0, bytes_apart=8)
ROW_BYTES = {RowLayout(): 656, V4: 584}


def last_variant():
    return list(_call._prepared.values())[-1].plan.variant


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(SEEDS if FULL else 3))
def test_random_steps_of_a_latent_engine(seed, family):
    draw = random.Random(seed)
    heads, page_size = draw.choice([1, 5, 16, 20, 128]), draw.choice([1, 16, 24, 64])
    q_lens = [draw.choice([0, 1, 1, 2, 150 // heads]) for _ in range(draw.randint(1, 50 if DEVICE == "cuda" else 3))]
    q_lens[0] += 1
    kv_lens = [n + draw.choice([0, 70, draw.randint(0, LONGEST)]) for n in q_lens]
    queries, keys = [randn(n, heads, 576) for n in q_lens], [randn(n, 1, 576) for n in kv_lens]
    pool, _, table = paged(keys, keys, page_size)
    step = {"q_starts": starts_of(*q_lens), "kv_lengths": integers(kv_lens), "page_table": table}
    step |= {"causal": True, "return_lse": True, "variant": family}
    q = torch.cat(queries)
    out, lse = attention(q, pool, pool[..., :512], **step)
    assert "-latent." in last_variant()
    for *results, k in zip(out.split(q_lens), lse.split(q_lens, 1), queries, keys, strict=True):
        assert_sequence_accurate(*results, k, k[..., :512], causal=True)

    q_v, q_rest, v, k_rest = (part.contiguous() for x in (q, pool) for part in x.split(512, -1))
    assert torch.equal(attention(q_rest, k_rest, v, q_v=q_v, **step)[0], out)
    assert not cache_errors()


def draw_lists(queries, count, slots):
    """Each list has its own share of -1s, the first has nothing else, and the last 7 slots are in none."""
    lists = torch.rand(*queries, slots - 7).topk(count).indices
    lists[torch.rand(lists.shape) < torch.rand(*queries, 1)] = -1
    lists.view(-1, count)[0] = -1
    return lists.int().to(DEVICE)


def assert_lists_accurate(out, lse, q, k, v, lists, **features):
    """The tensors have one axis of queries, or of slots."""
    for i, entries in enumerate(lists):
        named = entries[(entries >= 0) & (entries < len(k))].long()
        assert_sequence_accurate(out[i : i + 1], lse[:, i : i + 1], q[i : i + 1], k[named], v[named], **features)


def poison_unnamed(pool, lists):
    is_named = torch.isin(torch.arange(pool.size(0) * pool.size(1), device=DEVICE), lists)
    pool.flatten(0, 1)[~is_named] = math.nan


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim"),
    [(70, 1, 576, 512), *FULL * [(16, 1, 512, 512)], (6, 2, 32, 32)],
)
def test_each_query_sees_its_own_list(heads, kv_heads, dim, v_dim, family):
    q, k, lists = randn(2, 3, heads, dim), randn(30, 12, kv_heads, dim), draw_lists((2, 3), 150, 360)
    v = k[..., :v_dim] if dim > 256 else randn(30, 12, kv_heads, v_dim)
    sinks = randn(heads).float()
    for pool in (k, v):
        poison_unnamed(pool, lists)
    out, lse = attention(q, k, v, indices=lists, sinks=sinks, return_lse=True, variant=family)
    assert (out.shape, lse.shape) == ((2, 3, heads, v_dim), (2, heads, 3))
    assert not out[0, 0].any()
    flat = out.flatten(0, 1), lse.transpose(0, 1).flatten(1), *(x.flatten(0, 1) for x in (q, k, v, lists))
    assert_lists_accurate(*flat, sinks=sinks)
    assert not cache_errors()

    # An entry outside the cache is no key, and is reported. Packed queries take packed lists.
    stray = lists.long().flatten(0, 1)
    stray[stray < 0] = torch.tensor([360, -2, 2**40, -(2**31)], device=DEVICE).repeat(300)[: (stray < 0).sum()]
    packed = attention(q.flatten(0, 1), k, v, indices=stray, sinks=sinks, variant=family)
    assert torch.equal(packed, out.flatten(0, 1))
    assert cache_errors() == {"page"}


def test_two_caches_merge_into_one_softmax():
    q, k, v, lists = randn(4, 6, 32), randn(2, 1, 90, 2, 32), randn(2, 1, 90, 2, 32), draw_lists((2, 4), 40, 90)
    sinks = randn(6).float()
    first = attention(q, k[0], v[0], indices=lists[0], sinks=sinks, return_lse=True)
    out, lse = flashkiln.merge_states(*first, *attention(q, k[1], v[1], indices=lists[1], return_lse=True))
    joined = torch.cat([lists[0], torch.where(lists[1] < 0, -1, lists[1] + 90)], 1)
    assert_lists_accurate(out, lse, q, k.flatten(0, 2), v.flatten(0, 2), joined, sinks=sinks)


def read_rows(rows, layout):
    """Decodes [page, token, 1, byte] as DeepSeek's two formats are documented, without flashkiln's help."""
    pages, page_size = rows.shape[:2]
    if layout == V4:
        body, scales = rows.flatten(1).split(576 * page_size, 1)
        codes, tail = body.reshape(pages, page_size, 576).split(448, -1)
        scales = torch.exp2(scales.reshape(pages, page_size, 8)[..., :7].float() - 127)
    else:
        codes, scales, tail = rows[:, :, 0].split([512, 16, 128], -1)
        scales = scales.contiguous().view(torch.float32)
    values = codes.contiguous().view(torch.float8_e4m3fn).float() * scales.repeat_interleave(layout.scale_block, -1)
    return torch.cat([values, tail.contiguous().view(torch.bfloat16).float()], -1).flatten(0, 1).unsqueeze(1)


@pytest.mark.parametrize("family", FAMILIES if FULL else FAMILIES[:1])
@pytest.mark.parametrize("layout", ROW_BYTES, ids=["V3.2", "V4"])
def test_rows_are_appended_and_read_in_deepseeks_layouts(layout, family):
    # V4 pads its pages to a multiple of 576 bytes. All ones are NaN in every part of a row.
    memory = torch.full((20, 576 * 19), 255, dtype=torch.uint8, device=DEVICE)
    rows = memory[:, : 16 * ROW_BYTES[layout]].unflatten(1, (16, 1, -1))
    k, slots = randn(313, 1, layout.head_dim), integers(range(313))
    k[..., :256] *= torch.logspace(-3, 0.3, 256).to(k)
    k[5] = 0
    append_to_cache(rows, rows, k, k[..., :512], slots=slots, row_layout=layout)
    assert (memory[:, 16 * ROW_BYTES[layout] :] == 255).all()
    stored, coded = read_rows(rows, layout), layout.head_dim - 64
    assert stored[313:].isnan().all()
    assert torch.equal(stored[:313, :, coded:], k[..., coded:].float())
    blocks = k[..., :coded].float().unflatten(-1, (-1, layout.scale_block)).abs()
    errors = (stored[:313] - k)[..., :coded].unflatten(-1, (-1, layout.scale_block)).abs()
    assert (errors <= blocks / 16 + blocks.amax(-1, keepdim=True) / 448 / 512).all()

    q, lists = randn(3, 20, layout.head_dim), draw_lists((3,), 200, 320)
    out, lse = attention(q, rows, rows, indices=lists, row_layout=layout, return_lse=True, variant=family)
    assert_lists_accurate(out, lse, q, stored.bfloat16(), stored.bfloat16()[..., :512], lists)
    assert not cache_errors()


@needs_full
def test_a_pair_of_ctas_shares_the_unpacking_of_each_block():
    layout = next(iter(ROW_BYTES))
    rows = torch.zeros(20, 16, 1, ROW_BYTES[layout], dtype=torch.uint8, device=DEVICE)
    k = randn(320, 1, layout.head_dim)
    append_to_cache(rows, rows, k, k[..., :512], slots=integers(range(320)), row_layout=layout)
    q, lists, stored = randn(3, 96, layout.head_dim), draw_lists((3,), 200, 320), read_rows(rows, layout).bfloat16()
    out, lse = attention(q, rows, rows, indices=lists, row_layout=layout, return_lse=True, variant="wgmma-q128")
    assert "wgmma-q128" in last_variant()
    assert_lists_accurate(out, lse, q, stored, stored[..., :512], lists)


def test_rows_with_codes_past_the_value_take_queries_in_two_parts_and_can_be_traced():
    layout = RowLayout(tail_dim=32, tail_offset=560, scale_block=64, scale_bytes=1, scales_offset=544)
    q, k, lists = randn(2, 4, 576), randn(40, 1, 576), draw_lists((2,), 30, 47)

    def step(rows):
        append_to_cache(rows, rows, k, k[..., :512], slots=integers(range(40)), row_layout=layout)
        return attention(q[..., 512:], rows, rows, q_v=q[..., :512], indices=lists, row_layout=layout, variant="wgmma")

    rows, other_rows = (torch.zeros(3, 16, 1, 624, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    out = step(rows)
    assert torch.equal(out, attention(q, rows, rows, indices=lists, row_layout=layout, variant="wgmma"))
    named = k[lists[1][lists[1] >= 0].long(), 0].float()
    expected = (q[1].float() @ named.T / 24).softmax(-1) @ named[:, :512]
    assert (out[1] - expected).norm() < 0.06 * expected.norm()  # which is E4M3's rounding
    assert torch.equal(torch.compile(step, backend="aot_eager", fullgraph=True)(other_rows), out)
    with FlopCounterMode(display=False) as counter:
        step(rows)
    assert counter.get_total_flops() == 2 * (2 * 4 * 30) * (576 + 512)


def test_a_c_program_appends_and_attends_with_the_same_arguments():
    """Whole keys need no V in either pass."""
    q, new_k, cache = randn(1, 3, 2, 576), randn(1, 3, 1, 576), torch.zeros(1, 8, 1, 576).to(randn(1))
    out, lengths = torch.zeros(1, 3, 2, 512).to(q), integers([3])
    sizes = {"batch": 1, "q_len": 3, "kv_len": 8}
    kind = {"dtype": c.BF16, "head_dim": 576, "v_head_dim": 512, "heads": 2, "kv_heads": 1, "latent": 1, "cached": 1}
    tensors = {name: rows_of(x) for name, x in {"q": q, "k": cache, "o": out, "new_k": new_k}.items()}
    scale = struct.unpack("q", struct.pack("d", 1 / 24))[0]
    for pass_ in (c.APPEND, c.FORWARD):
        plan = c.Plan(c.Problem(pass_=pass_, **kind, **sizes))
        workspace = torch.empty(plan.workspace_bytes + 16, dtype=torch.uint8, device=DEVICE)
        memory = {"workspace": workspace.data_ptr(), "workspace_bytes": plan.workspace_bytes}
        serving = c.Serving(kv_lengths=lengths.data_ptr())
        run_helper(plan, q.device, scale=scale, serving=serving, **memory, **tensors, **sizes)
    assert torch.equal(cache[:, :3], new_k)
    assert_sequence_accurate(out[0], None, q[0], new_k[0], new_k[0, ..., :512])


@needs_full
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_latent", [True, False])
def test_a_plain_fp8_cache_with_wide_heads(is_latent, family):
    q, k, v = randn(2, 16, 576), *(randn(333, 1, n).to(torch.float8_e4m3fn).bfloat16() for n in (576, 512))
    v = k[..., :512] if is_latent else v
    *pools, table = paged([k], [v], 16)
    k_codes, v_codes = (pool.to(torch.float8_e4m3fn) for pool in pools)
    cache = {"kv_lengths": integers([333]), "page_table": table, "k_descale": 0.5, "v_descale": 2.0}
    v_codes = k_codes[..., :512] if is_latent else v_codes
    out, lse = attention(q[None], k_codes, v_codes, causal=True, return_lse=True, variant=family, **cache)
    assert ("-latent-" in last_variant()) == is_latent
    assert_sequence_accurate(out[0], lse[0], q, k / 2, v * 2, causal=True)


@pytest.mark.parametrize("target", ["sm_90a", *FULL * ["sm_61", "sm_70"]])
def test_check_passes_wide_and_latent_kernels(target, tmp_path):
    kinds = ['dtype = "fp16", head_dim = 328, v_head_dim = 272, mask = "causal"'] * (target == "sm_90a")
    kinds += ['dtype = "fp16", head_dim = 320, v_head_dim = 128, scaled_rows = true, k_dtype = "e4m3", indices = true']
    (tmp_path / "a.lua").write_text("".join(f"attention {{ {kind} }}\n" for kind in kinds[: 2 if FULL else 1]))
    cases = () if DEVICE == "cuda" and target == "sm_90a" else ("--quick",)
    env = {} if DEVICE == "cuda" and target == "sm_90a" else {"FLASHKILN_EMULATE": target}
    assert " 0 failed, 0 skipped" in command("check", tmp_path / "a.lua", "--target", target, *cases, env=env)


def test_a_call_that_forces_a_kernel_without_latent_keeps_it():
    q, k = randn(1, 2, 2, 320), randn(1, 20, 1, 320)
    out, lse = attention(q, k, k[..., :128], variant="decode-q16", return_lse=True)
    assert last_variant().startswith("dec-bf16-d320v128-none.")
    assert_sequence_accurate(out[0], lse[0], q[0], k[0], k[0, ..., :128])


def test_a_traced_call_gives_the_eager_result():
    q, k, v, lists = randn(2, 3, 6, 32), randn(1, 90, 2, 32), randn(1, 90, 2, 32), draw_lists((2, 3), 40, 90)

    def attend(q, lists):
        return attention(q, k, v, indices=lists, return_lse=True)

    traced = torch.compile(attend, backend="aot_eager", fullgraph=True)(q, lists)
    assert all(map(torch.equal, traced, attend(q, lists)))


ROWS = torch.zeros(2, 4, 1, 656, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"causal": True}, NotImplementedError, "causal cannot be given"),
        ({"kv_lengths": integers([1])}, NotImplementedError, "kv_lengths cannot be given"),
        ({"indices": integers([[0], [1]])}, ValueError, r"indices is \(2, 1\).* shape \(1, 1\)"),
        ({"indices": None, "q": randn(1, 1, 2, 576)}, ValueError, "needs kv_lengths or indices"),
        ({"row_layout": (576, 512)}, ValueError, "must be a flashkiln.RowLayout"),
        ({"row_layout": RowLayout(tail_offset=520)}, ValueError, "overlap, or do not fit"),
        ({"row_layout": RowLayout(tail_offset=544)}, ValueError, "overlap, or do not fit"),
        ({"row_layout": V4}, ValueError, "q must have that head_dim"),
        ({"v": ROWS.clone()}, ValueError, "both be the cache"),
        ({"q_v": randn(1, 2, 64)}, ValueError, "q_v is .* 512 channels"),
        ({"q": randn(1, 2, 576).requires_grad_()}, NotImplementedError, "no gradient"),
    ],
)
def test_bad_arguments_are_named(given, error, message):
    usual = {"q": randn(1, 2, 576), "k": ROWS, "v": ROWS, "indices": integers([[0]]), "row_layout": RowLayout()}
    with pytest.raises(error, match=message):
        attention(**usual | given)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("head_dim = 128, latent = true", "latent needs a head_dim over 256"),
        ('head_dim = 512, latent = true, pass = "decode"', "latent is not supported in the decode pass"),
        ("head_dim = 512, scaled_rows = true", "scaled_rows needs k_dtype 'e4m3'"),
        ('head_dim = 64, indices = true, mask = "causal"', "indices is not supported with a mask"),
        ('head_dim = 512, precision = "e4m3"', "in low precision it is at most 256"),
        ('head_dim = 512, target = "sm_61"', "head size 512 fits no tiling"),
        ('head_dim = 512, family = "wgmma", tile = { q = 128 }', "it must be 64x64"),
    ],
)
def test_a_spec_is_refused_with_its_cause(fields, message, tmp_path):
    assert message in command(
        "generate", write_spec(tmp_path, f'dtype = "bf16", {fields}'), "-o", tmp_path / "a", status=2
    )


@needs_full
def test_the_example():
    assert "matches dense attention" in run(sys.executable, ROOT / "examples" / "sparse.py")
