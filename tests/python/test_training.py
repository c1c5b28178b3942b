"""The backward, and the features that training uses."""

import math
import random
import sys
from functools import partial

import pytest
import support
import torch
from reference import assert_attention_trains, assert_trains_accurately, dropout_mask, gradients_of, plain_attention
from support import DEVICE, ROOT, SEEDS, positional, ramp, randn, random_qkv, rows, run, starts_of
from torch.utils.checkpoint import checkpoint

import flashkiln
from flashkiln import _library as c
from flashkiln import attention, attention_backward, flash_attn_func, flash_attn_varlen_func


def prefer_backward(tag, monkeypatch):
    """Autograd leaves the backward's variant to the runtime, which would not fuse such small problems."""
    call_for = flashkiln._backward.call_for

    def forced(q, k, v, options):
        try:
            return call_for(q, k, v, options._replace(variant=tag))
        except NotImplementedError:
            return call_for(q, k, v, options)

    monkeypatch.setattr(flashkiln._backward, "call_for", forced)


@pytest.fixture(params=["swept", "fused"])
def each_backward(request, monkeypatch):
    prefer_backward(request.param, monkeypatch)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_shapes_and_features(seed, monkeypatch):
    prefer_backward("fused" if seed % 2 else "swept", monkeypatch)
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, dim = draw.randint(1, 3), draw.randint(1, 2), draw.choice([16, 40, 64, 96, 128, 192, 256])
    heads, v_dim = kv_heads * draw.randint(1, 3), draw.choice([dim, dim, 128, 24])
    q_lens, kv_lens = ([draw.choice([17, 64, 129, draw.randint(8, 300)]) for _ in range(batch)] for _ in range(2))
    offers = {
        "causal": True,
        "window": (draw.randint(4, 150), draw.choice([None, 0, 20, -3])),
        "soft_cap": draw.choice([2.0, 30.0]),
        "alibi_slopes": 0.3 * torch.rand(draw.choice([(heads,), (batch, heads)])).to(DEVICE),
        "sinks": randn(heads, dtype=torch.float32).bfloat16().float(),
        "dropout": 0.25,
        "scale": draw.choice([0.2, -0.05]),
        "diagonal": "top_left",
    }
    features = {name: value for name, value in offers.items() if draw.random() < 0.4}
    features["dropout_seed"] = torch.tensor([seed], device=DEVICE)
    sizes = heads, kv_heads, dim, v_dim, draw.choice([torch.bfloat16, torch.float16])
    if draw.random() < 0.5:
        features |= {"q_starts": starts_of(*q_lens), "kv_starts": starts_of(*kv_lens)}
        inputs = [x[0] for x in random_qkv(sum(q_lens), sum(kv_lens), 1, *sizes)]
    else:
        inputs = random_qkv(q_lens[0], kv_lens[0], batch, *sizes)
    assert_attention_trains(*inputs, through_lse=draw.random() < 0.5, **features)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_80", "sm_75", "sm_70", "sm_61"])
def test_the_sweep_passes_with_other_targets_kernels(target):
    run(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"{__file__}::test_random_shapes_and_features",
        env={"FLASHKILN_TARGET": target},
    )


def test_a_head_size_that_is_padded_and_tensors_that_are_copied():
    q, k, v = random_qkv(40, 50, heads=2, dim=61)
    assert_attention_trains(q, k.transpose(1, 3).contiguous().transpose(1, 3), v, causal=True)
    shared = random_qkv(30, 30, heads=2)[0]
    summed = torch.autograd.grad(attention(shared.requires_grad_(), shared, shared, causal=True).sum(), shared)[0]
    torch.testing.assert_close(
        summed, sum(gradients_of(lambda *x: attention(*x, causal=True), shared, shared, shared)[1:]), atol=0.1, rtol=0
    )


def test_sdpa_trains():
    def sdpa(q, k, v):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return flashkiln.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(
            1, 2
        ), None

    assert_trains_accurately(sdpa, *random_qkv(70, 90, 2, 4, 2), causal=True, diagonal="top_left")


