"""Every GPU: its records, its instructions, its compiler and its limits."""

import re
import shutil
import sys

import pytest
from support import (
    BUILD,
    DEVICE,
    FULL,
    NO_EMULATOR,
    ROOT,
    RUNNING_MEANS,
    command,
    needs_full,
    needs_full_without_driver,
    run,
)

TARGETS = [re.split(r"  +", line) for line in command("targets").splitlines()[1:]]
USUAL = """attention { dtype = { "fp16", "bf16" }, head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
           attention { pass = "backward", dtype = "fp16", head_dim = { 64, 128, 256 }, mask = "causal" }"""
PRODUCTS = {"sm_60": "FFMA", "sm_61": "FFMA", "sm_70": "HMMA.884", "sm_75": "HMMA.1688", "sm_90a": "HGMMA.64x"}


def write(folder, text):
    (folder / "spec.lua").write_text(text)
    return folder / "spec.lua"


def from_jit(gpu, status=0, **env):
    return run(BUILD / "bin" / "example_from_jit", status=status, env={"FLASHKILN_EMULATE": gpu, **env})


INSTRUCTION_SETS = ["sm_61", "sm_70", "sm_75", "sm_80", "sm_90a", "sm_120"]


@pytest.mark.parametrize("target", INSTRUCTION_SETS)
def test_each_instruction_set_passes_in_the_emulator(target):
    output = command("check", ROOT / "specs" / "exemplars.lua", "--quick", env={"FLASHKILN_EMULATE": target})
    assert re.search(rf"ok +\S+\.{target.replace('_', '')}\.", output)


@pytest.mark.parametrize(("target", "count"), [("sm_70", 3), ("sm_80", 5), ("sm_90a", 5), *FULL * [("sm_61", 3)]])
def test_each_schedule_passes_every_case(target, count, tmp_path):
    kind = 'dtype = "fp16", head_dim = 16, mask = "window"'
    spec = write(
        tmp_path,
        f"""attention {{ {kind}, pass = {{ "forward", "backward" }} }}
            attention {{ {kind}, pass = "decode", tile = {{ q = 16 }} }}""",
    )
    assert f" {count} passed" in command("check", spec, "--target", target, env={"FLASHKILN_EMULATE": target})


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """One folder with the variants of all shipped specs, so that a variant that several have is compiled once."""
    together = tmp_path_factory.mktemp("shipped")
    for spec in (ROOT / "specs").glob("*.lua"):
        if spec.stem not in ("dtypes", "features"):
            alone = tmp_path_factory.mktemp(spec.stem)
            assert ".cu\n" in command("generate", spec, "-o", alone)
            shutil.copytree(alone, together, dirs_exist_ok=True)
    return together


def target_of(descriptor):
    return descriptor.name.split(".")[1]


def test_every_shipped_variant_is_for_a_listed_target(shipped):
    assert set(map(target_of, shipped.glob("*.launch"))) <= {row[0].replace("_", "") for row in TARGETS}


@needs_full_without_driver
@pytest.mark.parametrize("target", [row[0] for row in TARGETS])
def test_no_usual_or_shipped_variant_is_serialised_or_spills_much(target, shipped, tmp_path):
    folder = tmp_path / "variants"
    command("generate", write(tmp_path, USUAL), "--target", target, "-o", folder)
    shutil.copytree(shipped, folder, dirs_exist_ok=True)
    for descriptor in folder.glob("*.launch"):
        if target_of(descriptor) != target.replace("_", ""):
            descriptor.unlink()
    command("build", folder, "-o", tmp_path / "a.fkb", "--strict", env=NO_EMULATOR)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_61", "sm_70", "sm_75", "sm_80", "sm_89", "sm_120"])
def test_other_targets_source_passes_on_this_gpu(target, tmp_path):
    output = command("check", write(tmp_path, USUAL), env={"FLASHKILN_TARGET": target})
    assert output.count(f".{target.replace('_', '')}.") >= 12
    assert " 0 failed, 0 skipped" in output


