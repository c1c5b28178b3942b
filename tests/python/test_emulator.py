"""The emulator itself: it must catch broken kernels, and agree with the hardware."""

import hashlib
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import DEVICE, EMULATOR, ROOT, build_test_kernel, command, edit, write_spec

import flashkiln

# A statement of the generated kernel, and what the emulator must say without it.
WRONG = "O is|the LSE is|different bits|was not written"
MUTATIONS = {
    "wait for K": (r"k_cursor\.wait_full\(shared\.k_gates\);", f"{WRONG}|mbarrier"),
    "wait for V": (r"v_cursor\.wait_full\(shared\.v_gates\);", f"{WRONG}|mbarrier|in flight"),
    "wait for Q": (r"q_cursor\.wait_full\(.*\);", f"{WRONG}|mbarrier|in flight"),
    "wait for a skipped block": (r" cursor\.wait_full\(gates\);", f"{WRONG}|mbarrier|in flight"),
    "wait for a free K or V buffer": (r" cursor\.wait_free\(gates\);", "mbarrier"),
    "wait for a free Q buffer": (r" cursor\.wait_free\(shared\.q_gates\[w\]\);", f"{WRONG}|mbarrier"),
    "wait for a free O buffer": (r"gate\.free\.wait\(n % 2\);", f"{WRONG}|mbarrier|has not fenced"),
    "wait for a full O buffer": (r"shared\.o_gates\[w\]\.full\.wait\(n % 2\);", f"{WRONG}|mbarrier"),
    "wait for the scores": (r"wgmma_wait<PENDING>\(\);", f"{WRONG}|without waiting for its wgmma"),
    "wait for the outputs": (r"wgmma_wait<0>\(\);", f"{WRONG}|without waiting for its wgmma"),
    "wait for the stores": (r"tma_wait_stores\(\);", "without waiting for its TMA stores"),
    "wgmma fence": (r"wgmma_fence\(\);", "no wgmma.fence"),
    "fence before the store": (r"    fence_shared_for_async\(\);", "has not fenced"),
    "barrier after initialising": (r"sync_cta\(\);", "before it is initialised"),
    "barrier with the partner": (r"(?<=  if \(has_partner\(args\)\) )sync_cluster\(\)", "before it is initialised"),
    "outliving the partner's copies": (r"if \(warp == 0 && has_partner.*", "partner has ended|in flight"),
    "meeting the partner": (r"shared\.partner\.meet\(OF_K \? 0 : 1, cursor\)", f"{WRONG}|mbarrier"),
    "taking a turn": (r"turns\.take\(\);\n(?=    issue_scores)", "named barrier"),
    "releasing V": (r"v_cursor\.release\(shared\.v_gates, releases\);", r"deadlock\n  CTA \d, warp \d+ waits at"),
}


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    spec = write_spec(folder, 'dtype = "bf16", head_dim = 32, mask = "causal", tile = { q = 128, kv = 32 }, stages = 3')
    command("generate", spec, "-o", folder / "generated")
    assert "1 passed" in command("check", folder / "generated", env=EMULATOR)
    return folder / "generated"


@pytest.mark.parametrize(("statement", "complaint"), MUTATIONS.values(), ids=MUTATIONS)
def test_a_kernel_fails_without(statement, complaint, generated, tmp_path):
    mutant = shutil.copytree(generated, tmp_path / "mutant")
    removed = 0
    for source in [*mutant.glob("*.cu"), mutant / "tma/pipe.cuh", mutant / "families/wgmma/producer/load_queries.cuh"]:
        text, count = re.subn(statement, "", source.read_text())
        source.write_text(text)
        removed += count
    assert removed
    output = command("check", mutant, status=1, env=EMULATOR)
    assert "FAILED" in output
    assert re.search(complaint, output), output


WARP_WAITS = ("K is full", "V is full", "every warp has finished", "k_loader.finish()")


