"""The tcgen05 family, which has never run on a GPU: its emulated results, its machine code and its selection."""

import random
import re
import shlex
import sys

import pytest
from support import BUILD, DEVICE, FULL, NO_EMULATOR, ROOT, RUNNING_MEANS, SEEDS, command, edit, needs_full, python, run

B200 = {"FLASHKILN_EMULATE": "sm_100"}
FAMILY = ROOT / "templates" / "families" / "tcgen05"
SIZES = "--batch", 1, "--heads", 1, "--q-len", 8
needs_both_nvrtcs = pytest.mark.skipif(not FULL or DEVICE == "cuda", reason="needs FLASHKILN_TEST_FULL=1, and no GPU")


def write_spec(folder, *kinds, family='family = "tcgen05"'):
    blocks = (f'attention {{ target = "sm_100", {kind}, {family} }}\n' for kind in kinds)
    (folder / "spec.lua").write_text("".join(blocks))
    return folder / "spec.lua"


def generate(folder, *kinds, target="sm_100"):
    """A folder with only the family's variants, and not the decode kernels and helpers that go with them."""
    command("generate", write_spec(folder, *kinds), "-o", folder / "out", "--target", target)
    for descriptor in (folder / "out").glob("*.launch"):
        if "tcgen05" not in descriptor.name:
            descriptor.unlink()
    return folder / "out"


def tilings(spec, *flags):
    names = re.findall(r"fwd-\S+\.(\S+)\.cu", command("generate", spec, "-o", spec.with_suffix(""), "--force", *flags))
    return {name.split("-")[0] for name in names}


# ---- Results. `check` runs every case twice, so products complete once as late and once as early as they may.

USUAL = 'dtype = "bf16", head_dim = 128, mask = "causal"'  # that of the C examples
PLAIN = 'dtype = "bf16", head_dim = 32, mask = "causal", stages = 2'
SCALED = 'dtype = "nvfp4", head_dim = 32, mask = "causal", packed = true, stages = 2'
QUANTISED = 'dtype = "bf16", head_dim = 64, precision = "mxfp8"'
PAGED = 'dtype = "fp16", head_dim = 72, mask = "window", packed = true, cached = true, sinks = true'
FUNCTIONS = """dtype = "bf16", head_dim = 64, packed = true,
    mask = function(b, h, q, k) return k <= q and (q - k < 100 or k < 4) end,
    score = function(s, b, h, q, k) return 30 * tanh(s / 30) + 0.01 * h * (k - q) end"""
KINDS = [
    USUAL,
    'dtype = "fp16", head_dim = 192, v_head_dim = 128, out_dtype = "fp32", softmax = "classic"',
    'dtype = "bf16", head_dim = 64, mask = "window", cached = true, holes = true, positions = true, tree = true',
    'dtype = "fp16", head_dim = 64, mask = "causal", soft_cap = true, alibi = true, bias = true',
    'dtype = "e4m3", v_dtype = "e5m2", head_dim = 96, mask = "window", packed = true',
    'dtype = "mxfp8", head_dim = 192, v_head_dim = 128, mask = "causal"',
    'dtype = "bf16", precision = "nvfp4", head_dim = 64, mask = "causal"',
    'dtype = "fp16", precision = "mxfp8", head_dim = 96, mask = "window", packed = true, holes = true, sinks = true',
    FUNCTIONS,
]


@pytest.mark.parametrize("kind", [PLAIN, SCALED, *(pytest.param(kind, marks=needs_full) for kind in (PAGED, *KINDS))])
def test_a_kernel_passes_every_case(kind, tmp_path):
    assert "1 passed, 0 failed" in command("check", generate(tmp_path, kind), env=B200)


@needs_full
@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_a_random_kind_and_tiling_passes(seed, tmp_path):
    draw = random.Random(seed)
    dtype, target = draw.choice(["fp16", "bf16", "e4m3", "mxfp8", "nvfp4"]), draw.choice(["sm_100", "sm_103", "sm_110"])
    is_half, is_scaled = dtype.endswith("16"), dtype in ("mxfp8", "nvfp4")
    step = 8 if is_half else 32
    fields = [
        f'dtype = "{dtype}", mask = "{draw.choice(["none", "causal", "window"])}", stages = {draw.randint(2, 3)}',
        f"head_dim = {draw.randrange(step, 129, step)}, v_head_dim = {draw.randrange(step, 97, step)}",
        f"tile = {{ kv = {draw.choice([64, 128] if is_scaled else [64, 96])} }}",
        *(f"{name} = true" for name in ("packed", "soft_cap", "sinks", *is_half * ["cached"]) if draw.random() < 0.4),
    ]
    folder = generate(tmp_path, ", ".join(fields), target=target)
    assert "1 passed, 0 failed" in command("check", folder, "--quick", env={"FLASHKILN_EMULATE": target})


