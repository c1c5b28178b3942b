"""The backward's split tiles, on problems that have fewer tiles than the GPU has SMs."""

import ctypes
import itertools
import math
import random

import pytest
import torch
from reference import plain_attention, with_gradients
from support import DEVICE, FULL, SEEDS, randn, random_qkv, starts_of

import flashkiln
from flashkiln import _library as c
from flashkiln import attention_backward

WAYS = ["wgmma-fused", "wgmma-swept", "warp-fused", "warp-swept", "fma"]
ORDINAL = 0 if DEVICE == "cuda" else 1  # the emulator's second GPU has 7 SMs
SM_COUNT = torch.cuda.get_device_properties(0).multi_processor_count if DEVICE == "cuda" else 7

# Each kind is compiled once for a way, so the quick suite gives each way one.
KINDS = {
    "causal": {"causal": True},
    "16 bits": {"causal": True, "wide": False},
    "dropout into sums": {"dropout": 0.25, "accumulates": True},
    "custom mask and bias": {"custom": True, "learns_bias": True},
    "packed window": {"packed": True, "window": (2000, 30)},
    "causal holes": {"causal": True, "holes": True},
    "unmasked": {},
}
# The bounds of the queries, the keys and the group: two tiles of keys or more, one, and few queries.
SIZES = [((300, 400), (130, 250), (5, 7)), ((900, 1000), (30, 60), (3, 4)), ((20, 60), (2000, 2600), (1, 1))]
CASES = [
    (way, kind)
    for (i, way), (j, kind) in itertools.product(enumerate(WAYS), enumerate(KINDS))
    if (FULL or i == j) and not ("fused" in way and "custom" in KINDS[kind])
]


@pytest.fixture
def limit_workspace(monkeypatch):
    """Returns a function that sets the workspace_limit of later backward plans, which Python has no keyword for."""
    problem_for = flashkiln._call.problem_for

    def limit(size):
        def limited(dtypes, options, **fields):
            more = {"workspace_limit": size, "device": ORDINAL} if options.backward else {}
            return problem_for(dtypes, options, **fields | more)

        monkeypatch.setattr(flashkiln._call, "problem_for", limited)
        flashkiln._call.forget_plans()

    yield limit
    flashkiln._call.forget_plans()


class Problem:
    """Random inputs with few keys, or with few queries, and their outputs and gradients from the FP64 reference."""

    def __init__(self, seed, sizes=None, wide=True, accumulates=False, **features):
        packed, holes, custom, learns_bias = (
            features.pop(x, False) for x in ("packed", "holes", "custom", "learns_bias")
        )
        draw = random.Random(seed)
        torch.manual_seed(seed)
        q_len, kv_len, group = sizes or (draw.randint(*bounds) for bounds in SIZES[seed % len(SIZES)])
        features["diagonal"] = "top_left" if q_len > kv_len else "bottom_right"
        q, k, v = random_qkv(q_len, kv_len, heads=group, kv_heads=1, dim=24, v_dim=40)
        if packed:
            q, k, v = q[0], k[0], v[0]
            cuts = draw.randint(1, 12), draw.randint(1, 12)
            features["q_starts"] = starts_of(cuts[0], 0, q_len - cuts[0])
            features["kv_starts"] = starts_of(cuts[1], 3, kv_len - cuts[1] - 3)
        if "dropout" in features:
            features["dropout_seed"] = torch.tensor([seed], device=DEVICE)
        if custom:
            cells = torch.rand(1, 1, math.ceil(q_len / 128), math.ceil(kv_len / 128)) < 0.85
            coarse = cells.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :q_len, :kv_len]
            features["mask"] = (coarse & (torch.rand(q_len, kv_len) < 0.9)).to(DEVICE)
        self.features, self.inputs, self.accumulates = features, [q, k, v], accumulates
        self.d_out = randn(*q.shape[:-1], v.size(-1))
        self.more = {"bias": randn(1, group, q_len, kv_len)} if learns_bias else {}
        hidden = torch.rand(kv_len).to(DEVICE) < (0.2 if holes else 0)

        def attend(q, k, v, *bias):
            more = dict(zip(self.more, bias, strict=True))
            return plain_attention(q, k, v, **features, **more, **{"mask": ~hidden} if holes else {})

        leaves = [*self.inputs, *self.more.values()]
        self.exact, self.plain = (
            with_gradients(attend, leaves, self.d_out.double(), None, dtype)[1:] for dtype in (torch.float64, q.dtype)
        )
        self.outputs = [x.float() for x in attend(*(x.double() for x in leaves))]
        self.more["out_dtype"] = torch.float32 if wide else q.dtype
        if holes:
            self.more["valid_keys"] = ~hidden[None]
            k[:, hidden] = v[:, hidden] = math.nan

    def gradients(self, way):
        sums = tuple(torch.ones_like(x, dtype=torch.float32) for x in self.inputs) if self.accumulates else None
        options = self.features | self.more | {"variant": way, "add_to": sums}
        found = attention_backward(*self.inputs, *self.outputs, self.d_out, **options)
        return [x - 1 for x in sums] if sums else [x for x in found if x is not None]

    def assert_accurate(self, gradients):
        for name, got, exact, plain in zip(("dQ", "dK", "dV", "bias"), gradients, self.exact, self.plain, strict=False):
            assert (got - exact).abs().max() <= 3 * (plain - exact).abs().max() + exact.abs().max() / 256, name


