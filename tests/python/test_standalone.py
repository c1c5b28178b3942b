"""`generate --standalone`: its host code does what the runtime does, and its folders build with nvcc alone.

Without a GPU, nvcc's real host code runs on the stand-in for the CUDA runtime in tests/standalone.
"""

import ctypes
import os
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import (
    BUILD,
    DEVICE,
    NO_EMULATOR,
    ROOT,
    SEEDS,
    CRun,
    command,
    edit,
    needs_full,
    random_qkv,
    run,
    write_spec,
)

from flashkiln import _library as c

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="shows nothing more on a GPU's machine")
HOPPER, AMPERE = "-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_80,code=sm_80"
STRICT = "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror,-fPIC"
SMALL = 'dtype = "bf16", head_dim = 16, mask = "causal", tile = { q = 64, kv = 64 }'


def generate(source, folder, *flags, **options):
    command("generate", source, "-o", folder, *flags, **options)
    return folder


def spec_of(folder, text):
    (folder / "spec.lua").write_text(text)
    return folder / "spec.lua"


def compile_all(sources, *flags):
    """Compile each file by itself, as a project does, and return the objects."""
    with ThreadPoolExecutor(os.cpu_count() if DEVICE == "cuda" else 1) as pool:
        list(pool.map(lambda path: run("nvcc", *STRICT, *flags, "-c", path, "-o", f"{path}.o"), sources))
    return [f"{path}.o" for path in sources]


def library_for_the_gpu(folder, flag=HOPPER):
    run("nvcc", flag, "-shared", *compile_all(sorted(folder.glob("*.cu")), flag, "-O2"), "-o", folder / "library.so")
    return folder / "library.so"


def library_for_the_stand_in(folder):
    """Only a portable kernel has code for the architecture sm_90; the rest stay empty. One file compiles sooner."""
    whole = folder.parent / "whole.cu"
    whole.write_text("".join(f'#include "{path}"\n' for path in sorted(folder.glob("*.cu"))))
    run("nvcc", *STRICT, "-arch=sm_90", "-shared", "-cudart=none", whole, "-o", folder / "library.so")
    return folder / "library.so"


def steps_of(folder):
    found = (
        (path.stem, re.findall(r"^step (\w+)", path.read_text(), re.MULTILINE)) for path in folder.glob("*.launch")
    )
    return {f"{variant} {step}" for variant, steps in found for step in steps}


def compare_launches(folder, library, status=0, env=None):
    """The emulator plays a large and a small GPU of each capability that the folder has kernels for."""
    found = re.findall(r"device.capability >?= (\d+)", "".join(map(Path.read_text, folder.glob("*.launch"))))
    gpus = {"FLASHKILN_EMULATE": ",".join(f"sm_{number}:{sms}" for number in sorted(set(found)) for sms in (132, 7))}
    program = BUILD / "bin" / "test_same_launches"
    return run(program, folder, library, 1000 * SEEDS, status=status, env=gpus | (env or {}))


def assert_same_launches(folder, library):
    *launched, counts = compare_launches(folder, library).splitlines()
    accepted, refused = map(int, re.findall(r"\d+", counts))
    assert accepted > refused > 100
    assert set(launched) == steps_of(folder)


# ---- The host code makes the runtime's launches