@pytest.mark.parametrize("target", ["sm_61", "sm_70", "sm_75", "sm_120"])
def test_awkward_head_sizes_and_tilings(target, tmp_path):
    spec = write(
        tmp_path,
        """local function with(fields) fields.dtype, fields.mask = "fp16", "causal"; attention(fields) end
        with { head_dim = { 8, 72, 200 } }
        with { head_dim = 40, v_head_dim = 72, warps = 2, tile = { kv = 32 } }
        with { head_dim = 136, v_head_dim = 24, tile = { q = 128, kv = 32 }, warps = 8, softmax = "classic" }
        with { head_dim = 72, v_head_dim = 136, loader = "tma" }""",
    )
    cases = [()] if DEVICE == "cuda" else [("--case", case) for case in ("tails", "empty rows")]
    for case in cases:
        assert command("check", spec, *case, env={"FLASHKILN_TARGET": target}).count("\nok ") >= 4


@pytest.mark.parametrize(
    "target", [row[0] for row in TARGETS if row[0].startswith("sm_")] if FULL else INSTRUCTION_SETS
)
def test_the_main_loop_has_the_targets_instruction_and_no_bank_conflict(target):
    if target in ("sm_60", "sm_61", "sm_70") and DEVICE == "cuda" and not (BUILD / "deps" / "nvrtc").exists():
        pytest.skip("needs NVRTC 12, which build.sh installs")
    row = run(sys.executable, ROOT / "benchmarks" / "kernel_report.py", target, "--head-dim", 64).splitlines()[-1]
    assert f"| {PRODUCTS.get(target, 'HMMA.16816')}" in row
    assert target == "sm_90a" or re.search(r"\| 0 in [1-9]", row)


def test_the_emulator_counts_bank_conflicts(tmp_path):
    spec = write(tmp_path, 'attention { target = "sm_70", dtype = "fp16", head_dim = 64 }')
    command("generate", spec, "-o", tmp_path / "plain")
    atom = tmp_path / "plain" / "families" / "warp" / "atom_m8n8k4.cuh"
    atom.write_text(atom.read_text().replace("(row & 3) | (row >> 2 & 4)", "row & 3"))
    env = {"FLASHKILN_EMULATE": "sm_70", "FLASHKILN_EMULATE_BANKS": "1"}
    assert re.search(r" [1-9]\d* bank conflicts", command("check", tmp_path / "plain", "--case", "one key", env=env))


def test_the_readme_has_each_record():
    readme = (ROOT / "README.md").read_text()
    assert len(TARGETS) == len(list((ROOT / "specs" / "targets").iterdir()))
    for name, gpus, *_, evidence in TARGETS:
        assert f"| `{name}` | {gpus} | {evidence} |" in readme


def test_bf16_without_tensor_cores_is_right_and_says_that_fp16_is_faster():
    output = from_jit("sm_70")
    assert "sm_70 has no tensor cores for bf16; fp16 is faster" in output
    assert re.search(rf"fwd-bf16\S+fma\S+ {RUNNING_MEANS}", output)


def test_an_unknown_later_gpu_gets_a_portable_kernel_and_a_notice():
    output = from_jit("sm_130")
    assert re.search(r"warning: \S+compute80\S+ is slow: this is a portable kernel", output)
    assert output.endswith(RUNNING_MEANS)
    assert "no target describes this GPU, of compute capability 5.2" in from_jit("sm_52", status=1)


@pytest.mark.gpu
def test_the_driver_compiles_the_portable_kernel(tmp_path):
    spec = write(tmp_path, 'attention { target = "compute_80", dtype = "bf16", head_dim = 128, mask = "causal" }')
    output = command("check", spec)
    assert re.search(r"ok +fwd-\S+\.compute80\.", output)
    assert " 0 failed, 0 skipped" in output


