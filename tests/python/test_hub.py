"""`flashkiln.forward`, and the folder that `python -m flashkiln.hub` writes for Hugging Face's `kernels` library."""

import inspect
import json
import math
import random
import re
import sys

import pytest
import torch
from support import (
    BUILD,
    DEVICE,
    NO_EMULATOR,
    SEEDS,
    assert_accurate,
    command,
    needs_full,
    ramp,
    randn,
    random_qkv,
    rows,
    run,
)

import flashkiln
from flashkiln.hub.__main__ import _spec, main

USUAL = {"m_block_size": 128, "n_block_size": 64, "num_threads": 128}
SMALL = "--dtypes", "bf16", "--head-dims", 64


def write_folder(folder, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["hub", "-o", *map(str, (folder, *flags))])
        main()
    if DEVICE == "cpu" and not (folder / "build" / "lib").exists():  # where the folder's runtime looks for the emulator
        (folder / "build" / "lib").symlink_to(BUILD / "lib")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("kernels")
    return write_folder(tmp_path_factory.mktemp("hub é"), "--targets", "native", *SMALL)


@pytest.fixture(params=["package", "folder"])
def forward(request):
    if request.param == "package":
        return flashkiln.forward
    path = request.getfixturevalue("folder")
    return sys.modules["kernels"].get_local_kernel(path).forward


def test_the_signature_is_the_hubs(forward):
    found = [(name, p.default) for name, p in inspect.signature(forward).parameters.items()]
    assert [name for name, _ in found[:3]] == ["q", "k", "v"]
    assert found[3:] == [("softmax_scale", None), ("is_causal", False), *((name, None) for name in (*USUAL, "out"))]


@pytest.mark.parametrize("tiling", [{}, USUAL])
def test_the_causal_diagonal_is_top_left(forward, tiling):
    assert rows(forward(*ramp(3, 6), is_causal=True, **tiling)) == [1, 1.5, 2]
    assert rows(forward(*ramp(4, 2), None, True, *tiling.values())) == [1, 1.5, 1.5, 1.5]
    assert rows(forward(*ramp(2, 4), **tiling)) == [2.5, 2.5]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls(forward, seed):
    draw = random.Random(seed)
    kv_heads, is_causal, scale = draw.randint(1, 2), draw.random() < 0.5, draw.choice([None, 0.3, -0.1, 0.0])
    sizes = draw.randint(2, 150), draw.randint(1, 150), draw.randint(1, 2), kv_heads * draw.randint(1, 3), kv_heads
    q, k, v = random_qkv(*sizes, dim=draw.choice([64, 64, 60]))
    if draw.random() < 0.5:  # heads outside tokens, and channels that are not adjacent
        q, k = q.transpose(1, 2).contiguous().transpose(1, 2), k.transpose(1, 3).contiguous().transpose(1, 3)
    out = draw.choice([None, torch.full_like(q, math.nan), randn(*q.shape[:3], 2 * q.size(3))[..., ::2]])
    result = forward(q, k, v, scale, is_causal, out=out, **draw.choice([{}, USUAL]))
    assert out is None or result is out
    assert_accurate(result, q, k, v, 0 if is_causal else None, scale)


def test_out_may_be_an_input_and_counts_as_written(forward):
    q, k, v = random_qkv(200, 200)
    expected, version = forward(q, k, v), v._version
    assert torch.equal(forward(q, k, v, out=v), expected)
    assert v._version > version


def test_empty_tensors(forward):
    assert forward(*random_qkv(0, 5)).shape == (1, 0, 1, 64)
    assert not forward(*random_qkv(5, 0)).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_threads": 100}, ValueError, "num_threads is 100; it must be None, or a positive multiple of 32"),
        ({"m_block_size": 0}, ValueError, "m_block_size is 0"),
        ({"n_block_size": 64.0}, ValueError, "n_block_size is 64.0"),
        (USUAL | {"num_threads": 32}, NotImplementedError, "q128-kv64-w1|warps"),
        ({"softmax_scale": math.inf}, ValueError, "scale is inf"),
        ({"k": lambda k: k[0]}, ValueError, "k has shape .* it must have 4 axes"),
        ({"k": lambda k: k[:, 1:]}, ValueError, "must agree"),
        ({"v": lambda v: v.half()}, ValueError, "v is torch.float16, but q is torch.bfloat16"),
        ({"v": lambda v: v.to("meta")}, (ValueError, RuntimeError), "meta"),
        ({"out": lambda out: out[:, 1:]}, ValueError, "out (is|has)"),
        (dict.fromkeys("kv", lambda x: x.expand(-1, -1, 2, -1)), ValueError, "kv_heads is 2; it must divide heads"),
        (dict.fromkeys(("q", "k", "v", "out"), lambda x: x.float()), NotImplementedError, "float32"),
    ],
)
def test_bad_arguments_are_named(forward, change, error, message):
    given = dict(zip(("q", "k", "v", "out"), randn(4, 1, 8, 1, 64), strict=True))
    given |= {name: value(given[name]) if callable(value) else value for name, value in change.items()}
    with pytest.raises(error, match=message):
        forward(**given)


@needs_full
def test_torch_compile_traces_it_whole(forward):
    q, k, v = random_qkv(40, 50)
    torch.compiler.reset()
    compiled = torch.compile(lambda q: forward(q, k, v, None, True, 128, 64, 128) + 1, fullgraph=True, backend="eager")
    assert torch.equal(compiled(q), forward(q, k, v, is_causal=True, **USUAL) + 1)