# It has tuning rows, clusters, a forward that leaves sequences to decode, a portable target, an unproven family with
# and without a proven one beside it, and a function's inputs.
MIXED = """
attention { target = "sm_90a", pass = { "forward", "backward" }, dtype = "bf16", head_dim = 128, mask = "causal" }
attention { target = "sm_80", dtype = "fp16", head_dim = 64, mask = "window", packed = true, cached = true }
attention { target = "compute_80", dtype = "fp16", head_dim = 64 }
attention { target = "sm_100", dtype = "bf16", head_dim = 128 }
attention { target = "sm_100", dtype = "fp16", head_dim = 64, mask = "causal", family = "tcgen05" }
local document, reach = tensor("document", "int32", 2), scalar("reach", "int32")
attention {
  target = "sm_120", dtype = "fp16", head_dim = 64, loader = "tma", name = "documents",
  mask = function(b, h, q, k) return q - k < reach and document[b][q] == document[b][k] end,
}
"""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A generated folder, and the library of the standalone folder that was made from it."""
    place = tmp_path_factory.mktemp("mixed")
    folder = generate(spec_of(place, MIXED), place / "generated")
    return folder, library_for_the_stand_in(generate(folder, place / "standalone", "--standalone"))


@needs_nvcc
@needs_cpu
def test_random_calls_make_the_runtimes_launches(mixed):
    assert (mixed[0] / "tuning.tsv").exists()
    assert_same_launches(*mixed)


@needs_nvcc
@needs_cpu
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("fwd-bf16-*kv64-s3.launch", "u32 tile_run = 1", "u32 tile_run = 2", "the launches differ"),
        ("fwd-bf16-*kv64-s3.launch", "axis kv_heads,", "axis kv_heads + 1,", "the launches differ"),
        ("fwd-bf16-*tcgen05*.launch", "\nunproven ", "\nadvice ", "differ"),  # which lets only the runtime rank it
        ("fwd-fp16-*tcgen05*.launch", "\nunproven ", "\nadvice ", "but its family has never run on a GPU"),
        ("tuning.tsv", "q128-kv80-s2", "q64-kv64-s2", "differ"),
    ],
)
def test_the_comparison_sees_a_planted_difference(mixed, file, old, new, message, tmp_path):
    folder = shutil.copytree(mixed[0], tmp_path / "generated")
    edit(next(folder.glob(file)), old, new)
    assert message in compare_launches(folder, mixed[1], status=1)


@needs_nvcc
@needs_cpu
def test_a_file_that_was_compiled_for_another_gpu_is_refused(mixed):
    output = compare_launches(*mixed, status=1, env={"STAND_IN_OTHER_TARGET": "1"})
    assert re.search(r"\.cu was not compiled for this GPU; give nvcc -gencode=arch=compute_\w+,code=", output)


@needs_nvcc
@needs_cpu
@needs_full
@pytest.mark.parametrize("spec", ["exemplars", "functions", "latent", "precision"])
def test_every_kind_of_kernel_makes_the_runtimes_launches(spec, tmp_path):
    folder = generate(ROOT / "specs" / f"{spec}.lua", tmp_path / "generated")
    assert_same_launches(folder, library_for_the_stand_in(generate(folder, tmp_path / "standalone", "--standalone")))


@needs_nvcc
@needs_cpu
@needs_full
def test_an_edited_descriptor_keeps_its_meaning_in_cpp(tmp_path):
    folder = generate(write_spec(tmp_path, SMALL), tmp_path / "generated")
    lines = r"""
let new = 65536 * 65536 * (2) - 010 + q_len / 0 + q_len % 0  # a keyword of C++, and a line that ends in \
let huge = 9223372036854775807 + args.q_len * bf16
let step = (heads == 1 < batch) + (q_len or kv_len and 0) + ceil_div(0 - q_len, 7)
require heads, heads != 4, "a \ and a %s and ??/ stay as they are"
step finish
  u32 slots = new / 4096 + huge / 1000000000000 + step