@pytest.mark.parametrize(
    ("target", "softmax", "statement"),
    [
        *(("sm_70", "lazy", line) for line in (*WARP_WAITS, "v_loader.finish()")),
        *(("sm_80", "lazy", line) for line in (*WARP_WAITS, "wait_earlier_copies();")),
        *(("sm_80", "classic", line) for line in (*WARP_WAITS, "v_loader.finish()")),  # it has the looking step
    ],
)
def test_a_warp_kernel_fails_without(statement, target, softmax, tmp_path):
    spec = write_spec(tmp_path, f'dtype = "fp16", head_dim = 32, tile = {{ q = 64, kv = 32 }}, softmax = "{softmax}"')
    assert_fails_without(statement, spec, target, tmp_path)


def assert_fails_without(statement, spec, target, tmp_path, file="*.cu"):
    command("generate", spec, "-o", tmp_path / "mutant", "--target", target)
    (source,) = (tmp_path / "mutant").glob(file)
    lines = source.read_text().splitlines()
    kept = [line for line in lines if statement not in line]
    assert len(kept) < len(lines)
    source.write_text("\n".join(kept))
    assert "FAILED" in command("check", tmp_path / "mutant", status=1, env={"FLASHKILN_EMULATE": target})


@pytest.mark.parametrize(
    ("target", "statement"),
    [
        ("sm_90a", "    cursor.wait_full(shared.walked_gates);"),
        ("sm_90a", "own_cursor.wait_full("),
        ("sm_90a", "cursor.wait_free(shared.walked_gates);"),
        ("sm_90a", "cursor.wait_free(shared.own_gates[w]);"),
        ("sm_90a", "    wgmma_wait<0>();"),
        ("sm_80", '"vo" is full'),
        ("sm_80", '"qk" is full'),
        ("sm_80", "dV has finished"),
        ("sm_80", "every warp has finished"),
    ],
)
def test_a_backward_fails_without(target, statement, tmp_path):
    spec = write_spec(tmp_path, 'pass = "backward", dtype = "fp16", head_dim = 32, tile = { q = 32, kv = 32 }')
    assert_fails_without(statement, spec, target, tmp_path)


@pytest.mark.parametrize(
    ("target", "file", "statement"),
    [
        ("sm_90a", "families/wgmma/relay.cuh", "cursor.wait_free(gates);"),
        ("sm_90a", "families/wgmma/relay.cuh", "cursor.wait_full(gates);"),
        ("sm_90a", "families/wgmma/relay.cuh", "if (clears)"),
        ("sm_90a", "*.cu", "join_stream()"),
        ("sm_80", "*.cu", "the relay is free"),
        ("sm_80", "*.cu", "the relay is full"),
    ],
)
def test_a_fused_backward_fails_without(target, file, statement, tmp_path):
    fields = 'pass = "backward", dtype = "fp16", head_dim = 32, mask = "causal", dq = "fused", tile = { q = 64 }'
    assert_fails_without(statement, write_spec(tmp_path, fields), target, tmp_path, file)


@pytest.mark.parametrize(
    ("target", "tiling", "file", "statement"),
    [
        ("sm_80", 'head_dim = 32, dq = "fused", tile = { q = 32, kv = 64 }', "*.cu", "this block is loaded"),
        ("sm_80", 'head_dim = 32, dq = "fused", tile = { q = 32, kv = 64 }', "*.cu", "// P "),
        ("sm_90a", "head_dim = 192", "families/wgmma/weight_relay.cuh", "cursor.wait_full("),
    ],
)
def test_a_paired_backward_fails_without(target, tiling, file, statement, tmp_path):
    spec = write_spec(tmp_path, f'pass = "backward", dtype = "fp16", warps = 8, {tiling}')
    assert_fails_without(statement, spec, target, tmp_path, file)


