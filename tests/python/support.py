"""What the tests share: the command, tensors, the FP64 reference and the accuracy rule."""

import ctypes
import inspect
import math
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flashkiln import _library as c

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["FLASHKILN_TEST_BUILD"])
DEVICE = c.DEVICE_TYPE
NO_EMULATOR = {"FLASHKILN_EMULATE": ""}
EMULATOR = {"FLASHKILN_EMULATE": "sm_90a"}
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
SEEDS = int(os.environ.get("FLASHKILN_TEST_SEEDS", "10"))  # of each sweep
LONG = os.environ.get("FLASHKILN_TEST_LONG") == "1"  # also the tests that download models
FULL = DEVICE == "cuda" or LONG or os.environ.get("FLASHKILN_TEST_FULL") == "1"  # as in .ci/run
needs_full = pytest.mark.skipif(not FULL, reason="needs a Hopper GPU, or FLASHKILN_TEST_FULL=1")
needs_full_without_driver = pytest.mark.skipif(
    not FULL or DEVICE == "cuda", reason="needs FLASHKILN_TEST_FULL=1, and no real driver"
)
# For `check` on many variants. The emulator is too slow for all cases of all; it takes those at small head sizes.
SWEEP_CASES = () if DEVICE == "cuda" else ("--quick",)
RUNNING_MEANS = "gave 1 1.5 2 2.5 3 3.5 4 4.5\n"  # what the C examples print


def run(program, *arguments, status=0, env=None, **options):
    """Return all that the program printed."""
    # Under .ci/sanitize only Python needs the sanitizer preloaded, and only Python is let off its leaks.
    own = {"LD_PRELOAD": "", "ASAN_OPTIONS": ""} if SANITIZED and program != sys.executable else {}
    result = subprocess.run(
        [program, *map(str, arguments)],
        env=os.environ | own | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
        **options,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


def command(*arguments, **options):
    return run(BUILD / "bin" / "flashkiln", *arguments, **options)


def python(script, **options):
    """Run a script in a new process, with `torch`, `flashkiln` and `x(length, dim, dtype)`, which makes a tensor."""
    prelude = f"""import torch, flashkiln
def x(length=8, dim=16, dtype=torch.bfloat16): return torch.ones(1, length, 1, dim, dtype=dtype, device="{DEVICE}")
"""
    return run(sys.executable, "-c", prelude + script, **options)


def positional(function):
    """The names of the arguments that may be given by position."""
    return " ".join(inspect.getfullargspec(function).args)


def full_disk(size=300):
    """An option for `run`: no file can grow past this many bytes."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def write_spec(folder, fields):
    path = Path(folder, "spec.lua")
    path.write_text(f'attention {{ target = "sm_90a", {fields} }}\n')
    return path


def build_test_kernel(folder, name):
    """Compile tests/kernels/NAME, beside the headers that generated kernels use.

    Once loaded, it stays in this process, so its descriptor must match a head size that no other test asks for.
    """
    generated, bundle = Path(folder, "generated"), Path(folder, f"{name}.fkb")
    fields = 'dtype = { "fp16", "bf16" }, head_dim = 72, tile = { q = 64, kv = 128 }'
    spec = write_spec(folder, fields + ', family = { "wgmma", "warp", "fma" }')
    with spec.open("a") as file:
        file.write('attention { target = "sm_90a", dtype = { "e4m3", "int8" }, head_dim = 128 }')
    command("generate", spec, "-o", generated)
    for descriptor in generated.glob("*.launch"):
        descriptor.unlink()
    for file in (ROOT / "tests" / "kernels").glob(f"{name}.*"):
        shutil.copy(file, generated)
    command("build", generated, "-o", bundle)
    return bundle


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def coins(*shape, chance=0.5):
    return (torch.rand(shape) < chance).to(DEVICE)


def integers(values):
    return torch.as_tensor(values).to(DEVICE, torch.int32)


def starts_of(*lengths):
    return integers(torch.tensor([0, *lengths]).cumsum(0))


def random_qkv(q_len, kv_len, batch=1, heads=1, kv_heads=None, dim=64, v_dim=None, dtype=torch.bfloat16):
    shapes = (q_len, heads, dim), (kv_len, kv_heads or heads, dim), (kv_len, kv_heads or heads, v_dim or dim)
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


def ramp(q_len, kv_len, dim=64):
    """Q = K = 0 and V[j] = j + 1, so that a row of O is the mean of j + 1 over the keys that it saw."""
    q, k, v = random_qkv(q_len, kv_len, dim=dim)
    return q.zero_(), k.zero_(), v.copy_(torch.arange(1, kv_len + 1).view(1, -1, 1, 1))


def rows(out):
    assert (out == out[..., :1]).all()
    return out[0, :, 0, 0].tolist()


def spread(kept, sides, lengths, q, k):
    """The booleans [batch, head, query, key] that a layout stands for."""
    visible = kept.repeat_interleave(q.size(2) // kept.size(1), 1).repeat_interleave(sides[0], 2)
    visible = visible.repeat_interleave(sides[1], 3)[..., : q.size(1), : k.size(1)]
    if lengths is None:
        return visible
    keys = torch.arange(k.size(1), device=DEVICE)
    return visible & (keys % sides[1] < lengths[:, keys // sides[1]])[:, None, None]


def cosine(a, b):
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), dim=0).item()


def plain_attention(q, k, v, offset=None, scale=None):
    """O and LSE in the inputs' dtype, on [batch, token, head, channel]. Query i sees keys up to i + offset."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.size(2) // x.size(2), dim=1) for x in (q, k, v))
    scores = q @ k.transpose(2, 3) * (q.size(3) ** -0.5 if scale is None else scale)
    visible = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    visible = visible if offset is None else visible.tril(offset)
    scores = scores.masked_fill(~visible, -math.inf)
    return (scores.softmax(3).masked_fill(~visible, 0) @ v).transpose(1, 2), scores.logsumexp(3)


def assert_near_exact(got, exact, plain, times, dtype, name=""):
    """The accuracy rule: `times` the error of a plain implementation, plus one rounding to `dtype`. A NaN fails."""
    allowed = times * (plain - exact).abs().max() + exact.abs().max() * torch.finfo(dtype).eps / 2
    assert (got - exact).abs().max() <= allowed, name


def assert_accurate(out, q, k, v, offset=None, scale=None, lse=None):
    """At most twice the error of a plain implementation, plus one rounding. A NaN fails."""
    exact, exact_lse = plain_attention(q.double(), k.double(), v.double(), offset, scale)
    assert (out.shape, out.dtype) == (exact.shape, q.dtype)
    assert_near_exact(out, exact, plain_attention(q, k, v, offset, scale)[0], 2, q.dtype)
    if lse is not None:
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)


