"""The stand-in for FlashAttention 3's flash_attn_interface."""

import math

import pytest
import torch
from caches import contiguous, paged, rotated
from reference import assert_sequence_accurate, assert_trains_accurately, gradients_of
from support import DEVICE, assert_accurate, integers, needs_full, positional, randn, random_qkv, starts_of

import flashkiln
from flashkiln.stand_in.flash_attn_3 import flash_attn_interface as fa3

E4M3 = torch.float8_e4m3fn


def test_the_arguments_are_in_flash_attention_3s_order():
    descales, masks = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
    shared = f"softmax_scale causal qv {descales} {masks} num_splits pack_gqa deterministic sm_margin return_attn_probs"
    assert positional(fa3.flash_attn_func) == f"q k v {shared}"
    assert positional(fa3.flash_attn_varlen_func) == (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k {shared}"
    )
    assert positional(fa3.flash_attn_qkvpacked_func) == (
        f"qkv softmax_scale causal {descales} {masks} deterministic num_heads_q sm_margin return_attn_probs"
    )
    assert positional(fa3.flash_attn_with_kvcache) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
        f"cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {descales} softmax_scale causal {masks} "
        "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse"
    )


def test_the_fourth_argument_is_the_scale_and_an_empty_row_has_an_lse_of_minus_infinity():
    q, k, v = random_qkv(12, 9, heads=2, kv_heads=1, dim=32)
    out, lse = fa3.flash_attn_func(q, k, v, 0.3, True, return_attn_probs=True)
    assert_accurate(out, q, k, v, offset=-3, scale=0.3, lse=lse)
    assert (lse[..., :3] == -math.inf).all()


def test_qkv_may_be_stacked_or_side_by_side():
    q, k, v = random_qkv(9, 9, heads=2, kv_heads=1, dim=32)
    out = fa3.flash_attn_qkvpacked_func(torch.cat((q, k, v), 2), causal=True, num_heads_q=2)
    assert_accurate(out, q, k, v, offset=0)
    assert_accurate(fa3.flash_attn_qkvpacked_func(torch.stack((k, k, v), 2), causal=True), k, k, v, offset=0)
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(torch.cat((q, k, v), 2))


@needs_full
def test_a_window_a_cap_and_sinks_train():
    def ours(q, k, v, sinks):
        return fa3.flash_attn_func(q, k, v, window_size=(5, -1), softcap=2.0, return_attn_probs=True, sinks=sinks)

    inputs, sinks = random_qkv(20, 30, heads=2, dim=32), randn(2, dtype=torch.float32)
    assert_trains_accurately(ours, *inputs, window=(5, None), soft_cap=2.0, sinks=sinks)


@needs_full
@pytest.mark.parametrize("causal", [False, True])
def test_a_query_sees_only_its_chunk(causal):
    q, k, v = random_qkv(20, 30, dim=32)
    chunks = torch.arange(30, device=DEVICE) // 8
    out = fa3.flash_attn_func(q, k, v, causal=causal, attention_chunk=8)
    assert_sequence_accurate(out[0], None, q[0], k[0], v[0], causal=causal, mask=chunks[10:, None] == chunks)


@needs_full
def test_unused_tokens_take_no_part():
    q, k, v = randn(3, 30, 1, 32)
    starts, used_q, used_k = starts_of(12, 18), [*range(9), *range(12, 30)], [*range(12), *range(12, 25)]
    k[25:], v[25:] = math.nan, math.nan

    def padded(*inputs):
        return fa3.flash_attn_varlen_func(
            *inputs, starts, starts, 18, 18, integers([9, 18]), integers([12, 13]), None, True
        )

    def trimmed(*inputs):
        return fa3.flash_attn_varlen_func(*inputs, starts_of(9, 18), starts_of(12, 13), 18, 13, causal=True)

    results = gradients_of(padded, q, k, v), gradients_of(trimmed, q[used_q], k[used_k], v[used_k])
    assert_accurate(results[1][0][None, :9], q[None, :9], k[None, :12], v[None, :12], offset=3)
    for got, wanted, used in zip(*results, (used_q, used_q, used_k, used_k), strict=True):
        torch.testing.assert_close(got, torch.zeros_like(got).index_copy(0, integers(used).long(), wanted))


