"""Low precision: conversions, narrow tensors, quantising, and FP8 caches."""

import math
import re
import sys

import pytest
import torch
from quantised import E2M1, E4M3, E5M2, assert_within_bound, draw, paired, tiled, to_e2m1
from support import (
    DEVICE,
    FULL,
    ROOT,
    build_test_kernel,
    command,
    cosine,
    integers,
    needs_full,
    plain_attention,
    ramp,
    randn,
    random_qkv,
    rows,
    run,
    starts_of,
    write_spec,
)

import flashkiln
from flashkiln import attention, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


def test_every_conversion_agrees_with_pytorch_on_every_code_and_tie(tmp_path):
    flashkiln.load_bundle(build_test_kernel(tmp_path, "conversions"))
    bf16s = torch.arange(1 << 16, dtype=torch.int32).mul(1 << 16).view(torch.float32)  # all codes, ties and specials
    near = bf16s[(bf16s.abs() > 2**-19) & (bf16s.abs() < 2**17)].view(torch.int32)
    x = torch.cat((bf16s, (near + 1).view(torch.float32), (near - 1).view(torch.float32)))
    x = x[: len(x) // 1024 * 1024]
    k = x.to(DEVICE).view(torch.bfloat16).view(1, -1, 1, 2048)
    out = attention(k.repeat(1, 16, 1, 1), k, k, variant="conversions").view(torch.int32).view(-1, 16).cpu()
    codes, values, is_number = out[:, :7].T, out[:1024, 7:12].view(torch.float32).T, x == x

    for pair, dtype in ((codes[:2], E4M3), (codes[2:4], E5M2)):
        largest = torch.finfo(dtype).max
        assert (pair == x.clamp(-largest, largest).to(dtype).view(torch.uint8))[:, is_number].all()
        assert pair[:, ~is_number].to(torch.uint8).view(dtype).float().isnan().all()
    assert (codes[4].to(torch.int8) == x.round().clamp(-127, 127))[is_number].all()
    assert (codes[5:] == to_e2m1(x))[:, is_number].all()

    every = torch.arange(1024).to(torch.uint8)
    e4m3 = every.view(E4M3).float()
    wanted = e4m3, e4m3, every.view(E5M2).float(), E2M1[every.long() % 16], every.view(torch.float8_e8m0fnu).float()
    values[1, e4m3.isnan()] = math.nan  # `decode` takes finite codes
    torch.testing.assert_close(values, torch.stack(wanted), atol=0, rtol=0, equal_nan=True)


# ---- Each kernel against FP64, through `check`

KINDS = {
    "sm_61": ['dtype = "mxfp8", v_dtype = "nvfp4"'],
    "sm_70": [
        'dtype = "nvfp4", v_dtype = "mxfp8", out_dtype = "fp16", pass = "decode", cached = true, tile = { q = 16 }'
    ],
    "sm_75": ['dtype = "fp16", precision = "int8", mask = "window"'],
    "sm_80": ['dtype = "fp16", precision = "int8", mask = "causal", packed = true, tile = { q = 64, kv = 32 }'],
    "sm_89": ['dtype = "e5m2", v_dtype = "e4m3", mask = "window", packed = true'],
    "sm_90a": [
        'dtype = "bf16", precision = "int8", v_precision = "e5m2", mask = "window", packed = true, sinks = true',
        'dtype = "e4m3", v_head_dim = 160, soft_cap = true, alibi = true, out_dtype = "fp32"',
    ],
    "sm_120": ['dtype = "mxfp8", mask = "window", packed = true', 'dtype = "nvfp4", v_dtype = { "nvfp4", "e4m3" }'],
}


@pytest.mark.parametrize("target", KINDS)
def test_narrow_kernels_pass_check(target, tmp_path):
    spec = tmp_path / "spec.lua"
    spec.write_text("\n".join(f"attention {{ head_dim = 32, {kind} }}" for kind in KINDS[target]))
    output = command("check", spec, "--target", target, env={"FLASHKILN_EMULATE": target})
    assert " 0 failed, 0 skipped" in output
    assert output.count("\nok ") >= len(KINDS[target])


@needs_full
@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"])
def test_every_narrow_dtype_passes_check(target, tmp_path):
    narrow = '"e4m3", "e5m2", "mxfp8", "nvfp4"' + ', "int8"' * (target != "sm_70")
    spec = tmp_path / "spec.lua"
    spec.write_text(
        f"""attention {{ dtype = {{ {narrow} }}, v_dtype = "fp16", head_dim = 96, mask = "causal" }}
            attention {{ dtype = {{ "e4m3", "e5m2", "mxfp8", "nvfp4" }}, out_dtype = "fp16", head_dim = 128 }}
            attention {{ dtype = "fp16", precision = {{ {narrow} }}, head_dim = 128, mask = "causal", packed = true }}
            attention {{ dtype = "fp16", k_dtype = {{ "e5m2", "mxfp8" }}, head_dim = 64,
                         cached = true, holes = true }}"""
    )
    on_gpu = DEVICE == "cuda" and target != "sm_120"
    place, cases = ({"FLASHKILN_TARGET": target}, ()) if on_gpu else ({"FLASHKILN_EMULATE": target}, ("--quick",))
    assert " 0 failed, 0 skipped" in command("check", spec, "--target", target, *cases, env=place)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"])
def test_default_int8_blocks_do_not_cut_the_groups_that_share_a_scale(target, tmp_path):
    fields = 'dtype = "fp16", precision = "int8", head_dim = { 64, 96, 128, 160, 256 }, mask = "causal"'
    spec = write_spec(tmp_path, fields + ", packed = { true, false }, alibi = { true, false }")
    command("generate", spec, "-o", tmp_path / "a", "--target", target)
    blocks = [int(re.search(r"-kv(\d+)", path.name)[1]) for path in (tmp_path / "a").glob("fwd-*.cu")]
    assert len(blocks) >= 20
    assert set(blocks) <= {16, 32, 64, 128}


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [("atom_narrow.cuh", "key / 8 % 4", "key / 8 % 2"), ("atom_laid.cuh", "channel / 8 % 4", "channel / 8 % 2")],
)
def test_a_wrong_scale_lane_fails(file, right, wrong, tmp_path):
    command(
        "generate", write_spec(tmp_path, 'dtype = "nvfp4", head_dim = 32'), "-o", tmp_path / "a", "--target", "sm_120"
    )
    atom = tmp_path / "a" / "families" / "warp" / file
    assert right in atom.read_text()
    atom.write_text(atom.read_text().replace(right, wrong))
    output = command("check", tmp_path / "a", "--case", "tails", status=1, env={"FLASHKILN_EMULATE": "sm_120"})
    assert re.search("O is off|the LSE is", output)


