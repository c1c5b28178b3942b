"""The backend for diffusers, on tiny random models whose sequences are long enough to be quantised."""

import importlib
import logging
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, ROOT, needs_full, randn, random_qkv, run

import flashkiln

TEXT = 12  # tokens of the prompt


@pytest.fixture(scope="module")
def diffusers():
    """Imported late, since that takes seconds."""
    importlib.import_module("flashkiln.diffusers")
    return sys.modules["diffusers"]


def wan(diffusers):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(num_attention_heads=1, attention_head_dim=32, **sizes)
    return model, {"hidden_states": randn(1, 4, 5, 30, 28)}


def hunyuan_video(diffusers):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "pooled_projection_dim": 8}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "guidance_embeds": False}
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_attention_heads=1, attention_head_dim=32, rope_axes_dim=(8, 12, 12), **sizes, **layers
    )
    padded = (torch.arange(TEXT, device=DEVICE) < 5)[None]
    prompt = {"encoder_attention_mask": padded, "pooled_projections": randn(1, 8)}
    return model, {"hidden_states": randn(1, 4, 5, 30, 28), **prompt}


def flux(diffusers):
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (8, 12, 12)}
    layers = {"num_layers": 1, "num_single_layers": 1}
    model = diffusers.FluxTransformer2DModel(num_attention_heads=1, attention_head_dim=32, **sizes, **layers)
    places = torch.cartesian_prod(*(torch.arange(n, device=DEVICE) for n in (1, 30, 35)))
    ids = {"img_ids": places, "txt_ids": places.new_zeros(TEXT, 3)}
    return model, {"hidden_states": randn(1, 1050, 4), "pooled_projections": randn(1, 8), **ids}


def built(make, diffusers):
    """Return a model, and a function that runs it. Its attention is made sharp and loud, so that errors show."""
    model, inputs = make(diffusers)
    model = model.to(DEVICE, torch.bfloat16).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight *= 2 if re.search(r"attn1?\.norm_q\.", name) else 8 if re.search(r"attn1?\.to_v\.weight", name) else 1
    inputs |= {"encoder_hidden_states": randn(1, TEXT, 16), "timestep": torch.ones(1, device=DEVICE)}
    return model, lambda call=model: call(**inputs).sample.float()


@pytest.fixture
def variants(monkeypatch):
    """Gains the name of each variant that is planned from now on."""
    names, plan = [], flashkiln._call._plan
    flashkiln._kernels.forget_plans()
    monkeypatch.setattr(flashkiln._call, "_plan", lambda *given: (made := plan(*given), names.append(made.variant))[0])
    return names


def documented_line(pipe):
    page = (ROOT / "docs" / "diffusers.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {"pipe": pipe})


@pytest.mark.parametrize(("make", "kind"), [(wan, "none"), (hunyuan_video, "none-holes"), (flux, "none")])
def test_a_switched_model_matches_sdpa_and_runs_in_8_bits(make, kind, diffusers, variants, monkeypatch):
    model, forward = built(make, diffusers)
    expected = forward()
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: 0 * query)
        attentions_share = (forward() - expected).norm()
    assert not variants
    documented_line(SimpleNamespace(components={"transformer": model, "scheduler": None}))
    assert (forward() - expected).norm() < min(0.06 * attentions_share, 0.03 * expected.norm())
    assert [name for name in variants if name.startswith(f"fwd-bf16-d32-{kind}-qk_int8-pv_e4m3.")]
    model.reset_attention_backend()
    assert torch.equal(forward(), expected)


def test_a_real_pipeline_has_both_its_transformers_switched(diffusers):
    first, second = (wan(diffusers)[0] for _ in range(2))
    pipe = diffusers.WanPipeline(None, None, None, None, transformer=first, transformer_2=second)
    flashkiln.diffusers.switch(pipe, "fp8")
    assert {model.blocks[0].attn1.processor._attention_backend for model in (first, second)} == {"kiln_e4m3_e4m3"}


def test_the_dispatcher_takes_a_backend_by_name(diffusers, caplog):
    dispatch = diffusers.models.attention_dispatch.dispatch_attention_fn
    q, k, v = random_qkv(8, 1100, dim=32)
    valid = (torch.arange(1100, device=DEVICE) < 900)[None]
    with diffusers.attention_backend(flashkiln.diffusers.backend(("int8", "e4m3"))):
        wanted = flashkiln.attention(q, k, v, valid_keys=valid, scale=0.1, precision=("int8", "e4m3"))
        assert torch.equal(dispatch(q, k, v, valid, scale=0.1), wanted)
    wide = [x.float() for x in (q, k, v)]
    with caplog.at_level(logging.WARNING, "flashkiln"):
        assert torch.equal(dispatch(*wide, backend="kiln"), dispatch(*wide))
    assert "goes on to PyTorch where an input is torch.float32" in caplog.text
    with pytest.raises(NotImplementedError, match="context parallelism"):
        dispatch(q, k, v, backend="kiln", parallel_config=object())


def test_refusals(diffusers):
    with pytest.raises(NotImplementedError, match=r"Linear has no attention .*route_sdpa"):
        flashkiln.diffusers.switch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="precision is 'fp3'"):
        flashkiln.diffusers.switch(wan(diffusers)[0], "fp3")


@needs_full
def test_a_switched_model_compiles_whole(diffusers, variants):
    model, forward = built(wan, diffusers)
    flashkiln.diffusers.switch(model, ("int8", "e4m3"))
    out = forward(torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert any("qk_int8" in name for name in variants)
    assert torch.equal(out, forward())


@needs_full
def test_the_example():
    sizes = "--heads", 1, "--head-dim", 32, "--grid", 5, 15, 14, "--repeats", 1, "--precisions", "int8,e4m3"
    output = run(sys.executable, ROOT / "examples" / "wan_block.py", *sizes)
    assert float(re.search(r"int8,e4m3 .* cosine (\S+)", output)[1]) > 0.99
