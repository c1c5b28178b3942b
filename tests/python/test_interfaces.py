"""The Python functions."""

import logging

import pytest
import torch
from support import DEVICE, assert_accurate, positional, python, randn, random_qkv

import flashkiln
from flashkiln import attention, flash_attn_func, scaled_dot_product_attention


def test_the_arguments_are_those_of_flash_attn_and_of_pytorch():
    assert positional(flash_attn_func) == (
        "q k v dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    )
    assert positional(scaled_dot_product_attention) == (
        "query key value attn_mask dropout_p is_causal scale enable_gqa"
    )


def test_flash_attn_func_returns_the_lse_on_request():
    q, k, v = random_qkv(30, 50, batch=2, heads=4, kv_heads=2)
    out, lse, probabilities = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert_accurate(out, q, k, v, offset=20, lse=lse)
    assert probabilities.numel() == 0


def test_a_window_that_limits_only_the_right_is_a_causal_offset():
    q, k, v = random_qkv(30, 50)
    assert_accurate(flash_attn_func(q, k, v, window_size=(-1, 4)), q, k, v, offset=24)
    assert_accurate(flash_attn_func(q, k, v, causal=True, window_size=(4096, 9)), q, k, v, offset=20)


@pytest.mark.parametrize(("dim", "v_dim"), [(46, 46), (64, 59), (192, 128)])
def test_head_sizes_are_padded_but_scaled_as_given(dim, v_dim):
    q, k, v = random_qkv(20, 70, heads=2, dim=dim, v_dim=v_dim)
    assert_accurate(flash_attn_func(q, k, v), q, k, v)


def test_a_scale_in_a_tensor_is_read_at_each_call():
    q, k, v = random_qkv(9, 9)
    scale = torch.tensor(0.5)
    for value in (0.5, 0.25):
        assert_accurate(flash_attn_func(q, k, v, softmax_scale=scale.fill_(value)), q, k, v, scale=value)


def test_any_strides():
    q, k, v = random_qkv(40, 40, batch=2, heads=3)
    packed = torch.stack([q, k, v], dim=2)
    assert torch.equal(flash_attn_func(*packed.unbind(2)), flash_attn_func(q, k, v))
    channels_apart = k.transpose(1, 3).contiguous().transpose(1, 3)
    assert torch.equal(flash_attn_func(q, channels_apart, v), flash_attn_func(q, k, v))
    for shared in (k[:1].expand_as(k), k[:, :1].expand_as(k), k[:, :, :1].expand_as(k)):
        assert_accurate(flash_attn_func(q, shared, v), q, shared, v)


def test_out_is_written_in_place_and_nothing_around_it():
    q, k, v = random_qkv(70, 70, heads=2)
    around = torch.full((1, 80, 3, 72), 7.0, dtype=q.dtype, device=DEVICE)
    out = around[:, 5:75, 1:, 8:]
    assert attention(q, k, v, out=out) is out
    assert_accurate(out, q, k, v)
    out.fill_(7)
    assert (around == 7).all()


@pytest.mark.parametrize("shape", [(0, 5, 5, 2), (1, 0, 5, 2), (1, 5, 5, 0)])
def test_empty_shapes_succeed(shape):
    batch, q_len, kv_len, heads = shape
    q, k, v = random_qkv(q_len, kv_len, batch, heads)
    assert flash_attn_func(q, k, v, causal=True).shape == q.shape


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "v_shape", "enable_gqa"),
    [
        ((2, 3), (2, 3), (2, 3), False),
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3), False),
        ((2, 3), (1, 1), (1, 3), False),
        ((1, 1), (2, 3), (3,), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((1, 6), (1, 2), (1, 3), True),
    ],
)
def test_sdpa_takes_pytorchs_shapes(q_shape, k_shape, v_shape, enable_gqa):
    q, k, v = randn(*q_shape, 9, 64), randn(*k_shape, 20, 64), randn(*v_shape, 20, 64)
    options = {"is_causal": True, "scale": 0.2, "enable_gqa": enable_gqa}
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.cpu().double() for x in (q, k, v)), **options)
    torch.testing.assert_close(
        scaled_dot_product_attention(q, k, v, **options).cpu().double(), expected, atol=0.02, rtol=0
    )