@pytest.mark.parametrize(("dtype", "product"), [("e4m3", "QMMA.SF"), ("mxfp8", "QMMA.SF"), ("nvfp4", "OMMA.SF")])
def test_both_products_of_sm_120_are_block_scaled(dtype, product):
    report = ROOT / "benchmarks" / "kernel_report.py"
    row = run(sys.executable, report, "sm_120", "--dtype", dtype, "--head-dim", 64).splitlines()[-1]
    assert f"| {product} |" in row  # it lists every kind of product in the loop
    assert re.search(r"\| 0 in [1-9]", row)


# ---- Tensors quantised elsewhere


@pytest.mark.parametrize(
    ("dtype", "v_dtype", "weight_rounding", "score_rounding"),
    [
        ("e4m3", "e4m3", 2**-4, 0.01),
        ("int8", "bf16", 2**-8, 0),
        ("mxfp8", "nvfp4", 2**-8, 0),
        ("nvfp4", "mxfp8", 2**-8, 0),
    ],
)
def test_narrow_tensors_with_plain_and_tiled_scales(dtype, v_dtype, weight_rounding, score_rounding):
    q, k, v = draw("q", dtype, 2, 140, 4, 32), draw("k", dtype, 2, 163, 2, 32), draw("v", v_dtype, 2, 163, 2, 32)
    descales = {
        f"{role}_descale": (0.5 + torch.rand(2, 2)).to(DEVICE) for role in ("qk" if v_dtype == "bf16" else "qkv")
    }
    given = {"causal": True, "return_lse": True, **descales}
    out, lse = attention(q.codes, k.codes, v.codes, q_scales=q.scales, k_scales=k.scales, v_scales=v.scales, **given)
    values = [
        x.values
        * descales.get(f"{role}_descale", torch.ones(2, 2))
        .cpu()
        .repeat_interleave(x.values.size(2) // 2, 1)[:, None, :, None]
        for role, x in zip("qkv", (q, k, v), strict=True)
    ]
    assert out.dtype == torch.bfloat16
    assert_within_bound(out, lse, *values, True, weight_rounding, score_rounding)
    if dtype not in ("mxfp8", "nvfp4"):
        return

    # As a quantiser of matrices leaves them: heads first, V transposed, and the scales tiled.
    v_codes = v.codes.view(torch.uint8)
    if v_dtype == "nvfp4":
        v_codes = torch.stack((v_codes & 15, v_codes >> 4), dim=4).flatten(3)
        v_codes = paired(torch.nn.functional.pad(v_codes.permute(0, 2, 3, 1), (0, 1)))
    else:
        v_codes = v_codes.permute(0, 2, 3, 1).contiguous().view(E4M3)
    scales = {
        "q_scales": q.scales.transpose(1, 2),
        "k_scales": k.scales.transpose(1, 2),
        "v_scales": v.scales.permute(0, 2, 3, 1),
    }
    scales = {name: tiled(x) for name, x in scales.items()}
    again = attention(q.codes, k.codes, v_codes.permute(0, 3, 1, 2), tiled_scales=True, **scales, **given)
    assert torch.equal(again[0], out)


def test_fp8_through_flash_attn_with_an_awkward_head_size():
    q, k, v = (draw(role, "e4m3", 1, 70, 2, 24) for role in "qkv")
    out, lse, _ = flash_attn_func(
        q.codes, k.codes, v.codes, causal=True, return_attn_probs=True, k_descale=0.5, v_descale=3.0
    )
    assert_within_bound(out, lse, q.values, k.values / 2, 3 * v.values, True, 2**-4, 0.01)


def test_27_fp8_sums_stay_accurate_at_128k_keys():
    q_len, dim = (128, 128) if DEVICE == "cuda" else (1, 16)
    q, k, v = (torch.full((1, n, 1, dim), x, device=DEVICE).to(E4M3) for n, x in ((q_len, 0), (131072, 0), (131072, 1)))
    out = attention(q, k, v, variant="default" if DEVICE == "cuda" else "q64-kv128")
    assert (out.float() - 1).abs().max() <= 0.01


@pytest.mark.parametrize("strong", [0, 4096], ids=["first", "last"])
@pytest.mark.parametrize("precision", [None, "e4m3"], ids=["given", "quantised"])
def test_28_small_weights_count_beside_a_strong_key(strong, precision):
    q, k, v = (x.zero_() for x in random_qkv(1, 4097, dim=32))
    q[..., 0], k[..., 0], v[:] = 1, -8, 1
    k[:, strong], v[:, strong] = 0, 0
    inputs = (q, k, v) if precision else (x.to(E4M3) for x in (q, k, v))
    out = attention(*inputs, scale=1.0, causal=True, precision=precision, variant="default")
    assert rows(out) == [pytest.approx(0.579, abs=0.006)]


# ---- Quantising

MODES = {"e4m3": 0.998, ("int8", "e4m3"): 0.999, "mxfp8": 0.998, "nvfp4": 0.98}  # the least cosine on random data


@pytest.mark.parametrize("precision", MODES, ids=str)
def test_29_a_large_constant_key_channel_changes_only_the_lse(precision):
    dim = 128 if FULL else 32
    q, k, v = random_qkv(256, 256, heads=2, kv_heads=1, dim=dim)
    given = {"causal": True, "precision": precision, "return_lse": True}
    k[..., 0] = 0
    out, lse = attention(q, k, v, **given)
    assert cosine(out, plain_attention(q.double(), k.double(), v.double(), 0)[0]) >= MODES[precision]
    k[..., 0] = 512
    before = [x.clone() for x in (q, k, v)]
    moved_out, moved_lse = attention(q, k, v, **given)
    assert all(map(torch.equal, before, (q, k, v)))
    assert torch.equal(moved_out, out)
    torch.testing.assert_close(moved_lse - lse, 512 * q[..., 0].float().mT / math.sqrt(dim), atol=1e-3, rtol=1e-5)
    assert not attention(q, k, v.zero_(), **given)[0].any()


@pytest.mark.parametrize("precision", MODES, ids=str)
def test_a_nan_or_an_infinity_stays_visible_and_within_its_head(precision):
    for index, bad in ((0, math.nan), (1, math.inf), (2, -math.inf)):
        inputs = random_qkv(70, 70, heads=2, dim=32)
        inputs[index][0, 40, 1, 3] = bad
        out = attention(*inputs, causal=True, precision=precision)
        assert out[0, 40, 1, 3].isnan()
        assert out[:, :, 0].isfinite().all()


@pytest.mark.parametrize("size", [1e-20, 1e15])
@pytest.mark.parametrize("precision", MODES, ids=str)
def test_quantising_follows_the_size_of_the_inputs(precision, size):
    q, k, v = random_qkv(70, 70, dim=32)
    out = attention(q * size, k / size, v * size, causal=True, precision=precision)
    assert (
        cosine(out.double() / size, plain_attention(q.double(), k.double(), v.double(), 0)[0])
        >= MODES[precision] - 0.001
    )


def test_a_packed_sequence_is_quantised_as_if_alone():
    q, k, v = (x[0] for x in random_qkv(300, 300, heads=2, dim=32))
    k[:133] += 50
    starts = starts_of(133, 0, 167)
    out = flash_attn_varlen_func(q, k, v, starts, starts, 167, 167, causal=True, precision="e4m3")
    # The packed call's tile, since weights are rounded block by block.
    alone = attention(q[None, 133:], k[None, 133:], v[None, 133:], causal=True, precision="e4m3", tile=(128, 128))
    assert torch.equal(out[133:], alone[0])


def test_scratch_is_linear_in_length():
    def workspace(length):
        sizes = {"head_dim": 32, "heads": 4, "batch": 1, "q_len": length, "kv_len": length}
        problem = flashkiln._library.Problem(dtype=2, precision=flashkiln._library.NVFP4, mask=1, **sizes)
        return flashkiln._library.Plan(problem).workspace_bytes

    assert 60 < workspace(1 << 20) / workspace(1 << 14) <= 64


@pytest.mark.gpu
@pytest.mark.parametrize("precision", MODES, ids=str)
def test_21_quantising_is_captured(precision):
    q, k, v = random_qkv(128, 128)
    attention(q, k, v.fill_(1), precision=precision)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, k, v, precision=precision)
    v.fill_(2)
    graph.replay()
    assert (out.float() - 2).abs().max() <= 0.07


