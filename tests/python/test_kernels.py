"""The kernels against FP64."""

import random
import re

import pytest
import torch
from support import (
    DEVICE,
    FULL,
    NO_EMULATOR,
    ROOT,
    SWEEP_CASES,
    assert_accurate,
    command,
    needs_full,
    needs_full_without_driver,
    random_qkv,
    write_spec,
)

from flashkiln import attention

FOR_HOPPER = [ROOT / "specs" / f"{name}.lua" for name in ("demo", "hopper", "masks", "serving", "tilings", "training")]


@needs_full
@pytest.mark.parametrize("spec", FOR_HOPPER, ids=lambda path: path.stem)
def test_shipped_variants_pass_check(spec):
    assert " 0 failed, 0 skipped" in command("check", spec, *SWEEP_CASES)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", FOR_HOPPER, ids=lambda path: path.stem)
def test_shipped_variants_pass_check_when_nvcc_compiles_them(spec):
    assert " 0 failed, 0 skipped" in command("check", spec, "--nvcc")


@needs_full
def test_the_fullest_kernels_do_not_spill(tmp_path):
    kinds = [
        'dtype = "bf16", head_dim = 256, mask = "window"',
        'dtype = "bf16", head_dim = 256, mask = "causal", dropout = true',
        'dtype = "e4m3", head_dim = { 64, 128 }, mask = "causal", tile = { kv = 256 }',
    ]
    (tmp_path / "full.lua").write_text("\n".join(f'attention {{ target = "sm_90a", {kind} }}' for kind in kinds))
    output = command("build", tmp_path / "full.lua", "-o", tmp_path / "full.fkb", env=NO_EMULATOR)
    assert output.count("wgmma-q128") == 4
    assert "spills" not in output


@needs_full_without_driver
def test_the_tightest_varlen_and_narrow_defaults_draw_no_warning(tmp_path):
    kinds = [
        ("sm_90a", 'dtype = "bf16", head_dim = { 64, 96 }, mask = "window", packed = true'),
        ("sm_90a", 'dtype = "e4m3", head_dim = 128, mask = "causal", packed = true'),
        ("sm_90a", 'dtype = "bf16", precision = "int8", head_dim = 64'),
        ("sm_90a", 'dtype = "bf16", precision = "int8", head_dim = 128, mask = "window", packed = true'),
        ("sm_70", 'dtype = "fp16", k_dtype = "e4m3", head_dim = 64, cached = true, pass = "decode", tile = { q = 16 }'),
        ("sm_70", 'dtype = "fp16", k_dtype = "mxfp8", head_dim = 128, cached = true, pass = "decode"'),
        ("sm_75", 'dtype = "fp16", precision = "e4m3", head_dim = 64, packed = true'),
        ("sm_75", 'dtype = "fp16", k_dtype = "e5m2", head_dim = 128, mask = "causal", cached = true, holes = true'),
        ("sm_80", 'dtype = "bf16", k_dtype = "e4m3", head_dim = 64, mask = "window", cached = true'),
        ("sm_80", 'dtype = "fp16", k_dtype = "mxfp8", head_dim = 64, mask = "causal", cached = true'),
        ("sm_80", 'dtype = "e4m3", head_dim = 128, mask = "causal", packed = true'),
        ("sm_89", 'dtype = "bf16", precision = "e4m3", head_dim = 64, mask = "causal"'),
    ]
    (tmp_path / "a.lua").write_text("\n".join(f'attention {{ target = "{gpu}", {kind} }}' for gpu, kind in kinds))
    output = command("build", tmp_path / "a.lua", "-o", tmp_path / "a.fkb", "--strict", env=NO_EMULATOR)
    assert len(re.findall(r"^(fwd|dec)-", output, re.MULTILINE)) >= len(kinds)


@needs_full
@pytest.mark.parametrize(
    ("target", "direction", "head_dim"),
    [
        ("sm_75", "backward", 128),
        ("sm_80", "backward", 128),
        ("sm_80", "forward", 128),
        ("sm_80", "forward", 160),
        ("sm_87", "forward", 64),
        ("sm_100", "forward", 128),
        ("sm_110", "backward", 128),
        ("sm_120", "forward", 64),
    ],
)
def test_the_warp_familys_defaults_do_not_spill_at_all(target, direction, head_dim, tmp_path):
    dtype = "fp16" if target == "sm_75" else "bf16"  # Turing's tensor cores have no BF16
    kind = f'target = "{target}", family = "warp", pass = "{direction}", dtype = "{dtype}", head_dim = {head_dim}'
    kind += ', mask = "causal"'
    (tmp_path / "a.lua").write_text(f"attention {{ {kind} }}")
    output = command("build", tmp_path / "a.lua", "-o", tmp_path / "a.fkb", env=NO_EMULATOR)
    assert set(re.findall(r"(\d+) +NVRTC", output)) == {"0"}


