"""Boolean masks, block-sparse layouts and the additive bias, in both directions."""

import math
import random
import sys

import pytest
import torch
from reference import assert_attention_trains, assert_trains_accurately, gradients_of
from support import DEVICE, SEEDS, coins, ramp, randn, random_qkv, rows, run, starts_of

from flashkiln import attention, attention_backward, pack_bits, prepare_mask, scaled_dot_product_attention


def patchwork(batch, heads, q_len, kv_len):
    """Cells of 128 x 128 that are empty, full or random."""
    kinds = torch.randint(3, (batch, heads, -(-q_len // 128), -(-kv_len // 128))).to(DEVICE)
    kinds = kinds.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :q_len, :kv_len]
    return (kinds == 1) | ((kinds == 2) & coins(*kinds.shape))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_masks_and_biases(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, dim = draw.randint(1, 2), draw.randint(1, 2), draw.choice([16, 40, 64, 128, 256])
    heads, dtype = kv_heads * draw.randint(1, 2), draw.choice([torch.bfloat16, torch.float16])
    q_len, kv_len = (draw.choice([43, 128, 257, draw.randint(2, 400)]) for _ in range(2))
    offers = {"causal": True, "soft_cap": 3.0, "dropout": 0.25, "scale": -0.1, "sinks": randn(heads).float()}
    features = {name: value for name, value in offers.items() if draw.random() < 0.25}
    features["dropout_seed"] = torch.tensor([seed], device=DEVICE)
    shapes = [
        [draw.choice([1, n]) for n in (batch, heads)] + [draw.choice([1, q_len, q_len]), kv_len] for _ in range(2)
    ]
    if seed % 3 != 0:
        features["mask"] = patchwork(*shapes[0]) if shapes[0][2] > 1 else coins(*shapes[0])
    if seed % 3 != 1:
        features["bias"] = randn(*shapes[1], dtype=dtype).to(draw.choice([dtype, torch.float32]))
    inputs = random_qkv(q_len, kv_len, batch, heads, kv_heads, dim, dtype=dtype)
    assert_attention_trains(*inputs, through_lse=draw.random() < 0.3, **features)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_80", "sm_75", "sm_70", "sm_61"])
def test_the_sweep_passes_with_other_targets_kernels(target):
    sweep = f"{__file__}::test_random_masks_and_biases"
    run(sys.executable, "-m", "pytest", "-q", sweep, env={"FLASHKILN_TARGET": target})


@pytest.mark.parametrize(
    ("block", "mask_heads", "causal"), [(64, 4, False), (128, 2, True), (192, 1, True), (24, 1, False)]
)
def test_a_block_sparse_layout(block, mask_heads, causal):
    q_len, kv_len = 300, 410
    layout = coins(2, mask_heads, -(-q_len // block), -(-kv_len // block))
    prepared = prepare_mask(layout, block=block, lengths=(q_len, kv_len))
    square = layout.repeat_interleave(4 // mask_heads, 1).repeat_interleave(block, 2).repeat_interleave(block, 3)

    def ours(q, k, v):
        return attention(q, k, v, mask=prepared, causal=causal, return_lse=True)

    inputs = random_qkv(q_len, kv_len, 2, 4, 2)
    assert_trains_accurately(ours, *inputs, mask=square[..., :q_len, :kv_len], causal=causal)


def test_a_layout_packed_as_a_custom_mask_gives_the_same_result(caplog):
    caplog.set_level("INFO", "flashkiln")
    layout, inputs = coins(2, 5, 7), random_qkv(300, 410, heads=2)
    square = layout.repeat_interleave(64, 1).repeat_interleave(64, 2)[..., :300, :410]
    prepared = prepare_mask(layout, block=64, lengths=(300, 410))
    out = attention(*inputs, mask=prepared, tile=(128, 128))  # a tile that no layout of such blocks can have
    assert "a layout runs as a custom mask" in caplog.text
    assert torch.equal(out, attention(*inputs, mask=square, tile=(128, 128)))


def test_a_layout_needs_no_square_of_bits():
    prepared = prepare_mask(coins(40, 40), block=256)
    assert prepared.shape == (1, 1, 10240, 10240)
    assert prepared._packed.data.nbytes < 10240**2 / 8 / 50


def as_mask(visible, form):
    additive = torch.zeros_like(visible, dtype=torch.bfloat16).masked_fill(~visible, -math.inf)
    return {"boolean": visible, "prepared": prepare_mask(visible), "additive": additive}[form]


def sdpa(q, k, v, mask, **options):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, **options).transpose(1, 2)


@pytest.mark.parametrize("form", ["boolean", "prepared", "additive"])
def test_rows_that_see_nothing(form):
    q, k, v = ramp(8, 8)
    mask = as_mask((torch.arange(8, device=DEVICE) < 4).view(8, 1), form)
    out, d_q, d_k, d_v = gradients_of(lambda *x: sdpa(*x, mask), q + 1, k, v)
    assert rows(out) == [4.5] * 4 + [0] * 4
    assert not d_q[:, 4:].any()
    _, _, *of_four_rows = gradients_of(attention, q[:, :4] + 1, k, v)
    torch.testing.assert_close([d_k, d_v], of_four_rows)


@pytest.mark.parametrize("form", ["boolean", "prepared", "additive"])
@pytest.mark.parametrize("q_len", [1, 2])
def test_a_row_whose_first_blocks_are_hidden(form, q_len):
    visible = (torch.arange(512, device=DEVICE) == 200).repeat(q_len, 1)
    assert rows(sdpa(*ramp(q_len, 512), as_mask(visible, form))) == [201] * q_len


@pytest.mark.parametrize("family", ["wgmma", "warp"])
@pytest.mark.parametrize("keyword", ["mask", "valid_keys"])
def test_keys_hidden_from_every_query_may_hold_nan(keyword, family):
    q, k, v = random_qkv(150, 300, heads=2, kv_heads=1)
    valid = coins(300, chance=0.8)
    features = {
        keyword: valid if keyword == "valid_keys" else coins(2, 150, 300) & valid,
        "variant": family,
        "soft_cap": 9.0,
    }

    def results(k, v):
        out, lse = attention(q, k, v, return_lse=True, **features)
        return out, *attention_backward(q, k, v, out, lse, q, **features)[:3]

    dirty = results(*(x.masked_fill(~valid[:, None, None], math.nan) for x in (k, v)))
    assert all(map(torch.equal, dirty, results(k, v)))
    assert not any(gradient[:, ~valid].any() for gradient in dirty[2:])


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (2, 1, 1, 7), (1, 1, 5, 7), (5, 1)])
def test_a_broadcast_bias_has_a_gradient(shape):
    q, k, v = random_qkv(5, 7, batch=2, heads=3, dim=80)
    bias = randn(*shape)
    assert_attention_trains(q, k, v, bias=bias)
    alone = gradients_of(lambda bias: sdpa(q, k, v, bias), bias)[1]
    torch.testing.assert_close(alone, gradients_of(sdpa, q, k, v, bias)[4])


def test_the_gradient_of_a_bias_is_deterministic_on_request():
    inputs = *random_qkv(70, 43, batch=5, heads=3), randn(70, 43, dtype=torch.float32)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (gradients_of(sdpa, *inputs)[4] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, gradients_of(sdpa, *inputs)[4], atol=1e-4, rtol=1e-4)


def test_the_most_negative_bias_gives_finite_results():
    bias = torch.zeros(3, 300).to(DEVICE, torch.bfloat16)
    bias[0], bias[1, :200], bias[2, 4:] = (torch.finfo(torch.bfloat16).min,) * 3
    out, *gradients = gradients_of(lambda *x: sdpa(*x, bias), *ramp(3, 300))
    assert rows(out) == pytest.approx([150.5, 250.5, 2.5], rel=2**-8)
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("shape", [(), (9, 11), (11,), (3, 9, 11), (2, 1, 1, 9, 11), (4, 3, 1, 11), (1, 4, 1, 9, 1)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_broadcast_as_in_pytorch(shape, additive):
    q, k, v = (randn(2, 4, 3, length, 64) for length in (9, 11, 11))
    mask = randn(*shape) if additive else coins(*shape, chance=0.7)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask.double() if additive else mask
    )
    torch.testing.assert_close(
        scaled_dot_product_attention(q, k, v, mask).double(), wanted.nan_to_num(0), atol=0.02, rtol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_a_mask_whose_rows_lie_far_apart(dtype):
    inputs, compact = random_qkv(130, 130), coins(130, 130).to(dtype)
    spread = torch.empty_strided((130, 130), (2**25 // dtype.itemsize, 1), dtype=dtype, device=DEVICE).copy_(compact)
    assert torch.equal(sdpa(*inputs, spread), sdpa(*inputs, compact))


@pytest.mark.parametrize("sizes", [(0, 2, 4, 8), (2, 0, 4, 8), (2, 2, 0, 8), (2, 2, 4, 0)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_empty_shapes_succeed(sizes, dtype):
    batch, heads, q_len, kv_len = sizes
    q, k = randn(batch, heads, q_len, 64), randn(batch, heads, kv_len, 64)
    assert torch.equal(scaled_dot_product_attention(q, k, k, coins(*sizes).to(dtype)), torch.zeros_like(q))


def test_bits_are_packed_lowest_first():
    flags = torch.arange(40, device=DEVICE)
    assert pack_bits((flags == 31) | (flags == 33)).tolist() == [-(2**31), 2]
    assert pack_bits(flags == 33, torch.int64).tolist() == [2**33]


MISTAKES = {
    r"shape \(1, 1, 5, 8\), which does not broadcast to \(2, 2, 4, 8\)": {"mask": (5, 8)},
    r"shape \(3, 1, 1, 8\), which does not broadcast": {"mask": (3, 1, 1, 8)},
    r"shape \(2, 2, 6, 8\), which does not broadcast": {"mask": coins(8).expand(2, 2, 6, 8)},
    r"shape \(3, 1, 4, 8\), which does not broadcast": {"mask": coins(4, 8).expand(3, 1, 4, 8)},
    "a window is not supported beside a mask": {"mask": (4, 8), "window": (2, 0)},
    "mask 'custom' is not supported with cached": {"mask": (4, 8), "kv_lengths": torch.tensor([1, 2], device=DEVICE)},
    "it must be boolean": {"mask": torch.zeros(4, 8, device=DEVICE)},
    r"the bias is \(3, 8\).*broadcast to \(2, 2, 4, 8\)": {"bias": torch.zeros(3, 8, device=DEVICE)},
}


@pytest.mark.parametrize(("message", "features"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_named(message, features):
    features = features | ({"mask": coins(*features["mask"])} if isinstance(features.get("mask"), tuple) else {})
    with pytest.raises((ValueError, NotImplementedError), match=message):
        attention(*random_qkv(4, 8, batch=2, heads=2), **features)


def test_a_warpgroup_whose_only_block_is_not_the_tiles_first_starts_from_zero():
    q, k, v = (x[0] for x in random_qkv(404, 404, heads=7, dim=16))
    out = attention(q, k, v, q_starts=starts_of(10, 192, 10, 192), window=(0, 0), tile=(192, 64))
    torch.testing.assert_close(out, v)