"""
    descriptor = next(folder.glob("*.launch"))
    head, tail = descriptor.read_text().split("\nstep finish\n")
    lets, slots = lines.split("step finish\n")
    descriptor.write_text(f"{head}{lets}step finish\n" + re.sub(r"  u32 slots = .*\n", slots, tail))
    assert "u32 slots = new" in descriptor.read_text()
    assert_same_launches(folder, library_for_the_stand_in(generate(folder, tmp_path / "standalone", "--standalone")))


def test_every_statement_of_a_descriptor_has_a_translation():
    table = re.search(r"statements\[\] = \{(.*?)\n\};", (ROOT / "runtime" / "descriptor.c").read_text(), re.DOTALL)[1]
    translator = (ROOT / "generator" / "standalone" / "descriptor.lua").read_text()
    keywords = re.findall(r'\{"(\w+)"', table)
    assert len(keywords) > 30
    assert [word for word in keywords if not re.search(rf'STATEMENTS\.{word}\(|"{word}"', translator)] == []


# ---- The kernels give the runtime's bits

PASSES = """
attention {
  target = "native", pass = { "forward", "backward" }, dtype = "bf16", head_dim = 16, mask = "causal", warps = 4,
}
attention { target = "native", pass = "decode", dtype = "bf16", head_dim = 16, cached = true, tile = { q = 16 } }
"""
PROBLEMS = """pass dtype head_dim mask cached heads kv_heads batch q_len kv_len
forward bf16 16 causal 0 4 2 2 150 150
backward bf16 16 causal 0 4 2 1 150 150
forward bf16 16 none 1 4 1 3 1 700
"""


@needs_nvcc
@needs_full
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_forward_backward_and_decode_give_the_runtimes_bits(target, tmp_path):
    """A GPU runs the folder's own kernels. The emulator runs the bundle's, from the folder's host code."""
    folder = generate(spec_of(tmp_path, PASSES), tmp_path / "generated", env={"FLASHKILN_TARGET": target})
    for path in folder.glob("append.*"):
        path.unlink()
    standalone, bundle = generate(folder, tmp_path / "standalone", "--standalone"), tmp_path / "bundle.fkb"
    command("build", folder, "-o", bundle)
    (tmp_path / "problems.tsv").write_text(PROBLEMS.replace(" ", "\t"))
    program, build = ("benchmark_standalone", library_for_the_gpu)
    if DEVICE == "cpu":
        program, build = "test_same_bits", library_for_the_stand_in
    arguments = bundle, build(standalone), tmp_path / "problems.tsv"
    output = run(BUILD / "bin" / program, *arguments, env={"STAND_IN_BUNDLE": str(bundle)})
    assert re.findall(rf"(\w+)-\S+\.{target.replace('_', '')}\.\S+: same bits", output) == ["fwd", "bwd", "dec"]


def standalone_call(folder, flag):
    """Return a run of the runtime, and a function that launches the same through the folder."""
    library = ctypes.CDLL(str(library_for_the_gpu(folder, flag)))
    library.attention_last_error.restype = ctypes.c_char_p
    ours = CRun(*random_qkv(300, 300, heads=2, dim=16), mask=c.MASK_CAUSAL, variant=b"q64-kv64")
    sizes = {"head_dim": 16, "heads": 2, "batch": 1, "q_len": 300, "kv_len": 300}
    problem = c.Problem(size=ctypes.sizeof(c.Problem), dtype=c.BF16, mask=c.MASK_CAUSAL, **sizes)

    def launch():
        ours.args.stream = torch.cuda.current_stream().cuda_stream
        status = library.attention_launch(ctypes.byref(problem), ctypes.byref(ours.args))
        return library.attention_last_error().decode() if status else ""

    return ours, launch


@needs_nvcc
@pytest.mark.gpu
def test_a_graph_captures_the_first_launch_and_a_new_thread_launches(tmp_path):
    ours, launch = standalone_call(generate(write_spec(tmp_path, SMALL), tmp_path / "out", "--standalone"), HOPPER)
    expected = ours().clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert launch() == ""
    ours.out.zero_()
    graph.replay()
    assert torch.equal(ours.out, expected)
    ours.out.zero_()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == ""
    assert torch.equal(ours.out, expected)


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["-arch=sm_90", AMPERE])
def test_a_gpu_refuses_kernels_that_were_compiled_for_another(flag, tmp_path):
    _, launch = standalone_call(generate(write_spec(tmp_path, SMALL), tmp_path / "out", "--standalone"), flag)
    assert launch().endswith(f"was not compiled for this GPU; give nvcc {HOPPER}")
    torch.cuda.synchronize()