def test_the_six_functions_have_flash_attns_arguments_and_agree():
    tail = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    qkv, starts = randn(2, 40, 3, 2, 64).requires_grad_(), starts_of(40, 40)
    flat = qkv.flatten(0, 1)
    calls = {
        "func": (f"q k v {tail}", qkv.unbind(2)),
        "qkvpacked_func": (f"qkv {tail}", [qkv]),
        "kvpacked_func": (f"q kv {tail}", [qkv[:, :, 0], qkv[:, :, 1:]]),
        "varlen_func": (f"q k v {lengths} {tail} block_table", [*flat.unbind(1), starts, starts, 40, 40]),
        "varlen_qkvpacked_func": (f"qkv cu_seqlens max_seqlen {tail}", [flat, starts, 40]),
        "varlen_kvpacked_func": (f"q kv {lengths} {tail}", [flat[:, 0], flat[:, 1:], starts, starts, 40, 40]),
    }
    exact, exact_lse = plain_attention(*qkv.double().unbind(2), causal=True)
    (exact_gradient,) = torch.autograd.grad(exact.sum(), qkv)
    for name, (signature, arguments) in calls.items():
        function = getattr(flashkiln, f"flash_attn_{name}")
        assert positional(function) == signature
        out, lse, mask = function(*arguments, causal=True, return_attn_probs=True)
        torch.testing.assert_close(out.double().view_as(exact), exact, atol=0.03, rtol=0)
        torch.testing.assert_close(
            lse.double(), exact_lse.transpose(0, 1).flatten(1) if "varlen" in name else exact_lse, atol=1e-4, rtol=0
        )
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), qkv, retain_graph=True)[0], exact_gradient, atol=0.1, rtol=0
        )
        assert (mask.numel(), lse.requires_grad) == (0, False)


def test_windows_are_not_off_by_one():
    assert [rows(flash_attn_func(*ramp(16, 16), causal=True, window_size=(left, 0)))[10] for left in (3, 0, 1000)] == [
        9.5,
        11,
        6,
    ]
    assert rows(attention(*ramp(16, 16), window=(None, -3)))[10] == 4.5
    assert rows(attention(*ramp(16, 16), window=(-2, 4)))[10] == 14


@pytest.mark.usefixtures("each_backward")
def test_one_visible_key_among_hidden_nans():
    q, k, v = ramp(1, 512)
    for x in (k, v):
        x[:, :200] = x[:, 201:] = math.nan
    out, d_q, d_k, d_v = gradients_of(
        lambda *x: attention(*x, window=(0, 0), diagonal="top_left", causal_offset=200), q, k, v
    )
    assert rows(out) == [201]
    assert not d_q.any()
    assert not d_k.any()
    assert rows(d_v) == [float(key == 200) for key in range(512)]


@pytest.mark.usefixtures("each_backward")
def test_keys_past_the_end_do_not_outweigh_negative_scores():
    q, k, v = random_qkv(128, 150, dtype=torch.float16)
    q[..., 0], k[..., 0] = 16, -16
    assert_attention_trains(q, k, v)


@pytest.mark.usefixtures("each_backward")
def test_empty_rows_get_no_gradient_and_give_none():
    q, k, v = random_qkv(200, 30)
    whole = gradients_of(lambda *x: attention(*x, causal=True), q, k, v)
    alone = gradients_of(lambda *x: attention(*x, causal=True), q[:, 170:], k, v)
    assert not whole[1][:, :170].any()
    for got, wanted in zip((whole[1][:, 170:], *whole[2:]), alone[1:], strict=True):
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.usefixtures("each_backward")
def test_sequences_of_length_zero(dim):
    q, k, v = (x[0] for x in random_qkv(5, 9, dim=dim))
    q_starts, kv_starts = starts_of(0, 3, 0, 2), starts_of(4, 0, 0, 5)
    out, d_q, d_k, d_v = gradients_of(lambda *x: flash_attn_varlen_func(*x, q_starts, kv_starts, 3, 5), q, k, v)
    assert not any(x.any() for x in (out[:3], d_q[:3], d_k[:4], d_v[:4]))
    solo = gradients_of(lambda *x: attention(*x, q_starts=starts_of(2), kv_starts=starts_of(5)), q[3:], k[4:], v[4:])
    assert all(map(torch.equal, (out[3:], d_q[3:], d_k[4:], d_v[4:]), solo))


