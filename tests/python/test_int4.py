"""INT4 for Q K', against FP64 on the same quantised values."""

import math

import pytest
import torch
from quantised import assert_within_bound
from support import (
    DEVICE,
    FULL,
    NO_EMULATOR,
    SWEEP_CASES,
    command,
    cosine,
    needs_full,
    plain_attention,
    random_qkv,
    write_spec,
)
from torch.nn.functional import pad

from flashkiln import attention


def rotated(x):
    size = x.size(3) & -x.size(3)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    return (x.unflatten(3, (-1, size)) @ hadamard.double() / math.sqrt(size)).flatten(3)


def rounded(x, shared_axes):
    """Return x in INT4, or None if a value is so near a tie that FP32 might round it the other way."""
    scale = x.abs().amax(shared_axes, keepdim=True).clamp(min=1e-30) / 7.5
    steps = (x / scale).clamp(-7, 7)
    return None if ((steps - steps.round()).abs() > 0.5 - 1e-5).any() else steps.round() * scale


def quantised(q, k):
    """Return a wider Q and K whose scores are those that the manual describes, or None as `rounded` does."""
    q, k = q.cpu().double(), k.cpu().double()
    q_means = torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in q.split(128, 1)], 1)
    k_mean = k.mean(1, keepdim=True)
    others = pad((k - k_mean)[:, 1:], (0, 0, 0, 0, 1, 0))  # key 0's scores are exact
    groups = pad(rotated(others), (0, 0, 0, 0, 0, -k.size(1) % 64)).unflatten(1, (-1, 8, 4, 2))
    q_codes, k_codes = rounded(rotated(q - q_means), 3), rounded(groups, (2, 4, 6))
    if q_codes is None or k_codes is None:
        return None
    k_codes = k_codes.flatten(1, 4)[:, : k.size(1)]
    return math.sqrt(3) * torch.cat((q_codes, q_means, q), 3), torch.cat((k_codes, others, k - others), 3)


CASES = [(64, "int4"), (96, ("int4", "e4m3")), (128, "int4")]


@pytest.mark.parametrize(("dim", "precision"), CASES if DEVICE == "cuda" else CASES[: 1 + FULL], ids=str)
def test_it_agrees_with_fp64_on_the_same_quantised_values(dim, precision):
    wider = None
    while wider is None:
        q, k, v = random_qkv(140, 150, heads=2, kv_heads=1, dim=dim)
        q[:, 128:] += 1
        wider = quantised(q, k.add_(2))
    out, lse = attention(q, k, v, causal=True, precision=precision, return_lse=True)
    assert_within_bound(out, lse, *wider, v.cpu().double(), True, 2**-8 if precision == "int4" else 2**-4)


def test_offsets_and_a_loud_channel_cost_little():
    q, k, v = random_qkv(128, 200, dim=64)
    q[..., 1], k[..., 2] = q[..., 1] + 3, k[..., 2] + 50
    q[..., 3], k[..., 3] = q[..., 3] / 6, k[..., 3] * 6
    exact = plain_attention(q.double(), k.double(), v.double(), 72)[0]
    out = attention(q, k, v, causal=True, precision="int4")
    assert cosine(out, exact) > 0.97  # as on random data
    k[0, 100, 0, 5] = math.nan
    assert attention(q, k, v, causal=True, precision="int4")[0, 100].isnan().all()


@pytest.mark.parametrize("target", ["sm_75", *FULL * ["sm_89"]])
def test_given_codes_and_scales_pass_check(target, tmp_path):
    spec = write_spec(tmp_path, 'dtype = "int4", v_dtype = "fp16", head_dim = 96, mask = "window", packed = true')
    place = {"FLASHKILN_TARGET" if DEVICE == "cuda" else "FLASHKILN_EMULATE": target}
    assert " 1 passed, 0 failed, 0 skipped" in command("check", spec, "--target", target, *SWEEP_CASES, env=place)


@needs_full
@pytest.mark.parametrize("target", ["sm_75", "sm_89"])
def test_it_compiles_without_spilling_much(target, tmp_path):
    spec = write_spec(tmp_path, 'dtype = "fp16", precision = "int4", head_dim = 128')
    report = command("build", spec, "--target", target, "-o", tmp_path / "a.fkb", "--strict", env=NO_EMULATOR)
    assert "qk_int4" in report


def test_refusals(tmp_path):
    with pytest.raises((ValueError, NotImplementedError), match="v_precision is int4"):
        attention(*random_qkv(8, 8, dim=32), precision=("int4", "int4"))
    for target, fields, cause in (("sm_70", "head_dim = 32", "int4"), ("sm_80", "head_dim = 48", "multiple of 32")):
        spec = write_spec(tmp_path, f'dtype = "fp16", precision = "int4", {fields}')
        assert cause in command("generate", spec, "--target", target, "-o", tmp_path / "a", status=2)
