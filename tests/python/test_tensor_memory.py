"""Blackwell's instructions in the emulator, held to another compiler's reading of the PTX manual.

No GPU has confirmed them, and a kernel of ours could share a misreading with the emulator. So these tests run Triton's
PTX on the emulator's own instruction functions, and compare the results with NumPy's. All products here are exact.
"""

import functools
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from support import BUILD, ROOT, SANITIZED, edit, needs_full, run

pytest.importorskip("triton")
import triton_kernels

pytestmark = pytest.mark.skipif(SANITIZED, reason="links the emulator without the sanitizer's runtime")

EMULATOR = ROOT / "tests" / "emulator"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rounded(values, dtype):
    return torch.tensor(values).float().to(DTYPES[dtype])


def codes_of(values, dtype):
    return rounded(values, dtype).view(torch.uint8).numpy()


# A case returns the compiled kernel, the bytes of its inputs, and the right result.


def attention(random, dtype, keys, dim):
    q, k, v = (random.integers(-2, 3, (rows, dim)) for rows in (128, keys, keys))
    kernel = triton_kernels.compile_for(100, triton_kernels.attend, [dtype] * 3, keys=keys, dim=dim)
    return kernel, [codes_of(x, dtype) for x in (q, k, v)], rounded(q @ k.T, dtype).double().numpy() @ v


def product(random, dtypes, n, k):
    a, b = (random.integers(-4, 5, (rows, k)) for rows in (128, n))
    kernel = triton_kernels.compile_for(100, triton_kernels.multiply, dtypes, n=n, k=k)
    return kernel, [codes_of(a, dtypes[0]), codes_of(b, dtypes[1])], a @ b.T


def mxfp8_matrix(random, rows):
    values, exponents = random.integers(-4, 5, (rows, 128)), random.integers(-2, 2, (rows, 4))
    return codes_of(values, "fp8e4nv"), (exponents + 127).astype(np.uint8), values * 2.0 ** exponents.repeat(32, 1)


def nvfp4_matrix(random, rows):
    codes, scales = random.integers(0, 16, (rows, 128), np.uint8), random.choice([0.5, 1, 1.5, 2], (rows, 8))
    return codes[:, ::2] | codes[:, 1::2] << 4, codes_of(scales, "fp8e4nv"), E2M1[codes] * scales.repeat(16, 1)


def scaled_product(random, capability, codes, m, n):
    make, pointees = (mxfp8_matrix, ["fp8e4nv", "u8"]) if codes == "e4m3" else (nvfp4_matrix, ["u8", "fp8e4nv"])
    (a, a_scales, a_values), (b, b_scales, b_values) = make(random, m), make(random, n)
    pointees = [pointee for pointee in pointees for _ in "ab"]
    kernel = triton_kernels.compile_for(
        capability, triton_kernels.multiply_scaled, pointees, m=m, n=n, row_bytes=a.shape[1], codes=codes
    )
    return kernel, [a, b, a_scales, b_scales], a_values @ b_values.T


A_IN_TENSOR_MEMORY = r" \[[^]]*\], \["

# Each has a pattern for the PTX that it is there for, so that a later Triton cannot quietly leave it out.
CASES = {
    "bf16": ("kind::f16" + A_IN_TENSOR_MEMORY, attention, "bf16", 128, 128),
    "fp16": ("kind::f16" + A_IN_TENSOR_MEMORY, attention, "fp16", 64, 64),
    "e4m3": ("kind::f8f6f4", attention, "fp8e4nv", 128, 128),
    "e4m3 by e5m2": ("kind::f8f6f4", product, ["fp8e4nv", "fp8e5"], 64, 64),
    "mxfp8": ("tcgen05.mma.cta_group::1.kind::mxf8f6f4", scaled_product, 100, "e4m3", 128, 128),
    "nvfp4": ("tcgen05.mma.cta_group::1.kind::mxf4nvf4", scaled_product, 100, "e2m1", 128, 128),
    "mxfp8 on 64 keys": ("tcgen05.mma.cta_group::1.kind::mxf8f6f4", scaled_product, 100, "e4m3", 128, 64),
    "nvfp4 on 64 keys": ("tcgen05.mma.cta_group::1.kind::mxf4nvf4", scaled_product, 100, "e2m1", 128, 64),
    "mxfp8 on sm_120": ("m16n8k32.row.col.kind::mxf8f6f4", scaled_product, 120, "e4m3", 64, 64),
    "nvfp4 on sm_120": ("m16n8k64.row.col.kind::mxf4nvf4", scaled_product, 120, "e2m1", 64, 64),
}
QUICK = "bf16", "nvfp4", "nvfp4 on sm_120"


