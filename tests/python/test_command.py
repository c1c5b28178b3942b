"""The flashkiln command."""

import filecmp
import re
import shutil

import pytest
from support import BUILD, DEVICE, EMULATOR, NO_EMULATOR, ROOT, command, edit, full_disk, run, write_spec

SMALL = 'dtype = "bf16", head_dim = 16, tile = { q = 64, kv = 16 }, stages = 2'
NAME = "fwd-bf16-d16-none.sm90a.wgmma-q64-kv16-s2"
PROBLEM = ("--dtype", "bf16", "--head-dim", 16, "--batch", 1, "--heads", 2, "--q-len", 100)
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path, SMALL)


@pytest.fixture
def folder(spec, tmp_path):
    command("generate", spec, "-o", tmp_path / "my kernels é")
    return tmp_path / "my kernels é"


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_generated_has_not_drifted(tmp_path):
    command("generate", ROOT / "specs" / "exemplars.lua", "-o", tmp_path, env={"FLASHKILN_TUNING": "0"})
    names = files_in(tmp_path)
    advice = "run: cmake --build build --target regenerate"
    assert names == files_in(ROOT / "generated"), advice
    assert filecmp.cmpfiles(tmp_path, ROOT / "generated", names, shallow=False)[0] == names, advice


@needs_nvcc
def test_nvcc_compiles_generated_source_as_it_is(folder, spec, tmp_path):
    run("nvcc", "-cubin", "-arch=sm_90a", folder / f"{NAME}.cu", "-o", tmp_path / "kernel.cubin")
    assert " nvcc 1" in command("build", spec, "-o", tmp_path / "a.fkb", "--nvcc", env=NO_EMULATOR)


def test_generating_again_keeps_edits_and_drops_what_is_stale(folder, spec):
    source = folder / f"{NAME}.cu"
    stamp = source.stat().st_mtime_ns
    command("generate", spec, "-o", folder)
    assert source.stat().st_mtime_ns == stamp

    edit(source, "Attention forward", "My attention")
    assert "has edits that would be lost" in command("generate", spec, "-o", folder, status=2)
    assert "My attention" in source.read_text()
    command("generate", spec, "-o", folder, "--force")
    assert "My attention" not in source.read_text()

    (folder / "notes.txt").touch()
    command("generate", write_spec(spec.parent, SMALL.replace("bf16", "fp16")), "-o", folder)
    assert [name for name in files_in(folder) if "bf16" in name] == []
    assert "notes.txt" in files_in(folder)


def test_a_folder_is_built_with_its_edits(folder, tmp_path):
    edit(folder / "work" / "mask.cuh", ": columns; }", ": columns - 1; }")
    command("build", folder, "-o", tmp_path / "edited.fkb")
    output = command("check", tmp_path / "edited.fkb", status=1)
    assert f"--variant {NAME} --case 'one key'" in output


def test_a_failed_build_names_the_line_and_keeps_the_old_bundle(folder, tmp_path):
    bundle = tmp_path / "out" / "a.fkb"
    command("build", folder, "-o", bundle, env=NO_EMULATOR)
    old = bundle.read_bytes()
    edit(folder / "work" / "mask.cuh", ": columns; }", ": key_count; }")
    assert re.search(r"mask.cuh\(\d+\).*key_count", command("build", folder, "-o", bundle, status=1, env=NO_EMULATOR))
    assert bundle.read_bytes() == old
    assert files_in(bundle.parent) == ["a.fkb"]


