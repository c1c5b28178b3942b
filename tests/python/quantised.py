"""Narrow tensors as another library would make them, and the bound on a kernel's error."""

import math
from typing import NamedTuple

import torch
from support import DEVICE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCKS = {"mxfp8": 32, "nvfp4": 16}


class Narrow(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None
    values: torch.Tensor  # FP64, before the descale


def to_e2m1(x):
    """The nearest code, or the even one of two."""
    distances = (x.abs().clamp(max=6).unsqueeze(-1) - E2M1[:8]).abs().double() + 1e-12 * (torch.arange(8) % 2)
    return (distances.argmin(-1) + 8 * x.signbit()).to(torch.uint8)


def paired(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def tiled(matrix):
    """[..., row, column] bytes in tiles of 128 x 4, as one axis. The padding is NaN."""
    rows, columns = matrix.shape[-2:]
    padded = torch.nn.functional.pad(matrix.view(torch.uint8), (0, -columns % 4, 0, -rows % 128), value=255)
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))  # tile row, r // 32, r % 32, tile column, c
    return tiles.transpose(-4, -2).flatten(-5)


def draw(role, dtype, batch, tokens, heads, channels):
    """Roughly standard normal values, whose scales differ from block to block."""
    x = torch.randn(batch, tokens, heads, channels)
    if dtype in ("bf16", "e4m3", "e5m2"):
        codes = x.to({"bf16": torch.bfloat16, "e4m3": E4M3, "e5m2": E5M2}[dtype])
        return Narrow(codes.to(DEVICE), None, codes.double())
    if dtype == "int8":
        token = torch.arange(tokens)
        scales = 0.02 + 0.08 * torch.rand(batch, tokens if role == "q" else -(-tokens // 64) * 4, heads)
        factors = scales[:, token if role == "q" else token // 64 * 4 + token % 8 // 2, :, None]
        codes = (x / factors).round().clamp(-127, 127).to(torch.int8)
        return Narrow(codes.to(DEVICE), scales.to(DEVICE), codes * factors.double())
    axis, shape = 1 if role == "v" else 3, list(x.shape)
    shape[axis] = -(-shape[axis] // BLOCKS[dtype])
    if dtype == "mxfp8":
        scales = (2.0 ** torch.randint(-7, 1, shape)).to(torch.float8_e8m0fnu)
    else:
        scales = (0.3 + 1.2 * torch.rand(shape)).to(E4M3)
    factors = scales.float().repeat_interleave(BLOCKS[dtype], axis).narrow(axis, 0, x.size(axis))
    if dtype == "mxfp8":
        codes = (x / factors).clamp(-448, 448).to(E4M3)
        return Narrow(codes.to(DEVICE), scales.to(DEVICE), codes.double() * factors)
    codes = to_e2m1(x / factors)
    return Narrow(
        paired(codes).to(DEVICE).view(torch.float4_e2m1fn_x2), scales.to(DEVICE), E2M1[codes.long()].double() * factors
    )


def assert_within_bound(out, lse, q, k, v, causal, weight_rounding, score_rounding=0.0):
    """On FP64 values. Each weight may be off by `weight_rounding` of itself, and each score by `score_rounding`; such
    errors meet values of random sign, and so add up as squares."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.size(2) // x.size(2), dim=1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.size(3))
    if causal:
        scores = scores.masked_fill(
            ~torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.size(2) - q.size(2)), -math.inf
        )
    weights = scores.softmax(3)
    exact, spread = weights @ v, (weights.square() @ v.square()).sqrt()
    bound = 3 * (weight_rounding + score_rounding) * (spread + exact.abs() / 4) + 2**-7 * exact.abs()
    assert ((out.cpu().transpose(1, 2) - exact).abs() <= bound).all()
    assert (lse.cpu() - scores.logsumexp(3)).abs().max() <= 1e-4 + score_rounding