def least_workspace(way, problem):
    """The bytes of delta, a fused dQ's sums and the counters, rounded up generously but short of any room for parts."""
    rows = problem.inputs[0][..., 0].numel()
    return 4 * rows + ("fused" in way) * 4 * 32 * (rows + 64) + 2048


@pytest.mark.parametrize(("way", "kind"), CASES)
def test_split_tiles_are_accurate_and_repeat(way, kind, limit_workspace):
    changed = set()
    for seed in range(max(3, SEEDS) if FULL else 3):
        problem = Problem(seed, **KINDS[kind])
        limit_workspace(least_workspace(way, problem))
        whole = problem.gradients(way)
        limit_workspace(0)
        split = problem.gradients(way)
        problem.assert_accurate(split)
        repeating = slice("fused" in way, 3)
        if FULL or seed == 0:
            assert all(map(torch.equal, problem.gradients(way)[repeating], split[repeating]))
        changed |= {i for i in range(3)[repeating] if not torch.equal(whole[i], split[i])}
    # Parts are summed in another order than a whole tile is, which shows that each sweep was split. Rounding to 16 bits
    # hides nearly all such differences.
    assert changed == set(range(3)[repeating]) or (changed and kind == "16 bits")


def test_only_the_last_wave_of_equal_tiles_is_split(limit_workspace):
    whole_wave = 128 * SM_COUNT
    problem = Problem(0, (700, whole_wave + 100, 3))
    limit_workspace(least_workspace("wgmma-fused", problem))
    whole = problem.gradients("wgmma-fused")
    limit_workspace(0)
    split = problem.gradients("wgmma-fused")
    problem.assert_accurate(split)
    differs = (split[1] != whole[1]).any(3)[0, :, 0]
    assert (differs[:whole_wave].any(), differs[whole_wave:].all()) == (False, True)


def test_a_batch_invariant_backward_is_not_split():
    problem = Problem(1, **KINDS["causal"])
    tensors = *problem.inputs, *problem.outputs, problem.d_out
    options = problem.features | problem.more
    alone, in_a_batch = (
        attention_backward(*(torch.cat([x] * batch) for x in tensors), batch_invariant=True, **options)
        for batch in (1, 3)
    )
    assert all(torch.equal(a[0], b[2]) for a, b in zip(alone[:3], in_a_batch[:3], strict=True))


