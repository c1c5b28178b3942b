"""Mask and score functions in specs: their tracing, their bounds, and their way through C and the commands."""

import ctypes
import random
import re
import shutil

import pytest
import torch
from reference import assert_sequence_accurate
from support import DEVICE, NO_EMULATOR, ROOT, SWEEP_CASES, CInput, CRun, command, integers, needs_full, random_qkv, run

from flashkiln import _library as c

KIND = 'target = "sm_90a", dtype = "bf16", head_dim = 32'
INPUTS = 'local steps, reach = tensor("steps", "int32", 1), scalar("reach", "int32")\n'
WINDOW = "mask = function(b, h, q, k) return k <= q and q - k < reach or steps[k] > 8 end"
BOTH = f"{WINDOW}, score = function(s, b, h, q, k) return 4 * tanh(s / 4) + (k - q) % 5 / (h + 2) end"


def spec_of(folder, *blocks):
    (folder / "spec.lua").write_text(INPUTS + "".join(f"attention {{ {KIND}, {block} }}\n" for block in blocks))
    return folder / "spec.lua"


# ---- Random masks against brute force

STEPS = [i // 23 - 3 + (i == 40) * 50 for i in range(100)]
TILES = [(q, k, size) for size in (1, 4, 16) for q in range(-16, 48, size) for k in range(0, 64, size)]
NAMES = {"reach": 21, "b": 0, "h": 0, "eq": lambda a, b: a == b, "clamp": lambda x, low, high: min(max(x, low), high)}


class Steps:
    def __getitem__(self, index):
        return STEPS[min(max(index + len(STEPS) * (index < 0), 0), len(STEPS) - 1)]


def random_integer(rng, depth):
    """An expression that means the same in Lua and in Python."""
    if not depth:
        return rng.choice(["q", "k", "q", "k", "reach", f"({rng.randint(-40, 40)})"])
    a, b = random_integer(rng, depth - 1), random_integer(rng, rng.randrange(depth))
    divisor = rng.choice(["(-7)", "(-1)", "3", "16", "reach", f"({b} % 9 + 1)", f"(-1 - {b} % 5)"])
    forms = f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} // {divisor}", f"{a} % {divisor}", f"abs({a})", f"-{a}"
    forms += f"min({a}, {b})", f"max({a}, {b})", f"clamp({a}, -5, 9)", f"steps[{a}]", f"{a} & {b}", f"~{a}"
    return f"({rng.choice(forms)})"


def random_test(rng, depth):
    if depth:
        a, b = random_test(rng, depth - 1), random_test(rng, rng.randrange(depth))
        return rng.choice([f"({a} and {b})", f"({a} or {b})", f"(not {a} or {b})"])
    a, b = random_integer(rng, 2), random_integer(rng, 1)
    return rng.choice([f"({a} < {b})", f"({a} >= {b})", f"eq({a}, {b})", f"({a} / 2 <= {b})"])


HARNESS = """
#include <cstdio>
#include "features/functions/summary.cuh"
int STEPS[] = {%s}, summary[4 * functions::LEAVES];
template <class Mask, class Arguments>
void print(const Arguments& args) {
  for (int q = -16; q < 48; q++) for (int k = 0; k < 64; k++) putchar('0' + Mask::shows(args, 0, 0, q, k, q - k));
  putchar(' ');
  for (int size = 1; size <= 16; size *= 4) for (int q = -16; q < 48; q += size) for (int k = 0; k < 64; k += size) {
    const auto bounds = Mask::bounds(args, 0, 0, {q, q + size - 1}, {k, k + size - 1});
    putchar('0' + bounds.low + bounds.high);
  }
  putchar(10);
}
void summarise() {
  const functions::Summary made{summary, 2};
  for (int level = 0; level < 6; level++) for (int i = 0; i < 100; i++) {
    functions::Bounds& node = made.at(level, i >> 2 >> level);
    node = i %% (4 << level) ? joined(node, STEPS[i]) : STEPS[i];
  }
}
"""


