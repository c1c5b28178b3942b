"""The calls of the vLLM backends, on buffers like vLLM's. They need no vLLM; test_vllm_engine.py runs the engine."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from reference import assert_sequence_accurate
from support import DEVICE, FULL, integers, needs_full, randn, starts_of

from flashkiln import cache_errors
from flashkiln.vllm._layer import FP8_DTYPES, PagedLayer, Step, append_latent, attend_latent, find_images

ON_GPU, PAGE, SCALE = DEVICE == "cuda", 16, 0.1
# The counts of tokens at which vLLM captures graphs by default.
SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)] if ON_GPU else [2, 8]
LAYERS, HEADS, KV_HEADS, DIM, LONGEST, COLUMNS = (32, 8, 2, 128, 1024, 2048) if ON_GPU else (1, 2, 2, 32, 64, 5)


class Model:
    """One kind of layer, with a cache and a step's buffers, which stay where they are as they do in vLLM."""

    def __init__(self, cache_dtype="auto", window=None, soft_cap=None, alibi=False, sinks=False, mla=False, **others):
        self.cache_dtype, self.mla, self.left = cache_dtype, mla, window and window - 1
        self.kv_heads, self.dim, self.v_dim = (1, 576, 512) if mla else (KV_HEADS, DIM, DIM)
        self.slopes = torch.rand(HEADS, device=DEVICE) / 4 if alibi else None
        self.sinks, self.soft_cap = randn(HEADS) if sinks else None, soft_cap
        with torch.device(DEVICE):
            slopes = self.slopes.tolist() if alibi else None
            features = {"window": window, "soft_cap": soft_cap, "slopes": slopes, "sinks": self.sinks}
            self.layer = PagedLayer(DIM, SCALE, cache_dtype=cache_dtype, **features, **others)
        is_fp8 = cache_dtype in FP8_DTYPES
        k_scale, v_scale = torch.tensor([[0.5, 2.0], [0.25, 0.5]] if is_fp8 else [[1.0]] * 2, device=DEVICE)
        k_scale, v_scale = (k_scale[0], k_scale[0]) if mla else (k_scale, v_scale)
        self.owner = SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale, use_mm_prefix=True)

        tokens, row = max(*SIZES, 64), 576 if mla else 2 * DIM
        rows = torch.randn(1 + max(SIZES) * LONGEST // PAGE, PAGE, self.kv_heads, row, device=DEVICE)
        rows[0] = math.nan  # the page of the table's unused and freed entries
        self.rows = rows.to(FP8_DTYPES.get(cache_dtype, torch.bfloat16))
        stored = self.rows.view(torch.uint8) if is_fp8 else self.rows
        self.cache = stored.squeeze(2) if mla else stored.transpose(1, 2)
        self.fused = randn(tokens, HEADS + 2 * self.kv_heads, self.dim)
        self.q, self.k, self.v = self.fused.split((HEADS, self.kv_heads, self.kv_heads), 1)
        self.starts, self.lengths = integers([0] * (tokens + 1)), integers([0] * tokens)
        self.table = torch.zeros(tokens, COLUMNS, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)

    def step(self, tokens, sequences, **others):
        tables = self.starts[: sequences + 1], self.lengths[:sequences], self.table[:sequences]
        return Step(tokens, *tables, self.slots[:tokens], **others)

    def schedule(self, queries, lengths):
        """Write a step of new tokens into the buffers. All that follows its sequences is padding."""
        self.queries, self.keys, count = queries, lengths, len(queries)
        self.pages = 1 + torch.randperm(len(self.rows) - 1).view(-1, LONGEST // PAGE)[:count]
        cached, column = torch.tensor(lengths) - torch.tensor(queries), torch.arange(LONGEST // PAGE)
        is_used = column * PAGE < torch.tensor(lengths)[:, None]
        is_freed = (column + 1) * PAGE <= cached[:, None] - (self.left or LONGEST)
        self.table.zero_()[:count, : LONGEST // PAGE] = self.pages * (is_used & ~is_freed)
        self.starts.fill_(sum(queries))[: count + 1] = starts_of(*queries)
        self.lengths.zero_()[:count] = integers(lengths)
        owners = torch.arange(count).repeat_interleave(torch.tensor(queries))
        places = torch.cat([torch.arange(n - new, n) for new, n in zip(queries, lengths, strict=True)])
        self.slots.fill_(-1)[: sum(queries)] = self.pages[owners, places // PAGE] * PAGE + places % PAGE
        self.fused.normal_()

    def run(self, step):
        """The layer's inputs have more rows than the step has tokens, as under a piecewise graph."""
        if self.mla:
            parts = self.cache_dtype, self.owner._k_scale
            append_latent(self.k[:, 0, :512], self.k[..., 512:], self.cache, step.slot_mapping, *parts)
            q = self.q[: step.num_actual_tokens]
            return attend_latent(q[..., :512].contiguous(), q[..., 512:], self.cache, step, SCALE, *parts)
        out = self.q.new_empty(step.num_actual_tokens + 1, HEADS, DIM)
        self.layer.append(self.owner, self.k, self.v, self.cache, step.slot_mapping)
        self.layer.attend(self.owner, self.q, self.cache, step, out)
        return out

    def check(self, out, sequence, **mask):
        """The sequence's new tokens are in the cache, and its results obey the accuracy rule."""
        start, new = sum(self.queries[:sequence]), self.queries[sequence]
        own = slice(start, start + new)
        rows = self.rows.view(torch.uint8)[self.pages[sequence].to(DEVICE)].view(self.rows.dtype)
        rows = rows.flatten(0, 1)[: self.keys[sequence]].float()
        k, v = (rows, rows[..., :512]) if self.mla else rows.chunk(2, 2)
        k, v = (k * self.owner._k_scale.view(-1, 1)).bfloat16(), (v * self.owner._v_scale.view(-1, 1)).bfloat16()
        for stored, given in ((k, self.k), (v, self.k[..., :512] if self.mla else self.v)):
            error = torch.finfo(self.rows.dtype).eps / 2 if self.rows.itemsize == 1 else 0
            torch.testing.assert_close(stored[-new:], given[own], rtol=error, atol=error / 16)
        mask = mask or {"causal": True, "window": (self.left, None)}
        features = {"scale": SCALE, "soft_cap": self.soft_cap, **mask}
        assert_sequence_accurate(out[own], None, self.q[own], k, v, self.slopes, self.sinks, **features)


def captured(call):
    """Return a function that replays `call` and gives its results. The emulator has no graphs, so it calls again."""
    if not ON_GPU:
        return call
    call()  # as vLLM warms up before each capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    return lambda: graph.replay() or results


def kind(name, is_quick=False, **features):
    return pytest.param(features, id=name, marks=() if is_quick else needs_full)


@pytest.mark.parametrize(
    "features",
    [
        kind("plain", is_quick=True),
        kind("e4m3", is_quick=True, cache_dtype="fp8"),
        kind("e5m2", cache_dtype="fp8_e5m2"),
        kind("window, sinks, cap and ALiBi", window=LONGEST // 4, sinks=True, soft_cap=2.0, alibi=True),
        kind("mla", mla=True),
        kind("mla e4m3", mla=True, cache_dtype="fp8"),
    ],
)
def test_graphs_captured_at_vllms_sizes_serve_any_step(features):
    model, rng, graphs = Model(**features), random.Random(0), {}
    cache_errors()
    for size in reversed(SIZES):  # vLLM captures on a dummy step that writes nothing
        model.schedule([1] * size, [1] * size)
        model.slots.fill_(-1)
        step = model.step(size, size)
        graphs[size] = step, captured(lambda step=step: [model.run(step) for _ in range(LAYERS)])

    for size in rng.sample(SIZES, len(SIZES)):
        step, replay = graphs[size]
        decodes, speculative = [1] * rng.randint(max(size - 7, 1), size), [4] * (size // 4)
        mixed = [size // 2 + 1] + [1] * (size // 4)
        for queries in filter(None, (decodes, speculative, mixed)):
            model.schedule(queries, [rng.randint(new, LONGEST) for new in queries])
            outs = [out[: sum(queries)] for out in replay()]
            for sequence in {0, rng.randrange(len(queries)), len(queries) - 1}:
                model.check(outs[0], sequence)
            if ON_GPU:
                assert (torch.stack(outs) == model.run(step)[: sum(queries)]).all()
    assert not cache_errors()


@pytest.mark.parametrize(("window", "clamps"), [(12, False), *((None, False), (12, True), (30, False)) * FULL], ids=str)
def test_the_tokens_of_an_image_see_each_other(window, clamps):
    """One image is whole in the step, one began in an earlier chunk, and one belongs to a sequence's past."""
    model, queries, lengths = Model(window=window), [1, 30, 20], [50, 30, 26]
    model.owner.mm_prefix_clamp_sliding_window = clamps
    if window == 12 and not clamps:  # a longer image widens the window, into the page that vLLM keeps finite
        model.rows[0] = 7
    ranges = {0: [(2, 9)], 1: [(1, 4), (7, 26)], 2: [(3, 12)]}
    model.schedule(queries, lengths)
    images = find_images(ranges, model.starts[:4].tolist(), lengths, torch.device(DEVICE))
    out = model.run(model.step(51, 3, images=images))
    for sequence, length in enumerate(lengths):
        everything = torch.ones(length, length, dtype=torch.bool, device=DEVICE)
        near = everything.triu(1 - (window or length))
        visible = near.tril()
        for first, last in ranges[sequence]:
            visible[first : last + 1, first : last + 1] = True
        model.check(out, sequence, mask=(visible & near if clamps else visible)[-queries[sequence] :])
    assert find_images({0: [(2, 9)], 1: []}, [0, 1, 31], [50, 30], torch.device(DEVICE)) is None


@needs_full
@pytest.mark.parametrize("causal", [False, [0, 1]])
def test_a_window_has_two_sides_where_attention_is_not_causal(causal):
    model = Model(window=6)
    model.schedule([12, 12], [40, 30])
    out = model.run(model.step(24, 2, causal=causal and integers(causal)))
    for sequence, is_causal in enumerate(causal or [0, 0]):
        model.check(out, sequence, causal=bool(is_causal), window=(5, 5))


@needs_full
def test_a_batch_invariant_decode_has_the_bits_of_its_prefill():
    model = Model(batch_invariant=True)
    model.schedule([3, 50], [20, LONGEST])
    prefill = model.run(model.step(53, 2))
    model.check(prefill, 1)
    model.fused[0], model.table[0], model.slots[0] = model.fused[52], model.table[1], model.slots[52]
    model.starts[1], model.lengths[0] = 1, LONGEST
    assert torch.equal(model.run(model.step(1, 1))[0], prefill[52])
