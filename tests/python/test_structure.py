"""The source's shape: a feature is one record, a family is one entry, and the folders stay small."""

import graphlib
import re
import runpy
import shutil

import pytest
from support import BUILD, NO_EMULATOR, ROOT, command, edit, python, write_spec

GUIDE = (ROOT / "docs" / "adding-a-feature.md").read_text()
RELEASE = ROOT / "tests" / "release" / "7897850"
KIND = 'dtype = "bf16", head_dim = 64'


def files_under(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]


@pytest.fixture
def softsign(tmp_path):
    """The environment for overrides that hold the guide's header and record, and nothing else."""
    folder = tmp_path / "overrides" / "templates"
    (folder / "features").mkdir(parents=True)
    (folder / "features" / "softsign.cuh").write_text(re.search(r"```cpp\n(.*?)```", GUIDE, re.DOTALL)[1])
    lines = re.search(r"```diff\n--- \S+\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines(keepends=True)
    shutil.copy(ROOT / "templates" / "features.lua", folder)
    edit(folder / "features.lua", *("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" ", " +")))
    return {"FLASHKILN_OVERRIDES": str(folder.parent)}


def test_one_header_and_one_record_add_a_nonlinear_feature(softsign):
    script = """
torch.manual_seed(0)
q, k, v, d_out = (scale * torch.randn(1, 150, 1, 32).to(x()) for scale in (2, 1, 1, 1))

def reference(dtype):
    inputs = [t[0, :, 0].to(dtype).requires_grad_() for t in (q, k, v)]
    out = torch.nn.functional.softsign(inputs[0] @ inputs[1].T / 32**0.5).softmax(1) @ inputs[2]
    return out, *torch.autograd.grad(out, inputs, d_out[0, :, 0].to(dtype))

for variant in ("wgmma-fused", "wgmma-swept", "warp-fused"):
    out, lse = flashkiln.attention(q, k, v, return_lse=True)
    gradients = flashkiln.attention_backward(q, k, v, out, lse, d_out, variant=variant)[:3]
    for ours, plain, exact in zip((out, *gradients), reference(q.dtype), reference(torch.float64), strict=True):
        error, tolerance = ((t - exact).abs().max().item() for t in (ours[0, :, 0], plain))
        assert error <= 2 * tolerance, (variant, error, tolerance)
"""
    python(script, env=softsign)


@pytest.mark.parametrize(
    ("fields", "shortcut"),
    [('pass = "backward", dq = "fused"', "FoldedStatistics"), ('precision = "e4m3"', "CENTRES_KEYS = true")],
)
def test_a_nonlinear_feature_turns_off_the_shortcuts_for_linear_scores(fields, shortcut, softsign, tmp_path):
    def takes_shortcut(env):
        command("generate", write_spec(tmp_path, f"{KIND}, {fields}"), "-o", tmp_path / "out", env=env)
        return any(shortcut in path.read_text() for path in (tmp_path / "out").glob("*.cu"))

    assert (takes_shortcut({}), takes_shortcut(softsign)) == (True, False)


def test_a_family_is_one_entry_and_its_name_may_end_in_digits(tmp_path):
    (tmp_path / "templates").mkdir()
    shutil.copy(ROOT / "templates" / "passes.lua", tmp_path / "templates")
    edit(tmp_path / "templates" / "passes.lua", 'family("fma", "fma/forward")', 'family("tcgen06", "fma/forward")')
    (tmp_path / "t.tsv").write_text("dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n")
    name = "fwd-bf16-d64-none.sm90a.tcgen06-q64-kv32-w4"
    with (tmp_path / "t.tsv").open("a") as table:
        table.write(f"bf16\t64\t1\t1\t8\t8\t{name}\n")
    assert name in command(
        "generate", tmp_path / "t.tsv", "-o", tmp_path / "out", env={"FLASHKILN_OVERRIDES": str(tmp_path)}
    )


def test_decisions_name_no_feature_and_no_family():
    assert sum("soft_cap" in path.read_text() for path in files_under("templates", "generator/lua")) <= 3
    for path in files_under("templates", "generator/lua"):
        assert not re.search(r'family\.name [=~]= "', path.read_text()), path
    for path in (ROOT / "templates" / "families").rglob("*.lua"):
        assert not re.search(r"\bv\.(holes|positions|tree|alibi|bias|fp32_bias|sinks|dropout)\b", path.read_text()), (
            path
        )


def test_no_folder_has_over_25_files():
    folders = [path.parent for path in files_under("templates", "generator")]
    assert {folder for folder in folders if folders.count(folder) > 25} == set()


def test_the_modules_of_check_include_each_other_in_no_circle():
    includes = {}
    for path in files_under("generator/check"):
        includes.setdefault(path.stem, set()).update(
            set(re.findall(r'#include "(\w+)\.h"', path.read_text())) - {path.stem}
        )
    order = list(graphlib.TopologicalSorter(includes).static_order())  # which raises at a circle
    assert order.index("scene") < order.index("reference")


def test_the_table_of_features_follows_the_records():
    page = runpy.run_path(str(ROOT / "docs" / "features.py"))["page"](BUILD / "bin" / "flashkiln")
    assert page == (ROOT / "docs" / "features.md").read_text(), "run: python docs/features.py"


# ---- Overrides of the first release


def old_templates():
    """The paths of that release's templates, from the manifest that its `flashkiln templates` wrote."""
    return re.findall(r"  (templates/\S+)", (RELEASE / "overrides" / "manifest.txt").read_text())


def test_a_folder_with_its_unedited_templates_and_a_target_record_works(tmp_path):
    overrides = shutil.copytree(RELEASE / "overrides", tmp_path / "overrides")
    (overrides / "specs" / "targets").mkdir(parents=True)
    shutil.copy(RELEASE / "target.lua", overrides / "specs" / "targets")
    name = re.search(r'name = "(\w+)"', (RELEASE / "target.lua").read_text())[1]
    env = NO_EMULATOR | {"FLASHKILN_OVERRIDES": str(overrides)}
    output = command("generate", write_spec(tmp_path, KIND), "--target", name, "-o", tmp_path / "out", env=env)
    assert f".{name.replace('_', '')}." in output

    edit(overrides / "templates" / "contracts" / "soft_cap.cuh", "#pragma once", "#pragma once  // mine")
    assert "is now templates/features/soft_cap.cuh" in command("targets", status=2, env=env)
    command("templates", "-o", overrides, env=env)
    assert "// mine" in (overrides / "templates" / "contracts" / "soft_cap.cuh").read_text()


def test_every_template_that_has_moved_is_refused_with_its_new_path(tmp_path):
    moved = [path for path in old_templates() if not (ROOT / path).exists()]
    assert len(moved) > 100
    for path in moved:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
        output = command("targets", status=2, env={"FLASHKILN_OVERRIDES": str(tmp_path)})
        assert (ROOT / re.search(r"is now (\S+);", output)[1]).exists()
        (tmp_path / path).unlink()