# ---- Caches


@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("sm_90a", 'k_dtype = "e4m3", head_dim = { 48, 64, 256 }'),
        ("sm_89", 'k_dtype = "e4m3", head_dim = 80, v_head_dim = 64'),
        ("sm_75", 'k_dtype = "nvfp4", head_dim = 64, v_head_dim = 128'),
    ],
)
def test_decode_unpacks_heads_of_up_to_64_channels_and_wider_ones(target, fields, tmp_path):
    spec = write_spec(tmp_path, f'dtype = "fp16", cached = true, pass = "decode", tile = {{ q = 16 }}, {fields}')
    output = command("check", spec, "--target", target, "--quick", env={"FLASHKILN_EMULATE": target})
    assert "\nok     dec-" in output
    assert " 0 failed, 0 skipped" in output


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_two_ctas_of_a_default_fp8_decode_share_an_sm(target, tmp_path):
    kind = 'dtype = "bf16", k_dtype = "e4m3", cached = true, pass = "decode", tile = { q = 16 }'
    spec = write_spec(tmp_path, kind + ", head_dim = { 32, 64, 80, 96, 128 }")
    command("generate", spec, "-o", tmp_path / "a", "--target", target)
    sources = [path.read_text() for path in (tmp_path / "a").glob("dec-*.cu")]
    assert [re.search(r"RESIDENT_CTAS = (\d+)", source)[1] for source in sources] == ["2"] * 5


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
@pytest.mark.parametrize("scaled", [False, True], ids=["e4m3", "mxfp8"])
def test_5_garbage_in_a_narrow_cache_is_not_read(scaled, paged):
    def attend(garbage):
        q, k, v = ramp(1, 64, dim=32)
        k[:, 19:], v[:, 19:] = garbage, garbage
        k, v = (x.view(-1, 16 if paged else 64, 1, 32).to(E4M3) for x in (k, v.clamp(max=16)))
        k_scales = torch.where(torch.arange(64) < 19, 1, garbage).view(*k.shape[:3], 1)
        v_scales = k_scales[:, ::32].expand(-1, -1, -1, 32)
        scales = {"k_scales": k_scales, "v_scales": v_scales} if scaled else {}
        scales = {name: x.to(torch.float8_e8m0fnu).contiguous().to(DEVICE) for name, x in scales.items()}
        table = integers([[0, 1, -1, -1]]) if paged else None
        return attention(q, k, v, kv_lengths=integers([19]), page_table=table, variant="decode-q16", **scales)

    assert rows(attend(math.nan)) == [pytest.approx((136 + 3 * 16) / 19, rel=2**-8)]  # E4M3 holds integers up to 16
    assert torch.equal(attend(math.nan), attend(0.0))


