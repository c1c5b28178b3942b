"""A call that repeats an earlier one skips the reading of its keywords, and must give what the long way gives."""

import pytest
import torch
from support import DEVICE, assert_accurate, integers, needs_full, randn, random_qkv, starts_of
from torch.nn.attention.flex_attention import BlockMask

from flashkiln import _attention, _cache, _call, _flex, append_to_cache, attention, flex_attention, pack_bits


def floats(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5


def dense():
    keys = torch.rand(2, 40, device=DEVICE) > 0.3
    masks = {"valid_keys": pack_bits(keys), "positions": keys.cumsum(1, dtype=torch.int32), "bias": randn(2, 1, 5, 40)}
    masks["tree"] = torch.randint(32, (2, 5), device=DEVICE)
    return random_qkv(5, 40, 2, 2, dim=32), {"causal": True, "alibi_slopes": floats(2), "sinks": floats(2), **masks}


def packed():
    cut, seed = int(torch.randint(1, 20, ())), torch.randint(99, (1,), device=DEVICE)
    return randn(3, 20, 2, 32), {"q_starts": starts_of(cut, 20 - cut), "dropout": 0.3, "dropout_seed": seed}


def packed_keys():
    inputs, given = packed()
    return inputs, given | {"kv_starts": packed()[1]["q_starts"], "out": randn(20, 2, 32)}


def paged():
    cache = {"kv_lengths": integers(torch.randint(20, 33, (2,))), "left_pads": integers(torch.randint(9, (2,)))}
    cache |= {"page_table": integers(torch.randperm(4).view(2, 2)), "k_descale": floats(2), "v_descale": floats(1)}
    return [randn(3, 2, 32), *randn(2, 4, 16, 2, 32).to(torch.float8_e4m3fn)], {"q_starts": starts_of(1, 2), **cache}


def latent():
    keys = randn(1, 20, 1, 320)
    return [randn(1, 1, 2, 64), keys[..., 256:], keys[..., :256]], {"q_v": randn(1, 1, 2, 256)}


@pytest.mark.parametrize(
    "make", [paged, *(pytest.param(make, marks=needs_full) for make in (dense, packed, packed_keys, latent))]
)
def test_a_repeated_call_reads_its_own_tensors(make, monkeypatch):
    (inputs, given), (other_inputs, others) = make(), make()
    wanted = [x.clone() for x in attention(*inputs, return_lse=True, **given)]
    _call.forget_plans()
    attention(*other_inputs, return_lse=True, **others)
    monkeypatch.setattr(_attention, "_read", None)
    given.get("out", torch.zeros(1)).zero_()
    for got, expected in zip(attention(*inputs, return_lse=True, **given), wanted, strict=True):
        assert torch.equal(got, expected)
        assert got.stride() == expected.stride()


def test_what_is_converted_is_converted_again():
    inputs, given = paged()
    given |= {"kv_lengths": given["kv_lengths"].long(), "k_descale": 0.5}
    attention(*inputs, **given)
    given["kv_lengths"] -= 5
    assert torch.equal(
        attention(*inputs, **given), attention(*inputs, **given | {"kv_lengths": given["kv_lengths"].int()})
    )


def test_a_window_in_a_tensor_is_read_again():
    inputs, left = random_qkv(9, 9, dim=32), torch.tensor(1)
    attention(*inputs, window=(left, 0))
    assert torch.equal(attention(*inputs, window=(left.fill_(3), 0)), attention(*inputs, window=(3, 0)))


def test_addresses_that_need_copies_still_get_them():
    q, k, v = random_qkv(9, 9, dim=32)
    attention(q, k, v, out=torch.empty_like(q))
    unaligned = randn(q.numel() + 1)[1:].view_as(q)
    assert_accurate(attention(unaligned, k, v, out=torch.empty_like(q)), unaligned, k, v)
    overwritten = k.clone()
    assert_accurate(attention(q, overwritten, v, out=overwritten), q, k, v)


def test_a_call_that_learns_is_no_repeat_of_one_that_does_not():
    q, k, v = random_qkv(9, 9, dim=32)
    with torch.no_grad():
        attention(q.requires_grad_(), k, v)
    assert attention(q, k, v).requires_grad


@pytest.mark.parametrize("by_slots", [True, False])
def test_a_repeated_append_writes_its_own_cache(by_slots, monkeypatch):
    def append(page):
        caches, new = torch.zeros(2, 4, 16, 2, 32, device=DEVICE).bfloat16(), randn(2, 3, 2, 32)
        table = {"q_starts": starts_of(3), "kv_lengths": integers([3]), "page_table": integers([[page]])}
        append_to_cache(*caches, *new, **{"slots": integers(range(16 * page, 16 * page + 3))} if by_slots else table)
        return caches, new

    first, _ = append(1)
    monkeypatch.setattr(_cache, "_run", None)
    caches, new = append(2)
    assert torch.equal(caches[:, 2, :3], new)
    assert caches.count_nonzero() == new.count_nonzero()
    assert not first[:, 2].any()


@pytest.mark.parametrize("entry", ["attention", "flex_attention", pytest.param("BlockMask", marks=needs_full)])
def test_a_repeated_call_reads_its_functions_tensors_and_numbers(entry, monkeypatch):
    inputs = random_qkv(130, 130, 1, 1, dim=32)
    heads_first = [x.transpose(1, 2) for x in inputs]

    def call(table, slope, seen):
        def score_mod(score, _b, _h, _i, j):
            return score * slope + table[j]

        if entry == "attention":
            return attention(*inputs, score_mod=score_mod)
        lists = integers([[[1, 1]]]), integers([[[[seen, 0], [1 - seen, 0]]]])
        blocks = BlockMask.from_kv_blocks(*lists, seq_lengths=(130, 130)) if entry == "BlockMask" else None
        return flex_attention(*heads_first, score_mod, blocks)

    table = floats(130)
    wanted = call(table, 0.25, 0)
    _call.forget_plans()
    assert not torch.equal(call(floats(130), 0.75, 1), wanted)
    monkeypatch.setattr(_attention, "_read", None)
    monkeypatch.setattr(_flex, "attend", None)
    assert torch.equal(call(table, 0.25, 0), wanted)