# ---- Folders build with nvcc alone


@needs_nvcc
@needs_full
def test_the_example_builds_and_runs(tmp_path):
    project = shutil.copytree(ROOT / "examples" / "standalone", tmp_path / "project")
    generate("kernels.lua", "kernels", "--standalone", cwd=project)
    run("cmake", "-B", "out", cwd=project)
    run("cmake", "--build", "out", "--parallel", os.cpu_count() if DEVICE == "cuda" else 1, cwd=project)
    assert "flashkiln" not in run("ldd", project / "out" / "train_step")
    if DEVICE == "cuda":
        assert run(project / "out" / "train_step") == "O: 1 1.5 2 2.5 3 3.5 4 4.5\ndV:" + " 0.125" * 8 + "\n"


@needs_nvcc
@needs_cpu
@needs_full
def test_the_manuals_example_compiles(tmp_path):
    generate(write_spec(tmp_path, SMALL), tmp_path / "kernels", "--standalone")
    example = re.search(r"```cpp\n(.*?)```", (ROOT / "docs" / "standalone.md").read_text(), re.DOTALL)[1]
    include, body = example.split("\n", 1)
    head = "void attend(void* q, void* k, void* v, void* o, cudaStream_t stream)"
    (tmp_path / "main.cu").write_text(f"#include <cstdio>\n{include}\n{head} {{ {body} }}")
    compile_all([tmp_path / "main.cu"], HOPPER)


PROGRAM = """
#include <flashkiln.h>
#include <stdio.h>
#include "first/attention.h"
#include "second/other.h"
int main(void) {
  const fk_problem problem = {.size = sizeof problem, .dtype = FK_DTYPE_BF16, .heads = 1};
  const int first = attention_launch(&problem, NULL), second = other_launch(NULL, NULL);
  printf("%d %s\\n%d %s\\n%s\\n", first, attention_last_error(), second, other_last_error(), fk_version());
}
"""


@needs_nvcc
@needs_cpu
@needs_full
def test_two_folders_for_two_gpus_link_into_one_c_program_beside_the_library(tmp_path):
    spec = spec_of(tmp_path, PASSES.replace('"native"', '{ "sm_80", "sm_90a" }'))
    first = generate(spec, tmp_path / "first", "--standalone")
    second = generate(write_spec(tmp_path, SMALL), tmp_path / "second", "--standalone", "--name", "other")
    names = {re.sub(r"-.*\.(sm\w+)\..*", r" \1", path.name) for path in first.glob("*-*.cu")}
    assert names == {f"{kind} {target}" for kind in ("fwd", "bwd", "dec") for target in ("sm80", "sm90a")}
    objects = compile_all(list(first.glob("*.cu")), AMPERE, HOPPER)
    objects += compile_all(list(second.glob("*.cu")), HOPPER, "-std=c++20")
    (tmp_path / "main.c").write_text(PROGRAM)
    run(
        "cc",
        "-std=c11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I",
        ROOT / "runtime" / "include",
        "-c",
        "main.c",
        cwd=tmp_path,
    )
    run("nvcc", AMPERE, HOPPER, "main.o", *objects, BUILD / "lib" / "libflashkiln.a", "-o", "main", cwd=tmp_path)
    assert run(tmp_path / "main") == f"1 head_dim is 0; it must be positive\n1 problem is NULL\n{c.VERSION}\n"


def machine_code(source, flag):
    """The instructions of each kernel in the file."""
    run("nvcc", flag, "-cubin", source, "-o", f"{source}bin")
    elf = source.with_suffix(".cubin").read_bytes()
    (table,), (count,) = struct.unpack_from("Q", elf, 0x28), struct.unpack_from("H", elf, 0x3C)
    sections = [struct.unpack_from("8xQ8xQQ", elf, table + 64 * index) for index in range(count)]
    return {elf[start : start + size] for flags, start, size in sections if flags & 4}  # those that are executable


