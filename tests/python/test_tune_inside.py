"""Tuning from inside an application: `fk_list_candidates` and `flashkiln.tune`."""

import ctypes
import math
import re

import pytest
import torch
from support import DEVICE, ROOT, CRun, assert_accurate, command, edit, python, random_qkv, run, write_spec

import flashkiln
from flashkiln import _library as c

SIZES = {"batch": 1, "heads": 1, "q_len": 8, "kv_len": 8}
AMPERE = {"FLASHKILN_EMULATE": "sm_80"} if DEVICE == "cpu" else {"FLASHKILN_TARGET": "sm_80"}  # it has few kernels


class Candidate(ctypes.Structure):
    _fields_ = (("variant", ctypes.c_char * 160), ("pass_", ctypes.c_int64))


def candidates(runtime=c.runtime, capacity=200, **fields):
    """Return the count of all the candidates, and those that were written, each as its name and its pass."""
    problem = c.Problem(**{"size": ctypes.sizeof(c.Problem), "dtype": c.BF16, "head_dim": 128, **SIZES, **fields})
    found, count = (Candidate * (capacity + 1))(), ctypes.c_size_t()
    arguments = ctypes.byref(problem), found if capacity else None, ctypes.c_size_t(capacity), ctypes.byref(count)
    c.check(c.library.fk_list_candidates(runtime, *arguments))
    return count.value, [(item.variant.decode(), item.pass_) for item in found if item.variant]


@pytest.fixture
def runtime():
    """One with no JIT, and nothing loaded."""
    handle = ctypes.c_void_p()
    c.check(c.library.fk_runtime_create(ctypes.byref(handle)))
    yield handle
    c.library.fk_runtime_destroy(handle)


@pytest.mark.parametrize("pass_", [c.FORWARD, c.BACKWARD, c.DECODE])
def test_the_candidates_are_the_tuners(runtime, pass_, tmp_path):
    c.check(c.library.fk_jit_enable(runtime, c.JitOptions(ctypes.sizeof(c.JitOptions), nvrtc_dir=b"/nowhere")))
    spec = write_spec(tmp_path, f'dtype = "fp16", head_dim = 96, pass = "{("forward", "backward", "decode")[pass_]}"')
    tuners = re.findall(r"/([^/]+)\.cu\n", command("generate", spec, "-o", tmp_path / "out", "--candidates"))
    count, listed = candidates(runtime, dtype=c.FP16, head_dim=96, pass_=pass_)
    assert (count, sorted(listed)) == (len(tuners), sorted((name, pass_) for name in tuners))
    assert count > 5
    assert candidates(runtime, 3, dtype=c.FP16, head_dim=96, pass_=pass_) == (count, listed[:3])
    assert candidates(runtime, 0, dtype=c.FP16, head_dim=96, pass_=pass_) == (count, [])


def test_tags_and_the_problems_options_narrow_the_list():
    every = {name for name, _ in candidates(pass_=c.BACKWARD)[1]}
    fused = {name for name, _ in candidates(pass_=c.BACKWARD, variant=b"fused")[1]}
    assert fused == {name for name in every if name.endswith("-fused")} != set()
    assert {name for name, _ in candidates(pass_=c.BACKWARD, deterministic=1)[1]} == every - fused


@pytest.mark.parametrize(("q_len", "passes"), [(1, [c.DECODE, c.FORWARD]), (2000, [c.FORWARD])])
def test_decode_kernels_come_first_where_a_plan_would_take_one(q_len, passes):
    _, listed = candidates(device=2 if DEVICE == "cpu" else 0, heads=8, kv_heads=2, q_len=q_len, kv_len=32768, cached=1)
    assert list(dict.fromkeys(pass_ for _, pass_ in listed)) == passes
    assert all(name.startswith("dec-" if pass_ == c.DECODE else "fwd-") for name, pass_ in listed)


def test_a_candidate_can_be_planned_and_is_right():
    name, pass_ = candidates(head_dim=16, q_len=70, kv_len=70)[1][-1]
    inputs = random_qkv(70, 70, dim=16)
    forced = CRun(*inputs, variant=name.encode(), pass_=pass_)
    assert forced.plan.variant == name
    assert_accurate(forced(), *inputs)


def test_without_a_compiler_only_loaded_variants_are_listed(runtime, tmp_path):
    with pytest.raises(NotImplementedError, match="no variant is loaded"):
        candidates(runtime)
    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 16, family = "warp", tile = { q = 64, kv = 16 }')
    command("build", spec, "-o", tmp_path / "a.fkb")
    c.check(c.library.fk_load_bundle(runtime, bytes(tmp_path / "a.fkb")))
    loaded = "fwd-bf16-d16-none.sm90a.warp-q64-kv16-w4", c.FORWARD
    assert candidates(runtime, head_dim=16) == (1, [loaded])
    c.check(c.library.fk_jit_enable(runtime, None))
    count, listed = candidates(runtime, head_dim=16)
    assert (listed.count(loaded), len(set(listed))) == (1, count)
    assert count > 10
    c.check(c.library.fk_jit_allow(runtime, 0))
    assert candidates(runtime, head_dim=16) == (1, [loaded])