def classify_on_host(folder, masks):
    """Compile each mask's generated code. Returns its bit for each score, and 0, 1 or 2 for each tile's class."""
    blocks = (f'name = "m{i}", head_dim = 128, mask = function(b, h, q, k) return {x} end' for i, x in enumerate(masks))
    command("generate", spec_of(folder, *blocks), "-o", folder / "out", env=NO_EMULATOR)
    source, calls = HARNESS % ", ".join(map(str, STEPS)), [""] * len(masks)
    for path in (folder / "out").glob("*.launch"):
        text, i = re.search(r'functions "(.*name m(\d+))"', path.read_text()).groups()
        if calls[int(i)]:
            continue
        values = {
            "reach": "int X = 21;",
            "steps": "int *X = STEPS, X_size0 = 100, X_stride0 = 1, *X_summary = summary, X_leaf_log2 = 2;",
        }
        names = dict.fromkeys(re.findall(r"(?:scalar|load) (\w+)", text))
        fields = "".join(values[name].replace("X", f"input{n}") for n, name in enumerate(names))
        code = re.search(r"struct Mask \{.*?\n\};", path.with_suffix(".cu").read_text(), re.DOTALL)[0]
        source += f"namespace functions::m{i} {{ struct Arguments {{ {fields} }};\n{code} }}\n"
        calls[int(i)] = f"print<functions::m{i}::Mask>(functions::m{i}::Arguments());"
    (folder / "main.cpp").write_text(f"{source}int main() {{ summarise(); {''.join(calls)} }}\n")
    return output_on_host(folder)


def output_on_host(folder):
    """Compile main.cpp with the generated folder `out`, and return the words of each line that it prints."""
    for header in (folder / "out" / "ptx").iterdir():
        header.write_text('#include "ptx.h"\n')
    for name in ("summary", "bounds", "operators"):
        shutil.copy(ROOT / f"templates/features/functions/{name}.cuh", folder / "out/features/functions")
    includes = "-I", folder / "out", "-I", ROOT / "tests/emulator/include"
    checks = "-fsanitize=undefined", "-fno-sanitize-recover"
    run("c++", "-std=c++17", *checks, *includes, folder / "main.cpp", "-o", folder / "main")
    return [line.split() for line in run(folder / "main").splitlines()]


def true_classes(bits):
    rows = [bits[64 * row : 64 * row + 64] for row in range(64)]
    found = ({bit for row in rows[q + 16 : q + 16 + size] for bit in row[k : k + size]} for q, k, size in TILES)
    return "".join(str(int(min(seen)) + int(max(seen))) for seen in found)


def test_integer_division_rounds_down_at_the_extremes(tmp_path):
    numbers = [-(2**31), -(2**31) + 1, -(2**30), -7, -2, -1, 0, 1, 2, 7, 2**30, 2**31 - 2, 2**31 - 1]
    command("generate", spec_of(tmp_path, f"head_dim = 128, {WINDOW}"), "-o", tmp_path / "out", env=NO_EMULATOR)
    (tmp_path / "main.cpp").write_text(
        f"""#include <cstdio>
        #include "features/functions/operators.cuh"
        int main() {{
          const int numbers[] = {{{", ".join(map(str, numbers))}}};
          for (int a : numbers)
            for (int b : numbers) printf("%d %d\\n", functions::floor_div(a, b), functions::mod(a, b));
        }}"""
    )
    exact = (divmod(a, b) if b else (0, 0) for a in numbers for b in numbers)
    assert output_on_host(tmp_path) == [[str((x + 2**31) % 2**32 - 2**31) for x in pair] for pair in exact]


def test_random_masks_and_their_tiles_agree_with_brute_force(tmp_path):
    rng = random.Random(0)
    tight = ["k <= q and q - k < reach", "eq(q // 16, k // 16) or k < 4", "abs(q % 32 - k % 32) < 5", "steps[k] > 40"]
    masks = tight + [random_test(rng, 2) for _ in range(40)]
    for mask, (bits, classes) in zip(masks, classify_on_host(tmp_path, masks), strict=True):
        shows = eval(f"lambda q, k: {mask}", NAMES | {"steps": Steps()})
        assert bits == "".join(str(int(shows(q, k))) for q in range(-16, 48) for k in range(64)), mask
        exact = true_classes(bits)
        assert all(found in ("1", true) for found, true in zip(classes, exact, strict=True)), mask
        assert mask not in tight or classes == exact, mask