@needs_nvcc
@needs_cpu
@needs_full
@pytest.mark.parametrize(("target", "flag"), [("sm_90a", HOPPER), ("sm_80", AMPERE)])
def test_the_machine_code_is_that_of_the_plain_source(target, flag, tmp_path):
    folder = generate(write_spec(tmp_path, SMALL), tmp_path / "generated", "--target", target)
    source = next(folder.glob("*.cu"))
    standalone = generate(folder, tmp_path / "standalone", "--standalone") / source.name
    plain, own = machine_code(source, flag), machine_code(standalone, flag)
    assert (len(plain), len(own), plain < own) == (2, 3, True)  # the third is the probe


# ---- The command


def test_a_folder_has_one_header_and_includes_nothing_else_of_ours(tmp_path):
    folder = generate(spec_of(tmp_path, MIXED), tmp_path / "out", "--standalone", "--name", "my_attn", env=NO_EMULATOR)
    others = {path.name for path in folder.iterdir() if path.suffix != ".cu"}
    assert others == {"my_attn.h", "my_attn_host.cuh", "manifest.txt"}
    included = {name for path in folder.iterdir() for name in re.findall(r'#include "(.*)"', path.read_text())}
    assert included == {"my_attn.h", "my_attn_host.cuh"}
    (tmp_path / "a.c").write_text('#include "out/my_attn.h"\nint64_t id = MY_ATTN_FUNCTIONS_documents;')
    run("cc", "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", tmp_path / "a.c")


def test_functions_without_names_each_get_a_macro(tmp_path):
    kind = 'target = "sm_80", dtype = "fp16", head_dim = 16'
    blocks = (f"attention {{ {kind}, mask = function(b, h, q, k) return k {sign} q end }}\n" for sign in "<>")
    folder = generate(spec_of(tmp_path, "".join(blocks)), tmp_path / "out", "--standalone")
    macros = re.findall(r"#define ATTENTION_FUNCTIONS_fn(\w+) INT64_C\((\d+)\)", (folder / "attention.h").read_text())
    assert [int(digits, 16) == int(number) for digits, number in macros] == [True, True]
    assert all(list(folder.glob(f"*fn{digits}*.cu")) for digits, _ in macros)


def test_generating_again_keeps_edits_and_removes_what_is_stale(tmp_path):
    spec, folder = write_spec(tmp_path, SMALL), tmp_path / "out"
    generate(spec, folder, "--standalone", "--name", "old")
    assert not list(generate(spec, folder, "--standalone").glob("old*"))
    edit(next(folder.glob("fwd-*.cu")), "struct Plan", "// mine\nstruct Plan")
    assert "has edits that would be lost" in command("generate", spec, "-o", folder, "--standalone", status=2)


@pytest.mark.parametrize("name", ["2fast", "my-attention", "a;b", "fk", "x" * 65, "é"])
def test_a_bad_name_is_refused(name, tmp_path):
    arguments = "generate", write_spec(tmp_path, SMALL), "-o", tmp_path / "out", "--name", name
    assert "it must be a C identifier" in command(*arguments, "--standalone", status=2)
    assert "only with --standalone" in command(*arguments, status=2)
    assert not (tmp_path / "out").exists()


def test_a_mistake_in_a_generated_folder_is_named(tmp_path):
    folder = generate(write_spec(tmp_path, SMALL), tmp_path / "generated")
    arguments = "generate", folder, "-o", tmp_path / "out", "--standalone"
    (folder / "core" / "span.cuh").unlink()
    assert "includes core/span.cuh, which is missing" in command(*arguments, status=2)
    edit(next(folder.glob("*.launch")), "let ctas =", "let ctas = nothing +")
    assert re.search(r"\.launch:\d+: unknown name 'nothing'", command(*arguments, status=2))