@functools.cache
def case(name):
    wanted, make, *arguments = CASES[name]
    (ptx, shared_bytes), inputs, result = make(np.random.default_rng(1), *arguments)
    assert re.search(wanted, ptx)
    return ptx, shared_bytes, inputs, result


@pytest.fixture(scope="module", autouse=True)
def _triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def link(folder, *sources):
    """The interpreter, in which these sources replace the emulator's files of the same names."""
    archive = BUILD / "tests" / "emulator" / "libptx_interpreter.a"
    run("c++", "-std=c++17", *sources, archive, "-o", folder / "interpreter")
    return folder / "interpreter"


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    return link(tmp_path_factory.mktemp("interpreter"))


def disagreement(interpreter, name, completion, folder):
    """What went wrong when the case's kernel was interpreted, or an empty string."""
    ptx, shared_bytes, inputs, wanted = case(name)
    starts = np.cumsum([0, *(x.nbytes for x in inputs)])
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "memory").write_bytes(b"".join(x.tobytes() for x in inputs) + b"\xff" * 4 * wanted.size)
    arguments = [interpreter, folder / "kernel.ptx", folder / "memory", shared_bytes, completion, *starts]
    ended = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=60, check=False)
    assert ended.returncode in (0, 1), ended.stderr
    got = np.fromfile(folder / "memory", np.float32, offset=starts[-1]).reshape(wanted.shape)
    return ended.stderr or ("" if np.array_equal(got, wanted) else f"{(got != wanted).sum()} results are wrong")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else needs_full) for name in CASES])
def test_tritons_kernels_match_numpy(name, interpreter, tmp_path):
    assert [disagreement(interpreter, name, completion, tmp_path) for completion in ("late", "early")] == ["", ""]


def misreading(name, case_name, file, right, wrong, quick=False):
    return pytest.param(case_name, file, right, wrong, id=name, marks=() if quick else needs_full)


@pytest.mark.parametrize(
    ("name", "file", "right", "wrong"),
    [
        misreading("strides swapped", "bf16", "shared_matrix.h", "line / 8 * stride", "line / 8 * leading"),
        misreading("half of A read twice", "bf16", "tcgen05.cpp", "operand, words + 4", "operand, words"),
        misreading("types swapped", "e4m3 by e5m2", "tcgen05.cpp", "(kind, field(10, 3))", "(kind, field(7, 3))"),
        misreading(
            "scales by columns",
            "nvfp4",
            "tcgen05.cpp",
            "lane = index % 32, column = index / 32",
            "lane = index / 4, column = index % 4",
            quick=True,
        ),
        misreading("byte of scales ignored", "mxfp8", "tcgen05.cpp", "operand.first_scale + block", "block"),
        misreading("scales in other lanes", "nvfp4 on sm_120", "narrow.cpp", "m % 8 * 4 + m / 8", "m % 8 * 4"),
    ],
)
def test_a_misreading_in_the_emulator_is_caught(name, file, right, wrong, tmp_path):
    copy = shutil.copytree(EMULATOR, tmp_path / "emulator")
    edit(copy / file, right, wrong)
    mutant = link(tmp_path, copy / (file if file.endswith(".cpp") else "tcgen05.cpp"))
    assert disagreement(mutant, name, "early", tmp_path)
