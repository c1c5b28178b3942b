"""The examples, the JIT and its cache."""

import shutil
import subprocess

import pytest
from support import BUILD, NO_EMULATOR, ROOT, command, run

RUNNING_MEANS = "gave 1 1.5 2 2.5 3 3.5 4 4.5\n"
SPEC = 'attention { dtype = "bf16", head_dim = 128, mask = "causal", tile = { q = 64, kv = 16 } }'


def from_jit(cache, *arguments, status=0, **env):
    env["FLASHKILN_CACHE_DIR"] = str(cache)
    return run(BUILD / "bin" / "example_from_jit", *arguments, status=status, env=env)


def test_the_bundle_example_needs_only_the_runtime(tmp_path):
    command("build", ROOT / "specs" / "demo.lua", "-o", tmp_path / "demo.fkb")
    example = BUILD / "bin" / "example_from_bundle"
    assert run(example, tmp_path / "demo.fkb", env={"FLASHKILN_NVRTC": "/nowhere"}).endswith(RUNNING_MEANS)
    needed = {line.split()[0].split(".so")[0] for line in run("ldd", example).splitlines() if "=>" in line}
    assert needed <= {"libflashkiln", "libc", "libdl", "libpthread"}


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


def test_the_cache_serves_the_next_process_and_mends_itself(tmp_path):
    first = from_jit(tmp_path, SPEC)
    assert "compiled" in first
    assert first.endswith(f"-q64-kv16-s2 {RUNNING_MEANS}")
    assert "compiled" not in from_jit(tmp_path, SPEC)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1])):
        entry.write_bytes(damaged)
        output = from_jit(tmp_path, SPEC)
        assert "compiled" in output
        assert output.endswith(RUNNING_MEANS)
    assert "compiled" not in from_jit(tmp_path, SPEC)


def test_processes_may_race_on_a_cold_cache(tmp_path):
    example, options = BUILD / "bin" / "example_from_jit", {"stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(["env", f"FLASHKILN_CACHE_DIR={tmp_path}", example, SPEC], **options) for _ in range(4)]
    assert all(racer.communicate()[0].endswith(RUNNING_MEANS) for racer in racers)
    assert len(list(tmp_path.iterdir())) == 1


def test_an_unwritable_cache_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    output = from_jit(tmp_path / "file" / "cache", SPEC.replace("kv = 16", "kv = { 16, 32 }"))
    assert output.count("warning:") == 1
    assert output.endswith(RUNNING_MEANS)


def test_an_edited_header_is_not_served_from_the_cache(tmp_path):
    from_jit(tmp_path / "cache", SPEC)
    header = tmp_path / "overrides" / "templates" / "contracts" / "mask_causal.cuh"
    header.parent.mkdir(parents=True)
    header.write_text("DEVICE int keys_seen(const Arguments&, int) { return 3; }\n")
    output = from_jit(tmp_path / "cache", SPEC, FLASHKILN_OVERRIDES=str(tmp_path / "overrides"))
    assert output.endswith("gave 2 2 2 2 2 2 2 2\n")


def test_the_jit_can_be_forbidden(tmp_path):
    assert "is not loaded, and FLASHKILN_JIT=0 forbids compiling" in from_jit(tmp_path, status=1, FLASHKILN_JIT="0")
    assert not list(tmp_path.iterdir())


def test_a_mistake_in_spec_text_names_its_line(tmp_path):
    assert "the argument:2: unknown field 'dtpye'" in from_jit(tmp_path, "attention {\n dtpye = 'bf16' }", status=1)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_a_missing_driver_is_named(tmp_path):
    assert "the NVIDIA driver is not installed: libcuda.so.1" in from_jit(tmp_path, status=1, **NO_EMULATOR)
    assert "driver is not installed" in command("check", ROOT / "specs" / "demo.lua", status=1, env=NO_EMULATOR)