# ---- Refusals


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return (q - k) % 4 == 0", r"cannot compare a traced value with a number; write eq\(x, 0\)"),
        ("return 1 << 20 ~= k", "`==` and `~=`"),
        ("return reach == 0 or k <= q", "`==` and `~=`"),
        ("return ({ [7] = true })[k]", "cannot index a Lua table"),
        ("while q > 0 do q = q - 1 end return true", "a loop cannot end on a value that is traced"),
        ("for _ = 1, q do end", "'for' limit.*traced number"),
        ("while true do end", "does a loop never end"),
        ("for _ = 1, 600 do q = q + k end return q > 0", "over 512 nodes"),
        ("for _ = 1, 1e6 do q = q + k end return q > 0", "over 4096 operations"),
        ("for i = 1, 9 do k = q % (i + 1) > 0 and k + i or k end return k > 0", "over 256 paths"),
        ("return math.sin(q) > 0", "'sin'.*traced number"),
        ("return sin(q) > 0", "'sin' is not defined"),
        ("return min(q, k, 5) > 0", "min takes two numbers"),
        ("return log(q, 2) > 0", "log takes one number"),
        ("return q - k", "true or false, not a number"),
        ("return q < 1 << 40", "32 bits"),
        ("return q < steps", "needs 1 indices"),
        ("return q < #steps", "pass it as a scalar"),
        ("return q[1]", "only a tensor can be indexed"),
        ("return q < 'x'", "not a string"),
        ("return steps[q / 2] > 0", "integers, not floats"),
        ("""return scalar('a"b', 'int32') > 0""", "letters, digits or underscores"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(body, message, tmp_path):
    spec = spec_of(tmp_path, f"mask = function(b, h, q, k) {body} end")
    assert re.search(rf"spec\.lua:2: .*{message}", command("generate", spec, "-o", tmp_path / "out", status=2))


def test_a_spec_with_functions_keeps_the_meaning_of_its_other_comparisons(tmp_path):
    checks = r"""
assert(1 == 1.0 and "a" ~= "b" and nil == nil and {} ~= {} and not (nil == false) and 1 + 1 == 4 // 2 == true)
assert(#"==" == 2 and #'\'~=' == 3 and #[==[]]==x]==] == 5 and steps ~= nil and steps == steps) -- it's a==b
--[[ " ]] assert(6 & 3 == 2 and 1 | 2 == 3 and "a" .. "b" == "ab" and -1 == -1)
"""
    spec = spec_of(tmp_path, "mask = function(b, h, q, k) return k == reach or q ~= k and steps[q] == steps[k] end")
    spec.write_text(spec.read_text() + checks)
    command("generate", spec, "-o", tmp_path / "out")
    assert next((tmp_path / "out").glob("*.launch")).read_text().count("; eq ") == 3


def test_a_users_names_stay_out_of_the_kernels(tmp_path):
    command("generate", spec_of(tmp_path, f'name = "my_window", {WINDOW}'), "-o", tmp_path / "out")
    code = "".join(re.sub(r"//.*", "", path.read_text()) for path in (tmp_path / "out").glob("*.cu"))
    assert "input1" in code
    assert not re.search(r"my_window|\breach\b|\bsteps\b", code)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a mask nor a score"),
        ("q; lt 0 1; mask 1", "an earlier node"),
        ("q; sin 0; score 1", "'sin 0': that is no operator"),
        ("s; q; lt 0 1; mask 2", "cannot read the score"),
        ("q; load a int32 0; load a fp32 0; score 2", "another dtype"),
        ("q; load a int32 0; score 1; learn a", "only a tensor of floats"),
        ('q; score 0; name a"', "the byte 34"),
    ],
)
def test_a_malformed_graph_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        c.define_functions(text)


# ---- Every family


@pytest.mark.parametrize(
    "fields",
    [
        'pass = "backward", family = "warp", dq = "swept"',
        'pass = "decode", cached = true, tile = { q = 16 }',
        *(
            pytest.param(fields, marks=needs_full)
            for fields in (
                'pass = { "forward", "backward" }, family = { "wgmma", "warp", "fma" }, packed = true,'
                + ' within = "window"',
                'family = { "wgmma", "warp" }, cached = true, k_dtype = "e4m3", holes = true, sinks = true',
                'pass = { "forward", "backward" }, within = "custom_causal", dropout = true, bias = true',
                'family = { "wgmma", "warp" }, head_dim = 320, v_head_dim = 256, latent = true',
                'dtype = "e4m3", head_dim = 64',
            )
        ),
    ],
)
def test_functions_pass_check(fields, tmp_path):
    assert re.search(
        r"[1-9]\d* passed, 0 failed", command("check", spec_of(tmp_path, f"{BOTH}, {fields}"), *SWEEP_CASES)
    )


@pytest.mark.parametrize("fields", ["tile = { q = 192, kv = 64 }", 'tile = { q = 128, kv = 64 }, k_dtype = "e4m3"'])
def test_the_most_gates_fit_beside_a_mask_functions_queue(fields, tmp_path):
    spec = spec_of(tmp_path, f'{WINDOW}, family = "wgmma", cached = true, stages = 8, {fields}')
    assert re.search(r"ok +\S+-s8", command("check", spec, "--variant", "wgmma", "--case", "one key"))