@needs_full
def test_fp8_inputs_give_bf16_with_each_sequences_descales():
    codes, starts = randn(3, 30, 1, 32).to(E4M3), starts_of(12, 18)
    descales = {f"{role}_descale": torch.rand(2, 1, device=DEVICE) + 0.5 for role in "qkv"}
    out = fa3.flash_attn_varlen_func(*codes, starts, starts, 18, 18, seqused_k=starts.diff(), **descales)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, flashkiln.attention(*codes, q_starts=starts, **descales))


def test_packed_queries_on_pages_of_one_token_as_sglang_calls_it():
    keys, values, q, starts = (
        [randn(9, 1, 32), randn(30, 1, 32)],
        [randn(9, 1, 32), randn(30, 1, 32)],
        randn(6, 2, 32),
        starts_of(1, 5),
    )
    k_cache, v_cache, table = paged(keys, values, 1)
    lengths = integers([9, 30])
    step = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": starts, "cu_seqlens_k_new": starts_of(9, 30)}
    step["scheduler_metadata"] = fa3.get_scheduler_metadata(2, 5, 30, 2, 1, 32, lengths, page_size=1)
    out, lse, *rest = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, causal=True, return_softmax_lse=True, **step)
    assert len(rest) == 2
    for b, own in enumerate((slice(1), slice(1, 6))):
        assert_sequence_accurate(out[own], lse[:, own], q[own], keys[b], values[b], causal=True)


@needs_full
def test_qv_meets_the_values():
    q, keys = randn(1, 2, 2, 320), randn(1, 20, 1, 320)
    out = fa3.flash_attn_with_kvcache(q[..., 256:], keys[..., 256:], keys[..., :256], qv=q[..., :256], cache_seqlens=17)
    assert_sequence_accurate(out[0], None, q[0], keys[0, :17], keys[0, :17, :, :256])


@needs_full
@pytest.mark.parametrize(
    ("is_packed", "causal", "shift"), [(False, False, 0), (False, True, 5), (True, True, 0), (True, False, 5)]
)
def test_new_tokens_are_rotated_and_appended(is_packed, causal, shift):
    counts, old, pads = [2, 4] if is_packed else [3, 3], [7, 20], [0, 3]
    keys, values = ([randn(n, 1, 32) for n in old] for _ in range(2))
    caches = [x.flip(0) for x in contiguous(keys, values, 40, pads)]
    (q, k, v), angles = randn(3, 6, 1, 32), torch.randn(64, 8, device=DEVICE)
    lengths, tables = integers([7, 23]), (angles.cos(), angles.sin())
    given = {"cache_seqlens": lengths, "cache_leftpad": integers(pads), "cache_batch_idx": integers([1, 0])}
    given |= {"rotary_seqlens": lengths + shift} if shift else {}
    given |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), starts_of(*counts)) if is_packed else {}
    new_q, *new = (x if is_packed else x.unflatten(0, (2, 3)) for x in (q, k, v))
    out = fa3.flash_attn_with_kvcache(new_q, *caches, *new, None, *tables, causal=causal, **given).view_as(q)
    for b, (own_out, own_q, own_k, own_v) in enumerate(zip(*(x.split(counts) for x in (out, q, k, v)), strict=True)):
        steps, first = torch.arange(counts[b], device=DEVICE), lengths[b] + shift
        own_q, own_k = (
            rotated(own_q, *tables, first + steps * causal, True),
            rotated(own_k, *tables, first + steps, True),
        )
        all_k, all_v = torch.cat((keys[b], own_k.bfloat16())), torch.cat((values[b], own_v))
        assert_sequence_accurate(own_out, None, own_q.bfloat16(), all_k, all_v, causal=causal)


def test_combining_splits_gives_the_whole():
    q, k, v = random_qkv(5, 20, heads=2, dim=32)
    parts = [flashkiln.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in ((0, 8), (8, 8), (8, 20))]
    outs, lses = torch.stack([out.float() for out, _ in parts]), torch.stack([lse.transpose(1, 2) for _, lse in parts])
    outs[1] = math.nan
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    assert_accurate(out, q, k, v, lse=lse.transpose(1, 2))