def test_a_workspace_limit_leaves_fewer_parts(limit_workspace):
    problem, results = Problem(0, **KINDS["causal"]), []
    for room in (0, 60_000, 130_000, 200_000, 10**8):
        limit_workspace(least_workspace(WAYS[0], problem) + room)
        results.append(problem.gradients(WAYS[0]))
        problem.assert_accurate(results[-1])
    assert len({gradients[1].float().cpu().numpy().tobytes() for gradients in results}) >= 3


def causal_backward(**fields):
    kind = {"pass_": c.BACKWARD, "dtype": c.BF16, "head_dim": 24, "v_head_dim": 40, "mask": c.MASK_CAUSAL}
    return c.Problem(device=ORDINAL, variant=b"wgmma-swept-w8", **kind, **fields)


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_the_workspace_of_parts_is_bounded_and_never_shrinks(limit):
    def workspace(batch, q_len, kv_len):
        problem = causal_backward(batch=batch, q_len=q_len, kv_len=kv_len, heads=8, kv_heads=1, workspace_limit=limit)
        return c.Plan(problem).workspace_bytes

    axes = (1, 2, 7), (1, 100, 1000, 4000), (1, 100, 1000, 10**6)
    needs = {sizes: workspace(*sizes) for sizes in itertools.product(*axes)}
    for small, large in itertools.product(needs, repeat=2):
        assert needs[small] <= needs[large] or any(a > b for a, b in zip(small, large, strict=True))
    assert max(needs.values()) <= (limit or 4 * 7 * 4000 * 8 + SM_COUNT * 2 * 128 * 64 * 4 + 130_000)


def test_a_plan_of_exact_sizes_has_slots_only_if_it_splits():
    def workspaces(heads, kv_heads, kv_len):
        problem = causal_backward(batch=1, q_len=2048, kv_len=kv_len, heads=heads, kv_heads=kv_heads)
        usual = c.Plan(problem).workspace_bytes
        problem.exact_sizes = 1
        exact, bound = c.Plan(problem).workspace_bytes, ctypes.c_size_t()
        assert c.library.fk_workspace_bound(c.runtime, ctypes.byref(problem), ctypes.byref(bound)) == 0
        assert bound.value >= usual
        return usual, exact

    usual, exact = workspaces(8 * SM_COUNT, 8 * SM_COUNT, 2048)
    assert exact <= 4 * 2048 * 8 * SM_COUNT + 64 * SM_COUNT + 1024 < usual  # delta and the counters
    usual, exact = workspaces(16, 1, 128)
    assert exact == usual


@pytest.mark.parametrize("way", ["wgmma-fused", "wgmma-swept"])
@pytest.mark.parametrize("kind", ["causal", "packed", "unmasked"] if FULL else ["packed"])
def test_heads_that_are_prepared_beside_the_sweep_give_the_same_gradients(way, kind, limit_workspace):
    """A plan with a workspace_limit prepares all heads first. The sizes exceed half of L2, and the length is odd."""
    torch.manual_seed(0)
    batch, length = (23, 2011) if DEVICE == "cuda" else (2, 787)
    q, k, v = random_qkv(length, length, batch, heads=8, kv_heads=4, dim=24, v_dim=40)
    features = {"causal": kind == "causal"}
    if kind == "packed":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        features["q_starts"] = features["kv_starts"] = starts_of(*[length] * (batch - 1), length - 5)
    out, lse = flashkiln.attention(q, k, v, **features, return_lse=True)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    found = []
    for limit in (0, 1 << 40):
        limit_workspace(limit)
        found.append(attention_backward(q, k, v, out, lse, d_out, d_lse=d_lse, **features, variant=way))
    (d_q, *others), (expected_d_q, *expected) = (gradients[:3] for gradients in found)
    assert all(map(torch.equal, others, expected))
    torch.testing.assert_close(d_q, expected_d_q, atol=1e-5, rtol=2**-7)