def test_a_problem_that_nothing_fits_is_refused_with_the_reason():
    with pytest.raises(NotImplementedError, match="head_dim"):
        candidates(head_dim=1000)
    with pytest.raises(NotImplementedError, match=r"q128-kv17|tile"):
        candidates(variant=b"q128-kv17")
    with pytest.raises(ValueError, match="heads is 0"):
        candidates(heads=0)
    assert c.library.fk_list_candidates(c.runtime, None, None, ctypes.c_size_t(1), None) == c.INVALID


# ---- flashkiln.tune


@pytest.fixture
def few_candidates(tmp_path):
    """The environment for overrides under which a search has only the defaults to compile."""
    for path in "families/warp/schedule.lua", "families/decode/decode.lua":
        copy = tmp_path / "overrides" / "templates" / path
        copy.parent.mkdir(parents=True)
        copy.write_text((ROOT / "templates" / path).read_text())
        edit(copy, "return tilings", "return {}")
    return AMPERE | {"FLASHKILN_OVERRIDES": str(tmp_path / "overrides")}


def test_the_winners_serve_this_process_and_are_kept_for_later_ones(few_candidates, tmp_path):
    calls = """
flashkiln.attention(x(), x(), x(), causal=True)
flashkiln.attention(x(1), x(512), x(512), causal=True)
"""
    script = f"""{calls}
kind = dict(dtype=torch.bfloat16, head_dim=16, causal=True, batch=1, heads=1)
sizes = (8, 8), (8, 8), (1, 512)
for result in flashkiln.tune(flashkiln.Problem(**kind, q_len=q, kv_len=kv) for q, kv in sizes):
    print("tuned", result.variant, result.gain >= 1, result.finished, result.problem, flush=True)
flashkiln.allow_jit(False)
print("afterwards", flush=True)
{calls}"""
    env = few_candidates | {"FLASHKILN_LOG": "1", "FLASHKILN_TUNING": str(tmp_path / "my table.tsv")}
    (tmp_path / "my table.tsv").write_text("dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n")
    output = python(script, env=env)
    winners = re.findall(r"^tuned (\S+) True True bf16, head size 16/16, mask causal", output, re.MULTILINE)
    assert [name[:3] for name in winners] == ["fwd", "dec"]
    planned = r"planned (\S+) .*a tuning row names it for this problem"
    assert re.findall(planned, output.split("afterwards")[1]) == winners
    assert re.findall(r"\t((?:fwd|dec)-\S+)", (tmp_path / "my table.tsv").read_text()) == winners


@pytest.mark.parametrize(
    ("fields", "options", "error", "message"),
    [
        ({"q_len": None}, {}, ValueError, "q_len is None; tune needs a positive batch, heads, q_len and kv_len"),
        ({"batch": 0}, {}, ValueError, "batch is 0"),
        ({"kv_heads": 3}, {}, ValueError, "kv_heads is 3; it must divide heads"),
        ({"tile": (64, 64)}, {}, ValueError, "leaves nothing to tune"),
        ({"diagonal": "left"}, {}, ValueError, "diagonal is 'left'"),
        ({"head_dim": 1000}, {}, NotImplementedError, "head_dim"),
        ({}, {"budget": math.nan}, ValueError, "budget is nan"),
        ({}, {"output": __file__}, RuntimeError, "the output exists, and is not a table"),
    ],
)
def test_bad_arguments_are_named(fields, options, error, message):
    problem = flashkiln.Problem(**{"dtype": torch.bfloat16, "head_dim": 64, **SIZES, **fields})
    with pytest.raises(error, match=message):
        flashkiln.tune([problem], **options)


def test_no_problems_give_no_results():
    assert flashkiln.tune([]) == []


def test_the_manuals_examples_fit_the_interfaces(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "tuning-inside.md").read_text()
    in_python, in_c = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "c"))
    asked = []
    monkeypatch.setattr(
        flashkiln, "tune", lambda problems: asked.extend(problems) or [flashkiln.Tuned("", "", 1, True)]
    )
    exec(in_python, {"torch": torch, "flashkiln": flashkiln})
    assert [problem.q_len for problem in asked] == [3000, 1]
    head = "#include <flashkiln.h>\n#include <stdbool.h>\ndouble time_plan(fk_plan*);\n"
    (tmp_path / "a.c").write_text(f"{head}void tune(fk_runtime* runtime, fk_problem problem) {{\n{in_c}}}")
    run("cc", "-Wall", "-Wextra", "-Werror", "-I", ROOT / "runtime" / "include", "-fsyntax-only", tmp_path / "a.c")
