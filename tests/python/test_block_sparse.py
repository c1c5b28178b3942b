"""Block-sparse attention, against a dense reference with the layout spread over every score."""

import ctypes
import math
import random
import re

import pytest
import torch
from reference import assert_trains_accurately, gradients_of
from support import (
    DEVICE,
    FULL,
    SEEDS,
    SWEEP_CASES,
    CRun,
    coins,
    command,
    integers,
    needs_full,
    python,
    ramp,
    randn,
    random_qkv,
    rows,
    spread,
    starts_of,
    write_spec,
)

import flashkiln
from flashkiln import BlockLayout, attention, prepare_mask
from flashkiln import _library as c


def as_lists(kept, with_counts):
    """The kept blocks twice over and shuffled, among entries that must not count."""
    columns = kept.size(3)
    numbers = torch.rand(*kept.shape[:3], 2 * columns).argsort(3).to(DEVICE) % columns
    is_kept = kept.gather(3, numbers)
    if with_counts:
        order = is_kept.int().argsort(dim=3, descending=True, stable=True)
        return {"blocks": numbers.gather(3, order).int(), "counts": is_kept.sum(3)}
    strays = torch.tensor([-1, -(2**40), columns, 2**32], device=DEVICE)
    return {"blocks": torch.where(is_kept, numbers, strays[numbers % 4])}


def assert_layout_trains(inputs, kept, sides, lengths=None, form="booleans", variant=None, **features):
    """Our call gets NaN in every key that the layout hides from all queries of its KV head."""
    q, k, _ = inputs
    visible = spread(kept, sides, lengths, q, k)
    unseen = ~visible.any(2).unflatten(1, (k.size(2), -1)).any(2).transpose(1, 2).unsqueeze(3)
    poison = torch.zeros_like(k[..., :1]).masked_fill(unseen, math.nan)
    given = {"blocks": kept} if form == "booleans" else as_lists(kept, form == "counted lists")
    layout = BlockLayout(**given, block=sides, key_lengths=lengths)
    fixed = {name: value for name, value in features.items() if name not in ("sinks", "bias")}

    def ours(q, k, v, **learned):
        return attention(q, k + poison, v + poison, mask=layout, return_lse=True, variant=variant, **learned, **fixed)

    assert_trains_accurately(ours, *inputs, mask=visible, **features)