class CTensor(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), *((f"{axis}_stride", ctypes.c_int64) for axis in ("batch", "token", "head"))]


class CInput(ctypes.Structure):
    _fields_ = [
        *(("name", ctypes.c_char_p), ("value", ctypes.c_double), ("data", ctypes.c_int64)),
        *(("sizes", ctypes.c_int64 * 4), ("strides", ctypes.c_int64 * 4), ("gradient", ctypes.c_int64)),
    ]


class CArgs(ctypes.Structure):
    _fields_ = [
        *(
            (name, ctypes.c_size_t)
            for name in ("size", "stream", "workspace", "workspace_bytes", "state", "state_bytes")
        ),
        *((name, ctypes.c_int64) for name in ("batch", "q_len", "kv_len")),
        ("scale", ctypes.c_double),
        *((name, CTensor) for name in ("q", "k", "v", "o", "lse")),
    ]


def c_args(plan, **tensors):
    args = CArgs(size=ctypes.sizeof(CArgs))
    c.check(c.library.fk_default_args(plan.handle, ctypes.byref(args)))
    for name, x in tensors.items():
        setattr(args, name, CTensor(x.data_ptr(), *x.stride()[:3]))
    return args


class CRun:
    """A plan and its arguments through the C interface, with NaN in the results and the workspace."""

    def __init__(self, q, k, v, **fields):
        (batch, q_len, heads, dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
        shape = {"batch": batch, "q_len": q_len, "kv_len": kv_len, "heads": heads, "kv_heads": kv_heads}
        self.plan = c.Plan(c.Problem(**{"dtype": c.BF16, "head_dim": dim, **shape, **fields}))
        self.inputs = q, k, v
        self.out = torch.full(q.shape, math.nan, dtype=q.dtype, device=q.device)
        self.lse = torch.full((batch, heads, q_len), math.nan, device=q.device)
        self.workspace = torch.full((self.plan.workspace_bytes,), 255, dtype=torch.uint8, device=q.device)
        self.args = args = c_args(self.plan, q=q, k=k, v=v)
        args.o.data, args.lse.data = self.out.data_ptr(), self.lse.data_ptr()
        args.workspace, args.workspace_bytes = self.workspace.data_ptr(), self.workspace.numel()

    def __call__(self):
        c.check(c.library.fk_run(self.plan.handle, bytes(self.args)))
        return self.out