@pytest.mark.parametrize("shape", [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
@pytest.mark.usefixtures("each_backward")
def test_empty_shapes_have_zero_gradients(shape):
    batch, q_len, kv_len = shape
    assert not any(
        x.any() for x in gradients_of(lambda *x: attention(*x, causal=True), *random_qkv(q_len, kv_len, batch))
    )


@pytest.mark.usefixtures("each_backward")
def test_rows_past_the_last_sequence_are_zero_and_a_neighbours_nan_stays_its_own():
    q, k, v = (x[0] for x in random_qkv(10, 10, dim=128))
    for x in (q, k, v):
        x[3:] = math.nan
    results = gradients_of(lambda *x: attention(*x, q_starts=starts_of(3, 5)), q, k, v)
    assert all(x[:3].isfinite().all() and x[3:8].isnan().all() and not x[8:].any() for x in results)


def test_starts_that_make_no_sense_touch_nothing_outside():
    q, k, v = (x[0] for x in random_qkv(300, 300, dim=128))
    around = torch.full((302, 1, 128), 7.0).to(q)
    attention(q, k, v, q_starts=torch.tensor([-5, 250, 100, 2**31 - 1, 0]).to(DEVICE), out=around[1:-1])
    assert (around[[0, -1]] == 7).all()


@pytest.mark.usefixtures("each_backward")
def test_an_infinite_gradient_stays_visible():
    q, k, v = random_qkv(16, 16, dtype=torch.float16)
    d_out = torch.ones_like(q)
    d_out[0, 3, 0, 5] = math.inf
    assert not any(x.isfinite().all() for x in gradients_of(attention, q, k, v, d_out=d_out)[1:])


@pytest.mark.parametrize("size", [229376, 196608])
@pytest.mark.usefixtures("each_backward")
def test_huge_scores_have_finite_gradients(size):
    q, k, v = random_qkv(1, 1, dim=128)
    _, d_q, d_k, d_v = gradients_of(attention, q.fill_(size), k.fill_(size), v.fill_(3))
    assert not d_q.any()
    assert not d_k.any()
    assert (d_v == 1).all()


@pytest.mark.parametrize("name", ["q", "k", "v", "out", "d_out"])
@pytest.mark.usefixtures("each_backward")
def test_packed_offsets_beyond_32_bits(name):
    tensors = {key: randn(130, 1, 128) for key in ("q", "k", "v", "d_out")}
    starts = starts_of(128, 2)
    tensors["out"], lse = attention(tensors["q"], tensors["k"], tensors["v"], q_starts=starts, return_lse=True)
    expected = attention_backward(**tensors, lse=lse, q_starts=starts)
    wide = torch.empty_strided((130, 1, 128), (2**24, 128, 1), dtype=torch.bfloat16, device=DEVICE)
    tensors[name] = wide.copy_(tensors[name])
    assert all(map(torch.equal, attention_backward(**tensors, lse=lse, q_starts=starts)[:3], expected))
    assert torch.equal(attention(tensors["q"], tensors["k"], tensors["v"], q_starts=starts), tensors["out"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "heads", "packed"), [(8200, 16, False), (65537, 1, False), (1, 65537, False), (70000, 1, True)]
)
def test_very_many_sequences_or_heads_need_little_scratch(batch, heads, packed):
    q, k, v, d_out = (randn(batch, *[1] * (not packed), heads, 128) for _ in range(4))
    starts = starts_of(*[1] * batch) if packed else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, d_q, d_k, d_v = gradients_of(lambda *x: attention(*x, q_starts=starts), q, k, v, d_out=d_out)
    slots = packed * 2**18 * (torch.cuda.get_device_properties(0).multi_processor_count + 1)  # for one long sequence
    assert torch.cuda.max_memory_allocated() - before < 4.3 * q.nbytes + slots
    assert torch.equal(out, v)
    assert torch.equal(d_v, d_out)
    assert max(d_q.abs().max(), d_k.abs().max()) < 1e-4


@pytest.mark.parametrize("features", [{"causal": True}, {"window": (100, 0)}], ids=["causal", "window"])
@pytest.mark.parametrize("dim", [128, 256])
def test_the_backward_gives_the_same_bits_every_time(dim, features):
    on_gpu = DEVICE == "cuda"
    inputs = random_qkv(*(2048, 2048, 1, 8, 2) if on_gpu else (200, 200, 1, 2, 1), dim)
    first, other_stream = (
        gradients_of(lambda *x: attention(*x, deterministic=True, **features), *inputs),
        torch.cuda.Stream() if on_gpu else None,
    )
    for _ in range(50 if on_gpu else 2):
        with torch.cuda.stream(other_stream):
            inputs[0].sin()
        assert all(
            map(torch.equal, gradients_of(lambda *x: attention(*x, deterministic=True, **features), *inputs), first)
        )


def test_long_rows_are_fused_unless_that_is_ruled_out():
    sizes = {"batch": 1, "heads": 16, "kv_heads": 16, "q_len": 16384, "kv_len": 16384, "head_dim": 128}

    def variant(**fields):
        return c.Plan(c.Problem(pass_=c.BACKWARD, dtype=c.BF16, mask=c.MASK_CAUSAL, **sizes | fields)).variant

    assert variant().endswith("-fused")
    for fields in ({"deterministic": 1}, {"batch_invariant": 1}, {"workspace_limit": 1 << 22}, {"kv_len": 100}):
        assert "fused" not in variant(**fields)


@pytest.mark.parametrize("way", ["attention", "flash_attn_func", "torch"])
def test_a_request_for_determinism_reaches_the_plan(way, monkeypatch):
    inputs = random_qkv(8, 8)
    call_for = flashkiln._backward.call_for
    monkeypatch.setattr(flashkiln._backward, "call_for", lambda *x: call_for(*x[:3], x[3]._replace(variant="fused")))
    gradients_of(attention, *inputs)
    function = attention if way == "torch" else partial(getattr(flashkiln, way), deterministic=True)
    torch.use_deterministic_algorithms(way == "torch")
    try:
        with pytest.raises(NotImplementedError, match="a fused backward adds to dQ in any order"):
            gradients_of(function, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("each_backward")
def test_parts_of_the_keys_add_their_gradients_into_fp32():
    q, k, v = random_qkv(100, 300, heads=2, kv_heads=1)
    d_out = randn(*q.shape)
    out, lse = attention(q, k, v, causal=True, return_lse=True, out_dtype=torch.float32)
    whole = attention_backward(q, k, v, out, lse, d_out, causal=True, out_dtype=torch.float32)
    sums = [torch.ones_like(x) for x in whole[:3]]
    for start, end in ((0, 130), (130, 300)):
        parts = (sums[0], sums[1][:, start:end], sums[2][:, start:end])
        place = {"causal": True, "diagonal": "top_left", "causal_offset": 200 - start}
        attention_backward(q, k[:, start:end], v[:, start:end], out, lse, d_out, add_to=parts, **place)
    assert (out.dtype, whole.q.dtype) == (torch.float32, torch.float32)
    assert not torch.equal(out, out.bfloat16().float())
    for total, gradient in zip(sums, whole, strict=False):
        torch.testing.assert_close(total - 1, gradient, atol=1e-5, rtol=1e-5)


def test_dropout_keeps_its_share_and_neighbours_are_independent():
    masks = torch.stack([dropout_mask(2, 2, 128, 128, 0.3, torch.tensor([seed], device=DEVICE)) for seed in (0, 1)])
    centred = masks.float() - 0.7
    limit = 4 / masks.numel() ** 0.5
    assert abs(centred.mean()) < limit * 0.21**0.5
    for axis, step in [(0, 1), (1, 1), (2, 1), *((axis, step) for axis in (3, 4) for step in (1, 2, 8, 32))]:
        assert abs((centred * centred.roll(step, axis)).mean()) < limit * 0.21 * 2**0.5
    assert abs((centred * centred.transpose(3, 4)).mean() - 0.21 / 128) < limit * 0.21 * 2**0.5


def test_dropout_follows_the_generator_and_so_survives_checkpointing():
    def dropped(*x):
        return flash_attn_func(*x, dropout_p=0.5)

    inputs, results = random_qkv(50, 50), []
    for function in (dropped, lambda *x: checkpoint(dropped, *x, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(gradients_of(function, *inputs))
    assert all(map(torch.equal, *results))
    assert not torch.equal(dropped(*inputs), results[0][0])


@pytest.mark.gpu
def test_a_graph_draws_a_new_mask_at_each_replay_and_its_backward_follows():
    q, k, v = ramp(64, 64)
    v.copy_(torch.eye(64).view(1, 64, 1, 64))
    gradients_of(lambda *x: flash_attn_func(*x, dropout_p=0.5), q, k, v)
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out, _, _, d_v = gradients_of(lambda *x: flash_attn_func(*x, dropout_p=0.5), q, k, v, d_out=v)
    for _ in range(2):
        graph.replay()
        assert torch.equal(out[0, :, 0], d_v[0, :, 0].T)
        masks.append(out.clone())
    assert not torch.equal(*masks)


@pytest.mark.parametrize("packed", [False, True])
def test_the_returned_mask_reproduces_the_output(packed):
    q, k, v = random_qkv(20, 150, batch=2, heads=2)
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if packed:
        flat = (x.flatten(0, 1) for x in (q, k, v))
        out, _, mask = flash_attn_varlen_func(*flat, starts_of(20, 20), starts_of(150, 150), 20, 150, **options)
    else:
        out, _, mask = flash_attn_func(q, k, v, **options)
    assert mask.shape == (2, 2, 128, 256)
    signed = mask[:, :, :20, :150].float()
    assert (signed.abs().amax(3) == 1).all()
    weights = signed.clamp(min=0) / signed.abs().sum(3, keepdim=True) / 0.75
    torch.testing.assert_close(
        torch.einsum("bhqk,bkhc->bqhc", weights, v.float()), out.float().view(q.shape), atol=0.02, rtol=0
    )


def test_the_examples_loss_follows_that_of_eager_attention():
    size = () if DEVICE == "cuda" else ("--steps", 12, "--length", 32, "--batch", 2)
    assert "the losses agree" in run(sys.executable, ROOT / "examples" / "train.py", *size)


def key_gradients_beside_a_sink(gap, **features):
    """dK's error over what the accuracy rule allows, when key 0 is `gap` above the rest for every query."""
    q, k, v = random_qkv(128, 128)
    q[..., 0], k[..., 0], k[:, 0, :, 0], d_out = 8, 0, gap, randn(*q.shape)

    def d_k(function, dtype):
        inputs = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        out = function(*inputs)
        return torch.autograd.grad(out, inputs[1], d_out.to(out.dtype))[0]

    exact, plain = (d_k(lambda *x: support.plain_attention(*x)[0], dtype) for dtype in (torch.float64, q.dtype))
    ours = d_k(lambda *x: attention(*x, **features), q.dtype)
    return (ours - exact).abs().max() / (3 * (plain - exact).abs().max() + exact.abs().max() / 256)


@pytest.mark.parametrize("gap", [8, 10, 12])
def test_a_strong_attention_sink_costs_accuracy_only_through_the_rounded_result(gap):
    for seed in range(12):
        for features, most in (({}, 2), ({"out_dtype": torch.float32}, 1)):
            torch.manual_seed(seed)
            assert key_gradients_beside_a_sink(gap, **features) <= most


@pytest.mark.parametrize(("hidden", "total"), [(-1e9, 8), (-1e3, 1), (-math.inf, 0)])
def test_the_gradient_of_a_row_that_a_bias_hides_whole(hidden, total):
    """The weights come from the LSE. At -1e9, FP32 has no room for the log of the count of keys, so each is 1."""
    q, k, v = random_qkv(1, 8, dim=32)
    out = attention(q, k, v.requires_grad_(), bias=torch.full((1, 8), hidden, device=q.device))
    assert torch.autograd.grad(out.sum(), v)[0][..., 0].sum().item() == pytest.approx(total, rel=0.01)


@pytest.mark.parametrize("cap", [30, 1e3, 1e4, 1e6, 1e9, 1e30])
def test_a_large_soft_cap_keeps_its_accuracy(cap):
    q, k, v = random_qkv(40, 40, dim=32, dtype=torch.float16)
    reference = {"soft_cap": cap} if cap < 1e6 else {}  # such a cap does nothing, and the plain one overflows FP16
    capped = partial(attention, causal=True, soft_cap=cap, return_lse=True)
    assert_trains_accurately(capped, 4 * q, k, v, causal=True, **reference)
