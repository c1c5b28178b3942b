"""A GPU that we do not ship, described as docs/new-gpu.md says."""

import re

import pytest
from support import BUILD, NO_EMULATOR, ROOT, RUNNING_MEANS, command, edit, run, write_spec

GUIDE = (ROOT / "docs" / "new-gpu.md").read_text()
SMALL = re.search(r"```lua\n(-- small.lua.*?)```", GUIDE, re.DOTALL)[1]
KIND = 'dtype = "bf16", head_dim = 128, mask = "causal"'
EXAMPLE = BUILD / "bin" / "example_from_jit"


def tiling(output):
    return re.search(r"\.(warp-[\w-]+)", output)[1]


def test_ampere_with_48_kib_passes_check_tune_and_the_jit(tmp_path):
    record, spec, table = tmp_path / "my small é.lua", write_spec(tmp_path, KIND), tmp_path / "t.tsv"
    record.write_text(SMALL)
    built = command("build", spec, "--target", record, "-o", tmp_path / "a.fkb", "--strict", env=NO_EMULATOR)
    assert int(re.search(r"\.small\.\S+ +\d+ +(\d+)", built)[1]) <= 48 * 1024
    assert tiling(built) != tiling(command("generate", spec, "--target", "sm_80", "-o", tmp_path / "out"))
    assert "2 passed" in command("check", spec, "--target", record)

    search = write_spec(tmp_path, KIND + ", tile = { q = 64, kv = { 16, 64, 128 } }")
    output = command("tune", search, "--target", record, "--batch", 1, "--heads", 1, "--q-len", 8, "-o", table)
    assert "needs 81920 bytes of shared memory; small has 49152" in output
    winner = re.search(r"(\S+\.small\.\S+) wins", output)[1]
    jit = run(EXAMPLE, env={"FLASHKILN_TARGET": str(record), "FLASHKILN_TUNING": str(table)})
    assert jit.endswith(f"{winner} {RUNNING_MEANS}")


def test_a_draft_turns_an_unknown_gpus_portable_kernel_into_its_own(tmp_path):
    record, gpu = tmp_path / "specs" / "targets" / "new.lua", {"FLASHKILN_EMULATE": "sm_130:5"}
    command("draft", "-o", record, env=gpu)
    assert all(
        line in record.read_text() for line in ("capability = 130", "sm_count = 5", "  shared_bytes = 99 * 1024")
    )
    assert "exists; choose another name" in command("draft", "-o", record, status=2, env=gpu)
    for way in ({"FLASHKILN_TARGET": str(record)}, {"FLASHKILN_OVERRIDES": str(tmp_path)}):
        output = run(EXAMPLE, env=gpu | way)
        assert "warning" not in output
        assert re.search(rf"\.mysm130\.\S+ {RUNNING_MEANS}", output)
    assert "wgmma" in command("draft", env={"FLASHKILN_EMULATE": "sm_90a"}).split("features")[1]
    assert "wgmma" not in command("draft", env={"FLASHKILN_EMULATE": "sm_95"}).split("features")[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("shared_byts = 1", "r.lua:3: unknown field 'shared_byts'; did you mean 'shared_bytes'?"),
        ("shared_bytes = 48", "r.lua:3: shared_bytes is 48; it counts bytes"),
        ("shared_bytes = 300 * 1024", "it must be at most sm_shared_bytes, which is 167936"),
        ("base = 'sm_8O'", "r.lua:2: unknown target 'sm_8O'; did you mean 'sm_80'?"),
        ("features = { 'ldmatirx' }", "r.lua:3: unknown feature 'ldmatirx'; did you mean 'ldmatrix'?"),
        ("architecture = 'sm_90a'", "code for sm_90a does not run at capability 80"),
        ("base = 'sm_120', capability = 130, architecture = 'compute_80'", "r.lua:3: compute_80 lacks tma, overlap"),
        ("base = 'sm_90a', architecture = 'sm_90'", "sm_90 lacks wgmma"),
        ("features = { 'ldmatrix', 'fp8' }", "r.lua:3: sm_80 lacks fp8"),
        ("capability = 103, architecture = 'sm_100a'", "code for sm_100a does not run at capability 103"),
        ("architecture = 'sm_80 --run=rm'", "architecture must be like sm_90a"),
        ("name = '../x'", "name must be a letter and then"),
        ("notice = 'x\"\\nstep evil'", "notice must be letters, digits and plain punctuation"),
        ("gpus = io.open('x', 'w')", "r.lua:3: 'io' is not defined"),
        ("sm_count = (function() while true do end end)()", "million steps"),
    ],
)
def test_a_mistake_in_a_record_names_its_line(fields, message, tmp_path):
    (tmp_path / "r.lua").write_text(f"return {{\n  name = 'mine', base = 'A100',\n  {fields},\n}}")
    assert message in command("targets", "r.lua", status=2, cwd=tmp_path)


def test_a_new_capability_inherits_only_what_its_architecture_has(tmp_path):
    (tmp_path / "r.lua").write_text("return { name = 'mine', base = 'sm_120', capability = 130 }")
    listed = command("targets", tmp_path / "r.lua")
    assert ("tma" in listed, "block_scale" in listed) == (True, False)


def test_the_guides_new_instruction(tmp_path):
    command("templates", "-o", tmp_path)
    for path, change in re.findall(r"```diff\n--- (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        lines = change.splitlines(keepends=True)
        edit(tmp_path / path, *("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" -", " +")))
    (tmp_path / "r.lua").write_text(re.search(r"```lua\n(-- mine.lua.*?)```", GUIDE, re.DOTALL)[1])
    env = NO_EMULATOR | {"FLASHKILN_OVERRIDES": str(tmp_path)}
    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 64')
    command("build", spec, "--target", tmp_path / "r.lua", "-o", tmp_path / "a.fkb", env=env)
    assert b"m16n8k8.row.col.f32.bf16" in (tmp_path / "a.fkb").read_bytes()