def draw_layout(draw, batch, heads, q_len, kv_len):
    sides = draw.choice([(64, 64), (64, 64), (128, 128), (128, 128), (128, 64), (64, 128), (192, 256)])
    shape = [-(-length // side) for length, side in zip((q_len, kv_len), sides, strict=True)]
    own_heads = draw.choice([n for n in range(1, heads + 1) if heads % n == 0])
    kept = coins(draw.choice([1, batch]), own_heads, *shape, chance=draw.choice([0.3, 0.6, 0.9]))
    lengths = integers(torch.randint(-20, 2 * sides[1], (draw.choice([1, batch]), shape[1])))
    return kept, sides, draw.choice([None, lengths, lengths]), draw.choice(["booleans", "lists", "counted lists"])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layouts(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads = draw.randint(1, 2), draw.randint(1, 2)
    heads, (q_len, kv_len) = kv_heads * draw.randint(1, 3), (draw.choice([256, draw.randint(1, 330)]) for _ in range(2))
    features = {"causal": True, "causal_offset": draw.randint(-70, 70)} if seed % 2 else {}
    features |= {"scale": -0.1} if draw.random() < 0.2 else {}
    inputs = random_qkv(q_len, kv_len, batch, heads, kv_heads)
    assert_layout_trains(inputs, *draw_layout(draw, batch, heads, q_len, kv_len), **features)


@needs_full
@pytest.mark.parametrize("seed", range(max(SEEDS // 5, 1)))
def test_random_layouts_beside_other_features(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dim, dtype = draw.choice([16, 72, 128, 256]), draw.choice([torch.bfloat16, torch.float16])
    q_len, kv_len = draw.randint(100, 300), draw.randint(100, 300)
    offers = {"causal": True, "soft_cap": 3.0, "dropout": 0.25, "sinks": randn(4).float()}
    offers |= {"alibi_slopes": randn(4).float().abs() / 8, "bias": randn(1, 4, q_len, kv_len, dtype=dtype)}
    features = dict(draw.sample(list(offers.items()), 3), dropout_seed=torch.tensor([seed], device=DEVICE))
    inputs = random_qkv(q_len, kv_len, 1, 4, 2, dim, dtype=dtype)
    assert_layout_trains(inputs, *draw_layout(draw, 1, 4, q_len, kv_len), **features)


def test_a_row_sees_the_true_keys_of_its_kept_blocks():
    kept = torch.tensor([[0, 1, 0], [0, 0, 0], [1, 0, 1]], dtype=torch.bool, device=DEVICE)
    layout = BlockLayout(kept, block=64, key_lengths=integers([1, 3, 1]))
    out, lse = attention(*ramp(129, 192), mask=layout, return_lse=True)
    assert rows(out) == [66] * 64 + [0] * 64 + [65]
    torch.testing.assert_close(lse[0, 0, ::64].cpu(), torch.tensor([math.log(3), -math.inf, math.log(2)]))


@pytest.mark.parametrize("form", ["booleans", "lists"])
def test_a_long_row_is_listed_in_several_strides(form):
    kept = torch.zeros(1, 1, 1, 260, dtype=torch.bool, device=DEVICE)
    kept[..., [0, 31, 32, 255, 256, 259]] = True
    assert_layout_trains(random_qkv(20, 260 * 64 - 9, dim=64), kept, (64, 64), form=form)


def test_a_column_that_every_row_keeps_is_split_and_repeats():
    kept = torch.zeros(1, 1, 24, 2, dtype=torch.bool, device=DEVICE)
    kept[..., 0] = kept[..., 5, 1] = True
    inputs = random_qkv(24 * 64, 128)
    assert_layout_trains(inputs, kept, (64, 64))

    def attend(*leaves):
        return attention(*leaves, mask=BlockLayout(kept, block=64), deterministic=True)

    assert all(map(torch.equal, gradients_of(attend, *inputs), gradients_of(attend, *inputs)))


@pytest.mark.parametrize(("q_len", "kv_len", "entries"), [(0, 70, 1), (70, 0, 1), (70, 70, 0)])
def test_an_empty_problem_gives_zeros(q_len, kv_len, entries):
    layout = BlockLayout(integers(torch.zeros(-(-q_len // 64), entries)), block=64)
    for result in gradients_of(lambda *x: attention(*x, mask=layout), *random_qkv(q_len, kv_len)):
        assert not result.any()


def test_a_layout_is_read_at_each_call_but_a_prepared_mask_keeps_its_own():
    kept = torch.tensor([[True, False]], device=DEVICE)
    masks = BlockLayout(kept, block=64), prepare_mask(kept, block=64, lengths=(1, 128))
    assert [rows(attention(*ramp(1, 128), mask=mask)) for mask in masks] == [[32.5], [32.5]]
    kept.logical_not_()
    assert [rows(attention(*ramp(1, 128), mask=mask)) for mask in masks] == [[96.5], [32.5]]


@pytest.mark.gpu
def test_a_graph_makes_its_layout_anew_at_each_replay():
    inputs, scores = random_qkv(1000, 1000, heads=2), torch.rand(2, 16, 16, device=DEVICE)

    def attend():
        return attention(*inputs, mask=BlockLayout(scores.topk(3).indices, block=64))

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    scores.uniform_()
    graph.replay()
    assert torch.equal(out, attend())


def test_sdpa_and_compiled_calls_take_a_layout():
    inputs, scores, lengths = random_qkv(100, 200, heads=2), randn(2, 2, 4).float(), integers([64, 9, 64, 64])

    def attend(q, k, v):
        layout = BlockLayout(scores.topk(2).indices, block=64, key_lengths=lengths)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return flashkiln.scaled_dot_product_attention(*heads_first, attn_mask=layout).transpose(1, 2)

    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(2, scores.topk(2).indices, True)
    wanted = gradients_of(lambda *x: attention(*x, mask=BlockLayout(kept, block=64, key_lengths=lengths)), *inputs)
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)) if FULL else (attend,):
        assert all(map(torch.equal, gradients_of(function, *inputs), wanted))


# ---- Which kernels run


def explained(*flags):
    problem = "--target", "sm_90a", "--dtype", "bf16", "--head-dim", 128, "--heads", 12, "--batch", 1, "--block-sparse"
    return command("explain", *problem, *flags, env={"FLASHKILN_EMULATE": ""})


@pytest.mark.parametrize(
    ("flags", "tiling"),
    [
        (("--block-keys", 64), "q64-kv64-s2"),
        (("--block-keys", 384), "q128-kv128-s2"),
        (("--block-keys", 64, "--pass", "backward"), "q64-kv64-s2-w4"),
        (("--block-keys", 128, "--pass", "backward"), "q64-kv128-s2-w8-fused"),
    ],
)
def test_tiles_have_the_layouts_own_size(flags, tiling):
    assert re.search(r"block_sparse\.sm90a\.wgmma-(\S+)", explained("--q-len", 32768, *flags))[1] == tiling


def test_every_target_has_a_default_for_the_least_blocks(tmp_path):
    targets = ", ".join(f'"{line.split()[0]}"' for line in command("targets").splitlines()[1:])
    kinds = "dtype = 'fp16', head_dim = { 32, 128, 256 }, pass = { 'forward', 'backward' }"
    (tmp_path / "spec.lua").write_text(f"attention {{ target = {{ {targets} }}, {kinds}, block_sparse = true }}")
    command("generate", tmp_path / "spec.lua", "-o", tmp_path / "out")
    descriptors = {path.name: path.read_text() for path in (tmp_path / "out").glob("*.launch")}
    least = [name for name, text in descriptors.items() if text.count("needs a multiple of 64") == 2]
    assert {name.rsplit(".", 2)[0] for name in least} == {name.rsplit(".", 2)[0] for name in descriptors}


@needs_full
@pytest.mark.parametrize(
    "fields",
    [
        'family = "warp", mask = "causal", pass = { "forward", "backward" }',
        'family = "fma", pass = { "forward", "backward" }',
        'k_dtype = "e4m3", tile = { q = 64, kv = 64 }, family = "wgmma"',
    ],
)
def test_the_other_schedules_pass_check(fields, tmp_path):
    spec = write_spec(tmp_path, f'dtype = "fp16", head_dim = 16, block_sparse = true, {fields}')
    assert ", 0 failed, 0 skipped" in command("check", spec, *SWEEP_CASES)


@needs_full
@pytest.mark.skipif(DEVICE == "cuda", reason="only compiles")
def test_hoppers_defaults_neither_spill_nor_serialise(tmp_path):
    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 128, block_sparse = true, pass = { "forward", "backward" }')
    report = command("build", spec, "--strict", "-o", tmp_path / "sparse.fkb", env={"FLASHKILN_EMULATE": ""})
    assert report.count(".wgmma-") == 4


@needs_full
def test_a_prepared_layout_runs_as_a_custom_mask_where_only_those_kernels_are_loaded(tmp_path):
    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 16, mask = "custom"')
    command("build", spec, "-o", tmp_path / "custom.fkb")
    script = f"""
flashkiln.load_bundle("{tmp_path}/custom.fkb")
kept = torch.tensor([[False, True]], device=x().device)
v = x(128) * torch.arange(128, device=kept.device).view(-1, 1, 1)
print(flashkiln.attention(x(64), x(128), v, mask=flashkiln.prepare_mask(kept, block=64)).unique().tolist())
"""
    output = python(script, env={"FLASHKILN_JIT": "0", "FLASHKILN_LOG": "1"})
    assert "a layout runs as a custom mask" in output
    assert output.endswith("[95.5]\n")


# ---- From C


def c_plan(tokens, **fields):
    sizes = {"batch": 1, "heads": 4, "q_len": tokens, "kv_len": tokens, "block_keys": 64}
    return c.Plan(c.Problem(**{"dtype": c.BF16, "head_dim": 64, "block_sparse": 1, **sizes, **fields}))


def test_the_workspace_grows_with_the_count_of_blocks():
    tokens, blocks = 2**20, 2**14
    assert c_plan(tokens, list_length=16).workspace_bytes < 4 * blocks * (4 * 16 + 32)
    assert c_plan(tokens, layout_heads=1).workspace_bytes < blocks * (4 * blocks + 32)
    bits = 2 * blocks // 8
    extra = c_plan(tokens, list_length=1040, pass_=c.BACKWARD).workspace_bytes
    extra -= c_plan(tokens, list_length=16, pass_=c.BACKWARD).workspace_bytes
    assert extra == 4 * blocks * 2 * 4 * 1024
    assert c_plan(tokens, list_length=16, pass_=c.BACKWARD).workspace_bytes < 4 * blocks * (bits + 1024)


def test_c_runs_lists_with_the_default_strides():
    q, k, v = random_qkv(130, 200, 2, 2)
    lists, counts = integers(torch.randint(4, (2, 2, 3, 2))), integers(torch.randint(3, (2, 2, 3)))
    lengths = integers([64, 7, 64, 7])
    run = CRun(q, k, v, block_sparse=1, block_keys=64, list_length=2)
    args = c.HelperArgs(size=ctypes.sizeof(c.HelperArgs))
    c.check(c.library.fk_default_args(run.plan.handle, ctypes.byref(args)))
    ctypes.memmove(ctypes.byref(args, 8), ctypes.byref(run.args, 8), ctypes.sizeof(run.args) - 8)
    run.args = args
    with pytest.raises(ValueError, match=r"args\.layout\.data is NULL"):
        run()
    args.blocks.layout.data, args.blocks.layout_counts.data = lists.data_ptr(), counts.data_ptr()
    args.blocks.block_lengths = lengths.data_ptr()
    assert torch.equal(run(), attention(q, k, v, mask=BlockLayout(lists, block=64, counts=counts, key_lengths=lengths)))


def test_a_stored_table_may_have_its_own_columns_named_block_and_layout(tmp_path):
    names, cells = "dtype head_dim heads batch q_len kv_len block layout", "bf16 64 1 1 8 8 7 bshd"
    (tmp_path / "t.tsv").write_text(f"{names}\n{cells}\n".replace(" ", "\t"))
    assert "fwd-bf16-d64-none.sm90a" in command("generate", tmp_path / "t.tsv", "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_keys": 96}, "96 queries and 96 keys; each must be a multiple of 64"),
        ({"layout_heads": 3}, "layout_heads is 3; it must divide heads"),
        ({"block_sparse": 0}, "block_keys is set, but block_sparse is off"),
        ({"list_length": -1}, "list_length is -1"),
        ({"mask": c.MASK_CUSTOM}, "block_sparse is not supported with a custom mask"),
        ({"mask": c.MASK_WINDOW}, "put the window into the layout"),
        ({"packed": 1}, "block_sparse is not supported with packed"),
        ({"variant": b"q128-kv128"}, "block_queries is 64; this variant needs a multiple of 128"),
        ({"q_len": 2**26 + 1}, r"must be at most 2\^26"),
    ],
)
def test_c_refuses_a_bad_problem(fields, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        c_plan(256, **fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": 96}, "block is 96; it must be a multiple of 64"),
        ({"block": (64, 0)}, r"block is \(64, 0\)"),
        ({"block": 128}, r"blocks are \(2, 3\), torch.bool; .* shape \(1, 4, 1, 2\)"),
        ({"blocks": coins(3, 2, 3)}, r"blocks are \(3, 2, 3\)"),
        ({"blocks": coins(2, 1, 2, 3)}, r"blocks are \(2, 1, 2, 3\)"),
        ({"blocks": coins(1, 1, 1, 2, 3)}, r"blocks are \(1, 1, 1, 2, 3\)"),
        ({"blocks": coins(2, 3).to(torch.uint8)}, "torch.uint8; they must be booleans or int32 or int64"),
        ({"blocks": [[0], [1]]}, "blocks is a list; it must be a tensor"),
        ({"blocks": coins(2, 3).to("meta")}, "blocks is on meta"),
        ({"counts": integers([1, 1])}, "has counts, but its blocks are booleans"),
        ({"blocks": integers([[0], [1]]), "counts": integers([1])}, r"counts are \(1,\)"),
        ({"key_lengths": integers([1, 1])}, r"key_lengths are \(2,\).* shape \(1, 3\)"),
    ],
)
def test_python_refuses_a_bad_layout(change, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        attention(*random_qkv(100, 150, heads=4), mask=BlockLayout(**{"blocks": coins(2, 3), "block": 64} | change))


def test_a_layout_is_refused_in_a_varlen_batch():
    with pytest.raises(NotImplementedError, match="not supported with a varlen batch"):
        attention(*(x[0] for x in random_qkv(8, 8)), q_starts=starts_of(8), mask=BlockLayout(coins(1, 1), block=64))
