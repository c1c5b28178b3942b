"""Specs: what they expand to, and what their mistakes say."""

import pytest
from support import command

GOOD = 'target = "sm_90a",\ndtype = "bf16",\nhead_dim = 128,\n'


def generate(folder, text, *flags, status=0):
    (folder / "my spec.lua").write_text(text)
    output = command("generate", "my spec.lua", "-o", "out", *flags, status=status, cwd=folder)
    assert (folder / "out").exists() == (status == 0)
    return output, sorted(path.stem for path in (folder / "out").glob("*.cu"))


def test_lists_multiply_and_repeats_collapse(tmp_path):
    block = """attention { target = "sm_90a", dtype = { "fp16", "bf16" }, head_dim = 64, v_head_dim = 32, stages = 3,
                           tile = { { q = 128, kv = { 32, 64 } }, { q = 64, kv = 16 } } }\n"""
    assert generate(tmp_path, 2 * block)[1] == [
        f"fwd-{dtype}-d64v32-none.sm90a.wgmma-{tile}-s3"
        for dtype in ("bf16", "fp16")
        for tile in ("q128-kv32", "q128-kv64", "q64-kv16")
    ]


def test_warps_set_the_query_tile(tmp_path):
    (name,) = generate(tmp_path, f"attention {{ {GOOD} warps = 4, softmax = 'classic' }}")[1]
    assert "-q64-" in name
    assert name.endswith("-classic")


def test_what_cannot_run_is_skipped_with_the_reason(tmp_path):
    output, names = generate(tmp_path, f"attention {{\n{GOOD}tile = {{ q = 128, kv = {{ 64, 256 }} }} }}")
    assert names == ["fwd-bf16-d128-none.sm90a.wgmma-q128-kv64-s2"]
    assert "skipped my spec.lua:5: fwd-bf16-d128-none.sm90a: tile 128x256 with 2 stages needs" in output


def test_the_target_flag_replaces_the_specs(tmp_path):
    _, names = generate(tmp_path, "attention { target = 'sm_1', dtype = 'fp16', head_dim = 256 }", "--target", "sm_90a")
    assert all(".sm90a." in name for name in names)
    assert names


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("haed_dim = 64", "my spec.lua:5: unknown field 'haed_dim'; did you mean 'head_dim'?"),
        ("\n\ntile = { q = 128, k = 64 }", "my spec.lua:7: unknown tile field 'k'"),
        ("mask = 'casual'", "my spec.lua:5: unknown mask 'casual'; did you mean 'causal'?"),
        ("mask = causal", "my spec.lua:5: 'causal' is not defined; text needs quotes"),
        ("mask = {}", "my spec.lua:5: mask must be a value or a list"),
        ("mask = false", "my spec.lua:5: unknown mask 'false'"),
        ("stages = 2.5", "my spec.lua:5: stages is 2.5; it must be a whole number"),
        ("stages = '2'", "my spec.lua:5: stages is a string"),
        ("tile = { 128, 64 }", "my spec.lua:5: tile must be a table such as { q = 128, kv = 64 }"),
        ("tile = { q = 100 }", "my spec.lua:5: fwd-bf16-d128-none.sm90a: tile.q is 100; it must be 64, 128 or 192"),
        ("tile = { kv = 72 }", "tile.kv is 72; it must be a multiple of 16"),
        ("tile = { q = 128, kv = 256 }", "bytes of shared memory; sm_90a has 232448"),
        ("tile = { q = 192, kv = 128 }", "registers a thread; 12 warps can have 160 each"),
        ("tile = { q = 128 }, warps = 4", "warps is 4; it must be tile.q / 16 = 8"),
        ("pass = 'backward'", "my spec.lua:5: backward-bf16-d128-none.sm90a: pass 'backward' is not supported yet"),
        ("mask = 'none' stages = 2", "my spec.lua:5: '}' expected"),
    ],
)
def test_a_mistake_names_its_line_and_leaves_nothing(fields, message, tmp_path):
    assert message in generate(tmp_path, f"attention {{\n{GOOD}{fields}\n}}", status=2)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "my spec.lua: the spec has no attention"),
        ("\nattention { target = 'sm_90a', head_dim = 64 }", "my spec.lua:2: the field 'dtype' is required"),
        ("attention { target = 'sm_90b', dtype = 'bf16', head_dim = 64 }", "did you mean 'sm_90a'?"),
        ("io.open('x', 'w')", "my spec.lua:1: 'io' is not defined"),
        ("os.execute('true')", "'os' is not defined"),
        ("load('return 1')", "'load' is not defined"),
        ("math.random()", "random"),
        ("\nwhile true do end", "my spec.lua:2: more than 20 million steps"),
        ("local s = 'x' while true do s = s .. s end", "too much memory; it may use 64 MiB"),
        ("\x1bLuaT", "binary chunk"),
    ],
)
def test_what_is_not_a_spec_is_refused(text, message, tmp_path):
    assert message in generate(tmp_path, text, status=2)[0]