def test_16_bit_queries_on_an_fp8_cache_with_append():
    q, k, v = random_qkv(3, 3, batch=2, heads=4, kv_heads=2, dim=32)
    caches = [randn(6, 16, 2, 32).to(E4M3) for _ in "kv"]
    table, lengths = integers([[4, 1, 5], [0, 3, 2]]), [30, 7]
    descales = {f"{role}_descale": (0.1 + torch.rand(2, 2)).to(DEVICE) for role in "kv"}
    v[0, 0, 0, 0] = 1e4  # past the range
    out, lse = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        cache_seqlens=integers(lengths),
        block_table=table,
        causal=True,
        return_softmax_lse=True,
        **descales,
    )
    for b, length in enumerate(lengths):
        held = [cache.float()[table[b].long()].flatten(0, 1)[: length + 3] for cache in caches]
        for codes, new, descale in zip(held, (k, v), descales.values(), strict=True):
            assert torch.equal(codes[length:], (new[b] / descale[b, :, None]).clamp(-448, 448).to(E4M3).float())
        values = [
            (x * descale[b, :, None])[None].double().cpu() for x, descale in zip(held, descales.values(), strict=True)
        ]
        assert_within_bound(out[b, None], lse[b, None], q[b, None].double().cpu(), *values, True, 2**-8)