def test_sdpa_lays_its_result_out_like_the_query():
    q, k, v = (x.transpose(1, 2) for x in random_qkv(9, 9, heads=3))
    assert scaled_dot_product_attention(q, k, v).transpose(1, 2).is_contiguous()
    assert scaled_dot_product_attention(q.contiguous(), k, v).is_contiguous()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: flash_attn_func(x, x, x, dropout_p=1.0), ValueError, "dropout is 1.0"),
        (lambda x: flash_attn_func(x, x, x, softcap=-30.0), ValueError, "soft cap is -30.0"),
        (lambda x: flash_attn_func(x, x, x, alibi_slopes=x), ValueError, r"ALiBi slopes .* must be \(4,\) or \(1, 4\)"),
        (lambda x: attention(x, x, x, window=(1, -2)), ValueError, "that window holds no key"),
        (lambda x: attention(x, x, x, sinks=x), ValueError, "sinks is"),
        (lambda x: attention(x, x, x, q_starts=x[0, :, 0, 0]), ValueError, "it must have 3 axes"),
        (lambda x: attention(*x[[0, 0, 0]], q_starts=x[0, :, 0, 0]), ValueError, "it must be integers"),
        (lambda x: attention(x, x, x, softcap=1), TypeError, "unknown keyword 'softcap'"),
        (
            lambda x: scaled_dot_product_attention(x, x, x, x),
            ValueError,
            "the bias is .* must be floats that broadcast",
        ),
        (lambda x: flash_attn_func(*[x.float()] * 3), NotImplementedError, "torch.float32"),
        (lambda x: flash_attn_func(*[x.repeat(1, 1, 1, 10)] * 3), NotImplementedError, "head_dim is 640"),
        (lambda x: flash_attn_func(x, x, x, window_size=(-1, -3)), ValueError, "window_size"),
        (lambda x: flash_attn_func(x, x.half(), x), ValueError, "k is torch.float16, but q is torch.bfloat16"),
        (lambda x: flash_attn_func(x, x, x.to("meta")), ValueError, "v is on meta"),
        (lambda x: flash_attn_func(x[0], x, x), ValueError, "q has shape"),
        (lambda x: flash_attn_func(x, x[:, :5], x), ValueError, "must agree"),
        (lambda x: flash_attn_func(x, x[:, :, :3], x[:, :, :3]), ValueError, "kv_heads is 3"),
        (lambda x: flash_attn_func(x, x, x, softmax_scale=float("inf")), ValueError, "scale is inf"),
        (lambda x: scaled_dot_product_attention(x, x[:, :4], x[:, :4]), ValueError, "enable_gqa"),
        (lambda x: attention(x, x, x, out=x[:, :1]), ValueError, "out is"),
        (lambda x: attention(x, x, x, mask=lambda b, h, q, k: q >= k), NotImplementedError, "mask is a function"),
        (lambda x: attention(x, x, x, bias=lambda *_: 0), NotImplementedError, "bias is a function"),
        (lambda x: scaled_dot_product_attention(x, x, x, max), NotImplementedError, "attn_mask is a function"),
        (lambda x: attention(x, x, x, mask=[[True]]), ValueError, "mask is a list; it must be a tensor"),
        (lambda x: attention(x, x, x, kv_lengths=[8]), ValueError, "kv_lengths is a list"),
        (lambda x: attention(x, x, x, sinks=0.5), ValueError, "sinks is a float"),
        (lambda x: flashkiln.prepare_mask(x > 0, block=(1, 64)), NotImplementedError, r"block is \(1, 64\)"),
        (lambda x: flashkiln.prepare_mask(x > 0, block=0.5), ValueError, "block is 0.5"),
        (lambda x: attention(x, x, x, diagonal="left"), ValueError, "diagonal is 'left'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(1, 8, 4, 64))


def test_a_new_length_never_compiles(caplog):
    with caplog.at_level(logging.INFO, "flashkiln"):
        flash_attn_func(*random_qkv(3, 3, dim=120))
        assert "compiled" in caplog.text or "read from the cache" in caplog.text
        caplog.clear()
        for q_len, kv_len in [(1, 700), (400, 20), (193, 193)]:
            flash_attn_func(*random_qkv(q_len, kv_len, dim=120))
    assert [record.message.split()[0] for record in caplog.records] == ["planned"] * 3


@pytest.mark.parametrize("lengths", [(1, 200), (200, 1)])
def test_a_kind_gets_its_decode_kernels_whichever_length_comes_first(lengths):
    script = f"""
import logging
logging.basicConfig(level=logging.INFO, format="%(message)s")
for q_len in {lengths}:
    print("call", flush=True)
    flashkiln.flash_attn_func(x(q_len), x(700), x(700))
"""
    _, first, second = python(script, env={"FLASHKILN_TARGET": "sm_80"}).split("call\n")
    assert [f"planned {'dec' if q_len == 1 else 'fwd'}" for q_len in lengths] == [
        first.splitlines()[-1][:11],
        second[:11],
    ]


@pytest.mark.parametrize(
    ("forced", "error", "message"),
    [
        ({"tile": (100, 64)}, NotImplementedError, "tile.q is 100; it must be 64, 128 or 192"),
        ({"tile": (128, 64), "warps": 4, "variant": "wgmma"}, NotImplementedError, "warps is 4"),
        ({"tile": 128}, ValueError, "tile must be"),
        ({"tile": (128, -64)}, ValueError, "tile must be"),
        ({"warps": 4.0}, ValueError, "warps is 4.0"),
        ({"warps": 4, "variant": "fwd-bf16-d64-none.sm90a.wgmma-q64-kv64-s2"}, ValueError, "cannot be given too"),
    ],
)
def test_a_tiling_that_cannot_be_forced_says_why(forced, error, message):
    with pytest.raises(error, match=message):
        attention(*random_qkv(4, 4), **forced)


@pytest.mark.parametrize(
    ("tile", "warps", "family"), [((128, 64), 4, "warp"), ((128, 64), 8, "wgmma"), ((32, 32), 4, "fma")]
)
def test_a_forced_tiling_goes_to_the_first_family_that_can_have_it(tile, warps, family, caplog):
    q, k, v = random_qkv(20, 30, dim=16)
    with caplog.at_level(logging.INFO, "flashkiln"):
        assert_accurate(attention(q, k, v, tile=tile, warps=warps), q, k, v)
    assert f"planned fwd-bf16-d16-none.sm90a.{family}-q{tile[0]}-kv{tile[1]}" in caplog.text
