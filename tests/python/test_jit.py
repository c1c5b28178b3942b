"""The examples, and the JIT as an application uses it."""

import re
import shutil

import pytest
from support import BUILD, NO_EMULATOR, ROOT, RUNNING_MEANS, SANITIZED, command, python, run

SPEC = 'attention { dtype = "bf16", head_dim = 128, mask = "causal", tile = { q = 64, kv = 16 } }'


def from_jit(cache, *arguments, status=0, **env):
    env["FLASHKILN_CACHE_DIR"] = str(cache)
    return run(BUILD / "bin" / "example_from_jit", *arguments, status=status, env=env)


def test_the_bundle_example_needs_only_the_runtime(tmp_path):
    command("build", ROOT / "specs" / "demo.lua", "-o", tmp_path / "demo.fkb")
    example = BUILD / "bin" / "example_from_bundle"
    assert run(example, tmp_path / "demo.fkb", env={"FLASHKILN_NVRTC": "/nowhere"}).endswith(RUNNING_MEANS)
    needed = {line.split()[0].split(".so")[0] for line in run("ldd", example).splitlines() if "=>" in line}
    assert needed <= {"libflashkiln", "libc", "libdl", "libpthread"} or SANITIZED


def test_the_jit_example_runs_far_from_the_checkout(tmp_path):
    for folder in ("bin", "lib"):
        shutil.copytree(BUILD / folder, tmp_path / folder)
    if (BUILD / "deps" / "nvrtc").exists():
        (tmp_path / "deps").symlink_to(BUILD / "deps")
    example, env = tmp_path / "bin" / "example_from_jit", {"FLASHKILN_CACHE_DIR": str(tmp_path / "cache")}
    assert str(ROOT) not in run("ldd", example).replace(str(tmp_path), "")
    for file in (example, tmp_path / "lib" / "libflashkiln_jit.so"):
        assert bytes(ROOT / "templates") not in file.read_bytes()
    output = run(example, cwd=tmp_path, env=env)
    assert "compiled" in output
    assert output.endswith(RUNNING_MEANS)


def test_the_libraries_export_only_the_header():
    header = (ROOT / "runtime" / "include" / "flashkiln.h").read_text()
    for library in ("libflashkiln.so", "libflashkiln_jit.so"):
        symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", BUILD / "lib" / library).split()
        assert "fk_run" in symbols
        assert [symbol for symbol in symbols if f" {symbol}(" not in header] == []


def test_the_jit_can_be_forbidden(tmp_path):
    assert "is not loaded, and FLASHKILN_JIT=0 forbids compiling" in from_jit(tmp_path, status=1, FLASHKILN_JIT="0")
    assert not list(tmp_path.iterdir())


def test_an_application_compiles_ahead_forbids_more_and_becomes_a_bundle(tmp_path):
    calls = """
flashkiln.attention(x(30), x(70), x(70), causal=True)
flashkiln.attention(x(30), x(70), x(70), causal=True, scale=2.0)
flashkiln.attention(*[x(200, 20, torch.float16)] * 3, tile=(64, 32), warps=4)
"""
    ahead = """
flashkiln.precompile([flashkiln.Problem(dtype=torch.bfloat16, head_dim=16, causal=True),
                      flashkiln.Problem(dtype=torch.float16, head_dim=20, tile=(64, 32))])
flashkiln.allow_jit(False)
print("warm", flush=True)
"""
    late = """
try: flashkiln.attention(x(), x(), x())
except NotImplementedError as error: print(error)
"""
    record = tmp_path / "what ran é"
    env = {"FLASHKILN_LOG": "1", "FLASHKILN_CACHE_DIR": str(tmp_path / "cache"), "FLASHKILN_TUNING": "0"}
    before, after = python(ahead + calls + late, env=env | {"FLASHKILN_RECORD": str(record)}).split("warm\n")
    # The first problem has four forward and two decode kernels.
    assert (before.count("compiled "), after.count("compiled ")) == (7, 0)
    assert "30 queries, 70 keys, heads 1/1: it is the best ranked of the 4 variants that fit" in after
    assert re.search(r"planned fwd-fp16-d24-none\S+-q64-kv32-\S+ for .*: it was forced", after)
    assert "is not loaded, and the program forbids compiling" in after
    assert record.read_text().count("\t30\t70\t") == 1

    assert command("build", record, "-o", tmp_path / "app.fkb").count("\nfwd-") == 2
    alone = env | {"FLASHKILN_NVRTC": "/nowhere", "FLASHKILN_JIT": "0"}
    again = python(f"flashkiln.load_bundle({str(tmp_path / 'app.fkb')!r})" + calls, env=alone)
    assert re.findall(r"planned \S+", again) == re.findall(r"planned \S+", after)


def test_a_recorded_c_program_then_runs_on_the_runtime_alone(tmp_path):
    for _ in range(2):
        first = from_jit(tmp_path / "cache", FLASHKILN_RECORD=str(tmp_path / "used.tsv"))
    assert (tmp_path / "used.tsv").read_text().count("fwd-") == 1
    command("build", tmp_path / "used.tsv", "-o", tmp_path / "used.fkb")
    assert run(BUILD / "bin" / "example_from_bundle", tmp_path / "used.fkb") in first


def test_a_forced_tiling_does_not_become_the_default():
    script = "for tile in ((64, 16), None): flashkiln.attention(x(300), x(300), x(300), tile=tile)"
    forced, chosen = re.findall(r"planned (\S+)", python(script, env={"FLASHKILN_LOG": "1"}))
    assert "-q64-kv16-" in forced
    assert chosen != forced


def test_a_mistake_in_spec_text_names_its_line(tmp_path):
    assert "the argument:2: unknown field 'dtpye'" in from_jit(tmp_path, "attention {\n dtpye = 'bf16' }", status=1)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_a_missing_driver_is_named(tmp_path):
    assert "the NVIDIA driver is not installed: libcuda.so.1" in from_jit(tmp_path, status=1, **NO_EMULATOR)
    assert "driver is not installed" in command("check", ROOT / "specs" / "demo.lua", status=1, env=NO_EMULATOR)