def test_one_bundle_serves_many_gpus(tmp_path):
    targets = '{ "sm_61", "sm_86", "sm_90a", "compute_80" }'
    spec = write(tmp_path, f'attention {{ target = {targets}, dtype = "bf16", head_dim = 128, mask = "causal" }}')
    command("build", spec, "-o", tmp_path / "all.fkb", env={"FLASHKILN_EMULATE": "sm_61"})
    for gpu, chosen in {"sm_61": "sm61", "sm_86": "sm86", "sm_90a": "sm90a", "sm_130": "compute80"}.items():
        output = run(BUILD / "bin" / "example_from_bundle", tmp_path / "all.fkb", env={"FLASHKILN_EMULATE": gpu})
        assert re.search(rf"\.{chosen}\.\S+ {RUNNING_MEANS}", output)


def test_native_is_the_attached_gpu_and_a_forced_target_names_what_it_lacks(tmp_path):
    arguments = "generate", ROOT / "specs" / "demo.lua", "-o", tmp_path, "--target", "native"
    assert ".sm86.warp-" in command(*arguments, env={"FLASHKILN_EMULATE": "sm_86"})
    forced = {"FLASHKILN_EMULATE": "sm_75", "FLASHKILN_TARGET": "sm_80"}
    assert "this kernel uses m16n8k16, which sm_75 lacks" in command(*arguments, status=2, env=forced)


@pytest.mark.parametrize(
    ("target", "kib"), [("sm_86", 99), ("sm_89", 99), ("sm_120", 99), ("sm_70", 96), ("sm_75", 64), ("sm_61", 48)]
)
def test_default_tiles_fit_the_smaller_cards(target, kib, tmp_path):
    sizes = ", ".join(map(str, range(8, 257, 8)))
    spec = write(
        tmp_path,
        f'attention {{ pass = {{ "forward", "backward" }}, dtype = {{ "fp16", "bf16" }}, head_dim = {{ {sizes} }} }}',
    )
    assert "skipped" not in command("generate", spec, "-o", tmp_path / "out", "--target", target)
    needs = [
        max(map(int, re.findall(r"\n  shared (\d+)", path.read_text()))) for path in (tmp_path / "out").glob("*.launch")
    ]
    assert len({path.name.split(".")[0] for path in (tmp_path / "out").glob("*.launch")}) == 128
    assert max(needs) <= kib * 1024


@pytest.mark.parametrize("target", ["sm_60", "sm_70", "sm_75", "sm_86", "sm_90a", "sm_120"])
def test_every_feature_has_a_default_that_fits(target, tmp_path):
    kinds = [
        'pass = { "forward", "backward" }, mask = "custom_causal", bias = true, fp32_bias = true, dropout = true',
        'pass = { "forward", "backward" }, mask = "window", packed = true, holes = true',
        'mask = "window", cached = true, holes = true, positions = true, tree = true, alibi = true, bias = true',
    ]
    kinds = [f"head_dim = {{ 8, 72, 128, 192, 256 }}, {kind}" for kind in kinds]
    if int(re.search(r"\d+", target)[0]) >= 80:
        kinds.append(
            'pass = { "forward", "decode" }, head_dim = { 512, 576 }, v_head_dim = 512, cached = true, bias = true'
        )
    spec = write(tmp_path, "\n".join(f'attention {{ dtype = {{ "fp16", "bf16" }}, {kind} }}' for kind in kinds))
    assert "skipped" not in command("generate", spec, "-o", tmp_path / "out", "--target", target)
    assert len(list((tmp_path / "out").glob("dec-*window*.cu"))) >= 10