@needs_full
@pytest.mark.skipif(DEVICE == "cuda", reason="needs the emulator's tensors")
def test_pytorch_can_force_the_forward_and_train_through_it():
    script = """
import logging
logging.basicConfig(level=logging.INFO)
def results(**forced):
    torch.manual_seed(0)
    inputs = [torch.randn(1, 300, 2, 32, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    out = flashkiln.attention(*inputs, causal=True, **forced)
    return out, *torch.autograd.grad(out.square().sum(), inputs)
torch.testing.assert_close(results(variant="tcgen05"), results(), atol=0.1, rtol=0.03)"""
    output = python(script, env=B200)
    planned = re.findall(r"planned (\w+)-\S+\.(\w+)-", output)
    assert (planned[:2], set(planned[2:]) - {("bwd", "warp")}) == (
        [("fwd", "tcgen05"), ("bwd", "warp")],
        {("fwd", "warp")},
    )
    assert output.count("`flashkiln tune --dtype bf16 --head-dim 32 --mask causal`") == 1


# ---- Synchronisation

# A call that waits, commits, arrives or fences. Its arguments may hold two levels of brackets.
SYNCHRONISATION = re.compile(
    r"(?<![\w.])(?<!void )(?:[\w.\[\]]+\.(?:wait|wait_full|wait_free|arrive\w*|post)|sync_cta|sync_warp"
    r"|tensor_(?:commit|wait_\w+|fence_\w+|free)|named_sync<[^>]*>|join_stream|skip|await|publish|release)"
    r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|queue\.take(?=\()|(?<=\(GATHERS\) )fence_shared_for_async\(\)"
)
QUICK_MUTANTS = "weighed.wait(", "tensor_wait_stores(", "named_sync<128 * HALVES>("


def mutants():
    for path in sorted(FAMILY.glob("*.cu*")):
        text = path.read_text()
        for found in SYNCHRONISATION.finditer(text):
            line = text.count("\n", 0, found.start()) + 1
            stand_in = "queue.peek" if found[0] == "queue.take" else "void()"
            without = text[: found.start()] + stand_in + text[found.end() :]
            marks = () if found[0].startswith(QUICK_MUTANTS) else needs_full
            nearby = "".join(text.splitlines()[line - 2 : line + 1])
            kind = SCALED if path.name == "weights_narrow.cuh" or re.search("scale[sd]|GATHERS", nearby) else PLAIN
            yield pytest.param(path.name, without, kind, marks=marks, id=f"{path.name}:{line}:{found[0]}")


def test_the_mutants_cover_each_sort_of_synchronisation():
    names = " ".join(mutant.id for mutant in mutants())
    assert all(word in names for word in (*QUICK_MUTANTS, "tensor_commit", "wait_free", "fence_after", "queue.take"))


@pytest.mark.parametrize(("name", "text", "kind"), list(mutants()))
def test_a_kernel_fails_without(name, text, kind, tmp_path):
    """test_a_kernel_passes_every_case shows that both kinds pass as they are."""
    folder = tmp_path / "overrides" / FAMILY.relative_to(ROOT)
    folder.mkdir(parents=True)
    (folder / name).write_text(text)
    env = B200 | {"FLASHKILN_OVERRIDES": str(tmp_path / "overrides")}
    output = command("check", write_spec(tmp_path, kind), status=1, env=env)
    assert re.search(r"FAILED \S+tcgen05.*--case", output, re.DOTALL)  # so it compiled, and a case caught it


# ---- Machine code


@needs_both_nvrtcs
@pytest.mark.parametrize(
    ("target", "nvrtc", "kinds"),
    [("sm_100", 12, [USUAL, FUNCTIONS]), ("sm_103", 12, [SCALED, QUANTISED]), ("sm_110", 13, [PAGED])],
)
def test_defaults_build_with_no_spill(target, nvrtc, kinds, tmp_path):
    """test_targets.py builds the usual and the shipped variants with the latest NVRTC."""
    chosen = {"FLASHKILN_NVRTC": str(BUILD / "deps" / "nvrtc" / "libnvrtc.so.12")} if nvrtc == 12 else {}
    folder = generate(tmp_path, *kinds, target=target)
    listed = command("build", folder, "-o", tmp_path / "a.fkb", env=NO_EMULATOR | chosen)
    assert re.findall(r"tcgen05\S+ +\d+ +\d+ +(\d+) +NVRTC (\d+)", listed) == [("0", str(nvrtc))] * len(kinds)


@pytest.mark.parametrize(
    ("dtype", "product", "cycles"),
    [
        ("bf16", "UTCHMMA", 2048),
        pytest.param("mxfp8", "UTCQMMA", 512, marks=needs_full),
        pytest.param("nvfp4", "UTCOMMA.4X", 256, marks=needs_full),
    ],
)
def test_one_thread_issues_the_products_and_the_softmax_fits_beside_them(dtype, product, cycles):
    arguments = "sm_100", "--family", "tcgen05", "--dtype", dtype, "--head-dim", 128
    titles, _, cells = run(sys.executable, ROOT / "benchmarks" / "kernel_report.py", *arguments).splitlines()
    row = dict(zip(titles.strip("| ").split(" | "), cells.strip("| ").split(" | "), strict=True))
    assert (row["Product"], int(row["Tensor cores"]), row["Loops over lanes"]) == (product, cycles, "0")
    if dtype == "bf16":
        assert 2 * 128 < int(row["Softmax issue"]) <= 1.15 * cycles
        assert cycles / 2 < int(row["Exponentials"]) <= cycles


# ---- Selection

NAME = "fwd-bf16-d128-causal.sm100.tcgen05-q256-kv128-s2"
HANG = "for (volatile bool hangs = true; hangs;) continue"
PROBLEM = "--dtype", "bf16", "--head-dim", 128, "--mask", "causal"


@pytest.mark.parametrize(
    ("fields", "target", "families"),
    [
        (USUAL, "sm_100", {"warp", "tcgen05"}),
        (USUAL, "sm_103", {"warp", "tcgen05"}),
        (USUAL, "sm_110", {"warp", "tcgen05"}),
        (USUAL, "sm_107", {"warp"}),
        (USUAL, "sm_120", {"warp"}),
        (USUAL + ", stages = 1", "sm_100", {"warp"}),  # a tiling that names no family keeps its meaning
        (USUAL + ', loader = "tma"', "sm_100", {"warp"}),
        (USUAL + ", dropout = true", "sm_100", {"warp"}),
        (USUAL + ", block_sparse = true", "sm_100", {"warp"}),
        (USUAL + ', cached = true, k_dtype = "e4m3"', "sm_100", {"warp"}),
        ('dtype = "bf16", head_dim = 256', "sm_100", {"warp"}),
        ('dtype = "int8", head_dim = 64', "sm_100", {"warp"}),
    ],
)
def test_a_spec_gets_the_family_beside_the_proven_one(fields, target, families, tmp_path):
    assert tilings(write_spec(tmp_path, fields, family=""), "--target", target) == families
    advised = any("\nadvice " in path.read_text() for path in (tmp_path / "spec").glob("fwd*warp*.launch"))
    assert advised == (target in ("sm_100", "sm_103", "sm_110") and fields.startswith(USUAL) and "true" not in fields)


@pytest.mark.parametrize(
    ("fields", "target", "reason"),
    [
        (USUAL, "sm_90a", "needs tensor memory, which sm_90a lacks"),
        (USUAL + ", tile = { q = 128 }", "sm_100", "tile.q is 128; in the tcgen05 family it must be 256"),
        (USUAL + ", tile = { kv = 48 }", "sm_100", "tile.kv is 48; it must be a multiple of 32, from 64 to 128"),
        (USUAL + ", tile = { kv = 128 }, stages = 3", "sm_100", "needs 265216 bytes of shared memory"),
        ('dtype = "mxfp8", head_dim = 128, tile = { kv = 128 }', "sm_100", "needs 528 columns of tensor memory"),
        ('dtype = "bf16", head_dim = 64, mask = "custom"', "sm_100", "takes no custom mask"),
        (USUAL + ", block_sparse = true", "sm_100", "no block_sparse"),
        (USUAL + ', precision = "int4"', "sm_100", "does not multiply int4"),
    ],
)
def test_a_refusal_names_its_cause(fields, target, reason, tmp_path):
    assert reason in command("generate", write_spec(tmp_path, fields), "-o", tmp_path, "--target", target, status=2)


def test_a_record_inherits_tensor_memory_only_with_an_architecture_that_has_it(tmp_path):
    spec, record = write_spec(tmp_path, USUAL, family=""), tmp_path / "x.lua"
    record.write_text('return { name = "x", base = "sm_100" }')
    assert tilings(spec, "--target", record) == {"warp", "tcgen05"}
    edit(record, " }", ', architecture = "sm_100" }')
    assert tilings(spec, "--target", record) == {"warp"}
    edit(record, " }", ", tensor_columns = 512 }")
    assert "sm_100 has no tensor memory" in command("targets", record, status=2)


def test_only_a_tuning_row_selects_it_and_a_notice_says_so(tmp_path):
    from_jit = BUILD / "bin" / "example_from_jit"
    output = run(from_jit, env=B200 | {"FLASHKILN_LOG": "1"})
    assert re.search(rf"\.warp-\S+ {RUNNING_MEANS}", output)
    assert "`flashkiln tune --dtype bf16 --head-dim 128 --mask causal`" in output
    assert NAME not in output  # it was not even compiled

    table = tmp_path / "t.tsv"
    table.write_text("capability\tdtype\thead_dim\tmask\theads\tbatch\tq_len\tkv_len\tvariant\n")
    table.write_text(table.read_text() + f"100\tbf16\t128\tcausal\t16\t4\t4096\t4096\t{NAME}\n")
    spec = write_spec(tmp_path, USUAL, family="")
    explain = "explain", spec, "--target", "b200", *PROBLEM, "--q-len", 3000
    assert re.search(rf"{NAME} +needs a tuning row: its family has never run", command(*explain))
    assert re.search(rf"{NAME} +chosen: the nearest tuning row", command(*explain, "--tuning", table))
    assert re.search(rf"{NAME} +needs a tuning row", command(*explain, "--tuning", table, "--batch-invariant"))

    tiny = "explain", spec, "--target", "b200", *PROBLEM, "--batch", 1, "--heads", 1, "--q-len", 40
    assert "Advice: " in command(*tiny)
    tuned = command(*tiny, "--tuning", table)  # the row does not carry over to this size, but its owner has tuned
    assert (bool(re.search(r"warp\S+ +chosen", tuned)), "Advice: " in tuned) == (True, False)

    edit(table, "16\t4\t4096\t4096", "1\t1\t8\t8")
    output = run(from_jit, env=B200 | {"FLASHKILN_TUNING": str(table)})
    assert output.endswith(f"{NAME} {RUNNING_MEANS}")
    assert "flashkiln tune" not in output


def test_only_its_name_or_its_family_forces_it(tmp_path):
    bundle, problem = tmp_path / "a.fkb", ("--dtype", "bf16", "--head-dim", 32, "--mask", "causal", *SIZES)
    command("build", write_spec(tmp_path, PLAIN), "-o", bundle, env=B200)
    for unnamed in ((), ("--variant", "tma")):
        refusal = command("bench", bundle, *problem, *unnamed, status=2, env=B200)
        assert re.search(r"only \S+ fits, but its family has never run on a GPU; `flashkiln tune`", refusal)
    assert re.search(r"\* \S+tcgen05", command("bench", bundle, *problem, "--variant", "tcgen05-s2", env=B200))


def test_the_tuner_writes_a_row_only_for_a_kernel_that_passes(tmp_path):
    folder, table = generate(tmp_path, PLAIN), tmp_path / "t.tsv"
    assert re.search(r"tcgen05\S+ wins", command("tune", folder, *SIZES, "-o", table, env=B200))
    assert "tcgen05" in table.read_text()
    table.unlink()
    edit(folder / "families" / "tcgen05" / "issuer.cuh", "tensor_commit(shared.signals[half].summed)", HANG)
    output = command("tune", folder, *SIZES, "-o", table, "--timeout", 1, status=1, env=B200)
    assert re.search(r"dropped \S+tcgen05\S+ it did not finish in 1 s", output)
    assert not table.exists()


@pytest.mark.parametrize(
    "fields",
    [
        'dtype = "fp16", head_dim = 192, v_head_dim = 128, out_dtype = "fp32", mask = "window", packed = true',
        'dtype = "bf16", precision = "mxfp8", v_precision = "nvfp4", head_dim = 64, soft_cap = true',
    ],
)
def test_the_notices_command_is_for_the_same_kind_and_tries_the_family(fields, tmp_path):
    spec = write_spec(tmp_path, fields, family="")
    assert tilings(spec, "--candidates") == {"warp", "tcgen05"}
    descriptor = next((tmp_path / "spec").glob("*warp*.launch"))
    flags = shlex.split(re.search(r"`flashkiln tune (.*)`", descriptor.read_text())[1])
    assert descriptor.name.split(".")[0] + ".sm100" in command("explain", "--target", "b200", *flags)


def test_targets_and_doctor_say_that_it_has_never_run():
    listed = [line.split()[0] for line in command("targets").splitlines() if "have never run" in line]
    assert listed == ["sm_100", "sm_103", "sm_110"]
    assert re.search(r"warning +kernel .* have never run on one.*\n.*`flashkiln tune", command("doctor", env=B200))