@needs_full
def test_the_gallery_passes_check(tmp_path):
    small = (ROOT / "specs" / "functions.lua").read_text().replace('"bf16", 128', '"bf16", 72')
    (tmp_path / "gallery.lua").write_text(small)
    assert re.search(r"\d\d passed, 0 failed", command("check", tmp_path / "gallery.lua", *SWEEP_CASES))


# ---- From C


def find_functions(name):
    found = ctypes.c_int64()
    c.check(c.library.fk_find_functions(c.runtime, name, ctypes.byref(found)))
    return found.value


def run_with_inputs(call, *inputs):
    args, array = c.HelperArgs(), (CInput * len(inputs))(*inputs)
    ctypes.memmove(ctypes.byref(args), ctypes.byref(call.args), ctypes.sizeof(call.args))
    args.size, args.inputs, args.input_count = ctypes.sizeof(args), ctypes.addressof(array), len(inputs)
    c.check(c.library.fk_run(call.plan.handle, bytes(args)))


def test_a_c_program_finds_functions_in_a_bundle_and_binds_inputs_by_name(tmp_path):
    command("build", spec_of(tmp_path, f'name = "from_c", {WINDOW}, tile = {{ q = 64 }}'), "-o", tmp_path / "a.fkb")
    with pytest.raises(ValueError, match="no functions named 'from_c'"):
        find_functions(b"from_c")
    c.check(c.library.fk_load_bundle(c.runtime, bytes(tmp_path / "a.fkb")))
    q, k, v = random_qkv(200, 200, dim=32)
    call, steps = CRun(q, k, v, functions=find_functions(b"from_c")), integers([0] * 150 + [9])
    reach, table = (b"reach", 30), (b"steps", 0, steps.data_ptr(), (151,), (1,))
    run_with_inputs(call, table, (b"unread",), reach)
    keys = torch.arange(200, device=DEVICE)
    lead = keys.view(-1, 1) - keys
    assert_sequence_accurate(call.out[0], call.lse[0], q[0], k[0], v[0], mask=(lead >= 0) & (lead < 30) | (keys >= 150))

    for inputs, message in (
        ([reach], "read 'steps', which args.inputs lacks"),
        ([table, (b"reach", 0.5)], "'reach': its value is 0.5, which is no int32"),
        ([reach, (b"steps", 0, 0, (1,))], "'steps': its data is"),
        ([reach, (*table[:3], (0,))], "axis 0 has the size 0"),
        ([reach, (*table[:4], (2**30,))], r"the most is 2\^31"),
    ):
        with pytest.raises(ValueError, match=message):
            run_with_inputs(call, *inputs)
    with pytest.raises(ValueError, match="the plan has no functions"):
        run_with_inputs(CRun(q, k, v), reach)
    with pytest.raises(NotImplementedError, match="the functions 5 are not known"):
        CRun(q, k, v, functions=5)


def test_a_window_on_a_million_tokens_needs_under_64_mib():
    window = c.define_functions("q; k; sub 0 1; int 1024; lt 2 3; le 1 0; and 4 5; mask 6")
    sizes = {"batch": 1, "heads": 16, "q_len": 2**20, "kv_len": 2**20, "head_dim": 128}
    problem, needed = c.Problem(ctypes.sizeof(c.Problem), dtype=c.BF16, functions=window, **sizes), ctypes.c_size_t()
    c.check(c.library.fk_workspace_bound(c.runtime, ctypes.byref(problem), ctypes.byref(needed)))
    assert needed.value < 64 << 20


@needs_full
def test_functions_are_tuned_and_their_rows_steer_a_build(tmp_path):
    spec = spec_of(tmp_path, f'{WINDOW}, family = "warp", tile = {{ q = {{ 16, 32 }}, kv = 32 }}, warps = 1')
    sizes = "--batch", 1, "--heads", 1, "--q-len", 40
    command("tune", spec, *sizes, "-o", tmp_path / "t.tsv")
    winner = re.search(r"fwd-\S+-fn\w+\.\S+", (tmp_path / "t.tsv").read_text())[0]
    assert winner in command(
        "build", spec_of(tmp_path, WINDOW), "--tuning", tmp_path / "t.tsv", "-o", tmp_path / "a.fkb"
    )
    assert "give the spec or the bundle" in command("build", tmp_path / "t.tsv", "-o", tmp_path / "b.fkb", status=2)
