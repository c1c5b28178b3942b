"""The stand-in for the sageattention package."""

import importlib.metadata
import importlib.util
import re
import sys

import pytest
import torch
from support import DEVICE, ROOT, needs_full, positional, random_qkv, run, starts_of

import flashkiln
from flashkiln import attention, route_sdpa, stand_in
from flashkiln.stand_in import sageattention as sage

BEST = ("int8", "e4m3")


@pytest.fixture
def uninstalls(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    flashkiln._routing.choice.precision = None
    for name in [name for name in sys.modules if name.startswith(("flash_attn", "sageattention"))]:
        del sys.modules[name]


def test_it_is_found_only_on_request_and_shadows_only_on_request(uninstalls, tmp_path, monkeypatch):
    stand_in.install()
    assert importlib.util.find_spec("sageattention") is None
    (tmp_path / "sageattention.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=f"sageattention is installed, at {tmp_path}"):
        stand_in.install(sageattention=True)
    stand_in.install(sageattention=True, replace=True)
    from sageattention.core import sageattn

    assert sageattn is sage.sageattn
    assert positional(sageattn) == "q k v tensor_layout is_causal sm_scale return_lse"
    assert importlib.metadata.version("sageattention") == sage.__version__
    with pytest.raises(ImportError, match="stand-in for sageattention"):
        exec("import sageattention._qattn_sm89")


@pytest.mark.parametrize("name", ["sageattn", "sageattn_qk_int8_pv_fp8_cuda", "sageattn_qk_int8_pv_fp8_cuda_sm90"])
def test_both_layouts_run_in_8_bits(name):
    inputs, function = random_qkv(8, 1100, heads=2, kv_heads=1, dim=32), getattr(sage, name)
    out, lse = attention(*inputs, scale=0.3, precision=BEST, return_lse=True)
    got = function(*inputs, tensor_layout="NHD", sm_scale=0.3, return_lse=True, pv_accum_dtype="fp32")
    assert all(map(torch.equal, got, (out, lse)))
    got = function(*(x.transpose(1, 2) for x in inputs), scale=0.3, attn_mask=None)
    assert torch.equal(got.transpose(1, 2), attention(*inputs, scale=0.3, precision=BEST))


def test_a_mask_is_honoured_and_short_calls_stay_in_16_bits():
    q, k, v = random_qkv(8, 1100, dim=32)
    valid = (torch.arange(1100, device=DEVICE) < 900)[None]
    out = sage.sageattn(q, k, v, tensor_layout="NHD", attn_mask=valid[:, None, None])
    assert torch.equal(out, attention(q, k, v, valid_keys=valid, precision=BEST))
    short = q, k[:, :20], v[:, :20]
    assert torch.equal(sage.sageattn(*short, "NHD", True), attention(*short, causal=True, diagonal="top_left"))


def test_the_users_precision_comes_first():
    inputs = random_qkv(8, 1100, dim=32)
    with route_sdpa("bf16"):
        assert torch.equal(sage.sageattn(*inputs, "NHD"), attention(*inputs))
    with route_sdpa():
        assert torch.equal(sage.sageattn(*inputs, "NHD"), attention(*inputs, precision=BEST))


@needs_full
def test_the_other_functions_and_compiling():
    inputs = random_qkv(8, 2200, dim=32)
    for function in (sage.sageattn_qk_int8_pv_fp16_cuda, sage.sageattn_qk_int8_pv_fp16_triton):
        assert torch.equal(function(*inputs, "NHD"), attention(*inputs, precision="int8"))
    packed, starts = [x[0] for x in inputs], (starts_of(3, 5), starts_of(1000, 1200))
    wanted = attention(*packed, q_starts=starts[0], kv_starts=starts[1], precision=BEST)
    assert torch.equal(sage.sageattn_varlen(*packed, *(x.long() for x in starts), 5, 1200), wanted)
    traced = torch.compile(sage.sageattn, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*inputs, "NHD"), attention(*inputs, precision=BEST))


def test_refusals():
    q, k, v = random_qkv(8, 8, dim=32)
    with pytest.raises(ValueError, match="tensor_layout is 'BHSD'"):
        sage.sageattn(q, k, v, "BHSD")
    with pytest.raises(ValueError, match=r"have \[3, 4, 4\] axes"):
        sage.sageattn(q[0], k, v)
    with pytest.raises(TypeError, match="unknown keyword 'causal'"):
        sage.sageattn(q, k, v, causal=True)


def test_the_manuals_example(uninstalls):
    (example,) = re.findall(r"```python\n([^`]*sageattn[^`]*)```", (ROOT / "docs" / "diffusers.md").read_text())
    names = dict(zip("qkv", random_qkv(8, 1100, dim=32), strict=True))
    exec(example, names)
    assert torch.equal(names["out"], attention(names["q"], names["k"], names["v"], precision=BEST))


@needs_full
def test_diffusers_own_sage_backend_finds_it(tmp_path):
    script = tmp_path / "generate.py"
    script.write_text(f"""import torch, flashkiln
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
q, k, v = (torch.randn(1, n, 1, 32).to("{DEVICE}", torch.bfloat16) for n in (8, 1100, 1100))
with attention_backend("sage"):
    print("same:", torch.equal(dispatch_attention_fn(q, k, v), flashkiln.attention(q, k, v, precision={BEST})))
""")
    assert "same: True" in run(sys.executable, "-m", "flashkiln.stand_in", "--sageattention", script)