# ---- Refusals

REFUSALS = {
    "has no gradient": lambda q, k, v: attention(q.requires_grad_(), k, v, precision="e4m3"),
    "low precision has no gradient": lambda q, k, v: flashkiln.attention_backward(
        q, k.to(E4M3), v.to(E4M3), q, q[..., 0].mT.float(), q
    ),
    "precision is 'fp4'; it must be 'int8'": lambda q, k, v: attention(q, k, v, precision="fp4"),
    "v_precision is int8": lambda q, k, v: attention(q, k, v, precision=("int8", "int8")),
    "precision is not supported with dropout": lambda q, k, v: attention(q, k, v, precision="e4m3", dropout=0.1),
    "precision is not supported with a cache": lambda q, k, v: attention(
        q, k, v, precision="e4m3", kv_lengths=integers([8])
    ),
    "precision needs Q, K and V in one 16-bit dtype": lambda q, k, v: attention(q, k, v.to(E4M3), precision="e4m3"),
    "q is torch.int8, which needs q_scales": lambda q, k, v: attention(q.char(), k.char(), v, k_descale=1.0),
    "args.q_scales.data is NULL": lambda q, k, v: attention(q.char(), k.char(), v, causal=True),
    "k is torch.bfloat16, which takes no k_scales": lambda q, k, v: attention(q, k, v, k_scales=k),
    r"k_scales is \(1, 8, 1, 32\).*it must be \(1, 8, 1, 1\)": lambda q, k, v: attention(
        q, k.to(E4M3), v, k_scales=k.byte()
    ),
    "v_descale.data is set, but v is bf16": lambda q, k, v: attention(q, k, v, v_descale=2.0),
    r"k_descale is \(3,\).*broadcast to \(1, 1\)": lambda q, k, v: attention(q, k.to(E4M3), v, k_descale=randn(3)),
    "k_dtype is bf16, but dtype is e4m3": lambda q, k, v: attention(q.to(E4M3), k, v),
    "unknown keyword 'q_scale'": lambda q, k, v: flash_attn_func(q, k, v, q_scale=1),
}


@pytest.mark.parametrize(("message", "call"), REFUSALS.items(), ids=REFUSALS)
def test_refusals(message, call):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call(*random_qkv(8, 8, dim=32))