@needs_full
@pytest.mark.parametrize("target", ["sm_61", "sm_70", "sm_75"])
def test_each_atom_serves_and_masks(target, tmp_path):
    spec = write(
        tmp_path,
        """attention { dtype = "fp16", head_dim = 40, pass = "decode", mask = "window", cached = true, packed = true,
                       holes = true, positions = true, tree = true, alibi = true, tile = { q = 16 } }
           attention { dtype = "fp16", head_dim = 24, pass = { "forward", "backward" },
                       mask = "custom_causal", bias = true }""",
    )
    for case in ("few queries", "tails"):
        report = command("check", spec, "--target", target, "--case", case, env={"FLASHKILN_EMULATE": target})
        assert set(re.findall(r"^ok +(\w+)", report, re.MULTILINE)) == {"fwd", "bwd", "dec", "append", "prepare_mask"}


needs_both_nvrtcs = pytest.mark.skipif(DEVICE == "cuda", reason="needs NVRTC 12 and 13, and no real driver")


@needs_both_nvrtcs
def test_each_target_gets_an_nvrtc_that_knows_it(tmp_path):
    spec = write(tmp_path, 'attention { target = { "sm_70", "sm_110" }, dtype = "fp16", head_dim = 16 }')
    output = command("build", spec, "-o", tmp_path / "a.fkb", env=NO_EMULATOR)
    assert re.search(r"sm70\S+ .* NVRTC 12", output)
    assert re.search(r"sm110\S+ .* NVRTC 13", output)


@needs_both_nvrtcs
def test_a_toolkit_that_is_too_new_for_the_driver_or_the_gpu(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(BUILD / "lib" / "libflashkiln_emulator.so")

    def on(gpu, driver, **env):
        stand_in = {"LD_LIBRARY_PATH": str(tmp_path), "FLASHKILN_EMULATE_DRIVER": f"{driver} {gpu}"}
        return from_jit("", status=1, FLASHKILN_CACHE_DIR=str(tmp_path / f"{driver}"), **stand_in, **env)

    # The stand-in driver loads no cubin, and that failure names the compiler that was chosen.
    assert re.search(r"compiled by NVRTC 12\.\d, with a driver for CUDA 12\.4", on("sm_86", 12040))
    assert "compiled by NVRTC 13" in on("sm_86", 13000)
    assert "sm_110a needs CUDA 13, and so cannot run with a driver for CUDA 12.4" in on("sm_110", 12040)
    newest = BUILD / "deps" / "nvrtc" / "libnvrtc.so.13"
    newest = {"FLASHKILN_NVRTC": str(newest) if newest.exists() else "libnvrtc.so.13"}
    for gpu, driver, version in (("sm_70", 13000, "13.0"), ("sm_86", 12040, "12.4")):
        remedy = rf"{gpu} with a driver for CUDA {version} needs NVRTC 12, but \S+ is NVRTC 13.*nvidia-cuda-nvrtc-cu12"
        assert re.search(remedy, on(gpu, driver, **newest))


@pytest.mark.skipif(not FULL or DEVICE == "cuda", reason="installs NVRTCs; needs FLASHKILN_TEST_FULL=1, and no GPU")
@pytest.mark.parametrize(("version", "is_too_old"), [("12.4.127", True), ("12.6.77", False), ("12.8.93", False)])
def test_the_nvrtcs_that_pytorch_pins_build_hopper_well_or_are_refused(version, is_too_old, tmp_path):
    run(sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, f"nvidia-cuda-nvrtc-cu12=={version}")
    kind = 'target = "sm_90a", head_dim = 128, mask = "causal"'
    spec = write(
        tmp_path,
        f"""attention {{ {kind}, dtype = "bf16", pass = {{ "forward", "backward" }} }}
            attention {{ {kind}, dtype = "e4m3" }}""",
    )
    env = {**NO_EMULATOR, "FLASHKILN_NVRTC": str(tmp_path / "nvidia" / "cuda_nvrtc" / "lib" / "libnvrtc.so.12")}
    output = command("build", spec, "-o", tmp_path / "a.fkb", "--strict", status=int(is_too_old), env=env)
    assert ("need CUDA 12.6 or later" if is_too_old else f"NVRTC {version[:4]}") in output
