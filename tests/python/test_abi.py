"""flashkiln.h is written by hand. These tests tie every other list of its fields to it."""

import ctypes
import re
import struct

import pytest
from support import NO_EMULATOR, ROOT, CInput, command, run, write_spec

from flashkiln import _library as c

INCLUDE = ROOT / "runtime" / "include"
HEADER = re.sub(r"/\*.*?\*/", "", (INCLUDE / "flashkiln.h").read_text(), flags=re.DOTALL)
FACTS = (ROOT / "runtime" / "facts.h").read_text()
PROBLEM_FACTS = dict(re.findall(r"X\((\w+), ([A-Z_]+), \w+\)", FACTS))
MODES = {"deterministic", "batch_invariant", "accumulate"}  # switches that need no kernel of their own
FEATURES = [name for name, kind in PROBLEM_FACTS.items() if kind == "SWITCH" and name not in MODES]


def declared(name):
    """A struct's fields, each with its type."""
    body = re.search(rf"typedef struct {name} \{{(.*?)\}}", HEADER, re.DOTALL)[1]
    lines = re.findall(r"\s*([^;]*?)\s(\w+(?:, \w+)*)(?:\[\w+\])?;", body)
    return {field: kind for kind, fields in lines for field in fields.split(", ")}


@pytest.fixture(scope="module")
def offsets(tmp_path_factory):
    """For each struct, the offsets that the C compiler gives its fields, and its size as "end"."""
    folder, structs = (
        tmp_path_factory.mktemp("abi"),
        ("fk_problem", "fk_args", "fk_tensor", "fk_jit_options", "fk_input"),
    )
    places = [(name, field, f"offsetof({name}, {field})") for name in structs for field in declared(name)]
    places += [(name, "end", f"sizeof({name})") for name in structs]
    prints = "".join(f'printf("%zu ", {expression});' for *_, expression in places)
    (folder / "a.c").write_text(f"#include <stdio.h>\n#include <flashkiln.h>\nint main(void) {{ {prints} }}")
    run("cc", "-I", INCLUDE, folder / "a.c", "-o", folder / "a")
    found = {name: {} for name in structs}
    for (name, field, _), offset in zip(places, run(folder / "a").split(), strict=True):
        found[name][field] = int(offset)
    return found


def layout(structure, start=0):
    found = {}
    for name, kind in structure._fields_:
        offset = start + getattr(structure, name).offset
        is_group = kind in (c.Serving, c.Scales, c.Latent, c.Layout)
        found |= layout(kind, offset) if is_group else {name.rstrip("_"): offset}
    return found | {"end": start + ctypes.sizeof(structure)}


@pytest.mark.parametrize(
    ("structure", "name"),
    [(c.Problem, "fk_problem"), (c.CTensor, "fk_tensor"), (c.JitOptions, "fk_jit_options"), (CInput, "fk_input")],
)
def test_pythons_structures_have_cs_layout(structure, name, offsets):
    assert layout(structure) == offsets[name]


def test_pythons_arguments_have_cs_layout(offsets):
    named, in_c = layout(c.HelperArgs), offsets["fk_args"]
    unread = range(named.pop("unread"), c.HelperArgs.serving.offset)
    assert named == {field: offset for field, offset in in_c.items() if offset not in unread}


def test_pythons_packed_arguments_have_cs_layout(offsets):
    def words(packer):
        """One letter for each 8 bytes: "d" for a double, and "i" for an integer or a pointer."""
        text = packer.format.replace(f"{c.LENGTHS_AND_SCALE.size}s", c.LENGTHS_AND_SCALE.format)
        text = text.replace(f"{c.STRIDES.size}s", c.STRIDES.format)
        assert struct.calcsize(text) == packer.size
        return "".join(int(count or 1) * "id"[code == "d"] for count, code in re.findall(r"(\d*)(\D)", text))

    fields, in_c = declared("fk_args"), offsets["fk_args"]
    expected = "".join({"double": "d", "fk_tensor": "iiii"}.get(kind, "i") for kind in fields.values())
    parts = (c.ARGS, "size", "q_starts"), (c.FEATURES, "q_starts", "d_o"), (c.GRADIENTS, "d_o", "kv_lengths")
    for packer, first, end in parts:
        assert words(packer) == expected[in_c[first] // 8 : in_c[end] // 8]


def test_pythons_packed_inputs_have_cs_layout():
    seen = CInput.from_buffer_copy(c.INPUT.pack(0, 0.5, *range(1, 11)))
    assert (seen.value, seen.data, *seen.sizes, *seen.strides, seen.gradient) == (0.5, *range(1, 11))
    assert c.INPUT.size == c.SCALAR_INPUT.size == ctypes.sizeof(CInput)


def test_descriptors_can_name_every_field():
    assert set(PROBLEM_FACTS) == declared("fk_problem").keys() - {"size", "variant", "device", "exact_sizes"}
    assert "FK_FACT_exact_sizes," in FACTS  # a fact of its own, since it is no column of a table
    of_runs = re.findall(r"X\((\w+)\)", FACTS[FACTS.index("#define FK_RUN_FACTS") : FACTS.index("\nenum {")])
    own = {"size", "stream", "workspace", "workspace_bytes", "state", "state_bytes", "inputs", "input_count"}
    assert set(of_runs) - {"spare", "spare_bytes"} == declared("fk_args").keys() - own


def test_the_command_has_a_flag_for_every_field_that_chooses_a_kernel():
    flags = {
        flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+)", command("explain", "--help"), re.MULTILINE)
    }
    assert PROBLEM_FACTS.keys() - flags == {"deterministic", "accumulate", "mask_block"}


def test_every_switch_has_a_record_and_every_record_a_switch(tmp_path):
    command("generate", write_spec(tmp_path, 'dtype = "fp16", head_dim = 16'), "-o", tmp_path / "out")
    descriptor = next((tmp_path / "out").glob("*.launch")).read_text()
    assert sorted(re.findall(r"^match (\w+) = 0$", descriptor, re.MULTILINE)) == sorted(FEATURES)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_problems_text_names_each_feature(feature):
    head_dim = 512 if feature in ("latent", "scaled_rows") else 16
    mask = "none" if feature in ("indices", "block_sparse") else "window"
    problem = "--target", "sm_90a", "--dtype", "fp16", "--head-dim", head_dim, "--mask", mask, "--q-len", 1
    needs = {"fp32_bias": ["--bias"], "scaled_rows": ["--k-dtype", "e4m3"]}
    flags = f"--{feature.replace('_', '-')}", *needs.get(feature, [])
    text = re.search(r"head size .*", command("explain", *problem, *flags, env=NO_EMULATOR))[0]
    assert feature.replace("_", " ") in text.lower()
