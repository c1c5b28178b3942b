"""Specs: what they expand to, and what their mistakes say."""

import pytest
from support import command

GOOD = 'target = "sm_90a",\ndtype = "bf16",\nhead_dim = 128,\n'


def generate(folder, text, *flags, status=0):
    (folder / "my spec.lua").write_bytes(text if isinstance(text, bytes) else text.encode())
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
        ("DType = 'fp16'", "the field 'dtype' is there twice"),
        ("stages = 2.5", "my spec.lua:5: stages is 2.5; it must be a whole number"),
        ("stages = '2'", "my spec.lua:5: stages is a string"),
        ("tile = { 128, 64 }", "my spec.lua:5: tile must be a table such as { q = 128, kv = 64 }"),
        ("tile = { q = 100 }", "my spec.lua:5: fwd-bf16-d128-none.sm90a: tile.q is 100; it must be 64, 128 or 192"),
        ("tile = { kv = 72 }", "tile.kv is 72; it must be a multiple of 16"),
        ("tile = { q = 128, kv = 256 }", "bytes of shared memory; sm_90a has 232448"),
        ("tile = { q = 192, kv = 128 }", "registers a thread; 12 warps can have 160 each"),
        ("tile = { q = 128 }, warps = 4", "warps is 4; it must be tile.q / 16 = 8"),
        ("tree = true", "my spec.lua:5: fwd-bf16-d128-none-tree.sm90a: tree needs mask 'causal' or 'window'"),
        ("dropout = 0.1", "my spec.lua:5: dropout is a number; it must be true or false"),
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
        ("while true do pcall(function() while true do end end) end", "more than 20 million steps"),
        (
            "local T = 0 local s = ('x'):rep(99999) while true do pcall(function() T = { T, s .. 'y' } end) end",
            "too much memory",
        ),
        ("local s = ('x'):rep(999999) while true do s:upper() end", "more than 1 s of work"),
        ("local s = (''):rep(1e18)", "my spec.lua:1: this call of string.rep is too large"),
        ("local s = ('a'):rep(300):find(('a*'):rep(20) .. 'b')", "this call of string.find is too large"),
        ("table.move({}, 1, 1 << 60, 1)", "this call of table.move is too large"),
        ("for i = 1, 1e6 do attention { target = 'h100', dtype = 'bf16', head_dim = 8 } end", "more than 5000"),
        (f"t = {{{1000 * '8,'}}} attention {{ target = 9.0, dtype = 'bf16', head_dim = t, warps = t }}", "than 5000"),
        ("pcall(attention, { dtype = 'bf61' })", "my spec.lua:1: the field 'target' is required"),
        ("attention { target = 'my spec.lua', dtype = 'bf16', head_dim = 8 }", "unknown target 'my spec.lua'"),
        ("attention { target = 'h1000', dtype = 'bf16', head_dim = 8 }", "did you mean 'H100'?"),
        ("attention { target = 'a100; h100', dtype = 'bf16', head_dim = 8 }", "is separated by ';'; a list is written"),
        ("attention { target = \u201csm_80\u201d }", "use plain quotes"),
        pytest.param(2**20 * " " + "\n", "my spec.lua: it must have at most 1 MiB", id="too long"),
    ],
)
def test_what_is_not_a_spec_is_refused(text, message, tmp_path):
    assert message in generate(tmp_path, text, status=2)[0]


CLEAN = """attention {
  target = { "sm_86", "sm_90a" },
  dtype = { "fp16", "bf16" },
  head_dim = 64, mask = "causal",
}
"""


@pytest.mark.parametrize(
    "changes",
    [
        {"attention": "\ufeffattention", "\n": "  \r\n\r\n"},
        {"\n": " -- a note\r"},
        {"sm_86": "SM86", "sm_90a": "SM_90a", "bf16": "BF16", "causal": "Causal ", "attention": "Attention"},
        {'"sm_86"': "8.6", "sm_90a": "9.0", "fp16": "float16", "bf16": "torch.bfloat16", "head_dim": "HEAD_DIM"},
        {"sm_86": "NVIDIA GeForce RTX 3090", "sm_90a": "h100", "fp16": "half", "bf16": "bfloat16"},
        {'"sm_86"': '("gpu sm_86"):match("%s(%S+)$")', '"causal"': 'select(2, pcall(string.lower, "CAUSAL"))'},
    ],
)
def test_a_spec_means_the_same_however_it_is_spelt(changes, tmp_path):
    text = CLEAN
    for old, new in changes.items():
        text = text.replace(old, new)
    folders = tmp_path / "clean", tmp_path / "as saved é"
    for folder, spelling in zip(folders, (CLEAN, text), strict=True):
        folder.mkdir()
        generate(folder, spelling)
    assert (folders[0] / "out" / "manifest.txt").read_text() == (folders[1] / "out" / "manifest.txt").read_text()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named(encoding, tmp_path):
    assert "my spec.lua: it is UTF-16; save it as UTF-8" in generate(tmp_path, CLEAN.encode(encoding), status=2)[0]


def test_lines_are_counted_in_a_windows_file(tmp_path):
    text = CLEAN.replace("causal", "casual").replace("\n", "\r\n")
    assert "my spec.lua:4: unknown mask" in generate(tmp_path, "\ufeff" + text, status=2)[0]