def test_a_sweep_waits_for_the_heads_that_are_prepared_beside_it(tmp_path):
    spec = write_spec(tmp_path, 'pass = "backward", dtype = "fp16", head_dim = 32, dq = "fused"')
    command("generate", spec, "-o", tmp_path / "mutant")
    edit(tmp_path / "mutant" / "backward" / "prepare_heads.cuh", "count_warp(&", "(void)(&")
    sizes = ("--pass", "backward", "--dtype", "fp16", "--head-dim", 32, "--batch", 1, "--heads", 8, "--q-len", 400)
    assert "is awaited" in command(
        "bench", tmp_path / "mutant", *sizes, status=1, env={"FLASHKILN_EMULATE": "sm_90a:3"}
    )


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        *(("*.cu", f"// {moment}") for moment in ("K is full", "K is free", "V is full", "V is free")),
        ("*.cu", "// every team has its result"),
        ("*.cu", "// the results are joined"),
        ("*.cu", "await_earlier_fetch();"),
        ("families/decode/join.cuh", "// the CTA's partial result is written"),
    ],
)
def test_decode_fails_without(file, statement, tmp_path):
    spec = write_spec(tmp_path, 'pass = "decode", dtype = "fp16", head_dim = 32, tile = { q = 32, kv = 16 }, warps = 4')
    assert_fails_without(statement, spec, "sm_80", tmp_path, file)


def test_a_gathering_load_fails_without_its_wait(tmp_path):
    spec = write_spec(tmp_path, 'dtype = "fp16", head_dim = 32, holes = true, tile = { q = 64, kv = 32 }')
    assert_fails_without("full.expect_copies();", spec, "sm_90a", tmp_path, "tma/load_gather.cuh")


def test_warps_that_gather_in_turn_suit_any_count_of_stages(tmp_path):
    spec = write_spec(
        tmp_path, 'dtype = "fp16", head_dim = 16, holes = true, tile = { q = 64, kv = 32 }, stages = { 1, 2, 3 }'
    )
    assert "3 passed, 0 failed" in command("check", spec, env=EMULATOR)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_sound_kernel_passes_in_other_orders(seed, generated):
    assert "1 passed" in command("check", generated, env=EMULATOR | {"FLASHKILN_EMULATE_SEED": str(seed)})


PROBES = [
    "tma_store",
    "tma_load",
    "stmatrix",
    "wgmma_bf16_shared",
    "wgmma_bf16_registers",
    "wgmma_fp16_shared",
    "wgmma_fp16_registers",
    "cvt_bf16",
    "cvt_fp16",
    "lanes",
    "ldmatrix",
    "mma",
    "cp_async",
    "narrow_products",
    "soft_cvt_bf16",
    "soft_cvt_fp16",
]


def test_single_instructions_give_what_an_h100_gave(tmp_path, request):
    flashkiln.load_bundle(build_test_kernel(tmp_path, "probes"))
    count = len(PROBES) * 32768
    q = (torch.arange(count) * 7919 % 32749).to(DEVICE, torch.int16).view(torch.bfloat16).view(1, -1, 1, 1024)
    out = flashkiln.attention(q, q, q, out=torch.zeros_like(q), variant="probes")
    results = out.view(torch.uint8).view(len(PROBES), -1).cpu()
    assert results.any(dim=1).all()
    assert torch.equal(results[-2:], results[PROBES.index("cvt_bf16") :][:2])
    lines = [
        f"{name} {hashlib.sha256(bytes(row.tolist())).hexdigest()}" for name, row in zip(PROBES, results, strict=True)
    ]

    recorded = ROOT / "tests" / "kernels" / "h100.sha256"
    if path := request.config.getoption("--record-probes"):
        recorded = Path(path)
        title = f"# The results of probes.cu on an {torch.cuda.get_device_name()}: pytest --record-probes FILE"
        recorded.write_text("\n".join([title, *lines, ""]))
    assert lines == recorded.read_text().splitlines()[1:]