@pytest.mark.gpu
def test_a_graph_captures_it(forward):
    q, k, v = random_qkv(300, 300)
    expected, graph = forward(q, k, v, is_causal=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = forward(q, k, v, is_causal=True)
    graph.replay()
    assert torch.equal(out, expected)


def test_the_usual_tiling_is_forced_up_to_128_channels(monkeypatch):
    forced = []
    monkeypatch.setattr(flashkiln.hub, "attention", lambda *_, variant, **__: forced.append(variant))
    for dim, tiling in (128, USUAL), (136, USUAL), (256, {"m_block_size": 64}), (64, {}):
        flashkiln.forward(*random_qkv(1, 1, dim=dim), **tiling)
    assert forced == ["q128-kv64-w4", None, "q64", None]


def test_every_gpu_from_ampere_on_has_the_usual_tiling(tmp_path):
    """A call forces it by tags, and a folder has it from a spec. Neither may skip a head size."""
    targets = [t for t in json.loads(command("targets", "--json"))["targets"] if t["capability"] >= 80]
    assert len(targets) >= 11
    sizes = (8, 64, 72, 128)
    header = "capability\tdtype\thead_dim\tmask\theads\tbatch\tq_len\tkv_len\tvariant\n"
    calls = (f"{t['capability']}\tfp16\t{dim}\tcausal\t1\t1\t1\t1\tq128-kv64-w4\n" for t in targets for dim in sizes)
    (tmp_path / "calls.tsv").write_text(header + "".join(calls))
    (tmp_path / "spec.lua").write_text(_spec([t["target"] for t in targets], ["fp16"], [128]))
    for source, count in ("calls.tsv", len({t["capability"] for t in targets}) * 4), ("spec.lua", len(targets) * 2):
        output = command("generate", tmp_path / source, "-o", tmp_path / "out", env=NO_EMULATOR)
        assert "skipped" not in output
        assert output.count(".warp-q128-kv64-w4.cu") == count


# ---- The folder


@needs_full
def test_the_folder_needs_neither_a_compiler_nor_the_package(folder, tmp_path):
    """It runs in a process that cannot import flashkiln, and whose runtime has no JIT."""
    q, k, v = random_qkv(*(1000, 1100) if DEVICE == "cuda" else (70, 90), heads=4, kv_heads=2)
    torch.save((q, k, v), tmp_path / "inputs.pt")
    script = f"""
import importlib.util, logging, pathlib, kernels, torch
logging.basicConfig()
assert importlib.util.find_spec("flashkiln") is None
attention = kernels.get_local_kernel(pathlib.Path({str(folder)!r}))
q, k, v = torch.load("inputs.pt")
torch.save([attention.forward(q, k, v), attention.forward(q, k, v, None, True, 128, 64, 128)], "outputs.pt")
assert "libflashkiln_jit" not in pathlib.Path("/proc/self/maps").read_text()
"""
    env = {"PYTHONPATH": sys.modules["kernels"].__path__[0] + "/..", "PATH": "", "FLASHKILN_NVRTC": "/nowhere"}
    assert "kernels." not in run(sys.executable, "-c", script, env=env, cwd=tmp_path)  # the library logs no warning
    plain, causal = torch.load(tmp_path / "outputs.pt")
    assert_accurate(plain, q, k, v)
    assert_accurate(causal, q, k, v, offset=0)
    assert "nvrtc" not in run("nm", "-D", *(folder / "build" / "torch-cuda").glob("*.so")).lower()


def test_the_folder_pads_narrower_heads_and_names_what_it_lacks(folder):
    forward = sys.modules["kernels"].get_local_kernel(folder).forward
    q, k, v = random_qkv(20, 30, dim=24, v_dim=40)
    assert_accurate(forward(q, k, v), q, k, v)
    with pytest.raises(NotImplementedError, match="head_dim is 72; it must be 64"):
        forward(*random_qkv(8, 8, dim=72))
    with pytest.raises(NotImplementedError, match="dtype is fp16; it must be bf16"):
        forward(*random_qkv(8, 8, dtype=torch.float16))
    out = forward(q.requires_grad_(), k, v)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


def test_a_failure_leaves_the_old_build_whole(folder, capfd):
    before = {path: path.read_bytes() for path in folder.glob("build/torch-cuda/*.*")}
    with pytest.raises(SystemExit):
        write_folder(folder, *SMALL)
    assert "exists; choose another folder, or pass --force" in capfd.readouterr().err
    with pytest.raises(SystemExit):
        write_folder(folder, "--force", "--targets", "sm_8O")
    assert "unknown target 'sm_8O'; did you mean" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in folder.glob("build/torch-cuda/*.*")} == before
    assert [path.name for path in folder.iterdir()] == ["build"]


@needs_full
def test_the_command_builds_for_other_gpus_and_declares_them(tmp_path):
    flags = "--targets", "sm_86", "compute_80", "--dtypes", "fp16", "--head-dims", 16, "--force"
    (tmp_path / "build" / "torch-cuda").mkdir(parents=True)
    assert "wrote" in run(sys.executable, "-m", "flashkiln.hub", "-o", tmp_path, *flags, env=NO_EMULATOR)
    metadata = json.loads((tmp_path / "build" / "torch-cuda" / "metadata.json").read_text())
    assert metadata["backend"]["archs"] == ["8.0+PTX", "8.6"]
    assert len(re.findall(r"q128-kv64-w4 .* NVRTC", command("inspect", *tmp_path.glob("build/*/*.fkb")))) == 4