def test_every_length_of_a_long_fp8_block(tmp_path):
    spec = write_spec(tmp_path, 'dtype = "e4m3", head_dim = 32, tile = { kv = { 160, 192, 224, 256 } }')
    assert command("check", spec, "--case", "tails").count("ok ") >= 4


def test_head_sizes_up_to_256(tmp_path):
    sizes = ", ".join(map(str, range(8, 257, 8) if FULL else range(16, 257, 24)))
    # A window has no default for small problems, and so half the variants.
    mask, cases = ("causal", ()) if DEVICE == "cuda" else ("window", ("--case", "tails"))
    spec = write_spec(tmp_path, f'dtype = "bf16", mask = "{mask}", head_dim = {{ {sizes} }}')
    assert " 0 failed, 0 skipped" in command("check", spec, *cases)


def test_random_tilings(tmp_path):
    draw, count = random.Random(1), 12 if FULL else 4
    blocks = [
        f'attention {{ target = "sm_90a", dtype = "{draw.choice(["fp16", "bf16"])}",'
        f' mask = "{draw.choice(["none", "causal", "causal"])}",'
        f' softmax = "{draw.choice(["lazy", "lazy", "classic"])}",'
        f" head_dim = {8 * draw.randint(1, 24)}, v_head_dim = {8 * draw.randint(1, 20)}, stages = {draw.randint(1, 3)},"
        f" tile = {{ q = {64 * draw.randint(1, 3)}, kv = {16 * draw.randint(1, 6)} }} }}"
        for _ in range(count)
    ]
    (tmp_path / "random.lua").write_text("\n".join(blocks))
    assert command("check", tmp_path / "random.lua").count("\nok ") >= 3 * count // 4


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed):
    draw = random.Random(seed)
    q_len, kv_len = (draw.choice([1, 63, 64, 65, 128, 193, draw.randint(1, 600)]) for _ in range(2))
    kv_heads, offset = draw.randint(1, 2), draw.choice([None, 0, kv_len - q_len, draw.randint(1 - q_len, kv_len)])
    q, k, v = random_qkv(
        q_len, kv_len, draw.randint(1, 2), kv_heads * draw.randint(1, 3), kv_heads, draw.choice([64, 128])
    )
    scale = draw.choice([None, 0.3, -0.05])
    mask = {} if offset is None else {"causal": True, "diagonal": "top_left", "causal_offset": offset}
    out, lse = attention(q, k, v, scale=scale, return_lse=True, **mask)
    assert_accurate(out, q, k, v, offset, scale, lse)


TRENDS = {
    "rising": lambda j: 0.2 * j,
    "rising slowly": lambda j: 0.01 * j,
    "falling": lambda j: -0.2 * j,
    **{f"one key {gap} ahead": lambda j, gap=gap: gap * (j == 900) for gap in (6, 10, 14, 18, 22, 40)},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("trend", TRENDS.values(), ids=TRENDS)
def test_accuracy_when_the_first_block_is_no_guide(trend, dtype):
    q, k, v = random_qkv(64, 1200, heads=2, dtype=dtype)
    q[..., 0], k[..., 0] = 8, trend(torch.arange(1200)).view(1, -1, 1)
    out, lse = attention(q, k, v, return_lse=True)
    assert_accurate(out, q, k, v, lse=lse)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("deviation", [4, 16, 64])
def test_accuracy_on_peaked_rows(deviation, dtype):
    q, k, v = random_qkv(200, 1200, dtype=dtype)
    assert_accurate(attention(deviation * q, k, v), deviation * q, k, v)


@pytest.mark.parametrize("gap", [5, 5.5, 6, 7, 9, 12, 16, 18])
def test_accuracy_when_one_late_key_outweighs_a_sink(gap):
    q, k, v = random_qkv(256, 600, heads=2)
    q[..., 0], k[..., 0], k[:, 0, :, 0], k[:, 500, :, 0] = 8, -20, 0, gap
    k[:, [0, 500], :, 1:] /= 8  # so that the gap varies a little from row to row
    assert_accurate(attention(q, k, v), q, k, v)


def test_a_rows_bits_do_not_depend_on_its_neighbours():
    q, k, v = random_qkv(200, 900, dtype=torch.float16)
    variant = "fwd-fp16-d64-none.sm90a.wgmma-q192-kv128-s3"
    q *= 6
    alone = attention(q[:, 37:38], k, v, variant=variant)
    q[:, :37] *= 30
    assert torch.equal(attention(q, k, v, variant=variant)[:, 37:38], alone)
