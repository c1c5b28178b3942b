"""Quantising beside padded keys and masks, the centring of V, and the softmax that takes INT8's integers."""

import math
import random

import pytest
import torch
from reference import one_sequence
from support import (
    DEVICE,
    FULL,
    SEEDS,
    CRun,
    coins,
    command,
    cosine,
    integers,
    needs_full,
    randn,
    random_qkv,
    spread,
    write_spec,
)

from flashkiln import BlockLayout, attention, prepare_mask
from flashkiln import _library as c

BEST = ("int8", "e4m3")
# On random data.
LEAST_COSINE = {BEST: 0.999, "e4m3": 0.998, "int8": 0.9995, "mxfp8": 0.998, "nvfp4": 0.98, "int4": 0.97}


def exactly(q, k, v, visible, **features):
    """O and LSE in FP64."""
    visible = visible.expand(q.size(0), -1, -1, -1)
    results = [
        one_sequence(*(x[b].double() for x in (q, k, v)), None, None, None, mask=visible[b], **features)
        for b in range(q.size(0))
    ]
    return [torch.stack(part) for part in zip(*results, strict=True)]


def draw_mask(form, draw, q, k):
    """Return the keywords of a mask that hides some keys from all queries, and its [batch, head, query, key] flags."""
    (batch, q_len, heads, _), kv_len = q.shape, k.size(1)
    if form == "padding":
        valid = coins(batch, kv_len, chance=draw.choice([0.5, 0.99]))
        valid[:, draw.randrange(kv_len // 3, kv_len) :] = False
        return {"valid_keys": valid}, valid[:, None, None]
    if form == "boolean":
        visible = coins(batch, heads, q_len, kv_len) & coins(batch, 1, 1, kv_len, chance=0.7)
        return {"mask": visible}, visible
    if form.startswith("blocks of"):
        side = int(form.split()[-1])
        kept = coins(batch, heads, -(-q_len // side), -(-kv_len // side), chance=0.7)
        kept[0, ..., 0], kept[1, ..., 1], kept[1, 0, 0] = False, False, False  # the last leaves a row with no key
        kept[0, ..., 1], kept[1, 1, :, 0] = True, True
        lengths = integers(torch.randint(1, 2 * side, (batch, kept.size(3))))
        return {"mask": BlockLayout(kept, block=side, key_lengths=lengths)}, spread(kept, (side, side), lengths, q, k)
    if form == "squares":
        layout = coins(1, heads, -(-q_len // 96), -(-kv_len // 96), chance=0.7)
        layout[..., 0], layout[..., 1] = True, False
        visible = layout.repeat_interleave(96, 2).repeat_interleave(96, 3)[..., :q_len, :kv_len]
        return {"mask": prepare_mask(layout, block=96, lengths=(q_len, kv_len))}, visible
    lengths = torch.tensor([draw.randrange(kv_len // 3, kv_len) for _ in range(batch)], device=DEVICE)
    queries, keys = torch.arange(q_len, device=DEVICE)[:, None], torch.arange(kv_len, device=DEVICE)
    visible = (keys < lengths.view(-1, 1, 1, 1)) & (keys + 40 > queries)
    return {"mask_mod": lambda b, h, i, j: (j < lengths[b]) & (j + 40 > i), "diagonal": "top_left"}, visible


FORMS = "padding", "boolean", "squares", "blocks of 64", "blocks of 128", "function"
QUICK = [("padding", BEST), ("boolean", BEST), ("blocks of 64", BEST), ("blocks of 128", BEST)]
OTHERS = [("function", BEST), ("squares", BEST), ("padding", "e4m3"), ("padding", "int8"), ("boolean", "nvfp4")]
OTHERS += [("blocks of 64", "int8"), ("blocks of 128", "int4")]
ON_A_GPU = [(form, mode) for form in FORMS for mode in LEAST_COSINE]


@pytest.mark.parametrize(("form", "precision"), ON_A_GPU if DEVICE == "cuda" else QUICK + OTHERS * FULL, ids=str)
def test_what_hidden_keys_hold_changes_no_bit(form, precision):
    for seed in range(max(SEEDS // 5, 1)):
        draw = random.Random(seed)
        q_len, kv_len = draw.randint(20, 150), draw.randint(200, 600)
        q, k, v = random_qkv(q_len, kv_len, batch=2, heads=2, kv_heads=1, dim=32)
        k += 3  # so that a hidden key which counted as 0 would move the mean
        keywords, visible = draw_mask(form, draw, q, k)
        out, lse = attention(q, k, v, precision=precision, return_lse=True, **keywords)
        exact, exact_lse = exactly(q, k, v, visible)
        assert LEAST_COSINE[precision] <= cosine(out, exact) < 0.999995  # which 16 bits would exceed
        torch.testing.assert_close(lse.double(), exact_lse, atol=0.5, rtol=0)

        is_hidden = ~visible.any(2).any(1).expand(2, -1)
        assert is_hidden.any()
        # Beside a mask function, a V in 16 bits is read where it lies, and a weight of 0 does not hide a NaN.
        reads_v = form == "function" and precision in ("int8", "int4")
        for garbage in 1e4, math.nan:
            k[is_hidden], v[is_hidden] = garbage, 1e4 if reads_v else garbage
            again = attention(q, k, v, precision=precision, return_lse=True, **keywords)
            assert all(map(torch.equal, again, (out, lse)))


def test_a_sequence_with_no_valid_key_gives_zeros():
    q, k, v = random_qkv(20, 300, batch=2, dim=32)
    valid = torch.tensor([[False], [True]], device=DEVICE).expand(2, 300)
    out, lse = attention(q, k, v + 30, valid_keys=valid, precision=BEST, return_lse=True)
    assert not out[0].any()
    assert (lse[0] == -math.inf).all()
    assert (out[1] - 30).abs().max() < 2


@pytest.mark.parametrize("precision", [BEST, *FULL * ["e4m3", "nvfp4"]], ids=str)
def test_an_offset_of_v_costs_no_accuracy(precision):
    q, k, v = random_qkv(64, 600, dim=32)
    v = (30 + 0.3 * v.float()).to(v.dtype) * torch.tensor([1, -1], device=DEVICE).repeat(16)
    valid = torch.ones(1, 600, dtype=torch.bool, device=DEVICE)
    out = attention(q, k, v, valid_keys=valid, precision=precision)
    exact = exactly(q, k, v, valid[:, None, None])[0]
    assert (out - exact).abs().max() <= 2**-4 + 0.02  # half a step of BF16 at 30, and the noise's own error


@needs_full
def test_a_sink_takes_its_share_of_the_centre_too():
    q, k, v = random_qkv(8, 300, dim=32)
    sinks = torch.tensor([math.log(300)], device=DEVICE)
    out = attention(q.zero_(), k, v.fill_(30), sinks=sinks, precision="e4m3", variant="q128-kv128")
    assert (out == 15).all()


@pytest.mark.parametrize("keys", [128, 256])
@pytest.mark.parametrize("scores", ["random", "negative", "rising", "uneven keys", "far"])
def test_integer_scores_weigh_as_restored_ones_do(scores, keys):
    """A block that has a hole is restored before the softmax, and one that has none is not."""
    q, k, v = random_qkv(40, 1024, dim=32)
    along = torch.linspace(-1, 1, 1024, device=DEVICE).view(1, -1, 1)
    if scores == "uneven keys":
        sizes = 2 ** randn(16, 1, 4, 1).clamp(-2, 2)  # one for each group of keys that share a scale
        k *= sizes.expand(-1, 8, -1, 2).reshape(1, -1, 1, 1)
    elif scores != "random":
        q[..., 0] = {"negative": 3, "rising": 20, "far": 4000}[scores]
        k[..., 0] = 4 * along.sign() if scores == "negative" else 12 * along
    every = torch.ones(1, 1024, dtype=torch.bool, device=DEVICE)
    given = {"precision": BEST, "return_lse": True, "valid_keys": every, "tile": (128, keys), "scale": 0.18}
    out, lse = attention(q, k, v, **given)
    # With a negative scale, every block takes the path of a masked one.
    restored, restored_lse = attention(-q, k, v, **given | {"scale": -0.18})
    torch.testing.assert_close(lse, restored_lse, atol=1e-4, rtol=1e-6)
    assert cosine(out, restored) > 0.99999


@needs_full
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("sm_90a", 'mask = "custom_causal", tile = { q = 128, kv = 64 }'),
        ("sm_90a", 'mask = "causal", packed = true, holes = true, v_head_dim = 160'),
        ("sm_90a", 'mask = "causal", block_sparse = true'),
        ("sm_89", "block_sparse = true, tile = { q = 64, kv = 64 }"),
        ("sm_89", 'mask = "custom_causal"'),
    ],
)
def test_quantising_beside_masks_passes_check(target, kind, tmp_path):
    spec = write_spec(tmp_path, f'dtype = "bf16", head_dim = 32, precision = "int8", v_precision = "e4m3", {kind}')
    place = {"FLASHKILN_TARGET" if DEVICE == "cuda" else "FLASHKILN_EMULATE": target}
    assert " 0 failed, 0 skipped" in command("check", spec, "--target", target, env=place)


def test_a_tile_that_sees_no_key_gives_zeros_whatever_the_workspace_held():
    """Long blocks take each row's total from the transposed V, of which such a tile reads an unwritten block."""
    window = {"mask": c.MASK_WINDOW, "window_left": 9, "window_right": 0, "diagonal": c.DIAGONALS["top_left"]}
    out = CRun(*random_qkv(400, 256, dim=32), precision=c.E4M3, variant=b"q128-kv256", **window)()
    assert not out[0, 265:].any()
    assert out.isfinite().all()
