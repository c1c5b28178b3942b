"""What was written against a release, or stored with one, keeps working. tests/release/ holds each release's files."""

import functools
import importlib
import json
import re
import runpy
import shutil

import pytest
from support import BUILD, DEVICE, NO_EMULATOR, ROOT, RUNNING_MEANS, command, run

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "release").glob("*/bundle.fkb"))
STORE = runpy.run_path(str(ROOT / "tests" / "release" / "store.py"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def offered(release, name):
    return json.loads((release / f"{name}.json").read_text())


def stored_variants(release):
    return sorted(path.stem for path in (release / "generated").glob("*.launch"))


def winner(release):
    return re.search(r"fwd-\S+", (release / "table.tsv").read_text())[0]


def generated(source, folder, *flags):
    command("generate", source, "-o", folder, *flags)
    return sorted(path.stem for path in folder.glob("*.launch"))


# ---- Programs


def test_a_c_program_runs_with_the_stored_table(release):
    assert run(BUILD / "bin" / "release_program", release / "table.tsv").endswith(f"{winner(release)} {RUNNING_MEANS}")


def test_the_header_keeps_every_layout_value_and_prototype(release, tmp_path):
    header = re.sub(r"/\*.*?\*/", "", (release / "flashkiln.h").read_text(), flags=re.DOTALL)
    numbers = re.findall(r"\b(FK_\w+) = ", header)
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        for field in re.findall(r"(\w+)[,;]", body):
            numbers += [f"offsetof({struct}, {field})", f"sizeof((({struct}*)0)->{field})"]
    prototypes = re.findall(r"^\w[\w *]* fk_\w+\(.*?\);", header, re.MULTILINE | re.DOTALL)
    assert len(numbers) > 200
    assert len(prototypes) > 20
    prints = "".join(f'printf("{number} %ld\\n", (long)({number}));' for number in numbers)
    (tmp_path / "a.c").write_text(
        f"#include <stdio.h>\n#include <flashkiln.h>\n{''.join(prototypes)}\nint main(void) {{ {prints} }}"
    )

    def layout(folder):
        run("cc", "-I", folder, tmp_path / "a.c", "-o", tmp_path / "a")  # a changed prototype would conflict
        return run(tmp_path / "a")

    assert layout(ROOT / "runtime" / "include") == layout(release)


def test_every_python_call_still_binds(release):
    for place, old in offered(release, "python").items():
        module, name = place.split(":")
        function = getattr(importlib.import_module(module), name)
        new = [] if old is None else STORE["parameters"](function)
        by_position = [[p[0] for p in listed or [] if p[1].startswith("POSITIONAL")] for listed in (old, new)]
        assert by_position[1][: len(by_position[0])] == by_position[0], place
        defaults = {name: default for name, kind, default in new if not kind.startswith("VAR_")}
        for parameter, kind, default in old or []:
            if kind.startswith("VAR_"):
                assert kind in (p[1] for p in new), place
            else:
                assert default in (defaults.pop(parameter), None), (place, parameter)
        assert None not in defaults.values(), f"{place} requires a new argument"


def test_every_command_flag_spec_field_and_variable_is_known(release):
    flags = STORE["flags"](command)
    for name, old in offered(release, "flags").items():
        assert set(old) <= set(flags[name]), name
    assert offered(release, "fields").keys() <= set(STORE["spec_fields"](functools.partial(command, status=2)))
    product = b"".join(path.read_bytes() for path in (BUILD / "bin" / "flashkiln", *(ROOT / "python").rglob("*.py")))
    assert [name for name in offered(release, "variables") if name.encode() not in product] == []


def test_every_variants_name_and_tags_still_stand(release, tmp_path):
    variants = offered(release, "variants")
    rows = "".join(f"bf16\t64\t1\t1\t1\t1\t{name}\n" for name in variants)
    (tmp_path / "names.tsv").write_text("dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n" + rows)
    assert generated(tmp_path / "names.tsv", tmp_path / "out") == sorted(variants)
    for name, tags in variants.items():
        now = re.search(r"^tags (.*)", (tmp_path / "out" / f"{name}.launch").read_text(), re.MULTILINE)[1]
        assert set(tags.split("-")) - {"default"} <= set(now.split("-")), name  # which tilings are the best may change


# ---- Files


def test_the_bundle_opens_whole_and_runs(release):
    listed = json.loads(command("inspect", release / "bundle.fkb", "--json"))
    assert sorted(entry["variant"] for entry in listed["variants"]) == stored_variants(release)
    assert "1 tuning row" in command("inspect", release / "bundle.fkb")
    assert "3 passed, 0 failed" in command("check", release / "bundle.fkb", "--quick")
    if DEVICE == "cuda":  # the emulator cannot run its cubins, and has checked source made from their names
        output = run(BUILD / "bin" / "release_program", release / "table.tsv", release / "bundle.fkb")
        assert output.endswith(f"{winner(release)} {RUNNING_MEANS}")


def test_the_generated_folder_builds_runs_and_can_be_renewed(release, tmp_path):
    folder = shutil.copytree(release / "generated", tmp_path / "generated")
    assert "1 tuning row" in command("build", folder, "-o", tmp_path / "a.fkb", env=NO_EMULATOR)
    assert "3 passed, 0 failed" in command("check", folder, "--quick")
    assert generated(release / "spec.lua", folder) == stored_variants(
        release
    )  # its manifest shows that it has no edits


def test_the_record_builds_and_goes_on(release, tmp_path):
    record = shutil.copy(release / "record.tsv", tmp_path / "record.tsv")
    assert generated(record, tmp_path / "out") == stored_variants(release)
    run(BUILD / "bin" / "release_program", release / "table.tsv", env={"FLASHKILN_RECORD": str(record)})
    added = record.read_text().removeprefix((release / "record.tsv").read_text())
    rows = [
        line for line in added.splitlines() if not line.startswith(("#", "capability"))
    ]  # new columns get a heading
    assert [row.split("\t")[-1] for row in rows] == [winner(release)]
    assert generated(record, tmp_path / "again") == stored_variants(release)


def test_the_target_record_serves_its_gpu(release):
    env = {"FLASHKILN_EMULATE": "sm_130", "FLASHKILN_TARGET": str(release / "target.lua")}
    output = run(BUILD / "bin" / "release_program", release / "table.tsv", env=env)
    assert re.search(rf"\.mysm130\.\S+ {RUNNING_MEANS}", output)