def test_a_full_disk_or_a_kill_keeps_the_old_bundle(spec, tmp_path):
    bundle = tmp_path / "out" / "a.fkb"
    command("build", spec, "-o", bundle, env=NO_EMULATOR)
    old = bundle.read_bytes()
    arguments = "build", write_spec(tmp_path, SMALL + ', mask = "causal"'), "-o", bundle
    assert "cannot write" in command(*arguments, status=1, env=NO_EMULATOR, **full_disk(len(old) // 2))
    assert files_in(bundle.parent) == ["a.fkb"]
    run(
        "timeout",
        "-s",
        "KILL",
        "--foreground",
        "0.1",
        BUILD / "bin" / "flashkiln",
        *arguments,
        status=137,
        env=NO_EMULATOR,
    )
    assert bundle.read_bytes() == old


def test_a_missing_compiler_is_named_and_leaves_nothing(spec, tmp_path):
    arguments = "build", spec, "-o", tmp_path / "a.fkb"
    assert "FLASHKILN_NVRTC is '/no/nvrtc.so'" in command(
        *arguments, status=1, env=NO_EMULATOR | {"FLASHKILN_NVRTC": "/no/nvrtc.so"}
    )
    other = {"FLASHKILN_NVRTC": str(BUILD / "lib" / "libflashkiln.so")}
    assert "is not NVRTC" in command(*arguments, status=1, env=NO_EMULATOR | other)
    assert "cannot run nvcc" in command(*arguments, "--nvcc", status=1, env=NO_EMULATOR | {"PATH": str(tmp_path)})
    assert files_in(tmp_path) == ["spec.lua"]


def test_builds_are_reproducible_and_line_info_is_kept_on_request(tmp_path):
    spec = write_spec(tmp_path, SMALL + ', mask = { "none", "causal" }')
    for name, flags in {"one": ["-j1"], "two": ["-j", 2], "lines": ["--line-info"]}.items():
        command("build", spec, "-o", tmp_path / name, *flags, env=NO_EMULATOR)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    assert b"softmax.cuh" in (tmp_path / "lines").read_bytes()
    assert b"softmax.cuh" not in (tmp_path / "one").read_bytes()


def test_serialised_and_spilling_variants_are_reported(tmp_path):
    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 64, tile = { q = 192, kv = 144 }')
    folder, bundle = tmp_path / "generated", tmp_path / "a.fkb"
    assert "ranked last" in command("build", spec, "-o", bundle, env=NO_EMULATOR)
    command("generate", write_spec(tmp_path, SMALL), "-o", folder)
    edit(
        folder / f"{NAME}.cu",
        "    wgmma_wait<PENDING>();",
        "    scores.value[0] += 1.f;\n    pin(scores.value);\n    wgmma_wait<PENDING>();",
    )
    assert "is serialised" in command("build", folder, "-o", tmp_path / "b.fkb", "--strict", status=1, env=NO_EMULATOR)
    assert not (tmp_path / "b.fkb").exists()


def test_an_array_in_local_memory_counts_as_a_spill(spec, tmp_path):
    command("generate", spec, "-o", tmp_path / "generated")
    local = "volatile u32 own[32] = {}; own[args.tiles % 32] = 1; if (own[args.heads % 32] > 1) return;"
    edit(tmp_path / "generated" / f"{NAME}.cu", "  sync_cta();", f"{local} sync_cta();")
    output = command("build", tmp_path / "generated", "-o", tmp_path / "a.fkb", env=NO_EMULATOR)
    assert re.search(r" 128 .*spills", output)


def test_a_gpus_bundle_is_inspected_and_checked_without_a_gpu(spec, tmp_path):
    bundle = tmp_path / "a.fkb"
    command("build", spec, "-o", bundle, env=NO_EMULATOR)
    assert re.search(rf"{NAME} +\d+ +\d{{5}} +0 +NVRTC 1", command("inspect", bundle))
    assert "1 passed" in command("check", bundle, env=EMULATOR)
    bundle.write_bytes(bundle.read_bytes()[:-1])
    assert "damaged" in command("inspect", bundle, status=2)


@pytest.mark.parametrize(
    ("target", "flags", "passes"),
    [
        ("sm_90a", "--q-len 1", ["fwd"]),
        ("sm_90a", "--q-len 1 --cached", ["dec"]),
        ("sm_90a", "--q-len 1 --cached --batch 200 --kv-len 500", ["fwd"]),
        ("sm_90a", "--q-len 1 --cached --batch 200 --kv-len 500 --k-dtype e4m3", ["dec"]),
        ("sm_90a", "--q-len 500 --cached --packed", ["fwd"]),
        ("sm_80", "--q-len 1", ["dec"]),
        ("sm_80", "--q-len 500 --cached --packed", ["fwd", "dec"]),
        ("sm_80", "--q-len 1 --cached --batch-invariant", ["fwd"]),
    ],
)
def test_explain_marks_as_chosen_what_will_run(target, flags, passes):
    problem = f"--dtype bf16 --head-dim 64 --batch 2 --heads 8 --kv-heads 2 --kv-len 4096 {flags}".split()
    assert re.findall(r"^  (\w+)-\S+ +chosen", command("explain", "--target", target, *problem), re.MULTILINE) == passes


@pytest.mark.parametrize(
    ("dim", "batch", "heads", "kv_heads", "tokens", "tiling"),
    [
        (64, 108, 64, 8, 189, "q192-kv64-s4"),  # blocks of 128 would pad these rows
        (256, 1, 16, 2, 1210, "q64-kv64-s2"),  # taller tiles would all be split, and wide parts are slow to join
    ],
)
def test_short_causal_problems_get_the_tiling_measured_fastest(dim, batch, heads, kv_heads, tokens, tiling):
    sizes = "--head-dim", dim, "--batch", batch, "--heads", heads, "--kv-heads", kv_heads
    sizes += "--q-len", tokens, "--kv-len", tokens
    output = command("explain", "--target", "h100", "--dtype", "bf16", "--mask", "causal", *sizes, env=NO_EMULATOR)
    assert re.search(r"wgmma-(\S+) +chosen", output)[1] == tiling


def test_explain_says_why_not_the_others(tmp_path):
    spec = write_spec(tmp_path, 'dtype = { "fp16", "bf16" }, head_dim = 128, tile = { q = { 64, 192 }, kv = 64 }')
    problem = "explain", spec, "--target", "sm_90a", "--dtype", "bf16", "--head-dim", 128
    long = command(*problem, "--q-len", 16384, env=NO_EMULATOR)
    assert re.search(r"bf16.*q192\S+ +chosen", long)
    assert re.search(r"bf16.*q64\S+ +no faster", long)
    assert "refused: dtype is bf16; it must be fp16" in long
    assert re.search(r"q64\S+ +chosen", command(*problem, "--q-len", 64, "--kv-len", 4096, env=NO_EMULATOR))
    assert "mask is causal; it must be none" in command(*problem, "--mask", "causal", status=2, env=NO_EMULATOR)


def test_bench_reports_the_error_and_on_a_gpu_the_share_of_peak(spec):
    output = command("bench", spec, *PROBLEM)
    error, tolerance = map(float, re.search(rf"\* {NAME} +(\S+) +(\S+)", output).groups())
    assert 0 < error <= tolerance
    assert ("of peak" if DEVICE == "cuda" else "Nothing was timed") in output


def test_targets_say_how_far_they_were_verified():
    assert re.search(r"sm_90a +H100.*wgmma.*run on its own GPU", command("targets"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: flashkiln COMMAND"),
        (["biuld"], "unknown command 'biuld'; did you mean 'build'?"),
        (["build", "a.lua"], "usage: flashkiln build"),
        (["build", "missing.lua", "-o", "a.fkb"], "cannot read missing.lua"),
        (["build", "spec.lua", "-o", "spec.lua"], "would overwrite its input"),
        (["build", "spec.lua", "-o", "a.fkb", "-j", "many"], "--jobs is 'many'"),
        (["build", "spec.lua", "-o", "a.fkb", "--target", "sm_12"], "unknown target 'sm_12'"),
        (["build", ".", "-o", "a.fkb"], "holds no .launch file"),
        (["generate", "spec.lua", "-o"], "--output needs a value"),
        (["generate", "spec.lua", "-o", "out", "--fast"], "unknown flag '--fast'"),
        (["cache", "claer"], "unknown action 'claer'; did you mean 'clear'?"),
        (["tune", "spec.lua", "--head_dim", "64"], "unknown flag '--head_dim'; did you mean '--head-dim'?"),
        (["inspect", "spec.lua"], "not a flashkiln bundle"),
        (["check", "spec.lua", "--case", "nothing"], "unknown case 'nothing'"),
        (["explain", "--target", "sm_90a"], "--dtype and --head-dim are required"),
        (["explain", "--target", "sm_90a", "--dtype", "int3", "--head-dim", "64"], "--dtype: unknown dtype 'int3'"),
        (["explain", "--target", "sm_90a", "--dtype", "bf16", "--head-dim", "100"], "head_dim is 100"),
    ],
)
def test_bad_input_has_status_2_and_leaves_nothing(arguments, message, spec):
    assert message in command(*arguments, status=2, cwd=spec.parent)
    assert files_in(spec.parent) == ["spec.lua"]
